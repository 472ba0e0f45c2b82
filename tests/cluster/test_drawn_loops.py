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
from tests.support.optimizers import Counting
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
        makers = [functools.partial(kind, lr=0.01, **options), functools.partial(Counting, lr=0.01)]
        draw.shuffle(makers)
        count = min(draw.randint(1, 2), len(self.parameters))
        self.optimizers = [makers[i](self.parameters[i::count]) for i in range(count)]
        run.wrap(
            self.model,
            self.optimizers,
            buffer_max_size=draw.choice([0, 64, 300, 2**20]),
            segment_size=draw.choice([0, WIDTH, 200]),
            broadcast_groups=draw.randint(1, 2),
            **{name: draw.random() < 0.3 for name in ("sync_comm", "offload")},
            **{name: draw.random() < 0.7 for name in ("reduce_overlap", "broadcast_overlap")},
        )
        self.seen, self.aliases, self.saved = [], [], None

    def play(self):
        anywhere = [self.read, self.write, self.alias, self.evaluate, self.save, self.load]
        between_steps = [self.toggle, self.grow, self.set_aside, self.share, self.edit_state]
        before_the_step = [self.clip, self.read_gradient, self.edit_gradient] * 2
        for _ in range(6):
            for action in self.draw.choices(anywhere + between_steps, k=self.draw.randint(0, 3)):
                action()
            for _ in range(self.draw.randint(1, 3)):
                self.backward()
            for action in self.draw.choices(anywhere + before_the_step, k=self.draw.randint(0, 4)):
                action()
            for optimizer in self.optimizers:
                optimizer.param_groups[0]["lr"] = self.draw.uniform(0, 0.02)
                optimizer.step()
                optimizer.zero_grad(set_to_none=self.draw.random() < 0.8)
        return weights(self.model), [o.state_dict()["state"] for o in self.optimizers], self.seen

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
            self.run.backward(
                lambda rank: error_of(paths[0 if alike else rank], key, rank) + self.nothing()
            )

    def nothing(self):
        """A rank has `.grad` only if its backward pass has reached some parameter."""
        return sum(0 * p.sum() for p in [p for p in self.parameters if p.requires_grad][:1])

    def clip(self):
        self.seen.append(nn.utils.clip_grad_norm_(self.parameters, 0.1))

    def gradient(self):
        return self.draw.choice(self.parameters).grad

    def read_gradient(self):
        read = self.draw.choice([torch.clone, torch.sum, torch.max, lambda g: g.abs().mean()])
        if (gradient := self.gradient()) is not None:
            self.seen.append(read(gradient))

    def edit_gradient(self):
        edit = self.draw.choice([torch.Tensor.tanh_, lambda g: g[:1].zero_(), torch.Tensor.neg_])
        if (gradient := self.gradient()) is not None:
            edit(gradient)

    def grow(self):
        self.model.append(layer := self.draw.choice(LAYERS)())
        self.draw.choice(self.optimizers).add_param_group({"params": layer.parameters()})
        self.parameters += layer.parameters()
        self.saved = None
        error_of(layer)  # Every rank's next forward pass takes the change up.

    def set_aside(self):
        parameter = self.draw.choice(self.parameters)
        self.aliases = [parameter.data, parameter.data.clone()]
        parameter.data = self.aliases[1]

    def share(self):
        self.draw.choice(self.parameters).share_memory_()

    def edit_state(self):
        for entry in self.draw.choice(self.optimizers).state_dict()["state"].values():
            for value in entry.values():
                if torch.is_tensor(value) and value.ndim > 0:
                    value.mul_(1.5)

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
        self.saved = copy.deepcopy([part.state_dict() for part in (self.model, *self.optimizers)])

    def load(self):
        for part, state in zip((self.model, *self.optimizers), self.saved or (), strict=False):
            part.load_state_dict(copy.deepcopy(state))


def play(run, seed):
    return RandomLoop(run, seed).play()


@pytest.mark.parametrize("seed", range(24))
def test_agrees_with_one_process(cluster_of, seed, level):
    cluster = cluster_of(2 + seed % 2, "gloo" if seed % 3 == 0 else "shm")
    assert_agrees(cluster, functools.partial(play, seed=seed), atol=1e-5, level=level)
