"""Reads and writes the arrays that the workers keep beside each weight."""

import torch

from shardkeep import _native
from shardkeep.torch._meshes.dtensors import piece_like
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._stage3.copies import laid_out

HOST = torch.device("cpu")


class Shards:
    """Serves all optimizers of a model. Its two attributes are replaced when the model changes."""

    def __init__(self, native: _native.Model, manifest: Manifest) -> None:
        self.native = native
        self.manifest = manifest
        # These master weights, from the optimizers' and the model's loads, are not yet committed.
        self.loaded_masters: dict[int, torch.Tensor] = {}
        self.loaded_weights: dict[int, torch.Tensor] = {}
        self._histories: list[_native.TensorHistory] | None = None

    def history(self, index: int) -> _native.TensorHistory:
        if self._histories is None or self.native.holds_update:
            self._histories = self.native.histories()
        return self._histories[index]

    def layout(self, index: int) -> torch.Tensor:
        return torch.empty_like(self.manifest.layouts[index], dtype=torch.float32)

    def read(self, index: int, array: int) -> torch.Tensor:
        values = torch.empty_like(self.layout(index), device=HOST)
        self.native.read_state(index, array, values.data_ptr(), values.numel())
        return values

    def write(self, index: int, array: int, values: torch.Tensor) -> None:
        values = piece_like(self.manifest.parameters[index], values.detach())
        values = laid_out(values, self.layout(index), HOST)
        self.native.write_state(index, array, values.data_ptr(), values.numel())

    def pending_masters(self) -> dict[int, torch.Tensor]:
        return self.loaded_masters | self.loaded_weights

    def has_masters(self, index: int, updated: bool) -> bool:
        """Returns whether the workers keep a half-precision parameter's unrounded values."""
        is_half = self.manifest.parameters[index].dtype != torch.float32
        loaded = index in self.loaded_masters or index in self.loaded_weights
        return loaded or (is_half and (updated or index in self.manifest.cast))

    def masters_of(self, index: int) -> torch.Tensor:
        if index in (loaded := self.pending_masters()):
            masters = piece_like(self.manifest.parameters[index], loaded[index])
        else:
            masters = self.read(index, _native.MASTER_WEIGHTS)
        weights = self.manifest.pieces[index].detach().to(HOST)
        return unrounded(weights, masters.to(HOST, torch.float32))

    def begin_step(self) -> None:
        for index, masters in self.pending_masters().items():
            self.write(index, _native.MASTER_WEIGHTS, masters)

    def end_step(self) -> None:
        self._histories = None
        self.loaded_masters, self.loaded_weights = {}, {}


def unrounded(weights: torch.Tensor, masters: torch.Tensor) -> torch.Tensor:
    """Returns the masters, but where a weight has been written since, that weight."""
    return torch.where(masters.to(weights.dtype) == weights, masters, weights.float())
