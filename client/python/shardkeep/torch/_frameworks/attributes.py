"""Tracks the attributes of an object that has no state dict, such as a callback or a trainer."""

import collections
import itertools
from collections.abc import Container, Mapping
from typing import Any

import torch

from shardkeep.core.engine import ENGINES
from shardkeep.core.tracking.opaque import SCALARS
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack
from shardkeep.torch import _internals

_SAMPLED_ITEMS = 4
_SAMPLED_ELEMENTS = 256
_MOST_DEPTH = 6
_CONTAINERS = list, tuple, set, frozenset, collections.deque
_ABSENT = object()


class _OpaqueError(Exception):
    """Says that a value is not plain data."""


def _is_stateful(value: Any) -> bool:
    """Optimizers, schedulers, data and the sharded model are tracked in other ways."""
    if isinstance(value, torch.nn.Module):
        return not any(engine.owns(value) for engine in ENGINES)
    kind = type(value)
    if not (hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")):
        return False
    return not any(hasattr(value, name) for name in ("optimizer", "param_groups", "__iter__"))


def _sample(value: Any, depth: int = 0) -> Any:
    """Returns a small part of a value, which shows whether training has changed it."""
    if type(value) in SCALARS:
        return value
    if depth > _MOST_DEPTH or isinstance(value, torch.nn.Parameter):
        raise _OpaqueError
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        version = 0 if value.is_inference() else _internals.version_of(value)
        return version, tuple(value.shape), value.detach().reshape(-1)[:_SAMPLED_ELEMENTS]
    if hasattr(value, "flat"):  # It is NumPy's.
        return value.shape, value.flat[:_SAMPLED_ELEMENTS]
    if not isinstance(value, (dict, *_CONTAINERS)):
        raise _OpaqueError
    items: Any = value.items() if isinstance(value, dict) else value
    ends = [items] if isinstance(value, set | frozenset) else [items, reversed(items)]
    some = (item for end in ends for item in itertools.islice(end, _SAMPLED_ITEMS))
    return len(value), [_sample(item, depth + 1) for item in some]


def _merged(own: Any, saved: Any) -> Any:
    """Keeps the object's own dicts, which may have defaults."""
    if not (isinstance(own, dict) and isinstance(saved, dict)):
        return saved
    for key in own.keys() - saved.keys():
        del own[key]
    own.update({key: _merged(own.get(key), item) for key, item in saved.items()})
    return own


class Attributes:
    """Holds those that have changed since this was made, and are plain data or have a state dict.

    What never changes is configuration, which a later run may set otherwise, or data, which would
    be costly to copy at every step.
    """

    def __init__(self, owner: Any, skip: Container[str] = ()) -> None:
        self._owner, self._skip = owner, skip
        self._initial = {name: self._digest(value) for name, value in self._items()}
        self._changed: set[str] = set()

    def _items(self) -> list[tuple[str, Any]]:
        return [item for item in vars(self._owner).items() if item[0] not in self._skip]

    def _digest(self, value: Any) -> Any:
        """Returns `_ABSENT` for what cannot be tracked."""
        if type(value) in SCALARS:
            return repr(value)
        try:
            return pack(_sample(value.state_dict() if _is_stateful(value) else value))
        except (_OpaqueError, UsageError):
            return _ABSENT

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, value in self._items():
            if name not in self._changed:
                if self._digest(value) in (_ABSENT, self._initial.get(name, _ABSENT)):
                    continue
                self._changed.add(name)
            if type(value) in SCALARS:
                state[name] = value
            elif (packed := self._pack(value)) is not None:
                state[name] = packed
        return state

    def _pack(self, value: Any) -> bytes | None:
        is_stateful = _is_stateful(value)
        try:
            return pack((is_stateful, value.state_dict() if is_stateful else value))
        except UsageError:
            return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        attributes = vars(self._owner)
        self._changed.update(state)
        for name, stored in state.items():
            is_stateful, value = unpack(stored) if isinstance(stored, bytes) else (False, stored)
            if not is_stateful:
                attributes[name] = _merged(attributes.get(name), value)
            elif hasattr(attributes.get(name), "load_state_dict"):
                attributes[name].load_state_dict(value)
            else:
                raise UsageError(
                    f'the run cannot go on as it would have, since training has made "{name}" of '
                    f"{type(self._owner).__name__}, which a restarted script lacks. Create it in "
                    "the constructor, or as training begins."
                )


class Modes:
    """Tracks which of a model's modules are in training mode."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def state_dict(self) -> bytes:
        return bytes(module.training for module in self._model.modules())

    def load_state_dict(self, state: bytes) -> None:
        for module, flag in zip(self._model.modules(), state, strict=False):
            module.training = bool(flag)


def by_class(items: Any) -> dict[str, Any]:
    """Names objects alike in each run of a script."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for item in items:
        counts[kind := type(item).__name__] += 1
        named[f"{kind} {counts[kind]}"] = item
    return named
