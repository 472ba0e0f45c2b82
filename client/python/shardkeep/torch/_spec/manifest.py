"""Lists a model's tensors, and checks that they can be sharded."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from shardkeep import _native
from shardkeep.core import manifest as neutral
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.hooks import is_hooked
from shardkeep.torch._meshes import grid_of
from shardkeep.torch._meshes.dtensors import box_of, is_dtensor, local_of, take_piece
from shardkeep.torch._runtime.dtypes import DTYPES, RAW_DTYPES
from shardkeep.torch._runtime.job import accelerator_type
from shardkeep.torch._spec.optimizers import parameters_of
from shardkeep.torch._stage3.parameter import Sharded


class StateTensor(NamedTuple):
    """Describes the bytes that hold one parameter's state, for an optimizer in the trainers."""

    place: int  # This is its index in the manifest.
    name: str
    size: int


class Manifest(neutral.Manifest):
    """Also records the dtype and the strides that each parameter will have in the workers."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Any],
        param_dtype: torch.dtype | None,
        cast: set[int],
        earlier: Sequence["Manifest"] = (),
    ) -> None:
        """`cast` has the ids of the parameters that get `param_dtype`.

        `earlier` has the last manifest of a model that has changed, or those of models now joined.
        """
        optimized = [p for own in optimizers for p in parameters_of(own)]
        known = {key for manifest in earlier for key in manifest.indices}
        # The workers cannot hold these, so each rank keeps its own.
        self.constants = {
            id(p): p
            for p in [*model.parameters(), *optimized]
            if id(p) not in known and _is_constant(p)
        }
        super().__init__(model.named_parameters(remove_duplicate=False), optimized, self.constants)
        if optimizers and not earlier:
            self.check_optimized(optimized)
        # The keys are the ids of an optimizer that runs in the trainers, and of its parameter.
        self.states: dict[tuple[int, int], StateTensor] = {}
        self.known = {*self.indices, *self.constants}  # These are ids.
        self._state_counts = [0] * len(self.parameters)
        self.buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if buffer.layout == torch.strided and buffer.numel() and id(buffer) not in self.indices
        }
        for name, tensor in zip(self.names, self.parameters, strict=True):
            if id(tensor) not in known:
                _check_is_new(name, tensor)
            _check_parameter(name, tensor)
        for name in (name for name, buffer in self.buffers.items() if is_dtensor(buffer)):
            raise UsageError(f'the buffer "{name}" is a DTensor. Register sk.local() of it.')
        # A rank holds a plain parameter whole, and of a DTensor only its local piece.
        self.pieces = list(map(take_piece, self.names, self.parameters))
        self._check_no_overlap(self.in_model if earlier else len(self.pieces))
        cast = cast | {id(own.parameters[index]) for own in earlier for index in own.cast}
        self.cast: set[int] = {self.indices[key] for key in cast if key in self.indices}
        self._raw = [i for i, p in enumerate(self.parameters) if p.dtype not in DTYPES]
        # These meta tensors have the training dtype, and the piece's strides if it is dense.
        self.layouts = [
            torch.empty_like(p, device="meta", dtype=param_dtype if index in self.cast else None)
            for index, p in enumerate(self.pieces)
        ]

    def add_states(
        self, optimizer: Any, sizes: Mapping[int, int], earlier: Sequence["Manifest"]
    ) -> None:
        """Adds tensors for an optimizer's state. `sizes` has their bytes, by parameter's id."""
        for index, parameter in enumerate(self.parameters):
            key = id(optimizer), id(parameter)
            before = [own.states[key].size for own in earlier if key in own.states]
            if (size := max([sizes.get(id(parameter), 0), *before])) == 0:
                continue
            if is_dtensor(parameter):
                raise UsageError(
                    f'"{self.names[index]}" is on a mesh, where a rank has only a piece of it, but '
                    f"{type(optimizer).__name__} needs whole tensors. Give such parameters to SGD, "
                    "Adam, AdamW, Adamax, Adagrad or RMSprop."
                )
            self._state_counts[index] += 1
            ordinal = "" if self._state_counts[index] == 1 else f" {self._state_counts[index]}"
            place = len(self.parameters) + len(self.buffers) + len(self.states)
            self.states[key] = StateTensor(place, f"<state{ordinal} of {self.names[index]}>", size)

    def specs(self, sharded: Container[int]) -> list[_native.TensorSpec]:
        specs = []
        for index, (p, layout) in enumerate(zip(self.parameters, self.layouts, strict=True)):
            name, *aliases = self.all_names[index]
            shape, strides, whole = layout.shape, layout.stride(), index not in sharded
            dtype = DTYPES.get(layout.dtype, _native.DType.RAW)
            if dtype is _native.DType.RAW:
                shape = torch.Size([*shape, layout.itemsize])
                strides = (*(stride * layout.itemsize for stride in strides), 1)
            spec = _native.TensorSpec(name, shape, dtype, p.requires_grad, strides, aliases, whole)
            spec.in_trainers = self._state_counts[index] > 0
            spec.element_type = RAW_DTYPES.get(layout.dtype, "")
            if is_dtensor(p):
                spec.make_piece(p.shape, box_of(grid_of(p.device_mesh), p.placements, p.shape)[0])
            specs.append(spec)
        for name, buffer in self.buffers.items():
            specs.append(neutral.buffer_spec(name, *buffer.shape, buffer.element_size()))
        for _, name, size in self.states.values():
            specs.append(
                _native.TensorSpec(name, [size], _native.DType.STATE, False, (), (), False)
            )
        if not any(map(torch.numel, self.pieces)) and any(map(is_dtensor, self.parameters)):
            # A rank that is off all meshes still takes part, and a model cannot be empty.
            specs.append(neutral.buffer_spec("<none>", 1))
        return specs

    def unfrozen(self) -> list[str]:
        """Returns the names of the parameters that require gradients, but cannot be trained."""
        return [self.names[index] for index in self._raw if self.parameters[index].requires_grad]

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

    def _check_no_overlap(self, count: int) -> None:
        extents = sorted(
            (p.data_ptr(), p.data_ptr() + p.nbytes, name)
            for name, p in zip(self.names[:count], self.pieces, strict=False)
            if p.numel() > 0 and not p.is_meta and not isinstance(p, Sharded)
        )
        for (_, end, first), (start, _, second) in itertools.pairwise(extents):
            if start < end:
                raise UsageError(
                    f'"{first}" and "{second}" are two parameters in the same memory. To tie them, '
                    "assign one Parameter to both places."
                )


def check_modules(model: nn.Module) -> None:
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


def _is_plain(parameter: torch.Tensor) -> bool:
    piece = local_of(parameter)
    own_memory = type(piece).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return parameter.layout == torch.strided and (own_memory or isinstance(piece, Sharded))


def _is_constant(parameter: torch.Tensor) -> bool:
    if parameter.requires_grad or nn.parameter.is_lazy(parameter):
        return False
    raw = parameter.dtype in RAW_DTYPES and not is_dtensor(parameter)
    return not (_is_plain(parameter) and (parameter.dtype in DTYPES or raw))


def _check_is_new(name: str, parameter: torch.Tensor) -> None:
    if is_hooked(parameter) or isinstance(local_of(parameter), Sharded):
        raise UsageError(
            f'"{name}" is sharded already, as a part of another model. Wrap the outermost module '
            "once, with the list of all its optimizers."
        )


def _check_parameter(name: str, parameter: torch.Tensor) -> None:
    if nn.parameter.is_lazy(parameter):
        raise UsageError(f'"{name}" has no shape yet. Run the model once before wrapping it.')
    if parameter.requires_grad and not (parameter.dtype in DTYPES and _is_plain(parameter)):
        raise UsageError(
            f'"{name}" is a {type(parameter).__name__} of {parameter.dtype}, {parameter.layout}. '
            "Parameters that are trained must be plain dense tensors of float32, bfloat16 or "
            "float16. Convert it, or freeze it."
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
