"""Small models, and the pieces of a loop that most tests share."""

import torch
from torch import nn

from tests.support.runs import sample

WIDTH = 12


def mlp():
    return nn.Sequential(
        nn.Linear(WIDTH, 31), nn.Tanh(), nn.Linear(31, 17), nn.Tanh(), nn.Linear(17, WIDTH)
    )


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    # With the default epsilon, Adam would hide a gradient of the wrong scale.
    return torch.optim.AdamW(parameters, 0.02, eps=1e-2, weight_decay=0.1)


def error_of(function, *key):
    """The loss on a batch that differs from key to key."""
    inputs, targets = sample(*key, shape=(2, 4, WIDTH))
    return nn.functional.mse_loss(function(inputs).float(), targets)


def train(run, function, optimizer, steps=range(5)):
    for step in steps:
        run.backward(lambda rank, step=step: error_of(function, step, rank))
        optimizer.step()
        optimizer.zero_grad()


def wrapped(run, model, make_optimizer=sgd):
    optimizer = make_optimizer(model.parameters())
    run.wrap(model, optimizer)
    return model, optimizer


def weights(model):
    return {name: value.clone() for name, value in model.state_dict().items()}
