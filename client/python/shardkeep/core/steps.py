"""Implements `optimizer.steps()`."""

import contextlib
from collections.abc import Iterator
from types import FrameType
from typing import Any, Protocol

from shardkeep import collectives, frames
from shardkeep.batches import POSITION
from shardkeep.core.checkpoints import Checkpoints, path_of
from shardkeep.core.copies import ModelCopies
from shardkeep.core.keeping import Keeping
from shardkeep.core.private import patch
from shardkeep.core.replay import Outcome, Replay
from shardkeep.core.script import Place
from shardkeep.errors import UsageError
from shardkeep.job import whole_number
from shardkeep.session import guard, notify, session, set_handler


def count_of(name: str, value: Any) -> int:
    """Checks an optional count, and returns 0 for None."""
    if value is not None and whole_number(name, value, bits=32) < 1:
        raise UsageError(f"{name} is {value}, but must be at least 1, or None.")
    return 0 if value is None else whole_number(name, value)


class Iterations(Protocol):
    def follow_changes(self) -> None: ...
    def begin_iteration(self, step: int) -> None: ...
    def end_iteration(self, last: bool) -> None: ...
    def leave_iteration(self, total: int, by_break: bool) -> None: ...


class Steps:
    def __init__(
        self,
        keeping: Keeping,
        replay: Replay,
        copies: ModelCopies,
        checkpoints: Checkpoints,
        iterations: Iterations,
    ) -> None:
        self._keeping = keeping
        self._replay = replay
        self._copies = copies
        self._checkpoints = checkpoints
        self._iterations = iterations
        self._resumed_from: set[str | None] = set()

    def __call__(
        self,
        total: int,
        track: Any = (),
        checkpoint_dir: Any = None,
        checkpoint_every: int | None = None,
        keep_last: int | None = None,
    ) -> Iterator[int]:
        """Yields step numbers up to `total`, from the first that is not committed.

        All ranks call it alike, and an iteration steps each optimizer once at most. After a fault
        the iteration ends without effect, and its step is yielded again.

        Args:
            track: what the loop changes beside the model, such as schedulers: objects with
                `state_dict` and `load_state_dict`, random generators, dicts and lists.
            checkpoint_dir: where to resume from if the job has no live state, and to save at the
                end.
            checkpoint_every: how many steps lie between further checkpoints.
            keep_last: how many of them stay; by default all.
        """
        if (total := whole_number("total", total)) < 0:
            raise UsageError(f"total is {total}, but must not be negative.")
        if checkpoint_dir is None and (checkpoint_every is not None or keep_last is not None):
            raise UsageError("checkpoint_every and keep_last need a checkpoint_dir.")
        self._iterations.follow_changes()
        with self._keeping.script.inside():
            objects = self._keeping.tracked.choose(track)
        directory = None if checkpoint_dir is None else path_of("checkpoint_dir", checkpoint_dir)
        saving = count_of("checkpoint_every", checkpoint_every), count_of("keep_last", keep_last)
        return self._run(total, objects, directory, *saving)

    def _run(
        self, total: int, objects: list[Any], directory: str | None, every: int, keep_last: int
    ) -> Iterator[int]:
        keeping = self._keeping
        if keeping.iteration is not None:
            raise UsageError("steps() was called within a loop over it. End that loop first.")
        guard()
        patch("signal:signal", set_handler)
        try:
            outcome = self._begin(total, objects, directory)
            if outcome is Outcome.PAST:
                return
            while not self._was_left() and self._is_due(total, directory, every, keep_last):
                step = keeping.next_step
                self._iterations.begin_iteration(step)
                POSITION.step, POSITION.turn = step, POSITION.turn + 1
                collectives.IN_STEP.append(keeping.gather)
                try:
                    yield step
                    self._iterations.end_iteration(last=step + 1 >= total)
                except GeneratorExit:
                    if directory:
                        session().note_loop_end(early=True)
                    self._leave(total, frames.breaking_frame())
                    raise
                finally:
                    collectives.IN_STEP.remove(keeping.gather)
                    keeping.iteration = POSITION.step = None
            if keeping.next_step >= total:
                session().note_loop_end(early=False)
            self._end()
        finally:
            keeping.script.place = Place.STRETCH

    def _was_left(self) -> bool:
        """Returns whether the trainer that this one replaces had left the loop early."""
        script = self._keeping.script
        return script.position.loops in script.record.left

    def _is_due(self, total: int, directory: str | None, every: int, keep_last: int) -> bool:
        """Does what lies between two iterations, and returns whether another one follows."""
        keeping = self._keeping
        while True:
            keeping.repair()
            last = keeping.next_step >= total
            if directory:
                self._checkpoints.save_if_due(directory, every, keep_last, last)
            if not keeping.needs_repair():
                return not last

    def _end(self) -> None:
        self._keeping.end_loop()
        self._keeping.script.begin_stretch()

    def _leave(self, total: int, breaking: FrameType | None) -> None:
        """Ends the loop in mid-iteration. Python ignores whatever is raised from here."""
        if breaking is None:
            with contextlib.suppress(Exception):  # The script may be in a bad way already.
                self._iterations.leave_iteration(total, by_break=False)
                self._end()
            return
        try:
            self._iterations.leave_iteration(total, by_break=True)
            self._end()
        except BaseException as error:
            frames.raise_in(breaking, error)

    def _begin(self, total: int, objects: list[Any], directory: str | None) -> Outcome:
        keeping, script = self._keeping, self._keeping.script
        script.place = Place.INSIDE
        keeping.commit_deferred()
        if keeping.looping:
            keeping.repair()
        script.end_stretch()
        keeping.begin_loop(objects)
        steps, is_new = keeping.native.committed_steps(), directory not in self._resumed_from
        self._resumed_from.add(directory)
        if keeping.catching_up:
            keeping.assume_kept(directory)
        else:
            if self._replay.destination is None and steps >= total > 0 and session().rank == 0:
                notify(
                    f"steps({total}) yields nothing, as {steps} steps are committed. The total "
                    "counts those too, so raise it."
                )
            keeping.snapshot()  # State that cannot be stored should fail now, and not later.
            self._checkpoints.claim_objects()
            if directory and is_new:
                self._checkpoints.load(directory, resuming=True)
        if (outcome := self._replay.reach_loop(total)) is not Outcome.LIVE:
            return outcome
        record = script.edit()
        record.first_step, record.copies = (
            keeping.native.committed_steps(),
            self._copies.untracked(),
        )
        # A restarted trainer does not repeat a commit that this call has made, so nobody may.
        while not (keeping.needs_repair() and keeping.has_committed_position()):
            keeping.repair()
            if keeping.keep(directory):
                break
        return outcome
