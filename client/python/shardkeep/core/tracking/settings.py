"""Keeps a checkpoint from overriding an option that the user has since changed in the script.

A checkpoint's learning rate may differ from the script's because training has changed it, or
because the user has. So each checkpoint also records what the script had set when its run began.
"""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardkeep.core.tracking.opaque import sift
from shardkeep.core.tracking.stages import State, lines_of
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack
from shardkeep.session import notify, session

# A path is ("group", index, key...), ("schedule", name, key...), ("trains", parameter) or
# ("member", parameter).
Path = tuple[Any, ...]
Settings = dict[Path, Any]

# These entries of a scheduler's state follow from its progress, or do not affect training.
_NOT_OPTIONS = frozenset({"last_epoch", "step_count", "last_lr", "verbose"})
_MOST_LISTED = 4


def _flatten(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if type(value) is dict:
        for key, item in value.items():
            if path[0] == "group" or str(key).lstrip("_") not in _NOT_OPTIONS:
                yield from _flatten(item, (*path, key))
    elif type(value) is list and value and all(type(item) is dict for item in value):
        for index, item in enumerate(value):
            yield from _flatten(item, (*path, index))
    else:
        yield path, value


def settings_of(
    groups: Sequence[State], trainable: Mapping[str, bool], schedules: Mapping[str, State]
) -> Settings:
    """Returns a copy of each option, by its path."""
    options: Settings = {}
    members: Settings = {}
    for index, group in enumerate(groups):
        members |= {("member", name): index for name in lines_of(group["params"])}
        own = {key: value for key, value in group.items() if key != "params"}
        options.update(_flatten(sift(own), ("group", index)))
    for name, state in schedules.items():
        options.update(_flatten(sift(state), ("schedule", name)))
    members |= {("member", name): None for name in trainable if ("member", name) not in members}
    copied: Settings = unpack(pack(options))
    return copied | members | {("trains", name): trains for name, trains in trainable.items()}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _same(first: Any, second: Any) -> bool:
    first, second = _plain(first), _plain(second)
    return bool(first == second or repr(first) == repr(second))  # A NaN does not equal itself.


def _name_of(path: Path) -> str:
    kind, owner, *keys = path
    if kind == "trains":
        return f'requires_grad of "{owner}"'
    if kind == "member":
        return f'the parameter group of "{owner}"'
    option = ".".join(str(key).lstrip("_") for key in keys)
    return f"{option} of parameter group {owner}" if kind == "group" else f"{option} of {owner}"


@dataclass(frozen=True)
class _Edit:
    path: Path
    before: Any
    now: Any

    def __str__(self) -> str:
        return f"{_name_of(self.path)} from {_plain(self.before)!r} to {_plain(self.now)!r}"


def _listed(items: Sequence[object]) -> str:
    more = f", and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(map(str, items[:_MOST_LISTED])) + more


def _conflict(edits: Sequence[_Edit], source: str) -> UsageError:
    return UsageError(
        f"the script has changed {_listed(edits)} since the run in {source} began. Training has "
        "built on the old value, so it is not clear what the new one means for the remaining "
        "steps. Set it back, or start anew in another directory. To change it from here on, call "
        "sk.load() on the checkpoint, set the new value after that call, and give steps() another "
        "checkpoint_dir."
    )


@dataclass(frozen=True)
class Saved:
    """Gives access to the options within a checkpoint's state, which `apply` edits in place."""

    state: State
    parameters: list[str]
    schedules: Mapping[str, State]

    def settings(self) -> Settings:
        trainable = dict(zip(self.parameters, map(bool, self.state["trainable"]), strict=False))
        return settings_of(self.state["groups"], trainable, self.schedules)

    def apply(self, edits: Sequence[_Edit], script: Settings) -> None:
        changed = {edit.path: edit.now for edit in edits}
        settings = self.settings() | changed
        self.state["trainable"] = bytes(settings["trains", name] for name in self.parameters)
        if any(path[0] == "member" for path in changed):
            ordered = [path for path in script | settings if path[0] == "member"]
            for index, group in enumerate(self.state["groups"]):
                group["params"] = "\n".join(p[1] for p in ordered if settings.get(p) == index)
        roots: dict[str, Any] = {"group": self.state["groups"], "schedule": self.schedules}
        for (kind, *keys), value in changed.items():
            if kind in roots:
                owner = roots[kind]
                for key in keys[:-1]:
                    owner = owner[key]
                owner[keys[-1]] = unpack(pack(value))


def _schedulers_in(settings: Settings) -> set[str]:
    return {path[1] for path in settings if path[0] == "schedule" and "Scaler" not in path[1]}


class _Record(NamedTuple):
    """Holds what a script has set at each of the moments at which a later run may load."""

    wrapped: Settings  # These are the groups' options at wrapping.
    built: Settings  # These are from before the first load, loop or step.
    adjusted: Settings  # The script has set these between `load` and `steps`.

    def at_loop(self) -> Settings:
        return self.built | self.adjusted

    def encode(self) -> bytes:
        return zlib.compress(pack(self), 1)


def _decode(record: bytes) -> _Record:
    try:
        return _Record(*unpack(zlib.decompress(record)))
    except zlib.error as error:
        raise UsageError(f"the record of the script's options is damaged ({error}).") from error


def map_record(record: bytes, change: Callable[[Path, Any], tuple[Path, Any]]) -> bytes:
    parts = [dict(change(*item) for item in part.items()) for part in _decode(record)]
    return _Record(*parts).encode()


def merge_records(records: Sequence[bytes]) -> bytes:
    """Returns one record for several stages. Where they differ, the first one's value counts."""
    merged = _Record({}, {}, {})
    for record in reversed(records):
        for whole, part in zip(merged, _decode(record), strict=True):
            whole.update(part)
    return merged.encode()


class Script:
    """Holds the options that the script has set, and compares them with a checkpoint's record."""

    def __init__(
        self, wrapped: Settings, current: Callable[[], Settings], is_plain: Callable[[str], bool]
    ) -> None:
        """`is_plain` says whether the options of a named scheduler or scaler may simply change."""
        self._current = current
        self._is_plain = is_plain
        self._own = _Record(wrapped, current(), {})
        self._loaded: Settings | None = None  # It is set from a `load` until the next step.
        self._conflicts: list[_Edit] = []  # The script must set these again before it steps.
        self._source = ""
        self._record: bytes | None = None
        self._written: set[bytes] = set()
        self._said: set[str] = set()

    def record(self) -> bytes:
        if self._record is None:
            # A checkpoint that is saved with an open conflict must still show that conflict.
            before = {edit.path: edit.before for edit in self._conflicts}
            wrapped, built, adjusted = self._own
            self._record = _Record(wrapped | before, built | before, adjusted).encode()
            self._written.add(self._record)
        return self._record

    def has_written(self, record: bytes) -> bool:
        return record in self._written

    def adopt(self, record: bytes) -> None:
        """Takes the running job's record, in a trainer that has been restarted or has joined."""
        if record != self.record():
            self._own = _decode(record)
        self._written.add(record)
        self._record = record

    def has_new_schedules(self, state: State) -> bool:
        """Returns whether the script builds a scheduler that it did not when that run began."""
        recorded = _decode(state["script"]).at_loop()
        return bool(_schedulers_in(self._own.at_loop()) - _schedulers_in(recorded))

    def resume(self, saved: Saved, source: str) -> None:
        """Writes the user's changes into a checkpoint's state, or raises if one is unclear."""
        script = self._own.at_loop()
        if "script" not in saved.state:
            self._mention_differences(script, saved, source)
            return
        recorded = _decode(saved.state["script"]).at_loop()
        for name in sorted(_schedulers_in(recorded) - _schedulers_in(script)):
            raise _conflict([_Edit(("schedule", "the run", "scheduler"), name, None)], source)
        plain, conflicts = self._edits(recorded, script, saved.settings())
        if conflicts:
            raise _conflict(conflicts, source)
        self._honour(plain, script, saved, source)
        self._loaded, self._conflicts, self._record = None, [], None

    def load(self, saved: Saved, source: str) -> None:
        """Does the same for `sk.load`, after which the script may still settle what is unclear."""
        script = {
            path: v for path, v in self._own.built.items() if path[0] in ("group", "schedule")
        }
        if "script" not in saved.state:
            self._mention_differences(script, saved, source)
            return
        wrapped, built, _ = _decode(saved.state["script"])
        # A run that had nothing to load was first seen at its step, when its loop had set the rate.
        unchanged = {p: v for p, v in wrapped.items() if p in script and _same(v, script[p])}
        plain, conflicts = self._edits(built | unchanged, script, saved.settings())
        self._honour(plain, script, saved, source)
        self._conflicts, self._source, self._record = conflicts, source, None

    def note_loaded(self) -> None:
        self._loaded = self._current()

    def before_loop(self) -> None:
        if self._loaded is not None:
            self._own.adjusted.update(self._set_since_load())
            self._record = None

    def before_step(self) -> None:
        """Raises if `sk.load` has overridden a change that the script has not made again."""
        if self._conflicts and self._loaded is not None:
            current = self._current()
            untouched = current.keys() - self._set_since_load().keys()
            if unsettled := [edit for edit in self._conflicts if edit.path in untouched]:
                raise _conflict(unsettled, self._source)
            self._conflicts, self._record = [], None
        self._loaded = None

    def _set_since_load(self) -> Settings:
        loaded = self._loaded or {}
        return {
            path: value
            for path, value in self._current().items()
            if path not in loaded or not _same(value, loaded[path])
        }

    def _edits(
        self, recorded: Settings, script: Settings, saved: Settings
    ) -> tuple[list[_Edit], list[_Edit]]:
        """Returns the changes whose meaning is plain, and the others."""
        plain: list[_Edit] = []
        conflicts: list[_Edit] = []
        for path, now in script.items():
            if path not in recorded or path not in saved or _same(now, recorded[path]):
                continue
            # A scheduler computes each rate from the last, so its options act on past steps too.
            scheduled = not self._is_plain(path[1]) if path[0] == "schedule" else len(path) > 3
            if _same(recorded[path], saved[path]) and not scheduled:
                plain.append(_Edit(path, recorded[path], now))
            elif not _same(now, saved[path]):
                conflicts.append(_Edit(path, recorded[path], now))
        return plain, conflicts

    def _honour(self, edits: list[_Edit], script: Settings, saved: Saved, source: str) -> None:
        if edits:
            saved.apply(edits, script)
            self.say(
                f"the script has changed {_listed(edits)} since the run in {source} began. "
                "Training goes on with the script's value."
            )

    def _mention_differences(self, script: Settings, saved: Saved, source: str) -> None:
        settings = saved.settings()
        differing = [
            f"{_name_of(path)} is {_plain(settings[path])!r}, not the script's {_plain(now)!r}"
            for path, now in script.items()
            if path in settings and not _same(now, settings[path])
        ]
        if differing:
            self.say(
                f"{source} is of an earlier release, and does not say what its script had set. So "
                f"its own values apply: {_listed(differing)}."
            )

    def say(self, text: str) -> None:
        """Tells the user once, although a resume may load the same checkpoint again."""
        if text not in self._said and session().rank == 0:
            self._said.add(text)
            notify(text)
