"""Supports meshes of ranks and DTensors. `ProcessMesh` wraps PyTorch's DeviceMesh."""

import atexit
import datetime
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardkeep import mesh as neutral
from shardkeep.errors import UsageError
from shardkeep.mesh import Grid
from shardkeep.session import timeout_seconds
from shardkeep.torch._runtime.job import disconnect, join

# Making a DeviceMesh takes all ranks, so they are made in the order of their declaration.
_device_meshes: dict[tuple[Grid, tuple[str, ...]], DeviceMesh | None] = {}


def _start_process_group() -> None:
    job = join()
    alone = job.world_size == 1 and "MASTER_PORT" not in os.environ
    dist.init_process_group(
        "nccl" if job.device.type == "cuda" else "gloo",
        store=dist.HashStore() if alone else None,  # type: ignore[attr-defined]
        rank=job.rank,
        world_size=job.world_size,
        timeout=datetime.timedelta(seconds=timeout_seconds()),
    )
    atexit.register(disconnect)


def _make_device_meshes() -> None:
    for (grid, names), made in _device_meshes.items():
        if made is not None:
            continue
        options: dict[str, Any] = {"mesh_dim_names": names}
        lines = (grid.through(r, [a]).ranks for r in grid.ranks for a in range(len(names)))
        if any(list(line) != sorted(line) for line in lines):
            if "preserve_rank_order" not in inspect.signature(DeviceMesh.__init__).parameters:
                raise UsageError(
                    f"the ranks of the mesh {grid.nested()} must rise along each axis, for this "
                    "release of PyTorch. Reorder them."
                )
            options["preserve_rank_order"] = True
        with torch.device("cpu"):
            _device_meshes[grid, names] = DeviceMesh(join().device.type, grid.nested(), **options)


class ProcessMesh(neutral.ProcessMesh):
    __doc__ = neutral.ProcessMesh.__doc__

    def __init__(self, mesh: Any, dim_names: Any = None) -> None:
        join()
        super().__init__(mesh, dim_names)

    def _declare(self, meshes: list[tuple[Grid, tuple[str, ...]]]) -> None:
        for mesh in meshes:
            _device_meshes.setdefault(mesh)
        if dist.is_initialized():
            _make_device_meshes()

    @property
    def device_mesh(self) -> DeviceMesh:
        """Returns PyTorch's own mesh. If there is no process group yet, all ranks start one."""
        if not dist.is_initialized():
            _device_meshes.update(dict.fromkeys(_device_meshes))
            _start_process_group()
        _make_device_meshes()
        root = _device_meshes[self._root]
        assert root is not None
        return root if self._names == self._root[1] else root[self._names]

    def get_group(self, axis: str | int = 0) -> dist.ProcessGroup:
        """Returns PyTorch's process group of the ranks along an axis."""
        self._own_rank()
        return self.device_mesh.get_group(self.axis(axis))


def grid_of(mesh: ProcessMesh | DeviceMesh) -> Grid:
    if isinstance(mesh, ProcessMesh):
        return mesh.grid
    with torch.device("cpu"):
        return Grid(tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist()))
