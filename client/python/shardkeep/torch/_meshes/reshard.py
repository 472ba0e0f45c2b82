"""Implements `shard_tensor`, `reshard` and `local`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.mesh import DistAttr, Grid, mesh_and_placements, sharded_axis
from shardkeep.session import session
from shardkeep.torch._meshes import ProcessMesh, grid_of
from shardkeep.torch._meshes.dtensors import (
    box_of,
    distribution_of,
    from_piece,
    is_dtensor,
    is_simple,
    local_of,
)
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._runtime.job import join
from shardkeep.torch._runtime.stream import ModelStream

__all__ = ["Partial", "Replicate", "Shard", "local", "reshard", "shard_tensor"]

_REDUCTIONS: dict[str, Any] = {
    "sum": torch.sum,
    "avg": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


@dataclass(frozen=True)
class _Place:
    grid: Grid
    placements: tuple[Any, ...]

    def summed(self) -> "_Place":
        """Returns the same place, with Replicate for each Partial."""
        whole = tuple(Replicate() if p.is_partial() else p for p in self.placements)
        return replace(self, placements=whole)


def _replicated(grid: Grid) -> _Place:
    return _Place(grid, (Replicate(),) * len(grid.shape))


def _place_of(tensor: Any, target: Grid) -> _Place:
    """Returns where a tensor lies. A plain tensor counts as lying on the target's first rank."""
    if is_dtensor(tensor):
        return _Place(grid_of(tensor.device_mesh), tensor.placements)
    return _replicated(Grid((1,), target.ranks[:1]))


def _move(
    piece: torch.Tensor,
    shape: Sequence[int],
    places: tuple[_Place, _Place],
    label: str,
    problem: str = "",
) -> torch.Tensor:
    """Returns this rank's piece in the second place. A `problem` makes all ranks raise."""
    device, (source, target) = join().device, places
    piece = piece.detach().to(device).resolve_conj().resolve_neg().contiguous()
    result = piece.new_empty(box_of(target.grid, target.placements, shape)[1])
    expected = box_of(source.grid, source.placements, shape)[1]
    if math.prod(expected) not in (0, piece.numel()):
        problem = (
            f"its piece is {list(piece.shape)}, but {source.placements} of {list(shape)} makes it "
            f"{expected}. Give DTensor.from_local the whole shape, and cut as torch.chunk does."
        )
    opaque = piece.dtype not in DTYPES
    resharding = _native.Resharding(
        [*shape, piece.itemsize] if opaque else shape,
        _native.DType.BYTE if opaque else DTYPES[piece.dtype],
        distribution_of(source.grid, source.placements),
        distribution_of(target.grid, target.placements),
        f" (as {piece.dtype}){label}" if opaque else label,
        problem,
    )
    session().reshard(resharding, piece.data_ptr(), result.data_ptr(), ModelStream(device).handle)
    return result


def _transfer(
    piece: torch.Tensor, shape: Sequence[int], source: _Place, target: _Place, label: str
) -> torch.Tensor:
    terms = {axis: p.reduce_op for axis, p in enumerate(source.placements) if p.is_partial()}
    operations = [getattr(p, "reduce_op", "") for p in (*source.placements, *target.placements)]
    if {*operations} - {"", "sum"}:
        label += f" with terms of {', '.join(filter(None, operations))}"
    if source == target:
        return _move(piece, shape, (source.summed(), source.summed()), label)
    if not terms or (piece.dtype in DTYPES and {*terms.values()} == {"sum"}):
        return _move(piece, shape, (source, target), label)

    # The workers can only sum floats. Other partial values travel stacked on new leading axes.
    def shifted(placement: Any) -> Any:
        return Shard(placement.dim + len(terms)) if placement.is_shard() else placement

    stacking = [
        Shard(list(terms).index(axis)) if axis in terms else shifted(placement)
        for axis, placement in enumerate(source.placements)
    ]
    whole = target.summed()
    places = (
        replace(source, placements=tuple(stacking)),
        replace(whole, placements=tuple(map(shifted, whole.placements))),
    )
    result = _move(piece, [*(source.grid.shape[axis] for axis in terms), *shape], places, label)
    for operation in terms.values() if session().rank in target.grid.ranks else ():
        result = _REDUCTIONS[operation](result, 0).to(piece.dtype)
    return result if whole == target else _move(result, shape, (whole, target), label)


def _ask_holders(source: _Place, target: Grid) -> _Place:
    """Asks the source's ranks for its placements, since those of a placeholder are arbitrary."""
    if {*target.ranks} <= {*source.grid.ranks}:
        return source
    others = [Replicate(), *map(Partial, _REDUCTIONS)]
    codes = [p.dim if p.is_shard() else ~others.index(p) for p in source.placements]
    places = _replicated(source.grid), _replicated(target)
    told = _move(torch.tensor(codes), [len(codes)], places, " for the source's placements").tolist()
    if session().rank in source.grid.ranks or not told:
        return source
    return replace(source, placements=tuple(Shard(c) if c >= 0 else others[~c] for c in told))


def _simplified(tensor: Any) -> Any:
    """Resolves the placements that PyTorch's operators have for their own use."""

    def is_known(placement: Any) -> bool:
        return is_simple(placement) and getattr(placement, "reduce_op", "sum") in _REDUCTIONS

    if not is_dtensor(tensor) or all(map(is_known, tensor.placements)):
        return tensor
    return tensor.redistribute(placements=[Replicate()] * tensor.device_mesh.ndim)


class _Reshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, mesh: DeviceMesh, target: _Place, label: str) -> Any:
        source = _place_of(tensor, target.grid)
        ctx.mesh, ctx.place, ctx.device = None, _replicated(target.grid), tensor.device
        ctx.target = target.grid
        if is_dtensor(tensor):
            source = _ask_holders(source, target.grid)
            ctx.mesh, ctx.place = tensor.device_mesh, source.summed()
        piece = _transfer(local_of(tensor), tensor.shape, source, target, label)
        if tensor.ndim == 0 and piece.numel() == 0:
            piece = piece.new_zeros(())  # PyTorch's placeholder of a scalar is the same.
        return from_piece(piece, mesh, target.placements, tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if torch.is_grad_enabled() and {*ctx.place.grid.ranks} != {*ctx.target.ranks}:
            raise UsageError(
                "a reshard between different ranks is differentiable once. Leave create_graph out."
            )
        if ctx.mesh is not None:
            return _apply(gradient, ctx.mesh, ctx.place, " for a gradient"), None, None, None
        whole = local(_apply(gradient, gradient.device_mesh, ctx.place, " for a gradient"))
        whole = whole if session().rank in ctx.place.grid.ranks else whole.new_zeros(gradient.shape)
        return whole.to(ctx.device), None, None, None


def _apply(tensor: Any, mesh: DeviceMesh, target: _Place, label: str = "") -> Any:
    if tensor.requires_grad and torch.is_grad_enabled():
        label += " with a gradient"
        trained = isinstance(tensor, nn.Parameter) or not tensor.is_leaf
        if trained and not is_dtensor(tensor) and session().rank not in target.grid.ranks:
            raise UsageError(
                f"rank {session().rank} is not on the mesh {target.grid.nested()}, so the plain "
                "parameters behind this tensor would get no gradient here. Replicate the tensor "
                "over a mesh of all ranks that have them, and reshard that."
            )
    return _Reshard.apply(_simplified(tensor), mesh, target, label)


def _checked(placements: Any, axes: int, dimensions: int) -> tuple[Any, ...]:
    if isinstance(placements, DistAttr):
        sharded = placements.sharded_axes(dimensions)
        return tuple(Replicate() if axis is None else Shard(axis) for axis in sharded)
    given = [placements] if isinstance(placements, Placement) else placements
    given = [Replicate()] * axes if given is None else given
    if not isinstance(given, list | tuple) or len(given) != axes or not all(map(is_simple, given)):
        raise UsageError(
            f"placements is {placements!r}. Give one Shard, Replicate or Partial for each of the "
            f"mesh's {axes} axes."
        )
    for placement in given:
        if getattr(placement, "reduce_op", "sum") not in _REDUCTIONS:
            raise UsageError(f"{placement!r} is not supported. Use one of {list(_REDUCTIONS)}.")
    return tuple(Shard(sharded_axis(p.dim, dimensions)) if p.is_shard() else p for p in given)


def _destination(tensor: Any, *arguments: Any) -> tuple[DeviceMesh, _Place]:
    """Checks the arguments. If they are wrong on this rank, all ranks of both meshes raise."""
    join()
    mesh, placements = mesh_and_placements(*arguments)
    if not isinstance(tensor, torch.Tensor) or not isinstance(mesh, ProcessMesh | DeviceMesh):
        raise UsageError(
            f"a {type(tensor).__name__} and a {type(mesh).__name__} were given. Pass a tensor, "
            "and a mesh with placements or else a DistAttr."
        )
    device_mesh = mesh.device_mesh if isinstance(mesh, ProcessMesh) else mesh
    grid = grid_of(mesh)
    try:
        if tensor.layout != torch.strided:
            raise UsageError(f"the tensor is {tensor.layout}. Make it dense.")
        target = _Place(grid, _checked(placements, len(grid.shape), tensor.ndim))
    except UsageError as error:
        if not tensor.is_meta:
            places = _replicated(_place_of(tensor, grid).grid), _replicated(grid)
            _move(torch.empty(0), [0], places, "", problem=str(error))
        raise
    return device_mesh, target


def reshard(
    tensor: torch.Tensor, mesh: Any = None, placements: Any = None, *, dist_attr: Any = None
) -> Any:
    """Returns the tensor with other placements, on the same mesh or another. It is differentiable.

    All ranks of both meshes call this alike. A rank that is off a mesh holds an empty placeholder
    there. Of a plain tensor, the values on the mesh's first rank count.

    Args:
        mesh: a ProcessMesh or DeviceMesh, or a DistAttr in place of it and the placements.
        placements: a Shard, Replicate or Partial for each axis of the mesh. None replicates.
    """
    device_mesh, target = _destination(tensor, mesh, placements, dist_attr)
    if not tensor.is_meta:
        return _apply(tensor, device_mesh, target)
    shape = box_of(target.grid, target.placements, tensor.shape)[1]
    piece = torch.empty(shape, dtype=tensor.dtype, device="meta")
    return from_piece(piece, device_mesh, target.placements, tensor.shape)


def shard_tensor(
    tensor: torch.Tensor, mesh: Any = None, placements: Any = None, *, dist_attr: Any = None
) -> Any:
    """Distributes a tensor over a mesh, as `reshard` does. A Parameter gives a new Parameter."""
    if not isinstance(tensor, nn.Parameter):
        result = reshard(tensor, mesh, placements, dist_attr=dist_attr)
        if result.requires_grad and tensor.is_leaf:
            result.retain_grad()
        return result
    values = reshard(tensor.detach(), mesh, placements, dist_attr=dist_attr)
    parameter = nn.Parameter(values, tensor.requires_grad)
    vars(parameter).update(vars(tensor))
    return parameter


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's piece, which is empty off the mesh. It is differentiable."""
    return tensor.to_local() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
