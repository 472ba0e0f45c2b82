"""Moves parameters into the arena, which is the memory that a trainer shares with its worker."""

import collections
import itertools
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._meshes.dtensors import dtensor_like, local_of, piece_like
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._stage3.copies import Copies, blank, laid_out
from shardkeep.torch._stage3.parameter import Sharded, shard, swap_contents, unshard

_FIXED = ("shape", "dtype", "device")
_OWN_USERS = 3  # The parameter, its view and the storage's Python object use the arena's memory.
_OWN_HOLDERS = 2  # A parameter's Python object and its accumulator always hold it.
# A resize needs storages that can be given other memory, which older PyTorch releases lack.
CAN_MOVE = hasattr(torch.UntypedStorage, _internals.SWAP_MEMORY)


def bytes_in_arena(native: _native.Model, index: int) -> torch.Tensor:
    # Each tensor gets its own storage, or else saving one tensor would save the whole arena.
    return torch.utils.dlpack.from_dlpack(native.weights(index))


def move_memory(tensor: torch.Tensor, memory: torch.UntypedStorage) -> None:
    """Moves a tensor, with all its aliases, into the given memory."""
    getattr(tensor.untyped_storage(), _internals.SWAP_MEMORY)(memory)


def move_into_arena(tensor: torch.Tensor, native: _native.Model, index: int) -> None:
    """Moves a tensor, with all its aliases, from the previous arena into the current one."""
    move_memory(tensor, bytes_in_arena(native, index).untyped_storage())


def _leave_arena(view: torch.Tensor) -> None:
    """Lets the aliases of a view keep its present values, whatever becomes of the arena."""
    if CAN_MOVE:
        move_memory(view, view.untyped_storage().clone())
    else:
        _internals.forbid_access(
            view.untyped_storage(),
            "this tensor was a parameter's memory, which has been replaced since. Keep a clone of "
            "it, or use a newer PyTorch.",
        )


def _in_arena(native: _native.Model, index: int, layout: torch.Tensor) -> torch.Tensor:
    flat = bytes_in_arena(native, index).view(layout.dtype)
    return flat.as_strided(layout.shape, layout.stride()).data  # That drops the view's base.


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
    if parameter.dtype not in DTYPES:
        return None
    trainable = parameter.requires_grad
    node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    return node


class Weights:
    """Moves a model into the arena or to its owners, and sees that it stays there."""

    def __init__(
        self,
        native: _native.Model,
        manifest: Manifest,
        copies: Copies,
        earlier: Sequence["Weights"],
    ) -> None:
        """`earlier` hold the parameters of a model that has changed, or of models now joined."""
        self.device = copies.device
        # Each non-empty, unsharded parameter has a view of the arena. If it can be trained, it also
        # has one that raises on use.
        self.views: dict[int, torch.Tensor] = {}
        self.traps: dict[int, torch.Tensor] = {}
        self._native = native
        self._manifest = manifest
        self._copies = copies
        self._dtensors = [
            i for i, p in enumerate(manifest.parameters) if p is not manifest.pieces[i]
        ]
        # These parameters live in memory that others hold too, and are copied at every step.
        self.mirrors: dict[int, torch.Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._addresses: dict[int, int] = {}
        self._versions: list[int] = []
        self._replaced: set[int] = set()  # These have been given other values since the last step.
        # Tensors move one at a time, so that at most one of them exists twice.
        for index in range(len(manifest.parameters)):
            self._move(index, earlier)

    def _move(self, index: int, earlier: Sequence["Weights"]) -> None:
        parameter: Any = self._manifest.pieces[index]
        layout = self._manifest.layouts[index]
        holder = next((own for own in earlier if id(parameter) in own._manifest.indices), None)
        values = parameter.detach() if holder is None else holder._values_of(parameter)
        if index in self._copies.layouts:
            shard(parameter, self._copies, index)
        else:
            if isinstance(parameter, Sharded):
                unshard(parameter, values)
            view = torch.empty_like(layout, device=self.device) if layout.numel() == 0 else None
            if view is None:
                self.views[index] = view = self._new_view(index)
                self._make_trap(index)
            if parameter.is_meta:
                swap_contents(parameter, blank(view).detach())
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

    def _make_trap(self, index: int) -> None:
        if self._manifest.layouts[index].dtype in DTYPES:
            self.traps[index] = _trap(self._new_view(index))

    def _values_of(self, parameter: torch.Tensor) -> torch.Tensor:
        if isinstance(parameter, Sharded):
            return self._copies.gather(self._manifest.indices[id(parameter)])
        return parameter.detach()

    def reshaped(self) -> list[int]:
        """Returns the parameters that have been given values of another shape."""
        pairs = enumerate(zip(self._manifest.pieces, self._manifest.layouts, strict=True))
        return [index for index, (piece, layout) in pairs if piece.shape != layout.shape]

    def let_go(self, indices: Iterable[int]) -> None:
        """Makes these parameters plain ones, which have nothing to do with the workers."""
        for index in indices:
            parameter = self._manifest.pieces[index]
            self._accumulators[index] = None  # It expects gradients of the old shape.
            if isinstance(parameter, Sharded):
                unshard(parameter, self._values_of(parameter))
            elif (view := self.views.pop(index, None)) is not None:
                if parameter.is_set_to(view) and not CAN_MOVE:
                    parameter.data = view.clone()
                _leave_arena(view)
                for table in (self.traps, self.mirrors, self._storages, self._addresses):
                    table.pop(index, None)
        self.note_versions()

    def take_aliases(self, earlier: "Weights") -> None:
        """Makes all aliases of the parameters follow them from the earlier arena into this one."""
        for old, parameter in enumerate(earlier._manifest.pieces):
            index = self._manifest.indices.get(id(parameter), -1)
            if index in self._copies.layouts and (held := earlier._copies.kept(old)) is not None:
                self._copies.replace(index, held)
            if index not in self.views or old not in earlier.views:
                continue
            if old in earlier.mirrors:
                parameter.data = earlier.mirrors[old]
            elif CAN_MOVE:
                move_into_arena(view := earlier.views[old], self._native, index)
                parameter.data = self.views[index] = view
            else:
                _leave_arena(earlier.views[old])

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
        for index in self.views:
            self._note_view(index)
        self.note_versions()

    def _note_view(self, index: int) -> None:
        self._storages[index] = self.views[index].untyped_storage()
        self._addresses[index] = self.views[index].data_ptr()

    def note_versions(self) -> None:
        """Takes the weights as they are now for those that all ranks have."""
        self._versions = self._read_versions()
        self._replaced.clear()

    def written(self) -> list[int]:
        """Returns the parameters in the arena that are known to have been written since then."""
        changed = map(operator.ne, self._versions, self._read_versions())
        return sorted(self._replaced.union(itertools.compress(self.views, changed)))

    def _read_versions(self) -> list[int]:
        with _internals.without_torch_function():
            pieces = map(self._manifest.pieces.__getitem__, self.views)
            return list(map(_internals.version_of, pieces))

    def follow_arena(self) -> None:
        for index, view in self.views.items():
            move_into_arena(view, self._native, index)
            self._make_trap(index)
            self._note_view(index)

    def discard_replaced(self) -> None:
        """Points parameters back at the arena, discarding any other memory that they were given."""
        for index, view in self.views.items():
            if not self._manifest.pieces[index].is_set_to(view):
                self._manifest.pieces[index].data = view

    def adopt_replaced(self) -> None:
        """Copies into the arena any parameter that was given other memory.

        `p.data = x` does that, and so does sharing it with another process, which moves the memory
        of the very storage. All aliases then behave as in plain PyTorch: old ones keep their
        values, and those of the new memory follow the training.
        """
        parameters, names = self._manifest.pieces, self._manifest.names
        for index in self._dtensors:
            if local_of(self._manifest.parameters[index]) is not parameters[index]:
                raise UsageError(
                    f'"{names[index]}" has been given another piece. Convert and move a model '
                    "before wrapping it, and change its values in place."
                )
        moved = [
            index
            for index, view in self.views.items()
            if not (parameters[index].is_set_to(view) and parameters[index].dtype == view.dtype)
            or self._addresses.get(index, address := view.data_ptr()) != address
        ]
        for index in moved:
            if any(getattr(parameters[index], k) != getattr(self.views[index], k) for k in _FIXED):
                raise UsageError(
                    f'"{names[index]}" has changed its shape, dtype or device. Convert and move a '
                    "model before wrapping it. To resize a parameter, assign a new one."
                )
        self._check_distinct(self._copies.addresses(), any_moved=bool(moved))
        if moved:
            self._bring_back(moved)

    def _check_distinct(self, addresses: dict[int, int], any_moved: bool) -> None:
        if not addresses and not any_moved:
            return
        names = self._manifest.names
        addresses |= {index: self._manifest.pieces[index].data_ptr() for index in self.views}
        users: dict[int, int] = {}
        for index, address in addresses.items():
            if (other := users.setdefault(address, index)) != index:
                raise UsageError(
                    f'"{names[other]}" and "{names[index]}" have been given the same memory. To '
                    "tie them, assign one Parameter to both places."
                )

    def _bring_back(self, moved: list[int]) -> None:
        parameters, started = self._manifest.pieces, bool(self._storages)
        for index in moved:
            self.mirrors.pop(index, None)
        storages = {index: parameters[index].untyped_storage() for index in moved}
        # Parameters may be parts of one tensor, or have exchanged their memory.
        sharers = collections.Counter(map(id, storages.values()))
        sharers.update(id(self.views[index].untyped_storage()) for index in moved)
        held = {
            index
            for index, storage in storages.items()
            if _internals.storage_use_count(storage) > 1 + sharers[id(storage)]
            or (self.device.type == "cpu" and storage.is_shared())
        }
        values = {i: parameters[i].detach() if CAN_MOVE else parameters[i].clone() for i in moved}
        for index in moved:
            view, self.views[index] = self.views[index], self._new_view(index)
            users = _internals.storage_use_count(view.untyped_storage())
            if view.data_ptr() == self.views[index].data_ptr() and users >= _OWN_USERS:
                _leave_arena(view)
        for index in moved:
            if index in held and started:
                self.mirrors[index] = parameters[index].detach()
            parameters[index].data = self.views[index].copy_(values[index])
            if started:
                self._note_view(index)
        self._replaced.update(moved)

    def _new_view(self, index: int) -> torch.Tensor:
        return _in_arena(self._native, index, self._manifest.layouts[index])

    def update_mirrors(self) -> None:
        """Gives those parameters their own memory back, once the arena has the new values."""
        for index, mirror in self.mirrors.items():
            self._manifest.pieces[index].data = mirror.data.copy_(self.views[index])

    def unguardable(self, covered: Container[int]) -> list[int]:
        """Returns the parameters that may be read where no guard can see it.

        That is through another tensor in the same memory, by C++ code that holds the parameter, as
        TorchScript does, or by compiled code, in which a guard would break the graph. The
        compiled code of the `covered` parameters looks after that itself.
        """
        parameters = self._manifest.parameters
        return [
            index
            for index in self.traps
            if _internals.storage_use_count(self._storages[index]) > _OWN_USERS
            or index in self.mirrors
            or _internals.tensor_use_count(parameters[index]) > _OWN_HOLDERS
            or (_internals.USED_BY_COMPILER in vars(parameters[index]) and index not in covered)
        ]
