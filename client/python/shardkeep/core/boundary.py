"""Implements `StepBoundary`, by which a framework's own training loop outlives faults."""

import atexit
import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from shardkeep import collectives
from shardkeep.core import run_folder
from shardkeep.core.checkpoints import directory_of, path_of
from shardkeep.core.engine import ENGINES, Engine, engine_of
from shardkeep.core.loop import Loop, Plan
from shardkeep.core.past import KEY_OF_RESULTS, RESULTS, is_catching_up
from shardkeep.core.run_folder import Stop
from shardkeep.core.script import OPEN_ENDED
from shardkeep.core.steps import choose_objects
from shardkeep.errors import ShardkeepError, UsageError
from shardkeep.packing import pack, unpack
from shardkeep.session import has_crashed, notify, session

_numbers = itertools.count(1)


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any) -> None: ...


def _from_first_rank(read: Callable[[], Any]) -> Any:
    """The ranks must decide alike, whatever each of them sees of the files.

    Outside the loop, a restarted trainer must make the same calls as the first, for their answers.
    """
    own = read() if session().rank == 0 else None
    return collectives.gather("StepBoundary", own)[0]


class StepBoundary:
    """Commits a framework's progress with each step. docs/trainers.md shows how to use it.

    A framework's loop cannot go back, so a fault restarts all trainers, and `open` then restores
    the last commit. All ranks make the same calls.

    Attributes:
        is_restart: whether `open` will restore state that this start of the job has made. The
            framework should then load no checkpoint of its own.
        fallback: otherwise, the framework's latest checkpoint that this start has written, if any.
        stops: what jobs have saved as they stopped in this call to train, or in a later one.
        resumed: whether `open` has restored the tracked objects.
    """

    def __init__(self, output_dir: Any, how_to_resume: str) -> None:
        """`how_to_resume` completes "To resume, ..." in the message of a job that stops."""
        self._how_to_resume = how_to_resume
        self._engine: Engine  # `open` sets it.
        root = Path(path_of("the output directory", output_dir), run_folder.NAME)
        self._number = next(_numbers)  # A script may train several times.
        name, stops, self.fallback = _from_first_rank(lambda: self._survey(root))
        self._folder = root / name
        self.stops = [Stop(*stop) for stop in stops]
        own = max(
            (stop for stop in self.stops if stop.start == self._folder.name.rpartition("-")[0]),
            default=None,
        )
        self._source = own.path if own and self.fallback is None else None
        self._is_live = is_catching_up()
        # An earlier call may have loaded a checkpoint of this one.
        for goal in (engine.replay.destination for engine in ENGINES if not self._is_live):
            if goal is not None and goal.checkpoint is not None and goal.certain:
                self._source, self.fallback = goal.checkpoint.path, None
        self.is_restart, self.resumed = self._is_live or self._source is not None, False
        self._loop: Loop | None = None
        self._restored = b""
        self._state: dict[str, Any] = {"commits": 0, "stops": [], KEY_OF_RESULTS: [*RESULTS]}
        self._notes: dict[str, Any] = {}  # They hold since the last commit.
        self._latest: tuple[str, int] | None = None
        self._emptied: set[Path] = set()  # Earlier starts have left these folders.
        self._effects = 0

    def _survey(self, root: Path) -> tuple[str, list[Any], str | None]:
        start = os.environ.get("SHARDKEEP_START") or secrets.token_hex(8)
        folder = root / f"{start}-{self._number}"
        latest, steps = run_folder.read_notes(folder).get("latest") or (None, -1)
        stops = [s for s in run_folder.stops_in(root) if s.call >= self._number]
        own = ((stop.call, stop.steps) for stop in stops if stop.start == start)
        is_latest = max(own, default=(0, 0)) < (self._number, steps)
        usable = latest is not None and os.path.exists(latest) and is_latest
        return folder.name, [(*vars(s).values(),) for s in stops], latest if usable else None

    def stop_after(self, checkpoint: str | None) -> str | None:
        """Returns the latest of `stops`, unless the framework has written this file since."""
        stop = max(self.stops, default=None)
        written = os.path.getmtime(checkpoint) if checkpoint else 0.0
        return stop.path if stop is not None and stop.time >= written else None

    @property
    def is_open(self) -> bool:
        return self._loop is not None

    def before_loading(self, model: Any) -> None:
        """Call this once the optimizers and schedulers exist, before loading their state."""
        engine_of(model).keeping.tracked.note_start()

    def open(
        self, model: Any, track: Sequence[Any], steps: int = 0, stop: str | None = None
    ) -> bool:
        """Begins the loop, and returns False if the job is past it. The model must be wrapped.

        Args:
            track: the framework's progress, and what else the loop changes, as for `steps()`.
            steps: how many steps the framework has counted, unless this call restores them.
            stop: a checkpoint to resume from, such as one of `stops`, unless this is a restart.
        """
        engine = self._engine = engine_of(model)
        engine.keeping.how_to_resume = self._how_to_resume
        source = self._source if self.is_restart else stop
        self._state["first step"] = steps
        latest = max(self.stops, default=None)
        if latest and latest.steps > steps and not (source or self.is_restart or session().rank):
            notify(
                f"training begins at step {steps}, though {latest.path} has {latest.steps} steps. "
                f"To go on from there instead, {self._how_to_resume}"
            )
        objects = choose_objects(engine, [self._state, *track])
        directory = str(self._folder) if self._is_shared() else None
        loop = Loop(engine, Plan(OPEN_ENDED, objects, directory, source=source, first_step=steps))
        is_live = loop.open()
        self.resumed = loop.resumed
        if (self.is_restart or stop is not None) and not self.resumed:
            raise ShardkeepError(
                f"the state to resume from, {source or 'which the workers held'}, is gone. Start "
                "the job again."
            )
        if not is_live:
            return False
        self._loop = loop
        loop.begin_iteration()
        if self.resumed:
            self._recall(None if self._is_live else source)
            self._restored = engine.keeping.snapshot()
        return True

    def _is_shared(self) -> bool:
        """Makes the folder, and returns whether all ranks find it."""
        if session().rank == 0 and not self._is_live:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
        collectives.gather("StepBoundary", None)
        usable = self._folder.is_dir() and os.access(self._folder, os.W_OK)
        shared = all(collectives.gather("StepBoundary", usable))
        if not shared and session().rank == 0:
            notify(
                f"not every rank can write to {self._folder.parent}, so a stop may save nothing. "
                "Choose an output directory that all hosts share."
            )
        return shared

    def _recall(self, source: str | None) -> None:
        """Reads the notes of the trainers that these replace."""
        folder = self._folder if source is None else Path(source).parent
        stored = _from_first_rank(lambda: run_folder.read_notes(folder))
        self._latest = stored.get("latest") if folder == self._folder else None
        if stored.get("position") == self._position():
            self._notes = stored["notes"]
            self.note("resumed")  # That copies them into this start's folder.
        if any(stop.path == source for stop in self.stops):
            self._remove_stops(but=source)  # This one has been read whole, and descends from them.

    def restore(self) -> None:
        """Restores once more what `open` has, for a framework whose set-up has changed it since."""
        if self._restored:
            self._engine.keeping.tracked.restore(unpack(self._restored))

    def commit(self, stepped: bool) -> None:
        """Commits the weights and the tracked state as they are now. No gradient outlives a fault.

        `stepped` says that the framework has counted a step, even if its optimizer has skipped it.
        """
        if self._loop is None:
            raise UsageError("commit() needs an open loop. Call it after open() has returned True.")
        self._state["commits"] += 1
        self._loop.end_iteration(last=True, counts=stepped)
        self._notes, self._effects = {}, 0
        self._loop.begin_iteration()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Surrounds the training. It ends the loop for good, unless an exception leaves it."""
        try:
            yield
        except BaseException:
            if (loop := self._take_loop()) is not None:
                loop.leave(on_purpose=False)
            raise
        if (loop := self._take_loop()) is not None:
            loop.leave(on_purpose=True, short=False)
            if session().rank == 0:
                atexit.register(self._clean_up)

    def _take_loop(self) -> Loop | None:
        loop, self._loop = self._loop, None
        return loop

    def _clean_up(self) -> None:
        if not has_crashed():
            for folder in {self._folder, *self._emptied}:
                run_folder.remove_if_unused(folder)

    # ---- Effects outside the job

    def once(self, effect: Callable[[], object], changed: Stateful | None = None) -> None:
        """Runs code such as a logger's, unless it had run before a fault that this loop repeats.

        What it had then done to the entries of `changed`, a tracked object, is done again instead.
        """
        if self._loop is None:
            effect()
            return
        self._engine.keeping.repair()  # After a fault, the values to report are not the true ones.
        key, self._effects = f"effect {self._effects}", self._effects + 1
        if key in self._notes:
            if changed is not None:
                entries = {name: unpack(value) for name, value in self._notes[key].items()}
                changed.load_state_dict({**changed.state_dict(), **entries})
            return
        before = self._entries_of(changed)
        effect()
        after = self._entries_of(changed)
        self.note(key, {name: value for name, value in after.items() if before.get(name) != value})

    def _entries_of(self, item: Stateful | None) -> dict[str, bytes]:
        state = item.state_dict() if item is not None and session().rank == 0 else {}
        return {name: pack(value) for name, value in state.items()}

    def note(self, key: str, value: Any = True) -> None:
        """Keeps the first rank's value until the next commit, also for restarted trainers."""
        self._notes[key] = value
        if self._loop is not None and session().rank == 0:
            notes = {"position": self._position(), "notes": self._notes, "latest": self._latest}
            run_folder.write_notes(self._folder, notes)

    def has_note(self, key: str) -> bool:
        return key in self._notes

    def note_checkpoint(self, path: str, is_found: bool = True) -> None:
        """Takes a whole checkpoint of the framework's own, once all ranks have written it.

        If it `is_found` by the framework's way of resuming, it takes the place of earlier stops.
        """
        if self._loop is None:
            return
        self._latest = directory_of("the checkpoint", path), self._engine.keeping.next_step
        self.note("checkpoint")
        if not is_found:
            return
        if self._state["stops"] and session().rank == 0:
            run_folder.make_durable(path)
        self._remove_stops()

    def _remove_stops(self, but: str | None = None) -> None:
        """Removes the checkpoints that this run has resumed from, now that a later one is safe."""
        for path in self._state["stops"] if session().rank == 0 else ():
            if path != but and path in (stop.path for stop in self.stops):
                run_folder.remove_stop(path)
                self._emptied.add(Path(path).parent)
        self._state["stops"] = [] if but is None else [but]

    def _position(self) -> tuple[int, int]:
        return self._state["first step"], self._state["commits"]
