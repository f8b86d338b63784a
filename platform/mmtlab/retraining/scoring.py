"""Scores bundles on the gate, on workers, since a cluster's head node has no GPU."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmtlab.cluster.executor import Executor
from mmtlab.decoding.bundle import Bundle
from mmtlab.decoding.manifest import BundleMember, StoredBundle
from mmtlab.retraining.gate import Gate
from mmtlab.storage import StoragePath, compute_digest, copy_file, list_files, remove_path
from mmtlab.systems.stored import BundleSystem
from mmtlab.utils.errors import InputError
from mmtlab.vision.store import FeatureStore

_BundleFiles = tuple[StoragePath, tuple[BundleMember, ...]]


def score_on_gate(
    gate: Gate, executor: Executor, cache: StoragePath, bundles: Mapping[str, Path]
) -> dict[str, float]:
    """Return the BLEU of each of `bundles`, which are on the driver's disk."""
    members = {
        role: StoredBundle.read_directory(bundle).manifest.members
        for role, bundle in bundles.items()
    }
    files: list[_BundleFiles] = [(bundles[role], members[role]) for role in bundles]
    score_bundle = partial(_score_bundle, gate)
    with ExitStack() as stack:
        if executor.is_local:
            scores = executor.map_jobs(score_bundle, files)
        elif any(member.alignment for ensemble in members.values() for member in ensemble):
            scores = map(score_bundle, files)  # only the driver has the parser and word vectors
        else:
            shared_files = [
                stack.enter_context(_share_bundle(gate, cache, *entry)) for entry in files
            ]
            scores = executor.map_jobs(score_bundle, shared_files)
        return dict(zip(bundles, scores, strict=True))


@contextmanager
def _share_bundle(
    gate: Gate, cache: StoragePath, bundle: StoragePath, members: tuple[BundleMember, ...]
) -> Iterator[_BundleFiles]:
    """Copy a bundle and its backbones to storage that every host can read."""
    directory = cache / "gate-bundles" / compute_digest(str(gate.directory), str(bundle))
    try:
        for entry in list_files(bundle):
            copy_file(entry.path, directory / "/".join(entry.path.parts[len(bundle.parts) :]))
        yield (
            directory,
            tuple(
                replace(member, recipe=FeatureStore(cache, member.recipe).store_backbone_weights())
                if member.recipe
                else member
                for member in members
            ),
        )
    finally:
        remove_path(directory)


def _score_bundle(gate: Gate, files: _BundleFiles) -> float:
    directory, members = files
    bundle = Bundle.load(directory)
    bundle.manifest = replace(bundle.manifest, members=members)
    if str(bundle.manifest.pair) != gate.pair:
        raise InputError(f"The champion is {bundle.manifest.pair}. Choose another --name.")
    return gate.compute_bleu(BundleSystem(bundle))
