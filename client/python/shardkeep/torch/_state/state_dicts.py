"""Reads and loads state dicts in PyTorch's own format."""

from typing import Any

import torch
from torch import nn

from shardkeep.errors import UsageError
from shardkeep.torch._meshes.dtensors import dtensor_like, local_of
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import Kind
from shardkeep.torch._state.optimizer import HOST, State, check_entry

# This key stands beside "state" and "param_groups". A plain optimizer ignores it.
_MASTERS = "master_weights"


def _parameters_by_key(saved_groups: Any, groups: Any) -> dict[Any, tuple[torch.Tensor, Any]]:
    """Maps saved keys to parameters and saved groups. PyTorch refuses mismatched groups later."""
    return {
        key: (parameter, saved)
        for saved, group in zip(saved_groups, groups, strict=False)
        for key, parameter in zip(saved["params"], group["params"], strict=False)
    }


class StateDicts:
    """Replaces PyTorch's loading, which would give all moments the parameters' device and dtype."""

    def __init__(self, manifest: Manifest, optimizer: Any, kind: Kind, state: State) -> None:
        self._manifest = manifest
        self._optimizer = optimizer
        self._kind = kind
        self._state = state

    def adopt_assigned(self) -> None:
        """Takes over a mapping that was assigned to `optimizer.state`."""
        if self._optimizer.state is not self._state:
            self._state.replace(self._optimizer.state)
            self._optimizer.state = self._state

    def state_dict(self) -> Any:
        """Returns a copy of the whole state, on the host. It needs no other rank."""
        optimizer = self._optimizer
        self.adopt_assigned()
        optimizer.state = self._state.snapshot()
        try:
            result = type(optimizer).state_dict(optimizer)
        finally:
            optimizer.state = self._state
        keyed = _parameters_by_key(result.get("param_groups", ()), optimizer.param_groups)
        for key, (parameter, _) in keyed.items():
            if (masters := self._state.masters_of(self._state.index_of(parameter))) is not None:
                result.setdefault(_MASTERS, {})[key] = dtensor_like(parameter, masters)
        return result

    def load_state_dict(self, state_dict: Any) -> None:
        """Loads the state. Every rank passes all of it, and keeps its shard at the next step."""
        optimizer = self._optimizer
        entries: dict[torch.Tensor, dict[str, Any]] = {}
        masters: dict[int, torch.Tensor] = {}

        def take(_: Any, given: Any) -> Any:
            keyed = _parameters_by_key(given["param_groups"], optimizer.param_groups)
            for key, (parameter, group) in keyed.items():
                index = self._state.index_of(parameter)
                if lacking := [option for option in self._kind.options if option not in group]:
                    raise UsageError(
                        f"the saved groups lack {lacking[0]}, and so are not {self._kind.name}'s. "
                        "Use state that the same kind of optimizer has saved."
                    )
                if entry := given["state"].get(key):
                    name = self._manifest.names[index]
                    check_entry(self._kind, group, name, parameter.shape, entry)
                    entries[parameter] = entry
                saved = given.get(_MASTERS, {}).get(key)
                if self._is_master_of(index, saved):
                    masters[index] = saved
            return {**given, "state": {}}

        def keep(_: Any) -> None:
            optimizer.state = self._state
            self._state.replace(entries)
            self._state.loaded_masters = masters

        with (
            optimizer.register_load_state_dict_pre_hook(take),
            optimizer.register_load_state_dict_post_hook(keep, prepend=True),
        ):
            type(optimizer).load_state_dict(optimizer, state_dict)

    def load_masters(self, model: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
        """Runs as the model loads float32 weights, and keeps them unrounded as master weights."""
        for index, names in enumerate(self._manifest.all_names):
            values = state_dict.get(prefix + names[-1])
            if self._manifest.parameters[index].requires_grad and self._is_master_of(index, values):
                self._state.loaded_weights[index] = values
            elif values is not None:
                self._state.loaded_weights.pop(index, None)

    def weights_as_built(self, model: nn.Module) -> dict[str, Any]:
        """Returns the model's state on the host, with cast weights back in float32."""
        result = model.state_dict(keep_vars=True)
        found: dict[int, torch.Tensor | None] = {}  # Tied weights are stored only once.
        for name, value in result.items():
            if not isinstance(value, torch.Tensor):
                continue
            if id(value) not in found:
                index = self._manifest.indices.get(id(value))
                found[id(value)] = (
                    self._state.masters_of(index)
                    if index is not None and index in self._manifest.cast
                    else local_of(value).detach().to(HOST, copy=True)
                )
            result[name] = found[id(value)]
        return result

    def _is_master_of(self, index: int, values: Any) -> bool:
        layout, shape = self._manifest.layouts[index], self._manifest.parameters[index].shape
        fits = isinstance(values, torch.Tensor) and values.shape == shape
        return fits and values.dtype == torch.float32 != layout.dtype
