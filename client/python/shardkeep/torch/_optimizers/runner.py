"""Runs an optimizer's own `step` on some of its parameters.

It runs on a shallow copy of the optimizer whose groups have only those. For the length of the call,
the real parameter objects hold the values to update, so code that looks a parameter up still
finds it.
"""

import collections
import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.assignments import unreported
from shardkeep.torch._gradients.watch import class_of
from shardkeep.torch._optimizers.encoding import Encoding, Entry

_SMALL_DIMENSION = 8
_MOST_ELEMENTS_OF_A_COUNTER = 64
_NO_COUNTERS = frozenset(["param_groups", "state"])
_ABSENT = object()
RUNNING: list[Any] = []  # It has the copy of an optimizer while that is stepping.


@dataclass
class Item:
    """Holds one parameter's tensors for a step, and afterwards its results."""

    parameter: torch.Tensor
    values: torch.Tensor
    gradient: torch.Tensor | None
    entry: Entry


@dataclass
class Counters:
    """Holds what a step has changed that belongs to no parameter, such as a group's count."""

    groups: list[dict[str, Any]]
    attributes: dict[str, Any] = field(default_factory=dict)
    state: dict[Any, Any] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any([*self.groups, self.attributes, self.state])


def copied(value: Any, most_elements: float = _MOST_ELEMENTS_OF_A_COUNTER) -> Any:
    """Copies containers, generators and small tensors. All else stays, and so do parameters."""
    if isinstance(value, torch.Tensor):
        shared = isinstance(value, torch.nn.Parameter) or value.requires_grad
        return value if shared or value.numel() > most_elements else value.clone()
    if isinstance(value, random.Random | torch.Generator):
        return copy.deepcopy(value)
    if isinstance(value, dict):
        result = copy.copy(value)
        result.update((key, copied(item, most_elements)) for key, item in value.items())
        return result
    if type(value) in (list, tuple, set):
        return type(value)(copied(item, most_elements) for item in value)
    return value


def alike(first: Any, second: Any, close: Callable[[Any, Any], bool] = torch.equal) -> bool:
    """Compares nested containers, and their tensors by `close`."""
    if first is second:
        return True
    if torch.is_tensor(first) and torch.is_tensor(second):
        return first.shape == second.shape and (first.is_meta or close(first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        same_keys = first.keys() == second.keys()
        return same_keys and all(alike(item, second[key], close) for key, item in first.items())
    if type(first) is not type(second):
        return False
    if isinstance(first, list | tuple):
        pairs = zip(first, second, strict=False)
        return len(first) == len(second) and all(alike(a, b, close) for a, b in pairs)
    if isinstance(first, float) and close is not torch.equal:
        return close(torch.tensor(first), torch.tensor(second))
    return (first == second) is True


def _changes(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in after.items()
        if key not in before or not alike(before[key], value)
    }


@contextlib.contextmanager
def _standing_in(item: Item) -> Iterator[None]:
    parameter, kind = item.parameter, type(item.parameter)
    contents = item.values.detach().requires_grad_()
    plain = class_of(parameter)
    parameter.__class__ = getattr(plain, "_plain", plain)
    _internals.swap_tensors(parameter, contents)
    try:
        with unreported(parameter):
            parameter.grad = item.gradient
            yield
        # The optimizer may have assigned to `.data` or `.grad`.
        item.values, item.gradient = parameter.detach(), parameter.grad
    finally:
        parameter.grad = None
        _internals.swap_tensors(parameter, contents)
        parameter.__class__ = kind


@contextlib.contextmanager
def _without_random_numbers(optimizer: Any, items: Sequence[Item]) -> Iterator[None]:
    """Each rank would draw other numbers for its tensors than one process does."""
    kinds = {item.values.device.type for item in items} - {"cpu", "meta"}
    modules = [torch.random, *map(torch.get_device_module, kinds)]
    before = [module.get_rng_state() for module in modules]
    yield
    for module, state in zip(modules, before, strict=True):
        if not torch.equal(module.get_rng_state(), state):
            module.set_rng_state(state)
            raise refusal(optimizer, "draws random numbers")


def refusal(optimizer: Any, cause: str) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__} {cause}, and so cannot be sharded. Leave it out of "
        "group_sharded_parallel, which takes optimizer=None. It then runs on whole gradients, with "
        "all its state on every rank."
    )


class Runner:
    """Steps one optimizer. `probing.py` finds out how that must be done, and sets the flags."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.encoding = Encoding()
        self.takes_small_tensors = True
        # Each group must then have a stand-in for the parameters that are left out. It keeps the
        # group's counts going, and has the norm of their gradients, by which Lamb clips.
        self.needs_stand_ins = False
        self.moves_without_gradient = False
        state = optimizer.state.items()
        self.other_state = {key: value for key, value in state if not torch.is_tensor(key)}
        self._initial: dict[str, Any] = {}  # Steps have changed these attributes from these values.
        self._added_keys: set[tuple[int, str]] = set()  # Each has the number of its group.
        # A constructor may leave flags in a parameter's entry, which every new entry then needs.
        self._flags = {
            id(key): {name: flag for name, flag in entry.items() if isinstance(flag, bool | str)}
            for key, entry in state
            if torch.is_tensor(key)
        }
        step = type(optimizer).step
        self._step = step.__wrapped__ if getattr(step, _internals.STEP_RUNS_HOOKS, False) else step

    def new_item(self, parameter: torch.Tensor, device: torch.device, small: bool) -> Item:
        """Returns ones in the place of the parameter, with a gradient of zeros."""
        shape = [min(size, _SMALL_DIMENSION) if small else size for size in parameter.shape]
        values = torch.ones(shape, dtype=torch.float32, device=device)
        return Item(parameter, values, torch.zeros_like(values), self.flags_of(parameter))

    def flags_of(self, parameter: torch.Tensor) -> Entry:
        return dict(self._flags.get(id(parameter), {}))

    def stand_ins(
        self, absent: Sequence[Sequence[tuple[torch.Tensor, float]]], device: torch.device
    ) -> list[Item]:
        """`absent` has for each group the parameters that are left out, with their norms."""
        items = []
        for group in filter(None, absent) if self.needs_stand_ins else ():
            smallest = min((parameter for parameter, _ in group), key=torch.numel)
            items.append(item := self.new_item(smallest, device, self.takes_small_tensors))
            assert item.gradient is not None
            item.gradient.view(-1)[0] = sum(norm**2 for _, norm in group) ** 0.5
        return items

    def run(
        self, items: Sequence[Item], earlier: Counters | None = None, probing: bool = False
    ) -> Counters:
        """Updates the items, and returns the counters as they are then. The optimizer's own stay.

        `earlier` has counters to start from. When `probing`, no tensor of the optimizer is touched.
        """
        real, chosen = self.optimizer, {id(item.parameter) for item in items}
        clone = functools.partial(copied, most_elements=torch.inf) if probing else copied
        earlier = earlier or Counters([{} for _ in real.param_groups])
        # Wrapping has replaced some methods of the real optimizer, and the copy needs its own.
        attributes = {
            key: value
            for key, value in vars(real).items()
            if key not in _NO_COUNTERS and not callable(getattr(type(real), key, None))
        }
        groups = [_restricted(group, chosen) for group in real.param_groups]
        other_state = self.other_state

        shadow = object.__new__(type(real))
        vars(shadow).update(clone(attributes | earlier.attributes))
        shadow.param_groups = [clone(a | b) for a, b in zip(groups, earlier.groups, strict=True)]
        shadow.state = collections.defaultdict(dict, clone(other_state | earlier.state))
        with contextlib.ExitStack() as stack:
            for item in items:
                stack.enter_context(_standing_in(item))
                shadow.state[item.parameter] = item.entry
            stack.enter_context(_without_random_numbers(real, items))
            RUNNING.append(shadow)
            stack.callback(RUNNING.pop)
            self._step(shadow)
        for item in items:
            item.entry = shadow.state.pop(item.parameter, {})
        return Counters(
            [_changes(*pair) for pair in zip(groups, shadow.param_groups, strict=True)],
            _changes(attributes, {k: v for k, v in vars(shadow).items() if k not in _NO_COUNTERS}),
            _changes(other_state, shadow.state),
        )

    def adopt(self, counters: Counters) -> None:
        """Gives the optimizer the counters that a step has led to."""
        for number, changes in enumerate(counters.groups):
            group = self.optimizer.param_groups[number]
            self._added_keys.update((number, key) for key in changes.keys() - group.keys())
            group.update(changes)
        for name, value in counters.attributes.items():
            self._initial.setdefault(name, getattr(self.optimizer, name, _ABSENT))
            setattr(self.optimizer, name, value)
        self.other_state.update(counters.state)

    def read_counters(self) -> dict[str, Any]:
        """Returns those that are not in the groups, and which keys steps have added to these."""
        attributes = {name: getattr(self.optimizer, name) for name in self._initial}
        return {"attributes": attributes, "state": self.other_state, "keys": self._added_keys}

    def restore_counters(self, saved: Mapping[str, Any]) -> None:
        """Also undoes what later steps have added."""
        for number, key in self._added_keys - saved["keys"]:
            self.optimizer.param_groups[number].pop(key, None)
        self._added_keys = set(saved["keys"])
        while self._initial:
            name, value = self._initial.popitem()
            setattr(self.optimizer, name, value)
            if value is _ABSENT:
                delattr(self.optimizer, name)
        self.other_state.clear()
        self.adopt(Counters([], saved["attributes"], saved["state"]))


def _restricted(group: Mapping[str, Any], chosen: set[int]) -> dict[str, Any]:
    """Returns the group with only the chosen parameters, also in any list of their names."""
    keeps = [id(parameter) in chosen for parameter in group["params"]]

    def restrict(key: str, value: Any) -> Any:
        parallel = isinstance(value, list) and len(value) == len(keeps)
        if key == "params" or (parallel and all(isinstance(name, str) for name in value)):
            return [item for item, keep in zip(value, keeps, strict=True) if keep]
        return value

    return {key: restrict(key, value) for key, value in group.items()}
