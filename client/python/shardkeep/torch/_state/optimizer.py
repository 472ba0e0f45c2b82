"""Implements `optimizer.state` for a sharded optimizer.

An entry is read from the workers when it is first asked for. Whatever has been done to it by the
next step is written back then, since until that step other ranks may be reading too.
"""

import collections
import functools
import weakref
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._meshes.dtensors import local_of
from shardkeep.torch._optimizers.encoding import Entry
from shardkeep.torch._optimizers.runner import alike
from shardkeep.torch._runtime.checksums import checksum
from shardkeep.torch._spec.optimizers import parameters_of
from shardkeep.torch._state.following import Follower
from shardkeep.torch._state.shards import HOST
from shardkeep.torch._state.stores import MomentStore, Store
from shardkeep.torch._state.streaming import LazyEntry


class _Entry(dict[Any, Any]):
    """Holds state that was read from the workers. Unlike a dict, it allows weak references."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


@dataclass
class _Open:
    """Holds an entry that the next commit writes back."""

    parameter: torch.Tensor
    entry: Entry | None  # It is None once it has been deleted.
    exported: bool = False  # Only a state dict has it.
    marks: Any = None  # If it was read from the workers, these show whether it has been touched.


def _marks_of(entry: Entry) -> Any:
    return {
        key: (id(value), None if value.is_inference() else _internals.version_of(value))
        if torch.is_tensor(value)
        else repr(value)
        for key, value in entry.items()
    }


def _plain_tensors(value: Any) -> list[torch.Tensor]:
    if torch.is_tensor(value) and hasattr(value := local_of(value), "__tensor_flatten__"):
        return _plain_tensors([getattr(value, name) for name in value.__tensor_flatten__()[0]])
    if torch.is_tensor(value):
        return [value]
    leaves = _internals.tree_leaves(value)
    return [own for leaf in leaves if torch.is_tensor(leaf) for own in _plain_tensors(leaf)]


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    pairs = zip(_plain_tensors(first), _plain_tensors(second), strict=False)
    return all(checksum(a.to(b.dtype)) == checksum(b) for a, b in pairs)


class State(MutableMapping[Any, Any]):
    """Behaves like the `defaultdict` that it replaces."""

    def __init__(self, optimizer: Any, store: Store, others: dict[Any, Any]) -> None:
        """`others` has the keys that are not parameters."""
        self.store = store
        self.others = others
        self._optimizer = optimizer
        self._open: dict[int, _Open] = {}  # In both, the keys are the ids of parameters.
        self._followers: weakref.WeakValueDictionary[int, Follower] = weakref.WeakValueDictionary()
        self._successor: str | None = None
        for parameter, entry in optimizer.state.items():
            if torch.is_tensor(parameter) and entry and not store.is_implied(parameter, entry):
                self._open[id(parameter)] = _Open(parameter, dict(entry))
        self._loaded = bool(self._open)

    def __getitem__(self, parameter: Any) -> Any:
        if not torch.is_tensor(parameter):
            return self.others.setdefault(parameter, {})
        own = self._find(parameter, parameter.device)
        if own.exported or own.entry is None:
            moved = _internals.tree_map_only(
                torch.Tensor, lambda t: t.to(parameter.device) if t.ndim else t, own.entry or {}
            )
            own.entry, own.exported = _Entry(moved), False
        return own.entry

    def __setitem__(self, parameter: Any, entry: Any) -> None:
        if torch.is_tensor(parameter):
            self._put(parameter, entry)
        else:
            self.others[parameter] = entry

    def __delitem__(self, parameter: Any) -> None:
        if not torch.is_tensor(parameter):
            del self.others[parameter]
        elif parameter in self:
            self._put(parameter, None)
        else:
            raise KeyError(parameter)

    def __contains__(self, parameter: Any) -> bool:
        if not torch.is_tensor(parameter):
            return parameter in self.others
        listed = id(parameter) in self._open or id(parameter) in map(id, self._parameters())
        return listed and self._has(parameter)

    def __iter__(self) -> Iterator[Any]:
        return iter([*filter(self._has, self._parameters()), *self.others])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.defaultdict, (dict,), None, None, iter(self.export().items())

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self[parameter] if parameter in self else default  # noqa: SIM401

    def clear(self) -> None:
        for parameter in filter(self._has, self._parameters()):
            self._put(parameter, None)
        self.others.clear()

    def export(self) -> dict[Any, Any]:
        """Returns all entries as plain dicts. Those that are read for this are on the host."""
        entries = {}
        for parameter in filter(self._has, self._parameters()):
            own = self._find(parameter, HOST, exported=True)
            if own.entry:
                entries[parameter] = own.entry if own.exported else dict(own.entry)
        return entries | self.others

    def export_lazily(self) -> dict[Any, Any]:
        """Does the same with entries that are read only as `torch.save` writes them."""
        entries: dict[Any, Any] = {}
        for parameter in filter(self._has, self._parameters()):
            outline = functools.partial(self.store.outline, parameter)
            read = functools.partial(self.store.read, parameter, HOST)
            pending = self.pending(parameter)
            entries[parameter] = LazyEntry(outline, read) if pending is None else dict(pending)
        return entries | self.others

    def replace(self, entries: Mapping[Any, Any]) -> None:
        """Replaces all entries. Every rank must do this before the same step."""
        given = {k: dict(v) if torch.is_tensor(k) else v for k, v in entries.items()}
        self.clear()
        self.update(given)
        self._loaded = bool(self._open)

    def pending(self, parameter: torch.Tensor) -> Entry | None:
        """Returns the entry that the next commit writes, if there is one."""
        own = self._open.get(id(parameter))
        return None if own is None else own.entry or {}

    def read_extras(self) -> dict[int, Entry]:
        """Returns the keys that the script has added to entries, by the ids of their parameters."""
        if not isinstance(store := self.store, MomentStore):
            return {}
        newer = {key: store.extras_in(own.entry or {}) for key, own in self._open.items()}
        return {key: extras for key, extras in (store.extras | newer).items() if extras}

    def restore_extras(self, extras: dict[int, Entry]) -> None:
        if not isinstance(store := self.store, MomentStore):
            return
        store.extras = extras
        for key, own in self._open.items():
            if own.entry is not None:
                for name in store.extras_in(own.entry):
                    del own.entry[name]
                own.entry.update(extras.get(key, {}))

    def retire(self, successor: str) -> None:
        """Ends this state, since another optimizer takes its place in the workers."""
        for parameter in self._parameters():
            self._settle_follower(parameter)
        self._open.clear()
        self._successor = successor

    def check_alive(self) -> None:
        if self._successor is not None:
            raise UsageError(
                f"this {type(self._optimizer).__name__} has lost its state, since a new "
                f"{self._successor} has taken some of its parameters. To use both, pass them to "
                "group_sharded_parallel in one list."
            )

    def begin_step(self, comparing: bool) -> dict[int, int]:
        """Sends the entries. Returns a checksum of each that has changed, by its parameter's id."""
        self.store.forget_groups()
        for own in self._open.values():
            self.store.check(own.parameter, own.entry or {})
        changes = {}
        for key, own in self._open.items():
            entry = dict(own.entry or {})
            touched = comparing and own.marks != _marks_of(entry)
            if touched and not alike(entry, self.store.read(own.parameter, HOST), _same_values):
                sums = [
                    checksum(t) for k in sorted(entry, key=str) for t in _plain_tensors(entry[k])
                ]
                changes[key] = zlib.crc32(repr(sums).encode())
            if self._loaded or not self.store.is_implied(own.parameter, entry):
                self.store.write(own.parameter, entry, self._loaded)
        return changes

    @property
    def keeps_any(self) -> bool:
        """Returns whether the script may read an entry after the step without being noticed."""
        return not all(own.exported for own in self._open.values())

    def end_step(self) -> None:
        """Lets the entries and the tensors that somebody still holds follow the step."""
        self._loaded = False
        traces = [
            (
                own.parameter,
                weakref.ref(own.entry) if isinstance(own.entry, _Entry) else None,
                Follower(own.entry, functools.partial(self._catch_up, own.parameter)),
            )
            for own in self._open.values()
            if own.entry is not None and own.marks is not None
        ]
        self._open = {}
        for parameter, reference, follower in traces:
            if reference is None:
                follower.mark()
                self._followers[id(parameter)] = follower
            elif (entry := reference()) is not None or follower.tensors:
                self._refresh(parameter, _Entry() if entry is None else entry, follower)

    def _parameters(self) -> list[torch.Tensor]:
        self.check_alive()
        listed = {id(parameter): parameter for parameter in parameters_of(self._optimizer)}
        return list((listed | {key: own.parameter for key, own in self._open.items()}).values())

    def _has(self, parameter: torch.Tensor) -> bool:
        own = self._open.get(id(parameter))
        return self.store.has(parameter) if own is None else own.entry is not None

    def _find(self, parameter: torch.Tensor, device: torch.device, exported: bool = False) -> _Open:
        self.check_alive()
        self._settle_follower(parameter)
        if id(parameter) not in self._open:
            entry = self.store.read(parameter, device)
            entry = entry if exported else _Entry(entry)
            self._open[id(parameter)] = _Open(parameter, entry, exported, _marks_of(entry))
        return self._open[id(parameter)]

    def _put(self, parameter: torch.Tensor, entry: Entry | None) -> None:
        self.check_alive()
        self._settle_follower(parameter)
        own = self._open.get(id(parameter))
        if own is None or own.entry is not entry:
            self._open[id(parameter)] = _Open(parameter, entry)

    def _settle_follower(self, parameter: torch.Tensor) -> None:
        follower = self._followers.pop(id(parameter), None)
        if follower is not None and not follower.has_numbers:
            follower.catch_up()

    def _catch_up(self, parameter: torch.Tensor, follower: Follower) -> None:
        if follower.has_numbers:
            raise UsageError(
                "this state dict was taken before the optimizer's last step. In plain PyTorch it "
                "would have the present state. Take it again for that, or keep a copy.deepcopy."
            )
        self._followers.pop(id(parameter), None)
        follower.unmark()
        self._refresh(parameter, {}, follower)

    def _refresh(self, parameter: torch.Tensor, entry: Entry, follower: Follower) -> None:
        exported, tensors = not isinstance(entry, _Entry), dict(follower.tensors)
        with torch.no_grad():
            for key, value in self.store.read(
                parameter, HOST if exported else parameter.device
            ).items():
                entry[key] = tensors[key].copy_(value) if key in tensors else value
        self._open[id(parameter)] = _Open(parameter, entry, exported, _marks_of(entry))
