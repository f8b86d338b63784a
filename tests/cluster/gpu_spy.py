"""A plugin that records, in each worker, which GPUs Ray gave to each stage's work.

SPY_LOG names the file of records. With SPY_MIN_GPU_SHARE, work that has a smaller share runs out
of memory. With SPY_AWAIT_GPU, training waits until the cluster has a GPU.
"""

import functools
import json
import os
import sys
import time

import torch

from mmtlab.decoding.bundle import Bundle
from mmtlab.plugin import Fusion, variant
from mmtlab.studies.scoring import jobs
from mmtlab.studies.scoring.attention import AttentionJob
from mmtlab.training.train_state import TrainState
from mmtlab.vision.store import FeatureStore


@variant("spy", features=None)
class Spy(Fusion):
    """A text-only variant, since a plugin must define one."""


def record_calls(owner, name, get_stage):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments, **options):
        stage = get_stage(*arguments)
        share = ray.get_runtime_context().get_assigned_resources().get("GPU", 0)
        entry = {"stage": stage, "pid": os.getpid(), "gpu_ids": ray.get_gpu_ids(), "share": share}
        with open(os.environ["SPY_LOG"], "a") as log:  # noqa: PTH123
            print(json.dumps(entry | {"visible": os.getenv("CUDA_VISIBLE_DEVICES")}), file=log)
        min_share = json.loads(os.getenv("SPY_MIN_GPU_SHARE", "{}")).get(stage, 0)
        if share < min_share:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if stage == "training" and os.getenv("SPY_AWAIT_GPU") and not entry["gpu_ids"]:
            while "GPU" not in ray.cluster_resources():
                time.sleep(0.2)
            time.sleep(3)  # the driver counts hosts every 2 s
        return original(*arguments, **options)

    setattr(owner, name, wrapper)


if (ray := sys.modules.get("ray")) and ray.is_initialized():  # in a worker
    record_calls(FeatureStore, "write_shard", lambda store, *_: f"extracting {store.spec.layer}")
    record_calls(TrainState, "__init__", lambda *_: "training")
    record_calls(jobs, "load_translator", lambda *_: "loading")
    record_calls(jobs.NeuralEvaluationJob, "write_outputs", lambda _: "decoding")
    record_calls(jobs.WrongImageJob, "write_outputs", lambda _: "wrong images")
    record_calls(AttentionJob, "write_outputs", lambda _: "attention")
    record_calls(Bundle, "translate", lambda *_: "translating with a bundle")
