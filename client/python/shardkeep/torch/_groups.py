"""Turns `group`, `dp_group` and `step_group` into ranks, with their defaults."""

import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import Group, new_group
from shardkeep.session import session
from shardkeep.torch._manifest import Manifest
from shardkeep.torch._meshes import ProcessMesh, grid_of
from shardkeep.torch._pieces import is_spread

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


def _ranks_of(argument: str, group: Any, any_mesh: bool = False) -> Ranks:
    if group is None:
        return ()
    if isinstance(group, Group):
        return group.ranks
    if isinstance(group, list | tuple | range):
        return new_group(group).ranks
    if isinstance(group, ProcessMesh | DeviceMesh) and (any_mesh or group.ndim == 1):
        return new_group(grid_of(group).ranks).ranks
    if isinstance(group, dist.ProcessGroup):
        return new_group(dist.get_process_group_ranks(group)).ranks
    raise UsageError(
        f"{argument} is {group!r}. Pass None, or a group that this rank is in: one from new_group, "
        "a process group, or a mesh of one dimension."
    )


def _holders_of_the_same(parameters: list[Any], ranks: Ranks) -> Ranks:
    rank, same = session().rank, set(ranks)
    for mesh, placements in {(p.device_mesh, p.placements) for p in parameters}:
        grid = grid_of(mesh)
        replicating = [
            axis for axis, placement in enumerate(placements) if not placement.is_shard()
        ]
        if rank in grid.ranks:
            same.intersection_update(grid.through(rank, replicating).ranks)
        else:
            same.difference_update(grid.ranks)
    return tuple(sorted(same))


def arrange(manifest: Manifest, group: Any, dp_group: Any, step_group: Any) -> Groups:
    sharers, across = _ranks_of("group", group), _ranks_of("dp_group", dp_group)
    everyone = _ranks_of("step_group", step_group, any_mesh=True)
    spread = [parameter for parameter in manifest.parameters if is_spread(parameter)]
    peers = {rank for mesh in {p.device_mesh for p in spread} for rank in grid_of(mesh).ranks}
    if len(across) > 1 and not sharers:
        raise UsageError("dp_group needs a group to shard within. Pass two axes of one mesh.")
    # Subgroups that show no sign of belonging together each train a model of their own.
    piped = "torch.distributed.pipelining" in sys.modules and dist.is_initialized()
    related = spread or across or piped or isinstance(group, ProcessMesh)
    if not everyone and sharers and not related:
        everyone = sharers
    ranks = everyone or tuple(range(session().world_size))
    if spread and not sharers:
        if not peers.issuperset(ranks):
            raise UsageError(
                f"the parameters' meshes have only the ranks {sorted(peers)}, so it is not known "
                "which ranks average their gradients. Pass those as group, such as mesh['dp']."
            )
        sharers = _holders_of_the_same(spread, ranks)
    return Groups(sharers, across, everyone, tuple(sorted(peers)), step_group is not None)
