"""Implements `shard_tensor`, `reshard` and `local`."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import paddle
import paddle.distributed as dist

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.mesh import DistAttr, Grid, ProcessMesh, mesh_and_placements, sharded_axis
from shardkeep.paddle import _internals
from shardkeep.paddle._job import DTYPES, join, stream
from shardkeep.paddle._meshes import grid_of, paddle_mesh
from shardkeep.session import session

_REPLICATE, _PARTIAL = -1, -2
_SPREADS = {_REPLICATE: _native.Spread.replicate(), _PARTIAL: _native.Spread.partial()}


@dataclass(frozen=True)
class _Place:
    grid: Grid
    codes: tuple[int, ...]  # Each mesh axis has the tensor axis it shards, or a code above.

    @staticmethod
    def replicated(grid: Grid) -> "_Place":
        return _Place(grid, (_REPLICATE,) * len(grid.shape))

    def distribution(self) -> _native.Distribution:
        spreads = [_SPREADS.get(code) or _native.Spread.shard(code) for code in self.codes]
        return _native.Distribution(self.grid.shape, self.grid.ranks, spreads)

    def own_shape(self, shape: list[int]) -> list[int]:
        if session().rank not in self.grid.ranks:
            return [0]
        return self.distribution().piece_at(self.grid.ranks.index(session().rank), shape).shape


def _code_of(placement: Any, dimensions: int) -> int:
    if isinstance(placement, dist.Shard):
        return sharded_axis(int(placement.get_dim()), dimensions)
    if isinstance(placement, dist.Replicate) or placement == dist.Partial():
        return _PARTIAL if placement.is_partial() else _REPLICATE
    raise UsageError(f"{placement!r} is not supported. Use Shard, Replicate, or Partial of a sum.")


def _move(piece: Any, shape: list[int], source: _Place, target: _Place, problem: str = "") -> Any:
    """Moves a tensor, and returns this rank's piece. A `problem` makes all ranks raise."""
    piece = piece.detach().contiguous()
    result, opaque = paddle.empty(target.own_shape(shape), piece.dtype), piece.dtype not in DTYPES
    if source.own_shape(shape) not in ([0], piece.shape):
        problem = f"its piece is {piece.shape}, and not {source.own_shape(shape)}."
    resharding = _native.Resharding(
        [*shape, piece.element_size()] if opaque else shape,
        _native.DType.BYTE if opaque else DTYPES[piece.dtype],
        source.distribution(),
        target.distribution(),
        f" (as {piece.dtype})" if opaque else "",
        problem,
    )
    addresses = (tensor.data_ptr() if tensor.size else 0 for tensor in (piece, result))
    session().reshard(resharding, next(addresses), next(addresses), stream())
    return result


def _place_of(tensor: Any, target: Grid) -> _Place:
    """Returns a tensor's placement, as its holders report it. A plain one is the first rank's."""
    if not tensor.is_dist():
        return _Place.replicated(Grid((1,), target.ranks[:1]))
    place = _Place.replicated(grid := grid_of(tensor.process_mesh))
    if session().rank in grid.ranks:
        place = _Place(grid, tuple(_code_of(p, tensor.ndim) for p in tensor.placements))
    if {*target.ranks} <= {*grid.ranks}:
        return place
    places = _Place.replicated(grid), _Place.replicated(target)
    told = _move(paddle.to_tensor(place.codes), [len(place.codes)], *places).tolist()
    return _Place(grid, tuple(told)) if told and session().rank not in grid.ranks else place


def _from_piece(piece: Any, shape: list[int], mesh: Any, place: _Place) -> Any:
    placements = [
        dist.Shard(code) if code >= 0 else dist.Partial() if code == _PARTIAL else dist.Replicate()
        for code in place.codes
    ]
    if session().rank not in place.grid.ranks:
        filling = float("nan") if piece.is_floating_point() else 0
        piece, placements = paddle.full(shape, filling, piece.dtype), [dist.Replicate()]
    return paddle.Tensor(piece, dims=shape, process_mesh=mesh, placements=placements)


def _piece_of(tensor: Any) -> Any:
    return _internals.local_piece(tensor) if tensor.is_dist() else tensor


class Piece:
    """Describes this rank's piece of a parameter on a mesh. Off the mesh it is empty."""

    def __init__(self, name: str, parameter: Any) -> None:
        self.grid = grid_of(parameter.process_mesh)
        self.whole_shape = list(parameter.shape)
        self.is_on_mesh = session().rank in self.grid.ranks
        self._place = _place_of(parameter, self.grid)
        self._mesh = paddle_mesh(self.grid, tuple(parameter.process_mesh.dim_names))
        if _PARTIAL in self._place.codes:
            raise UsageError(f'"{name}" is Partial. Place a parameter by Shard and Replicate.')
        self.shape, self.origin = self._place.own_shape(self.whole_shape), []
        if self.is_on_mesh:
            at = self.grid.ranks.index(session().rank)
            self.origin = self._place.distribution().piece_at(at, self.whole_shape).origin

    def holders(self, ranks: Iterable[int]) -> set[int]:
        """Returns those of the ranks that have the same piece as this one."""
        if not self.is_on_mesh:
            return {*ranks} - {*self.grid.ranks}
        axes = [axis for axis, code in enumerate(self._place.codes) if code == _REPLICATE]
        return {*ranks} & {*self.grid.through(session().rank, axes).ranks}

    def cut_from(self, tensor: Any) -> Any:
        """Returns the piece of a tensor. If that is placed otherwise, the whole mesh calls this."""
        if not self.is_on_mesh:
            return paddle.empty([0], tensor.dtype)
        if not tensor.is_dist():
            box = zip(self.origin, self.shape, strict=True)
            return tensor.detach()[tuple(slice(start, start + length) for start, length in box)]
        if grid_of(tensor.process_mesh) != self.grid:
            raise UsageError("a tensor is on another mesh than its parameter. Reshard it to that.")
        if (source := _place_of(tensor, self.grid)) != self._place:
            return _move(_piece_of(tensor), self.whole_shape, source, self._place)
        return _piece_of(tensor).detach()

    def on_mesh(self, values: Any) -> Any:
        """Returns a distributed tensor that has `values` themselves as this rank's piece."""
        return _from_piece(values, self.whole_shape, self._mesh, self._place)


class _Reshard(paddle.autograd.PyLayer):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, tensor: Any, mesh: Any, target: _Place) -> Any:
        source = _place_of(tensor, target.grid)
        ctx.mesh, ctx.place = None, _Place.replicated(target.grid)
        if tensor.is_dist():
            summed = tuple(max(code, _REPLICATE) for code in source.codes)
            # The tensor's own mesh object does not outlive it.
            ctx.mesh = paddle_mesh(source.grid, tuple(tensor.process_mesh.dim_names))
            ctx.place = _Place(source.grid, summed)
        piece = _move(_piece_of(tensor), tensor.shape, source, target)
        return _from_piece(piece, tensor.shape, mesh, target)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        source = _place_of(gradient, ctx.place.grid)
        piece = _move(_piece_of(gradient), gradient.shape, source, ctx.place)
        if ctx.mesh is not None:
            return _from_piece(piece, gradient.shape, ctx.mesh, ctx.place)
        return piece if session().rank in ctx.place.grid.ranks else _piece_of(gradient)


def _checked(placements: Any, axes: int, dimensions: int) -> tuple[int, ...]:
    if isinstance(placements, DistAttr):
        return tuple(_REPLICATE if a is None else a for a in placements.sharded_axes(dimensions))
    given = [] if placements is None else placements
    if not isinstance(given, list | tuple) or len(given) > axes:
        raise UsageError(f"placements is {placements!r}. Give one for each of {axes} mesh axes.")
    return (*(_code_of(p, dimensions) for p in given), *[_REPLICATE] * (axes - len(given)))


def reshard(tensor: Any, mesh: Any = None, placements: Any = None, *, dist_attr: Any = None) -> Any:
    """Returns the tensor with other placements, on the same mesh or another. It is differentiable.

    All ranks of both meshes call this alike. A rank that is off a mesh holds NaNs in place of its
    tensors. Of a plain tensor, the values on the mesh's first rank count.
    """
    join()
    mesh, placements = mesh_and_placements(mesh, placements, dist_attr)
    if not isinstance(tensor, paddle.Tensor) or not isinstance(mesh, ProcessMesh):
        raise UsageError(
            f"a {type(tensor).__name__} and a {type(mesh).__name__} were given. Pass a tensor, and "
            "an sk.ProcessMesh with placements or else an sk.DistAttr."
        )
    try:
        target = _Place(mesh.grid, _checked(placements, mesh.ndim, tensor.ndim))
    except UsageError as error:  # The other ranks raise too.
        origin = grid_of(tensor.process_mesh) if tensor.is_dist() else mesh.grid
        places = _Place.replicated(origin), _Place.replicated(mesh.grid)
        _move(paddle.empty([0]), [0], *places, problem=str(error))
        raise
    return _Reshard.apply(tensor, paddle_mesh(mesh.grid, tuple(mesh.dim_names)), target)


class _MeshParameter(_internals.Parameter):  # type: ignore[misc]
    """Implements `deepcopy` for a parameter on a mesh, since Paddle's own aborts on a CPU."""

    @staticmethod
    def like(parameter: Any, values: Any, attributes: dict[str, Any]) -> Any:
        made: Any = _MeshParameter(values.shape, values.dtype, name=parameter.name)
        _internals.take_contents(made, values)
        made.stop_gradient = parameter.stop_gradient
        vars(made).update(attributes)
        return made

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        place = {"process_mesh": self.process_mesh, "placements": self.placements}
        values = paddle.Tensor(_piece_of(self).detach().clone(), dims=self.shape, **place)
        made = memo[id(self)] = self.like(self, values, copy.deepcopy(vars(self), memo))
        made.name += paddle.utils.unique_name.generate("_deepcopy")
        return made


def shard_tensor(
    data: Any,
    mesh: Any = None,
    placements: Any = None,
    dtype: Any = None,
    place: Any = None,
    stop_gradient: bool | None = None,
    *,
    dist_attr: Any = None,
) -> Any:
    """Distributes values over a mesh, as `reshard` does. A parameter gives a new parameter."""
    tensor = data if isinstance(data, paddle.Tensor) else paddle.to_tensor(data, dtype, place)
    values = tensor.detach() if isinstance(tensor, _internals.Parameter) else tensor
    values = values.astype(dtype) if dtype else values
    result = reshard(values, mesh, placements, dist_attr=dist_attr)
    if isinstance(tensor, _internals.Parameter):
        result = _MeshParameter.like(tensor, result, vars(tensor))
    if stop_gradient is not None:
        result.stop_gradient = stop_gradient
    return result


def local(tensor: Any) -> Any:
    """Returns this rank's piece, which is empty off the mesh. It is not differentiable."""
    if tensor.is_dist() and session().rank not in grid_of(tensor.process_mesh).ranks:
        return paddle.empty([0], tensor.dtype)
    return _piece_of(tensor).detach()
