"""State that a Paddle script does not name, across a resume."""

import random

import numpy
import paddle
import pytest
from paddle import nn
from paddle.io import DataLoader, Dataset, DistributedBatchSampler, IterableDataset

import shardkeep.paddle as sk


def noisy(index):
    noise = paddle.rand([4]).numpy() + random.random() + numpy.random.rand()
    return (index + noise / 4).astype("float32")


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return noisy(index)


class Stream(IterableDataset):
    def __iter__(self):
        return map(noisy, range(4))


class Drifting(nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("mask", paddle.ones([128, 128]), persistable=False)
        self.register_buffer("mean", paddle.zeros([4]), persistable=False)

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.5)
        self.total = getattr(self, "total", 0) + x.mean()
        return self.linear(x - self.mean + self.total / 50)


def train(job, folder, total, rate=0.01, follow=sk.follow):
    for seed in (paddle.seed, random.seed, numpy.random.seed):
        seed(job.rank)
    model = Drifting()
    optimizer = paddle.optimizer.SGD(rate, parameters=model.parameters())
    sk.group_sharded_parallel(model, optimizer, "os_g")
    shared = DistributedBatchSampler(Noisy(), 2, job.world_size, job.rank, shuffle=True)
    loaders = [DataLoader(Noisy(), batch_size=2, shuffle=True)]
    if follow is sk.follow:
        loaders += [DataLoader(Noisy(), batch_sampler=shared, num_workers=1)]
        loaders += [DataLoader(Stream(), batch_size=1, num_workers=1)]
    steps = optimizer.steps(total, checkpoint_dir=folder)
    for _, *batches in zip(steps, *map(follow, loaders), strict=False):
        model(paddle.concat(batches)).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    return model.linear.weight.tolist(), optimizer.get_lr()


def resumes(job, folder):
    train(job, folder / "followed", 3)
    assert train(job, folder / "followed", 5) == train(job, None, 5)
    assert train(job, folder / "followed", 6, rate=0.02)[1] == 0.02
    train(job, folder / "unfollowed", 4, follow=iter)
    with pytest.raises(sk.UsageError, match="over a Noisy of 8 samples without following it"):
        train(job, folder / "unfollowed", 5, follow=iter)
