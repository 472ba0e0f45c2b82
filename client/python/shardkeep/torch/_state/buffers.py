"""Gives the tracking of buffers its access to PyTorch's modules and tensors."""

from collections.abc import Container, Iterator
from typing import Any

import torch

from shardkeep.core.tracking import buffers as neutral
from shardkeep.torch import _internals
from shardkeep.torch._meshes.dtensors import is_dtensor
from shardkeep.torch._state.codec import SPARSE_LAYOUTS


def _can_take(target: torch.Tensor, value: torch.Tensor) -> bool:
    if target.layout != torch.strided or value.layout != torch.strided:
        return False
    expanded = 0 in target.stride() and target.numel() > 1
    return (target.shape, target.dtype) == (value.shape, value.dtype) and not expanded


class Buffers(neutral.Buffers):
    def __init__(self, model: torch.nn.Module, parameters: Container[int]) -> None:
        """`parameters` has the ids of the tensors that the workers restore."""
        self._model = model
        self._parameters = parameters
        super().__init__()

    def _find_holders(self) -> Iterator[neutral.Holder]:
        for path, module in self._model.named_modules(remove_duplicate=False):
            buffers, unsaved = _internals.buffers_of(module), _internals.unsaved_buffers_of(module)
            # A scripted module has a wrapper in place of the dict, which can only be indexed.
            only = None if isinstance(buffers, dict) else list(buffers.keys())
            yield neutral.Holder(f"{path}." if path else "", module, buffers, unsaved, only)

    def _is_dense(self, tensor: Any) -> bool:
        return tensor.layout == torch.strided and not (tensor.is_meta or is_dtensor(tensor))

    def _is_storable(self, tensor: Any) -> bool:
        if id(tensor) in self._parameters or tensor.is_quantized or tensor.is_nested:
            return False
        own_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        return own_memory and (self._is_dense(tensor) or tensor.layout in SPARSE_LAYOUTS)

    def _is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def _version(self, tensor: Any) -> object:
        version = None if tensor.is_inference() else _internals.version_of(tensor)
        return version, tensor.data_ptr() if tensor.layout == torch.strided else None

    def _filled(self, target: Any, value: Any) -> Any:
        if target is None:
            return value
        if not _can_take(target, value):
            return value.to(target.device)
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(value)
        return target
