"""Implements `follow`, which makes a data loader's place part of the tracked state.

Everything random in a pass is seeded from its `Place`, so that the pass can be opened again at any
batch. An adapter supplies a `Source` for each kind of loader.
"""

import abc
import collections
import contextlib
import functools
import hashlib
import itertools
import os
import random
import re
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from shardkeep.batches import POSITION
from shardkeep.core.tracking import loaders
from shardkeep.core.tracking.loaders import Loaders, Place
from shardkeep.errors import UsageError
from shardkeep.packing import pack
from shardkeep.session import notify, place_in_job

# A sampler draws this many batches at a time, since exchanging the generators has a cost.
_BATCHES_AT_ONCE = 64
_END = object()


def derive(*parts: object) -> int:
    """Returns a seed that depends on nothing but these values."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


@dataclass(frozen=True)
class Generators:
    """Seeds the global generators of a framework, Python and NumPy. It can be pickled."""

    seed_own: Callable[[int], object]
    fork_own: Callable[[], AbstractContextManager[object]]

    def seed(self, seed: int) -> None:
        self.seed_own(seed)
        random.seed(seed)
        if (numpy := sys.modules.get("numpy")) is not None:
            numpy.random.seed(divmod(seed, 2**32))

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Afterwards the generators are as they were before."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.fork_own())
            stack.callback(random.setstate, random.getstate())
            if (numpy := sys.modules.get("numpy")) is not None:
                stack.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
            self.seed(seed)
            yield


def _arrive(sender: int, generators: Generators, seed: int, indices: Any) -> Any:
    if os.getpid() != sender:  # Otherwise the script has only copied the indices.
        generators.seed(seed)
    return indices


class SeededIndices(list[Any]):
    """Holds a batch's indices, and seeds the generators of the process that unpickles them.

    A loader's worker does that just before it loads the batch. What it then draws depends neither
    on which worker it is nor on the batches before, and the dataset needs no wrapper.
    """

    def __init__(self, indices: Any, generators: Generators, seed: int) -> None:
        super().__init__(indices if isinstance(indices, list) else ())
        self._arguments = os.getpid(), generators, seed, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, self._arguments


class Source(abc.ABC):
    """Opens the passes of one loader."""

    def __init__(self, loader: Any, generators: Generators, samplers: Iterable[Any]) -> None:
        """`samplers` are the objects that decide the order, each of which may have epochs."""
        self.loader = loader
        self.name = loaders.name_of(loader.dataset)
        self._generators = generators
        self._samplers = list({id(own): own for own in samplers if own is not None}.values())

    @abc.abstractmethod
    def open(self, place: Place) -> Iterator[tuple[Any, Any]]:
        """Yields the rest of the pass. Each batch comes with the mark of the place after it."""

    @abc.abstractmethod
    def moved(self, place: Place, share: tuple[int, int], stride: int) -> Place:
        """Returns the place to go on from, after the job's size or the batch size has changed."""

    def inherited(self, place: Place) -> Place:
        """Returns the place to go on from, given that of the loader that this one replaces."""
        return replace(place, mark=None)

    def fit(self, former_shares: set[tuple[int, int]]) -> int:
        """Adapts the sampler to the job's present size, and returns the stride."""
        return 0

    def epoch(self) -> int:
        """Returns the epoch that the script has set."""
        epochs = (getattr(own, "epoch", 0) for own in self._samplers if hasattr(own, "set_epoch"))
        return max((epoch for epoch in epochs if isinstance(epoch, int)), default=0)

    def _fresh_like(self, value: Any, seed: int) -> Any:
        """Returns a new generator of the same kind as `value`, or None if that is no generator."""
        numpy = sys.modules.get("numpy")
        if numpy is not None and isinstance(value, numpy.random.Generator):
            return numpy.random.default_rng(seed)
        if numpy is not None and isinstance(value, numpy.random.RandomState):
            return numpy.random.RandomState(divmod(seed, 2**32))
        return random.Random(seed) if type(value) is random.Random else None

    @contextlib.contextmanager
    def _drawing(self, place: Place, *purpose: object) -> Iterator[None]:
        """Gives the samplers the place's epoch and generators, and afterwards their own again."""
        seed = derive(place.seed, place.epoch, *purpose)
        with self._generators.seeded(seed), contextlib.ExitStack() as stack:
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch") and hasattr(sampler, "epoch"):
                    stack.callback(sampler.set_epoch, sampler.epoch)
            for sampler in self._samplers:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(place.epoch)
                attributes = getattr(sampler, "__dict__", {})
                for key, value in list(attributes.items()):
                    if (fresh := self._fresh_like(value, derive(seed, key))) is not None:
                        stack.callback(attributes.__setitem__, key, value)
                        attributes[key] = fresh
            yield

    def _not_repeatable(self) -> UsageError:
        return UsageError(
            f"the run cannot go on as it would have, since {self.name} now gives other batches "
            "than before. Build it as it was, and let its order depend only on set_epoch() and on "
            "the global random generators. A stream that has a state_dict() needs torchdata's "
            "StatefulDataLoader."
        )


class Indexed(Source):
    """Follows a loader that has a sampler. To reach a place it draws indices, and loads nothing.

    The mark is a checksum of the pass's indices so far, which shows whether they have repeated.
    """

    @abc.abstractmethod
    def _load(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Yields the batch for each of these lists of indices."""

    def moved(self, place: Place, share: tuple[int, int], stride: int) -> Place:
        batch = place.batch * place.stride // stride if stride and place.stride else place.batch
        return replace(place, batch=batch, share=share, stride=stride, mark=None)

    def open(self, place: Place) -> Iterator[tuple[Any, Any]]:
        order, checksum = self._order(place), None
        for _, _, checksum in itertools.islice(order, place.batch):  # noqa: B007
            pass
        if place.mark not in (None, checksum):
            raise self._not_repeatable()
        marks: collections.deque[int] = collections.deque()  # The loader reads ahead.

        def batches() -> Iterator[Any]:
            for number, indices, checksum in order:
                marks.append(checksum)
                seed = derive(place.seed, place.epoch, number, checksum)
                in_workers = self.loader.num_workers > 0
                yield SeededIndices(indices, self._generators, seed) if in_workers else indices

        for batch in self._load(batches()):
            yield batch, marks.popleft()

    def _order(self, place: Place) -> Iterator[tuple[int, Any, int]]:
        checksum, sampler = 0, None
        for first in itertools.count(0, _BATCHES_AT_ONCE):
            with self._drawing(place, "order", first):
                sampler = iter(self._samplers[0]) if sampler is None else sampler
                some = itertools.islice(sampler, _BATCHES_AT_ONCE)
                drawn = [list(own) if isinstance(own, list) else own for own in some]
            for number, indices in enumerate(drawn, first):
                text = re.sub(r" at 0x\w+", "", repr(indices))  # An address differs in each run.
                checksum = zlib.crc32(text.encode(), checksum)
                yield number, indices, checksum
            if len(drawn) < _BATCHES_AT_ONCE:
                return


class Replayed(Source):
    """Follows any other loader. To reach a place it loads the pass again from its start.

    The mark is a checksum of the pass's first batch, which shows whether the pass has repeated.
    """

    def __init__(
        self, loader: Any, generators: Generators, samplers: Iterable[Any], restart_on_resize: bool
    ) -> None:
        super().__init__(loader, generators, samplers)
        self._restart_on_resize = restart_on_resize
        self._latest: tuple[tuple[object, ...], int | None] = (), None

    def _iterate(self) -> Any:
        return iter(self.loader)

    def moved(self, place: Place, share: tuple[int, int], stride: int) -> Place:
        if not self._restart_on_resize:
            raise UsageError(
                f"{self.name} is in the middle of a pass as rank {place.share[0]} of "
                f"{place.share[1]}, and a stream's place cannot be shared out anew for rank "
                f"{share[0]} of {share[1]}. Resume at the former size, or begin its next pass with "
                "sk.follow(loader, restart_on_resize=True)."
            )
        return Place(place.seed, place.epoch + 1, 0, share, stride)

    def open(self, place: Place) -> Iterator[tuple[Any, Any]]:
        which = place.seed, place.epoch, place.share
        expected = self._latest[1] if self._latest[0] == which else place.mark
        number, mark = -1, None
        for number, batch in enumerate(self._batches(place, self._iterate, 0)):
            if number == 0:
                mark = _checksum(batch)
                if expected not in (None, mark):
                    raise self._not_repeatable()
                self._latest = which, mark
            if number >= place.batch:
                yield batch, mark
        if place.mark is not None and number + 1 < place.batch:
            raise self._not_repeatable()

    def _batches(
        self, place: Place, iterate: Callable[[], Iterator[Any]], first: int
    ) -> Iterator[Any]:
        with self._drawing(place, "start"):
            batches = iterate()
        for number in itertools.count(first):
            with self._drawing(place, place.share, number):
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch


def _checksum(batch: Any) -> int | None:
    try:
        return zlib.crc32(pack(batch))
    except UsageError:
        return None


@dataclass
class _Cursor:
    """Holds an open pass, which lasts from one loop to the next."""

    source: Source
    batches: Iterator[tuple[Any, Any]]
    at: Place | None = None  # It is None if the pass must be opened again.
    displaced: tuple["weakref.ref[Any]", ...] = ()  # These loaders had the name before.


_followers: list["weakref.ref[Follower]"] = []


class Follower(Iterator[Any]):
    """Yields a loader's batches without end, from the place that commits with each step."""

    def __init__(self, source: Source, seed: Callable[[], int]) -> None:
        """`seed` returns the one that the script has given the loader, or else the framework."""
        self._source = source
        self._seed = seed
        _followers[:] = [*(own for own in _followers if own() is not None), weakref.ref(self)]

    @functools.cached_property
    def _name(self) -> str:
        """Tells apart the loaders that look alike and are followed at the same time."""
        alive = (follower for own in _followers if (follower := own()) is not None)
        alike = (own._source.loader for own in alive if own._source.name == self._source.name)
        index = list(dict.fromkeys(map(id, alike))).index(id(self._source.loader))
        return f"{self._source.name} ({index + 1})" if index else self._source.name

    def __next__(self) -> Any:
        record = loaders.active()
        if POSITION.step is None or record is None:
            raise UsageError("follow() needs a loop. Put optimizer.steps(...) first in zip().")
        with loaders.following():
            cursor = self._cursor(record)
            place = self._place(record, cursor.source)
            if (drawn := self._draw(cursor, place)) is None and place.batch > 0:
                epoch = max(cursor.source.epoch(), place.epoch + 1)
                place = replace(place, epoch=epoch, batch=0, mark=None)
                drawn = self._draw(cursor, place)
        if drawn is None:
            raise UsageError(f"{self._name} gives no batch. Check its data, and drop_last.")
        cursor.at = record.places[self._name] = replace(place, batch=place.batch + 1, mark=drawn[1])
        return drawn[0]

    def _cursor(self, record: Loaders) -> _Cursor:
        loader = self._source.loader
        cursor: _Cursor | None = record.cursors.get(self._name)
        if cursor is not None and cursor.source.loader is loader:
            return cursor
        displaced: tuple[weakref.ref[Any], ...] = ()
        if cursor is not None:  # A loader that is built anew for each loop takes the place over.
            displaced = (
                *(own for own in cursor.displaced if own()),
                weakref.ref(cursor.source.loader),
            )
            if any(own() is loader for own in displaced):
                raise UsageError(
                    f"two loaders take turns as {self._name}, and a restarted script could not "
                    "tell them apart. Call sk.follow() on both once, before the loops."
                )
            if (place := record.places.get(self._name)) is not None:
                record.places[self._name] = self._source.inherited(place)
        cursor = record.cursors[self._name] = _Cursor(self._source, iter(()), None, displaced)
        return cursor

    def _place(self, record: Loaders, source: Source) -> Place:
        share = place_in_job()
        record.shares.add(share)
        stride, place = source.fit(record.shares), record.places.get(self._name)
        if place is None:
            seed = derive(self._seed(), self._name)
            return Place(seed, source.epoch(), record.take_over(source.name), share, stride)
        if self._name in record.borrowed:
            record.borrowed.discard(self._name)
            place = replace(place, seed=derive(self._seed(), self._name))
            place = source.moved(place, share, stride) if place.share == share else place
        if (place.share, place.stride) != (share, stride):
            place = source.moved(place, share, stride)
            if share[0] == 0:
                notify(
                    f"{self._name} goes on at batch {place.batch} of epoch {place.epoch}, as the "
                    "job's size or the batch size has changed."
                )
        return place

    def _draw(self, cursor: _Cursor, place: Place) -> tuple[Any, Any] | None:
        if cursor.at != place:
            cursor.batches = iter(())  # This stops the processes of the former pass.
            cursor.batches = cursor.source.open(place)
        cursor.at = None
        return next(cursor.batches, None)
