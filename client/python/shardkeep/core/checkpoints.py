"""Saves and loads sharded checkpoints."""

import atexit
import contextlib
import glob
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep import _native
from shardkeep.core.keeping import Keeping, Save
from shardkeep.core.replay import Checkpoint, Outcome, Replay
from shardkeep.core.tracking.stages import State
from shardkeep.errors import NoCheckpoint, ShardkeepError, StepAborted, UsageError
from shardkeep.packing import unpack
from shardkeep.session import has_crashed, notify, session

_pending: list["SaveFuture"] = []
_unheard: list[ShardkeepError] = []  # The latest save has this error, and the script has not asked.
_Loaded = tuple[_native.Resumption, State | None]


def directory_of(name: str, path: Any) -> str:
    """Returns a directory of checkpoints, which may be a URL, as any process would name it."""
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text:
        raise UsageError(f"{name} is {path!r}, but must be the path of a directory.")
    return _native.whole_path(text)


def path_of(name: str, path: Any) -> str:
    """Is like `directory_of`, for files that only a file system can hold."""
    if not os.path.isabs(whole := directory_of(name, path)):
        raise UsageError(f"{name} is the URL {whole}, but must be a directory on a file system.")
    return whole


def _check_none_is_foreign(directory: str) -> None:
    for pattern in (".metadata", "*/.metadata"):
        for found in glob.iglob(pattern, root_dir=directory):
            raise UsageError(
                f"{os.path.dirname(os.path.join(directory, found))} is a checkpoint of "
                "torch.distributed.checkpoint, from which steps() does not resume. Read it with "
                "sk.load before the loop, and give steps() another directory."
            )


class SaveFuture:
    """Represents a checkpoint that is being written. A script waits for it before it exits."""

    def __init__(
        self,
        keeping: Keeping | None = None,
        save: Save | None = None,
        error: ShardkeepError | None = None,
    ) -> None:
        self._writing = None if keeping is None or save is None else (keeping, save)
        if save is not None:
            save.awaited = True
        self._path: str | None = None
        self._error = error
        self._ended_id: int | None = None  # The workers have answered this attempt.
        self._reported = False
        _report_failures()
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
        repeated, and in the part of a script that the job has already passed. It is also None if
        a fault has hidden which folder was written, or will be once the iteration has ended.
        """
        if (error := self.exception(timeout)) is not None:
            raise error
        return self._path

    def _wait(self, seconds: float, repairing: bool = True) -> bool:
        """With `repairing`, a save that a fault has broken off is started again."""
        while self._writing is not None:
            keeping, save = self._writing
            if save.id is not None and save.id != self._ended_id:
                try:
                    self._path, self._error = keeping.native.await_save(save.id, seconds), None
                except ShardkeepError as error:
                    self._error = error
                if self._path is None and self._error is None:
                    return False
                self._ended_id = save.id
            broken = self._path is None and isinstance(self._error, StepAborted | None)
            if not broken or save.scheduled or not (keeping.kept and keeping.looping):
                break
            if not repairing:
                return False
            if not self._redo(keeping, save):
                break
        if self._writing is not None:
            self._writing[1].awaited, self._writing = False, None
        return True

    def _redo(self, keeping: Keeping, save: Save) -> bool:
        """Returns whether the save is under way again."""
        if keeping.iteration is None and keeping.save is save:
            if save.id is not None and not keeping.needs_repair():
                keeping.native.await_interruption()
            with keeping.script.inside():
                keeping.repair()
            if keeping.save is save:
                return True
        # Only a save in an iteration that is long over can be lost.
        if save.counted or keeping.save is save or keeping.needs_repair():
            self._error = None
        return False


def _report_failures(wait: bool = False) -> None:
    repairing = wait and not has_crashed()
    for future in [f for f in _pending if f._wait(math.inf if wait else 0, repairing)]:
        _pending.remove(future)
        _unheard[:] = [future._error] if future._error and not future._reported else []
        for error in _unheard if session().rank == 0 else ():
            notify(f"a checkpoint was not written, and earlier ones are as they were: {error}")


def await_saves() -> None:
    """Waits until no checkpoint is being written."""
    _report_failures(wait=True)


def _finish() -> None:
    with contextlib.suppress(ShardkeepError, SystemExit):  # The job may end in place of recovering.
        await_saves()
    if _unheard:
        _native.fail_at_exit()


@dataclass(frozen=True)
class Foreign:
    """Says how another framework's checkpoint names and lays out the model's tensors."""

    names: Mapping[str, str]  # It maps each of the model's names to the checkpoint's.
    transposed: frozenset[str]

    def origins(self) -> dict[str, _native.Origin]:
        pairs = self.names.items()
        return {own: _native.Origin(other, own in self.transposed) for own, other in pairs}


class Checkpoints:
    """Saves and loads the checkpoints of one model."""

    def __init__(self, keeping: Keeping, replay: Replay) -> None:
        self._keeping = keeping
        self._replay = replay
        keeping.await_at_exit = lambda save: SaveFuture(keeping, save)
        self.resumed_from: set[str | None] = set()  # Later loops do not load these again.
        self._scheduled: SaveFuture | None = None
        # This holds tracked state that was loaded before the script had named its objects.
        self._unclaimed: State | None = None

    def retrack(self, track: Any, also: Iterable[Any] = ()) -> None:
        """`also` has objects that are tracked whether or not the script lists them."""
        tracked = self._keeping.tracked
        with self._keeping.script.inside():
            objects = tracked.objects if track is None else tracked.choose(track)
        objects = [*objects, *(item for item in also if id(item) not in map(id, objects))]
        changed = [*map(id, objects)] != [*map(id, tracked.objects)]
        if changed and self._keeping.iteration is not None:
            raise UsageError("within steps(), its track is what is saved. Leave this one out.")
        tracked.objects = objects

    def claim_objects(self) -> None:
        """Restores the objects that `steps()` names, if a checkpoint was loaded without them."""
        tracked, state, self._unclaimed = self._keeping.tracked, self._unclaimed, None
        if state is not None and tracked.objects:
            tracked.check_objects(state, "the checkpoint that was loaded")
            tracked.restore_objects(state["objects"])

    def has_unclaimed(self, item: Any) -> bool:
        """Returns whether a checkpoint was loaded without an object of this class that it has."""
        entries = self._unclaimed["objects"] if self._unclaimed else ()
        return any(entry[0] == type(item).__name__ for entry in entries)

    def read_position(self) -> State:
        """Returns the step and the loaders' places, for a checkpoint of a framework's own."""
        keeping = self._keeping
        steps = keeping.next_step if keeping.iteration is None else keeping.iteration + 1
        return {"steps": steps, "loaders": keeping.tracked.read_loaders()}

    def restore_position(self, position: Mapping[str, Any]) -> None:
        """Makes the next loop go on from there, unless the job is past this call."""
        keeping = self._keeping
        if keeping.catching_up or self._replay.past() is not None:
            return
        keeping.tracked.restore_loaders(position["loaders"], position["borrowed"])
        keeping.count_from(position["steps"])
        if not keeping.kept:
            keeping.flush()

    # ---- Saving

    def save(self, directory: str, keep_last: int) -> SaveFuture:
        keeping = self._keeping
        with keeping.script.inside():
            if keeping.iteration is not None or not keeping.looping:
                return self._save_once(directory, keep_last)
            keeping.commit_deferred()
            keeping.repair()
            outcome = Outcome.LIVE if keeping.left_by_exception() else self._replay.reach_call()
            if outcome is Outcome.PAST:
                if not keeping.catching_up and session().rank == 0:
                    notify("nothing is saved here, as the checkpoint is from later in the script.")
                return SaveFuture()
            if outcome is Outcome.LIVE:
                self._start_between_loops(directory, keep_last)
            future = SaveFuture(keeping, save := keeping.save)
            if save is not None and not save.counted and keeping.kept:
                future._wait(math.inf)
                keeping.save = None
                while not keeping.flush() and "saving" in keeping.stored():
                    keeping.repair()
            return future

    def _start_between_loops(self, directory: str, keep_last: int) -> None:
        """Commits the stretch so far, with the request, so that a recovery knows of the save."""
        keeping = self._keeping
        while True:
            keeping.repair()
            steps = self._keeping.native.committed_steps()
            counted = keeping.saved_steps < steps or not keeping.kept
            keeping.save = save = Save(directory, keep_last, counted, awaited=True)
            earlier = keeping.script.record.save
            keeping.script.edit().save = (directory, keep_last, steps) if counted else None
            if keeping.flush() or keeping.has_committed_position():
                break
            keeping.script.edit().save = earlier
        if keeping.needs_repair() or not keeping.start_save(save):
            keeping.repair()

    def _save_once(self, directory: str, keep_last: int) -> SaveFuture:
        """Saves in an iteration, or in a script that has no loop over `steps()` so far."""
        keeping, step = self._keeping, self._keeping.iteration
        if step is None:
            if self._replay.reach_call() is not Outcome.LIVE:
                return SaveFuture()
            keeping.commit_deferred()
            keeping.repair()
        save = Save(directory, keep_last, counted=step is None)
        if step is not None:
            keeping.save = None  # A fault repeats the iteration with the save in it.
        if keeping.flush() and keeping.start_save(save):
            return SaveFuture(keeping, save)
        if step is not None:
            return SaveFuture()
        return SaveFuture(error=StepAborted("a fault has broken the checkpoint off."))

    def save_if_due(self, directory: str, every: int, keep_last: int, last: bool) -> None:
        """Starts a checkpoint if one is due, and after the `last` step waits for it."""
        keeping, steps = self._keeping, self._keeping.native.committed_steps()
        _report_failures()
        crossed = bool(every) and steps // every != keeping.saved_steps // every
        due = crossed or (last and steps != keeping.saved_steps)
        if due and (keeping.kept or keeping.flush()):
            save = Save(directory, keep_last, counted=True, scheduled=True)
            self._scheduled = SaveFuture(keeping, save) if keeping.start_save(save) else None
        if not last or self._scheduled is None:
            return
        error, self._scheduled = self._scheduled.exception(), None
        if isinstance(error, StepAborted) and keeping.kept:
            if keeping.saved_steps == steps and not keeping.needs_repair():
                self._keeping.native.await_interruption()
        elif error is not None:
            raise error

    # ---- Loading

    def load_now(self, directory: str, foreign: Foreign | None = None) -> int:
        keeping = self._keeping
        if keeping.iteration is not None:
            raise UsageError("a checkpoint cannot be loaded within steps(). Load it before.")
        with keeping.script.inside():
            keeping.commit_deferred()
            keeping.repair()
            if self._replay.reach_call() is Outcome.LIVE:
                self._head_for(self._load(directory, False, foreign), resuming=False)
            else:
                notify(f"{directory} is not loaded, as the job is past that.")
        return self._keeping.native.committed_steps()

    def resume(self, directory: str | None, counts_anew: bool) -> bool:
        """Loads the newest checkpoint, if there is one, and returns whether it has.

        One with fewer steps than the model is passed over, unless the loop `counts_anew`.
        """
        if directory is None or directory in self.resumed_from:
            return False
        self.resumed_from.add(directory)
        fewest = 0 if counts_anew else self._keeping.native.committed_steps()
        loaded = self._load(directory, resuming=True, fewest_steps=fewest)
        if loaded is None and not fewest:
            _check_none_is_foreign(directory)
        self._head_for(loaded, resuming=True)
        return loaded is not None

    def _head_for(self, loaded: _Loaded | None, resuming: bool) -> None:
        if loaded is None:
            return
        checkpoint, state = loaded
        self._replay.forget_checkpoint()
        if state is not None and state["looping"] and (resuming or not self._keeping.looping):

            def reload() -> None:
                self._load(checkpoint.path, resuming=True)

            found = checkpoint.path, checkpoint.steps, checkpoint.borrowed
            self._replay.head_for(state, Checkpoint(*found, reload, resumed=resuming))
        if resuming and session().rank == 0:
            broken = state is not None and state["looping"] and "in_iteration" in state
            exact = checkpoint.exact and not broken
            note = "" if exact else " The script saved it in mid-iteration, so it lacks the rest."
            notify(f"resuming at step {checkpoint.steps} from {checkpoint.path}.{note}")

    def _load(
        self, directory: str, resuming: bool, foreign: Foreign | None = None, fewest_steps: int = 0
    ) -> _Loaded | None:
        keeping = self._keeping
        while True:
            keeping.repair()
            try:
                checkpoint = self._keeping.native.read_checkpoint(
                    directory, foreign.origins() if foreign else {}
                )
            except NoCheckpoint:
                if resuming:
                    return None
                raise
            except StepAborted:
                if not self._keeping.native.interrupted():
                    raise
                continue
            for fault in checkpoint.passed_over if session().rank == 0 else ():
                notify(f"using the older checkpoint {checkpoint.path}, since {fault}.")
            if checkpoint.steps < fewest_steps:
                return None
            state = self._restore_tracked(checkpoint, resuming, foreign)
            if keeping.load(checkpoint, state, resuming) or keeping.has_committed_position():
                return checkpoint, state

    def _restore_tracked(
        self, checkpoint: _native.Resumption, resuming: bool, foreign: Foreign | None
    ) -> State | None:
        tracked = self._keeping.tracked
        if not checkpoint.tracked:
            return None
        if foreign:
            parts = checkpoint.stages or [checkpoint.tracked]
            tracked.restore_foreign(parts, foreign.names, checkpoint.path)
            return None
        state = tracked.fit(unpack(checkpoint.tracked))
        if checkpoint.stages:
            stages = [tracked.fit(unpack(stage)) for stage in checkpoint.stages]
            state = tracked.merge(stages, checkpoint.path)
            state.pop("gradients", None)
            state.pop("loop_end", None)
        tracked.check(state, checkpoint.path, regroup=resuming)
        claimed = bool(tracked.objects or resuming) and bool(state["objects"])
        if claimed:
            tracked.check_objects(state, checkpoint.path)
        elif tracked.objects and session().rank == 0:
            notify(f"{checkpoint.path} has no tracked objects, so they stay as they are.")
        self._unclaimed = state if state["objects"] and not claimed else None
        if resuming:
            tracked.restore_structure(state)
        tracked.restore_schedule(state)
        tracked.restore_rank(state, with_generators=not checkpoint.borrowed)
        return state
