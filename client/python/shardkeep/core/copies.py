"""Checks what a script copies out of its model outside the loops, which a replay copies again."""

import gc
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from shardkeep.core.keeping import Keeping
from shardkeep.core.script import Record
from shardkeep.errors import UsageError


class Digests(Protocol):
    def digest(self, tensors: Iterable[Any]) -> int:
        """Returns a checksum of the tensors' bits."""


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    else:
        yield value


class ModelCopies:
    """Compares the state dicts and the copies of a model with those of the undisturbed run."""

    def __init__(self, keeping: Keeping, model: Any, digests: Digests) -> None:
        self._keeping = keeping
        self._script = keeping.script
        self._model = model
        self._digests = digests
        self._copies: weakref.WeakSet[Any] = weakref.WeakSet()
        self._collected = True  # No copy has been made since garbage was last collected.

    def digest_of_model(self) -> int:
        return self._digests.digest(self._model.parameters())

    def take_state_dict(self, module: Any | None, past: Record | None) -> None:
        """Notes a module's state dict, or the optimizer's, or raises if it is not what it was."""
        digest = self._digests.digest([*module.parameters(), *module.buffers()] if module else [])
        self._keeping.commit_deferred()
        position = self._script.position
        entry = *position, self._keeping.native.committed_steps(), digest
        if past is None:
            recent = [e for e in self._script.record.state_dicts if e[0] >= position.loops - 1]
            self._script.edit().state_dicts = [*(e for e in recent if e != entry), entry]
        elif entry not in past.state_dicts:
            raise UsageError(
                "the script takes a state dict in code that the job is already past, and would get "
                "today's values in place of those that it got then. Loop over job.epochs(n), which "
                "skips the epochs that are past, and take the state dict after the epoch's steps. "
                "If the epoch changes weights by hand before an sk.save, take it after that save."
            )

    def note_copy(self, module: Any) -> None:
        self._copies.add(module)
        self._collected = False

    def succeed(self, earlier: "ModelCopies") -> None:
        """Takes over the copies of a model that has been joined into this one."""
        for module in earlier._copies:
            self.note_copy(module)

    def untracked(self) -> list[int]:
        """Returns a digest of each copy that the script still holds, and does not track."""
        if not self._collected and self._copies:
            gc.collect()
        self._collected = True
        if not self._copies:
            return []
        tracked = self._keeping.tracked
        held = {id(v) for item in tracked.objects for v in getattr(item, "__dict__", {}).values()}
        tensors = _leaves(tracked.read()["objects"])
        addresses = {tensor.data_ptr() for tensor in tensors if hasattr(tensor, "data_ptr")}
        return [
            self._digests.digest(module.parameters())
            for module in self._copies
            if id(module) not in held
            and not any(parameter.data_ptr() in addresses for parameter in module.parameters())
        ]

    def check(self, expected: list[int], borrowed: bool) -> None:
        """Raises if the copies are not those with which the undisturbed run began this loop."""
        own = self.untracked() if expected else []
        # The first rank may have copies that a new member has no reason to make.
        if Counter(expected) - Counter(own) and (own or not borrowed):
            raise UsageError(
                "the script has copied the model before its loop, and after a restart or a resume "
                "that copy has other weights than it had. List the copy in track, delete it once "
                "it is not needed, or make it from weights that are the same in every run and on "
                "every rank."
            )
