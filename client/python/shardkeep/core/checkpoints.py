"""Saves and loads sharded checkpoints."""

import atexit
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep import _native
from shardkeep.core.keeping import Keeping
from shardkeep.errors import NoCheckpoint, ShardkeepError, StepAborted, UsageError
from shardkeep.packing import unpack
from shardkeep.session import notify, session

_pending: list["SaveFuture"] = []


def path_of(name: str, path: Any) -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise UsageError(f"{name} is {path!r}, but must be the path of a directory.")
    return os.path.abspath(text)


class SaveFuture:
    """Represents a checkpoint that is being written. A script waits for it before it exits."""

    def __init__(
        self, save: tuple[_native.Model, int] | None, error: ShardkeepError | None = None
    ) -> None:
        self._save = save
        self._path: str | None = None
        self._error = error
        self._reported = False
        _report_failures(0)
        _pending.append(self)
        atexit.unregister(_finish)
        atexit.register(_finish)  # Handlers run in reverse, so the session is still open.

    def done(self) -> bool:
        return self._wait(0)

    def exception(self, timeout: float | None = None) -> ShardkeepError | None:
        if not self._wait(math.inf if timeout is None else timeout):
            raise TimeoutError("the checkpoint is still being written.")
        self._reported = True
        return self._error

    def result(self, timeout: float | None = None) -> str | None:
        """Returns the checkpoint's folder once it is whole and durable.

        The result is None if nothing needed saving. That happens in an iteration that will be
        repeated, and in the part of a restarted script that the running job has already passed.
        """
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._path

    def _wait(self, seconds: float) -> bool:
        if self._save is None:
            return True
        try:
            self._path = self._save[0].await_save(self._save[1], seconds)
        except ShardkeepError as error:
            self._error = error
        if self._path is not None or self._error is not None:
            self._save = None
        return self._save is None


def _report_failures(seconds: float) -> None:
    for future in [future for future in _pending if future._wait(seconds)]:
        _pending.remove(future)
        if not future._reported and (error := future.exception()) and session().rank == 0:
            notify(f"a checkpoint was not written, and earlier ones are as they were: {error}")


def _finish() -> None:
    _report_failures(math.inf)


@dataclass(frozen=True)
class Foreign:
    """Says how another framework's checkpoint names and lays out the model's tensors."""

    names: Mapping[str, str]  # It maps each of the model's names to the checkpoint's.
    transposed: frozenset[str]

    def origins(self) -> dict[str, _native.Origin]:
        pairs = self.names.items()
        return {own: _native.Origin(other, own in self.transposed) for own, other in pairs}


@dataclass
class LaterCheckpoint:
    """Describes a checkpoint that `steps()` has resumed from, but that a later line had saved.

    The code in between runs again, on state that it has already changed. So the checkpoint is
    loaded once more where it was saved: in the loop that reaches `steps`, or `calls` saves after
    that loop.
    """

    path: str
    steps: int
    calls: int
    reached: bool = False

    def is_due_at_loop(self, total: int) -> bool:
        self.reached = total >= self.steps
        return total > self.steps or (self.reached and self.calls == 0)

    def is_due_at_save(self) -> bool:
        self.calls -= self.reached
        return self.reached and self.calls <= 0


class Checkpoints:
    """Saves and loads the checkpoints of one model."""

    def __init__(self, keeping: Keeping) -> None:
        self._keeping = keeping
        self._native = keeping.native
        self._scheduled: SaveFuture | None = None
        self.later: LaterCheckpoint | None = None
        # This holds tracked state that was loaded before the script had named its objects.
        self.unclaimed: dict[str, Any] | None = None

    def retrack(self, track: Any) -> None:
        tracked = self._keeping.tracked
        objects = tracked.objects if track is None else tracked.choose(track)
        changed = [*map(id, objects)] != [*map(id, tracked.objects)]
        if changed and self._keeping.iteration is not None:
            raise UsageError("within steps(), its track is what is saved. Leave this one out.")
        tracked.objects = objects

    def load_now(self, directory: str, foreign: Foreign | None = None) -> int:
        keeping = self._keeping
        if keeping.iteration is not None:
            raise UsageError("a checkpoint cannot be loaded within steps(). Load it before.")
        keeping.commit_deferred()
        keeping.marks += 1
        if keeping.catching_up:
            notify(f"{directory} is not loaded, as the running job is past that.")
            stored = keeping.stored()
            if stored["looping"] and stored["marks"] == keeping.marks:
                keeping.catch_up()
            return self._native.committed_steps()
        while True:
            keeping.repair()
            loaded = self.load(directory, resuming=False, foreign=foreign)
            if loaded or keeping.stored()["marks"] == keeping.marks:
                return self._native.committed_steps()

    def save(self, directory: str, keep_last: int) -> SaveFuture:
        keeping = self._keeping
        inside = keeping.iteration is not None
        keeping.marks += not inside
        if self.later and not self.later.is_due_at_save():
            if session().rank == 0:
                notify(f"nothing is saved here, as {self.later.path} is from later in the script.")
            return SaveFuture(None)
        if self.later:
            keeping.repair()
            self.load(self.later.path, resuming=True)
            self.later = None
        while not keeping.catching_up:
            if not inside:
                keeping.commit_deferred()
                keeping.repair()
            if keeping.flush() and (future := self._start(directory, keep_last, not inside)):
                return future
            if inside or not keeping.looping or keeping.stored()["marks"] == keeping.marks:
                break
        if keeping.catching_up and not keeping.stored()["looping"]:
            return SaveFuture(None)
        return self._missed(inside)

    def _missed(self, inside: bool) -> SaveFuture:
        """Returns the result of a save that a fault has prevented, now or before a restart."""
        keeping = self._keeping
        marks, steps = keeping.stored()["marks"], self._native.committed_steps()
        if keeping.catching_up and marks == keeping.marks:
            keeping.catch_up()
            if keeping.saved_steps == steps:
                return SaveFuture(None)
        elif keeping.catching_up or (inside and steps == keeping.iteration):
            return SaveFuture(None)
        return SaveFuture(None, StepAborted("a fault has broken the checkpoint off. Save again."))

    def _start(self, directory: str, keep_last: int, scheduled: bool) -> SaveFuture | None:
        ids: list[int] = []
        save = self._native.save
        self._keeping.attempt(lambda: ids.append(save(directory, keep_last, scheduled)))
        if ids and scheduled:
            self._keeping.saved_steps = self._native.committed_steps()
        return SaveFuture((self._native, ids[0])) if ids else None

    def save_if_due(self, directory: str, every: int, keep_last: int, last: bool) -> None:
        """Starts a checkpoint if one is due, and after the `last` step waits for it."""
        keeping, steps = self._keeping, self._native.committed_steps()
        _report_failures(0)
        crossed = bool(every) and steps // every != keeping.saved_steps // every
        due = crossed or (last and steps != keeping.saved_steps)
        if due and (keeping.kept or keeping.flush()):
            self._scheduled = self._start(directory, keep_last, scheduled=True)
        if not last or self._scheduled is None:
            return
        error, self._scheduled = self._scheduled.exception(), None
        if isinstance(error, StepAborted) and keeping.kept:
            if keeping.saved_steps == steps and not keeping.needs_repair():
                self._native.await_interruption()
        elif error is not None:
            raise error

    def load(self, directory: str, resuming: bool, foreign: Foreign | None = None) -> bool:
        """Returns False after a fault. If `resuming`, a missing checkpoint is not an error."""
        keeping, tracked = self._keeping, self._keeping.tracked
        found: list[_native.Resumption] = []
        origins = foreign.origins() if foreign else {}
        read = self._native.read_checkpoint
        try:
            if not keeping.attempt(lambda: found.append(read(directory, origins))):
                return False
        except NoCheckpoint:
            if resuming:
                return True
            raise
        checkpoint, first = found[0], session().rank == 0
        for fault in checkpoint.passed_over if first else ():
            notify(f"using the older checkpoint {checkpoint.path}, since {fault}.")
        if resuming and checkpoint.steps < self._native.committed_steps():
            return True
        state = unpack(checkpoint.tracked) if checkpoint.tracked and not foreign else None
        if checkpoint.tracked and foreign:
            stages = checkpoint.stages or [checkpoint.tracked]
            tracked.restore_foreign(stages, foreign.names, checkpoint.path)
        if state is not None and checkpoint.stages:
            state = tracked.merge([unpack(stage) for stage in checkpoint.stages], checkpoint.path)
        if state is not None:
            tracked.check(state, checkpoint.path, regroup=resuming)
            claimed = bool(tracked.objects or resuming) and bool(state["objects"])
            if claimed:
                tracked.check_objects(state, checkpoint.path)
            elif tracked.objects and first:
                notify(f"{checkpoint.path} has no tracked objects, so they stay as they are.")
            self.unclaimed = state if state["objects"] and not claimed else None
            if resuming:
                tracked.restore_structure(state)
            tracked.restore_schedule(state)
            tracked.restore_rank(state, with_generators=not checkpoint.borrowed)
            self._native.set_passes_in_last_step(state["passes"])
        if not keeping.flush(self._native.load):
            return False
        tracked.weights_have_changed()
        keeping.saved_steps = checkpoint.steps
        again, self.later = self.later is not None, None
        if resuming and state is not None and state["looping"]:
            self.later = LaterCheckpoint(checkpoint.path, checkpoint.steps, state.get("calls", 0))
        if resuming and first and not again:
            note = "" if checkpoint.exact else " It was saved in mid-iteration, and may be inexact."
            notify(f"resuming at step {checkpoint.steps} from {checkpoint.path}.{note}")
        return True
