"""Updates the parameters of an optimizer that the workers do not implement.

Each tensor goes whole to one trainer, with its averaged gradient and its state. That trainer runs
the optimizer's own code, and returns the results to the owners. It keeps nothing between steps.
"""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardkeep import _native
from shardkeep._native import TensorArray
from shardkeep.torch._optimizers.runner import Counters, Item, Runner
from shardkeep.torch._optimizers.waves import share_out
from shardkeep.torch._sharding import Sharding
from shardkeep.torch._stage3.copies import laid_out
from shardkeep.torch._state.optimizer import State
from shardkeep.torch._state.shards import Shards, unrounded
from shardkeep.torch._state.stores import IN_TRAINERS, EncodedStore

# The elements that a trainer holds at once. A CPU gains from reusing little memory.
_BUDGET_ON_CPU = 1 << 21
_BUDGET_ON_GPU = 1 << 27

Key = tuple[int, TensorArray]  # It names one array of one tensor of the manifest.


def _numbers_in(group: Mapping[str, Any]) -> dict[str, float]:
    """Returns the options that the ranks compare."""
    found = {}
    for key, value in group.items():
        for place, item in enumerate(value) if isinstance(value, tuple) else [("", value)]:
            if isinstance(item, numbers.Real) or (torch.is_tensor(item) and item.ndim == 0):
                found[f"{key}{place}"] = float(item)
    return found


class TrainerUpdate:
    """Takes one step. All ranks run it, once they have sent their changes."""

    def __init__(
        self,
        sharding: Sharding,
        shards: Shards,
        runner: Runner,
        state: State,
        is_discarded: Callable[[], bool],
    ) -> None:
        assert isinstance(state.store, EncodedStore)
        self._sharding, self._shards, self._runner = sharding, shards, runner
        self._state, self._store, self._is_discarded = state, state.store, is_discarded
        self._native, self._manifest = sharding.native, sharding.manifest
        self._stream = sharding.stream
        # This asks the other ranks, of whose gradients one without a backward pass knows nothing.
        norms = self._native.gradient_norms(range(len(self._manifest.parameters)))
        self._with_gradients = set(self._native.tensors_with_gradients())
        self._groups = [
            [index for index in self._manifest.indices_of(group["params"]) if self._moves(index)]
            for group in runner.optimizer.param_groups
        ]
        self._indices = [index for group in self._groups for index in group]
        self._norms = {index: norms[index] for index in self._indices}
        has_parts = sharding.gradients.averages.has_parts
        self._overflowed = not all(map(math.isfinite, self._norms.values())) or (
            has_parts and self._native.has_overflowed()
        )

    def run(self) -> list[_native.ParameterGroup]:
        """Returns the groups by which a step commits the results."""
        if self._overflowed:
            return [_native.ParameterGroup(IN_TRAINERS, {"overflow": 1}, [])]
        sizes = {index: self._manifest.layouts[index].numel() for index in self._indices}
        budget = _BUDGET_ON_CPU if self._stream.device.type == "cpu" else _BUDGET_ON_GPU
        pairs = zip(self._runner.optimizer.param_groups, self._groups, strict=True)
        claims = [_native.ParameterGroup(IN_TRAINERS, _numbers_in(g), own) for g, own in pairs]
        counters = Counters([])
        for wave in share_out(sizes, self._native.members(), budget):
            arrays = self._gather(wave, claims)
            if self._is_discarded():
                return []
            counters, claims = self._update(wave, arrays), []
            self._scatter(wave, arrays)
        self._runner.adopt(counters)
        states = [self._row_of(index)[0] for index in self._indices]
        return [_native.ParameterGroup(IN_TRAINERS, {}, sorted(self._indices + states))]

    def _moves(self, index: int) -> bool:
        parameter = self._manifest.parameters[index]
        anyway = self._runner.moves_without_gradient and parameter.requires_grad
        return parameter.numel() > 0 and (index in self._with_gradients or anyway)

    def _row_of(self, index: int) -> Key:
        tensor = self._store.tensor_of(self._manifest.parameters[index])
        assert tensor is not None
        return tensor.place, TensorArray.WEIGHTS

    def _result_of(self, index: int) -> Key:
        is_half = self._manifest.layouts[index].dtype != torch.float32
        return index, TensorArray.MASTERS if is_half else TensorArray.WEIGHTS

    def _inputs_of(self, index: int) -> dict[Key, torch.Tensor]:
        """Returns the layouts of the arrays that must be gathered."""
        layout, floats = self._manifest.layouts[index], self._shards.layout(index)
        tensor = self._store.tensor_of(self._manifest.parameters[index])
        assert tensor is not None
        inputs = {self._row_of(index): torch.empty(tensor.size, dtype=torch.uint8, device="meta")}
        if index in self._with_gradients:
            inputs[index, TensorArray.GRADIENT] = floats
        if layout.dtype != torch.float32:
            inputs[index, TensorArray.MASTERS] = floats
        if index not in self._sharding.weights.views:
            inputs[index, TensorArray.WEIGHTS] = layout
        return inputs

    def _gather(
        self, wave: Mapping[int, int], claims: list[_native.ParameterGroup]
    ) -> dict[Key, torch.Tensor]:
        own, arrays, moves = self._native.member(), {}, []
        for index, member in wave.items():
            for key, layout in self._inputs_of(index).items():
                if member == own:
                    arrays[key] = self._stream.empty_like(layout)
                moves.append((member, *key, arrays[key].data_ptr() if member == own else 0))
        self._native.gather_to_trainers(moves, claims)
        for array in arrays.values():
            self._stream.share_with_current(array)
        return arrays

    def _item_of(self, index: int, arrays: dict[Key, torch.Tensor]) -> Item:
        """What this trainer has changed since the last commit takes the place of the owners'."""
        parameter, device = self._manifest.parameters[index], self._stream.device
        weights = self._sharding.weights.views.get(index, self._sharding.copies.kept(index))
        gathered = weights is None
        weights = arrays[index, TensorArray.WEIGHTS] if weights is None else weights
        if weights.dtype == torch.float32:
            values = weights if gathered else weights.clone()
        else:
            masters = self._shards.pending_masters().get(index, arrays[index, TensorArray.MASTERS])
            values = unrounded(weights, masters.to(device))
        if (pending := self._state.pending(parameter)) is not None:
            arrays[self._row_of(index)].copy_(self._store.encode(parameter, pending))
        entry = self._runner.encoding.decode(arrays[self._row_of(index)])
        gradient = arrays.pop((index, TensorArray.GRADIENT), None)
        return Item(parameter, values, gradient, entry or self._runner.flags_of(parameter))

    def _update(self, wave: Mapping[int, int], arrays: dict[Key, torch.Tensor]) -> Counters:
        """Replaces the inputs in `arrays` by the results."""
        member, device = self._native.member(), self._stream.device
        items = {index: self._item_of(index, arrays) for index in wave if wave[index] == member}
        absent = [
            [(self._manifest.parameters[i], self._norms[i]) for i in group if i not in items]
            for group in (self._groups if self._runner.needs_stand_ins else ())
        ]
        given = [*items.values(), *self._runner.stand_ins(absent, device)]
        counters = self._runner.run(given) if given else Counters([])
        for index, item in items.items():
            name, key = f"state of {self._manifest.names[index]}", self._row_of(index)
            arrays[key] = self._runner.encoding.encode(name, item.entry, arrays[key], device)
            arrays[self._result_of(index)] = laid_out(
                item.values, self._shards.layout(index), device
            )
        return counters

    def _scatter(self, wave: Mapping[int, int], arrays: Mapping[Key, torch.Tensor]) -> None:
        own, moves = self._native.member(), []
        for index, member in wave.items():
            for key in (self._result_of(index), self._row_of(index)):
                if member == own:
                    self._stream.wait_for_current(arrays[key])
                moves.append((member, *key, arrays[key].data_ptr() if member == own else 0))
        self._native.scatter_from_trainers(moves)
