"""Works with this rank's piece of a DTensor. A plain tensor counts as its own piece.

PyTorch's module for DTensors is slow to import, so this one does that only once there are any.
"""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.mesh import Grid
from shardkeep.session import session
from shardkeep.torch import _internals
from shardkeep.torch._meshes import grid_of


def is_dtensor(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """Returns this rank's piece, bypassing autograd."""
    local = getattr(tensor, _internals.LOCAL_TENSOR) if is_dtensor(tensor) else tensor
    return local.wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


def is_simple(placement: Any) -> bool:
    """Returns whether a placement is exactly Partial, Replicate or Shard, and no subclass."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    return type(placement) in (Partial, Replicate, Shard)


def distribution_of(grid: Grid, placements: Sequence[Any]) -> _native.Distribution:
    """Converts placements for the client, to which any Partial but a sum is a replica."""
    spreads = [
        _native.Spread.shard(placement.dim)
        if placement.is_shard()
        else _native.Spread.partial()
        if placement.is_partial("sum")
        else _native.Spread.replicate()
        for placement in placements
    ]
    return _native.Distribution(grid.shape, grid.ranks, spreads)


def box_of(
    grid: Grid, placements: Sequence[Any], shape: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Returns the origin and the shape of this rank's piece. Off the mesh it is a placeholder."""
    if session().rank not in grid.ranks:
        return [], [0]
    box = distribution_of(grid, placements).piece_at(grid.ranks.index(session().rank), shape)
    return box.origin, box.shape


def from_piece(local: torch.Tensor, mesh: Any, placements: Any, shape: Sequence[int]) -> Any:
    """Returns a row-major DTensor that has `local` itself as this rank's piece."""
    whole = torch.empty(shape, device="meta")
    return _internals.make_dtensor(local, mesh, placements, whole.shape, whole.stride())


def dtensor_like(parameter: Any, local: torch.Tensor) -> Any:
    if not is_dtensor(parameter):
        return local
    return from_piece(local, parameter.device_mesh, parameter.placements, parameter.shape)


def piece_like(parameter: Any, values: Any) -> torch.Tensor:
    """Returns this rank's piece of values that are whole, or placed as the parameter is."""
    if is_dtensor(values):
        place = values.device_mesh, values.placements
        if not is_dtensor(parameter) or place != (parameter.device_mesh, parameter.placements):
            raise UsageError(
                f"values that are placed as {place[1]} on {place[0]} are for a parameter that is "
                "not. Reshard them to its placements, or give the whole tensor."
            )
        return local_of(values)
    if is_dtensor(parameter):
        origin, shape = box_of(grid_of(parameter.device_mesh), parameter.placements, values.shape)
        if shape == [0]:
            return values.new_empty(0)  # type: ignore[no-any-return]
        for axis, (start, length) in enumerate(zip(origin, shape, strict=True)):
            values = values.narrow(axis, start, length)
    return values  # type: ignore[no-any-return]


def take_piece(name: str, parameter: Any) -> torch.Tensor:
    """Checks a parameter, and returns its piece as a tensor object that nobody else holds."""
    if not is_dtensor(parameter):
        return parameter  # type: ignore[no-any-return]
    usable = all(is_simple(p) and not p.is_partial() for p in parameter.placements)
    if not usable or not parameter.is_contiguous():
        raise UsageError(
            f'"{name}" is placed as {parameter.placements}, with strides {parameter.stride()}. '
            "A parameter on a mesh must be contiguous, and placed by Shard and Replicate."
        )
    local = local_of(parameter).detach()
    _, shape = box_of(grid_of(parameter.device_mesh), parameter.placements, parameter.shape)
    local = local.new_empty(shape) if 0 in shape else local.reshape(shape)
    local = local.contiguous().detach()
    setattr(parameter, _internals.LOCAL_TENSOR, local)
    return local


class PieceGradient:
    """Turns a DTensor parameter's gradient into what this rank adds to its group's average."""

    def __init__(self, parameter: Any, data_groups: Sequence[Collection[int]]) -> None:
        grid, rank = grid_of(parameter.device_mesh), session().rank
        lines = [
            grid.through(rank, [a]).ranks for a in range(len(grid.shape)) if rank in grid.ranks
        ]
        # This has the length of each axis of the mesh that the workers average over.
        self._averaged = {
            axis: len(line)
            for axis, line in enumerate(lines)
            if any({*line} <= {*group} for group in data_groups)
        }

    def __call__(self, parameter: Any, gradient: Any) -> torch.Tensor:
        if not is_dtensor(gradient):
            return piece_like(parameter, gradient)
        wanted, factor = list(parameter.placements), 1
        for axis, length in self._averaged.items():
            if is_simple(placement := gradient.placements[axis]) and placement.is_partial("sum"):
                wanted[axis], factor = placement, factor * length
        if list(gradient.placements) != wanted:
            gradient = gradient.detach().redistribute(placements=wanted)
        return local_of(gradient) if factor == 1 else local_of(gradient).float() * factor
