"""`shardkeep.hf.Trainer` on a tiny random Llama, against the stock Trainer in one process."""

import importlib

import pytest

from tests.support.processes import run


def call(job, case, **arguments):
    return getattr(importlib.import_module("tests.support.hf_cases"), case)(job, **arguments)


@pytest.fixture
def cluster(cluster_of):
    """Not shared with other tests, which Accelerate's process group would change."""
    return cluster_of(2, "auto")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    result = run("python", "-m", "tests.support.hf_cases", folder)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
@pytest.mark.parametrize("variant", ["plain", "accumulating", "bf16", "lora"])
def test_it_trains_saves_and_resumes_as_the_stock_one(cluster, reference, tmp_path, variant, level):
    arguments = {"reference": reference, "folder": tmp_path, "variant": variant, "level": level}
    cluster.run(call, case="follows_the_stock_trainer", **arguments)


def test_the_loss_and_the_tokens_without_padding_reach_the_metrics(cluster, tmp_path):
    def tokens():
        return sum(cluster.metrics(rank).get("shardkeep_tokens_total", 0) for rank in range(2))

    before = tokens()
    logged = cluster.run(call, case="trains_once", folder=tmp_path)[0]
    assert tokens() - before == 6 * 2 * 8 * 14
    losses = [cluster.metrics(rank)["shardkeep_loss"] for rank in range(2)]
    assert sum(losses) / 2 == pytest.approx(logged, abs=1e-4)


def test_the_stock_trainer_and_accelerate_say_what_to_use(cluster, tmp_path):
    cluster.run(call, case="stock_tools_say_what_to_use", folder=tmp_path)
