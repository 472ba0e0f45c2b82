"""Turns `group`, `dp_group` and `step_group` into ranks, with their defaults."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardkeep import collectives
from shardkeep.core.groups import Groups, Ranks, default_step_group, ranks_of
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch._meshes import ProcessMesh, grid_of
from shardkeep.torch._meshes.dtensors import is_dtensor
from shardkeep.torch._spec.manifest import Manifest


def _ranks_of(argument: str, group: Any, any_mesh: bool = False) -> Ranks:
    if isinstance(group, ProcessMesh | DeviceMesh) and (any_mesh or group.ndim == 1):
        group = grid_of(group).ranks
    elif isinstance(group, dist.ProcessGroup):
        group = dist.get_process_group_ranks(group)
    return ranks_of(argument, group)


def _holders_of_the_same(parameters: list[Any], ranks: Ranks) -> Ranks:
    rank, same = session().rank, set(ranks)
    for mesh, placements in {(p.device_mesh, p.placements) for p in parameters}:
        grid = grid_of(mesh)
        replicating = [axis for axis, p in enumerate(placements) if not p.is_shard()]
        if rank in grid.ranks:
            same.intersection_update(grid.through(rank, replicating).ranks)
        else:
            same.difference_update(grid.ranks)
    return tuple(sorted(same))


def arrange(manifest: Manifest, group: Any, dp_group: Any, step_group: Any) -> Groups:
    sharers, across = _ranks_of("group", group), _ranks_of("dp_group", dp_group)
    everyone = _ranks_of("step_group", step_group, any_mesh=True)
    dtensors: list[Any] = [parameter for parameter in manifest.parameters if is_dtensor(parameter)]
    peers = {rank for mesh in {p.device_mesh for p in dtensors} for rank in grid_of(mesh).ranks}
    piped = "torch.distributed.pipelining" in sys.modules and dist.is_initialized()
    related = bool(dtensors or piped or isinstance(group, ProcessMesh))
    everyone = everyone or default_step_group(sharers, across, related)
    ranks = everyone or tuple(range(session().world_size))
    if dtensors and not sharers:
        if not peers.issuperset(ranks):
            raise UsageError(
                f"the parameters' meshes have only the ranks {sorted(peers)}, so it is not known "
                "which ranks average their gradients. Pass those as group, such as mesh['dp']."
            )
        sharers = _holders_of_the_same(dtensors, ranks)
    return Groups(sharers, across, everyone, tuple(sorted(peers)), step_group is not None)


def check_replicas(manifest: Manifest, groups: Groups) -> None:
    """Checks that replicated weights are equal across a mesh. All ranks of the job call this."""
    counts = session().rank == groups.group[0] and groups.mesh_peers
    checksums = {
        name: int(p.detach().contiguous().flatten().view(torch.int16).sum())
        for name, p in zip(manifest.names, manifest.parameters, strict=True)
        if counts and not is_dtensor(p) and not p.is_meta
    }
    offers = collectives.gather("group_sharded_parallel", (groups.mesh_peers, checksums))
    first: dict[tuple[Any, str], tuple[int, int]] = {}
    for rank, (peers, offer) in enumerate(offers):
        for name, checksum in offer.items():
            other, expected = first.setdefault((peers, name), (rank, checksum))
            if checksum != expected:
                raise UsageError(
                    f'"{name}" is replicated over a mesh, but differs between the ranks {other} '
                    f"and {rank}. Seed all ranks alike before building the model."
                )
