"""Takes a script that runs from the top to the position of a running job, or of a checkpoint."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardkeep import epochs
from shardkeep.core.copies import ModelCopies
from shardkeep.core.keeping import EngineHooks, Keeping
from shardkeep.core.script import (
    BROKEN_OFF,
    OPEN_ENDED,
    Boundary,
    Position,
    Record,
    are_tracked_objects,
)
from shardkeep.core.tracking.stages import State
from shardkeep.errors import UsageError
from shardkeep.packing import unpack
from shardkeep.session import notify, session


class Outcome(enum.Enum):
    """Says how a call of the script stands to the position that a replay is heading for."""

    PAST = enum.auto()
    COMMITTED = enum.auto()  # The running job's last commit belongs to this very call.
    LIVE = enum.auto()


@dataclass
class Checkpoint:
    """Describes a checkpoint that was loaded, and may have been saved later in the script."""

    path: str
    steps: int
    borrowed: bool
    reload: Callable[[], None]
    # Whether `steps()` has resumed from it. One that the script has loaded may be another script's.
    resumed: bool
    outdated: bool = False  # Stretches that are past have run since it was loaded.
    skipped_by_totals: bool = False  # It has no record of epochs, and some were skipped.


@dataclass
class Destination:
    state: State
    position: Position
    record: Record
    checkpoint: Checkpoint | None = None  # Without one, the destination is the running job.

    @staticmethod
    def of(state: State, checkpoint: Checkpoint | None = None) -> "Destination":
        return Destination(state, Position.of(state), Record.of(state), checkpoint)

    @property
    def certain(self) -> bool:
        """Returns whether the script is known to be behind. A checkpoint shows that at a loop."""
        return self.checkpoint is None or self.checkpoint.outdated


class Replay:
    """Decides which of the script's loops, epochs, saves and loads are past."""

    def __init__(self, keeping: Keeping, engine: EngineHooks, copies: ModelCopies) -> None:
        self._keeping = keeping
        self._script = keeping.script
        self._engine = engine
        self._copies = copies
        self._destination: Destination | None = None
        self._epochs: epochs.EpochLoop | None = None
        self._series = 0  # This counts the calls to job.epochs().
        self._digest = 0  # This is of the weights, as the replay of the latest stretch began.

    @property
    def destination(self) -> Destination | None:
        if self._destination is None and self._keeping.catching_up:
            self._destination = Destination.of(self._keeping.stored())
        return self._destination

    def past(self) -> Record | None:
        """Returns the destination's record, if the code that runs now has had its effects."""
        goal = self.destination
        behind = goal is not None and goal.certain and self._script.position < goal.position
        return goal.record if goal is not None and behind else None

    def head_for(self, state: State, checkpoint: Checkpoint) -> None:
        self._destination = Destination.of(state, checkpoint)

    def forget_checkpoint(self) -> None:
        self._destination = None

    def succeed(self, earlier: "Replay") -> None:
        """Takes over a loop over epochs that had begun before the models were joined."""
        if earlier._epochs is not None:
            self._epochs, self._series = earlier._epochs, earlier._series
            self._script.edit().series = self._series
            self._epochs.progress = self

    def reach_plain_loop(self) -> None:
        if self._keeping.catching_up and not self._keeping.stored()["looping"]:
            self._destination = None
            self._keeping.catch_up()

    # ---- Loops over steps()

    def reach_loop(self, total: int) -> Outcome:
        if (goal := self.destination) is None:
            return Outcome.LIVE
        here, checkpoint = self._script.position, goal.checkpoint
        latest = here.loops == goal.position.loops
        behind = self._is_behind(goal, checkpoint, total) if checkpoint else here < goal.position
        if latest and (behind or checkpoint is None or checkpoint.resumed or goal.certain):
            self._copies.check(goal.record.copies, self._is_borrowed(goal))
        if behind:
            self._pass_loop(goal)
            return Outcome.PAST
        if checkpoint is not None:
            self._enter_loop_of(goal, checkpoint)
        return self._arrive(goal)

    def _is_behind(self, goal: Destination, checkpoint: Checkpoint, total: int) -> bool:
        """Decides by the total, since the script may have changed since the checkpoint."""
        loop, record = self._script.position.loops, goal.record
        earlier = loop < goal.position.loops
        if total < checkpoint.steps:
            return True
        if record.left.get(loop) == total:
            # The script may have left its last loop only to be continued by another run.
            ended = (b.loops == loop and b.epoch < BROKEN_OFF for b in record.boundaries)
            return earlier or any(ended)
        if total > checkpoint.steps or loop > goal.position.loops:
            return False
        if earlier and record.first_step == checkpoint.steps:
            return True
        goal.position = Position(loop, goal.position.calls)  # This loop has taken the last step.
        return goal.position.calls > 0

    def _enter_loop_of(self, goal: Destination, checkpoint: Checkpoint) -> None:
        """Makes the loop that begins now the one in which the checkpoint goes on."""
        here = self._script.position
        if (
            checkpoint.skipped_by_totals
            and "loops" in goal.state
            and here.loops != goal.state["loops"]
        ):
            raise UsageError(
                f"{checkpoint.path} is from a script without job.epochs(), and does not tell which "
                "epochs are past unless each has one loop over steps(). Resume it with that script."
            )
        left = goal.record.left.pop(here.loops, None) not in (None, OPEN_ENDED)
        if left and checkpoint.resumed and session().rank == 0:
            notify(
                f"{checkpoint.path} was saved after a break out of this loop, which now goes on. "
                "If training was finished, test for that at the top of the loop."
            )
        goal.position = min(goal.position, here)

    def _pass_loop(self, goal: Destination) -> None:
        script, checkpoint = self._script, goal.checkpoint
        latest = script.position.loops == goal.position.loops
        start = goal.state.get("loop_end") if latest else None
        if start or (checkpoint is None and script.position.loops == 1):
            self._rewind(goal)
        if checkpoint is not None:
            checkpoint.outdated = True
        script.replay_stretch(goal.record)
        if start:
            self._restore(unpack(start), goal)
            self._digest = self._copies.digest_of_model()
            script.begin_stretch()
        if self._epochs is None:
            return
        # A checkpoint from before the script used job.epochs() has only its totals to go by.
        unmarked = goal.record.series < self._series and script.position < (goal.position.loops, 0)
        if checkpoint is not None and unmarked:
            checkpoint.skipped_by_totals = True
            self._epochs.skip_rest()
        elif any(boundary.epoch > (self._epochs.epoch or 0) for boundary in self._reachable(goal)):
            self._epochs.skip_rest()

    def _restore(self, state: State, goal: Destination) -> None:
        tracked = self._keeping.tracked
        tracked.check_objects(state, goal.checkpoint.path if goal.checkpoint else "the running job")
        tracked.restore_structure(state)
        tracked.restore_schedule(state)
        tracked.restore_rank(state, with_generators=not self._is_borrowed(goal))

    def _rewind(self, goal: Destination) -> None:
        """Gives the model the destination's weights, in place of what the script has made."""
        if goal.checkpoint is None:
            self._keeping.recover(keep_edits=False)
            self._engine.refresh()
        elif goal.checkpoint.outdated:
            goal.checkpoint.reload()

    def _is_borrowed(self, goal: Destination) -> bool:
        return goal.checkpoint.borrowed if goal.checkpoint else self._keeping.borrowed

    def _arrive(self, goal: Destination) -> Outcome:
        """Ends the replay. The script is at the destination, or has missed a call and is beyond."""
        keeping, checkpoint = self._keeping, goal.checkpoint
        self._destination = None
        if not goal.certain:
            return Outcome.LIVE
        beyond = self._script.position > goal.position
        own = unpack(keeping.snapshot()) if beyond and "loop_end" in goal.state else None
        if own is not None and self._copies.digest_of_model() != self._digest:
            raise UsageError(
                "the script has changed weights between its loops, and has not repeated the save "
                "or load that it made there, so it is unknown which of those changes are still "
                "due. Decide whether to save by tracked state alone."
            )
        if checkpoint is None:
            keeping.catch_up()
            self._script.edit().series = self._series
            if not self._script.position.calls:
                keeping.loop_end = None
        else:
            checkpoint.reload()
            known = self._script.record
            self._script.adopt(
                replace(goal.record, series=known.series, boundaries=known.boundaries, save=None)
            )
            keeping.loop_end = goal.state.get("loop_end") if self._script.position.calls else None
        if own is not None:  # The whole stretch has run once on this state, as it should.
            self._restore(own, goal)
        return Outcome.COMMITTED if checkpoint is None and not beyond else Outcome.LIVE

    # ---- Saves and loads

    def reach_call(self) -> Outcome:
        """Counts a call outside the iterations that commits."""
        self._script.count_call()
        goal = self.destination
        if goal is None or not goal.certain:
            return Outcome.LIVE
        if self._script.position < goal.position or not goal.state["looping"]:
            return Outcome.PAST
        if goal.checkpoint is not None and self._script.position.loops > goal.position.loops:
            return Outcome.PAST  # The script now has more loops, and none has reached the steps.
        return self._arrive(goal)

    # ---- Epochs

    def begin_epochs(self, loop: epochs.EpochLoop) -> int:
        if self._epochs is not None or self._keeping.iteration is not None:
            raise UsageError("job.epochs() was called within a loop. Make it the outermost one.")
        self._epochs, self._series = loop, self._series + 1
        self._script.edit().series = self._series
        with self._script.inside():
            return self._skip(0) or 0

    def end_epoch(self, epoch: int) -> int:
        keeping, script = self._keeping, self._script
        if keeping.iteration is not None:
            raise UsageError(
                "an epoch has ended while its loop over steps() is still open. Let that loop reach "
                "its total, or keep no reference to its iterator, so that a break closes it."
            )
        with script.inside():
            if (later := self._skip(epoch + 1)) is not None:
                return later
            keeping.commit_deferred()
            keeping.repair()
            script.end_stretch()
            outcome = self.reach_call()
            self._enter(epoch + 1, outcome)
            if outcome is Outcome.LIVE and keeping.kept and keeping.looping:
                keeping.commit_position()
        return epoch + 1

    def end_epochs(self, by_break: bool) -> None:
        self._epochs = None
        if by_break and self.past() is None:
            self._note_boundary(BROKEN_OFF)

    def _note_boundary(self, epoch: int) -> None:
        counts = *self._script.position, session().all_gather_count
        self._script.note_boundary(Boundary(self._series, epoch, *counts))

    def _enter(self, epoch: int, outcome: Outcome) -> None:
        if outcome is not Outcome.COMMITTED:
            self._note_boundary(epoch)
        if outcome is Outcome.PAST and self._destination is not None:
            self._script.replay_stretch(self._destination.record)
        else:
            self._script.begin_stretch()

    def _reachable(self, goal: Destination) -> list[Boundary]:
        """Returns the boundaries of this series that the script can skip to now."""
        loops, last = self._script.position.loops, goal.position.loops

        def can_skip_to(boundary: Boundary) -> bool:
            if boundary.epoch == BROKEN_OFF and goal.checkpoint and boundary.loops == last:
                return False  # As with a break out of steps(), the new run is meant to go on.
            # Tracked objects can be restored only once a call to steps() has named them.
            draws = goal.record.draws.get(boundary.position, {})
            if are_tracked_objects(draws) and not self._keeping.tracked.objects:
                return False
            return boundary.loops < last or boundary.loops <= loops

        own = (b for b in goal.record.boundaries if b.series == self._series)
        return [boundary for boundary in own if can_skip_to(boundary)] if goal.certain else []

    def _skip(self, epoch: int) -> int | None:
        """Skips to the start of the latest epoch that it can, from `epoch` on, and returns that."""
        if (goal := self.destination) is None:
            return None
        ahead = [boundary for boundary in self._reachable(goal) if boundary.epoch >= epoch]
        if not ahead:
            return None
        boundary = ahead[-1]
        self._script.position = boundary.position
        if (
            goal.checkpoint is None
        ):  # The workers' log has the answers to the collectives from here.
            session().all_gather_count = boundary.collectives
        behind = boundary.position < goal.position
        self._enter(boundary.epoch, Outcome.PAST if behind else self._arrive(goal))
        return boundary.epoch
