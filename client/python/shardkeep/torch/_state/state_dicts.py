"""Reads and loads state dicts in PyTorch's own format."""

import functools
from typing import Any

import torch
from torch import nn

from shardkeep.torch._meshes.dtensors import dtensor_like, local_of
from shardkeep.torch._state.optimizer import State
from shardkeep.torch._state.shards import HOST, Shards
from shardkeep.torch._state.streaming import LazyTensor, is_streaming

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

    def __init__(self, shards: Shards, optimizer: Any, state: State) -> None:
        self.shards = shards
        self._optimizer = optimizer
        self._state = state

    def adopt_assigned(self) -> None:
        """Takes over a mapping that was assigned to `optimizer.state`."""
        if self._optimizer.state is not self._state:
            self._state.replace(self._optimizer.state)
            self._optimizer.state = self._state

    def state_dict(self) -> Any:
        """Returns the whole state, on the host. It needs no other rank."""
        optimizer, streamed = self._optimizer, is_streaming()
        self.adopt_assigned()
        optimizer.state = self._state.export_lazily() if streamed else self._state.export()
        try:
            result = type(optimizer).state_dict(optimizer)
        finally:
            optimizer.state = self._state
        keyed = _parameters_by_key(result.get("param_groups", ()), optimizer.param_groups)
        for key, (parameter, _) in keyed.items():
            if (index := self.shards.manifest.indices.get(id(parameter))) is None:
                continue
            if not self.shards.has_masters(index, self._state.store.was_updated(parameter)):
                continue
            read = functools.partial(self.shards.masters_of, index)
            masters = LazyTensor(self.shards.layout(index), read) if streamed else None
            result.setdefault(_MASTERS, {})[key] = masters or dtensor_like(parameter, read())
        return result

    def load_state_dict(self, state_dict: Any) -> None:
        """Loads the state. Every rank passes all of it, and keeps its shard at the next step."""
        optimizer = self._optimizer
        entries: dict[Any, Any] = {}
        masters: dict[int, torch.Tensor] = {}

        def take(_: Any, given: Any) -> Any:
            keyed = _parameters_by_key(given["param_groups"], optimizer.param_groups)
            entries.update(
                {key: own for key, own in given["state"].items() if isinstance(key, str)}
            )
            for key, (parameter, group) in keyed.items():
                self._state.store.check_group(group)
                index = self.shards.manifest.indices.get(id(parameter))
                if entry := given["state"].get(key):
                    entries[parameter] = entry
                    if index is not None:
                        self._state.store.check(parameter, entry, group)
                saved = given.get(_MASTERS, {}).get(key)
                if index is not None and _is_master_of(self.shards, index, saved):
                    masters[index] = saved
            return {**given, "state": {}}

        def keep(_: Any) -> None:
            optimizer.state = self._state
            self._state.replace(entries)
            self.shards.loaded_masters |= masters

        with (
            optimizer.register_load_state_dict_pre_hook(take),
            optimizer.register_load_state_dict_post_hook(keep, prepend=True),
        ):
            type(optimizer).load_state_dict(optimizer, state_dict)


def load_masters(shards: Shards, own_prefix: str, state_dict: Any, prefix: str) -> None:
    """Runs as a model loads float32 weights, and keeps them unrounded as master weights.

    The model's names have `own_prefix` in the manifest, and `prefix` in the state dict.
    """
    for index, names in shards.manifest.names_under(own_prefix).items():
        values = state_dict.get(prefix + names[-1])
        if shards.manifest.parameters[index].requires_grad and _is_master_of(shards, index, values):
            shards.loaded_weights[index] = values
        elif values is not None:
            shards.loaded_weights.pop(index, None)


def weights_as_built(shards: Shards, model: nn.Module) -> dict[str, Any]:
    """Returns the model's state on the host, with cast weights back in float32."""
    result = model.state_dict(keep_vars=True)
    found: dict[int, torch.Tensor | None] = {}  # Tied weights are stored only once.
    for name, value in result.items():
        if not isinstance(value, torch.Tensor):
            continue
        if id(value) not in found:
            index = shards.manifest.indices.get(id(value))
            found[id(value)] = (
                shards.masters_of(index)
                if index is not None and index in shards.manifest.cast
                else local_of(value).detach().to(HOST, copy=True)
            )
        result[name] = found[id(value)]
    return result


def _is_master_of(shards: Shards, index: int, values: Any) -> bool:
    layout, shape = shards.manifest.layouts[index], shards.manifest.parameters[index].shape
    fits = isinstance(values, torch.Tensor) and values.shape == shape
    return (
        fits and values.dtype == torch.float32 and layout.dtype in (torch.bfloat16, torch.float16)
    )
