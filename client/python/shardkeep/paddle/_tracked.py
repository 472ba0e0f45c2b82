"""Reads and restores the parts of the tracked state that are specific to Paddle."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler

from shardkeep.core.options import Options
from shardkeep.core.private import patch
from shardkeep.core.tracking import buffers
from shardkeep.core.tracking import tracked as neutral
from shardkeep.core.tracking.schedules import construct
from shardkeep.core.tracking.stages import State
from shardkeep.errors import UsageError
from shardkeep.packing import CODECS, Array, Codec, bytes_at
from shardkeep.paddle import _internals
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._optimizers import groups_of
from shardkeep.paddle._weights import write


def _encode_tensor(value: Any) -> Array | None:
    if not isinstance(value, paddle.Tensor):
        return None
    if not value.is_dense():
        raise UsageError("only a dense tensor can be tracked or sent. Take sk.local() of this one.")
    host = value.detach().cpu().contiguous()
    data = bytes_at(host.data_ptr(), host.size * host.element_size(), host) if host.size else b""
    return Array(str(host.dtype).removeprefix("paddle."), tuple(host.shape), data)


def _decode_tensor(stored: Array) -> Any:
    tensor = paddle.empty(stored.shape, stored.dtype, device="cpu")
    if tensor.size * tensor.element_size() != len(stored.data):
        raise ValueError("a tensor has another size than its shape")
    if stored.data:
        ctypes.memmove(tensor.data_ptr(), bytes(stored.data), len(stored.data))
    return tensor.to(paddle.get_device())


CODECS["paddle"] = Codec(_encode_tensor, _decode_tensor)
patch("paddle.amp:GradScaler.__init__", construct)


class _Buffers(buffers.Buffers):
    """Any tensor that a layer assigns to itself is a buffer that the state dict leaves out."""

    def __init__(self, model: Any, manifest: Manifest) -> None:
        self._model = model
        self._manifest = manifest
        super().__init__()

    def _find_holders(self) -> Iterator[buffers.Holder]:
        for path, layer in self._model.named_sublayers(include_self=True, remove_duplicate=False):
            prefix, parameters = f"{path}." if path else "", _internals.parameters_of(layer)
            own, unsaved = _internals.buffers_of(layer), _internals.unsaved_buffers_of(layer)
            yield buffers.Holder(prefix, layer, own, unsaved)
            if statistics := [key for key in parameters if prefix + key in self._manifest.buffers]:
                yield buffers.Holder(prefix, layer, parameters, set(), statistics)

    def _is_dense(self, tensor: Any) -> bool:
        return bool(tensor.is_dense() and (_internals.has_memory(tensor) or not tensor.size))

    def _is_storable(self, tensor: Any) -> bool:
        return id(tensor) not in self._manifest.indices and self._is_dense(tensor)

    def _is_on_host(self, tensor: Any) -> bool:
        return bool(tensor.place.is_cpu_place())

    def _version(self, tensor: Any) -> object:
        return tensor.inplace_version, tensor.data_ptr()

    def _filled(self, target: Any, value: Any) -> Any:
        if target is None or target.shape != value.shape:
            return value
        write(target, value.astype(target.dtype))
        return target


class Tracked(neutral.Tracked):
    """An optimizer's scheduler is among its options, and so is always tracked."""

    framework = "paddle"
    scaler_class = paddle.amp.GradScaler

    def __init__(self, options: Options, manifest: Manifest) -> None:
        self._manifest = manifest
        super().__init__(options, _Buffers(options.model, manifest))

    def weights_have_changed(self) -> None:
        """Does nothing, since Paddle's own step raises no tensor's version either."""

    def restore_structure(self, state: Mapping[str, Any]) -> None:
        if len(state["groups"]) != sum(len(groups_of(own)) for own in self._optimizers):
            raise UsageError("the optimizer's groups have changed. Build them all before the loop.")
        for parameter, trains in zip(self._manifest.parameters, state["trainable"], strict=True):
            parameter.stop_gradient = not trains

    def _trainable(self) -> dict[str, bool]:
        pairs = zip(self._manifest.names, self._manifest.parameters, strict=True)
        return {name: not parameter.stop_gradient for name, parameter in pairs}

    def _groups(self) -> list[State]:
        manifest, groups = self._manifest, []
        for optimizer in self._optimizers:
            rate = _internals.learning_rate_of(optimizer)
            lr = rate.state_dict() if isinstance(rate, LRScheduler) else rate
            for group in groups_of(optimizer):
                names = (manifest.names[index] for index in manifest.indices_of(group["params"]))
                groups.append({"params": "\n".join(names), "lr": lr})
        return groups

    def _set_groups(self, groups: Sequence[State]) -> None:
        first = 0  # All groups of an optimizer have its one rate.
        for optimizer in self._optimizers:
            rate, saved = _internals.learning_rate_of(optimizer), groups[first]["lr"]
            if isinstance(rate, LRScheduler) and isinstance(saved, dict):
                rate.set_state_dict(saved)
            elif not isinstance(rate, LRScheduler) and not isinstance(saved, dict):
                optimizer.set_lr(saved)
            first += len(groups_of(optimizer))

    def _generators(self) -> State:
        return {"paddle": [state.__getstate__() for state in paddle.get_rng_state()]}

    def _set_generators(self, generators: State) -> None:
        kind, states = _internals.GeneratorState, []
        for saved in generators["paddle"]:
            states.append(kind.__new__(kind))
            states[-1].__setstate__(saved)
        paddle.set_rng_state(states)

    def _seed(self) -> int:
        return int(_internals.cpu_generator().initial_seed())
