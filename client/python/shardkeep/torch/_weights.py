"""Parameters that live in the arena."""

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._manifest import Manifest

_FIXED = ("shape", "dtype", "device")
_OWN_HOLDERS = 2  # A parameter's Python object and its accumulator.


def _bytes_in_arena(native: _native.Model, index: int) -> torch.Tensor:
    # A storage of its own for each tensor: were they views of one, saving any would save them all.
    return torch.utils.dlpack.from_dlpack(native.weights(index))


def _laid_out(native: _native.Model, manifest: Manifest, index: int) -> torch.Tensor:
    parameter = manifest.parameters[index]
    flat = _bytes_in_arena(native, index).view(parameter.dtype)
    return flat.as_strided(parameter.shape, manifest.strides[index])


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
    """Moves a model into the arena, and sees that it stays there."""

    def __init__(self, native: _native.Model, manifest: Manifest) -> None:
        self._manifest = manifest
        # By index, of the parameters that are not empty.
        self.homes: dict[int, torch.Tensor] = {}
        self.traps: dict[int, torch.Tensor] = {}
        with torch.no_grad():
            # One at a time, so that there are never two copies of more than one tensor.
            for index, parameter in enumerate(manifest.parameters):
                if parameter.numel() > 0:
                    self.homes[index] = _laid_out(native, manifest, index)
                    self.traps[index] = _trap(_laid_out(native, manifest, index))
                    self._bring_home(index)
            buffers = [
                (buffer, _bytes_in_arena(native, index).view(buffer.dtype).view(buffer.shape))
                for index, buffer in enumerate(manifest.buffers.values(), len(manifest.parameters))
            ]
            for buffer, shared in buffers:
                shared.copy_(buffer)
            native.start()
            for buffer, shared in buffers:
                if not torch.equal(buffer, shared.to(buffer.device)):
                    buffer.copy_(shared)
        if manifest.parameters[0].is_cuda:
            torch.cuda.empty_cache()  # The optimizer's state needs the room that they have left.
        # Autograd would make them afresh for each graph, and the count of holders would vary.
        self._accumulators = [_accumulator(parameter) for parameter in manifest.parameters]
        self._storages = {index: home.untyped_storage() for index, home in self.homes.items()}
        self._own_users = {index: _users(storage) for index, storage in self._storages.items()}

    def reclaim(self) -> None:
        """Takes over the values of parameters that were given other memory, as by `p.data = x`."""
        for index, home in self.homes.items():
            parameter = self._manifest.parameters[index]
            if parameter.is_set_to(home) and parameter.dtype == home.dtype:
                continue
            if any(getattr(parameter, key) != getattr(home, key) for key in _FIXED):
                raise UsageError(
                    f'"{self._manifest.names[index]}" has changed its shape, dtype or device. '
                    "Convert and move a model before wrapping it."
                )
            self._bring_home(index)

    def unguardable(self) -> list[int]:
        """Returns the parameters that may be read where no guard can see it.

        That is through another tensor in the same memory, by C++ code that holds the parameter, as
        TorchScript does, or by compiled code, in which a guard would break the graph.
        """
        parameters = self._manifest.parameters
        return [
            index
            for index, storage in self._storages.items()
            if _users(storage) > self._own_users[index]
            or parameters[index]._use_count() > _OWN_HOLDERS
            or "_dynamo_static_input_type" in vars(parameters[index])
        ]

    def _bring_home(self, index: int) -> None:
        parameter, home = self._manifest.parameters[index], self.homes[index]
        values = parameter.detach()
        if values.untyped_storage().data_ptr() == home.data_ptr():
            values = values.clone()
        parameter.data = home.copy_(values)
