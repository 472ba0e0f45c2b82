"""Implements `optimizer.steps()`."""

from collections.abc import Iterator
from typing import Any, Protocol

from shardkeep import collectives
from shardkeep.batches import POSITION
from shardkeep.core.checkpoints import Checkpoints, path_of
from shardkeep.core.keeping import Keeping
from shardkeep.errors import UsageError
from shardkeep.job import whole_number
from shardkeep.session import notify, session


def count_of(name: str, value: Any) -> int:
    """Checks an optional count, and returns 0 for None."""
    if value is not None and whole_number(name, value, bits=32) < 1:
        raise UsageError(f"{name} is {value}, but must be at least 1, or None.")
    return 0 if value is None else whole_number(name, value)


class Iterations(Protocol):
    def begin_iteration(self, step: int) -> None: ...
    def end_iteration(self) -> None: ...


class Steps:
    def __init__(self, keeping: Keeping, checkpoints: Checkpoints, iterations: Iterations) -> None:
        self._keeping = keeping
        self._checkpoints = checkpoints
        self._iterations = iterations
        self._resumed_from: set[str] = set()

    def __call__(
        self,
        total: int,
        track: Any = (),
        checkpoint_dir: Any = None,
        checkpoint_every: int | None = None,
        keep_last: int | None = None,
    ) -> Iterator[int]:
        """Yields step numbers up to `total`, from the first that is not committed.

        All ranks call it alike, and an iteration has one `optimizer.step()` at most. After a fault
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
        if not self._begin(total, objects, directory):
            return
        while True:
            keeping.repair()
            step = keeping.native.committed_steps()
            last = step >= total
            if directory:
                self._checkpoints.save_if_due(directory, every, keep_last, last)
            if keeping.needs_repair():
                continue
            if last:
                return
            self._iterations.begin_iteration(step)
            POSITION.step, POSITION.turn = step, POSITION.turn + 1
            collectives.IN_STEP.append(keeping.gather)
            try:
                yield step
                self._iterations.end_iteration()
            except GeneratorExit:
                keeping.leave_iteration()
                raise
            finally:
                collectives.IN_STEP.remove(keeping.gather)
                keeping.iteration = POSITION.step = None

    def _begin(self, total: int, objects: list[Any], directory: str | None) -> bool:
        """Prepares a loop, and returns False if the running job has already passed it."""
        keeping = self._keeping
        keeping.commit_deferred()
        keeping.begin_looping(objects)
        sources = [directory] if directory and directory not in self._resumed_from else []
        self._resumed_from.update(sources)
        if keeping.catching_up:
            keeping.assume_kept(directory)
            return keeping.catch_up()
        later, steps = self._checkpoints.later, keeping.native.committed_steps()
        if later and later.is_due_at_loop(total):
            sources.insert(0, later.path)
        elif not later and steps >= total > 0 and session().rank == 0:
            notify(
                f"steps({total}) yields nothing, as {steps} steps are committed. The total "
                "counts those too, so raise it."
            )
        keeping.snapshot()  # State that cannot be stored should fail now, and not later.
        while True:
            keeping.repair()
            if (state := self._checkpoints.unclaimed) is not None and objects:
                keeping.tracked.check_objects(state, "the checkpoint that was loaded")
                keeping.tracked.restore_objects(state["objects"])
            self._checkpoints.unclaimed = None
            loaded = all(self._checkpoints.load(source, resuming=True) for source in sources)
            if (loaded and keeping.keep(directory)) or keeping.stored()["marks"] == keeping.marks:
                break
        if (later := self._checkpoints.later) and later.is_due_at_loop(total):
            self._checkpoints.later = None
        return True
