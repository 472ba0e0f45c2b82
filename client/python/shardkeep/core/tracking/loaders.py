"""Records how a loop reads its data loaders: where the followed ones are, and which are not.

A loader that is not followed does no harm until the run goes back to an earlier step. So it is only
noted, and it is the fault or the resume that raises.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep.batches import POSITION
from shardkeep.core.tracking.stages import State
from shardkeep.errors import UsageError
from shardkeep.session import place_in_job

BATCH_SAMPLER = "sk.BatchSampler"


@dataclass(frozen=True)
class Place:
    """Says which batch a followed loader gives next."""

    seed: int
    epoch: int
    batch: int
    share: tuple[int, int]  # These are the rank and the world size for which the pass was opened.
    stride: int  # All ranks together take this many samples for one batch. It is 0 if unknown.
    mark: Any = None  # This is what the loader's `Source` needs in order to get here again.


@dataclass
class _Pass:
    """Describes the reads of one iterator that is not followed."""

    turn: int | None  # This is the iteration of the latest read, or None outside any loop.


def name_of(dataset: Any) -> str:
    """Returns a name for a loader that is the same in each run, and at any world size."""
    try:
        size = f" of {len(dataset)} samples"
    except (TypeError, RuntimeError, NotImplementedError):  # A stream has no length.
        size = ""
    return f"the DataLoader over a {type(dataset).__name__}{size}"


def _complaint(name: str) -> str:
    if name == BATCH_SAMPLER:
        return (
            "the loop does not take exactly one batch of its sk.BatchSampler in each iteration, so "
            "the step does not tell which batch is next. Take one larger batch and split it, or "
            "use a stock sampler and sk.follow(loader)."
        )
    return (
        f"the loop reads {name} without following it, so it would get other batches. Loop over "
        "zip(optimizer.steps(...), sk.follow(loader))."
    )


class Loaders:
    """Holds this for the loops of one optimizer."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.borrowed: set[str] = set()  # These places were copied from another rank.
        self.cursors: dict[str, Any] = {}  # Each is an open pass of a followed loader.
        self.shares: set[tuple[int, int]] = set()  # This process has had these ranks and sizes.
        self._passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()
        # These loaders have had a pass that spans iterations. The values count its batches.
        self._unfollowed: dict[str, int] = {}
        self._inherited: dict[str, int] = {}  # They were unfollowed in the state that was restored.
        # For each loader, this has the iteration that first read it, and that iteration's passes.
        # It is not yet known whether one of those goes on in the next iteration.
        self._first_passes: dict[str, tuple[int, list[weakref.ref[_Pass]]]] = {}
        self._doubted: tuple[int, list[str]] = -1, []  # This iteration must not read these loaders.
        self._stepped_turn = -1
        self._faulted_turn = -1

    def activate(self) -> None:
        """Makes this the record of the next loop."""
        self.shares.add(place_in_job())
        if POSITION.step is None or active() is None:
            _active[:] = [weakref.ref(self)]

    def before_step(self) -> None:
        self._stepped_turn = POSITION.turn

    def note_fault(self) -> None:
        self._faulted_turn = POSITION.turn

    def take_over(self, name: str) -> int:
        """Returns how many batches a loader that is now followed had given before it was."""
        turn, doubted = self._doubted
        self._doubted = turn, [other for other in doubted if other != name]
        return self._inherited.pop(name, int(name in doubted and turn == POSITION.turn))

    def note_batch(self, iterator: Any, name: str, count: int) -> None:
        """Notes an iterator's `count`th batch, and raises if an undisturbed run got another."""
        turn = None if POSITION.step is None else POSITION.turn
        if count == 1 or (own := self._passes.get(iterator)) is None:
            own = self._passes[iterator] = _Pass(turn if count == 1 else None)
        previous, own.turn = own.turn, turn
        if turn is None:
            return
        if name == BATCH_SAMPLER:  # It finds the step's batch by itself.
            if count == 1 or previous in (None, turn - 1):
                return
        elif count == 1:
            first_turn, passes = self._first_passes.setdefault(name, (turn, []))
            if first_turn == turn and self._stepped_turn != turn:  # Later it is an evaluation.
                passes.append(weakref.ref(own))
        spans = previous != turn or name == BATCH_SAMPLER
        doubted = self._doubted[0] == turn and name in self._doubted[1]
        if name in self._inherited or doubted or (spans and previous == self._faulted_turn):
            raise UsageError(f"the run cannot go on as it would have, since {_complaint(name)}")
        if spans or name in self._unfollowed:
            self._unfollowed[name] = count

    def note_end(self, iterator: Any) -> None:
        self._passes.pop(iterator, None)

    def obstacles(self) -> Iterator[str]:
        return map(_complaint, list(self._unfollowed))

    def read(self) -> State:
        open_now = [
            name
            for name, (turn, passes) in dict(self._first_passes).items()
            if turn == POSITION.turn and any(reference() for reference in passes)
        ]
        return {
            "places": {name: (*vars(place).values(),) for name, place in self.places.items()},
            "unfollowed": self._inherited | self._unfollowed,
            "open": self._doubted[1] if self._doubted[0] > POSITION.turn else open_now,
        }

    def restore(self, state: Mapping[str, Any] | None, borrowed: bool) -> None:
        """`state` is None for a checkpoint of a release that did not record loaders."""
        if state is not None:
            self.places = {name: Place(*fields) for name, fields in state["places"].items()}
            self.borrowed = set(self.places) if borrowed else set()
            self._doubted = POSITION.turn + 1, [*state["open"]]
            self._inherited = dict(state["unfollowed"])


_active: list["weakref.ref[Loaders]"] = []
_following: contextvars.ContextVar[bool] = contextvars.ContextVar("following", default=False)


def active() -> Loaders | None:
    """Returns the record of the loop that is running, or else of the latest one."""
    return _active[0]() if _active else None


def watching() -> Loaders | None:
    """Returns the record that a read of a loader goes into, or None if the read is followed."""
    return None if _following.get() else active()


@contextlib.contextmanager
def following() -> Iterator[None]:
    token = _following.set(True)
    try:
        yield
    finally:
        _following.reset(token)
