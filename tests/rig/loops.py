"""Loops that use what a GPU has and a CPU lacks, or has in another way."""

import copy
import tempfile

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardkeep.torch as sk
from tests.rig.streams import Side, used_here
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.optimizers import Counting
from tests.support.runs import Sharded


def with_dropout():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3), mlp(), nn.BatchNorm1d(WIDTH))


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
            x = model[2](used_here(x))
        return model[3:](used_here(x))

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


class Scaling(nn.Module):
    """Autograd saves its parameter itself, once within a change to a view."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(WIDTH))

    def forward(self, x):
        x = x * self.scale
        x[:1].mul_(self.scale)
        return x


def with_a_gradient_penalty(run):
    model, optimizer = wrapped(run, nn.Sequential(Scaling(), nn.LayerNorm(WIDTH), mlp()))

    def function(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return slope + model(x)

    train(run, function, optimizer)
    return weights(model)


def with_saved_parameters(run):
    model, optimizer = wrapped(run, nn.Sequential(mlp(), Scaling(), nn.LayerNorm(WIDTH)))
    train(run, model, optimizer)
    return weights(model)


def six_steps(run):
    model, optimizer = wrapped(run, with_dropout(), adamw)
    train(run, model, optimizer, range(6))
    return weights(model)


def saved_and_loaded(run):
    if not isinstance(run, Sharded):
        return six_steps(run)
    with tempfile.TemporaryDirectory() as folder:
        model, optimizer = wrapped(run, with_dropout(), adamw)
        train(run, model, optimizer, range(3))
        sk.save(folder, optimizer).result()
        model, optimizer = wrapped(run, with_dropout(), adamw)
        train(run, model, optimizer, range(sk.load(folder, optimizer), 6))
    return weights(model)


def tracking_a_tensor(run):
    """It comes back from a checkpoint on the device that it was on."""
    model, optimizer = wrapped(run, mlp())
    tracked = [torch.arange(3.0)]
    if isinstance(run, Sharded):
        with tempfile.TemporaryDirectory() as folder:
            sk.save(folder, optimizer, track=[tracked]).result()
            tracked.clear()
            sk.load(folder, optimizer, track=[tracked])
    assert tracked[0].device == model[0].weight.device
    return tracked


def filled_from_the_meta_device(run):
    def fill(module):
        if isinstance(module, nn.Linear | nn.BatchNorm1d):
            module.reset_parameters()

    with torch.device("meta"):
        model = with_dropout()
    if not isinstance(run, Sharded):
        model.to_empty(device="cpu").apply(fill)
    optimizer = sgd(model.parameters())
    run.wrap(model, optimizer, init_fn=fill)
    train(run, model, optimizer)
    return weights(model)


def with_two_kinds_of_optimizer(run):
    model = mlp()
    optimizers = [Counting(model[:3].parameters(), 0.02), adamw(model[3:].parameters())]
    run.wrap(model, optimizers)
    for step in range(4):
        error_of(model, step).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return weights(model), optimizers[0].state_dict()["state"]


def reading_and_editing_gradients(run):
    model, optimizer = wrapped(run, mlp())
    seen = []
    for step in range(3):
        error_of(model, step).backward()
        gradient = model[0].weight.grad
        seen += [gradient.abs().max(), gradient.sum(0)]
        gradient[::2] = 0
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), seen


def with_a_new_head(run):
    model, optimizer = wrapped(run, mlp(), adamw)
    head = nn.Linear(17, WIDTH)
    train(run, model, optimizer, range(2))
    model[4] = head
    optimizer.add_param_group({"params": head.parameters()})
    train(run, model, optimizer, range(2, 4))
    return weights(model)


DEVICE_LOOPS = [
    with_two_kinds_of_optimizer,
    reading_and_editing_gradients,
    with_a_new_head,
    scaled_with_an_overflow,
    in_bfloat16,
    all_on_a_side_stream,
    a_layer_on_a_side_stream,
    reentrant_checkpoint,
    other_checkpoint,
    with_a_gradient_penalty,
    with_saved_parameters,
    saved_and_loaded,
    tracking_a_tensor,
    filled_from_the_meta_device,
]
