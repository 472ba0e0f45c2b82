"""Resolves the groups of ranks that train a model."""

from dataclasses import dataclass
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import Group, new_group
from shardkeep.session import session

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Groups:
    """Holds the groups of one model. The C++ client's `Arrangement` explains each."""

    group: Ranks
    dp_group: Ranks
    step_group: Ranks
    mesh_peers: Ranks
    step_group_is_chosen: bool

    def averaged(self) -> list[Ranks]:
        """Returns this rank's groups over which the workers average gradients."""
        return [self.group, self.dp_group]

    def arrangement(self) -> _native.Arrangement:
        return _native.Arrangement(self.group, self.dp_group, self.step_group, self.mesh_peers)

    def data_share(self) -> tuple[int, int]:
        """Returns this rank's position among those that average gradients, and their number."""
        rank, across = session().rank, self.dp_group or (session().rank,)
        place = across.index(rank) * len(self.group) + self.group.index(rank)
        return place, len(across) * len(self.group)


def ranks_of(argument: str, group: Any) -> Ranks:
    """Checks a group. The adapter must first turn its framework's groups into lists."""
    if group is None:
        return ()
    if isinstance(group, Group):
        return group.ranks
    if isinstance(group, list | tuple | range):
        return new_group(group).ranks
    raise UsageError(
        f"{argument} is {group!r}. Pass None, or a group that this rank is in: one from new_group, "
        "a process group, or a mesh of one dimension."
    )


def default_step_group(group: Ranks, dp_group: Ranks, related: bool) -> Ranks:
    """Returns the ranks that commit together, or () for all. Unrelated subgroups train apart."""
    if len(dp_group) > 1 and not group:
        raise UsageError("dp_group needs a group to shard within. Pass two axes of one mesh.")
    return () if related or dp_group else group
