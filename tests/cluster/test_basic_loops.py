"""The commonest loops, against one process, in every configuration."""

import functools

import pytest
import torch
from torch import nn

from tests.support.models import WIDTH, adamw, error_of, mlp, train, weights, wrapped
from tests.support.runs import assert_agrees, assert_identical, run_sharded


def with_optimizer(run, kind, **options):
    model, optimizer = wrapped(run, mlp(), lambda parameters: kind(parameters, **options))
    train(run, model, optimizer)
    return weights(model)


def plain_adamw(run):
    return with_optimizer(run, adamw)


def nesterov(run):
    options = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.05}
    return with_optimizer(run, torch.optim.SGD, **options)


def groups_under_one_cycle(run):
    model = mlp()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.2},
        {"params": []},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = adamw(groups)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.1, 0.02], total_steps=9)
    run.wrap(model, optimizer)
    for step in range(8):
        train(run, model, optimizer, [step])
        scheduler.step()
    return weights(model)


def tied_weight(run):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), mlp(), nn.Linear(WIDTH, WIDTH))
    model[2].weight = model[0].weight
    train(run, *wrapped(run, model))
    assert model[2].weight is model[0].weight
    return weights(model)


def stock_clipping(run):
    model, optimizer = wrapped(run, mlp())
    norms = []
    for step, limit in enumerate([0.1, 100, 0.3, 0.05]):
        run.backward(functools.partial(error_of, model, step))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit))
        optimizer.step()
        optimizer.zero_grad()
    assert norms[0] > 0.1
    return weights(model), norms


def several_passes(run):
    model, optimizer = wrapped(run, mlp())
    for step, pattern in enumerate(["llS", "llS", "SS", "SlS", "S", "Sl", "lSll"]):
        for index, kind in enumerate(pattern):
            loss_of = functools.partial(error_of, model, step, index)
            if kind == "l":
                with run.no_sync(model):
                    run.backward(loss_of)
            else:
                run.backward(loss_of)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


LOOPS = [plain_adamw, nesterov, groups_under_one_cycle, tied_weight, stock_clipping, several_passes]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_agrees_with_one_process(cluster_of, ranks, transport, loop, level):
    assert_agrees(cluster_of(ranks, transport), loop, level=level)


@pytest.mark.parametrize("loop", LOOPS)
def test_overlap_broadcast_groups_and_transport_change_no_bit(cluster_of, loop, level):
    expected = cluster_of(3).run(run_sharded, loop=loop, level=level)
    for transport in ("shm", "gloo"):
        for options in (
            {"reduce_overlap": False},
            {"broadcast_overlap": False},
            {"reduce_overlap": False, "broadcast_overlap": False},
            {"broadcast_groups": 3},
        ):
            actual = cluster_of(3, transport).run(run_sharded, loop=loop, level=level, **options)
            assert_identical(actual, expected)


@pytest.mark.parametrize("size", [0, 1, 2**23])
def test_any_bucket_size_agrees(cluster_of, size, level):
    assert_agrees(cluster_of(2), stock_clipping, level=level, buffer_max_size=size)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.8, "dampening": 0.3, "weight_decay": 0.1}),
        (torch.optim.SGD, {"momentum": 0.5, "maximize": True, "weight_decay": 0.1}),
        (torch.optim.Adam, {"eps": 1e-2, "weight_decay": 0.1, "betas": (0.7, 0.9)}),
        (torch.optim.Adam, {"eps": 1e-2, "amsgrad": True, "betas": (0.9, 0.1)}),
        (torch.optim.Adam, {"eps": 1e-2, "weight_decay": 0.1, "decoupled_weight_decay": True}),
        (torch.optim.AdamW, {"eps": 1e-2, "amsgrad": True, "maximize": True, "betas": (0.9, 0.1)}),
        (torch.optim.AdamW, {"eps": 1e-2, "fused": True}),
    ],
)
def test_optimizer_options(cluster_of, kind, options):
    loop = functools.partial(with_optimizer, kind=kind, lr=0.03, **options)
    assert_agrees(cluster_of(2), loop, level="os_g")
