"""Commits a model's steps with the trainer's tracked state, and restores that after a fault.

The C++ client's state machine decides what becomes of each call during a fault. A fault cannot be
raised into the body of a `for` loop, so the iteration runs to its end, and `repair` then takes the
script's own objects back to the last commit. The workers undo any commit that came before the end
of its iteration, so that is always the end of one.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from shardkeep import _native, collectives
from shardkeep._native import TrainerState
from shardkeep.core.options import Options
from shardkeep.core.script import Record, Script
from shardkeep.core.tracking.stages import State
from shardkeep.core.tracking.tracked import Tracked
from shardkeep.core.wraps import WRAPS
from shardkeep.errors import ShardkeepError, StepAborted, UsageError
from shardkeep.job import update_jobs
from shardkeep.packing import pack, unpack
from shardkeep.session import end, notify, session

_SECONDS_UNTIL_RESTART = 60
_DEFERRING = (TrainerState.DEFERRED, TrainerState.OVERTAKEN)
# In these states, the script's changes to the step have no effect.
IGNORING = (TrainerState.DISCARDING, TrainerState.CATCHING_UP)


class EngineHooks(Protocol):
    """Lists what `Keeping` needs from the engine."""

    def send_changes(self) -> None:
        """Sends what the trainer has changed, ahead of a commit."""

    def refresh(self) -> None:
        """Forgets the trainer's changes, and updates its copies of the workers' state."""

    def commit_held(self) -> None:
        """Takes the step with the optimizers that have stepped so far, if it waits for others."""

    def has_process_group(self) -> bool:
        """Returns whether the framework has collectives of its own, which any crash breaks."""

    def can_move(self) -> bool:
        """Returns whether the weights can move to a new arena, which a resize requires."""

    def record_gradients(self) -> bytes:
        """Returns which gradients there are, as a `GradientLedger` records them."""

    def restore_gradients(self, record: bytes, exact: bool) -> None:
        """Forgets all gradients, and makes those of the record again."""

    def follow_arena(self) -> None: ...
    def count(self, updated: bool) -> None: ...


@dataclass
class Save:
    """Describes a save that the script has asked for, which is started again after a fault."""

    directory: str
    keep_last: int
    # Whether the workers' count of saved steps tells if it is complete. Otherwise all ranks wait
    # for it, or are in mid-iteration, so that it can be started again without knowing.
    counted: bool
    scheduled: bool = False  # `steps()` makes it, and finds out by itself when it is due again.
    awaited: bool = False  # A `SaveFuture` is waiting for it.
    id: int | None = None  # It is None until the save is started, and again once it is broken off.


class Keeping:
    """Commits the steps of one model. Until `keep` has succeeded, a fault ends the job."""

    def __init__(
        self, native: _native.Model, engine: EngineHooks, tracked: Tracked, options: Options
    ) -> None:
        self.native = native
        self.tracked = tracked
        self.script = Script(tracked)
        self.iteration: int | None = None  # This is the step that steps() has yielded.
        # A framework's own loop sets this. It cannot go back, so a fault restarts all its trainers.
        self.how_to_resume: str | None = None
        self.saved_steps = 0
        self.save: Save | None = None  # This is the latest one.
        # This gets a save that is started again, if the script has no future that waits for it.
        self.await_at_exit: Callable[[Save], object] = lambda _: None
        self._engine = engine
        self._options = options
        self._wraps = WRAPS.count  # The script had wrapped so many models with this one.
        self._policy: tuple[Any, ...] | None = None
        self._stepped_outside = False  # The script has stepped after a loop over steps() had ended.
        self._resumption: _native.Resumption | None = None  # It is set until `repair` uses it.
        self._left_in_doubt = False  # The latest loop was left, and perhaps by an exception.
        # If that was before its step, these are the snapshot of its start and the objects in it.
        self._broken_off: tuple[bytes, list[int]] | None = None
        self._recovering = False  # It stays set if a recovery raises.
        # The tracked objects are ready for this step, if that is not the number of committed ones.
        self._next_step: int | None = None
        # The rest are snapshots. This one is the latest, if it is still valid.
        self._last: bytes | None = None
        self._start = b""  # This is from the start of the step.
        # This is from before the iterations whose gradients add up for a step that is yet to come.
        self._before_accumulation: bytes | None = None
        self.loop_end: bytes | None = None  # This is from the end of the latest loop.
        if self.kept:
            native.hide_faults(self)

    @property
    def kept(self) -> bool:
        return self.native.kept()

    @property
    def looping(self) -> bool:
        return self.script.position.loops > 0

    @property
    def catching_up(self) -> bool:
        return self.native.state() is TrainerState.CATCHING_UP

    @property
    def ignoring(self) -> bool:
        return self.native.state() in IGNORING

    @property
    def next_step(self) -> int:
        return self.native.committed_steps() if self._next_step is None else self._next_step

    @property
    def repeating(self) -> bool:
        """Returns whether the iteration had committed, and runs again only for its gradients."""
        return self.iteration is not None and self.next_step < self.native.committed_steps()

    def needs_repair(self) -> bool:
        return self.native.state() is TrainerState.DISCARDING

    # ---- Called by the native model

    def commit_deferred(self, early: bool = True) -> None:
        """Commits the step whose vote was put off until the end of the iteration, if any."""
        self._engine.commit_held()
        if self.native.state() not in _DEFERRING:
            return
        step = self.next_step - 1
        if self.iteration is None:
            self.left_by_exception()
            self.track(self.loop_end)  # What the script has done since then is not the step's.
        elif not early:
            self.track()  # This may read a weight, and so call this method again.
        if self.native.state() in _DEFERRING:
            self._commit(step, lambda: self.native.finish_step(early))
        if self.iteration is None:
            self._next_step = None

    def recover(self, keep_edits: bool | None = None) -> _native.Resumption:
        """Waits until the workers have recovered the last commit, and its weights are here."""
        if keep_edits is None:
            past_step = self.iteration is None or self.native.committed_steps() > self.iteration
            keep_edits = self.catching_up or (self.looping and past_step)
        size, self._recovering = session().world_size, True
        broken = self.needs_repair()
        expected = self.next_step if self.native.owes_flush() else self._next_step or 0
        resumption = self.native.recover(keep_edits)
        if resumption.dismissed:
            raise SystemExit(0)
        if resumption.moved:
            self._engine.follow_arena()
        update_jobs()
        if broken and self.how_to_resume is not None:
            self._restart(self.iteration)
        if session().world_size != size and self._engine.has_process_group():
            time.sleep(_SECONDS_UNTIL_RESTART)
            raise ShardkeepError("the job has changed its size. Restart all trainers.")
        self._resumption, self._recovering = resumption, False
        if self.iteration is None and expected > resumption.steps:
            self._next_step = None
            raise StepAborted(f"a fault has cost step {resumption.steps}, at which its loop ended.")
        return resumption

    # ---- Commits

    def snapshot(self, **more: Any) -> bytes:
        loop = self.script.describe() | {
            "step": self.next_step,
            "strayed": self._stepped_outside,
            "wraps": self._wraps,
            "passes": self.native.passes_in_last_step(),
            "gradients": self._engine.record_gradients(),
        }
        if (save := self.save) and save.id is None and not save.counted:
            loop["saving"] = save.directory, save.keep_last
        self._last = pack(self.tracked.read() | loop | more)
        return self._last

    def track(self, snapshot: bytes | None = None) -> None:
        state = snapshot or self._before_accumulation or self.snapshot()
        self.attempt(lambda: self.native.track(state))

    def attempt(self, call: Callable[[], object]) -> bool:
        """Makes the call, and returns False if a recoverable fault has interrupted it."""
        try:
            call()
        except StepAborted:
            if not self.native.interrupted():
                raise
            return False
        return True

    def step(self, groups: Sequence[_native.ParameterGroup], may_defer: bool) -> None:
        if self.repeating and not self.ignoring:
            raise UsageError(
                f"iteration {self.iteration} is repeated to get its gradients back, but now takes "
                "a step that it did not take before. Decide by the step's number or tracked state."
            )
        self._before_accumulation = None
        self._commit_step(groups, may_defer)

    def skip_step(self, last: bool) -> None:
        """Commits an iteration that has taken no step, such as one after an overflow.

        No gradient outlives a fault. So while gradients add up, the tracked state that commits is
        that from before them, and a recovery goes back to there.
        """
        assert self.iteration is not None
        accumulates = self.kept and not last and bool(self.native.tensors_with_gradients())
        self._before_accumulation = self._start if accumulates else None
        if not self.repeating:
            self._commit_step([], may_defer=True)
            return
        self._next_step = self.iteration + 1
        if not self.ignoring:
            self.track()
            self.attempt(self.native.repeat_step)

    def _commit_step(self, groups: Sequence[_native.ParameterGroup], may_defer: bool) -> None:
        step = self.native.committed_steps()
        self._next_step = None if self.iteration is None else self.iteration + 1
        if self.kept and self.iteration is not None:
            if not self.ignoring:
                self.attempt(lambda: self.native.begin_step(groups))
            if not may_defer:
                self.commit_deferred()
            return
        self._stepped_outside = self.looping and self.iteration is None
        if self.kept and not self.ignoring:
            self.track(self.snapshot(step=step + 1))
        if self.ignoring or not self._commit(step, lambda: self.native.step(groups)):
            self.abort()
        self._start = self._last or b""

    def _commit(self, step: int, call: Callable[[], bool]) -> bool:
        outcome: list[bool] = []
        if not self.attempt(lambda: outcome.append(call())):
            outcome = [True] if self.recover().steps > step else []
        if outcome:
            self._engine.count(outcome[0])
        return bool(outcome)

    def flush(self, call: Callable[[], object] | None = None) -> bool:
        """Commits changes without an update, by `call` if it is given. All ranks call this."""
        self.commit_deferred()
        self._engine.send_changes()
        if not self.ignoring:
            earlier = self._before_accumulation or self._before_exception()
            self.track(earlier or self.snapshot(**self._circumstances()))
        early = self.kept and self.iteration is not None
        done = not self.ignoring and self.attempt(call or (lambda: self.native.flush(early)))
        if done:
            self._engine.refresh()
        return done

    def _before_exception(self) -> bytes | None:
        """Returns the state to commit in place of what a broken iteration has left."""
        if self._broken_off is None or not self.left_by_exception():
            return None
        start, objects = self._broken_off
        return start if objects == [*map(id, self.tracked.objects)] else None

    def _circumstances(self) -> State:
        """Returns what a replay needs to know of a commit that does not end an iteration."""
        if self.iteration is not None or not self.looping or self.left_by_exception():
            return {"in_iteration": True}  # The loop may be about to clear its gradients.
        # From a commit in mid-stretch, a replay runs the stretch again as it had begun.
        return {"loop_end": self.loop_end} if self.script.position.calls else {}

    def commit_position(self) -> None:
        """Flushes outside an iteration, until the commit has the script's present position."""
        while True:
            self.repair()
            if self.flush() or self.has_committed_position():
                return

    def has_committed_position(self) -> bool:
        """Returns whether the commit that a fault has interrupted was made all the same."""
        state = self.stored()
        return (state["loops"], state["calls"]) == self.script.position

    def abort(self) -> None:
        """Rolls a loop that is not over `steps()` back to the last commit, and raises."""
        self.repair()
        if not self.looping:
            self.tracked.restore_rank(unpack(self._start))
        self._engine.refresh()
        raise StepAborted(
            f"a fault has broken step {self.native.committed_steps()} off. The job goes on: "
            "resume from optimizer.committed_steps, or let optimizer.steps() do that."
        )

    def gather(self, value: bytes) -> list[bytes]:
        """Gathers a value within the current step. After a fault it guesses that all are equal."""
        self._engine.commit_held()  # A peer that this waits for may need the step's weights first.
        values = [] if self.needs_repair() else session().all_gather(value, True)
        if not values and not self.needs_repair():
            self.native.await_interruption()
        if not values and not self.looping:
            self.abort()
        return values or [value] * session().world_size

    # ---- Keeping

    def _policy_for(self, checkpoint_dir: str | None) -> tuple[Any, ...]:
        rescue = os.path.join(os.getcwd(), f"shardkeep-{session().job.replace('/', '-')}")
        own_loop = self.how_to_resume is None
        elastic = own_loop and self.looping and self._engine.can_move()
        joint = not own_loop or self._engine.has_process_group()
        saving = bool(checkpoint_dir), checkpoint_dir or rescue, self.how_to_resume or ""
        return self._options.replicas, elastic, joint, *saving, len(self._options.members) or 1

    def keep(self, checkpoint_dir: str | None) -> bool:
        """Commits changes, and asks the workers to keep the model. All ranks call this."""
        policy = self._policy_for(checkpoint_dir)
        if policy == self._policy:
            return self.flush()
        try:
            if not self.flush(lambda: self._keep(policy)):
                return False
        except UsageError as reason:
            if self.looping and session().rank == 0:
                notify(f"a fault will end this job, and a stop will save nothing, since {reason}.")
            self._engine.refresh()
        self._policy, self._start = policy, self._last or b""
        return True

    def _keep(self, policy: tuple[Any, ...]) -> None:
        was_kept = self.kept
        self.native.keep(*policy)
        if not was_kept:
            self.native.hide_faults(self)
            if not self.looping:
                collectives.IN_STEP.append(self.gather)
        self.saved_steps, self._resumption = self.recover().saved_steps, None

    def assume_kept(self, checkpoint_dir: str | None) -> None:
        """Takes the place of `keep` in a restarted trainer, whose model is already kept."""
        self._policy = self._policy_for(checkpoint_dir)

    # ---- Loops and iterations

    def begin_loop(self, objects: list[Any]) -> None:
        if self.gather in collectives.IN_STEP:
            collectives.IN_STEP.remove(self.gather)
        self._stepped_outside = self._left_in_doubt = False
        self.loop_end, self.tracked.objects = None, objects
        self.script.count_loop()

    def count_from(self, steps: int) -> None:
        """Makes this the number of committed steps, from the next flush on."""
        self.native.set_committed_steps(steps)
        self._next_step = self.saved_steps = steps

    def end_loop(self) -> None:
        self._before_accumulation = None
        self.loop_end = self.snapshot()
        self._last = None

    def begin_iteration(self, step: int) -> None:
        self.iteration = self._next_step = step
        if self.kept:
            self._start = self._before_accumulation or self._last or self.snapshot()

    def end_without_step(self) -> None:
        """Commits an iteration that does not count as a step, such as an evaluation."""
        step, self.iteration = self.iteration, None
        self._next_step = None
        committed = not self.kept or self.flush()
        self.iteration = None if committed else step
        self.repair(with_save=False)
        self.iteration = None

    def end_iteration(self) -> None:
        """Commits the iteration, or rolls it back after a fault."""
        step, tracked = self.iteration, self.native.state() in _DEFERRING
        stale = self._resumption is not None  # The loop may have written since that recovery.
        self.commit_deferred(early=False)
        if self.next_step >= self.native.committed_steps():
            self._next_step = None
        self.iteration = None
        try:
            if self.kept and self.native.state() is TrainerState.COMMITTED_EARLY:
                self.flush()
            elif not tracked or self._before_accumulation:
                self._last = None
        finally:
            self.iteration = step
        if stale and step is not None and self.native.committed_steps() <= step:
            self._resumption = None
        self.repair(with_save=False)
        self.iteration = None

    def leave_iteration(self, total: int, by_break: bool) -> None:
        """Ends a loop in mid-iteration. If not `by_break`, an exception may be the cause."""
        step, state = self.iteration, self.native.state()
        if self._recovering or state in (TrainerState.FAILED, TrainerState.REMOVED):
            return
        if self.needs_repair():
            self._restart(step)
        loop = self.script.position.loops
        self.script.edit().left[loop] = total
        if state not in _DEFERRING:
            self._next_step = None
        if not by_break:  # The step must not commit if the script is about to crash.
            self._left_in_doubt, self._broken_off = True, None
            if state is TrainerState.RUNNING and self.native.committed_steps() == step:
                self._broken_off = self._start, [*map(id, self.tracked.objects)]
            return
        self._before_accumulation = None
        self.commit_deferred(early=False)
        self.iteration = self._next_step = None
        if self.kept and (state not in _DEFERRING or self.native.owes_flush()):
            self.flush()
        if self.needs_repair() and loop not in Record.of(self.stored()).left:
            self._restart(step)

    def left_by_exception(self) -> bool:
        """Returns whether the script is handling an exception that has ended its latest loop.

        That loop then does not count as finished, so a restarted trainer goes back into it.
        """
        if self._left_in_doubt and sys.exc_info()[0] is not None:
            self.script.edit().left.pop(self.script.position.loops, None)
            self.loop_end = None
            return True
        return False

    def _restart(self, step: int | None) -> NoReturn:
        notify(
            f"rank {session().rank} cannot repeat step {step}, which a fault has broken off. It "
            "ends, to be restarted from the last commit."
        )
        sys.stdout.flush()
        end(_native.Ending.CRASHED, "cannot repeat a step that was broken off")
        os._exit(1)

    # ---- Recovery

    def stored(self) -> State:
        """Returns the last commit's tracked state, after a fault or in a restarted trainer."""
        state: State = unpack(self._recovered().tracked)
        return state

    @property
    def borrowed(self) -> bool:
        """Returns whether what `stored` returns is another member's, since this one is new."""
        return self._recovered().borrowed

    def _recovered(self) -> _native.Resumption:
        if self._resumption is None or self.native.interrupted():
            return self.recover()
        return self._resumption

    def load(self, checkpoint: _native.Resumption, state: State | None, resuming: bool) -> bool:
        """Commits the checkpoint that was just read, and returns False after a fault."""
        self._engine.send_changes()
        more: State = {"step": checkpoint.steps, **self._circumstances()}
        exact = checkpoint.exact and "in_iteration" not in (state or {})
        if state is not None:
            self.native.set_passes_in_last_step(state["passes"])
            more["step"] = min(state.get("step", checkpoint.steps), checkpoint.steps)
        gradients = state.get("gradients", b"") if state is not None and resuming else None
        self.script.edit().save = None
        if not self.ignoring:
            self.track(self.snapshot(**more))
        if self.ignoring or not self.attempt(self.native.load):
            return False
        self._engine.refresh()
        self.tracked.weights_have_changed()
        self._last, self.saved_steps = None, checkpoint.steps
        self._next_step = more["step"] if more["step"] < checkpoint.steps else None
        if gradients is not None:
            self.native.drop_gradients(self.native.tensors_with_gradients())
            self._engine.restore_gradients(gradients, exact)
        return True

    def catch_up(self) -> None:
        """Gives a restarted trainer the job's state, once its script is at the job's position."""
        resumption = self.recover(keep_edits=False)  # This discards what the script has written.
        state = unpack(resumption.tracked)
        if state["wraps"] != self._wraps:
            raise UsageError(
                "this trainer cannot resume, as the job trains a model that the script has wrapped "
                "after another one. Train each in a job of its own, or all under job.steps()."
            )
        if state["strayed"]:
            raise UsageError(
                "this trainer cannot resume, as steps were taken outside optimizer.steps(). Take "
                "all steps under it."
            )
        if self.looping:
            self.tracked.check_objects(state, "the running job")
            self.tracked.restore(state, with_generators=not resumption.borrowed)
        else:
            self.tracked.restore_rank(state)
            collectives.IN_STEP.append(self.gather)
        self.native.set_passes_in_last_step(state["passes"])
        self.script.adopt(Record.of(state))
        self._start, self.loop_end = resumption.tracked, state.get("loop_end")
        notify(
            f"rank {session().rank} of {session().world_size} goes on at step {resumption.steps}, "
            "from the job's live state. What it has written or loaded until now is discarded."
        )
        self._engine.refresh()
        self._go_back(state["gradients"])
        while self.needs_repair():
            self._go_back(self._engine.record_gradients())

    def repair(self, with_save: bool = True) -> None:
        """Brings the trainer in line with the workers after a fault. It runs between steps.

        A save that the fault has broken off is started again, which needs all ranks. Without
        `with_save` it is left to a later call.
        """
        while True:
            while self.needs_repair():
                self._go_back(self._engine.record_gradients())
            if not with_save or self.save is None or self.save.id is not None or self.ignoring:
                return
            if self.start_save(self.save) and not self.save.awaited:
                self.await_at_exit(self.save)

    def start_save(self, save: Save) -> bool:
        """Starts writing the last commit, and returns False if a fault has prevented that."""
        ids: list[int] = []
        write = self.native.save
        if self.attempt(lambda: ids.append(write(save.directory, save.keep_last, save.counted))):
            save.id = ids[0]
            if save.counted:
                self.saved_steps = self.native.committed_steps()
        return bool(ids)

    def _go_back(self, gradients: bytes) -> None:
        """Restores the last commit."""
        resumption = self._recovered()
        self.native.restore()
        self._resumption = self._last = self._before_accumulation = self._next_step = None
        self.saved_steps = resumption.saved_steps
        stored = unpack(resumption.tracked)
        if self.looping and stored["step"] < resumption.steps and not self.loop_end:
            self._next_step, gradients = stored["step"], self._restore(stored, resumption.borrowed)
        elif resumption.steps == self.iteration:
            gradients = self._restore(unpack(self._start), borrowed=False)
        self._engine.restore_gradients(gradients if self.looping else b"", exact=True)
        if self.looping:
            self._note_broken_save(stored, resumption)

    def _restore(self, state: State, borrowed: bool) -> bytes:
        """Goes back to the start of an iteration, and returns the record of its gradients."""
        self.tracked.restore(state, with_generators=not borrowed or self.iteration is not None)
        self.native.set_passes_in_last_step(state["passes"])
        self._engine.refresh()
        gradients: bytes = state["gradients"]
        return gradients

    def _note_broken_save(self, stored: State, resumption: _native.Resumption) -> None:
        """Finds out from the last commit, and so alike on all ranks, whether a save is owed."""
        counted = Record.of(stored).save
        if "saving" in stored:
            owed = Save(*stored["saving"], counted=False)  # type: ignore[misc]
        elif counted is not None and resumption.saved_steps < counted[2]:
            owed = Save(counted[0], counted[1], counted=True)
            if counted[2] != resumption.steps and session().rank == 0:
                notify(
                    f"a fault has broken off the save of step {counted[2]} in {owed.directory}. "
                    f"Step {resumption.steps} is saved there in its place."
                )
        else:
            self.save = None
            return
        if self.save is not None and self.save.directory == owed.directory:
            self.save.id, self.save.counted = None, owed.counted  # Its future goes on waiting.
        else:
            self.save = owed
