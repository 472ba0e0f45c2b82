"""Implements `job.epochs()`."""

import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

from shardkeep import frames
from shardkeep.errors import UsageError


class Progress(Protocol):
    """Knows how far the job has come in its script, and commits the ends of epochs."""

    def begin_epochs(self, loop: "EpochLoop") -> int:
        """Returns the first epoch to run."""

    def end_epoch(self, epoch: int) -> int:
        """Returns the next epoch to run."""

    def end_epochs(self, by_break: bool) -> None: ...


_progress: "list[weakref.ref[Progress]]" = []  # It is that of the model that was wrapped last.
_starting_over: "list[EpochLoop]" = []


def follow(progress: Progress) -> None:
    _progress[:] = [weakref.ref(progress)]


def epochs(count: int) -> Iterator[int]:
    if _starting_over:
        return _starting_over.pop().run()
    if not _progress or (progress := _progress[0]()) is None:
        raise UsageError("job.epochs() follows a sharded model. Wrap the model before calling it.")
    return EpochLoop(count, progress).run()


class EpochLoop:
    """Runs one loop over epochs."""

    def __init__(self, count: int, progress: Progress) -> None:
        self._count = count
        self.progress = progress
        self.epoch: int | None = None  # It is None until the first epoch has begun.
        self._statement: frames.ForStatement | None = None
        self._cancel_skip: Callable[[], None] | None = None

    def skip_rest(self) -> None:
        """Ends the current epoch at once, since it has turned out to be past.

        Only `steps()` names the checkpoint and the tracked objects, and by then an epoch has begun.
        """
        if self._statement is not None and self._cancel_skip is None:
            self._cancel_skip = self._statement.start_over(_starting_over, self)

    def run(self) -> Iterator[int]:
        while True:
            _starting_over.clear()  # A statement that holds its iterator just goes on with it.
            self._stop_skipping()
            if self.epoch is None:
                self.epoch = self.progress.begin_epochs(self)
            else:
                self.epoch = self.progress.end_epoch(self.epoch)
            if self.epoch >= self._count:
                self.progress.end_epochs(by_break=False)
                return
            frame = frames.looping_frame()
            self._statement = frames.ForStatement(frame) if frame else None
            try:
                yield self.epoch
            except GeneratorExit:
                if self not in _starting_over:
                    self._stop_skipping()
                    self.progress.end_epochs(by_break=frames.breaking_frame() is not None)
                raise
            finally:
                frame = self._statement = None

    def _stop_skipping(self) -> None:
        if self._cancel_skip is not None:
            self._cancel_skip()
        self._cancel_skip = None
