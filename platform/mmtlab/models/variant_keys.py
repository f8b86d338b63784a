"""Code keys of variants. Each is separate, so that editing one variant retrains no other."""

import inspect
from collections.abc import Iterable
from pathlib import Path

from mmtlab.models.fusion.base import Fusion
from mmtlab.models.fusion.registry import find_variant, list_variant_names
from mmtlab.models.plugins import get_variant_plugin
from mmtlab.storage import compute_digest
from mmtlab.storage.code_keys import compute_source_digest, read_source, resolve_code_key


def compute_variant_key(variant: str) -> str:
    """Return a key of the source of `variant`'s class, its bases and a plugin's local modules."""
    plugin, classes = get_variant_plugin(variant), find_variant(variant).fusion.__mro__
    built_in = {name: cls for name, cls in _get_built_in_classes().items() if cls in classes}
    keys = [resolve_code_key(name, _digest_classes(cls.__mro__)) for name, cls in built_in.items()]
    covered = {base for cls in built_in.values() for base in cls.__mro__}
    others = [x for x in classes if not (x in covered or (plugin and plugin.defines_class(x)))]
    plugin_digest = compute_source_digest(plugin.sources if plugin else ())
    return compute_digest(keys, _digest_classes(others), plugin_digest)


def compute_variant_digests() -> dict[str, str]:
    """Return the source digest of each built-in variant, by its component name."""
    return {name: _digest_classes(cls.__mro__) for name, cls in _get_built_in_classes().items()}


def _get_built_in_classes() -> dict[str, type[Fusion]]:
    variants = map(find_variant, list_variant_names())
    return {f"variant/{x.name}": x.fusion for x in variants if x.is_built_in}


def _digest_classes(classes: Iterable[type]) -> str:
    """Digest the files of subclasses of `Fusion`, whose own is in the `training` component."""
    fusions = (cls for cls in classes if issubclass(cls, Fusion) and cls is not Fusion)
    return compute_source_digest(read_source(Path(inspect.getfile(cls))) for cls in fusions)
