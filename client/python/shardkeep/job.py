"""This process's place in a job. It knows no framework."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, SupportsFloat, TypeVar

from shardkeep.errors import UsageError
from shardkeep.session import place_in_job, session

Device = TypeVar("Device")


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


@dataclass(frozen=True)
class Job(Generic[Device]):
    """One run, as one of its trainers sees it."""

    name: str
    rank: int
    world_size: int
    device: Device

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
