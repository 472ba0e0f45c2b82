"""This rank's piece of a DTensor. A plain tensor is its own piece.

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
from shardkeep.torch._meshes import grid_of


def is_spread(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    """Past autograd."""
    local = tensor._local_tensor if is_spread(tensor) else tensor
    return local.wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


def is_simple(placement: Any) -> bool:
    """Whether it is one of the three that are public, and none of their subclasses."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    return type(placement) in (Partial, Replicate, Shard)


def distribution_of(grid: Grid, placements: Sequence[Any]) -> _native.Distribution:
    """Where the terms of an average or an extreme are all the same, they are replicas."""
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


def spread(local: torch.Tensor, mesh: Any, placements: Any, shape: Sequence[int]) -> Any:
    """Returns the row-major DTensor of which that very tensor is this rank's piece."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.empty(shape, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), local.dtype)
    return DTensor(local, DTensorSpec(mesh, tuple(placements), meta), requires_grad=False)


def spread_like(parameter: Any, local: torch.Tensor) -> Any:
    if not is_spread(parameter):
        return local
    return spread(local, parameter.device_mesh, parameter.placements, parameter.shape)


def piece_like(parameter: Any, values: Any) -> torch.Tensor:
    """Of values that are whole, or spread as the parameter is: what its piece stands for."""
    if is_spread(values):
        place = values.device_mesh, values.placements
        if not is_spread(parameter) or place != (parameter.device_mesh, parameter.placements):
            raise UsageError(
                f"values that are placed as {place[1]} on {place[0]} are for a parameter that is "
                "not. Reshard them to its placements, or give the whole tensor."
            )
        return local_of(values)
    if is_spread(parameter):
        origin, shape = box_of(grid_of(parameter.device_mesh), parameter.placements, values.shape)
        if shape == [0]:
            return values.new_empty(0)  # type: ignore[no-any-return]
        for axis, (start, length) in enumerate(zip(origin, shape, strict=True)):
            values = values.narrow(axis, start, length)
    return values  # type: ignore[no-any-return]


def take_piece(name: str, parameter: Any) -> torch.Tensor:
    """Checks a parameter, and gives it a piece that nobody else holds the object of."""
    if not is_spread(parameter):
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
    parameter._local_tensor = local.contiguous().detach()
    return parameter._local_tensor  # type: ignore[no-any-return]


class PieceGradient:
    """Turns a spread parameter's gradient into what this rank adds to its group's average."""

    def __init__(self, parameter: Any, data_groups: Sequence[Collection[int]]) -> None:
        grid, rank = grid_of(parameter.device_mesh), session().rank
        lines = [
            grid.through(rank, [a]).ranks for a in range(len(grid.shape)) if rank in grid.ranks
        ]
        # By axis of the mesh, the lengths of those that the workers average over.
        self._averaged = {
            axis: len(line)
            for axis, line in enumerate(lines)
            if any({*line} <= {*group} for group in data_groups)
        }

    def __call__(self, parameter: Any, gradient: Any) -> torch.Tensor:
        if not is_spread(gradient):
            return piece_like(parameter, gradient)
        wanted, factor = list(parameter.placements), 1
        for axis, length in self._averaged.items():
            if is_simple(placement := gradient.placements[axis]) and placement.is_partial("sum"):
                wanted[axis], factor = placement, factor * length
        if list(gradient.placements) != wanted:
            gradient = gradient.detach().redistribute(placements=wanted)
        return local_of(gradient) if factor == 1 else local_of(gradient).float() * factor
