"""Lists a model's tensors, and checks that they can be sharded."""

import itertools
from collections.abc import Container

import torch
from torch import nn

from shardkeep import _native
from shardkeep.core import manifest as neutral
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.hooks import is_hooked
from shardkeep.torch._meshes import grid_of
from shardkeep.torch._meshes.dtensors import box_of, is_dtensor, local_of, take_piece
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._runtime.job import accelerator_type
from shardkeep.torch._stage3.parameter import Sharded


class Manifest(neutral.Manifest):
    """Also records the dtype and the strides that each parameter will have in the workers."""

    def __init__(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, param_dtype: torch.dtype | None
    ) -> None:
        _check_modules(model)
        optimized = [p for group in optimizer.param_groups for p in group["params"]]
        super().__init__(model.named_parameters(remove_duplicate=False), optimized)
        self.buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if buffer.layout == torch.strided and buffer.numel() and id(buffer) not in self.indices
        }
        for name, tensor in zip(self.names, self.parameters, strict=True):
            _check_parameter(name, tensor)
        for name in (name for name, buffer in self.buffers.items() if is_dtensor(buffer)):
            raise UsageError(f'the buffer "{name}" is a DTensor. Register sk.local() of it.')
        # A rank holds a plain parameter whole, and of a DTensor only its local piece.
        self.pieces = list(map(take_piece, self.names, self.parameters))
        self._check_no_overlap()
        self.cast = {self.indices[key] for key in parameters_to_cast(model, param_dtype)}
        # These meta tensors have the training dtype, and the piece's strides if it is dense.
        self.layouts = [
            torch.empty_like(p, device="meta", dtype=param_dtype if index in self.cast else None)
            for index, p in enumerate(self.pieces)
        ]

    def specs(self, sharded: Container[int]) -> list[_native.TensorSpec]:
        specs = []
        for index, (p, layout) in enumerate(zip(self.parameters, self.layouts, strict=True)):
            name, *aliases = self.all_names[index]
            dtype, strides, whole = DTYPES[layout.dtype], layout.stride(), index not in sharded
            spec = _native.TensorSpec(
                name, layout.shape, dtype, p.requires_grad, strides, aliases, whole
            )
            if is_dtensor(p):
                spec.make_piece(p.shape, box_of(grid_of(p.device_mesh), p.placements, p.shape)[0])
            specs.append(spec)
        for name, buffer in self.buffers.items():
            specs.append(neutral.buffer_spec(name, *buffer.shape, buffer.element_size()))
        if not any(map(torch.numel, self.pieces)) and any(map(is_dtensor, self.parameters)):
            # A rank that is off all meshes still takes part, and a model cannot be empty.
            specs.append(neutral.buffer_spec("<none>", 1))
        return specs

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
    """Returns their ids. Norms with running statistics stay in float32, as their kernels need."""
    if dtype in (None, torch.float32):
        return set()
    norms = [m for m in model.modules() if isinstance(m, _internals.NormBase)]
    kept = {id(parameter) for norm in norms for parameter in norm.parameters()}
    return {id(p) for p in model.parameters() if p.dtype == torch.float32} - kept
