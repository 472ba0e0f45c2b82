"""Implements `optimizer.steps()`."""

import os
from collections.abc import Iterator
from typing import Any, Protocol

from shardkeep import frames
from shardkeep.core.checkpoints import directory_of
from shardkeep.core.loop import Loop, Looping, Plan
from shardkeep.core.script import Place
from shardkeep.errors import UsageError
from shardkeep.job import whole_number


def count_of(name: str, value: Any) -> int:
    """Checks an optional count, and returns 0 for None."""
    if value is not None and whole_number(name, value, bits=32) < 1:
        raise UsageError(f"{name} is {value}, but must be at least 1, or None.")
    return 0 if value is None else whole_number(name, value)


class Changing(Looping, Protocol):
    def follow_changes(self) -> None: ...


def choose_objects(engine: Changing, track: Any) -> list[Any]:
    """Makes the engine ready for a loop, and returns the objects that it is to track."""
    engine.follow_changes()
    with engine.keeping.script.inside():
        return engine.keeping.tracked.choose(track)


class Steps:
    def __init__(self, engine: Changing) -> None:
        self._engine = engine

    def __call__(
        self,
        total: int,
        track: Any = (),
        checkpoint_dir: Any = None,
        checkpoint_every: int | None = None,
        keep_last: int | None = None,
    ) -> Iterator[int]:
        """Yields step numbers up to `total`, from the first that is not committed.

        All ranks call it alike. After a fault the iteration ends without effect, and its step is
        yielded again.

        Args:
            track: what the loop changes beside the model, such as schedulers: objects with
                `state_dict` and `load_state_dict`, random generators, dicts and lists.
            checkpoint_dir: where to resume from if the job has no live state, and to save at the
                end. It may be a URL, and is by default `$SHARDKEEP_CHECKPOINT_DIR`.
            checkpoint_every: how many steps lie between further checkpoints.
            keep_last: how many of them stay; by default all.
        """
        if (total := whole_number("total", total)) < 0:
            raise UsageError(f"total is {total}, but must not be negative.")
        if checkpoint_dir is None:
            checkpoint_dir = os.environ.get("SHARDKEEP_CHECKPOINT_DIR") or None
        if checkpoint_dir is None and (checkpoint_every is not None or keep_last is not None):
            raise UsageError("checkpoint_every and keep_last need a checkpoint_dir.")
        objects = choose_objects(self._engine, track)
        directory = (
            None if checkpoint_dir is None else directory_of("checkpoint_dir", checkpoint_dir)
        )
        saving = count_of("checkpoint_every", checkpoint_every), count_of("keep_last", keep_last)
        return self._run(Plan(total, objects, directory, *saving, source=directory))

    def _run(self, plan: Plan) -> Iterator[int]:
        loop = Loop(self._engine, plan)
        if not loop.open():
            return
        try:
            while loop.is_due():
                step = loop.begin_iteration()
                try:
                    yield step
                except GeneratorExit:  # Python ignores whatever is raised from here.
                    frame = frames.breaking_frame()
                    loop.leave(on_purpose=frame is not None, frame=frame)
                    raise
                loop.end_iteration(last=step + 1 >= plan.total)
            loop.finish()
        finally:
            self._engine.keeping.script.place = Place.STRETCH
