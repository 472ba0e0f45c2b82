"""Follows Paddle's DataLoaders, and notices those that a loop reads without following them."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import paddle
from paddle.io import DataLoader, DistributedBatchSampler, IterableDataset
from paddle.io.dataloader.collate import default_collate_fn

from shardkeep.core.private import patch
from shardkeep.core.tracking import following, loaders
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.session import place_in_job


def _seed(seed: int) -> None:
    _internals.cpu_generator().manual_seed(seed)


@contextlib.contextmanager
def _fork() -> Iterator[None]:
    state = paddle.get_rng_state("cpu")
    try:
        yield
    finally:
        paddle.set_rng_state(state, "cpu")


_GENERATORS = following.Generators(_seed, _fork)


def follow(loader: Iterable[Any], *, restart_on_resize: bool = False) -> Iterator[Any]:
    """Yields the loader's batches, epoch after epoch, from a place that commits with each step.

    It works as `shardkeep.torch.follow` does, which describes the arguments.
    """
    return following.Follower(
        _source_of(loader, restart_on_resize), _internals.cpu_generator().initial_seed
    )


def _source_of(loader: Any, restart_on_resize: bool) -> following.Source:
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"a {type(loader).__name__} cannot be followed. Pass the DataLoader itself, and put "
            "any wrapper around sk.follow(loader)."
        )
    if loader.batch_sampler is not None and not isinstance(loader.dataset, IterableDataset):
        return _Indexed(loader)
    if loader.num_workers == 0:
        raise UsageError(
            "without a batch sampler, Paddle's loader reads ahead on a thread that shares the "
            "script's random generators, and so cannot be followed. Give it num_workers=1 or more."
        )
    return _Replayed(loader, _GENERATORS, (), restart_on_resize)


def _copy_of(loader: Any, **attributes: Any) -> Any:
    copied = copy.copy(loader)
    vars(copied).update({_internals.PERSISTENT_WORKERS: False}, **attributes)
    return copied


class _Indexed(following.Indexed):
    def __init__(self, loader: Any) -> None:
        samplers = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
        super().__init__(loader, _GENERATORS, samplers)

    def fit(self, former_shares: set[tuple[int, int]]) -> int:
        sampler, (rank, ranks) = self.loader.batch_sampler, place_in_job()
        if not isinstance(sampler, DistributedBatchSampler):
            return int(getattr(sampler, "batch_size", 0))
        own = sampler.local_rank, sampler.nranks
        if own != (rank, ranks) and own in former_shares:
            new = DistributedBatchSampler(sampler.dataset, sampler.batch_size, ranks, rank)
            for key in ("local_rank", "nranks", "num_samples", "total_size"):
                setattr(sampler, key, getattr(new, key))
        return int(sampler.batch_size * sampler.nranks)

    def _load(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Keeps the loader's thread, which reads ahead, away from the script's generators."""
        loader = self.loader
        if loader.num_workers == 0:
            collate = loader.collate_fn or default_collate_fn
            for indices in batches:
                batch = collate([loader.dataset[index] for index in indices])
                yield paddle.utils.map_structure(_as_tensor, batch)
        elif whole_pass := list(batches):
            with _GENERATORS.seeded(0):  # A loader draws a seed, which each batch's own replaces.
                loaded = iter(_copy_of(loader, batch_sampler=whole_pass))
            yield from loaded


def _as_tensor(value: Any) -> Any:
    return paddle.to_tensor(value) if isinstance(value, numpy.ndarray) else value


class _Replayed(following.Replayed):
    def _iterate(self) -> Any:
        return iter(_copy_of(self.loader))


# For each open iterator, this holds its loader's name and the number of batches that it has given.
_passes: "weakref.WeakKeyDictionary[Any, tuple[str, int]]" = weakref.WeakKeyDictionary()


def _iterate(stock: Callable[[Any], Any], loader: Any) -> Any:
    iterator = stock(loader)
    _passes[iterator] = loaders.name_of(loader.dataset), 0
    return iterator


def _next_batch(stock: Callable[[Any], Any], iterator: Any) -> Any:
    record = loaders.watching()
    try:
        batch = stock(iterator)
    except StopIteration:
        if record is not None:
            record.note_end(iterator)
        raise
    if iterator in _passes:
        name, count = _passes[iterator]
        _passes[iterator] = name, count + 1
        if record is not None:
            record.note_batch(iterator, name, count + 1)
    return batch


patch("paddle.io:DataLoader.__iter__", _iterate)
for method in _internals.NEXT_BATCH:
    patch(method, _next_batch)
