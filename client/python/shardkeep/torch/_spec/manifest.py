"""Which tensors a model has, and whether they can be sharded."""

import itertools
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._gradients.hooks import is_hooked
from shardkeep.torch._meshes import grid_of
from shardkeep.torch._meshes.dtensors import box_of, is_spread, local_of, take_piece
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._runtime.job import accelerator_type
from shardkeep.torch._stage3.parameter import Sharded


class Manifest:
    """A model's parameters, then any more that its optimizer has, then its buffers."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, param_dtype: torch.dtype | None
    ) -> None:
        _check_modules(model)
        found: dict[int, tuple[torch.Tensor, list[str]]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            found.setdefault(id(parameter), (parameter, []))[1].append(name)
        optimized = [p for group in optimizer.param_groups for p in group["params"]]
        if not any(id(parameter) in found for parameter in optimized):
            raise UsageError(
                "the optimizer has none of the model's parameters. Build it from this model, after "
                "any change that replaces them."
            )
        for position, parameter in enumerate(optimized):
            found.setdefault(id(parameter), (parameter, [f"<optimizer parameter {position}>"]))

        self.parameters = [parameter for parameter, _ in found.values()]
        self.all_names = [names for _, names in found.values()]
        self.names = [names[0] for names in self.all_names]
        self.buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if buffer.layout == torch.strided and buffer.numel() > 0 and id(buffer) not in found
        }
        for name, tensor in zip(self.names, self.parameters, strict=True):
            _check_parameter(name, tensor)
        for name in (name for name, buffer in self.buffers.items() if is_spread(buffer)):
            raise UsageError(f'the buffer "{name}" is a DTensor. Register sk.local() of it.')
        # What this rank holds of each parameter: itself, or its piece of a DTensor.
        self.pieces = list(map(take_piece, self.names, self.parameters))
        self._check_no_overlap()
        self.indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.cast = {self.indices[key] for key in parameters_to_cast(model, param_dtype)}
        # Meta tensors with the working dtype, and the piece's strides unless they leave gaps.
        self.layouts = [
            torch.empty_like(p, device="meta", dtype=param_dtype if index in self.cast else None)
            for index, p in enumerate(self.pieces)
        ]

    def specs(self, sharded: Container[int]) -> list[_native.TensorSpec]:
        parameters = [
            _native.TensorSpec(
                names[0],
                layout.shape,
                DTYPES[layout.dtype],
                self.parameters[index].requires_grad,
                layout.stride(),
                names[1:],
                index not in sharded,
            )
            for index, (names, layout) in enumerate(zip(self.all_names, self.layouts, strict=True))
        ]
        parameter: Any
        for spec, parameter in zip(parameters, self.parameters, strict=True):
            if is_spread(parameter):
                place = grid_of(parameter.device_mesh), parameter.placements
                spec.make_piece(parameter.shape, box_of(*place, parameter.shape)[0])
        buffers = [
            _native.TensorSpec(
                name,
                (*buffer.shape, buffer.element_size()),
                _native.DType.BYTE,
                False,
                (),
                (),
                True,
            )
            for name, buffer in self.buffers.items()
        ]
        if not any(map(torch.numel, self.pieces)) and any(map(is_spread, self.parameters)):
            # A rank that is off all meshes still takes part, and a model cannot be empty.
            buffers.append(
                _native.TensorSpec("<none>", (1,), _native.DType.BYTE, False, (), (), True)
            )
        return parameters + buffers

    def device(self) -> torch.device | None:
        return next((p.device for p in self.parameters if not p.is_meta), None)

    def check_device(self, device: torch.device) -> None:
        for name, parameter in zip(self.names, self.parameters, strict=True):
            if parameter.device != device and not parameter.is_meta:
                raise UsageError(
                    f'"{name}" is on {parameter.device}, but this rank\'s worker is on {device}. '
                    "Call model.to(sk.init().device), or choose the worker's with --device "
                    "(SHARDKEEP_DEVICE)."
                )

    def _check_no_overlap(self) -> None:
        extents = sorted(
            (p.data_ptr(), p.data_ptr() + p.nbytes, name)
            for name, p in zip(self.names, self.pieces, strict=True)
            if p.numel() > 0 and not p.is_meta
        )
        for (_, end, first), (start, _, second) in itertools.pairwise(extents):
            if start < end:
                raise UsageError(
                    f'"{first}" and "{second}" are two parameters in the same memory. To tie them, '
                    "assign one Parameter to both places."
                )


def _check_modules(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module.")
    for name, module in model.named_modules():
        where = f'"{name}"' if name else "the model"
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(
                f"{where} is under {type(module).__name__}. Shardkeep takes its place: pass the "
                "plain model."
            )
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise UsageError(f"{where} has sparse gradients. Build it with sparse=False.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise UsageError(
                f"{where} has max_norm, with which each rank would rewrite other rows. Leave it "
                "out, and renormalise the whole weight after each step."
            )


def _check_parameter(name: str, parameter: torch.Tensor) -> None:
    if is_hooked(parameter) or isinstance(local_of(parameter), Sharded):
        raise UsageError(
            f'"{name}" is sharded already. Wrap a model once, with one optimizer; parameter groups '
            "can give its parts different options."
        )
    if nn.parameter.is_lazy(parameter):
        raise UsageError(f'"{name}" has no shape yet. Run the model once before wrapping it.')
    plain = type(local_of(parameter)).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    if parameter.dtype not in DTYPES or parameter.layout != torch.strided or not plain:
        raise UsageError(
            f'"{name}" is a {type(parameter).__name__} of {parameter.dtype}, {parameter.layout}. '
            "Parameters must be plain dense tensors of float32, bfloat16 or float16."
        )
    if parameter.device.type not in ("cpu", "meta", accelerator_type()):
        raise UsageError(f'"{name}" is on {parameter.device}. Put it on the CPU or on a CUDA GPU.')


def parameters_to_cast(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """By `id`. A norm with running statistics stays in float32, as its kernels ask."""
    if dtype in (None, torch.float32):
        return set()
    norms = [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._NormBase)]
    kept = {id(parameter) for norm in norms for parameter in norm.parameters()}
    return {id(p) for p in model.parameters() if p.dtype == torch.float32} - kept
