"""Models whose parameters are not simply used once in each pass."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.loops import two_models
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.runs import assert_agrees


def layer_thaws(run):
    model = mlp()
    model[2].requires_grad_(False)
    model, optimizer = wrapped(run, model, adamw)
    train(run, model, optimizer, range(3))
    model[2].requires_grad_(True)
    model[0].requires_grad_(False)
    train(run, model, optimizer, range(3, 6))
    return weights(model)


def an_expert_for_each_rank(run):
    experts, optimizer = wrapped(run, nn.ModuleList(mlp() for _ in range(5)), adamw)
    for step in range(4):
        run.backward(lambda rank, step=step: error_of(experts[rank + step % 2], step, rank))
        nn.utils.clip_grad_norm_(experts.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return weights(experts)


def block_called_twice(run, call=lambda block, x: block(x)):
    model, optimizer = wrapped(run, nn.ModuleList([nn.Linear(WIDTH, WIDTH), mlp()]))
    train(run, lambda x: call(model[1], call(model[1], model[0](x))), optimizer)
    return weights(model)


def reentrant_checkpoints(run):
    return block_called_twice(run, functools.partial(checkpoint, use_reentrant=True))


def other_checkpoints(run):
    return block_called_twice(run, functools.partial(checkpoint, use_reentrant=False))


def weight_without_its_module(run):
    model, optimizer = wrapped(run, mlp())
    train(run, lambda x: model[:4](x) @ model[4].weight.T, optimizer)
    return weights(model)


class OddShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.single = nn.Parameter(torch.ones(1))
        self.empty = nn.Parameter(torch.ones(0, 8))
        self.transposed = nn.Parameter(torch.randn(WIDTH, WIDTH).T / 4)
        self.convolution = nn.Conv2d(3, 3, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.convolution((x @ self.transposed).view(-1, 3, 2, 2)).reshape(-1, WIDTH)
        return x * self.scalar + self.single + self.empty.sum()


def odd_shapes(run):
    model, optimizer = wrapped(run, OddShapes())
    train(run, model, optimizer)
    assert model.transposed.stride() == (1, WIDTH)
    assert model.convolution.weight.is_contiguous(memory_format=torch.channels_last)
    return weights(model)


def fewer_elements_than_ranks(run):
    model, optimizer = wrapped(run, nn.PReLU())
    train(run, model, optimizer)
    return weights(model)


def fused_modules(run):
    modules = nn.ModuleList([nn.LSTM(WIDTH, WIDTH), nn.MultiheadAttention(WIDTH, 2)])
    model, optimizer = wrapped(run, modules)
    train(run, lambda x: model[1](model[0](x)[0], x, x)[0], optimizer)
    return weights(model)


def parametrized_after_wrapping(run):
    model, optimizer = wrapped(run, mlp())
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    train(run, model, optimizer)
    return weights(model)


def tied_embedding(run):
    model = nn.Sequential(nn.Embedding(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH))
    model[2].weight = model[0].weight
    model, optimizer = wrapped(run, model)
    train(run, lambda x: model(x.argmax(1)[None])[0], optimizer)
    return weights(model)


def gradient_penalty(run):
    model, optimizer = wrapped(run, mlp())

    def slope(x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0]

    train(run, slope, optimizer)
    return weights(model)


def group_added_later(run):
    model = mlp()
    optimizer = sgd(model[0].parameters())
    run.wrap(model, optimizer)
    train(run, model, optimizer, range(2))
    optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.01})
    train(run, model, optimizer, range(2, 5))
    return weights(model)


def compiled_block(run):
    model, optimizer = wrapped(run, mlp())
    train(run, torch.compile(model, backend="aot_eager"), optimizer)
    return weights(model)


@pytest.mark.parametrize(
    "loop",
    [
        layer_thaws,
        an_expert_for_each_rank,
        block_called_twice,
        reentrant_checkpoints,
        other_checkpoints,
        weight_without_its_module,
        odd_shapes,
        fewer_elements_than_ranks,
        fused_modules,
        two_models,
        parametrized_after_wrapping,
        tied_embedding,
        gradient_penalty,
        group_added_later,
        compiled_block,
    ],
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_agrees_with_one_process(cluster_of, ranks, loop, level):
    assert_agrees(cluster_of(ranks), loop, level=level)


def mixed_types(run):
    model = nn.ModuleList([mlp().bfloat16(), nn.Linear(WIDTH, WIDTH), mlp().half()])
    model, optimizer = wrapped(run, model)
    train(run, lambda x: model[2](model[1](model[0](x.bfloat16()).float()).half()), optimizer)
    return weights(model)


def test_mixed_types_agree_up_to_their_rounding(cluster_of, level):
    assert_agrees(cluster_of(2), mixed_types, rtol=2**-6, atol=2e-3, level=level)
