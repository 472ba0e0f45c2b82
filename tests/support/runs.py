"""Runs one training loop in two ways: sharded, and in one process that stands for all ranks.

A loop is a function of a run. It returns tensors, in any nesting of lists and dicts.
"""

import contextlib
import functools

import torch

import shardkeep.torch as sk

LEVELS = ["os", "os_g", "p_g_os"]


def sample(*key, shape):
    """Values that depend only on the key, which is of integers."""
    generator = torch.Generator().manual_seed(hash(key) % 2**32)
    return torch.randn(shape, generator=generator, device="cpu").to(torch.get_default_device())


class Unsharded:
    def __init__(self, ranks):
        self.ranks = range(ranks)  # Those that this process stands for.
        self.size = ranks

    def wrap(self, model, optimizer, **options):
        pass

    def no_sync(self, model):
        return contextlib.nullcontext()

    def mean(self, loss_of_rank):
        """The loss that this process should run backward on."""
        return sum(map(loss_of_rank, self.ranks)) / len(self.ranks)

    def backward(self, loss_of_rank):
        """Runs backward for the ranks that have a loss."""
        for loss in map(loss_of_rank, self.ranks):
            if loss is not None:
                (loss / len(self.ranks)).backward()


class Sharded(Unsharded):
    def __init__(self, rank, options):
        self.ranks = [rank]
        self.size = sk.init().world_size
        self.level = options["level"]
        self._options = options

    def wrap(self, model, optimizer, **options):
        sk.group_sharded_parallel(model, optimizer, **self._options | options)

    def no_sync(self, model):
        return model.no_sync()


def run_sharded(job, loop, level, **options):
    torch.manual_seed(0)
    # Buckets so small that these small models have several, and tensors that span them.
    sizes = {"buffer_max_size": 256, "segment_size": 0}
    return loop(Sharded(job.rank, {"level": level, **sizes, **options}))


@functools.cache
def run_unsharded(loop, ranks):
    torch.manual_seed(0)
    return loop(Unsharded(ranks))


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_agrees(cluster, loop, rtol=1e-4, atol=1e-6, **options):
    """Every rank has the same bits, and they are close to one process's. Returns them."""
    first, *others = cluster.run(run_sharded, loop=loop, **options)
    torch.testing.assert_close(first, run_unsharded(loop, cluster.ranks), rtol=rtol, atol=atol)
    for other in others:
        assert_identical(other, first)
    return first
