"""Splits a system's requests into shards, and answers a shard on a worker."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import cast

from mmtlab.decoding.feature_extractor import FeatureCache, ImageInputs, share_feature_cache
from mmtlab.studies.harness.requests import Answer, Request
from mmtlab.systems.checks import load_checked_system
from mmtlab.systems.guided import GuidedSpec
from mmtlab.systems.hugging_face import HuggingFaceSpec
from mmtlab.systems.protocols import (
    ScoringSystem,
    TranslationSystem,
    cache_images,
    collate_images,
    create_images,
)
from mmtlab.systems.specs import StoredModelSpec, SystemSpec
from mmtlab.utils.hardware import configure_memory_management, release_gpu_memory

# A shard is the most work that a kill can lose. Only fast systems gain from large ones.
_SHARD_SIZES: dict[type, int] = {StoredModelSpec: 1024, HuggingFaceSpec: 256}
_DEFAULT_SHARD_SIZE = 64
_MAX_SHARD_FEATURE_VALUES = 1 << 24
_MAX_FEATURE_CACHE_BYTES = 1 << 30

# A worker's state. Bundles with one backbone share features, so an image is embedded once.
_loaded_systems: dict[str, TranslationSystem] = {}
_feature_cache: FeatureCache = {}


@dataclass(frozen=True)
class Job:
    spec: SystemSpec
    system_key: str
    sources: Sequence[str]
    targets: Sequence[str] | None  # None: translate
    images: ImageInputs


def split_into_shards(spec: SystemSpec, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
    """Yield shards of one task and one set of image inputs, sorted by image and then by length."""
    groups = defaultdict(list)
    for request in requests:
        groups[request.target is None, id(request.image and request.image.inputs)].append(request)
    for group in groups.values():
        max_size = _SHARD_SIZES.get(type(spec), _DEFAULT_SHARD_SIZE)
        features = group[0].image.inputs.features if group[0].image else ()
        if value_count := sum(math.prod(array.shape[1:]) for array in features):
            max_size = min(max_size, 1 + _MAX_SHARD_FEATURE_VALUES // value_count)
        group.sort(key=lambda request: (-len(request.source), request.source))
        if not isinstance(spec, GuidedSpec):  # which searches once per source, for all its images
            group.sort(key=lambda request: request.image_key)
        yield from batched(group, math.ceil(len(group) / math.ceil(len(group) / max_size)))


def create_job(spec: SystemSpec, key: str, shard: Sequence[Request], sends_files: bool) -> Job:
    """With `sends_files`, the job contains the local images, for a worker on another host."""
    inputs = collate_images([request.image for request in shard if request.image])
    if sends_files and inputs.images:
        contents = {x: x.read_bytes() for x in set(inputs.images) if isinstance(x, Path)}
        images = [contents[x] if isinstance(x, Path) else x for x in inputs.images]
        inputs = replace(inputs, images=images)
    targets = [request.target for request in shard if request.target is not None]
    return Job(spec, key, [request.source for request in shard], targets or None, inputs)


def run_job(job: Job) -> Sequence[Answer]:
    configure_memory_management()
    if job.system_key not in _loaded_systems:
        _loaded_systems.clear()  # two large models may not fit in memory
        release_gpu_memory()
        _loaded_systems[job.system_key] = load_checked_system(job.spec)
    if sum(features.nbytes for features in _feature_cache.values()) > _MAX_FEATURE_CACHE_BYTES:
        _feature_cache.clear()
    system, images = _loaded_systems[job.system_key], create_images(job.images)
    with share_feature_cache(_feature_cache), cache_images(system):
        if job.targets is None:
            return system.translate(job.sources, images)
        return cast(ScoringSystem, system).score(job.sources, job.targets, images)


def release_worker_state() -> None:
    """Call this after `run_job` has run in the driver, whose image files may change later."""
    _loaded_systems.clear()
    _feature_cache.clear()
    release_gpu_memory()
