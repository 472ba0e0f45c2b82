"""Runs one loop over steps. `steps()` and the frameworks' step boundary both drive it."""

import contextlib
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Protocol

from shardkeep import collectives, frames, spare
from shardkeep.batches import POSITION
from shardkeep.core.checkpoints import Checkpoints
from shardkeep.core.copies import ModelCopies
from shardkeep.core.keeping import Keeping
from shardkeep.core.private import patch
from shardkeep.core.replay import Outcome, Replay
from shardkeep.core.script import Place
from shardkeep.errors import UsageError
from shardkeep.session import guard, notify, session, set_handler


class Looping(Protocol):
    """Lists what a loop needs from the engine."""

    keeping: Keeping
    replay: Replay
    checkpoints: Checkpoints
    model_copies: ModelCopies

    def begin_iteration(self, step: int) -> None: ...
    def end_iteration(self, last: bool, counts: bool) -> None: ...
    def leave_iteration(self, total: int, by_break: bool) -> None: ...


@dataclass(frozen=True)
class Plan:
    total: int
    objects: list[Any] = field(default_factory=list)  # These are tracked.
    directory: str | None = None  # The job saves here when it stops.
    every: int = 0  # If it is not 0, it also saves there at this interval.
    keep_last: int = 0
    source: str | None = None  # The loop resumes from here, if the job has no live state.
    first_step: int | None = None  # Without either, the model's count of steps becomes this.


class Loop:
    """Is opened, and then begins and ends iterations until it is finished or left."""

    def __init__(self, engine: Looping, plan: Plan) -> None:
        self._engine, self._plan = engine, plan
        self._keeping = engine.keeping
        self.resumed = False  # The tracked state has come from the running job or a checkpoint.

    def open(self) -> bool:
        """Restores the job's state, and returns False if the job is past this loop."""
        if self._keeping.iteration is not None:
            raise UsageError("steps() was called within a loop over it. End that loop first.")
        guard()
        patch("signal:signal", set_handler)
        try:
            outcome = self._reach()
            left = self._keeping.script.position.loops in self._keeping.script.record.left
            if outcome is not Outcome.PAST and not left:
                return True
            if left:  # The trainer that this one replaces had left the loop early.
                self.finish()
        except BaseException:
            self._keeping.script.place = Place.STRETCH
            raise
        self._keeping.script.place = Place.STRETCH
        return False

    def is_due(self) -> bool:
        """Does what lies between two iterations, and returns whether another one follows."""
        keeping, plan = self._keeping, self._plan
        while True:
            keeping.repair()
            last = keeping.next_step >= plan.total
            if plan.directory:
                self._engine.checkpoints.save_if_due(
                    plan.directory, plan.every, plan.keep_last, last
                )
            if not keeping.needs_repair():
                return not last

    def begin_iteration(self) -> int:
        step = self._keeping.next_step
        self._engine.begin_iteration(step)
        POSITION.step, POSITION.turn = step, POSITION.turn + 1
        collectives.IN_STEP.append(self._keeping.gather)
        return step

    def end_iteration(self, last: bool, counts: bool = True) -> None:
        """Commits it. Unless it `counts`, it is a step only if an optimizer has taken one."""
        try:
            self._engine.end_iteration(last, counts)
        finally:
            self._exit_iteration()
        spare.publish_imports()

    def finish(self) -> None:
        """Ends the loop between two iterations."""
        if self._keeping.next_step >= self._plan.total:
            session().note_loop_end(early=False)
        self._end()

    def leave(self, on_purpose: bool, short: bool = True, frame: FrameType | None = None) -> None:
        """Ends the loop within an iteration, which commits only if that is `on_purpose`.

        `short` says that training is not finished. An error is raised in `frame`, if one is given.
        """
        if self._plan.directory or not short:
            session().note_loop_end(early=short)
        try:
            # Unless it is on purpose, the script may be in a bad way already.
            with contextlib.suppress(*[] if on_purpose else [Exception]):
                self._engine.leave_iteration(self._plan.total, by_break=on_purpose)
                self._end()
        except BaseException as error:
            if frame is None:
                raise
            frames.raise_in(frame, error)
        finally:
            self._exit_iteration()
            self._keeping.script.place = Place.STRETCH

    def _exit_iteration(self) -> None:
        if self._keeping.gather in collectives.IN_STEP:
            collectives.IN_STEP.remove(self._keeping.gather)
        self._keeping.iteration = POSITION.step = None

    def _end(self) -> None:
        self._keeping.end_loop()
        self._keeping.script.begin_stretch()

    def _reach(self) -> Outcome:
        keeping, script, plan = self._keeping, self._keeping.script, self._plan
        replay, checkpoints = self._engine.replay, self._engine.checkpoints
        script.place = Place.INSIDE
        keeping.commit_deferred()
        if keeping.looping:
            keeping.repair()
        script.end_stretch()
        keeping.begin_loop(plan.objects)
        steps, self.resumed = keeping.native.committed_steps(), keeping.catching_up
        if keeping.catching_up:
            keeping.assume_kept(plan.directory)
            checkpoints.resumed_from.add(plan.source)
        else:
            if replay.destination is None and steps >= plan.total > 0 and session().rank == 0:
                notify(
                    f"steps({plan.total}) yields nothing, as {steps} steps are committed. The "
                    "total counts those too, so raise it."
                )
            keeping.snapshot()  # State that cannot be stored should fail now, and not later.
            checkpoints.claim_objects()
            self.resumed = checkpoints.resume(plan.source, counts_anew=plan.first_step is not None)
        self.resumed = self.resumed or replay.destination is not None
        if (outcome := replay.reach_loop(plan.total)) is not Outcome.LIVE:
            return outcome
        record = script.edit()
        record.first_step = keeping.native.committed_steps()
        record.copies = self._engine.model_copies.untracked()
        if plan.first_step is not None and not self.resumed:
            record.first_step = plan.first_step
            keeping.count_from(plan.first_step)
        # A restarted trainer does not repeat a commit that this call has made, so nobody may.
        while not (keeping.needs_repair() and keeping.has_committed_position()):
            keeping.repair()
            if keeping.keep(plan.directory):
                break
        return outcome
