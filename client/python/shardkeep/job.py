"""This process's place in a job. It knows no framework."""

import operator
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, SupportsFloat, TypeVar

from shardkeep import batches, collectives
from shardkeep.errors import UsageError
from shardkeep.session import place_in_job, session

Device = TypeVar("Device")
Value = TypeVar("Value")
_jobs: "dict[type, Job[Any]]" = {}
_weighing: set[bool] = set()  # Not empty once the loop is known to use batch_weight.


def whole_number(name: str, value: Any, bits: int = 64) -> int:
    """Returns an argument as an integer that the C++ client can take, and check further."""
    try:
        number = operator.index(value)
    except TypeError:
        raise UsageError(f"{name} is {value!r}, but must be a whole number.") from None
    if number.bit_length() >= bits:
        raise UsageError(f"{name} is {number}, which is far too large.")
    return number


@dataclass(frozen=True)
class Group:
    """Members that shard a model among them."""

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
    """The totals of one stage on this rank's worker, as in its /metrics."""

    busy_seconds: float
    exposed_seconds: float
    peer_wait_seconds: float
    bytes: int

    @property
    def overlap(self) -> float:
        """The share of the busy time that the trainer did not wait for."""
        return 1 - self.exposed_seconds / self.busy_seconds if self.busy_seconds else 0.0


def follow_place() -> None:
    """The job may have changed its size."""
    for job in _jobs.values():
        for name in ("rank", "world_size"):
            object.__setattr__(job, name, getattr(session(), name))


def job_on(device: Device) -> "Job[Device]":
    """Returns the attached job, with an adapter's name for the worker's device."""
    worker = session()
    job = Job(worker.job, worker.rank, worker.world_size, device)
    return _jobs.setdefault(type(device), job)


@dataclass(frozen=True)
class Job(Generic[Device]):
    """One run, as one of its trainers sees it.

    Under `steps()` the job may change its size, and `rank` and `world_size` then follow.
    """

    name: str
    rank: int
    world_size: int
    device: Device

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
        if global_batch % ranks and not _weighing:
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
        """Returns the factor for this rank's mean loss by which all samples count alike."""
        _weighing.add(True)
        place, ranks = self._data_share()
        return len(batches.share_of(global_batch, place, ranks)) * ranks / global_batch

    def _data_share(self) -> tuple[int, int]:
        return [(self.rank, self.world_size), *batches.DATA_SHARES.values()][-1]

    # For logging: they take plain data, tensors and arrays, and return new ones. In an iteration
    # that a fault has made void they return as if all ranks had passed the same.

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
