"""Brings a framework's pass over a data loader back to where it was, with the same batches.

`sk.follow` seeds each pass itself. A framework's run must instead draw what its stock run draws, so
this records the generators as the pass uses them. To resume, it begins the pass again from that
record, and skips the batches that are past without loading them. A stream has to be loaded again.
"""

import contextlib
import contextvars
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from shardkeep.core.private import find, patch
from shardkeep.core.tracking import loaders
from shardkeep.core.tracking.following import SeededIndices, derive
from shardkeep.core.tracking.tracked import python_state, set_python_state
from shardkeep.session import session
from shardkeep.torch import _internals
from shardkeep.torch._loaders import samplers_of
from shardkeep.torch._sampler import GENERATORS

# A loader may read one batch ahead, and so may the framework.
_RECORDED_CALLS = 2
_current: contextvars.ContextVar["_Pass | None"] = contextvars.ContextVar("pass", default=None)


def _read_generators() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy")
    return torch.get_rng_state(), python_state(random), numpy and numpy.random.get_state()


def _set_generators(state: Any) -> None:
    torch.set_rng_state(state[0])
    set_python_state(random, state[1])
    if state[2] is not None and (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.set_state(state[2])


def keeping_generators() -> contextlib.AbstractContextManager[None]:
    """Surrounds the reopening of a pass, after which the global generators are as before."""
    return GENERATORS.seeded(0)


def _base_of(loader: Any) -> Any:
    """Accelerate's loaders hold the one that does the work."""
    return getattr(loader, "base_dataloader", loader)


def _own_generators(loader: Any) -> list[torch.Generator]:
    owners = [loader, *samplers_of(loader)] if isinstance(loader, DataLoader) else []
    found = (getattr(owner, "generator", None) for owner in owners)
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def _describe(loader: Any) -> dict[str, Any]:
    """Returns what a loader carries from one pass to the next."""
    return {
        "generators": [generator.get_state() for generator in _own_generators(loader)],
        "has workers": getattr(_base_of(loader), _internals.LOADER_ITERATOR, None) is not None,
    }


def _restore(loader: Any, described: Mapping[str, Any]) -> None:
    base = _base_of(loader)
    if getattr(base, "persistent_workers", False):  # Only their start draws a seed.
        setattr(base, _internals.LOADER_ITERATOR, None)
        if described["has workers"]:
            with keeping_generators():
                iter(base)
    for generator, state in zip(_own_generators(loader), described["generators"], strict=False):
        generator.set_state(state)


class Place:
    """Holds where a pass is. It is tracked, and outlives the loaders that it is used with."""

    def __init__(self) -> None:
        self.start: dict[str, Any] = {}  # It describes the loader and the generators at that time.
        self.calls: dict[int, Any] = {}  # These are the generators at the first and latest calls.
        self.count = 0
        self.loader: Any = None
        self.resume_at: int | None = None  # If set, the next pass goes on at this batch.
        self._between: Mapping[str, Any] | None = None  # The next pass first gets this back.

    def state_dict(self) -> dict[str, Any]:
        now = self._between or (None if self.loader is None else _describe(self.loader))
        return {"start": self.start, "calls": self.calls, "count": self.count, "now": now}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.start, self.calls, self.count = state["start"], state["calls"], state["count"]
        self._between = state["now"]

    def resume(self, unused: int = 0) -> None:
        """Has the next pass go on from here. The framework had not used so many of its batches."""
        self.resume_at = self.count - unused

    def open(self, loader: Any) -> "_Pass":
        self.loader, between, self._between = loader, self._between, None
        target, self.resume_at = self.resume_at, None
        if target is not None:
            _restore(loader, self.start)
            _set_generators(self.start["global"])
            return _Pass(self, target, replayed=self.calls)
        if between is not None:
            _restore(loader, between)
        self.start = _describe(loader) | {"global": _read_generators()}
        return _Pass(self, 0, replayed={})


class _Pass(Iterator[Any]):
    def __init__(self, place: Place, target: int, replayed: dict[int, Any]) -> None:
        self._place, self._replayed, base = place, replayed, _base_of(place.loader)
        place.calls, place.count = {}, 0
        stock = type(base).__iter__ is DataLoader.__iter__
        indexed = stock and not isinstance(base.dataset, IterableDataset)
        self.dataset = base.dataset if indexed else None
        self.blanks = self._unskipped = target if indexed and not _dispatches(place.loader) else 0
        self._drawn = 0
        self._seed = derive(zlib.crc32(place.start["global"][0].numpy()), session().rank)
        with self._active():
            self._batches = iter(place.loader)
        for _ in range(target):
            next(self, None)

    def __next__(self) -> Any:
        place = self._place
        if (state := self._replayed.pop(place.count, None)) is not None:
            _set_generators(state)
        place.calls[place.count] = _read_generators()
        if place.count > _RECORDED_CALLS:
            place.calls.pop(place.count - _RECORDED_CALLS, None)
        with self._active():
            batch = next(self._batches)
        place.count += 1
        return batch

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with loaders.following():
                yield
        finally:
            _current.reset(token)

    def skip(self, draw: Callable[[], Any]) -> None:
        while self._unskipped:
            self._unskipped, self._drawn = self._unskipped - 1, self._drawn + 1
            draw()

    def draw(self, draw: Callable[[], Any], in_workers: bool) -> Any:
        """A worker is seeded for each batch, so that the batches before do not matter."""
        self.skip(draw)
        indices, self._drawn = draw(), self._drawn + 1
        seed = derive(self._seed, self._drawn)
        return SeededIndices(indices, GENERATORS, seed) if in_workers else indices


def _dispatches(loader: Any) -> bool:
    """Accelerate's dispatcher loads on one rank, and needs real batches to share out."""
    return "slice_fn" in getattr(loader, "__dict__", ())


def _pass_of(iterator: Any) -> _Pass | None:
    own = _current.get()
    return own if own is not None and _internals.progress_of(iterator)[0] is own.dataset else None


def _next_indices(stock: Callable[[Any], Any], iterator: Any) -> Any:
    if (own := _pass_of(iterator)) is None:
        return stock(iterator)
    return own.draw(lambda: stock(iterator), in_workers=_internals.progress_of(iterator)[2] > 0)


def _next_batch(stock: Callable[[Any], Any], iterator: Any) -> Any:
    if (own := _pass_of(iterator)) is None or not own.blanks:
        return stock(iterator)
    own.blanks -= 1
    own.skip(lambda: _read_sampler(iterator))  # A sampler draws its order as it is first read.
    return ()


_read_sampler = find(_internals.NEXT_INDICES)
patch(_internals.NEXT_INDICES, _next_indices)
patch(_internals.NEXT_BATCH, _next_batch)


class Resumable:
    """Stands for a loader whose passes are recorded in a `Place`."""

    def __init__(self, loader: Any, place: Place) -> None:
        vars(self).update(loader=loader, place=place)

    def __iter__(self) -> Iterator[Any]:
        opened: Iterator[Any] = self.place.open(self.loader)
        return opened

    def __len__(self) -> int:
        return len(self.loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("loader"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.loader, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self.loader.__class__
