"""Converts between the entries of `optimizer.state` and what the workers keep."""

import itertools
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._meshes.dtensors import dtensor_like, local_of
from shardkeep.torch._optimizers.encoding import Entry
from shardkeep.torch._optimizers.runner import Runner, alike
from shardkeep.torch._spec.manifest import StateTensor
from shardkeep.torch._spec.optimizers import Group, Kind
from shardkeep.torch._state.shards import HOST, Shards

IN_TRAINERS = "trainers"  # The workers have this name for any optimizer that they do not run.


def _check_entry(kind: Kind, group: Group, name: str, shape: torch.Size, entry: Any) -> list[str]:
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


class MomentStore:
    """Holds the state of an optimizer that the workers implement. Moments are always float32."""

    def __init__(self, shards: Shards, optimizer: Any, kind: Kind) -> None:
        self.shards = shards
        self._optimizer = optimizer
        self._kind = kind
        # In these three, the keys are the ids of parameters.
        self.extras: dict[int, Entry] = {}  # The user has added these keys.
        self._groups: dict[int, Group] = {}
        # Adagrad creates its entries at construction, but the workers only at the first update.
        self._eager = {id(p) for p, entry in optimizer.state.items() if self._is_new(entry)}

    def outline(self, parameter: torch.Tensor) -> Entry:
        """Returns the entry with meta tensors for its moments."""
        return self.read(parameter, torch.device("meta"))

    def is_implied(self, parameter: torch.Tensor, entry: Entry) -> bool:
        """Returns whether the workers would start from this entry without being sent it."""
        return id(parameter) in self._eager and self._is_new(entry)

    def has(self, parameter: torch.Tensor) -> bool:
        known = id(parameter) in self._eager or id(parameter) in self.extras
        return known or self._history(parameter).moments > 0

    def was_updated(self, parameter: torch.Tensor) -> bool:
        return self._history(parameter).updates > 0

    def forget_groups(self) -> None:
        self._groups.clear()

    def check_group(self, group: Group) -> None:
        if lacking := [option for option in self._kind.options if option not in group]:
            raise UsageError(
                f"the saved groups lack {lacking[0]}, and so are not {self._kind.name}'s. Use "
                "state that the same kind of optimizer has saved."
            )

    def check(self, parameter: torch.Tensor, entry: Entry, group: Group | None = None) -> list[str]:
        name = self.shards.manifest.names[self._index(parameter)]
        group = group or self._group_of(parameter)
        return _check_entry(self._kind, group, name, parameter.shape, entry)

    def read(self, parameter: torch.Tensor, device: torch.device) -> Entry:
        history, eager = self._history(parameter), id(parameter) in self._eager
        entry: Entry = {}
        if self._kind.counts_steps and (history.moments or eager):
            entry["step"] = torch.tensor(history.updates, dtype=torch.float32, device=HOST)
        keys = self._kind.moments_for(self._group_of(parameter))
        for array, key in enumerate(keys[: history.moments]):
            index, is_meta = self._index(parameter), device.type == "meta"
            values = self.shards.layout(index) if is_meta else self.shards.read(index, array)
            entry[key] = dtensor_like(parameter, values.to(device))
        if eager and not history.moments:
            initial = self._optimizer.defaults["initial_accumulator_value"]
            layout = self.shards.layout(self._index(parameter))
            entry["sum"] = dtensor_like(parameter, torch.full_like(layout, initial, device=device))
        return entry | self.extras.get(id(parameter), {})

    def write(self, parameter: torch.Tensor, entry: Entry, on_all_ranks: bool) -> None:
        index, keys = self._index(parameter), self.check(parameter, entry)
        counted = self._kind.counts_steps
        updates = int(entry.get("step", 0)) if counted else self._history(parameter).updates
        name = self._kind.name_for(self._group_of(parameter))
        history = _native.TensorHistory(name, updates, len(keys))
        self.shards.native.reset_state(index, history, on_all_ranks)
        for array, key in enumerate(keys):
            self.shards.write(index, array, entry[key])
        self.extras.pop(id(parameter), None)
        if extras := self.extras_in(entry):
            self.extras[id(parameter)] = extras
        self._eager.discard(id(parameter))

    def extras_in(self, entry: Entry) -> Entry:
        """Returns the part of an entry that the workers do not keep."""
        own = {*self._kind.moments, *["step"] * self._kind.counts_steps}
        return {key: value for key, value in entry.items() if key not in own}

    def _is_new(self, entry: Entry) -> bool:
        if self._kind.name != "adagrad" or entry.keys() != {"step", "sum"}:
            return False
        sums = local_of(entry["sum"])
        initial = self._optimizer.defaults["initial_accumulator_value"]
        return bool(sums.is_meta or (entry["step"] == 0 and (sums == initial).all()))

    def _index(self, parameter: torch.Tensor) -> int:
        return self.shards.manifest.indices[id(parameter)]

    def _history(self, parameter: torch.Tensor) -> _native.TensorHistory:
        index = self.shards.manifest.indices.get(id(parameter))
        return _native.TensorHistory("", 0, 0) if index is None else self.shards.history(index)

    def _group_of(self, parameter: torch.Tensor) -> Group:
        if id(parameter) not in self._groups:
            self._groups = {id(p): g for g in self._optimizer.param_groups for p in g["params"]}
        return self._groups.get(id(parameter), self._optimizer.defaults)


class EncodedStore:
    """Holds the state of an optimizer that runs in the trainers: a row of bytes a parameter."""

    def __init__(self, shards: Shards, runner: Runner) -> None:
        self.shards = shards
        self._runner = runner

    def tensor_of(self, parameter: torch.Tensor) -> StateTensor | None:
        return self.shards.manifest.states.get((id(self._runner.optimizer), id(parameter)))

    def is_implied(self, parameter: torch.Tensor, entry: Entry) -> bool:
        return self.tensor_of(parameter) is None and not parameter.requires_grad

    def has(self, parameter: torch.Tensor) -> bool:
        return self.was_updated(parameter) or bool(self._runner.flags_of(parameter))

    def was_updated(self, parameter: torch.Tensor) -> bool:
        tensor = self.tensor_of(parameter)
        return tensor is not None and self.shards.history(tensor.place).updates > 0

    def forget_groups(self) -> None:
        pass

    def check_group(self, group: Group) -> None:
        pass

    def check(self, parameter: torch.Tensor, entry: Entry, group: Group | None = None) -> None:
        tensor = self.tensor_of(parameter)
        if tensor is not None:
            self._runner.encoding.check(tensor.name, _widened(parameter, entry), tensor.size)

    def read(self, parameter: torch.Tensor, device: torch.device) -> Entry:
        if (tensor := self.tensor_of(parameter)) is None or not self.was_updated(parameter):
            return self._runner.flags_of(parameter)
        row = torch.empty(tensor.size, dtype=torch.uint8, device=HOST)
        self.shards.native.read_state_bytes(tensor.place, row.data_ptr(), tensor.size)
        return self._runner.encoding.decode(row.to(device))

    def outline(self, parameter: torch.Tensor) -> Entry:
        return self.read(parameter, HOST)  # Only its bytes say what an entry has.

    def encode(self, parameter: torch.Tensor, entry: Entry) -> torch.Tensor:
        tensor = self.tensor_of(parameter)
        assert tensor is not None
        row = torch.zeros(tensor.size, dtype=torch.uint8, device=HOST)
        return self._runner.encoding.encode(tensor.name, _widened(parameter, entry), row, HOST)

    def write(self, parameter: torch.Tensor, entry: Entry, on_all_ranks: bool) -> None:
        if (tensor := self.tensor_of(parameter)) is None:
            return
        row, native = self.encode(parameter, entry), self.shards.native
        # One rank alone may write back what it has read, which must leave the count as it is.
        is_new = alike(dict(entry), self._runner.flags_of(parameter))
        updates = self.shards.history(tensor.place).updates
        updates = (0 if on_all_ranks else updates) if is_new else max(updates, 1)
        native.reset_state(
            tensor.place, _native.TensorHistory(IN_TRAINERS, updates, 0), on_all_ranks
        )
        native.write_state_bytes(tensor.place, row.data_ptr(), tensor.size)


def _widened(parameter: torch.Tensor, entry: Entry) -> Entry:
    """The optimizer runs on float32 masters, also if its state is from half-precision weights."""
    return {
        key: value.float()
        if type(value) is torch.Tensor and value.dtype == parameter.dtype
        else value
        for key, value in entry.items()
    }


Store = MomentStore | EncodedStore
