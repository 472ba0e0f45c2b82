"""The scenarios with which Paddle tests its own sharding, and their tolerances."""

import functools

import pytest
import torch
from torch import nn

from tests.support.models import weights
from tests.support.runs import assert_agrees, run_sharded, sample

SIZES = {"buffer_max_size": 2**21, "segment_size": 2**10}


def plain():
    return nn.Sequential(nn.Linear(1000, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 10))


def with_a_shared_layer():
    shared = nn.Linear(1000, 1000)
    parents = [nn.Sequential(shared, nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*parents, nn.GroupNorm(10, 1000), nn.Linear(1000, 10))


def scenario(run, same_data=False, parts=1, make=plain, scaling=False, exclude=None):
    model = make()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-5, eps=1e-4)
    scaler = torch.amp.GradScaler("cpu", init_scale=32768, enabled=scaling)
    run.wrap(model, optimizer, scaler=scaler, exclude_layer=eval(exclude or "[]", {"m": model}))

    def loss_of(step, part, rank):
        inputs = sample(step, 0 if same_data else rank, shape=(100, 1000)).chunk(parts)[part]
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :10].argmax(1))
        return scaler.scale(loss / parts)

    for step in range(5):
        for part in range(parts):
            run.backward(functools.partial(loss_of, step, part))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert not scaling or optimizer.committed_steps == 5
    return weights(model)


def assert_matches(cluster, expected, loop, rtol, atol, **options):
    for actual in cluster.run(run_sharded, loop=loop, **SIZES | options):
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize("same_data", [True, False])
def test_float32(cluster_of, same_data):
    cluster = cluster_of(2)
    loop = functools.partial(scenario, same_data=same_data)
    # At stage 1 every rank keeps whole gradients, as under data parallelism.
    matches = functools.partial(
        assert_matches, cluster, assert_agrees(cluster, loop, level="os", **SIZES)
    )
    matches(loop, 1e-6, 0, level="os_g", reduce_overlap=False, broadcast_overlap=False)
    matches(loop, 1e-6, 0, level="os_g", broadcast_groups=2)
    matches(loop, 1e-6, 1e-6, level="p_g_os")
    matches(loop, 1e-6, 1e-6, level="p_g_os", sync_comm=True)
    for level in ("os_g", "p_g_os"):
        matches(functools.partial(loop, parts=5), 1e-5, 1e-5, level=level)
        matches(loop, 1e-6, 1e-8, level=level, offload=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(cluster_of, dtype):
    cluster, loop = cluster_of(2), functools.partial(scenario, scaling=True)
    expected, _ = cluster.run(run_sharded, loop=loop, level="os_g", param_dtype=dtype, **SIZES)
    assert_matches(cluster, expected, loop, 1e-4, 1e-3, level="p_g_os", param_dtype=dtype)


def test_a_shared_layer_and_an_excluded_norm(cluster_of):
    cluster, loop = cluster_of(2), functools.partial(scenario, make=with_a_shared_layer)
    expected = assert_agrees(cluster, loop, level="os_g", **SIZES)
    for exclude in ("['GroupNorm']", "[id(m[3])]"):
        excluding = functools.partial(loop, exclude=exclude)
        assert_matches(cluster, expected, excluding, 1e-6, 1e-4, level="p_g_os", segment_size=0)
