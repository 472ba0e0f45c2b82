"""Finds an optimizer's schedulers and gradient scalers, which a script need not name."""

import gc
import re
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardkeep.batches import POSITION
from shardkeep.core.tracking.opaque import SCALARS, lost_types, refill, sift
from shardkeep.core.tracking.stages import State

# Schedulers of other libraries share no base class, so they are known by their names. A reference
# to the optimizer is not enough, since a trainer object has one too.
_SCHEDULER_NAME = re.compile(r"Schedul|LR$|LROn|Warm[Uu]p|Decay|Anneal")


@dataclass(frozen=True)
class _Known:
    reference: Callable[[], Any]
    made_at_step: int | None  # It is None for an object that was made outside any iteration.


class _Registry:
    """Holds the schedulers and scalers of this process, without keeping them alive."""

    def __init__(self) -> None:
        self.known: dict[int, _Known] = {}  # The keys are ids, and the oldest object comes first.
        self.revision = 0

    def add(self, item: Any, made_at_step: int | None) -> None:
        if (key := id(item)) not in self.known:
            self.known[key] = _Known(weakref.ref(item, lambda _: self._drop(key)), made_at_step)
            self.revision += 1

    def _drop(self, key: int) -> None:
        del self.known[key]
        self.revision += 1


_registry = _Registry()


def construct(stock: Callable[..., None], item: Any, *args: Any, **kwargs: Any) -> None:
    """Replaces the constructor of a framework's scheduler or scaler, and notes each new one."""
    stock(item, *args, **kwargs)
    _registry.add(item, POSITION.step)


def _is_scheduler_class(kind: type) -> bool:
    if not any(_SCHEDULER_NAME.search(base.__name__) for base in kind.__mro__):
        return False
    return hasattr(kind, "step") and not hasattr(kind, "zero_grad")


def _has_state_dict(item: Any) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")


def _raw_state(item: Any) -> State:
    if _has_state_dict(item):
        return dict(item.state_dict())
    return {key: value for key, value in vars(item).items() if type(value) in SCALARS}


def state_of(item: Any) -> State:
    state: State = sift(_raw_state(item))
    return state


def follows_a_metric(item: Any) -> bool:
    return hasattr(item, "patience") or hasattr(item, "patience_t")


class Schedules:
    """Names the schedulers and scalers of a model's optimizers, alike in each run of a script.

    The newest object of a class has that class's name, and older ones have a number after it. So a
    scheduler that has replaced another has the same name, whether or not that one is still alive.
    """

    def __init__(
        self,
        optimizers: Sequence[Any],
        scaler: Any,
        scaler_class: type,
        parts_of: Callable[[Any], Iterable[Any]],
    ) -> None:
        """`parts_of` returns the schedulers whose states are within a given scheduler's."""
        self._optimizers = optimizers
        self._scaler = scaler
        self._scaler_class = scaler_class
        self._parts_of = parts_of
        self._named: dict[str, Callable[[], Any]] = {}
        self._made_in_loop: list[str] = []
        self._revision = -1
        self._searched: tuple[int, int] | None = None

    def search(self) -> None:
        """Looks on the heap for objects whose construction was not seen, which is slow."""
        if self._searched == self._references():
            return  # A new scheduler would have added a reference.
        heap = gc.get_objects()
        kinds = {kind for kind in set(map(type, heap)) if self._is_candidate(kind)}
        new = [item for item in heap if type(item) in kinds and id(item) not in _registry.known]
        del heap
        for item in sorted(filter(self._is_ours, new), key=lambda item: repr(state_of(item))):
            _registry.add(item, None)
        del new
        if any(" " in name for name in self.by_name()):
            gc.collect()  # Whether garbage has a name must not depend on chance.
        self._searched = self._references()

    def _references(self) -> tuple[int, int]:
        return sum(map(sys.getrefcount, self._optimizers)), _registry.revision

    def by_name(self) -> dict[str, Any]:
        if self._revision != _registry.revision:
            self._revision = _registry.revision
            self._rename()
        return {name: item for name, ref in self._named.items() if (item := ref()) is not None}

    def made_in_loop(self) -> list[str]:
        """Describes those that an iteration has made, which a restarted script would lack."""
        self.by_name()
        return self._made_in_loop

    def has_plain_options(self, name: str) -> bool:
        """Returns whether an option of this object may change without regard to past steps."""
        item = self.by_name().get(name)
        return isinstance(item, self._scaler_class) or follows_a_metric(item)

    def restore(self, states: Mapping[str, State]) -> None:
        for name, item in self.by_name().items():
            if states.get(name):
                load = item.load_state_dict if _has_state_dict(item) else vars(item).update
                load(refill(states[name], _raw_state(item)))

    def obstacles(self, states: Mapping[str, State]) -> Iterator[str]:
        """Yields what keeps these states from being restored exactly."""
        for name, item in self.by_name().items():
            for kind in lost_types(states.get(name), _raw_state(item)):
                yield (
                    f"the state of {name} holds a {kind} that has changed, and that cannot be "
                    "stored. Make its state_dict() return plain data."
                )

    def _is_candidate(self, kind: type) -> bool:
        storable = kind.__dictoffset__ and kind.__weakrefoffset__
        return bool(storable) and (
            issubclass(kind, self._scaler_class) or _is_scheduler_class(kind)
        )

    def _is_ours(self, item: Any) -> bool:
        if isinstance(item, self._scaler_class):
            return self._scaler is None or item is self._scaler
        attributes = vars(item)
        # A library such as Accelerate puts a wrapper of its own around the optimizer.
        wrapped = getattr(attributes.get("optimizer"), "optimizer", None)
        return not {*map(id, self._optimizers)}.isdisjoint(map(id, (wrapped, *attributes.values())))

    def _rename(self) -> None:
        alive = [(known.reference(), known) for known in reversed([*_registry.known.values()])]
        ours = [(item, known) for item, known in alive if item is not None and self._is_ours(item)]
        parts = {id(part) for item, _ in ours for part in self._parts_of(item)}
        counts: Counter[str] = Counter()
        self._named, self._made_in_loop = {}, []
        for item, known in (pair for pair in ours if id(pair[0]) not in parts):
            kind = type(item).__name__
            if known.made_at_step is not None:
                self._made_in_loop.append(f"{kind} at step {known.made_at_step}")
            else:
                counts[kind] += 1
                name = kind if counts[kind] == 1 else f"{kind} {counts[kind]}"
                self._named[name] = known.reference
