"""Notices that a wrapped model has gained, replaced or resized parameters.

PyTorch's hooks report most changes at once. The model is then sharded anew before its next forward
pass for training, so that new parameters start from the first rank's values. Every step also
compares the model's members with what they were, which finds the rest.
"""

import itertools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shardkeep.torch import _internals
from shardkeep.torch._sharding import Sharding
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import Kind, parameters_of
from shardkeep.torch._wrapped import WrappedOptimizers

_watches: "weakref.WeakSet[ModelWatch]" = weakref.WeakSet()
_hooks: dict[str, Any] = {}  # These are the handles of the hooks that apply to all modules.


def _on_registration(module: nn.Module, name: str, member: Any) -> None:
    for watch in list(_watches):
        if watch.has(module):
            watch.suspect()


def _on_forward(module: nn.Module, args: Any) -> None:
    if not torch.compiler.is_compiling():  # Otherwise the step finds the change.
        _before_eager_forward(module)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _before_eager_forward(module: nn.Module) -> None:
    # One rank may evaluate alone, and a forward within backward is only a recomputation.
    if not torch.is_grad_enabled() or _internals.backward_pass_id() != -1:
        return
    for watch in list(_watches):
        if watch.is_suspect:
            watch.rescan()
            if watch.has(module):
                watch.react()
    _remove_idle_hook()


def _remove_idle_hook() -> None:
    """It slows every module's call down, and so stays only while it is needed."""
    if "forward" in _hooks and not any(watch.is_suspect for watch in _watches):
        _hooks.pop("forward").remove()


class ModelWatch:
    def __init__(self, model: nn.Module, manifest: Manifest, react: Callable[[], None]) -> None:
        """`react` is a method, which is called before a forward pass of a model that may differ."""
        self.is_suspect = False
        self._model, self._manifest = model, manifest
        self._react = weakref.WeakMethod(react)
        self._scan()
        _watches.add(self)
        if "parameters" not in _hooks:
            registry = nn.modules.module
            _hooks["parameters"] = registry.register_module_parameter_registration_hook(
                _on_registration
            )
            _hooks["modules"] = registry.register_module_module_registration_hook(_on_registration)

    def has(self, module: nn.Module) -> bool:
        return id(module) in self._module_ids

    def suspect(self) -> None:
        self.is_suspect = True
        if "forward" not in _hooks:
            _hooks["forward"] = nn.modules.module.register_module_forward_pre_hook(_on_forward)

    def acquit(self) -> None:
        self.is_suspect = False
        _remove_idle_hook()

    def react(self) -> None:
        if (react := self._react()) is not None:
            react()
        self.acquit()

    def rescan(self) -> None:
        members = self._read_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._scan()

    def strangers(self) -> dict[str, torch.Tensor]:
        """Returns the model's parameters that the workers do not hold, by name."""
        self.rescan()
        return self._strangers

    def renamed(self) -> list[str]:
        """Returns the new names of parameters that have moved, as by pruning."""
        self.rescan()
        return self._renamed

    def _scan(self) -> None:
        self.modules = modules = list(self._model.modules())
        self._module_ids = set(map(id, modules))
        # A scripted module has no real dicts, and cannot change.
        self._modules = [m for m in modules if isinstance(_internals.members_of(m)[0], dict)]
        self._members = self._read_members()
        named, indices = dict(self._model.named_parameters()), self._manifest.indices
        self._strangers: dict[str, torch.Tensor] = {
            name: p for name, p in named.items() if id(p) not in indices
        }
        self._renamed: list[str] = [
            name
            for name, p in named.items()
            if id(p) in indices and name not in self._manifest.all_names[indices[id(p)]]
        ]

    def _read_members(self) -> list[Any]:
        dicts = itertools.chain.from_iterable(map(_internals.members_of, self._modules))
        return list(itertools.chain.from_iterable(map(dict.values, dicts)))


def find_change(
    watch: ModelWatch, sharding: Sharding, optimizers: WrappedOptimizers, settled: bool
) -> str | None:
    """Says what the workers would have to hold and do not, if there is anything.

    A model that is `settled` cannot follow, so a new parameter counts only once it has a gradient.
    """
    manifest = sharding.manifest
    for name, parameter in watch.strangers().items():
        trained = parameter.grad is not None if settled else parameter.requires_grad
        is_due = not settled or name in manifest.names
        if trained or (is_due and id(parameter) not in manifest.constants):
            return f'"{name}" is a new parameter'
    if watch.is_suspect and (reshaped := sharding.weights.reshaped()):
        return f'"{manifest.names[reshaped[0]]}" has a new shape'
    for name in manifest.unfrozen():
        return f'"{name}" is trained, though of a type that can only be frozen'
    for wrapped in optimizers:
        parameters = parameters_of(optimizer := wrapped.optimizer)
        if not manifest.known.issuperset(map(id, parameters)):
            return "an optimizer has a new parameter"
        for p in () if isinstance(wrapped.method, Kind) else parameters:
            if p.requires_grad and p.numel() and (id(optimizer), id(p)) not in manifest.states:
                name = manifest.names[manifest.indices[id(p)]]
                return f'"{name}" was frozen or unknown when its optimizer was wrapped'
    return None
