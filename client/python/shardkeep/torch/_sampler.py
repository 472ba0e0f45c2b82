"""Offers `job.batch_indices` to a DataLoader."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from shardkeep.batches import POSITION
from shardkeep.core.tracking import loaders
from shardkeep.core.tracking.following import Generators, SeededIndices, derive
from shardkeep.errors import UsageError
from shardkeep.job import whole_number
from shardkeep.torch._runtime.job import join

Batch = TypeVar("Batch")


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def _fork() -> AbstractContextManager[object]:
    return torch.random.fork_rng(devices=[])


GENERATORS = Generators(_seed, _fork)


class _Reader:
    """Stands for one call of `follow`, in the record of how the loop reads its loaders."""


class BatchSampler(torch.utils.data.Sampler[list[int]]):
    """Serves as a DataLoader's `batch_sampler`, and yields this rank's share of each batch.

    Under `optimizer.steps()` it follows the loop, and never ends. Elsewhere each pass yields one
    epoch's worth of batches, and continues from the previous pass, or from the step `start`.
    """

    def __init__(
        self, size: int, global_batch: int, *, seed: int = 0, shuffle: bool = True, start: int = 0
    ) -> None:
        self._job = join()
        self._size = whole_number("size", len(size) if hasattr(size, "__len__") else size)
        self._global_batch = global_batch
        self._seed = seed
        self._shuffle = shuffle
        self._step = start  # This is the step of the next batch.
        self.is_followed = False
        self._batch(start)

    def __len__(self) -> int:
        return max(self._size // self._global_batch, 1)

    def __iter__(self) -> Iterator[list[int]]:
        drawn, alignment, turn = 0, None, POSITION.turn  # `turn` is the last iteration served.
        while POSITION.step is not None or drawn < len(self):
            if POSITION.step is not None and alignment != (now := self._alignment()):
                if alignment is None and drawn == 0:
                    turn = POSITION.turn - 1
                in_line = alignment is None and self._step - turn - 1 == now[0]
                if turn >= POSITION.turn and not in_line:
                    raise UsageError(
                        f"the loader has read ahead, and the loop is now at step {POSITION.step}. "
                        "Loop over zip(optimizer.steps(...), sampler.follow(loader))."
                    )
                alignment = now
                if not in_line:
                    self._step, turn = POSITION.step, POSITION.turn - 1
            drawn, turn, self._step = drawn + 1, turn + 1, self._step + 1
            indices = self._batch(self._step - 1)
            seed = derive(self._seed, self._step - 1, indices)
            yield indices if POSITION.step is None else SeededIndices(indices, GENERATORS, seed)

    def follow(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """Yields the batch of the loop's step, also if the loader reads ahead in other processes.

        The loader is started afresh when the loop repeats a step, or the job changes its size. Its
        workers are seeded for each batch, so they then draw what they would have drawn.
        """
        self.is_followed = True
        alignment, reader = None, _Reader()
        batches: Iterator[Batch] = iter(())
        for count in itertools.count(1):
            if POSITION.step is None:
                raise UsageError("follow() needs a loop. Put optimizer.steps(...) first in zip().")
            if (record := loaders.active()) is not None:
                record.note_batch(reader, loaders.BATCH_SAMPLER, count)
            if alignment != self._alignment():
                alignment, batches = self._alignment(), iter(())  # This stops the old processes.
                with _fork():  # A loader draws a seed.
                    batches = iter(loader)
            yield next(batches)

    def _alignment(self) -> tuple[int, int, int]:
        """Returns a value that changes only if the loop repeats a step or the job is resized."""
        return (POSITION.step or 0) - POSITION.turn, self._job.rank, self._job.world_size

    def _batch(self, step: int) -> list[int]:
        return self._job.batch_indices(
            step, self._size, self._global_batch, seed=self._seed, shuffle=self._shuffle
        )
