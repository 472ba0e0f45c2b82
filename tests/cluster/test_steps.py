"""`steps()` without faults, batches, and the small collectives."""

import collections
import contextlib
import pathlib
import random

import numpy
import pytest
import torch

import shardkeep.torch as sk
from shardkeep import batches
from shardkeep.packing import pack, unpack
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.kept import assert_same
from tests.support.models import adamw, error_of, mlp, weights, wrapped
from tests.support.runs import Sharded, assert_agrees


def busy_loop(run):
    """Skips an iteration, leaves early, and has ranks that read weights and use experts alone."""
    model = torch.nn.ModuleList([mlp(), mlp(), mlp()])
    optimizer = adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run.wrap(model, optimizer)
    sharded = hasattr(optimizer, "steps")
    for first, total in [(0, 12), (8, 14)]:
        for step in optimizer.steps(total, [scheduler]) if sharded else range(first, total):
            if step == 3:
                continue
            optimizer.zero_grad(set_to_none=step % 2 == 0 and step < 6)
            run.backward(lambda rank, step=step: error_of(model[(rank + step) % 3], step, rank))
            optimizer.step()
            if step % 3 == 1 and 0 in run.ranks:
                assert model[0][0].weight.isfinite().all()
            if sharded:
                assert sk.init().all_reduce(step, "max") == step
            scheduler.step()
            if step == 5:
                optimizer.zero_grad(set_to_none=False)
            if step == 7:
                break
    assert not sharded or optimizer.committed_steps == 14
    return weights(model)


def test_a_kept_loop_equals_one_process(level):
    with Cluster(2, "--replicas", 1) as cluster:
        assert_agrees(cluster, busy_loop, level=level)
        metrics = cluster.metrics(0)
        assert metrics["shardkeep_stage_bytes_total", "replicate"] > 0
        assert metrics["shardkeep_steps_total", "committed"] == 14
        assert cluster.finish() == [0]


def test_one_that_is_not_kept_does_too(cluster_of, level):
    assert_agrees(cluster_of(2), busy_loop, level=level)


def misuse(job, how):
    _, optimizer = wrapped(Sharded(job.rank, {"level": "os"}), mlp())
    for _ in optimizer.steps(**{"total": 2} | how):
        optimizer.step()


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ({"total": -1}, "must not be negative"),
        ({"total": 1.5}, "whole number"),
        ({"checkpoint_every": 5}, "need a checkpoint_dir"),
        ({"checkpoint_dir": "x", "keep_last": 0}, "at least 1"),
        ({"checkpoint_dir": 5}, "path of a directory"),
        ({"checkpoint_dir": "s3://"}, "no place in a bucket"),
        ({"checkpoint_dir": pathlib.Path("s3://bucket/../run")}, "no place in a bucket"),
        ({"track": [5]}, "cannot be tracked"),
        ({"track": {"a": 1}}, "Pass a list"),
        ({"track": [{"a": range(3)}]}, "nothing is pickled"),
    ],
)
def test_misuse_is_explained(cluster_of, how, text):
    assert_all_fail(cluster_of(2).attempt(misuse, how=how), sk.UsageError, text)


def collectives(job):
    own = job.rank + 1
    job.barrier()
    return [
        job.all_reduce({"n": own, "t": [torch.full((2,), own / 2)]}),
        job.all_reduce(own, "mean"),
        job.all_reduce(numpy.array([own, -own]), op="max").tolist(),
        job.all_reduce(torch.tensor([own, -own]), op="min"),
        job.all_gather("x" * own),
        job.broadcast(None if job.rank == 2 else own, src=2),
        job.broadcast(own, 1),
    ]


def test_collectives(cluster_of):
    summed = {"n": 6, "t": [torch.tensor([3.0, 3.0])]}
    expected = [summed, 2, [3, -1], torch.tensor([1, -3]), ["x", "xx", "xxx"], None, 2]
    assert_same(cluster_of(3, "gloo").run(collectives), [expected] * 3)


def mismatched(job, shapes):
    return (
        job.all_reduce(torch.ones(1 + job.rank))
        if shapes
        else job.all_reduce(1, ["sum", "max"][job.rank])
    )


def test_collectives_that_do_not_match_are_refused(cluster_of):
    assert_all_fail(
        cluster_of(2).attempt(mismatched, shapes=True), sk.UsageError, "differ in shape"
    )
    assert_all_fail(
        cluster_of(2).attempt(mismatched, shapes=False), sk.UsageError, "rank 1 has called"
    )


def wait_for_all(job):
    job.barrier()


def test_a_rank_that_has_ended_is_named_in_a_collective():
    with Cluster(2) as cluster:
        cluster.dismiss(1)
        assert_all_fail(
            cluster.attempt(wait_for_all, answering=[0]), sk.StepAborted, "rank 1's trainer"
        )


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 100, 1000])
def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(size):
    epochs = [batches.samples_at(epoch * size, range(size), size, 7) for epoch in range(3)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size < 16 or len({*map(tuple, epochs), tuple(range(size))}) == 4


def test_the_order_never_changes_since_checkpoints_resume_in_it():
    assert batches.samples_at(995, range(8), 1000, 0) == [42, 675, 376, 247, 55, 711, 678, 703]


def test_a_batch_is_the_same_at_any_world_size():
    def shares(size):
        jobs = [sk.Job("job", rank, size, None) for rank in range(size)]
        weights = [job.batch_weight(10) for job in jobs]
        parts = [job.batch_indices(7, 33, global_batch=10) for job in jobs]
        assert weights == pytest.approx([len(part) * size / 10 for part in parts])
        return [index for part in parts for index in part]

    assert all(shares(size) == shares(1) for size in range(2, 11))
    with pytest.raises(sk.UsageError, match="needs a sample"):
        shares(11)


def loaded_batches(job, workers, follow):
    """The loop is made to repeat step 2, as after a fault."""
    sampler = sk.BatchSampler(40, 4)
    loader = torch.utils.data.DataLoader(range(40), batch_sampler=sampler, num_workers=workers)
    assert [batch.tolist() for batch in loader] == [job.batch_indices(s, 40, 4) for s in range(10)]

    def steps():
        try:
            for step in [20, 21, 22, 22, 23]:
                batches.POSITION.step = step
                batches.POSITION.turn += 1
                yield step
        finally:
            batches.POSITION.step = None

    with contextlib.closing(steps()) as loop:
        for step, batch in zip(loop, sampler.follow(loader) if follow else loader, strict=False):
            assert batch.tolist() == job.batch_indices(step, 40, 4)


def test_a_sampler_follows_the_loop_or_says_that_it_cannot(cluster_of):
    cluster_of(2).run(loaded_batches, workers=0, follow=False)
    cluster_of(2).run(loaded_batches, workers=1, follow=True)
    outcomes = cluster_of(2).attempt(loaded_batches, workers=1, follow=False)
    assert_all_fail(outcomes, sk.UsageError, "sampler.follow(loader)")


def drawn(draw, depth=3):
    leaves = [None, True, -(2**70), 0.1, float("inf"), "é\n", b"\0\1", numpy.float32(2)]
    if depth == 0:
        return draw.choice(leaves)
    items = [drawn(draw, draw.randrange(depth)) for _ in range(draw.randrange(4))]
    keyed = dict(zip(draw.sample([1, "a", (2, "b"), None], len(items)), items, strict=True))
    kinds = [items, tuple(items), keyed, collections.OrderedDict(keyed), set(keyed)]
    return draw.choice([*kinds, collections.Counter(list(keyed)), collections.deque(items, 5)])


def test_plain_data_comes_back_with_its_types():
    for seed in range(300):
        value = drawn(random.Random(seed))
        assert unpack(pack(value)) == value
        assert type(unpack(pack(value))) is type(value)
    for dtype in (torch.bfloat16, torch.bool, torch.int64, torch.complex128):
        tensors = [torch.ones(3, 2, dtype=dtype).t(), torch.ones((), dtype=dtype), torch.ones(0, 2)]
        torch.testing.assert_close(unpack(pack(tensors)), tensors, rtol=0, atol=0)
    with pytest.raises(sk.UsageError, match="not written by"):
        unpack(pack(1)[:-1])
