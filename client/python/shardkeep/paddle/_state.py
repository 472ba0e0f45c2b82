"""Reads and loads the optimizer's state in Paddle's own format."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy
import paddle

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._optimizers import Group, Kind, groups_of, option_of

_MASTERS, _SCHEDULER = "master_weights", "LR_Scheduler"
# This count is assumed once a beta's power has underflowed, when bias correction has no effect.
_MANY_UPDATES = 10**6


@dataclass
class _Entry:
    updates: int
    moments: list[Any]
    masters: Any = None

    def checksum(self) -> int:
        result = self.updates
        for values in (*self.moments, self.masters):
            result = result if values is None else zlib.crc32(values, result)
        return result


def _on_host(values: Any) -> Any:
    values = values.astype("float32").numpy() if isinstance(values, paddle.Tensor) else values
    return numpy.array(values, numpy.float32, order="C")


class State:
    """Holds loaded state until the next step, at which each worker takes its shard."""

    def __init__(
        self, native: _native.Model, manifest: Manifest, optimizer: Any, kind: Kind
    ) -> None:
        self._native = native
        self._manifest = manifest
        self._optimizer = optimizer
        self.kind = kind
        self.loaded: dict[int, _Entry] = {}
        earlier = optimizer.state_dict()
        if earlier.keys() - {_SCHEDULER}:
            self.set_state_dict(earlier)
        _internals.drop_state(optimizer)

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the whole state, on the host. It needs no other rank."""
        result: dict[str, Any] = {}
        histories, host = self._native.histories(), paddle.CPUPlace()
        for index, group in self._members():
            parameter = self._manifest.parameters[index]
            entry = self.loaded.get(index) or self._read(index, histories[index])
            prefix = parameter.name
            if entry.masters is not None:
                prefix += "_fp32_master_0"
                masters = self._tensor_of(index, entry.masters)
                masters.name = prefix
                result.setdefault(_MASTERS, {})[parameter.name] = masters
            for key, values in zip(self.kind.moments, entry.moments, strict=False):
                result[f"{prefix}_{key}_0"] = self._tensor_of(index, values)
            for key in self.kind.powers if entry.moments else ():
                power = [self._base(group, key) ** (entry.updates + 1)]
                name = f"{key}_pow_acc"
                result[f"{prefix}_{name}_0"] = paddle.to_tensor(power, "float32", host)
        if hasattr(rate := _internals.learning_rate_of(self._optimizer), "state_dict"):
            result[_SCHEDULER] = rate.state_dict()
        return result

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads the state. Every rank passes all of it."""
        others = _MASTERS, _SCHEDULER, "StructuredToParameterName@@"
        given = {key: value for key, value in state_dict.items() if key not in others}
        masters = state_dict.get(_MASTERS, {})
        loaded = {i: self._take(i, group, given, masters) for i, group in self._members()}
        for key in given:
            raise UsageError(
                f'the state has "{key}", which belongs to none of this optimizer\'s parameters. '
                "Paddle names them in the order of their making, so build the model first in the "
                "process, or under paddle.utils.unique_name.guard()."
            )
        rate = _internals.learning_rate_of(self._optimizer)
        if _SCHEDULER in state_dict and hasattr(rate, "set_state_dict"):
            rate.set_state_dict(state_dict[_SCHEDULER])
        self.loaded = loaded

    def send_changes(self) -> dict[int, int]:
        """Sends the loaded state, and returns a checksum of each parameter's."""
        for index, entry in self.loaded.items():
            history = _native.TensorHistory(self.kind.name, entry.updates, len(entry.moments))
            self._native.reset_state(index, history, True)
            arrays = *enumerate(entry.moments), (_native.MASTER_WEIGHTS, entry.masters)
            for array, values in arrays:
                if values is not None and values.size:
                    self._native.write_state(index, array, values.ctypes.data, values.size)
        return {index: entry.checksum() for index, entry in self.loaded.items()}

    def _tensor_of(self, index: int, values: Any) -> Any:
        tensor = paddle.to_tensor(values, "float32", paddle.CPUPlace())
        piece = self._manifest.pieces.get(index)
        return tensor if piece is None else piece.on_mesh(tensor)

    def _array_of(self, index: int, values: Any) -> Any:
        """Returns this rank's part of a moment or of the masters, if they have the right shape."""
        piece = self._manifest.pieces.get(index)
        if piece is not None and list(values.shape) == piece.whole_shape:
            given = values if isinstance(values, paddle.Tensor) else paddle.to_tensor(values)
            values = piece.cut_from(given)
        return _on_host(values)

    def _members(self) -> Iterator[tuple[int, Group]]:
        for group in groups_of(self._optimizer):
            for index in self._manifest.indices_of(group["params"]):
                yield index, group

    def _base(self, group: Group, key: str) -> float:
        return float(numpy.float32(float(option_of(self._optimizer, group, key))))

    def _read(self, index: int, history: _native.TensorHistory) -> _Entry:
        shape, dtype = self._manifest.layouts[index]

        def array(number: int) -> Any:
            values = numpy.empty(shape, numpy.float32)
            if values.size:
                self._native.read_state(index, number, values.ctypes.data, values.size)
            return values

        has_masters = history.updates and dtype != paddle.float32
        masters = array(_native.MASTER_WEIGHTS) if has_masters else None
        return _Entry(history.updates, list(map(array, range(history.moments))), masters)

    def _take(self, index: int, group: Group, given: dict[str, Any], masters: Any) -> _Entry:
        """Removes a parameter's state from what was given."""
        name, (shape, dtype) = self._manifest.parameters[index].name, self._manifest.layouts[index]

        def take(key: str) -> Any:
            return given.pop(f"{name}_{key}_0", given.pop(f"{name}_fp32_master_0_{key}_0", None))

        moments = [self._array_of(index, v) for v in map(take, self.kind.moments) if v is not None]
        stored = {key: take(f"{key}_pow_acc") for key in self.kind.powers}
        powers = {key: _on_host(value) for key, value in stored.items() if value is not None}
        entry = _Entry(0, moments)
        if name in masters and dtype != paddle.float32:
            entry.masters = self._array_of(index, masters[name])
        arrays = [values for values in (*moments, entry.masters) if values is not None]
        counted = len(powers) == (len(stored) if moments else 0)
        if not counted or any(list(values.shape) != shape for values in arrays):
            raise UsageError(
                f'the state of "{self._manifest.names[index]}" is not that of {self.kind.name} '
                f"for the shape {shape}. Use state that was saved for the same model and optimizer."
            )
        if moments and powers:
            base, power = max((self._base(group, key), p.item()) for key, p in powers.items())
            known = power > numpy.finfo(numpy.float32).tiny and 0 < base < 1
            entry.updates = round(math.log(power, base)) - 1 if known else _MANY_UPDATES
        elif arrays:
            entry.updates = 1
        return entry
