"""Draws models, options and sequences of what loops do, and compares with one process."""

import contextlib
import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.loops import OPTIMIZERS
from tests.support.models import WIDTH, error_of, mlp, weights
from tests.support.runs import assert_agrees

LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.GRUCell(WIDTH, WIDTH),
    lambda: nn.PReLU(),
    mlp,
]
CALLS = [
    lambda layer, x: layer(x),
    lambda layer, x: layer(layer(x)),
    functools.partial(checkpoint, use_reentrant=False),
    lambda layer, x: checkpoint(layer, x.requires_grad_(), use_reentrant=True),
    lambda layer, x: x + next(layer.parameters()).flatten()[:1],
]


class RandomLoop:
    """Every rank draws the same, and plays its own part."""

    def __init__(self, run, seed):
        self.run = run
        self.draw = draw = random.Random(seed)
        layers = [draw.choice(LAYERS)() for _ in range(draw.randint(2, 6))]
        self.model = nn.ModuleList([*layers, draw.choice(layers)])
        self.parameters = list(self.model.parameters())
        draw.choice(self.parameters).requires_grad_(False)
        kind, options = draw.choice(OPTIMIZERS)
        self.optimizer = kind(self.parameters, lr=0.01, **options)
        run.wrap(
            self.model,
            self.optimizer,
            buffer_max_size=draw.choice([0, 64, 300, 2**20]),
            segment_size=draw.choice([0, WIDTH, 200]),
            broadcast_groups=draw.randint(1, 2),
            **{name: draw.random() < 0.3 for name in ("sync_comm", "offload")},
            **{name: draw.random() < 0.7 for name in ("reduce_overlap", "broadcast_overlap")},
        )
        self.seen, self.aliases, self.saved = [], [], None

    def play(self):
        anywhere = [self.read, self.write, self.alias, self.evaluate, self.save, self.load]
        for _ in range(6):
            for action in self.draw.choices([*anywhere, self.toggle], k=self.draw.randint(0, 3)):
                action()
            for _ in range(self.draw.randint(1, 3)):
                self.backward()
            for action in self.draw.choices([*anywhere, self.clip], k=self.draw.randint(0, 2)):
                action()
            self.optimizer.param_groups[0]["lr"] = self.draw.uniform(0, 0.02)
            self.optimizer.step()
            self.optimizer.zero_grad(set_to_none=self.draw.random() < 0.8)
        return weights(self.model), self.optimizer.state_dict()["state"], self.seen

    def path(self):
        steps = [(self.draw.choice(CALLS), layer) for layer in self.model]
        steps = self.draw.sample(steps, self.draw.randint(1, len(steps)))
        return lambda x: functools.reduce(
            lambda y, s: s[0](s[1], y).tanh(), steps, x.requires_grad_()
        )

    def backward(self):
        alike = self.draw.random() < 0.5
        paths = [self.path() for _ in range(self.run.size)]
        key = self.draw.randrange(1000)
        with self.run.no_sync(self.model) if key % 3 == 0 else contextlib.nullcontext():
            self.run.backward(lambda rank: error_of(paths[0 if alike else rank], key, rank))

    def clip(self):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters, 0.1))

    def toggle(self):
        parameter = self.draw.choice(self.parameters)
        parameter.requires_grad_(not parameter.requires_grad)

    def read(self):
        self.seen.append(nn.utils.parameters_to_vector(self.parameters).detach())
        self.seen.extend(alias.clone() for alias in self.aliases)

    @torch.no_grad()
    def write(self):
        parameter = self.draw.choice(self.parameters)
        targets = [parameter, parameter.data, parameter.view(-1)[::2], *self.aliases]
        self.draw.choice(targets).mul_(0.9)

    def alias(self):
        self.aliases = [*self.aliases[-1:], self.draw.choice(self.parameters).detach()]

    def evaluate(self):
        layer, mode = self.draw.choice(self.model), self.draw.choice([0, 1, 2])
        if self.draw.randrange(self.run.size) in self.run.ranks:
            with [torch.no_grad, torch.inference_mode, torch.enable_grad][mode]():
                error_of(layer)

    def save(self):
        self.saved = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

    def load(self):
        if self.saved:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))


def play(run, seed):
    return RandomLoop(run, seed).play()


@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_one_process(cluster_of, seed, level):
    cluster = cluster_of(2 + seed % 2, "gloo" if seed % 3 == 0 else "shm")
    assert_agrees(cluster, functools.partial(play, seed=seed), atol=1e-5, level=level)
