"""Commits a model's steps, and takes its trainer through faults.

A fault cannot be raised into the body of a `for` loop, so the iteration runs to its end. Reads wait
for the recovery and get the last commit's values, and whatever would change the step is ignored.
Then `repair` rolls the trainer back to that commit.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from shardkeep import _native, collectives
from shardkeep.core.link import Link
from shardkeep.core.stages import State
from shardkeep.core.tracked import Tracked
from shardkeep.errors import ShardkeepError, StepAborted, UsageError
from shardkeep.job import update_jobs
from shardkeep.packing import pack, unpack
from shardkeep.session import notify, session

_SECONDS_UNTIL_RESTART = 60


class EngineHooks(Protocol):
    """Lists what `Keeping` needs from the engine."""

    def send_changes(self) -> None:
        """Sends what the trainer has changed, ahead of a commit."""

    def refresh(self) -> None:
        """Forgets the trainer's changes, and updates its copies of the workers' state."""

    def has_process_group(self) -> bool:
        """Returns whether the framework has collectives of its own, which any crash breaks."""

    def can_move(self) -> bool:
        """Returns whether the weights can move to a new arena, which a resize requires."""

    def forget_gradients(self) -> None: ...
    def follow_arena(self) -> None: ...
    def count(self, updated: bool) -> None: ...


class Keeping:
    """Commits the steps of one model. Until `keep` has succeeded, a fault ends the job."""

    def __init__(
        self,
        native: _native.Model,
        link: Link,
        engine: EngineHooks,
        tracked: Tracked,
        replicas: int | None,
    ) -> None:
        self.native = native
        self.tracked = tracked
        self.kept = native.inherited()
        # This is set in a restarted trainer, until its script reaches the point where the job is.
        self.catching_up = self.kept
        # This counts the calls to steps(), save and load outside iterations, to find that point.
        self.marks = 0
        self._loop_mark = 0  # This is what `marks` was at the latest call to steps().
        self.looping = False  # It is set once steps() has been called.
        self.iteration: int | None = None  # This is the step that steps() has yielded.
        self.saved_steps = 0
        self._link = link
        self._engine = engine
        self._replicas = replicas
        self._policy: tuple[Any, ...] | None = None
        self._stepped_outside = False  # The script has stepped after a loop over steps() had ended.
        self._faulted = False
        self._resumption: _native.Resumption | None = None  # It is set until `repair` uses it.
        self._trusted = True  # The tracked objects are as the end of an iteration left them.
        self._deferred: int | None = None
        self._offered = False  # The workers may commit the deferred step without waiting for us.
        self._recovering = False  # It stays set if a recovery raises.
        # This snapshot is from just before a fault made a collective return a guessed result.
        self._before_guess: bytes | None = None
        self._postponed: list[Callable[[], None]] = []
        self._snapshotting = False
        self._last: bytes | None = None  # This is the latest snapshot, if it is still valid.
        self._start = b""  # This snapshot is from the start of the step.
        self._reported: set[str] = set()
        if self.kept:
            link.arm(self)

    # ---- Called by `Link`

    @property
    def ignoring(self) -> bool:
        return self._faulted or self.catching_up

    def is_interrupted(self) -> bool:
        return self.native.interrupted()

    def note_fault(self) -> None:
        self._faulted = True

    def before_read(self, name: str) -> None:
        if self.catching_up and name.startswith("read_") and not self.marks:
            self._notify_once(
                f"rank {session().rank} reads sharded state before its loop, and gets the running "
                "job's and not the initial values. Track what is made from them."
            )
        self.commit_deferred()

    def postpone(self, call: Callable[[], None]) -> bool:
        if self._deferred is not None:
            self._postponed.append(call)
        return self._deferred is not None

    def commit_deferred(self, early: bool = True) -> None:
        """Commits the step whose vote was put off until the end of the iteration, if any."""
        if self._deferred is None:
            return
        if not self._snapshotting and not self._faulted:
            self.track()  # This may read a weight, and so call this method again.
        step, self._deferred = self._deferred, None
        if step is None:
            return
        calls, self._postponed = self._postponed, []
        try:
            committed = self._commit(step, lambda: self.native.finish_step(early))
        finally:
            for call in calls:
                call()
        if not committed and self.iteration is None:
            raise StepAborted(f"a fault has cost step {step}, at which the loop was left.")

    def recover(self) -> _native.Resumption:
        """Waits until the workers have recovered the last commit, and its weights are here."""
        past_step = self.iteration is None or self.native.committed_steps() > self.iteration
        size, self._recovering = session().world_size, True
        resumption = self.native.resume(self.looping and past_step and not self.catching_up)
        if resumption.dismissed:
            raise SystemExit(0)
        if resumption.moved:
            self._engine.follow_arena()
        update_jobs()
        if session().world_size != size and self._engine.has_process_group():
            time.sleep(_SECONDS_UNTIL_RESTART)
            raise ShardkeepError("the job has changed its size. Restart all trainers.")
        self._faulted, self._deferred, self._resumption = True, None, resumption
        self._postponed.clear()
        self._recovering = False
        return resumption

    # ---- Commits

    def snapshot(self) -> bytes:
        self._snapshotting = True
        try:
            loop = {"marks": self.marks, "looping": self.looping, "strayed": self._stepped_outside}
            loop["calls"] = self.marks - self._loop_mark
            loop["passes"] = self.native.passes_in_last_step()
            self._last = pack(self.tracked.read() | loop)
        finally:
            self._snapshotting = False
        return self._last

    def track(self) -> None:
        snapshot = self.snapshot()
        self.attempt(lambda: self.native.track(snapshot))

    def attempt(self, call: Callable[[], object]) -> bool:
        """Makes the call, and returns False if a recoverable fault has interrupted it."""
        try:
            call()
        except StepAborted:
            if not self.is_interrupted():
                raise
            self.note_fault()
            return False
        return True

    def step(self, groups: Sequence[_native.ParameterGroup], may_defer: bool) -> None:
        step = self.native.committed_steps()
        if self.kept and self.iteration is not None:
            if not self.ignoring and self.attempt(lambda: self.native.begin_step(groups)):
                self._deferred, self._offered = step, False
            if not may_defer:
                self.commit_deferred()
            elif self._engine.has_process_group():  # Its collectives block without notice.
                self._offer()
            return
        self._stepped_outside = self.looping and self.iteration is None
        if self.kept and not self.ignoring:
            self.track()
        if self.ignoring or not self._commit(step, lambda: self.native.step(groups)):
            self.abort()
        self._start = self._last or b""

    def _offer(self) -> None:
        """Lets the deferred step commit, since a peer that we wait for may need its weights."""
        if self._deferred is not None and not self._offered and not self._faulted:
            self._offered = True
            self.track()
            self.native.offer_step()

    def _commit(self, step: int, call: Callable[[], bool]) -> bool:
        outcome: list[bool] = []
        if self._faulted or not self.attempt(lambda: outcome.append(call())):
            outcome = [True] if self.recover().steps > step else []
        if outcome:
            self._engine.count(outcome[0])
        return bool(outcome)

    def flush(self, call: Callable[[], object] | None = None) -> bool:
        """Commits changes without an update, by `call` if it is given. All ranks call this."""
        self.commit_deferred()
        self._engine.send_changes()
        if not self.ignoring:
            self.track()
        early = self.kept and self.iteration is not None
        done = not self.ignoring and self.attempt(call or (lambda: self.native.flush(early)))
        if done:
            self._engine.refresh()
        return done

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

    # ---- Keeping

    def begin_looping(self, objects: list[Any]) -> None:
        if self.gather in collectives.IN_STEP:
            collectives.IN_STEP.remove(self.gather)
        self.looping, self._stepped_outside, self.tracked.objects = True, False, objects
        self._loop_mark = self.marks = self.marks + 1

    def _policy_for(self, checkpoint_dir: str | None) -> tuple[Any, ...]:
        rescue = os.path.join(os.getcwd(), f"shardkeep-{session().job.replace('/', '-')}")
        elastic, joint = self.looping and self._engine.can_move(), self._engine.has_process_group()
        return self._replicas, elastic, joint, bool(checkpoint_dir), checkpoint_dir or rescue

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
                notify(f"a fault will end this job, since {reason}.")
            self._engine.refresh()
        self._policy, self._start = policy, self._last or b""
        return True

    def _keep(self, policy: tuple[Any, ...]) -> None:
        self.native.keep(*policy)
        if not self.kept:
            self.kept = True
            self._link.arm(self)
            if not self.looping:
                collectives.IN_STEP.append(self.gather)
        steps, faulted = self.native.committed_steps(), self._faulted
        resumption = self.recover()
        self._faulted, self._resumption = faulted or resumption.steps != steps, None
        self.saved_steps = resumption.saved_steps

    def stored(self) -> State:
        """Returns the last commit's tracked state, after a fault or in a restarted trainer."""
        resumption = self._resumption
        if resumption is None or self.is_interrupted():
            resumption = self.recover()
        state: State = unpack(resumption.tracked)
        return state

    def assume_kept(self, checkpoint_dir: str | None) -> None:
        """Takes the place of `keep` in a restarted trainer, whose model is already kept."""
        self._policy = self._policy_for(checkpoint_dir)

    def catch_up(self) -> bool:
        """Restores a restarted trainer. Returns False if the job has already passed this loop."""
        resumption = self.recover()  # This discards what the script has written so far.
        state = unpack(resumption.tracked)
        if self.looping and state["marks"] > self.marks:
            return False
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
        self.catching_up, self._trusted, self._start = False, False, resumption.tracked
        self._engine.refresh()
        notify(
            f"rank {session().rank} of {session().world_size} goes on at step {resumption.steps}, "
            "from the job's live state. What it has written or loaded until now is discarded."
        )
        self.repair()
        return True

    def begin_iteration(self, step: int) -> None:
        self.iteration = step
        if self.kept:
            self._start = self._last or self.snapshot()

    def end_iteration(self) -> None:
        """Commits the iteration, or rolls it back after a fault."""
        step, tracked = self.iteration, self._deferred is not None
        stale = self._resumption is not None  # The loop may have written since that recovery.
        self.commit_deferred(early=False)
        self.iteration = None
        try:
            if self.kept and not self._faulted and self.native.owes_flush():
                self.flush()
            elif not tracked:
                self._last = None
        finally:
            self.iteration = step
        if stale and self.native.committed_steps() == step:
            self._resumption = None
        self.repair()
        self.iteration = None

    def leave_iteration(self) -> None:
        """Exits if the script has left a failed iteration, since `break` lets nothing raise."""
        cancelled = self._faulted and self.native.committed_steps() == self.iteration
        if (cancelled or self._before_guess) and not self._recovering:
            notify(
                f"rank {session().rank} has left its loop in step {self.iteration}, which a fault "
                "had broken off. It ends, to be restarted from the last commit."
            )
            sys.stdout.flush()
            os._exit(1)

    def needs_repair(self) -> bool:
        return self._faulted or self.is_interrupted()

    def repair(self) -> None:
        """Brings the trainer in line with the workers after a fault. It runs between steps."""
        while self.needs_repair():
            resumption = self._resumption
            if resumption is None or self.is_interrupted():
                resumption = self.recover()
            self._faulted, self._resumption, self._last = False, None, None
            self.saved_steps = resumption.saved_steps
            self._engine.forget_gradients()
            if resumption.steps == self.iteration:
                state = unpack(self._start)
                self.tracked.restore(state)
                self.native.set_passes_in_last_step(state["passes"])
                self._engine.refresh()
            elif self._before_guess is not None:
                self._forget_guesses(unpack(self._before_guess))
            self._before_guess = None
            if not resumption.exact:
                self._resynchronize(resumption.steps)
        self._trusted = True

    def _forget_guesses(self, state: State) -> None:
        """Undoes what schedulers made of guessed results, in an iteration that has committed."""
        schedule = unpack(pack(self.tracked.read_schedule()))
        self.tracked.restore_schedule(state)
        if not self.tracked.schedule_follows_values():
            self.tracked.restore_schedule(schedule)

    def _resynchronize(self, steps: int) -> None:
        """Makes the ranks agree again, after a commit that came before its iteration's end."""
        if session().rank == 0:
            notify(
                f"the resume at step {steps} is inexact. The loop had read a weight after its "
                "step. What a restarted rank did in the rest of that iteration is lost, and so is "
                "what the others did after a collective with it."
            )
        parts = self.gather(pack((self._trusted, self.tracked.read_schedule())), guessing=False)
        if self._faulted:
            return
        offers = [unpack(part) for part in parts]
        if not self._trusted:
            self.tracked.restore_schedule(max(offers, key=lambda offer: offer[0])[1])
        iteration, self.iteration = self.iteration, None
        try:
            if self.flush():
                self.catching_up = True  # This makes every rank get the owners' weights.
                self.recover()
        finally:
            self.iteration, self.catching_up = iteration, False

    def gather(self, value: bytes, guessing: bool = True) -> list[bytes]:
        """Gathers a value within the current step. After a fault it guesses that all are equal."""
        self._offer()
        values = [] if self._faulted else session().all_gather(value, True)
        if not values and not self._faulted:
            self.native.await_interruption()
            self.note_fault()
        if not values and not self.looping:
            self.abort()
        if not values and guessing and self._before_guess is None:
            self._before_guess = self.snapshot()
        return values or [value] * session().world_size

    def _notify_once(self, text: str) -> None:
        if text not in self._reported:
            self._reported.add(text)
            notify(text)
