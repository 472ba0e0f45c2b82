"""Loops that use what a GPU has and a CPU lacks, or has in another way."""

import copy
import tempfile

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardkeep.torch as sk
from tests.rig.streams import Side
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.runs import Sharded


def with_dropout():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), mlp())


def scaled_with_an_overflow(run):
    model, optimizer = wrapped(run, mlp())
    kind = torch.get_default_device().type
    scaler = torch.amp.GradScaler(kind, init_scale=1024, growth_interval=2)
    for step in range(6):
        scaler.scale(error_of(model, step) * (torch.inf if step == 2 else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert scaler.get_scale() == 2048  # It has grown twice, and backed off once.
    return weights(model)


def under_autocast(run):
    model, optimizer = wrapped(run, mlp())
    function = torch.autocast(torch.get_default_device().type, torch.bfloat16)(model)
    train(run, function, optimizer)
    assert function(torch.ones(WIDTH)).dtype == torch.bfloat16
    return weights(model)


def in_bfloat16(run):
    """One process keeps the float32 masters by hand."""
    model = mlp().bfloat16()
    masters = model if isinstance(run, Sharded) else copy.deepcopy(model).float()
    optimizer = sgd(masters.parameters())
    run.wrap(model, optimizer)
    for step in range(4):
        error_of(lambda x: model(x.bfloat16()), step).backward()
        if masters is not model:
            for master, parameter in zip(masters.parameters(), model.parameters(), strict=True):
                master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
        if masters is not model:
            model.load_state_dict(masters.state_dict())
    return weights(model)


def all_on_a_side_stream(run):
    model, optimizer = wrapped(run, mlp())
    with Side().between_fork_and_join():
        train(run, model, optimizer)
        return weights(model)


def a_layer_on_a_side_stream(run):
    model, optimizer = wrapped(run, mlp())
    side = Side()

    def function(x):
        x = model[:2](x)
        with side.between_fork_and_join():
            x = model[2](x)
        return model[3:](x)

    train(run, function, optimizer)
    return weights(model)


def checkpointed(run, reentrant):
    model, optimizer = wrapped(run, with_dropout())
    train(run, lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant), optimizer)
    return weights(model)


def reentrant_checkpoint(run):
    return checkpointed(run, reentrant=True)


def other_checkpoint(run):
    return checkpointed(run, reentrant=False)


def resumed(run, stretch):
    """Trains for six steps. The sharded run does that in two stretches, with a model for each."""
    with tempfile.TemporaryDirectory() as folder:
        for first, end in [(0, 3), (3, 6)] if isinstance(run, Sharded) else [(0, 6)]:
            torch.manual_seed(first)
            model, optimizer = wrapped(run, with_dropout(), adamw)
            steps = stretch(optimizer, folder, first, end) if isinstance(run, Sharded) else range(6)
            train(run, model, optimizer, steps)
    return weights(model)


def saved_and_loaded(run):
    def stretch(optimizer, folder, first, end):
        assert first == 0 or sk.load(folder, optimizer) == first
        yield from range(first, end)
        sk.save(folder, optimizer).result()

    return resumed(run, stretch)


def resumed_under_steps(run):
    def stretch(optimizer, folder, first, end):
        for expected, step in enumerate(optimizer.steps(end, checkpoint_dir=folder), first):
            assert step == expected
            yield step

    return resumed(run, stretch)


DEVICE_LOOPS = [
    scaled_with_an_overflow,
    in_bfloat16,
    all_on_a_side_stream,
    a_layer_on_a_side_stream,
    reentrant_checkpoint,
    other_checkpoint,
    saved_and_loaded,
    resumed_under_steps,
]
