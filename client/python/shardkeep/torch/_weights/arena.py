"""Moves parameters into the arena."""

from collections.abc import Container, Iterable
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._meshes.dtensors import local_of, piece_like, spread_like
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._stage3.copies import Copies, laid_out
from shardkeep.torch._stage3.parameter import become, shard

_FIXED = ("shape", "dtype", "device")
_OWN_HOLDERS = 2  # A parameter's Python object and its accumulator.
# Whether a storage can be given other memory, as a job that changes its size needs.
CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def bytes_in_arena(native: _native.Model, index: int) -> torch.Tensor:
    # A storage of its own for each tensor: were they views of one, saving any would save them all.
    return torch.utils.dlpack.from_dlpack(native.weights(index))


def move_into_arena(tensor: torch.Tensor, native: _native.Model, index: int) -> None:
    """The tensor was in the last arena. Its aliases move with it."""
    storage: Any = tensor.untyped_storage()
    storage._swap_data_ptr_(bytes_in_arena(native, index).untyped_storage())


def _in_arena(native: _native.Model, index: int, layout: torch.Tensor) -> torch.Tensor:
    flat = bytes_in_arena(native, index).view(layout.dtype)
    return flat.as_strided(layout.shape, layout.stride())


def _trap(tensor: torch.Tensor) -> torch.Tensor:
    """Makes any access to the tensor's values raise."""
    torch._C._set_storage_data_ptr_access_error_msg(
        tensor.untyped_storage()._cdata,
        "a sharded parameter was read after step() in a way that cannot wait for its new value, as "
        "by torch.tensor(p), torch.func or a C++ extension. Pass p.detach(), call "
        "optimizer.synchronize() first, or wrap the model with broadcast_overlap=False.",
    )
    return tensor


def _users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def _accumulator(parameter: torch.Tensor) -> object:
    trainable = parameter.requires_grad
    node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


class Weights:
    """Moves a model into the arena or to its owners, and sees that it stays there."""

    def __init__(self, native: _native.Model, manifest: Manifest, copies: Copies) -> None:
        self.device = copies.device
        # By index, of the parameters that are neither empty nor sharded.
        self.homes: dict[int, torch.Tensor] = {}
        self.traps: dict[int, torch.Tensor] = {}
        self._native = native
        self._manifest = manifest
        self._copies = copies
        self._spread = [i for i, p in enumerate(manifest.parameters) if p is not manifest.pieces[i]]
        # One at a time, so that there are never two copies of more than one tensor.
        for index in range(len(manifest.parameters)):
            self._move(index)

    def _move(self, index: int) -> None:
        parameter: Any = self._manifest.pieces[index]
        layout, values = self._manifest.layouts[index], parameter.detach()
        if index in self._copies.layouts:
            shard(parameter, self._copies, index)
        else:
            home = torch.empty_like(layout, device=self.device) if layout.numel() == 0 else None
            if home is None:
                self.homes[index] = home = _in_arena(self._native, index, layout)
                self.traps[index] = _trap(_in_arena(self._native, index, layout))
            if parameter.is_meta:
                become(parameter, home.fill_(torch.nan).detach())
            else:
                gradient, parameter.data = parameter.grad, home
                parameter.grad = None if gradient is None else gradient.to(home.dtype)
        whole: Any = self._manifest.parameters[index]
        if (whole.dtype, whole.device) != (parameter.dtype, parameter.device):
            twin = spread_like(whole, parameter)
            whole._spec = twin._spec
            become(whole, twin)
        if not values.is_meta:
            self._fill_piece(index, values)

    def fill(self, index: int, values: torch.Tensor) -> None:
        """Sets initial values. All ranks call it together, and the first's count."""
        self._fill_piece(index, piece_like(self._manifest.parameters[index], values))

    def _fill_piece(self, index: int, values: torch.Tensor) -> None:
        if index in self._copies.layouts:
            self._copies.seed(index, values)
        elif index in self.homes:
            self.homes[index].copy_(values)
        if index in self._manifest.cast and self._manifest.parameters[index].requires_grad:
            masters = laid_out(values, self._manifest.layouts[index].float(), self.device)
            self._native.set_initial_masters(index, masters.data_ptr())

    def unfilled(self, indices: Iterable[int]) -> list[int]:
        """Ends the filling, and returns those of the parameters that have not got all values."""
        self._copies.start()
        return [
            index
            for index in indices
            if index in self._copies.unfilled
            or (index in self.homes and self.homes[index].isnan().any())
        ]

    def settle(self) -> None:
        """Call once the model has started."""
        if self.device.type != "cpu":
            # The optimizer's state needs the room that the original weights have left.
            torch.accelerator.empty_cache()
        # Autograd would make them afresh for each graph, and the count of holders would vary.
        self._accumulators = [_accumulator(parameter) for parameter in self._manifest.parameters]
        self._storages = {index: home.untyped_storage() for index, home in self.homes.items()}
        self._own_users = {index: _users(storage) for index, storage in self._storages.items()}

    def follow_arena(self) -> None:
        for index, home in self.homes.items():
            move_into_arena(home, self._native, index)
            self.traps[index] = _trap(_in_arena(self._native, index, self._manifest.layouts[index]))

    def disown(self) -> None:
        """Drops what parameters were given other memory for."""
        for index, home in self.homes.items():
            if not self._manifest.pieces[index].is_set_to(home):
                self._manifest.pieces[index].data = home

    def reclaim(self) -> None:
        """Takes over the values of parameters that were given other memory, as by `p.data = x`."""
        parameters, names = self._manifest.pieces, self._manifest.names
        for index in self._spread:
            if local_of(self._manifest.parameters[index]) is not parameters[index]:
                raise UsageError(
                    f'"{names[index]}" has been given another piece. Convert and move a model '
                    "before wrapping it, and change its values in place."
                )
        moved = {}
        for index, home in self.homes.items():
            parameter = parameters[index]
            if parameter.is_set_to(home) and parameter.dtype == home.dtype:
                continue
            if any(getattr(parameter, key) != getattr(home, key) for key in _FIXED):
                raise UsageError(
                    f'"{names[index]}" has changed its shape, dtype or device. '
                    "Convert and move a model before wrapping it."
                )
            moved[index] = parameter.detach()
        addresses = self._copies.addresses()
        if not moved and not addresses:
            return
        addresses |= {index: parameters[index].data_ptr() for index in self.homes}
        users: dict[int, int] = {}
        for index, address in addresses.items():
            if (other := users.setdefault(address, index)) != index:
                raise UsageError(
                    f'"{names[other]}" and "{names[index]}" have been given the same memory. To '
                    "tie them, assign one Parameter to both places before wrapping."
                )
        # First out of any home, which may be about to be written.
        homes = {home.data_ptr() for home in self.homes.values()}
        for index, values in moved.items():
            if values.untyped_storage().data_ptr() in homes:
                moved[index] = values.clone()
        for index, values in moved.items():
            parameters[index].data = self.homes[index].copy_(values)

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
            if _users(storage) > self._own_users[index]
            or parameters[index]._use_count() > _OWN_HOLDERS
            or ("_dynamo_static_input_type" in vars(parameters[index]) and index not in covered)
        ]
