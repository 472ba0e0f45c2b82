"""Tracks the attributes of an object that has no state dict, such as a callback or a trainer."""

import collections
import itertools
import marshal
import random
import sys
import weakref
import zlib
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep.core.engine import ENGINES
from shardkeep.core.tracking.opaque import SCALARS
from shardkeep.core.tracking.tracked import Accessors, generator_accessors
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack
from shardkeep.session import notify
from shardkeep.spare import is_installed
from shardkeep.torch import _internals

# A value is compared whole at every step up to these sizes. Beyond them it is most likely data, and
# only its ends are compared.
_MOST_ELEMENTS = 1 << 16  # This is for an array, or a container of numbers and strings.
_MOST_ITEMS = 256  # This is for a container of anything else.
_ITEMS_AT_AN_END = 4
_MOST_DEPTH = 6
_CONTAINERS = list, tuple, set, frozenset, collections.deque
_ABSENT = object()


class _OpaqueError(Exception):
    """Says that a value is not plain data."""


def _accessors(value: Any) -> Accessors | None:
    """Optimizers, schedulers, data and the sharded model are tracked in other ways."""
    if isinstance(value, torch.Generator):
        return value.get_state, value.set_state
    if isinstance(value, random.Random) or hasattr(type(value), "bit_generator"):
        return generator_accessors(value)
    if isinstance(value, torch.nn.Module):
        is_ours = not any(engine.owns(value) for engine in ENGINES)
    else:
        is_ours = all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict"))
        others = "optimizer", "param_groups", "__iter__"
        is_ours = is_ours and not any(hasattr(value, name) for name in others)
    return (value.state_dict, value.load_state_dict) if is_ours else None


def _is_helper_class(kind: type) -> bool:
    """Returns whether the script has defined it on no library's class, and it is not for data."""
    modules = (sys.modules.get(base.__module__) for base in kind.__mro__[:-1])
    files = [getattr(module, "__file__", None) for module in modules]
    is_data = any(hasattr(kind, name) for name in ("__getitem__", "__iter__", "state_dict"))
    return bool(files) and all(file and not is_installed(file) for file in files) and not is_data


def _sample(value: Any, depth: int = 0) -> Any:
    """Returns what shows whether training has changed a value."""
    if type(value) in SCALARS:
        return value
    if depth > _MOST_DEPTH or isinstance(value, torch.nn.Parameter):
        raise _OpaqueError
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        version = 0 if value.is_inference() else _internals.version_of(value)
        return version, tuple(value.shape), value.detach().reshape(-1)[:_MOST_ITEMS]
    if hasattr(value, "flat"):  # It is NumPy's.
        return value.shape, value.flat[:_MOST_ELEMENTS]
    if not isinstance(value, (dict, *_CONTAINERS)):
        raise _OpaqueError
    if len(value) <= _MOST_ELEMENTS:
        flat = [*value, *(value.values() if isinstance(value, dict) else ())]
        if SCALARS.issuperset(map(type, flat)):
            return zlib.crc32(marshal.dumps(flat, 2))  # Later versions depend on references.
    items: Any = value.items() if isinstance(value, dict) else value
    if len(value) > _MOST_ITEMS:
        ends = [items] if isinstance(value, set | frozenset) else [items, reversed(items)]
        items = (item for end in ends for item in itertools.islice(end, _ITEMS_AT_AN_END))
    return len(value), [_sample(item, depth + 1) for item in items]


def _digest(value: Any) -> Any:
    """Returns `_ABSENT` for what cannot be tracked."""
    if type(value) in SCALARS:
        return repr(value)
    accessors = _accessors(value)
    try:
        return zlib.crc32(pack(_sample(accessors[0]() if accessors else value)))
    except (_OpaqueError, UsageError):
        return _ABSENT


def _merged(own: Any, saved: Any) -> Any:
    """Keeps the object's own dicts, which may have defaults."""
    if not (isinstance(own, dict) and isinstance(saved, dict)):
        return saved
    for key in own.keys() - saved.keys():
        del own[key]
    own.update({key: _merged(own.get(key), item) for key, item in saved.items()})
    return own


@dataclass
class _History:
    """Outlasts a call to train, since the next call must also track what this one has changed."""

    initial: dict[str, Any]  # These are digests.
    changed: set[str] = field(default_factory=set)
    lost: set[str] = field(default_factory=set)


_histories: dict[int, _History] = {}  # The keys are the ids of their owners.


class Attributes:
    """Holds those that have changed since they were first tracked.

    What never changes is configuration, which a later run may set otherwise, or data, which would
    be costly to copy at every step.
    """

    def __init__(self, owner: Any, skip: Container[str] = (), within: tuple[Any, ...] = ()) -> None:
        """`within` has the objects through whose attributes this one was reached."""
        self._owner, self._skip, within = owner, skip, (*within, owner)
        self._helpers = {
            name: Attributes(value, within=within)
            for name, value in self._items()
            if _is_helper_class(type(value))
            and hasattr(value, "__dict__")
            and hasattr(value, "__weakref__")
            and id(value) not in map(id, within)
        }
        if id(owner) not in _histories:
            _histories[id(owner)] = _History({name: _digest(v) for name, v in self._items()})
            weakref.finalize(owner, _histories.pop, id(owner))
        self._history = _histories[id(owner)]

    def _items(self) -> list[tuple[str, Any]]:
        return [item for item in vars(self._owner).items() if item[0] not in self._skip]

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {name: own.state_dict() for name, own in self._helpers.items()}
        for name, value in self._items():
            if name not in self._history.changed:
                if _digest(value) in (_ABSENT, self._history.initial.get(name, _ABSENT)):
                    continue
                self._history.changed.add(name)
            if type(value) in SCALARS:
                state[name] = value
            elif (packed := self._pack(name, value)) is not None:
                state[name] = packed
        return state

    def _pack(self, name: str, value: Any) -> bytes | None:
        accessors = _accessors(value)
        try:
            return pack((accessors is not None, accessors[0]() if accessors else value))
        except UsageError as error:
            if name not in self._history.lost:
                notify(f'a fault would reset "{name}" of {type(self._owner).__name__}: {error}')
            self._history.lost.add(name)
            return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        attributes = vars(self._owner)
        for name, stored in state.items():
            if isinstance(stored, dict):
                if name in self._helpers:
                    self._helpers[name].load_state_dict(stored)
                continue
            self._history.changed.add(name)
            is_stateful, value = unpack(stored) if isinstance(stored, bytes) else (False, stored)
            if not is_stateful:
                attributes[name] = _merged(attributes.get(name), value)
            elif accessors := _accessors(attributes.get(name)):
                accessors[1](value)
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
