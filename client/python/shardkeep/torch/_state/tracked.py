"""Reads and restores the parts of the tracked state that are specific to PyTorch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from shardkeep.core.options import Options
from shardkeep.core.private import patch
from shardkeep.core.tracking import tracked as neutral
from shardkeep.core.tracking.fitting import OPTIMIZER
from shardkeep.core.tracking.schedules import construct
from shardkeep.core.tracking.stages import State
from shardkeep.packing import Named
from shardkeep.torch import _internals
from shardkeep.torch._runtime.names import namer_for
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._state.buffers import Buffers

_MEMBERSHIP = ("params", "param_names", OPTIMIZER)

# Three of the schedulers do not call the constructor of their base class.
for kind in ("LRScheduler", "ReduceLROnPlateau", "SequentialLR", "ChainedScheduler"):
    patch(f"torch.optim.lr_scheduler:{kind}.__init__", construct)
patch("torch.amp:GradScaler.__init__", construct)


def _has_extra_state(module: torch.nn.Module) -> bool:
    kind, base = type(module), torch.nn.Module
    gets = kind.get_extra_state is not base.get_extra_state
    return gets and kind.set_extra_state is not base.set_extra_state


class Counting(Protocol):
    """Has the state of the optimizers that is neither in their groups nor in the workers."""

    def read_counters(self) -> list[State]: ...
    def restore_counters(self, counters: Sequence[State]) -> None: ...


class Tracked(neutral.Tracked):
    framework = "torch"
    scaler_class = torch.amp.GradScaler

    def __init__(
        self,
        options: Options,
        manifest: Manifest,
        counting: Counting,
        device: torch.device,
    ) -> None:
        self._model = options.model
        self._manifest = manifest
        self._counting = counting
        self._device = device
        # This returns the model's parameters that the workers do not hold.
        self.strangers: Callable[[], dict[str, torch.Tensor]] = dict
        self.renamed: Callable[[], list[str]] = list
        super().__init__(options, Buffers(options.model, manifest.indices))

    def follow_manifest(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._buffers = Buffers(self._model, manifest.indices)
        self.begin_anew()

    def weights_have_changed(self) -> None:
        torch.autograd.graph.increment_version(self._manifest.parameters)

    def restore_structure(self, state: Mapping[str, Any]) -> None:
        parameters = self._manifest.parameters
        for parameter, trainable in zip(parameters, state["trainable"], strict=True):
            parameter.requires_grad_(bool(trainable))
        by_name = dict(zip(self._manifest.names, parameters, strict=True))
        for number, optimizer in enumerate(self._optimizers):
            groups = optimizer.param_groups
            own = [saved for saved in state["groups"] if saved.get(OPTIMIZER, 0) == number]
            del groups[len(own) :]
            groups.extend({} for _ in own[len(groups) :])
            for group, saved in zip(groups, own, strict=True):
                # The workers know nothing of the others, which keep their places.
                members = group.get("params", ())
                others = [
                    (at, p) for at, p in enumerate(members) if id(p) in self._manifest.constants
                ]
                group["params"] = [by_name[name] for name in saved["params"].split("\n") if name]
                for at, parameter in others:
                    group["params"].insert(at, parameter)

    def _accessors(self, item: Any) -> neutral.Accessors | None:
        if isinstance(item, torch.Generator):
            return item.get_state, item.set_state
        return super()._accessors(item)

    def _trainable(self) -> dict[str, bool]:
        pairs = zip(self._manifest.names, self._manifest.parameters, strict=True)
        return {name: parameter.requires_grad for name, parameter in pairs}

    def _groups(self) -> list[State]:
        names, indices = self._manifest.names, self._manifest.indices
        groups = []
        for number, optimizer in enumerate(self._optimizers):
            for group in optimizer.param_groups:
                members = [names[indices[id(p)]] for p in group["params"] if id(p) in indices]
                options = {key: value for key, value in group.items() if key not in _MEMBERSHIP}
                options |= {OPTIMIZER: number} if number > 0 else {}
                groups.append(options | {"params": "\n".join(members)})
        return groups

    def _set_groups(self, groups: Sequence[State]) -> None:
        own = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        for group, saved in zip(own, groups, strict=True):
            for key in saved.keys() - _MEMBERSHIP:
                if torch.is_tensor(group.get(key)) and torch.is_tensor(saved[key]):
                    group[key].copy_(saved[key])
                else:
                    group[key] = saved[key]

    def _counters(self) -> list[State]:
        return self._counting.read_counters()

    def _set_counters(self, counters: Sequence[State]) -> None:
        self._counting.restore_counters(counters)

    def _generators(self) -> State:
        generators = {"torch": torch.get_rng_state()}
        if (device := self._device).type != "cpu":
            generators[device.type] = torch.get_device_module(device).get_rng_state(device)
        return generators

    def _set_generators(self, generators: State) -> None:
        torch.set_rng_state(generators["torch"])
        if (device := self._device).type in generators:
            torch.get_device_module(device).set_rng_state(generators[device.type], device)

    def _seed(self) -> int:
        return torch.initial_seed()

    def _namer(self) -> Callable[[str], str]:
        return namer_for(self._model)

    def _parts_of(self, scheduler: Any) -> Iterable[Any]:
        kinds = torch.optim.lr_scheduler.SequentialLR, torch.optim.lr_scheduler.ChainedScheduler
        return _internals.schedulers_in(scheduler) if isinstance(scheduler, kinds) else ()

    def _modules_with_extra_state(self) -> dict[str, Any]:
        return {
            f"{path}.{_internals.EXTRA_STATE}".removeprefix("."): module
            for path, module in self._model.named_modules(remove_duplicate=False)
            if _has_extra_state(module)
        }

    def _late_parameters(self) -> dict[str, Any]:
        constants = self._manifest.constants
        return {name: p for name, p in self.strangers().items() if id(p) not in constants}

    def _renamed_parameters(self) -> list[str]:
        return self.renamed()

    def _set_late_parameters(self, values: Mapping[str, Any]) -> None:
        for name, parameter in self._late_parameters().items() if values else ():
            if name in values:
                parameter.data = values[name].to(parameter.device)

    def _read_extra_state(self, key: str, module: Any) -> Any:
        state = super()._read_extra_state(key, module)
        is_exported = torch.is_tensor(state) and state.layout == torch.strided
        return Named(f"buffers/{key}", state) if is_exported else state
