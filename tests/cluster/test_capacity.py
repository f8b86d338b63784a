import pytest

from mmtlab.cluster import executor
from mmtlab.cluster.capacity import Capacity, compute_runs_per_gpu
from mmtlab.studies.config.loader import build_settings
from mmtlab.studies.execution import create_study_executor
from mmtlab.utils.gpus import Gpu

HOSTS = [{"CPU": 16}, {"CPU": 8, "GPU": 2}, {"CPU": 2, "GPU": 1}, {"GPU": 1}]
GB = 1 << 30


@pytest.mark.parametrize(
    ("runs_per_gpu", "expected"), [(0, (26, 0, 0)), (1, (3, 3, 1)), (3, (8, 3, 0.3333))]
)
def test_worker_requires_a_core_and_a_gpu_on_the_same_host(runs_per_gpu, expected):
    assert Capacity.from_hosts(HOSTS, runs_per_gpu) == Capacity(*expected)


@pytest.mark.parametrize(
    ("cores", "gpus", "small_runs", "memory", "expected"),
    [
        (16, 1, 24, 80 * GB, 4),
        (16, 1, 24, 8 * GB, 2),
        (16, 1, 24, 2 * GB, 1),
        (16, 8, 99, 80 * GB, 2),  # with more, the cores would run out and leave GPUs idle
        (64, 8, 12, 80 * GB, 1),  # and so would the runs
        (16, 1, 0, 80 * GB, 1),
        (16, 0, 24, 80 * GB, 1),  # an autoscaler has yet to add one
    ],
)
def test_small_runs_share_a_gpu_where_none_is_left_idle(cores, gpus, small_runs, memory, expected):
    assert (
        compute_runs_per_gpu([{"CPU": 4}, {"CPU": cores, "GPU": gpus}], small_runs, memory)
        == expected
    )


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"preset": "cpu"}, 0.25),
        ({"preset": "best"}, 0.3333),  # three variants, with two trials of each at once
        ({"preset": "cpu", "variants": "text"}, 1),
        ({"preset": "cpu", "variants": "text", "trials": 48, "seeds": 4}, 0.5),  # the final runs
        ({"preset": "tiny", "training.consistency": 1}, 1),
        ({"preset": "cpu", "cluster.runs_per_gpu": 2}, 0.5),
        ({"preset": "cpu", "variants": "text", "trials": 0, "seeds": 1}, 1),
        ({"preset": "cpu", "workers": 2}, 1),
        ({"preset": "cpu", "variants": "doubly_attentive"}, 1),
        ({"preset": "cpu", "space": {"model.hidden": [256, 2048]}}, 1),
        ({"preset": "thesis"}, 1),
    ],
)
def test_gpu_share_depends_on_the_study(options, share, monkeypatch, tmp_path):
    monkeypatch.setattr(executor.Executor, "_list_hosts", lambda _: [{"CPU": 16, "GPU": 2}])
    monkeypatch.setattr(executor, "get_usable_gpus", lambda: [Gpu("L4", 24 * GB)] * 2)
    assert (
        create_study_executor(build_settings(options), tmp_path / "ray.log").capacity.gpu_share
        == share
    )
