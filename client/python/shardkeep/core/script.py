"""Follows a trainer through its script, and records what a replay of that script needs.

The code before, between and after the loops over `steps()` is made of stretches. A stretch's
effects commit at its end, or at a save or a load within it. A fault before then runs it again from
the last commit. Afterwards it is past, and a replay runs it only for the values that it computes.
"""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardkeep.core.tracking.stages import State
from shardkeep.core.tracking.tracked import Tracked
from shardkeep.packing import pack, unpack

_GENERATOR_TYPES = ("Generator", "Random", "RandomState")
_MOST_DRAW_BYTES = 2**20  # The record is a part of every step's tracked state.
BROKEN_OFF = 2**62  # This stands for the epoch that follows a `break` out of job.epochs().
OPEN_ENDED = 2**62  # This is the total of a framework's loop, which knows by itself when to end.


class Position(NamedTuple):
    """Counts the calls to `steps()`, and the saves, loads and ends of epochs since the last."""

    loops: int = 0
    calls: int = 0

    @staticmethod
    def of(state: State) -> "Position":
        calls = state.get("calls", 0)
        # The first release counted all these calls together, which bounds the number of loops.
        loops = state["loops"] if "loops" in state else state.get("marks", 0) - calls
        return Position(loops if state["looping"] else 0, calls)


class Boundary(NamedTuple):
    """Describes the start of an epoch, so that a replay can skip to it."""

    series: int  # It says which of the script's calls to job.epochs() this belongs to.
    epoch: int
    loops: int
    calls: int
    collectives: int

    @property
    def position(self) -> Position:
        return Position(self.loops, self.calls)


@dataclass
class Record:
    """Holds what a replay cannot work out by itself. It commits with the tracked state."""

    first_step: int = -1  # The latest loop began here.
    left: dict[int, int] = field(default_factory=dict)  # It has the total of each loop left early.
    series: int = 0  # This counts the calls to job.epochs().
    boundaries: list[Boundary] = field(default_factory=list)
    # By the start of a stretch, this has the state of each generator that the stretch drew from.
    draws: dict[tuple[int, int], dict[str, bytes]] = field(default_factory=dict)
    # Each entry has the position, the steps and the digest of a state dict that was taken lately.
    state_dicts: list[tuple[int, int, int, int]] = field(default_factory=list)
    copies: list[int] = field(default_factory=list)  # These are digests of copies of the model.
    # The latest save outside an iteration had this directory, `keep_last` and number of steps.
    save: tuple[str, int, int] | None = None

    @staticmethod
    def of(state: State) -> "Record":
        record = Record(**unpack(state["record"])) if "record" in state else Record()
        record.boundaries = [Boundary(*boundary) for boundary in record.boundaries]
        return record


class Place(enum.Enum):
    PREAMBLE = enum.auto()  # The script has not come to its first loop.
    STRETCH = enum.auto()
    INSIDE = enum.auto()  # It is in a loop over `steps()`, or in another call of ours.


def _generator_key(index: int, entry: Any) -> str | None:
    return f"{index}/{entry[0]}" if entry is not None and entry[0] in _GENERATOR_TYPES else None


def are_tracked_objects(draws: dict[str, bytes]) -> bool:
    """Returns whether some of these generators are the script's own, and not global ones."""
    return any("/" in key for key in draws)


class Script:
    """Holds the trainer's position in its script, and the record of how it came there."""

    def __init__(self, tracked: Tracked) -> None:
        self.position = Position()
        self.place = Place.PREAMBLE
        self.record = Record()  # Change it only through `edit`.
        self._tracked = tracked
        self._packed: bytes | None = None
        self._stretch: tuple[Position, dict[str, bytes]] | None = None
        self._replayed: dict[str, bytes] = {}  # A replay has these states without any record.

    def edit(self) -> Record:
        self._packed = None
        return self.record

    def adopt(self, record: Record) -> None:
        self.record, self._packed = record, None

    def describe(self) -> State:
        self._packed = self._packed or pack(vars(self.record))
        loops, calls = self.position
        return {"loops": loops, "calls": calls, "looping": loops > 0, "record": self._packed}

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Marks a call of ours, in which it is not the script that takes state dicts."""
        place, self.place = self.place, Place.INSIDE
        try:
            yield
        finally:
            self.place = place

    def count_loop(self) -> None:
        self.position, self.place = Position(self.position.loops + 1), Place.INSIDE

    def count_call(self) -> None:
        self.position = Position(self.position.loops, self.position.calls + 1)

    def note_boundary(self, boundary: Boundary) -> None:
        """Keeps the last few boundaries of a series, since a replay skips to one of those."""
        record = self.edit()
        own = [known for known in record.boundaries if known.series == boundary.series]
        kept = [*(known for known in own if known.epoch < boundary.epoch), boundary][-3:]
        record.boundaries = [known for known in record.boundaries if known not in own] + kept
        for dropped in (known for known in own if known.epoch < kept[0].epoch):
            for key in [key for key in record.draws if dropped.position <= key < kept[0].position]:
                del record.draws[key]
        self._replayed.clear()

    # ---- Random generators

    def begin_stretch(self) -> None:
        self._stretch = self.position, self._generators()

    def end_stretch(self) -> None:
        """Records the generators that the stretch has drawn from, unless a replay has them."""
        if self._stretch is None:
            return
        (start, before), self._stretch = self._stretch, None
        after = self._generators()
        drawn = [key for key in before if after.get(key, before[key]) != before[key]]
        if needed := {key: before[key] for key in drawn if self._replayed.get(key) != before[key]}:
            draws = self.edit().draws
            draws[start] = needed
            sizes = {key: sum(map(len, states.values())) for key, states in draws.items()}
            while len(draws) > 2 and sum(sizes.values()) > _MOST_DRAW_BYTES:
                oldest = sorted(draws)[1]  # The first may begin a chain that needs no other.
                del draws[oldest], sizes[oldest]
        self._replayed |= {key: after[key] for key in drawn}

    def replay_stretch(self, record: Record) -> None:
        """Gives the generators the state from which the stretch that begins here once drew."""
        self._stretch = None
        if not (draws := record.draws.get(self.position)):
            return
        state = unpack(pack(self._tracked.read()))
        state["generators"] |= {k: unpack(v) for k, v in draws.items() if k in state["generators"]}
        self._tracked.restore_rank(state)
        keys = [_generator_key(index, entry) for index, entry in enumerate(state["objects"])]
        self._tracked.restore_objects([unpack(draws[k]) if k in draws else None for k in keys])

    def _generators(self) -> dict[str, bytes]:
        state = self._tracked.read()
        found = {name: pack(value) for name, value in state["generators"].items()}
        for index, entry in enumerate(state["objects"]):
            if key := _generator_key(index, entry):
                found[key] = pack(entry)
        return found
