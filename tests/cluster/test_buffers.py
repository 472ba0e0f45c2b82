"""`sync_buffers`."""

import pytest
import torch
from torch import nn

from tests.support.models import WIDTH, error_of, mlp, weights, wrapped
from tests.support.runs import assert_identical, run_sharded


class Counter(nn.Module):
    def __init__(self, increment):
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.increment = increment
        self.seen = []

    def forward(self, x):
        self.seen.append(self.count.item())
        self.count = self.count + self.increment
        return x


def counting(run, passes):
    rank = run.ranks[0]
    model = nn.Sequential(Counter(10**rank), mlp(), nn.BatchNorm1d(WIDTH))
    model, optimizer = wrapped(run, model)
    for step in range(3):
        for index in range(passes(rank)):
            error_of(model, step, index, rank).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    result = list(model[0].seen), weights(model)
    if rank == 1:
        error_of(model.eval())
    return result


def two_passes(run):
    return counting(run, lambda _: 2)


def uneven_passes(run):
    return counting(run, lambda rank: 1 + rank)


@pytest.mark.parametrize("ranks", [2, 3])
def test_each_forward_and_each_step_has_the_first_ranks_buffers(cluster_of, ranks, level):
    results = cluster_of(ranks).run(run_sharded, loop=two_passes, level=level, sync_buffers=True)
    assert_identical(results, [(list(range(6)), results[0][1])] * ranks)


def test_uneven_passes_train_as_without_it(cluster_of, level):
    cluster = cluster_of(3)
    expected = cluster.run(run_sharded, loop=uneven_passes, level=level)
    assert expected[1][0] == list(range(0, 60, 10))
    for _, actual in cluster.run(run_sharded, loop=uneven_passes, level=level, sync_buffers=True):
        torch.testing.assert_close(actual, expected[0][1])
