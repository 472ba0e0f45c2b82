"""Models, datasets and loaders with state that their scripts never name."""

import dataclasses
import random

import numpy
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    get_worker_info,
)

import shardkeep.torch as sk

WIDTH = 4


@dataclasses.dataclass
class Recipe:
    name: str = "plain data cannot hold this"


class Drifting(nn.Module):
    """Its output depends on every kind of buffer, and on extra state."""

    def __init__(self, table=1.0):
        super().__init__()
        self.linear, self.bare, self.cache = nn.Linear(WIDTH, WIDTH), nn.Module(), nn.Module()
        self.calls, self.cache.length = 0, 0
        self.register_buffer("mask", torch.ones(512, 512).tril(), persistent=False)
        self.register_buffer("table", torch.full((WIDTH,), table), persistent=False)
        self.register_buffer("mean", torch.zeros(WIDTH), persistent=False)
        self.register_buffer("queue", torch.zeros(64, 128), persistent=False)
        self.register_buffer("links", torch.eye(WIDTH).to_sparse())

    def get_extra_state(self):
        return {"calls": self.calls, "recipe": Recipe()}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.mean(0), 0.5)
        self.queue.data.add_(0.01)
        self.links = self.links * 0.99
        if self.calls >= 3:
            if not hasattr(self.bare, "seen"):
                self.bare.register_buffer("seen", torch.zeros(()))
            self.bare.seen += 0.1
        if self.calls > self.cache.length:
            self.cache.length = self.calls + 1
            self.cache.register_buffer("ramp", torch.arange(self.calls + 2.0), persistent=False)
        shift = self.queue[0, 0] + getattr(self.bare, "seen", 0) + self.cache.ramp[self.calls] / 50
        return self.linear((self.links @ x.t()).t() * self.table - self.mean + shift)


class DecayScheduler:
    """Like timm's schedulers, it does not derive from PyTorch's."""

    def __init__(self, optimizer):
        self.optimizer, self.decay = optimizer, 0.1

    def state_dict(self):
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state):
        vars(self).update(state)

    def step(self):
        self.decay *= 0.8
        self.optimizer.param_groups[0]["weight_decay"] = self.decay


def noisy(index):
    return index + torch.rand(WIDTH) / 4 + random.random() / 4 + numpy.random.rand() / 4


class Noisy(Dataset):
    """A sample's integer part is its index."""

    def __init__(self, size=12):
        self.size, self.loads = size, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loads += 1
        return noisy(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(noisy, range(5))


class StatefulStream(IterableDataset):
    """Its two workers have streams of unequal length."""

    def __init__(self):
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]

    def __iter__(self):
        while self.index < 6 - 4 * getattr(get_worker_info(), "id", 0):
            self.index += 1
            yield noisy(self.index)
        self.index = 0


def every_loader(job):
    """Each has a pass of a few batches, so that a short run has several."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    shared = DistributedSampler(Noisy(), job.world_size, job.rank)
    own = torch.Generator().manual_seed(job.rank)
    return [
        DataLoader(Noisy(), 2, sampler=shared, num_workers=2, persistent_workers=True),
        DataLoader(Noisy(), 3, shuffle=True),
        DataLoader(Noisy(5), None, shuffle=True, generator=own),
        DataLoader(Noisy(), batch_sampler=sk.BatchSampler(12, 4), num_workers=1),
        DataLoader(Stream(), 1),
        StatefulDataLoader(Noisy(7), 2, shuffle=True),
        StatefulDataLoader(StatefulStream(), 2),
        StatefulDataLoader(StatefulStream(), 1, num_workers=2),
    ]
