"""Keys of the source code that determines stored work.

A component is the code behind one kind of stored work. `code_keys.json` records the digest of each
component's released source, and a key that later releases keep until its results change. Source
that differs from the record, such as a user's edit, has its own digest as its key.
"""

import ast
import functools
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from mmtlab.storage.records import compute_digest, write_text

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_RECORD_FILE = Path(__file__).with_suffix(".json")
_DOCSTRING_NODES = (ast.Module, ast.ClassDef, ast.FunctionDef)

_NORMALISATION = ("text/normalise.py", "text/graphemes.py", "text/languages.py")
_TRAINING_MODULES = (
    *("batches", "cuda_graphs", "data", "muon", "objective", "process_group", "progress"),
    *("random_state", "shared_memory_group", "stopping", "train_state", "trainer"),
)
# By component, relative to the package. Each built-in variant is a further component.
SOURCE_PATTERNS: dict[str, tuple[str, ...]] = {
    "attention_maps": ("probes/attention.py",),
    "category_alignment": ("vision/alignment.py", "text/english.py"),
    "demo_corpus": ("corpus/demo.py",),
    "guidance": (
        *("decoding/alternatives.py", "systems/candidates.py", "systems/guided.py"),
        *("vision/image_text.py", "vision/quantisation.py", "vision/siglip_text.py"),
        "studies/scoring/guidance.py",
    ),
    "meteor": ("evaluation/meteor/*.py",),
    "phrase_based": ("phrase_based/*.py",),
    # These are in `training` too. A key of their own lets a release retrain only pretrained models.
    "pretrained": (
        *(f"models/architectures/{x}*.py" for x in ("adapters", "hugging_face", "pretrained")),
        *("models/ops/frozen_loss.py", "models/ops/interleaved_attention.py"),
        *("models/ops/rms_norm.py", "models/ops/sparse_feed_forward.py"),
        "models/ops/sparsity.py",
    ),
    "subwords": ("text/subwords.py", "text/tokenizer.py"),
    "synthesis": ("systems/*.py", "decoding/*.py", "phrase_based/decoder.py", *_NORMALISATION),
    "training": (
        *("models/*.py", "models/architectures/*.py", "models/ops/*.py", "models/fusion/base.py"),
        *(f"training/{name}.py" for name in _TRAINING_MODULES),
        # For validation:
        *("decoding/beam.py", "decoding/search_rules.py", "decoding/translate.py"),
        *("evaluation/bleu.py", "text/hugging_face.py"),
    ),
    "translations": (
        *("evaluation/bleu.py", "evaluation/metrics.py", "evaluation/ter.py"),
        *("evaluation/wrong_images.py", "studies/scoring/jobs.py", *_NORMALISATION),
        *("decoding/beam.py", "decoding/search_rules.py"),
    ),
}


def compute_code_key(component: str) -> str:
    """Return the key of `component`, which is a name in `SOURCE_PATTERNS`."""
    return resolve_code_key(component, compute_pattern_digest(SOURCE_PATTERNS[component]))


def resolve_code_key(component: str, source_digest: str) -> str:
    """Return the recorded key if `source_digest` is the released one, and else `source_digest`."""
    entry = _read_record().get(component)
    return entry["key"] if entry and entry["digest"] == source_digest else source_digest


def compute_pattern_digest(patterns: Iterable[str]) -> str:
    """Return the source digest of the package's files that match the glob `patterns`."""
    files: list[Path] = []
    for pattern in patterns:
        if not (matches := sorted(_PACKAGE_DIRECTORY.glob(pattern))):  # edits would go undetected
            raise FileNotFoundError(
                f"The source pattern {pattern!r} matches no file in {_PACKAGE_DIRECTORY}."
            )
        files += matches
    return compute_source_digest(map(read_source, files))


def compute_source_digest(sources: Iterable[bytes]) -> str:
    """Digest Python `sources`, ignoring comments, docstrings, layout and the Python version."""
    return compute_digest([_serialise_source(source) for source in sources])


@functools.cache
def compute_plugin_digest(source: bytes) -> str:
    """Digest a plugin's file for `bundle.json`. Existing bundles fix this algorithm."""
    return compute_digest([ast.unparse(_parse_without_docstrings(source))])


@functools.cache
def read_source(file: Path) -> bytes:
    """Return `file` as this process first read it, which is the code that the process runs."""
    return file.read_bytes()


def find_stale_components(source_digests: Mapping[str, str]) -> list[str]:
    """Return the components whose digest in `source_digests` and in the record differ."""
    recorded = {component: entry["digest"] for component, entry in _read_record().items()}
    return sorted({component for component, _ in recorded.items() ^ source_digests.items()})


def write_code_keys(source_digests: Mapping[str, str], changed: Collection[str]) -> None:
    """Record `source_digests`. Only new components and those in `changed` get a new key."""
    kept_keys = {name: x["key"] for name, x in _read_record().items() if name not in changed}
    record = {
        component: {"digest": digest, "key": kept_keys.get(component, digest)}
        for component, digest in sorted(source_digests.items())
    }
    write_text(_RECORD_FILE, json.dumps(record, indent=1) + "\n")
    _read_record.cache_clear()


@functools.cache
def _read_record() -> dict[str, dict[str, str]]:
    return dict(json.loads(_RECORD_FILE.read_bytes()))


@functools.cache
def _serialise_source(source: bytes) -> str:
    return _serialise_node(_parse_without_docstrings(source))


def _serialise_node(node: object) -> str:
    """Unlike `ast.dump`, omit all empty and zero fields: new Python versions add such fields."""
    if isinstance(node, list):
        return f"[{','.join(map(_serialise_node, node))}]"
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return f"Constant({node.value!a})"
    if isinstance(node, ast.AST):
        fields = (f"{name}={_serialise_node(x)}" for name, x in ast.iter_fields(node) if x)
        return f"{type(node).__name__}({','.join(fields)})"
    return ascii(node)


def _parse_without_docstrings(source: bytes) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, _DOCSTRING_NODES) and ast.get_docstring(node):
            del node.body[0]
    return tree
