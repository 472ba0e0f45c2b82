"""The scenario with which Paddle tests its own stage 2."""

import functools

import pytest
import torch
from torch import nn

from tests.support.models import weights, wrapped
from tests.support.runs import assert_agrees, run_sharded, sample


def scenario(run, same_data, parts=1):
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 10))
    adamw = functools.partial(torch.optim.AdamW, lr=1e-3, weight_decay=1e-5, eps=1e-4)
    model, optimizer = wrapped(run, model, adamw)

    def loss_of(step, part, rank):
        inputs = sample(step, 0 if same_data else rank, shape=(100, 1000)).chunk(parts)[part]
        return nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1)) / parts

    for step in range(5):
        for part in range(parts):
            run.backward(functools.partial(loss_of, step, part))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("same_data", [True, False])
def test_stage_two(cluster_of, same_data):
    cluster = cluster_of(2)
    loop = functools.partial(scenario, same_data=same_data)
    size = {"buffer_max_size": 2**21}
    # At stage 1 every rank keeps whole gradients, as under data parallelism.
    expected = assert_agrees(cluster, loop, level="os", **size)
    for options in ({"reduce_overlap": False, "broadcast_overlap": False}, {"broadcast_groups": 2}):
        for actual in cluster.run(run_sharded, loop=loop, level="os_g", **size, **options):
            torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0)
    merged = functools.partial(loop, parts=5)
    for actual in cluster.run(run_sharded, loop=merged, level="os_g", **size):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
