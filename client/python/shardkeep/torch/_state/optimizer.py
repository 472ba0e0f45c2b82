"""Implements `optimizer.state` for a sharded optimizer.

An entry is read from the workers when it is first asked for. Whatever has been done to it by the
next step is written back then, since until that step other ranks may be reading too.
"""

import collections
import itertools
import weakref
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._meshes.dtensors import dtensor_like, local_of, piece_like
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import Group, Kind
from shardkeep.torch._stage3.copies import laid_out

HOST = torch.device("cpu")


class _Entry(dict[str, Any]):
    """Holds state that was read from the workers. Unlike a dict, it allows weak references."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def check_entry(kind: Kind, group: Group, name: str, shape: torch.Size, entry: Any) -> list[str]:
    """Returns the keys of the entry's moments, in the workers' order."""
    keys = kind.moments_for(group)
    found = list(itertools.takewhile(lambda key: entry.get(key) is not None, keys))
    whole = {key for key, value in entry.items() if key in keys and value is not None} == {*found}
    if not whole or (kind.counts_steps and ("step" in entry) != bool(found)):
        raise UsageError(
            f'the state of "{name}" has {sorted(entry)}, but {kind.name} keeps {keys}. Use state '
            "that the same kind of optimizer has saved."
        )
    for key in found:
        if not isinstance(entry[key], torch.Tensor) or entry[key].shape != shape:
            raise UsageError(
                f'"{key}" in the state of "{name}" is not a tensor of shape {list(shape)}. Use '
                "state that was saved for the same parameters, in the same order."
            )
    return found


class State(MutableMapping[torch.Tensor, dict[str, Any]]):
    """Behaves like the `defaultdict` that it replaces. Moments are always float32."""

    def __init__(
        self, native: _native.Model, manifest: Manifest, optimizer: Any, kind: Kind
    ) -> None:
        # These master weights, from the optimizer's and the model's loads, are not yet sent.
        self.loaded_masters: dict[int, torch.Tensor] = {}
        self.loaded_weights: dict[int, torch.Tensor] = {}
        self._native = native
        self._manifest = manifest
        self._optimizer = optimizer
        self._kind = kind
        self._entries: dict[int, dict[str, Any] | None] = {}  # None marks a deleted entry.
        self._extras: dict[int, dict[str, Any]] = {}  # The user has added these keys.
        self._loaded = False
        self._histories: list[_native.TensorHistory] | None = None
        self._groups: dict[int, Group] = {}
        # Adagrad creates its entries at construction, but the workers only at the first update.
        self._eager: set[int] = set()
        new = {p for p, entry in optimizer.state.items() if self._is_new(entry)}
        self.replace({p: entry for p, entry in optimizer.state.items() if entry and p not in new})
        self._eager.update(manifest.indices_of(new))

    def __getitem__(self, parameter: torch.Tensor) -> dict[str, Any]:
        index = self.index_of(parameter)
        if self._entries.get(index) is None:
            deleted = index in self._entries
            self._entries[index] = _Entry({} if deleted else self._read(index, parameter.device))
        return self._entries[index]  # type: ignore[return-value]

    def __setitem__(self, parameter: torch.Tensor, entry: dict[str, Any]) -> None:
        self._entries[self.index_of(parameter)] = entry

    def __delitem__(self, parameter: torch.Tensor) -> None:
        if parameter not in self:
            raise KeyError(parameter)
        self._entries[self.index_of(parameter)] = None

    def __contains__(self, parameter: object) -> bool:
        index = self._manifest.indices.get(id(parameter))
        return index is not None and self._has(index)

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([p for index, p in enumerate(self._manifest.parameters) if self._has(index)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.defaultdict, (dict,), None, None, iter(self.snapshot().items())

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def clear(self) -> None:
        self._entries = dict.fromkeys(self._manifest.indices_of(self))

    def snapshot(self) -> dict[torch.Tensor, dict[str, Any]]:
        """Returns copies of all entries on the host. Changes to them have no effect."""
        pairs = zip(self, self._manifest.indices_of(self), strict=True)
        return {
            parameter: {
                key: value.to(HOST, copy=True) if isinstance(value, torch.Tensor) else value
                for key, value in (self._entries[index] or {}).items()
            }
            if index in self._entries
            else self._read(index, HOST)
            for parameter, index in pairs
        }

    def masters_of(self, index: int) -> torch.Tensor | None:
        """Returns a half-precision parameter's unrounded piece, if the workers keep one."""
        parameter = self._manifest.parameters[index]
        if index in (loaded := self.loaded_masters | self.loaded_weights):
            masters = piece_like(parameter, loaded[index]).to(HOST, torch.float32)
        elif parameter.dtype != torch.float32 and (
            self._history(index).updates or index in self._manifest.cast
        ):
            masters = self._read_array(index, _native.MASTER_WEIGHTS)
        else:
            return None
        # Where a weight has been written since, the workers will drop its master too.
        weights = self._manifest.pieces[index].detach().to(HOST)
        return torch.where(masters.to(weights.dtype) == weights, masters, weights.float())

    def replace(self, entries: Mapping[Any, dict[str, Any]]) -> None:
        """Replaces all entries. Every rank must do this before the same step."""
        indices = self._manifest.indices_of(entries)
        self.clear()
        self._entries.update(zip(indices, map(dict, entries.values()), strict=True))
        self._loaded = bool(self._entries)

    def begin_step(self) -> None:
        self._groups.clear()
        keys = {index: self._keys_of(index, entry or {}) for index, entry in self._entries.items()}
        for index, entry in self._entries.items():
            if self._loaded or index not in self._eager or not self._is_new(entry or {}):
                self._write(index, entry or {}, keys[index])
        for index, masters in (self.loaded_masters | self.loaded_weights).items():
            self._write_array(index, _native.MASTER_WEIGHTS, masters)

    @property
    def keeps_any(self) -> bool:
        return bool(self._entries or self.loaded_masters or self.loaded_weights)

    def end_step(self) -> None:
        """Refreshes the entries and the tensors that somebody still holds."""
        self._histories, self._loaded = None, False
        self.loaded_masters, self.loaded_weights = {}, {}
        traces = {
            index: (
                weakref.ref(entry),
                weakref.WeakValueDictionary({k: v for k, v in entry.items() if torch.is_tensor(v)}),
            )
            for index, entry in self._entries.items()
            if isinstance(entry, _Entry)
        }
        self._entries = {}
        for index, (reference, tensors) in traces.items():
            entry = reference()
            if entry is not None or tensors:
                self._entries[index] = entry = _Entry() if entry is None else entry
                device = self._manifest.parameters[index].device
                for key, value in self._read(index, device).items():
                    entry[key] = tensors[key].copy_(value) if key in tensors else value

    def index_of(self, parameter: torch.Tensor) -> int:
        return self._manifest.indices_of([parameter])[0]

    def _is_new(self, entry: dict[str, Any]) -> bool:
        if self._kind.name != "adagrad" or entry.keys() != {"step", "sum"}:
            return False
        sums = local_of(entry["sum"])
        initial = self._optimizer.defaults["initial_accumulator_value"]
        return bool(sums.is_meta or (entry["step"] == 0 and (sums == initial).all()))

    def _history(self, index: int) -> _native.TensorHistory:
        if self._histories is None:
            self._histories = self._native.histories()
        return self._histories[index]

    def _group_of(self, index: int) -> Group:
        if index not in self._groups:
            indices = self._manifest.indices
            groups = self._optimizer.param_groups
            self._groups = {indices.get(id(p), -1): g for g in groups for p in g["params"]}
        return self._groups.get(index, self._optimizer.defaults)

    def _has(self, index: int) -> bool:
        if index in self._entries:
            return self._entries[index] is not None
        return index in self._eager or index in self._extras or self._history(index).moments > 0

    def _keys_of(self, index: int, entry: dict[str, Any]) -> list[str]:
        name, shape = self._manifest.names[index], self._manifest.parameters[index].shape
        return check_entry(self._kind, self._group_of(index), name, shape, entry)

    def _read(self, index: int, device: torch.device) -> dict[str, Any]:
        history, parameter = self._history(index), self._manifest.parameters[index]
        entry: dict[str, Any] = {}
        if self._kind.counts_steps and (history.moments or index in self._eager):
            entry["step"] = torch.tensor(history.updates, dtype=torch.float32, device=HOST)
        keys = self._kind.moments_for(self._group_of(index))
        for array, key in enumerate(keys[: history.moments]):
            entry[key] = dtensor_like(parameter, self._read_array(index, array).to(device))
        if index in self._eager and not history.moments:
            initial = self._optimizer.defaults["initial_accumulator_value"]
            sums = torch.full_like(self._layout(index), initial, device=device)
            entry["sum"] = dtensor_like(parameter, sums)
        return entry | self._extras.get(index, {})

    def _write(self, index: int, entry: dict[str, Any], keys: list[str]) -> None:
        counted = self._kind.counts_steps
        updates = int(entry.get("step", 0)) if counted else self._history(index).updates
        name = self._kind.name_for(self._group_of(index))
        history = _native.TensorHistory(name, updates, len(keys))
        self._native.reset_state(index, history, self._loaded)
        for array, key in enumerate(keys):
            self._write_array(index, array, entry[key])
        own = {*self._kind.moments, *["step"] * counted}
        self._extras.pop(index, None)
        if extras := {key: value for key, value in entry.items() if key not in own}:
            self._extras[index] = extras
        self._eager.discard(index)

    def _layout(self, index: int) -> torch.Tensor:
        return torch.empty_like(self._manifest.layouts[index], dtype=torch.float32)

    def _read_array(self, index: int, array: int) -> torch.Tensor:
        values = torch.empty_like(self._layout(index), device=HOST)
        self._native.read_state(index, array, values.data_ptr(), values.numel())
        return values

    def _write_array(self, index: int, array: int, values: torch.Tensor) -> None:
        values = piece_like(self._manifest.parameters[index], values.detach())
        values = laid_out(values, self._layout(index), HOST)
        self._native.write_state(index, array, values.data_ptr(), values.numel())
