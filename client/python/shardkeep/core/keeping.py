"""Commits a model's steps, and takes its trainer through faults.

A fault cannot be raised into the body of a `for` loop. So the iteration runs to its end: reads wait
for the recovery and get the last commit's values, and all that would change the step is ignored.
Then `repair` puts the trainer back to that commit.
"""

import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from shardkeep import _native, collectives
from shardkeep.core.link import Link
from shardkeep.core.tracked import State, Tracked
from shardkeep.errors import ShardkeepError, StepAborted, UsageError
from shardkeep.job import follow_place
from shardkeep.packing import pack, unpack
from shardkeep.session import notify, session

_SECONDS_UNTIL_RESTART = 60


class Parts(Protocol):
    """The rest of the engine."""

    def hand_over(self) -> None:
        """Sends what the trainer has changed, ahead of a commit."""

    def take_back(self) -> None:
        """Forgets those changes, and brings what the trainer holds of the workers' up to date."""

    def has_process_group(self) -> bool:
        """Whether the framework has collectives of its own, which outlive no trainer."""

    def can_move(self) -> bool:
        """Whether the weights can follow the arena, as a job that changes its size needs."""

    def forget_gradients(self) -> None: ...
    def follow_arena(self) -> None: ...
    def count(self, updated: bool) -> None: ...


class Keeping:
    """Of one model. Until `keep` has succeeded, a fault is final."""

    def __init__(
        self,
        native: _native.Model,
        link: Link,
        parts: Parts,
        tracked: Tracked,
        replicas: int | None,
    ) -> None:
        self.native = native
        self.tracked = tracked
        self.kept = native.inherited()
        # The model was running already, and the script has not yet got to where it is.
        self.catching_up = self.kept
        # The calls to steps(), save and load outside any iteration, by which that is known.
        self.marks = 0
        self._loop_mark = 0  # The count of those at the latest steps().
        self.looping = False  # Whether steps() has been called.
        self.iteration: int | None = None  # The step that steps() has yielded.
        self.saved_steps = 0
        self._link = link
        self._parts = parts
        self._replicas = replicas
        self._terms: tuple[Any, ...] | None = None
        self._strayed = False  # A step has been taken after steps(), outside it.
        self._disturbed = False
        self._resumption: _native.Resumption | None = None  # Of a recovery in mid-iteration.
        self._trusted = True  # Its tracked objects are those of the end of an iteration.
        self._deferred: int | None = None
        self._offered = False  # The deferred step may commit with what was tracked.
        self._recovering = False  # Stays set if a recovery raises.
        self._before_guess: bytes | None = None  # From when a collective's result was made up.
        self._put_off: list[Callable[[], None]] = []
        self._snapshotting = False
        self._last: bytes | None = None  # The latest snapshot, unless objects were restored since.
        self._start = b""  # That of the step's start.
        self._told: set[str] = set()
        if self.kept:
            link.arm(self)

    # ---- For the link

    @property
    def ignoring(self) -> bool:
        return self._disturbed or self.catching_up

    def is_interrupted(self) -> bool:
        return self.native.interrupted()

    def disturb(self) -> None:
        self._disturbed = True

    def before_read(self, name: str) -> None:
        if self.catching_up and name.startswith("read_") and not self.marks:
            self._tell_once(
                f"rank {session().rank} reads sharded state before its loop, and gets the running "
                "job's and not the initial values. Track what is made from them."
            )
        self.settle()

    def put_off(self, call: Callable[[], None]) -> bool:
        if self._deferred is not None:
            self._put_off.append(call)
        return self._deferred is not None

    def settle(self, early: bool = True) -> None:
        """Commits a deferred step."""
        if self._deferred is None:
            return
        if not self._snapshotting and not self._disturbed:
            self.track()  # Which may read a weight, and so come here again.
        step, self._deferred = self._deferred, None
        if step is None:
            return
        calls, self._put_off = self._put_off, []
        try:
            committed = self._commit(step, lambda: self.native.finish_step(early))
        finally:
            for call in calls:
                call()
        if not committed and self.iteration is None:
            raise StepAborted(f"a fault has cost step {step}, at which the loop was left.")

    def recover(self) -> _native.Resumption:
        """Waits until the workers have the last commit, and the arena its weights."""
        past_step = self.iteration is None or self.native.committed_steps() > self.iteration
        size, self._recovering = session().world_size, True
        resumption = self.native.resume(self.looping and past_step and not self.catching_up)
        if resumption.dismissed:
            raise SystemExit(0)
        if resumption.moved:
            self._parts.follow_arena()
        follow_place()
        if session().world_size != size and self._parts.has_process_group():
            time.sleep(_SECONDS_UNTIL_RESTART)
            raise ShardkeepError("the job has changed its size. Restart all trainers.")
        self._disturbed, self._deferred, self._resumption = True, None, resumption
        self._put_off.clear()
        self._recovering = False
        return resumption

    # ---- Commits

    def snapshot(self) -> bytes:
        self._snapshotting = True
        try:
            loop = {"marks": self.marks, "looping": self.looping, "strayed": self._strayed}
            loop["calls"] = self.marks - self._loop_mark
            self._last = pack(
                self.tracked.read() | loop | {"passes": self.native.passes_in_last_step()}
            )
        finally:
            self._snapshotting = False
        return self._last

    def track(self) -> None:
        snapshot = self.snapshot()
        self.attempt(lambda: self.native.track(snapshot))

    def attempt(self, call: Callable[[], object]) -> bool:
        """Returns False if a fault that can be outlived has broken the call off."""
        try:
            call()
        except StepAborted:
            if not self.is_interrupted():
                raise
            self.disturb()
            return False
        return True

    def step(self, groups: Sequence[_native.ParameterGroup], may_defer: bool) -> None:
        step = self.native.committed_steps()
        if self.kept and self.iteration is not None:
            if not self.ignoring and self.attempt(lambda: self.native.begin_step(groups)):
                self._deferred, self._offered = step, False
            if not may_defer:
                self.settle()
            elif self._parts.has_process_group():  # Its collectives give no warning.
                self._offer()
            return
        self._strayed = self.looping and self.iteration is None
        if self.kept and not self.ignoring:
            self.track()
        if self.ignoring or not self._commit(step, lambda: self.native.step(groups)):
            self.abort()
        self._start = self._last or b""

    def _offer(self) -> None:
        """Ahead of a wait for other trainers, one of which may need the new weights first."""
        if self._deferred is not None and not self._offered and not self._disturbed:
            self._offered = True
            self.track()
            self.native.offer_step()

    def _commit(self, step: int, call: Callable[[], bool]) -> bool:
        outcome: list[bool] = []
        if self._disturbed or not self.attempt(lambda: outcome.append(call())):
            outcome = [True] if self.recover().steps > step else []
        if outcome:
            self._parts.count(outcome[0])
        return bool(outcome)

    def flush(self, call: Callable[[], object] | None = None) -> bool:
        """On all ranks: commits what the trainer has changed. `call` replaces the client's."""
        self.settle()
        self._parts.hand_over()
        if not self.ignoring:
            self.track()
        early = self.kept and self.iteration is not None
        done = not self.ignoring and self.attempt(call or (lambda: self.native.flush(early)))
        if done:
            self._parts.take_back()
        return done

    def abort(self) -> None:
        """What a plain loop gets in place of a step."""
        self.repair()
        if not self.looping:
            self.tracked.restore_rank(unpack(self._start))
        self._parts.take_back()
        raise StepAborted(
            f"a fault has broken step {self.native.committed_steps()} off. The job goes on: "
            "resume from optimizer.committed_steps, or let optimizer.steps() do that."
        )

    # ---- Keeping

    def begin_looping(self, objects: list[Any]) -> None:
        if self.gather in collectives.IN_STEP:
            collectives.IN_STEP.remove(self.gather)
        self.looping, self._strayed, self.tracked.objects = True, False, objects
        self._loop_mark = self.marks = self.marks + 1

    def _terms_for(self, checkpoint_dir: str | None) -> tuple[Any, ...]:
        rescue = os.path.join(os.getcwd(), f"shardkeep-{session().job.replace('/', '-')}")
        replicas = -1 if self._replicas is None else self._replicas
        elastic, joint = self.looping and self._parts.can_move(), self._parts.has_process_group()
        return replicas, elastic, joint, bool(checkpoint_dir), checkpoint_dir or rescue

    def keep(self, checkpoint_dir: str | None) -> bool:
        """On all ranks: flushes, and from then on outlives faults, unless there is an obstacle."""
        terms = self._terms_for(checkpoint_dir)
        if terms == self._terms:
            return self.flush()
        try:
            if not self.flush(lambda: self._keep(terms)):
                return False
        except UsageError as obstacle:
            if self.looping and session().rank == 0:
                notify(f"a fault will end this job, since {obstacle}.")
            self._parts.take_back()
        self._terms, self._start = terms, self._last or b""
        return True

    def _keep(self, terms: tuple[Any, ...]) -> None:
        self.native.keep(*terms)
        if not self.kept:
            self.kept = True
            self._link.arm(self)
            if not self.looping:
                collectives.IN_STEP.append(self.gather)
        steps, disturbed = self.native.committed_steps(), self._disturbed
        resumption = self.recover()
        self._disturbed, self._resumption = disturbed or resumption.steps != steps, None
        self.saved_steps = resumption.saved_steps

    def stored(self) -> State:
        """Returns the tracked state of the last commit, after a fault or in a new trainer."""
        resumption = self._resumption
        if resumption is None or self.is_interrupted():
            resumption = self.recover()
        state: State = unpack(resumption.tracked)
        return state

    def pass_by(self, checkpoint_dir: str | None) -> None:
        """In a new trainer, in place of `keep`."""
        self._terms = self._terms_for(checkpoint_dir)

    def catch_up(self) -> bool:
        """Makes a new trainer what its predecessor was, unless that was past this loop."""
        resumption = self.recover()  # Again, as the script may have written since.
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
        self._parts.take_back()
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
        """Commits, or else repairs."""
        step, tracked = self.iteration, self._deferred is not None
        stale = self._resumption is not None  # The loop may have written since that recovery.
        self.settle(early=False)
        self.iteration = None
        try:
            if self.kept and not self._disturbed and self.native.owes_flush():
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
        """After a break. Nothing can be raised from there, and the script must not go on."""
        void = self._disturbed and self.native.committed_steps() == self.iteration
        if (void or self._before_guess) and not self._recovering:
            notify(
                f"rank {session().rank} has left its loop in step {self.iteration}, which a fault "
                "had broken off. It ends, to be restarted from the last commit."
            )
            sys.stdout.flush()
            os._exit(1)

    def needs_repair(self) -> bool:
        return self._disturbed or self.is_interrupted()

    def repair(self) -> None:
        """Between steps: brings the trainer in line with the workers, if a fault has come."""
        while self.needs_repair():
            resumption = self._resumption
            if resumption is None or self.is_interrupted():
                resumption = self.recover()
            self._disturbed, self._resumption, self._last = False, None, None
            self.saved_steps = resumption.saved_steps
            self._parts.forget_gradients()
            if resumption.steps == self.iteration:
                state = unpack(self._start)
                self.tracked.restore(state)
                self.native.set_passes_in_last_step(state["passes"])
                self._parts.take_back()
            elif self._before_guess is not None:
                self._forget_guesses(unpack(self._before_guess))
            self._before_guess = None
            if not resumption.exact:
                self._even_out(resumption.steps)
        self._trusted = True

    def _forget_guesses(self, state: State) -> None:
        """For an iteration that is not repeated, and that went on with made-up results."""
        schedule = unpack(pack(self.tracked.read_schedule()))
        self.tracked.restore_schedule(state)
        if not self.tracked.schedule_follows_values():
            self.tracked.restore_schedule(schedule)

    def _even_out(self, steps: int) -> None:
        """Makes the ranks agree again, after a commit that came before its iteration's end."""
        if session().rank == 0:
            notify(
                f"the resume at step {steps} is inexact. The loop had read a weight after its "
                "step. What a restarted rank did in the rest of that iteration is lost, and so is "
                "what the others did after a collective with it."
            )
        parts = self.gather(pack((self._trusted, self.tracked.read_schedule())), guessing=False)
        if self._disturbed:
            return
        offers = [unpack(part) for part in parts]
        if not self._trusted:
            self.tracked.restore_schedule(max(offers, key=lambda offer: offer[0])[1])
        iteration, self.iteration = self.iteration, None
        try:
            if self.flush():
                self.catching_up = True  # So that all get the owners' weights.
                self.recover()
        finally:
            self.iteration, self.catching_up = iteration, False

    def gather(self, value: bytes, guessing: bool = True) -> list[bytes]:
        """A collective that is part of the step under way."""
        self._offer()
        values = [] if self._disturbed else session().all_gather(value, True)
        if not values and not self._disturbed:
            self.native.await_interruption()
            self.disturb()
        if not values and not self.looping:
            self.abort()
        if not values and guessing and self._before_guess is None:
            self._before_guess = self.snapshot()
        return values or [value] * session().world_size

    def _tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            notify(text)
