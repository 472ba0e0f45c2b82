"""A run with FSDP2 moves in with its moments."""

import functools
from unittest import mock

import pytest
import torch

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.models import adamw, mlp, sgd, train, weights
from tests.support.processes import run as run_program
from tests.support.runs import run_sharded, run_unsharded

SCRIPT = """
import tests.support.warm
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from tests.support.models import adamw, error_of, mlp
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
model = fully_shard(mlp(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
head = {"params": model[4].parameters(), "lr": 0.1}
optimizer = adamw([head, {"params": model[:4].parameters()}])
for step in range(3):
    error_of(model, step, torch.distributed.get_rank()).backward()
    optimizer.step()
    optimizer.zero_grad()
state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
dcp.save(state, checkpoint_id=sys.argv[1])
torch.distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp2")
    (folder / "script.py").write_text(SCRIPT)
    result = run_program("shardkeep", "run", "-n", 2, folder / "script.py", folder / "saved")
    assert result.returncode == 0, result.stderr
    return folder / "saved"


def going_on(run, folder=None, make=adamw, layers=5):
    model = mlp()[:layers]
    head = {"params": model[-1].parameters(), "lr": 0.5 if folder else 0.1}
    optimizer = make([{"params": model[:-1].parameters()}, head])
    run.wrap(model, optimizer)
    with mock.patch("shardkeep.torch._loading._BYTES_AT_A_TIME", 1000):
        first = sk.load(folder, optimizer) if folder else 0
    train(run, model, optimizer, range(first, 6))
    return weights(model), first or 3


def test_it_goes_on_as_one_process_would(cluster_of, saved, level):
    loop = functools.partial(going_on, folder=saved)
    for result in cluster_of(2).run(run_sharded, loop=loop, level=level):
        torch.testing.assert_close(result, run_unsharded(going_on, 2), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "text"),
    [({"layers": 3}, 'only one of the two has "4.bias"'), ({"make": sgd}, "lack the option")],
)
def test_another_model_or_optimizer_is_refused(cluster_of, saved, options, text):
    loop = functools.partial(going_on, folder=saved, **options)
    assert_all_fail(cluster_of(2).attempt(run_sharded, loop=loop, level="os"), sk.UsageError, text)


def resuming(run, folder):
    model = mlp()
    run.wrap(model, optimizer := adamw(model.parameters()))
    next(iter(optimizer.steps(3, checkpoint_dir=folder)))


def test_a_loop_does_not_start_anew_beside_it(saved):
    with Cluster(2) as cluster:
        loop = functools.partial(resuming, folder=saved.parent)
        outcomes = cluster.attempt(run_sharded, loop=loop, level="os")
        assert_all_fail(outcomes, sk.UsageError, "Read it with sk.load")
