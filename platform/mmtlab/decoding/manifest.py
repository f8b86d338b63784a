"""Reads and writes the files of a bundle."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from pydantic import ValidationError

from mmtlab.corpus.parallel import Pair
from mmtlab.decoding.translate import DecodingSettings
from mmtlab.models.base_model import load_base_tokenizer
from mmtlab.models.fusion.registry import list_variant_names
from mmtlab.models.local_imports import PACKAGE_FILE, get_copies_directory, get_module_path
from mmtlab.models.plugins import Plugin, get_variant_plugin
from mmtlab.models.spec import BaseModelSpec, ModelSpec
from mmtlab.storage import StoragePath, copy_file, read_record, write_bytes, write_record
from mmtlab.storage.code_keys import compute_plugin_digest
from mmtlab.text.normalise import normalise_lines
from mmtlab.text.subwords import SentencePieceTokenizer
from mmtlab.text.tokenizer import Tokenizer
from mmtlab.utils.errors import InputError
from mmtlab.utils.settings import validated_dataclass
from mmtlab.vision.alignment import AlignmentSpec
from mmtlab.vision.feature_spec import FeatureSpec


@validated_dataclass
class BundleMember:
    blueprint: ModelSpec
    recipe: FeatureSpec | None  # None if it reads no image, or was trained on precomputed features
    run: str  # its MLflow run id; empty if MLflow was unavailable
    alignment: AlignmentSpec | None = None  # if it reads categories


@validated_dataclass
class Manifest:
    pair: Pair
    decoding: DecodingSettings
    members: tuple[BundleMember, ...]
    plugins: dict[str, str] = field(default_factory=dict)  # variant: a digest of its code
    cased: bool = False
    indic: bool = False  # if not, Moses tokenises Indian languages too
    script_aware: bool = False  # see `normalise_lines`; False in bundles from before 0.8.0
    # variant: the digest of each local module that its plugin imports. 0.7.0 recorded none.
    plugin_modules: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def base_model(self) -> BaseModelSpec | None:
        """The pretrained model that all members tune, and whose tokenizer they use."""
        return self.members[0].blueprint.base_model if self.members else None

    def normalise_lines(self, lines: Iterable[str], language: str) -> list[str]:
        return normalise_lines(lines, language, self.cased, self.indic, self.script_aware)


def write_bundle(
    directory: StoragePath,
    manifest: Manifest,
    tokenizer_file: StoragePath,
    weights: Sequence[StoragePath],
) -> None:
    if not manifest.base_model:
        copy_file(tokenizer_file, directory / "subwords.model")
    for index, file in enumerate(weights):
        copy_file(file, get_member_weights_path(directory, index))
    plugins, plugin_modules = {}, {}
    for variant in {member.blueprint.variant for member in manifest.members}:
        if plugin := get_variant_plugin(variant):
            _write_plugin_copy(_get_plugin_copy_path(directory, variant), plugin)
            plugins[variant] = plugin.source_digest
            plugin_modules[variant] = _digest_modules(plugin)
    manifest = replace(manifest, plugins=plugins, plugin_modules=plugin_modules)
    write_record(directory / "bundle.json", vars(manifest))


def _write_plugin_copy(file: StoragePath, plugin: Plugin) -> None:
    write_bytes(file, plugin.source)
    directory = get_copies_directory(file)
    for name, module in plugin.local_modules.items():
        write_bytes(get_module_path(directory, name, module.is_package), module.source)
    if plugin.package and plugin.local_modules:
        write_bytes(directory / PACKAGE_FILE, plugin.package.encode())


def _digest_modules(plugin: Plugin) -> dict[str, str]:
    return {
        name: compute_plugin_digest(x.source) for name, x in sorted(plugin.local_modules.items())
    }


def _get_plugin_copy_path(directory: StoragePath, variant: str) -> StoragePath:
    """Return the path of the plugin's copy, which runs only if the user passes it as a plugin."""
    return directory / f"{variant}.py"


def _load_tokenizer(file: StoragePath, manifest: Manifest) -> Tokenizer:
    """Load `file` and check its vocabulary size, since an empty or truncated file can parse."""
    if manifest.base_model:
        return load_base_tokenizer(manifest.base_model)
    with suppress(RuntimeError):
        tokenizer = SentencePieceTokenizer.from_file(file)
        vocabulary_sizes = {member.blueprint.source_vocabulary for member in manifest.members}
        if tokenizer.model and vocabulary_sizes == {len(tokenizer)}:
            return tokenizer
    raise InputError(f"{file} is damaged. Restore it, or run the command that wrote it again.")


def get_member_weights_path(directory: StoragePath, index: int) -> StoragePath:
    return directory / f"member-{index}.safetensors"


@dataclass(frozen=True)
class StoredBundle:
    directory: StoragePath
    manifest: Manifest
    tokenizer: Tokenizer

    @property
    def tokenizer_identity(self) -> bytes | BaseModelSpec | None:
        """A value that is equal for bundles whose members can form one ensemble."""
        if isinstance(self.tokenizer, SentencePieceTokenizer):
            return self.tokenizer.model
        return self.manifest.base_model

    @classmethod
    def read_directory(cls, directory: StoragePath) -> Self:
        if not (directory / "bundle.json").is_file():
            raise InputError(
                f"{directory} is not a bundle. A sweep leaves its bundles in OUT/models/NAME, and "
                "`mmtlab train` leaves one in OUT/model. A SYSTEM can also be OUT itself, "
                "models:/NAME@champion, hf:NAME or FILE.py:CLASS."
            )
        try:
            manifest = Manifest(**read_record(directory / "bundle.json"))
            return cls(directory, manifest, _load_tokenizer(directory / "subwords.model", manifest))
        except (OSError, ValidationError) as error:
            raise InputError(f"The bundle {directory} is damaged: {error}") from None

    def check_plugins(self) -> None:
        for variant in self.manifest.plugins:
            plugin = get_variant_plugin(variant) if variant in list_variant_names() else None
            copy_path = _get_plugin_copy_path(self.directory, variant)
            changed_file = plugin and self._find_changed_file(variant, plugin)
            if plugin is None or changed_file:
                cause = f"other code than {changed_file}" if plugin else "a plugin"
                raise InputError(
                    f"{self.directory} was trained with {cause} for the variant {variant}, and a "
                    "bundle runs only code that you name. Give --plugin that file or entry point, "
                    f"or, if you trust it, the bundle's copy: {copy_path}"
                )

    def _find_changed_file(self, variant: str, plugin: Plugin) -> str | None:
        """Return the first of `plugin`'s files that differs from the one used in training.

        Equal bytes also count as unchanged, since digests can differ between Python versions.
        """
        copy_file = _get_plugin_copy_path(self.directory, variant)
        if plugin.source_digest != self.manifest.plugins[variant] and not _has_content(
            copy_file, plugin.source
        ):
            return str(plugin.file)
        directory, digests = get_copies_directory(copy_file), _digest_modules(plugin)
        for name, expected in self.manifest.plugin_modules.get(variant, {}).items():
            if (module := plugin.local_modules.get(name)) is None:
                return f"the module {name} that {plugin.file} imports"
            module_copy = get_module_path(directory, name, module.is_package)
            if digests[name] != expected and not _has_content(module_copy, module.source):
                return module.file
        return None


def merge_manifests(bundles: Sequence[StoredBundle]) -> Manifest:
    """Check that `bundles` can run as one ensemble, and return its manifest."""
    first = bundles[0]
    for bundle in bundles:
        bundle.check_plugins()
        has_same_pair = bundle.manifest.pair == first.manifest.pair
        if not has_same_pair or bundle.tokenizer_identity != first.tokenizer_identity:
            raise InputError(
                f"{first.directory} and {bundle.directory} differ in language pair or subwords. "
                "An ensemble's members must be trained on the same text."
            )
    members = tuple(member for bundle in bundles for member in bundle.manifest.members)
    return replace(first.manifest, members=members)


def _has_content(file: StoragePath, content: bytes) -> bool:
    return file.is_file() and file.read_bytes() == content
