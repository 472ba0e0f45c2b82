"""Several models under `job.steps()`, and in one checkpoint. test_trainers.py kills a GAN."""

import functools

import pytest
import torch

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.models import adamw, error_of, mlp, sgd, weights, wrapped
from tests.support.runs import Sharded, run_sharded, run_unsharded


def in_turns(run, first, end, folder=None, looping=False):
    """The second model is stepped twice, and the first then learns from its new weights."""
    (one, of_one), (other, of_other) = wrapped(run, mlp(), adamw), wrapped(run, mlp(), sgd)
    teacher = mlp().requires_grad_(False)
    run.wrap(teacher, None)
    if first:
        sk.load(folder, [of_one, of_other])
    for step in sk.init().steps(end, checkpoint_dir=folder) if looping else range(first, end):
        for turn, optimizer in enumerate([of_other, of_other, of_one]):
            optimizer.zero_grad()
            key = step, turn
            run.backward(lambda rank, k=key: error_of(lambda x: other(one(teacher(x))), *k, rank))
            optimizer.step()
    if folder and not looping:
        sk.save(folder, [of_one, of_other]).result()
    return weights(one), weights(other)


def test_they_share_each_step_and_each_checkpoint(tmp_path, level):
    for end in (2, 5):
        loop = functools.partial(in_turns, first=0, end=end, folder=tmp_path, looping=True)
        with Cluster(2) as cluster:
            actual, _ = cluster.run(run_sharded, loop=loop, level=level)
            assert cluster.finish() == [0]
    expected = run_unsharded(functools.partial(in_turns, first=0, end=5), 2)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    assert sorted(int(path.name.split("-")[1]) for path in tmp_path.glob("step-*")) == [2, 5]


def test_a_plain_loop_saves_and_loads_them_as_one(tmp_path):
    for first in (0, 2):
        loop = functools.partial(in_turns, first=first, end=first + 2, folder=tmp_path)
        with Cluster(2) as cluster:
            actual, _ = cluster.run(run_sharded, loop=loop, level="os_g")
    expected = run_unsharded(functools.partial(in_turns, first=0, end=4), 2)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def with_other_options(job):
    with pytest.raises(sk.UsageError, match="Wrap them before"):
        job.steps(1)
    sizes = 256, 512
    runs = [Sharded(job.rank, {"level": "os", "buffer_max_size": size}) for size in sizes]
    held = [wrapped(run, mlp()) for run in runs]
    return job.steps(len(held))


def test_options_that_cannot_be_shared_are_named():
    with Cluster(2) as cluster:
        assert_all_fail(cluster.attempt(with_other_options), sk.UsageError, "buffer_max_size=256")
