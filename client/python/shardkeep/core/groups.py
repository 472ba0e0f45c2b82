"""The ranks that a model is trained with."""

from dataclasses import dataclass
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import Group, new_group
from shardkeep.session import session

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Groups:
    """As in the C++ client's Arrangement."""

    group: Ranks
    dp_group: Ranks
    step_group: Ranks
    mesh_peers: Ranks
    step_group_is_chosen: bool

    def averaged(self) -> list[Ranks]:
        """The ranks around this one that the workers average over."""
        return [self.group, self.dp_group]

    def arrangement(self) -> _native.Arrangement:
        return _native.Arrangement(self.group, self.dp_group, self.step_group, self.mesh_peers)

    def data_share(self) -> tuple[int, int]:
        """This rank's place among those that average their gradients, and their number."""
        rank, across = session().rank, self.dp_group or (session().rank,)
        place = across.index(rank) * len(self.group) + self.group.index(rank)
        return place, len(across) * len(self.group)


def ranks_of(argument: str, group: Any) -> Ranks:
    """An adapter has turned its framework's groups into lists."""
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
    """Subgroups that show no sign of belonging together each train a model of their own."""
    if len(dp_group) > 1 and not group:
        raise UsageError("dp_group needs a group to shard within. Pass two axes of one mesh.")
    return () if related or dp_group else group
