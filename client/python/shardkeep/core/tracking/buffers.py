"""Reads and restores a model's buffers.

The dense buffers of the state dict are in every snapshot, since any snapshot may become a
checkpoint that is exported. Most other buffers are masks and tables that never change. Each of
those is copied once, and is in a snapshot only from the moment at which it differs from that copy.
"""

import abc
import enum
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardkeep.batches import POSITION
from shardkeep.core.tracking.opaque import SCALARS
from shardkeep.core.tracking.stages import State
from shardkeep.errors import UsageError
from shardkeep.packing import Array, Named, array_of, pack, unpack

# A constant of up to this many bytes is stored too, in case a restarted script draws another.
_SMALL_BYTES = 16 * 1024
_LONGEST_INTERVAL = 512


@dataclass(frozen=True)
class Holder:
    """Gives access to one module's buffers, through the module's own containers."""

    prefix: str
    module: Any
    buffers: dict[str, Any]
    unsaved: set[str]  # The state dict leaves these out.
    only: Collection[str] | None = None  # If it is set, other entries of the dict are not buffers.

    def names(self) -> Collection[str]:
        return self.buffers if self.only is None else self.only

    def get(self, key: str) -> Any:
        return self.buffers[key] if key in self.buffers else None  # noqa: SIM401

    def put(self, key: str, tensor: Any) -> None:
        if tensor is not self.get(key):
            self.buffers[key] = tensor
        vars(self.module).pop(key, None)  # A plain attribute of that name would hide the buffer.

    def scalars(self) -> State:
        attributes = vars(self.module).items()
        return {k: v for k, v in attributes if type(v) in SCALARS and k != "training"}


class _Watch(enum.Enum):
    CONSTANT = enum.auto()
    CHANGED = enum.auto()
    CHANGED_UNSEEN = enum.auto()  # It was written through an alias, which has its own version.


@dataclass
class _Original:
    """Holds a buffer as the script had built it."""

    tensor: Any
    packed: bytes
    version: object
    elements: Array | None  # It is set if it is cheap to compare the buffer at every step.
    shape: list[int] = field(init=False)
    watch: _Watch = _Watch.CONSTANT

    def __post_init__(self) -> None:
        self.shape = list(self.tensor.shape)

    def summary(self) -> tuple[list[int], int, bytes | None]:
        small = len(self.packed) <= _SMALL_BYTES
        return self.shape, zlib.crc32(self.packed), self.packed if small else None


def _prefix_of(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _shapes(*buffers: State) -> dict[str, Any]:
    return {name: t.shape for own in buffers for name, t in own.items() if t is not None}


class Buffers(abc.ABC):
    """Tracks the buffers of one model, including those that its modules register later."""

    def __init__(self) -> None:
        self._holders: list[Holder] = []
        self._by_prefix: dict[str, list[Holder]] = {}
        self.find_modules()
        self._wrapped = {holder.prefix + key for holder in self._holders for key in holder.names()}
        self._originals: dict[str, _Original] = {}
        self._first_scalars: dict[str, State] = {}  # The keys are the modules' prefixes.
        self._first_shapes: dict[str, Any] = {}
        self._summaries = b""
        self._seed = 0
        self._reads = 0
        self._first_turn = 0
        self._next_comparison = 0

    # ---- What an adapter supplies

    @abc.abstractmethod
    def _find_holders(self) -> Iterable[Holder]: ...

    @abc.abstractmethod
    def _is_dense(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def _is_storable(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def _is_on_host(self, tensor: Any) -> bool: ...

    @abc.abstractmethod
    def _version(self, tensor: Any) -> object:
        """Returns a value that changes when the tensor is written to, other than by an alias."""

    @abc.abstractmethod
    def _filled(self, target: Any, value: Any) -> Any:
        """Returns `target` with these values, or a new tensor if it is None or does not fit."""

    # ---- Reading

    def find_modules(self) -> None:
        self._holders, self._by_prefix = list(self._find_holders()), {}
        for holder in self._holders:
            self._by_prefix.setdefault(holder.prefix, []).append(holder)

    def note_originals(self, seed: int) -> None:
        """Copies the buffers that are not exported. `seed` is the one that the script has set."""
        originals: dict[int, _Original] = {}  # Modules may share a tensor.
        self._originals = {}
        for name, tensor in self._split()[1].items():
            if tensor is not None:
                twin = originals.get(id(tensor))
                packed = twin.packed if twin else pack(tensor)
                cheap = len(packed) <= _SMALL_BYTES and self._is_on_host(tensor)
                elements = array_of(tensor) if cheap else None
                originals[id(tensor)] = _Original(tensor, packed, self._version(tensor), elements)
                self._originals[name] = originals[id(tensor)]
        self._summaries = pack({name: own.summary() for name, own in self._originals.items()})
        self._first_scalars = {holder.prefix: holder.scalars() for holder in self._holders}
        self._first_shapes = _shapes(*self._split())
        self._seed, self._first_turn = seed, POSITION.turn
        self._reads = self._next_comparison = 0

    def exported(self) -> State:
        """Returns the dense buffers of the state dict by name, with None for one that is unset."""
        return self._split()[0]

    def read(self) -> State:
        exported, others = self._split()
        compared = self._is_comparison_due()
        changed = {
            name: tensor
            for name, tensor in others.items()
            if tensor is not None and self._has_changed(name, tensor, compared)
        }
        present = {name: tensor for name, tensor in exported.items() if tensor is not None}
        return {
            "buffers": {name: Named(f"buffers/{name}", tensor) for name, tensor in present.items()},
            "constants": (self._summaries, self._seed, compared),
            "late": [name for name in present if name not in self._wrapped],
            "unset": [name for name, tensor in (exported | others).items() if tensor is None],
            "changed": {name: (tensor, self._is_unsaved(name)) for name, tensor in changed.items()},
            "attributes": self._attributes(_shapes(present, changed)),
        }

    def _split(self) -> tuple[State, State]:
        exported, others = {}, {}
        for holder in self._holders:
            for key in holder.names():
                tensor = holder.buffers[key]
                if key not in holder.unsaved and (tensor is None or self._is_dense(tensor)):
                    exported[holder.prefix + key] = tensor
                elif tensor is None or self._is_storable(tensor):
                    others[holder.prefix + key] = tensor
        return exported, others

    def _is_comparison_due(self) -> bool:
        """Spaces out the comparisons of contents, which find what a version does not show."""
        self._reads += 1
        age = self._reads + POSITION.turn - self._first_turn
        if due := age >= self._next_comparison:
            self._next_comparison = age + min(age // 2, _LONGEST_INTERVAL)
        return due

    def _has_changed(self, name: str, tensor: Any, compare: bool) -> bool:
        original = self._originals.get(name)
        if original is None or original.watch is not _Watch.CONSTANT:
            return True
        if original.elements is not None:
            if array_of(tensor) != original.elements:
                original.watch = _Watch.CHANGED
            return original.watch is _Watch.CHANGED
        version = self._version(tensor)
        touched = tensor is not original.tensor or version != original.version
        if not (touched or compare):
            return False
        if pack(tensor) == original.packed:
            original.tensor, original.version = tensor, version
            return False
        original.watch = _Watch.CHANGED if touched else _Watch.CHANGED_UNSEEN
        return True

    def _resized_modules(self, shapes: Mapping[str, Any]) -> set[str]:
        first = self._first_shapes
        return {_prefix_of(name) for name, shape in shapes.items() if first.get(name) != shape}

    def _attributes(self, shapes: Mapping[str, Any]) -> dict[str, State]:
        """Returns the numbers and flags that have changed in modules with a new or resized buffer.

        A module that grows a cache notes its length beside it, and the two must stay in step.
        """
        resized = self._resized_modules(shapes)
        return {
            holder.prefix: dict(holder.scalars().items() - self._scalars_at_first(holder).items())
            for holder in (self._holders if resized else ())
            if holder.prefix in resized
        }

    def _scalars_at_first(self, holder: Holder) -> State:
        return self._first_scalars.get(holder.prefix, {})

    def _is_unsaved(self, name: str) -> bool:
        holder, key = self._places([name])[name]
        return key in holder.unsaved

    # ---- Checking

    def check(self, state: Mapping[str, Any], source: str) -> None:
        """Raises if the state is of a model with other buffers."""
        own, saved = self.exported(), state["buffers"].keys()
        unknown = saved - own.keys() - {*state.get("late", ())}
        missing = {name for name, tensor in own.items() if tensor is not None} - saved
        for name in sorted(unknown | (missing & self._wrapped)):
            raise UsageError(
                f'{source} is of another model: only one of the two has the buffer "{name}". '
                "Build the model that it is of, or use another directory."
            )

    def keep_edited(self, state: State) -> list[str]:
        """Takes the constants that the script now builds differently out of a checkpoint's state.

        Returns their names. A constant that differs under another seed counts as drawn at random.
        """
        if "constants" not in state:
            return []
        packed, seed, compared = state["constants"]
        summaries = unpack(packed)
        edited = [
            name
            for name, (shape, _, _) in self._other_constants(state)
            if seed == self._seed or shape != self._originals[name].shape
        ]
        kept = {name: summary for name, summary in summaries.items() if name not in edited}
        state["constants"] = pack(kept), seed, compared
        return edited

    def obstacles(self, state: Mapping[str, Any]) -> Iterator[str]:
        """Yields what keeps this state from being restored exactly."""
        for name, (_, _, packed) in self._other_constants(state):
            if packed is None:
                yield (
                    f'the large buffer "{name}" is not stored, as training does not change it, but '
                    "the script has now built it with other values. Build the model after seeding "
                    f"the framework with {state['constants'][1]}, which was the seed of that run."
                )
        if "constants" not in state or state["constants"][2]:
            return
        for name, tensor in self._split()[1].items():
            hidden = name in self._originals and name not in state["changed"] and tensor is not None
            hidden = hidden and self._has_changed(name, tensor, compare=True)
            if hidden and self._originals[name].watch is _Watch.CHANGED_UNSEEN:
                yield (
                    f'the buffer "{name}" was written through .data or NumPy, and it is not known '
                    "in which step. Write to the buffer itself, or make it persistent."
                )

    def _other_constants(self, state: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yields the summaries of the state's constants that this script has built differently."""
        if "constants" in state and state["constants"][0] != self._summaries:
            own = unpack(self._summaries)
            for name, summary in unpack(state["constants"][0]).items():
                if name in own and name not in state["changed"] and summary[:2] != own[name][:2]:
                    yield name, summary

    # ---- Restoring

    def restore(self, state: Mapping[str, Any]) -> None:
        if "constants" not in state:
            self.set_exported(state["buffers"])
            return
        resized = self._resized_modules(_shapes(*self._split()))
        for holder in self._holders:
            if holder.prefix in resized or holder.prefix in state["attributes"]:
                changed = state["attributes"].get(holder.prefix, {})
                vars(holder.module).update(self._scalars_at_first(holder) | changed)
        self.set_exported(state["buffers"])
        values = {name: tensor for name, (tensor, _) in state["changed"].items()}
        values |= {name: unpack(own[2]) for name, own in self._other_constants(state) if own[2]}
        for name, (holder, key) in self._places([*self._originals, *values]).items():
            if name in values:
                self._set_other(name, holder, key, values[name])
                if name in state["changed"] and state["changed"][name][1]:
                    holder.unsaved.add(key)
            elif name not in state["unset"]:
                self._reset(self._originals[name], holder, key)

    def drop_newer(self, state: Mapping[str, Any]) -> None:
        """Removes the buffers that an iteration has made after this snapshot of the same run."""
        exported, others = self._split()
        known = {*state["buffers"], *state["changed"], *self._first_shapes} - {*state["unset"]}
        for name, (holder, key) in self._places((exported | others).keys() - known).items():
            if name in state["unset"]:
                holder.buffers[key] = None
            else:
                del holder.buffers[key]
                holder.unsaved.discard(key)

    def set_exported(self, values: Mapping[str, Any]) -> None:
        for name, (holder, key) in self._places(values).items():
            holder.put(key, self._filled(holder.get(key), values[name]))

    def _set_other(self, name: str, holder: Holder, key: str, value: Any) -> None:
        # A tensor that the loop has put here may be a view of anything, so it is not written to.
        original, target = self._originals.get(name), None
        if original is not None:
            target = original.tensor if holder.get(key) is original.tensor else None
            original.watch = _Watch.CHANGED
        holder.put(key, self._filled(target, value))

    def _reset(self, original: _Original, holder: Holder, key: str) -> None:
        if pack(original.tensor) != original.packed:
            original.tensor = self._filled(original.tensor, unpack(original.packed))
            original.watch = _Watch.CHANGED  # The repeated iteration will write to it again.
        holder.put(key, original.tensor)

    def _places(self, names: Iterable[str]) -> dict[str, tuple[Holder, str]]:
        """Leaves out the buffers of modules that this model lacks."""
        places = {}
        for name in names:
            prefix = _prefix_of(name)
            key = name.removeprefix(prefix)
            for holder in self._by_prefix.get(prefix, ()):
                if holder.only is None or key in holder.only:
                    places[name] = holder, key
        return places
