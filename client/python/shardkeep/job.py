"""Describes this process's place in a job, for any framework."""

import operator
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, SupportsFloat, TypeVar

from shardkeep import batches, collectives, epochs
from shardkeep.errors import UsageError
from shardkeep.session import place_in_job, session

Device = TypeVar("Device")
Value = TypeVar("Value")
_jobs: "dict[type, Job[Any]]" = {}
_batch_weight_used: set[bool] = set()  # It is not empty once the loop has called that method.
_joint_engine: list[Callable[[], Any]] = []  # It is not empty once a model has been wrapped.


def follow(joint_engine: Callable[[], Any]) -> None:
    """Takes the function that returns the engine of all wrapped models."""
    _joint_engine[:] = [joint_engine]


def whole_number(name: str, value: Any, bits: int = 64) -> int:
    """Returns an argument as an integer that fits the C++ client's type, or raises UsageError."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} is {value!r}, but must be a whole number.") from None
    if number.bit_length() >= bits:
        raise UsageError(f"{name} is {number}, which is far too large.")
    return number


@dataclass(frozen=True)
class Group:
    """Lists the ranks that shard a model among themselves."""

    ranks: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.ranks)

    def __contains__(self, rank: int) -> bool:
        return rank in self.ranks


def new_group(ranks: Iterable[int]) -> Group:
    """Returns the subgroup of these ranks.

    Any rank may call this, alone. The group forms when its members wrap a model with it.
    """
    ordered = sorted(whole_number("a rank", rank) for rank in ranks)
    _, size = place_in_job()
    if not ordered or len(set(ordered)) < len(ordered) or ordered[0] < 0 or ordered[-1] >= size:
        raise UsageError(f"{ordered} is not a group. List ranks from 0 to {size - 1}, each once.")
    return Group(tuple(ordered))


@dataclass(frozen=True)
class StageStats:
    """Holds the totals of one stage of a step on this rank's worker, as its /metrics shows them."""

    busy_seconds: float
    exposed_seconds: float
    peer_wait_seconds: float
    bytes: int

    @property
    def overlap(self) -> float:
        """Returns the fraction of the busy time that the trainer did not wait for."""
        return 1 - self.exposed_seconds / self.busy_seconds if self.busy_seconds else 0.0


def update_jobs() -> None:
    """Updates the `Job` objects that the script holds, since the job may have changed its size."""
    for job in _jobs.values():
        for name in ("rank", "world_size"):
            object.__setattr__(job, name, getattr(session(), name))


def job_on(device: Device) -> "Job[Device]":
    """Returns the job that this process has joined. `device` is the framework's own object."""
    worker = session()
    job = Job(worker.job, worker.rank, worker.world_size, device)
    return _jobs.setdefault(type(device), job)


@dataclass(frozen=True)
class Job(Generic[Device]):
    """Represents one training run, as one of its trainers sees it.

    Under `steps()` the job may change its size, and `rank` and `world_size` then follow.
    """

    name: str
    rank: int
    world_size: int
    device: Device

    @property
    def coordinator(self) -> str:
        """Returns the coordinator's HOST:PORT, which `subscribe` takes."""
        return session().coordinator

    def steps(
        self,
        total: int,
        track: Any = (),
        checkpoint_dir: Any = None,
        checkpoint_every: int | None = None,
        keep_last: int | None = None,
    ) -> Iterator[int]:
        """Does what `optimizer.steps` does, for all wrapped models and their optimizers as one.

        They share each commit and each checkpoint. All ranks call it alike, once all are wrapped.
        """
        if not _joint_engine:
            raise UsageError("job.steps() runs the sharded models. Wrap them before calling it.")
        saving = checkpoint_dir, checkpoint_every, keep_last
        steps: Iterator[int] = _joint_engine[0]().steps(total, track, *saving)
        return steps

    def epochs(self, count: int) -> Iterator[int]:
        """Yields epoch numbers up to `count`, for a loop whose body loops over `optimizer.steps()`.

        After a restart, or a resume from a checkpoint, it skips the epochs that are past. All ranks
        call it alike, once the model is wrapped.
        """
        if (count := whole_number("count", count)) < 0:
            raise UsageError(f"count is {count}, but must not be negative.")
        return epochs.epochs(count)

    def batch_indices(
        self, step: int, size: int, global_batch: int, *, seed: int = 0, shuffle: bool = True
    ) -> list[int]:
        """Returns this rank's share of the step's batch, which is the same at any world size.

        Batches follow one another through the `size` samples, in another order in each epoch. Once
        a model on a mesh is wrapped, they are shared among the ranks that average their gradients.
        """
        global_batch = whole_number("global_batch", global_batch)
        place, ranks = self._data_share()
        places = batches.share_of(global_batch, place, ranks)
        if global_batch % ranks and not _batch_weight_used:
            warnings.warn(
                f"a global batch of {global_batch} does not divide among {ranks} ranks, "
                "so their samples count unequally. Multiply the mean loss by "
                "job.batch_weight(global_batch), or choose a batch that divides.",
                RuntimeWarning,
                stacklevel=2,
            )
        first = whole_number("step", step) * global_batch
        order = whole_number("seed", seed) if shuffle else None
        return batches.samples_at(first, places, whole_number("size", size), order)

    def batch_weight(self, global_batch: int) -> float:
        """Returns the factor for this rank's mean loss that gives all samples equal weight."""
        _batch_weight_used.add(True)
        place, ranks = self._data_share()
        return len(batches.share_of(global_batch, place, ranks)) * ranks / global_batch

    def _data_share(self) -> tuple[int, int]:
        return [(self.rank, self.world_size), *batches.DATA_SHARES.values()][-1]

    # These collectives are meant for logging. They take plain data, tensors and arrays. In an
    # iteration that a fault has cancelled, they return as if all ranks had passed the same value.

    def all_gather(self, value: Value) -> list[Value]:
        """Returns all ranks' values, by rank."""
        return collectives.gather("all_gather", value)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """Returns the "sum", "mean", "max" or "min" over all ranks, element by element."""
        return collectives.reduce(value, op)

    def broadcast(self, value: Value, src: int = 0) -> Value:
        """Returns the value of rank `src`."""
        if not 0 <= whole_number("src", src) < self.world_size:
            raise UsageError(f"src is {src}, but must be from 0 to {self.world_size - 1}.")
        own = [value] if self.rank == src else []
        sent = collectives.gather(f"broadcast({src})", own)[src : src + 1]
        return sent[0][0] if sent and sent[0] else value

    def barrier(self) -> None:
        """Waits for all ranks."""
        collectives.gather("barrier", None)

    def record(self, samples: int = 0, tokens: int = 0, loss: SupportsFloat | None = None) -> None:
        """Feeds the throughput metrics with what this rank has processed since its last call."""
        # float() of a tensor that is part of a graph draws a warning, and item() does not.
        value = None if loss is None else float(loss.item() if hasattr(loss, "item") else loss)
        session().record(whole_number("samples", samples), whole_number("tokens", tokens), value)

    def stage_stats(self) -> dict[str, StageStats]:
        """Returns the totals of each stage, by name, in the order of a step."""
        return {
            stage.name: StageStats(
                stage.busy_seconds, stage.exposed_seconds, stage.peer_wait_seconds, stage.bytes
            )
            for stage in session().stats()
        }
