import os

import pytest

from helpers import require_programs
from mmtlab.storage import s3
from testbed.cluster import REQUIRED_PROGRAMS, Cluster


@pytest.fixture(scope="package", autouse=True)
def require_isolation():
    if not os.environ.get("MMTLAB_ISOLATED"):
        pytest.skip("it creates namespaces and mounts, so it runs only under .ci/isolated")
    require_programs(*REQUIRED_PROGRAMS)


@pytest.fixture(scope="module")
def cluster(corpus, tmp_path_factory):
    """The test cluster. This process can reach its S3 and its MLflow."""
    with (
        Cluster(tmp_path_factory.mktemp("cluster"), (corpus,)) as test_cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in (test_cluster.environment | test_cluster.tracking_environment).items():
            patch.setenv(name, value)
        s3._get_s3_client.cache_clear()
        yield test_cluster
