"""Lists a model's tensors, and checks that they can be sharded."""

from collections.abc import Container, Sequence
from typing import Any

import paddle
from paddle import nn

from shardkeep import _native
from shardkeep.core import manifest as neutral
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._job import DTYPES
from shardkeep.paddle._optimizers import parameters_of
from shardkeep.paddle._parameters import Present
from shardkeep.paddle._reshard import Piece


class Manifest(neutral.Manifest):
    """A norm's running statistics are parameters to Paddle, but count as buffers here."""

    def __init__(self, model: Any, optimizers: Sequence[Any]) -> None:
        if not isinstance(model, nn.Layer):
            raise UsageError(f"the model is a {type(model).__name__}, but must be a Layer.")
        named = []
        # A layer may assign a new tensor to a buffer, so this holds each one's layer and key.
        self.buffers: dict[str, tuple[Any, str]] = {}
        for path, layer in model.named_sublayers(include_self=True, remove_duplicate=False):
            _check_layer(f'"{path}"' if path else "the model", layer)
            prefix = f"{path}." if path else ""
            for key, p in _internals.parameters_of(layer).items():
                if p is not None and p.stop_gradient and key in _internals.STATISTICS:
                    self.buffers[prefix + key] = layer, key
                elif p is not None:
                    named.append((prefix + key, p))
            for key in _internals.buffers_of(layer):
                if key not in _internals.unsaved_buffers_of(layer):
                    self.buffers[prefix + key] = layer, key
        buffers = {name: self.buffer(name) for name in self.buffers}
        optimized = [p for optimizer in optimizers for p in parameters_of(optimizer)]
        super().__init__(named, optimized, skip={*map(id, buffers.values())})
        if optimizers:
            self.check_optimized(optimized)
        self._check_one_optimizer_each(optimizers)
        self.pieces: dict[int, Piece] = {}  # It has all parameters or none.
        on_meshes = any(not isinstance(p, Present) and p.is_dist() for p in self.parameters)
        for index, (name, parameter) in enumerate(zip(self.names, self.parameters, strict=True)):
            _check_parameter(name, parameter, on_meshes)
            if on_meshes:
                self.pieces[index] = Piece(name, parameter)
        for name in (name for name, b in buffers.items() if b is not None and b.is_dist()):
            raise UsageError(f'the buffer "{name}" is on a mesh. Register sk.local() of it.')
        # These describe what this rank holds, which on a mesh is only a piece.
        self.layouts = [
            (list(self.pieces.get(i, p).shape), p.dtype) for i, p in enumerate(self.parameters)
        ]
        linear = {id(m.weight) for m in model.sublayers(True) if isinstance(m, nn.Linear)}
        self.linear_weights = [self.names[i] for key, i in self.indices.items() if key in linear]
        self.shared_buffers = [name for name, b in buffers.items() if b is not None and b.size]

    def buffer(self, name: str) -> Any:
        layer, key = self.buffers[name]
        return _internals.buffers_of(layer).get(key, _internals.parameters_of(layer).get(key))

    def piece_of(self, index: int, tensor: Any) -> Any:
        """Returns what this rank holds of a parameter, or of a tensor like it, without autograd."""
        piece = self.pieces.get(index)
        return (tensor.detach() if piece is None else piece.cut_from(tensor)).contiguous()

    def specs(self, sharded: Container[int]) -> list[_native.TensorSpec]:
        specs = []
        for i, ((name, *aliases), p) in enumerate(
            zip(self.all_names, self.parameters, strict=True)
        ):
            dtype, trains, whole = DTYPES[p.dtype], not p.stop_gradient, i not in sharded
            spec = _native.TensorSpec(name, self.layouts[i][0], dtype, trains, (), aliases, whole)
            if (piece := self.pieces.get(i)) is not None:
                spec.make_piece(piece.whole_shape, piece.origin)
            specs.append(spec)
        for name in self.shared_buffers:
            buffer = self.buffer(name)
            specs.append(neutral.buffer_spec(name, *buffer.shape, buffer.element_size()))
        if self.pieces and all(0 in shape for shape, _ in self.layouts):
            # A rank that is off all meshes still takes part, and a model cannot be empty.
            specs.append(neutral.buffer_spec("<none>", 1))
        return specs

    def _check_one_optimizer_each(self, optimizers: Sequence[Any]) -> None:
        seen: set[int] = set()
        for optimizer in optimizers:
            own = {*self.indices_of(parameters_of(optimizer))}
            for index in sorted(seen & own):
                raise UsageError(
                    f'"{self.names[index]}" is in two optimizers, but the workers keep one state '
                    "for each parameter. Give it to only one."
                )
            seen |= own


def _check_layer(where: str, layer: Any) -> None:
    if type(layer).__module__.startswith("paddle.distributed."):
        raise UsageError(
            f"{where} is a {type(layer).__name__}. Shardkeep takes the place of DataParallel and "
            "fleet.distributed_model: pass the plain model."
        )
    if isinstance(layer, nn.Embedding) and _internals.has_sparse_gradients(layer):
        raise UsageError(f"{where} has sparse gradients. Build it with sparse=False.")
    if vars(layer).get("could_use_cudnn") and paddle.get_device() != "cpu":
        raise UsageError(
            f"{where} keeps its weights in a buffer for cuDNN. Use nn.RNN with a cell."
        )
    if isinstance(vars(layer).get("forward"), paddle.jit.api.StaticFunction):
        raise UsageError(f"{where} is under to_static, which hides its gradients. Leave that out.")


def _check_parameter(name: str, parameter: Any, on_meshes: bool) -> None:
    if isinstance(parameter, Present):
        raise UsageError(
            f'"{name}" is sharded already. Wrap a model once, with the list of all its optimizers.'
        )
    if on_meshes and not parameter.is_dist():
        raise UsageError(
            f'"{name}" is on no mesh, though other parameters are, and Paddle would move it to one '
            "at its first use. Place it with sk.shard_tensor(parameter, mesh, [sk.Replicate()])."
        )
    if hasattr(parameter, "main_grad"):
        raise UsageError(f'"{name}" has a main_grad. Leave that out: sums are in float32 anyway.')
    if not parameter.size or not (on_meshes or _internals.has_memory(parameter)):
        raise UsageError(f'"{name}" has no values. Initialise the model before wrapping it.')
    if parameter.dtype not in DTYPES:
        raise UsageError(f'"{name}" is of {parameter.dtype}. Use float32, bfloat16 or float16.')
