"""Ray's own autoscaler, whose new hosts are processes on the head, with nominal GPUs."""

import json

import pytest

from helpers import TINY_ARGUMENTS
from sweeps import BackgroundCommand, read_progress
from testbed.cluster import Cluster
from testbed.hosts import create_bridge, remove_bridge

pytestmark = [pytest.mark.slow, pytest.mark.testbed]

HEAD_NODE_ID = (
    "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # as that provider names it
)
SMALL_STORE = {"object_store_memory": 100 << 20}
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "provider": {
        "type": "external",  # by its own name it needs a file that Ray's wheel lacks
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_NODE_ID,
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "gpu": {
            "resources": {"CPU": 3, "GPU": 1} | SMALL_STORE,
            "node_config": {},
            "max_workers": 2,
        },
    },
    "head_node_type": "ray.head.default",
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "idle_timeout_minutes": 5,
    "upscaling_speed": 1.0,
} | {
    f"{stage}_commands": []
    for stage in (
        "initialization",
        "setup",
        "head_setup",
        "worker_setup",
        "head_start_ray",
        "worker_start_ray",
    )
}


def test_runs_scale_a_cluster_up_from_zero_and_share_its_gpus(corpus, tmp_path):
    cluster = Cluster(tmp_path, (corpus,))
    head, output_directory = cluster.head, cluster.head.disk / "out"
    head.disk.mkdir()
    (head.disk / "autoscaler.json").write_text(json.dumps(CONFIG))
    create_bridge()
    try:
        cluster.start_head(
            *("--num-cpus=0", "--autoscaling-config=/tmp/autoscaler.json"),
            "--include-dashboard=false",
            MMTLAB_NOMINAL_GPUS="1",
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_NODE_ID,
            AUTOSCALER_UPDATE_INTERVAL_S="1",
        )
        study = "--variants text --trials 0 --seeds 6 --epochs 40 --out /tmp/out"
        settings = "--set cluster.runs_per_gpu=2 training.patience=40"
        arguments = ["sweep --data", corpus, *TINY_ARGUMENTS, study, settings]
        BackgroundCommand(head, *arguments, env={"MLFLOW_TRACKING_URI": ""}).wait()
    finally:
        head.power_off()
        remove_bridge()
    spans = [
        (p.epochs[0].ended_at, p.epochs[-1].ended_at)
        for p in read_progress(output_directory).values()
    ]
    max_concurrency = max(
        sum(start <= timestamp < end for start, end in spans) for timestamp, _ in spans
    )
    assert max_concurrency == 4  # two hosts, each with two runs on its GPU and a core to spare
