import contextlib
import gc
import os

import pytest

pytest.register_assert_rewrite("tests.support")
os.environ["OMP_NUM_THREADS"] = "1"  # Further threads would only spin, on such small models.

from tests.support.cluster import Cluster  # noqa: E402
from tests.support.runs import LEVELS  # noqa: E402
from tests.support.zygote import zygote  # noqa: E402
from tools.hosts import two_hosts  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would spend half a second on PyTorch itself.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(scope="session", autouse=True)
def _warm_starts():
    with zygote():
        yield


@pytest.fixture(scope="session")
def cluster_of(_warm_starts):
    """Returns a function that gives a running job. Tests share it, since trainers start slowly."""
    clusters = {}

    def get(ranks, transport="shm"):
        key = ranks, transport
        if key in clusters and not clusters[key].healthy:
            clusters.pop(key).close()
        if key not in clusters:
            clusters[key] = Cluster(ranks, "--transport", transport, "--timeout", 60)
        return clusters[key]

    yield get
    for cluster in clusters.values():
        with cluster:
            assert not cluster.healthy or cluster.finish() == [0]


@pytest.fixture
def mesh_cluster(cluster_of):
    """Four ranks that only mesh tests share, since their process group would change other tests."""
    return cluster_of(4, "auto")


@pytest.fixture(params=LEVELS)
def level(request):
    return request.param


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(two_hosts())
        except PermissionError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
        yield made
