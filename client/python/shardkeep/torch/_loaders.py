"""Follows PyTorch's DataLoaders, and notices those that a loop reads without following them."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from shardkeep.core.private import patch
from shardkeep.core.tracking import following, loaders
from shardkeep.core.tracking.following import Follower, derive
from shardkeep.core.tracking.loaders import Place
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack
from shardkeep.session import place_in_job
from shardkeep.torch import _internals
from shardkeep.torch._sampler import GENERATORS, BatchSampler


def follow(loader: Iterable[Any], *, restart_on_resize: bool = False) -> Iterator[Any]:
    """Yields the loader's batches, epoch after epoch, from a place that commits with each step.

    After a fault or a resume the loop gets the batches of an undisturbed run, including what the
    loader's workers draw at random. A later loop goes on where the one before it has stopped.

    Args:
        restart_on_resize: whether a stream begins its next pass when the job changes its size.
            Otherwise the job stops, since a stream's place cannot be shared out anew.
    """
    if not isinstance(loader, DataLoader):
        raise UsageError(
            f"a {type(loader).__name__} cannot be followed. Pass the DataLoader itself, and put "
            "any wrapper around sk.follow(loader)."
        )
    if isinstance(loader.batch_sampler, BatchSampler):
        return loader.batch_sampler.follow(loader)
    chosen = (getattr(own, "generator", None) for own in (loader, *samplers_of(loader)))
    generator = next((own for own in chosen if isinstance(own, torch.Generator)), None)
    seed = (generator or torch.default_generator).initial_seed
    return Follower(_source_of(loader, restart_on_resize), seed)


def _source_of(loader: Any, restart_on_resize: bool) -> following.Source:
    # Accelerate's loaders only claim to be DataLoaders, so a copy of one would not be its own.
    genuine = issubclass(type(loader), DataLoader)
    of_torchdata = genuine and hasattr(loader, "snapshot_every_n_steps")
    stock = of_torchdata or type(loader).__iter__ is DataLoader.__iter__
    if stock and not isinstance(loader.dataset, IterableDataset):
        return _Indexed(loader)
    if of_torchdata and _has_state(loader.dataset):
        return _Stateful(loader, restart_on_resize)
    if not genuine and loader.persistent_workers:
        raise UsageError(
            f"a {type(loader).__name__} with persistent_workers cannot be followed, since its "
            "workers cannot be seeded again. Leave that option out."
        )
    return _Replayed(loader, restart_on_resize)


def _has_state(stream: Any) -> bool:
    if hasattr(stream, "state_dict") or inspect.isgeneratorfunction(type(stream).__iter__):
        return hasattr(stream, "state_dict")
    with GENERATORS.seeded(0):
        return hasattr(iter(stream), "state_dict")


def samplers_of(loader: Any) -> list[Any]:
    """Returns the sampler that the loader reads, and then those that it wraps."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    for sampler in found:
        inner = (getattr(sampler, key, None) for key in ("batch_sampler", "sampler"))
        found += [own for own in inner if own is not None and id(own) not in map(id, found)]
    return found


def _copy_of(loader: Any, **attributes: Any) -> Any:
    """Returns a loader with iterators of its own, which seeds them from the global generator."""
    copied = copy.copy(loader)
    vars(copied).update({_internals.LOADER_ITERATOR: None}, generator=None, in_order=True)
    vars(copied).update(attributes)
    return copied


class _TorchSource(following.Source):
    def _fresh_like(self, value: Any, seed: int) -> Any:
        if isinstance(value, torch.Generator):
            return torch.Generator(value.device).manual_seed(seed)
        return super()._fresh_like(value, seed)


class _Feed:
    """Serves as a sampler, and hands a loader the indices that it was given last."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.batches: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __len__(self) -> int:
        return len(self._sampler)


class _Indexed(_TorchSource, following.Indexed):
    def __init__(self, loader: Any) -> None:
        super().__init__(loader, GENERATORS, samplers_of(loader))
        self._feed = _Feed(self._samplers[0])
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._copy = _copy_of(loader, **{key: self._feed})

    def fit(self, former_shares: set[tuple[int, int]]) -> int:
        batch_size = getattr(self.loader.batch_sampler, "batch_size", 1)
        sampler: Any = next((s for s in self._samplers if isinstance(s, DistributedSampler)), None)
        if sampler is not None:
            own, share = (sampler.rank, sampler.num_replicas), place_in_job()
            if own != share and own in former_shares:
                rank, size = share
                new: Any = DistributedSampler(
                    sampler.dataset, size, rank, drop_last=sampler.drop_last
                )
                for key in ("rank", "num_replicas", "num_samples", "total_size"):
                    setattr(sampler, key, getattr(new, key))
        ranks = 1 if sampler is None else sampler.num_replicas
        return batch_size * ranks if isinstance(batch_size, int) else 0

    def _load(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._feed.batches = batches
        with GENERATORS.seeded(0):  # A loader draws a seed, which each batch's own replaces.
            loaded = iter(self._copy)
        yield from loaded


class _Replayed(_TorchSource, following.Replayed):
    def __init__(self, loader: Any, restart_on_resize: bool) -> None:
        super().__init__(loader, GENERATORS, [*samplers_of(loader), loader], restart_on_resize)

    def _iterate(self) -> Any:
        if not issubclass(type(self.loader), DataLoader):
            return iter(self.loader)
        return iter(_copy_of(self.loader, persistent_workers=False))


@dataclass
class _Workers:
    """Records how far the workers of a stream are, who deliver their batches in turn."""

    counts: list[int | None]  # Each has made this many batches. It is None for one that has ended.
    latest: int = -1

    def note_batch(self, worker: int, count: int | None) -> None:
        for step in range(1, (worker - self.latest - 1) % len(self.counts) + 1):
            self.counts[(self.latest + step) % len(self.counts)] = None  # It has missed its turn.
        self.counts[worker], self.latest = count, worker


class _InWorker:
    """Seeds a stream's worker by the number of batches that it has made.

    It also ends one that had ended, since torchdata would begin that one's stream again.
    """

    def __init__(self, loader: Any, seed: int, counts: list[int | None]) -> None:
        self._collate, self._initialize = loader.collate_fn, loader.worker_init_fn
        self._batch_size = loader.batch_size
        self._seed = seed
        self._counts = list(counts)
        self._worker = 0

    def initialize(self, worker: int) -> None:
        if self._initialize is not None:
            self._initialize(worker)
        self._worker = worker
        GENERATORS.seed(derive(self._seed, worker, self._counts[worker]))

    def collate(self, samples: Any) -> tuple[int, int | None, Any]:
        worker = self._worker
        if (count := self._counts[worker]) is None:
            raise StopIteration
        is_last = self._batch_size is not None and len(samples) < self._batch_size
        batch = self._collate(samples)
        self._counts[worker] = None if is_last else count + 1
        GENERATORS.seed(derive(self._seed, worker, count + 1))
        return worker, self._counts[worker], batch


class _Stateful(_Replayed):
    """Follows a stream through torchdata's loader, and so reaches a place without loading.

    The mark holds that loader's state, and how far its workers are.
    """

    def __init__(self, loader: Any, restart_on_resize: bool) -> None:
        super().__init__(loader, restart_on_resize)
        # Without workers a pass changes the dataset itself, and may have to be begun again.
        self._start: tuple[tuple[int, int], bytes] | None = None

    def inherited(self, place: Place) -> Place:
        return place

    def open(self, place: Place) -> Iterator[tuple[Any, Any]]:
        size = self.loader.num_workers
        counts, latest, state = unpack(place.mark or pack(([0] * size, -1, None)))
        if len(counts) != size:
            raise UsageError(
                f"{self.name} had {len(counts)} workers, each with a place of its own in the "
                f"stream, and now has {size}. Set num_workers back."
            )
        loader = _copy_of(self.loader, persistent_workers=False, snapshot_every_n_steps=1)
        if size:
            hooks = _InWorker(loader, derive(place.seed, place.epoch, place.share), counts)
            vars(loader).update(collate_fn=hooks.collate, worker_init_fn=hooks.initialize)
        elif state is None:
            self._rewind(place)
        loader.load_state_dict(state or {})
        workers, first = _Workers(counts, latest), place.batch if state else 0
        batches = self._batches(place, functools.partial(iter, loader), first)
        for number, batch in enumerate(batches, first):
            if size:
                worker, count, batch = batch
                workers.note_batch(worker, count)
            if number >= place.batch:
                yield batch, pack((workers.counts, workers.latest, loader.state_dict()))

    def _rewind(self, place: Place) -> None:
        if hasattr(stream := self.loader.dataset, "state_dict"):
            if self._start is not None and self._start[0] == (place.seed, place.epoch):
                stream.load_state_dict(unpack(self._start[1]))
            self._start = (place.seed, place.epoch), pack(stream.state_dict())


def _next_batch(stock: Callable[[Any], Any], iterator: Any) -> Any:
    if (record := loaders.watching()) is None:
        return stock(iterator)
    try:
        batch = stock(iterator)
    except StopIteration:
        record.note_end(iterator)
        raise
    dataset, sampler, workers, count = _internals.progress_of(iterator)
    if not isinstance(sampler, BatchSampler):
        record.note_batch(iterator, loaders.name_of(dataset), count)
    elif not sampler.is_followed:  # Workers read ahead, and start before the loop does.
        name = loaders.name_of(dataset) if workers else loaders.BATCH_SAMPLER
        record.note_batch(iterator, name, count)
    return batch


patch(_internals.NEXT_BATCH, _next_batch)
