"""Implements `ProcessMesh` on top of Paddle's own meshes."""

import functools
import json
from typing import Any

import paddle.distributed as dist

from shardkeep import mesh as neutral
from shardkeep.mesh import Grid
from shardkeep.paddle._job import join, store
from shardkeep.session import session

_ELSEWHERE = "stands for "


class ProcessMesh(neutral.ProcessMesh):
    __doc__ = neutral.ProcessMesh.__doc__

    def __init__(self, mesh: Any, dim_names: Any = None) -> None:
        join()
        super().__init__(mesh, dim_names)
        if session().world_size > 1:
            store()


@functools.cache
def paddle_mesh(grid: Grid, names: tuple[str, ...]) -> Any:
    """Returns Paddle's mesh for a grid.

    On a CPU, Paddle's operators crash on a rank that is off their mesh. Such a rank gets a mesh of
    itself alone, with the real grid encoded in the name of its axis.
    """
    if session().rank in grid.ranks:
        return dist.ProcessMesh(grid.nested(), dim_names=list(names))
    name = _ELSEWHERE + json.dumps([grid.shape, grid.ranks])
    return dist.ProcessMesh([session().rank], dim_names=[name])


def grid_of(mesh: Any) -> Grid:
    if mesh.dim_names[0].startswith(_ELSEWHERE):
        return Grid(*map(tuple, json.loads(mesh.dim_names[0].removeprefix(_ELSEWHERE))))
    return Grid(tuple(mesh.shape), tuple(mesh.process_ids))
