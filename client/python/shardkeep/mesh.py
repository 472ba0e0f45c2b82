"""Defines meshes of ranks, for any framework."""

import copy
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shardkeep import collectives
from shardkeep.errors import UsageError
from shardkeep.job import whole_number
from shardkeep.session import session

Mesh = TypeVar("Mesh", bound="ProcessMesh")


@dataclass(frozen=True)
class Grid:
    """Holds the shape of a mesh, and its ranks in row-major order."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    def coordinates(self, rank: int) -> tuple[int, ...]:
        place = self.ranks.index(rank)
        return tuple(
            place // math.prod(self.shape[axis + 1 :]) % size
            for axis, size in enumerate(self.shape)
        )

    def through(self, rank: int, axes: Sequence[int]) -> "Grid":
        """Returns the ranks that differ from `rank` only on these axes, which must ascend."""
        choices = [
            range(self.shape[axis]) if axis in axes else [own]
            for axis, own in enumerate(self.coordinates(rank))
        ]
        strides = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        places = (sum(map(int.__mul__, at, strides)) for at in itertools.product(*choices))
        return Grid(tuple(self.shape[a] for a in axes), tuple(self.ranks[p] for p in places))

    def nested(self) -> list[Any]:
        rows: list[Any] = list(self.ranks)
        for size in reversed(self.shape[1:]):
            rows = [rows[start : start + size] for start in range(0, len(rows), size)]
        return rows


def _parse(nested: Any, dim_names: Any) -> tuple[Grid, tuple[str, ...]]:
    given = nested.tolist() if hasattr(nested, "tolist") else nested
    shape, level = [], [given]
    while all(isinstance(row, list | tuple | range) and len(row) for row in level):
        shape.append(len(level[0]))
        if any(len(row) != shape[-1] for row in level):
            raise UsageError(f"the mesh {given} is ragged. Give its rows one length.")
        level = [item for row in level for item in row]
    if not shape or not all(hasattr(item, "__index__") for item in level):
        raise UsageError(f"{given!r} is not a mesh. Give nested lists of ranks, of one depth.")
    ranks, size = tuple(whole_number("a rank", item) for item in level), session().world_size
    if len(set(ranks)) < len(ranks) or min(ranks) < 0 or max(ranks) >= size:
        raise UsageError(f"{given} is not a mesh. List ranks from 0 to {size - 1}, each once.")
    names = [f"d{axis}" for axis in range(len(shape))] if dim_names is None else dim_names
    texts = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not texts or not len(set(names)) == len(names) == len(shape):
        raise UsageError(f"dim_names is {names!r}. Give {len(shape)} different name(s), in a list.")
    return Grid(tuple(shape), ranks), tuple(names)


def _agree(nested: Any, dim_names: Any) -> list[tuple[Grid, tuple[str, ...]]]:
    """Returns every rank's mesh. All ranks raise if one is invalid, or if two conflict."""
    try:
        grid, names = _parse(nested, dim_names)
        own: Any = grid.shape, grid.ranks, names
    except UsageError as error:
        own = str(error)
    offers = collectives.gather("ProcessMesh", own)
    for rank, offer in enumerate(offers):
        if isinstance(offer, str):
            raise UsageError(offer if offer == own else f"rank {rank}: {offer}")
    meshes = [(Grid(tuple(shape), tuple(ranks)), tuple(names)) for shape, ranks, names in offers]
    for mesh in dict.fromkeys(meshes):
        if others := [rank for rank in mesh[0].ranks if meshes[rank] != mesh]:
            grid, names = meshes[others[0]]
            raise UsageError(
                f"rank {others[0]} disagrees with rank {meshes.index(mesh)} on a mesh: "
                f"{grid.nested()} named {list(names)} against {mesh[0].nested()} named "
                f"{list(mesh[1])}. Make the same meshes on every rank, in the same order."
            )
    return meshes


class ProcessMesh:
    """Arranges ranks in a grid, with a name for each axis.

    Every rank of the job makes each mesh, in the same order, also a rank that is not on it. Ranks
    may give different meshes at once, if those have no rank in common.
    """

    def __init__(self, mesh: Any, dim_names: Sequence[str] | None = None) -> None:
        meshes = _agree(mesh, dim_names)
        self.grid, self._names = self._root = meshes[session().rank]
        self._declare(list(dict.fromkeys(meshes)))

    def _declare(self, meshes: list[tuple[Grid, tuple[str, ...]]]) -> None:
        """Tells an adapter of new meshes, in an order that is the same on all ranks."""

    @property
    def shape(self) -> list[int]:
        return list(self.grid.shape)

    @property
    def ndim(self) -> int:
        return len(self.grid.shape)

    @property
    def dim_names(self) -> list[str]:
        return list(self._names)

    @property
    def process_ids(self) -> list[int]:
        """Returns the ranks in row-major order."""
        return list(self.grid.ranks)

    def axis(self, name: str | int) -> int:
        """Returns the number of an axis."""
        if name in self._names:
            return self._names.index(name)
        if isinstance(name, int) and -self.ndim <= name < self.ndim:
            return name % self.ndim
        raise UsageError(f"the mesh has no axis {name!r}. Use one of {self.dim_names}.")

    def size(self, axis: str | int | None = None) -> int:
        return len(self.grid.ranks) if axis is None else self.grid.shape[self.axis(axis)]

    def get_local_rank(self, axis: str | int = 0) -> int:
        """Returns this rank's coordinate on an axis."""
        return self.grid.coordinates(self._own_rank())[self.axis(axis)]

    def __getitem__(self: Mesh, names: str | tuple[str, ...]) -> Mesh:
        """Returns the mesh along these axes that this rank is on. It needs no other rank."""
        wanted = names if isinstance(names, tuple) else (names,)
        axes = [self.axis(name) for name in wanted if isinstance(name, str)]
        if not axes or len(axes) < len(wanted) or axes != sorted(set(axes)):
            raise UsageError(f"{names!r} picks no mesh. Name axes of {self.dim_names}, in order.")
        part = copy.copy(self)
        part.grid, part._names = self.grid.through(self._own_rank(), axes), wanted
        return part

    def _own_rank(self) -> int:
        if session().rank not in self:
            raise UsageError(f"rank {session().rank} is not on {self}. Ask `rank in mesh` first.")
        return session().rank

    def __contains__(self, rank: int) -> bool:
        return rank in self.grid.ranks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProcessMesh) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.grid)

    def __repr__(self) -> str:
        return f"ProcessMesh({self.grid.nested()}, dim_names={self.dim_names})"


class DistAttr:
    """Names, for each axis of a tensor, the axis of a mesh that shards it, or None."""

    def __init__(self, mesh: ProcessMesh, sharding_specs: Sequence[str | None]) -> None:
        if not isinstance(mesh, ProcessMesh) or not isinstance(sharding_specs, list | tuple):
            raise UsageError("DistAttr takes a ProcessMesh, and a list of its axes' names or None.")
        self.process_mesh = mesh
        self.sharding_specs = list(sharding_specs)
        self.dims_mapping = [-1 if name is None else mesh.axis(name) for name in sharding_specs]
        used = [axis for axis in self.dims_mapping if axis >= 0]
        if len(set(used)) < len(used):
            raise UsageError(f"{self.sharding_specs} names an axis twice. Name each at most once.")

    def sharded_axes(self, dimensions: int) -> list[int | None]:
        """Returns, for each mesh axis, the tensor's axis that it shards."""
        if dimensions != len(self.dims_mapping):
            raise UsageError(
                f"the sharding_specs {self.sharding_specs} are for a tensor of "
                f"{len(self.dims_mapping)} dimension(s), not {dimensions}. Give one for each."
            )
        mapping = self.dims_mapping
        return [mapping.index(a) if a in mapping else None for a in range(self.process_mesh.ndim)]

    def __repr__(self) -> str:
        return f"DistAttr({self.process_mesh}, {self.sharding_specs})"


def sharded_axis(axis: int, dimensions: int) -> int:
    """Checks the argument of `Shard`, which may count from the end, and returns it from 0 up."""
    if not -dimensions <= axis < dimensions:
        raise UsageError(
            f"Shard({axis}) is out of range for a tensor of {dimensions} dimension(s). Name one of "
            "its axes."
        )
    return axis % dimensions


def mesh_and_placements(mesh: Any, placements: Any, dist_attr: Any) -> tuple[Any, Any]:
    """Normalises the arguments of `reshard`. A DistAttr is returned as the placements."""
    given = [argument for argument in (mesh, placements, dist_attr) if argument is not None]
    attr = next((argument for argument in given if isinstance(argument, DistAttr)), None)
    if attr is None and dist_attr is None:
        return mesh, placements
    if attr is None or any(other is not attr and other != attr.process_mesh for other in given):
        raise UsageError(f"{given} conflict. Pass a mesh with placements, or else one DistAttr.")
    return attr.process_mesh, attr
