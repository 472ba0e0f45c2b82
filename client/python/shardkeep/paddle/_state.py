"""Reads and loads the optimizer's state in Paddle's own format."""

import math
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
        self._kind = kind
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
                masters = paddle.to_tensor(entry.masters, place=host)
                masters.name = prefix
                result.setdefault(_MASTERS, {})[parameter.name] = masters
            values = dict(zip(self._kind.moments, entry.moments, strict=False))
            for key in self._kind.powers if values else ():
                values[f"{key}_pow_acc"] = [self._base(group, key) ** (entry.updates + 1)]
            for key, value in values.items():
                result[f"{prefix}_{key}_0"] = paddle.to_tensor(value, "float32", host)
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

    def send_changes(self) -> None:
        for index, entry in self.loaded.items():
            history = _native.TensorHistory(self._kind.name, entry.updates, len(entry.moments))
            self._native.reset_state(index, history, True)
            arrays = *enumerate(entry.moments), (_native.MASTER_WEIGHTS, entry.masters)
            for array, values in arrays:
                if values is not None:
                    self._native.write_state(index, array, values.ctypes.data, values.size)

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
            self._native.read_state(index, number, values.ctypes.data, values.size)
            return values

        has_masters = history.updates and dtype != paddle.float32
        masters = array(_native.MASTER_WEIGHTS) if has_masters else None
        return _Entry(history.updates, list(map(array, range(history.moments))), masters)

    def _take(self, index: int, group: Group, given: dict[str, Any], masters: Any) -> _Entry:
        """Removes a parameter's state from what was given."""
        name, (shape, dtype) = self._manifest.parameters[index].name, self._manifest.layouts[index]

        def take(key: str) -> Any:
            value = given.pop(f"{name}_{key}_0", given.pop(f"{name}_fp32_master_0_{key}_0", None))
            return None if value is None else _on_host(value)

        moments = [values for values in map(take, self._kind.moments) if values is not None]
        powers = {key: take(f"{key}_pow_acc") for key in self._kind.powers}
        entry = _Entry(0, moments)
        if name in masters and dtype != paddle.float32:
            entry.masters = _on_host(masters[name])
        arrays = [values for values in (*moments, entry.masters) if values is not None]
        counted = all((power is None) == (not moments) for power in powers.values())
        if not counted or any(list(values.shape) != shape for values in arrays):
            raise UsageError(
                f'the state of "{self._manifest.names[index]}" is not that of {self._kind.name} '
                f"for the shape {shape}. Use state that was saved for the same model and optimizer."
            )
        if moments and powers:
            base, power = max((self._base(group, key), p.item()) for key, p in powers.items())
            known = power > numpy.finfo(numpy.float32).tiny and 0 < base < 1
            entry.updates = round(math.log(power, base)) - 1 if known else _MANY_UPDATES
        elif arrays:
            entry.updates = 1
        return entry
