"""Estimates what a model will cost each rank, from the plan that the workers would make."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardkeep import _native
from shardkeep.errors import UsageError


@dataclass(frozen=True)
class Estimate:
    """Gives one rank's memory, and its communication in a step with one backward pass.

    Printing it gives a table.

    Attributes:
        device: "cpu" or "cuda".
        device_bytes: the memory on that device, by the kinds of the metric `memory_bytes`.
        host_bytes: the memory that a GPU's rank also takes of its host, by the same kinds.
        buckets: how many buckets the weights are packed into.
        collectives_per_step: how many collectives move weights or gradients.
        bytes_moved_per_step: their payload, of which a rank sends all but its own share.
        twin_transfers_per_step: the sends that feed a twin, which are not counted above.
    """

    device: str
    device_bytes: Mapping[str, int]
    host_bytes: Mapping[str, int]
    buckets: int
    collectives_per_step: int
    bytes_moved_per_step: int
    twin_transfers_per_step: int

    @property
    def bytes_per_rank(self) -> int:
        """Returns the memory on the device, without activations."""
        return sum(self.device_bytes.values())

    @property
    def host_bytes_per_rank(self) -> int:
        """Returns the additional host memory. It is 0 on a CPU, where the host is the device."""
        return sum(self.host_bytes.values())

    def __str__(self) -> str:
        columns = {"GPU": self.device_bytes, "Host": self.host_bytes}
        if self.device == "cpu":
            columns = {"CPU": self.device_bytes}
        rows = [["Memory of one rank", *columns]]
        rows += [
            [kind, *(_size(column[kind]) for column in columns.values())]
            for kind in self.device_bytes
        ]
        totals = (_size(sum(column.values())) for column in columns.values())
        rows.append(["total, without activations", *totals])
        lines = [title.ljust(26) + "".join(c.rjust(11) for c in cells) for title, *cells in rows]
        moved = _size(self.bytes_moved_per_step)
        lines.append(f"A step takes {self.collectives_per_step} collectives, which move {moved}.")
        if self.twin_transfers_per_step:
            lines.append(f"Feeding the twin takes {self.twin_transfers_per_step} sends.")
        return "\n".join(lines)


def _size(count: int) -> str:
    for unit, size in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"


def estimate_for(
    spec: _native.ModelSpec,
    members: int,
    shard_groups: int,
    device: str,
    steps: bool,
    replicas: int | None,
) -> Estimate:
    """Returns the estimate for `shard_groups` groups, in each of which `members` ranks shard."""
    if device not in ("cpu", "cuda"):
        raise UsageError(f'device is {device!r}. Use "cuda" or "cpu".')
    # Whether a job on CPUs has twins by default depends on its hosts, which are not known here.
    twin = steps and replicas != 0
    footprint = _native.footprint(spec, members, shard_groups, device, steps, twin)
    return Estimate(
        device,
        footprint.device,
        footprint.host,
        footprint.buckets,
        footprint.collectives,
        footprint.bytes_moved,
        footprint.twin_transfers,
    )
