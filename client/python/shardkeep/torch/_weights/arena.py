"""Moves parameters into the arena, which is the memory that a trainer shares with its worker."""

from collections.abc import Container, Iterable
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._meshes.dtensors import dtensor_like, local_of, piece_like
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._stage3.copies import Copies, laid_out
from shardkeep.torch._stage3.parameter import shard, swap_contents

_FIXED = ("shape", "dtype", "device")
_OWN_HOLDERS = 2  # A parameter's Python object and its accumulator always hold it.
# A resize needs storages that can be given other memory, which older PyTorch releases lack.
CAN_MOVE = hasattr(torch.UntypedStorage, _internals.SWAP_MEMORY)


def bytes_in_arena(native: _native.Model, index: int) -> torch.Tensor:
    # Each tensor gets its own storage, or else saving one tensor would save the whole arena.
    return torch.utils.dlpack.from_dlpack(native.weights(index))


def move_into_arena(tensor: torch.Tensor, native: _native.Model, index: int) -> None:
    """Moves a tensor, with all its aliases, from the previous arena into the current one."""
    swap = getattr(tensor.untyped_storage(), _internals.SWAP_MEMORY)
    swap(bytes_in_arena(native, index).untyped_storage())


def _in_arena(native: _native.Model, index: int, layout: torch.Tensor) -> torch.Tensor:
    flat = bytes_in_arena(native, index).view(layout.dtype)
    return flat.as_strided(layout.shape, layout.stride())


def _trap(tensor: torch.Tensor) -> torch.Tensor:
    """Makes any access to the tensor's values raise."""
    _internals.forbid_access(
        tensor.untyped_storage(),
        "a sharded parameter was read after step() in a way that cannot wait for its new value, as "
        "by torch.tensor(p), torch.func or a C++ extension. Pass p.detach(), call "
        "optimizer.synchronize() first, or wrap the model with broadcast_overlap=False.",
    )
    return tensor


def _accumulator(parameter: torch.Tensor) -> object:
    trainable = parameter.requires_grad
    node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


class Weights:
    """Moves a model into the arena or to its owners, and sees that it stays there."""

    def __init__(self, native: _native.Model, manifest: Manifest, copies: Copies) -> None:
        self.device = copies.device
        # Each non-empty, unsharded parameter has a view of the arena, and one that raises on use.
        self.views: dict[int, torch.Tensor] = {}
        self.traps: dict[int, torch.Tensor] = {}
        self._native = native
        self._manifest = manifest
        self._copies = copies
        self._dtensors = [
            i for i, p in enumerate(manifest.parameters) if p is not manifest.pieces[i]
        ]
        # Tensors move one at a time, so that at most one of them exists twice.
        for index in range(len(manifest.parameters)):
            self._move(index)

    def _move(self, index: int) -> None:
        parameter: Any = self._manifest.pieces[index]
        layout, values = self._manifest.layouts[index], parameter.detach()
        if index in self._copies.layouts:
            shard(parameter, self._copies, index)
        else:
            view = torch.empty_like(layout, device=self.device) if layout.numel() == 0 else None
            if view is None:
                self.views[index] = view = _in_arena(self._native, index, layout)
                self.traps[index] = _trap(_in_arena(self._native, index, layout))
            if parameter.is_meta:
                swap_contents(parameter, view.fill_(torch.nan).detach())
            else:
                gradient, parameter.data = parameter.grad, view
                parameter.grad = None if gradient is None else gradient.to(view.dtype)
        whole: Any = self._manifest.parameters[index]
        if (whole.dtype, whole.device) != (parameter.dtype, parameter.device):
            converted = dtensor_like(whole, parameter)
            setattr(whole, _internals.DTENSOR_SPEC, getattr(converted, _internals.DTENSOR_SPEC))
            swap_contents(whole, converted)
        if not values.is_meta:
            self._fill_piece(index, values)

    def fill(self, index: int, values: torch.Tensor) -> None:
        """Sets initial values. All ranks call it together, and the first rank's values count."""
        self._fill_piece(index, piece_like(self._manifest.parameters[index], values))

    def _fill_piece(self, index: int, values: torch.Tensor) -> None:
        if index in self._copies.layouts:
            self._copies.seed(index, values)
        elif index in self.views:
            self.views[index].copy_(values)
        if index in self._manifest.cast and self._manifest.parameters[index].requires_grad:
            masters = laid_out(values, self._manifest.layouts[index].float(), self.device)
            self._native.set_initial_masters(index, masters.data_ptr())

    def unfilled(self, indices: Iterable[int]) -> list[int]:
        """Ends the filling, and returns those of the given parameters that still lack values."""
        self._copies.start()
        return [
            index
            for index in indices
            if index in self._copies.unfilled
            or (index in self.views and self.views[index].isnan().any())
        ]

    def record_holders(self) -> None:
        """Records who holds each parameter. It must be called once the model has started."""
        if self.device.type != "cpu":
            # The optimizer's state needs the room that the original weights have left.
            torch.accelerator.empty_cache()
        # Unless they are held, autograd remakes accumulators, and the count of holders varies.
        self._accumulators = [_accumulator(parameter) for parameter in self._manifest.parameters]
        self._storages = {index: view.untyped_storage() for index, view in self.views.items()}
        self._own_users = {i: _internals.storage_use_count(s) for i, s in self._storages.items()}

    def follow_arena(self) -> None:
        for index, view in self.views.items():
            move_into_arena(view, self._native, index)
            self.traps[index] = _trap(_in_arena(self._native, index, self._manifest.layouts[index]))

    def discard_replaced(self) -> None:
        """Points parameters back at the arena, discarding any other memory that they were given."""
        for index, view in self.views.items():
            if not self._manifest.pieces[index].is_set_to(view):
                self._manifest.pieces[index].data = view

    def adopt_replaced(self) -> None:
        """Copies into the arena any parameter that was given other memory, as by `p.data = x`."""
        parameters, names = self._manifest.pieces, self._manifest.names
        for index in self._dtensors:
            if local_of(self._manifest.parameters[index]) is not parameters[index]:
                raise UsageError(
                    f'"{names[index]}" has been given another piece. Convert and move a model '
                    "before wrapping it, and change its values in place."
                )
        moved = {}
        for index, view in self.views.items():
            parameter = parameters[index]
            if parameter.is_set_to(view) and parameter.dtype == view.dtype:
                continue
            if any(getattr(parameter, key) != getattr(view, key) for key in _FIXED):
                raise UsageError(
                    f'"{names[index]}" has changed its shape, dtype or device. '
                    "Convert and move a model before wrapping it."
                )
            moved[index] = parameter.detach()
        addresses = self._copies.addresses()
        if not moved and not addresses:
            return
        addresses |= {index: parameters[index].data_ptr() for index in self.views}
        users: dict[int, int] = {}
        for index, address in addresses.items():
            if (other := users.setdefault(address, index)) != index:
                raise UsageError(
                    f'"{names[other]}" and "{names[index]}" have been given the same memory. To '
                    "tie them, assign one Parameter to both places before wrapping."
                )
        # Values that lie in the arena are copied out first, since they may be overwritten.
        views = {view.data_ptr() for view in self.views.values()}
        for index, values in moved.items():
            if values.untyped_storage().data_ptr() in views:
                moved[index] = values.clone()
        for index, values in moved.items():
            parameters[index].data = self.views[index].copy_(values)

    def unguardable(self, covered: Container[int]) -> list[int]:
        """Returns the parameters that may be read where no guard can see it.

        That is through another tensor in the same memory, by C++ code that holds the parameter, as
        TorchScript does, or by compiled code, in which a guard would break the graph. The
        compiled code of the `covered` parameters looks after that itself.
        """
        parameters = self._manifest.parameters
        return [
            index
            for index, storage in self._storages.items()
            if _internals.storage_use_count(storage) > self._own_users[index]
            or _internals.tensor_use_count(parameters[index]) > _OWN_HOLDERS
            or (_internals.USED_BY_COMPILER in vars(parameters[index]) and index not in covered)
        ]
