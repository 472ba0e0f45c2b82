"""Which tensors a model has, and whether they can be sharded."""

from collections.abc import Container, Iterable
from typing import Any

import paddle
from paddle import nn

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.paddle._optimizers import groups_of
from shardkeep.paddle._parameters import Present

DTYPES = {
    paddle.float32: _native.DType.FLOAT32,
    paddle.bfloat16: _native.DType.BFLOAT16,
    paddle.float16: _native.DType.FLOAT16,
}
# Norms keep these as parameters, though they are buffers: each rank's forward changes them.
STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}


class Manifest:
    """A model's parameters, then any more that its optimizer has, then its buffers."""

    def __init__(self, model: Any, optimizer: Any) -> None:
        if not isinstance(model, nn.Layer):
            raise UsageError(f"the model is a {type(model).__name__}, but must be a Layer.")
        found: dict[int, tuple[Any, list[str]]] = {}
        # By name, where each is kept, since a layer may assign a new tensor.
        self.buffers: dict[str, tuple[dict[str, Any], str]] = {}
        for path, layer in model.named_sublayers(include_self=True, remove_duplicate=False):
            _check_layer(f'"{path}"' if path else "the model", layer)
            prefix = f"{path}." if path else ""
            for key, parameter in layer._parameters.items():
                if key in STATISTICS and parameter is not None and parameter.stop_gradient:
                    self.buffers[prefix + key] = vars(layer), key
                elif parameter is not None:
                    found.setdefault(id(parameter), (parameter, []))[1].append(prefix + key)
            for key in layer._buffers:
                if key not in layer._non_persistable_buffer_names_set:
                    self.buffers[prefix + key] = vars(layer), key
        optimized = [p for group in groups_of(optimizer) for p in group["params"]]
        if not any(id(parameter) in found for parameter in optimized):
            raise UsageError(
                "the optimizer has none of the model's parameters. Build it from them."
            )
        self._statistics = {id(self.buffer(name)) for name in self.buffers}
        for position, parameter in enumerate(optimized):
            if id(parameter) not in self._statistics:
                found.setdefault(id(parameter), (parameter, [f"<optimizer parameter {position}>"]))

        self.parameters = [parameter for parameter, _ in found.values()]
        self.all_names = [names for _, names in found.values()]
        self.names = [names[0] for names in self.all_names]
        self.indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        for name, parameter in zip(self.names, self.parameters, strict=True):
            _check_parameter(name, parameter)
        self.layouts = [(list(p.shape), p.dtype) for p in self.parameters]
        linear = {id(m.weight) for m in model.sublayers(True) if isinstance(m, nn.Linear)}
        self.linear_weights = [self.names[i] for key, i in self.indices.items() if key in linear]
        self.shared_buffers = [
            name
            for name in self.buffers
            if self.buffer(name) is not None and self.buffer(name).size
        ]

    def buffer(self, name: str) -> Any:
        fields, key = self.buffers[name]
        return fields["_buffers"].get(key, fields["_parameters"].get(key))

    def indices_of(self, parameters: Iterable[Any]) -> list[int]:
        """Returns the parameters' places, and leaves out a norm's statistics."""
        try:
            return [self.indices[id(p)] for p in parameters if id(p) not in self._statistics]
        except KeyError:
            raise UsageError(
                "the optimizer has a parameter that the model lacked when it was wrapped. Create "
                "all parameters before wrapping; they may be frozen."
            ) from None

    def specs(self, sharded: Container[int]) -> list[_native.TensorSpec]:
        specs = [
            _native.TensorSpec(
                names[0],
                p.shape,
                DTYPES[p.dtype],
                not p.stop_gradient,
                (),
                names[1:],
                i not in sharded,
            )
            for i, (names, p) in enumerate(zip(self.all_names, self.parameters, strict=True))
        ]
        for name in self.shared_buffers:
            shape = *self.buffer(name).shape, self.buffer(name).element_size()
            specs.append(_native.TensorSpec(name, shape, _native.DType.BYTE, False, (), (), True))
        return specs


def _check_layer(where: str, layer: Any) -> None:
    if type(layer).__module__.startswith("paddle.distributed."):
        raise UsageError(
            f"{where} is a {type(layer).__name__}. Shardkeep takes the place of DataParallel and "
            "fleet.distributed_model: pass the plain model."
        )
    if isinstance(layer, nn.Embedding) and layer._sparse:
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
    if not parameter.size or not parameter._is_initialized():
        raise UsageError(f'"{name}" has no values. Initialise the model before wrapping it.')
    if parameter.dtype not in DTYPES:
        raise UsageError(f'"{name}" is of {parameter.dtype}. Use float32, bfloat16 or float16.')
