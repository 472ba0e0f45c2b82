"""Lists a model's tensors, and checks that they can be sharded."""

from collections.abc import Container
from typing import Any

import paddle
from paddle import nn

from shardkeep import _native
from shardkeep.core import manifest as neutral
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._optimizers import groups_of
from shardkeep.paddle._parameters import Present

DTYPES = {
    paddle.float32: _native.DType.FLOAT32,
    paddle.bfloat16: _native.DType.BFLOAT16,
    paddle.float16: _native.DType.FLOAT16,
}


class Manifest(neutral.Manifest):
    """A norm's running statistics are parameters to Paddle, but count as buffers here."""

    def __init__(self, model: Any, optimizer: Any) -> None:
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
        optimized = [p for group in groups_of(optimizer) for p in group["params"]]
        super().__init__(named, optimized, skip={*map(id, buffers.values())})
        self.check_optimized(optimized)
        for name, parameter in zip(self.names, self.parameters, strict=True):
            _check_parameter(name, parameter)
        self.layouts = [(list(p.shape), p.dtype) for p in self.parameters]
        linear = {id(m.weight) for m in model.sublayers(True) if isinstance(m, nn.Linear)}
        self.linear_weights = [self.names[i] for key, i in self.indices.items() if key in linear]
        self.shared_buffers = [name for name, b in buffers.items() if b is not None and b.size]

    def buffer(self, name: str) -> Any:
        layer, key = self.buffers[name]
        return _internals.buffers_of(layer).get(key, _internals.parameters_of(layer).get(key))

    def specs(self, sharded: Container[int]) -> list[_native.TensorSpec]:
        specs = []
        for i, ((name, *aliases), p) in enumerate(
            zip(self.all_names, self.parameters, strict=True)
        ):
            dtype, trains, whole = DTYPES[p.dtype], not p.stop_gradient, i not in sharded
            specs.append(_native.TensorSpec(name, p.shape, dtype, trains, (), aliases, whole))
        for name in self.shared_buffers:
            buffer = self.buffer(name)
            specs.append(neutral.buffer_spec(name, *buffer.shape, buffer.element_size()))
        return specs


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


def _check_parameter(name: str, parameter: Any) -> None:
    if isinstance(parameter, Present):
        raise UsageError(f'"{name}" is sharded already. Wrap a model once, with one optimizer.')
    if parameter.is_dist():
        raise UsageError(f'"{name}" is on a mesh. Train such a model with the plain optimizer.')
    if hasattr(parameter, "main_grad"):
        raise UsageError(f'"{name}" has a main_grad. Leave that out: sums are in float32 anyway.')
    if not parameter.size or not _internals.has_memory(parameter):
        raise UsageError(f'"{name}" has no values. Initialise the model before wrapping it.')
    if parameter.dtype not in DTYPES:
        raise UsageError(f'"{name}" is of {parameter.dtype}. Use float32, bfloat16 or float16.')
