"""Holds the optimizers of one wrapped model, and what each has in the place of its own state."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._optimizers.runner import Runner
from shardkeep.torch._spec.optimizers import Kind, Method, parameters_of
from shardkeep.torch._state.optimizer import State
from shardkeep.torch._state.shards import Shards
from shardkeep.torch._state.state_dicts import StateDicts
from shardkeep.torch._state.stores import EncodedStore, MomentStore


class Wrapped:
    def __init__(self, optimizer: Any, method: Method, shards: Shards) -> None:
        self.optimizer, self.method = optimizer, method
        if isinstance(method, Kind):
            self.state = State(optimizer, MomentStore(shards, optimizer, method), {})
        else:
            self.state = State(optimizer, EncodedStore(shards, method), method.other_state)
        self.state_dicts = StateDicts(shards, optimizer, self.state)
        self.is_late = False  # It was added after the wrapping, and has not stepped yet.

    def move_to(self, shards: Shards) -> None:
        self.state.store.shards = self.state_dicts.shards = shards


class WrappedOptimizers:
    def __init__(self, optimizers: list[Any], shards: Shards) -> None:
        """It keeps `optimizers` up to date, which the engine's other parts read."""
        self._optimizers, self._shards = optimizers, shards
        self._wrapped: dict[int, Wrapped] = {}  # It also has those that have been replaced.
        # The workers keep one set of moments for each parameter. This says whose, by both ids.
        self._holders: dict[int, int] = {}

    def __iter__(self) -> Iterator[Wrapped]:
        return (self._wrapped[id(optimizer)] for optimizer in self._optimizers)

    def __getitem__(self, optimizer: Any) -> Wrapped:
        return self._wrapped[id(optimizer)]

    def add(self, optimizers: Sequence[Any], methods: Iterable[Method], late: bool) -> None:
        for optimizer, method in zip(list(optimizers), methods, strict=True):
            self._wrapped[id(optimizer)] = wrapped = Wrapped(optimizer, method, self._shards)
            if late:
                wrapped.is_late = True
                self._optimizers.append(optimizer)
            self.claim_moments(wrapped)

    def take_over(self, earlier: "WrappedOptimizers") -> None:
        """Takes the optimizers of a model that has been joined into this one."""
        self._wrapped |= earlier._wrapped
        self._holders |= earlier._holders
        for wrapped in earlier._wrapped.values():
            wrapped.move_to(self._shards)

    def read_counters(self) -> list[dict[str, Any]]:
        """Returns for each optimizer the part of its state that the workers do not hold."""
        return [
            own.method.read_counters() if isinstance(own.method, Runner) else self._extras_of(own)
            for own in self
        ]

    def _extras_of(self, wrapped: Wrapped) -> dict[str, Any]:
        names, indices = self._shards.manifest.names, self._shards.manifest.indices
        extras = wrapped.state.read_extras().items()
        return {names[indices[key]]: entry for key, entry in extras if key in indices}

    def restore_counters(self, counters: Sequence[dict[str, Any]]) -> None:
        manifest = self._shards.manifest
        keys = dict(zip(manifest.names, map(id, manifest.parameters), strict=True))
        for own, saved in zip(self, counters, strict=False):
            if isinstance(own.method, Runner):
                own.method.restore_counters(saved)
            else:
                own.state.restore_extras({keys[name]: saved[name] for name in saved.keys() & keys})

    def claim_moments(self, wrapped: Wrapped) -> None:
        """Makes the moments of its parameters this optimizer's. Another's do not carry over.

        One that was added late replaces the optimizers that had them, as in a second phase.
        """
        keys, own = {*map(id, parameters_of(wrapped.optimizer))}, id(wrapped.optimizer)
        if not isinstance(wrapped.method, Kind):
            return
        taken = {key for key in keys if self._holders.setdefault(key, own) != own}
        for other in [self._wrapped[holder] for holder in {self._holders[key] for key in taken}]:
            listed = any(other.optimizer is optimizer for optimizer in self._optimizers)
            if not listed or taken.isdisjoint(map(id, parameters_of(other.optimizer))):
                continue
            if not wrapped.is_late:
                raise UsageError(
                    "a parameter has been added to a second optimizer. Remove it from the first, "
                    "or give it to both before passing their list to group_sharded_parallel."
                )
            other.state.retire(type(wrapped.optimizer).__name__)
            self._optimizers[:] = [o for o in self._optimizers if o is not other.optimizer]
        wrapped.is_late = False
        indices = self._shards.manifest.indices
        for key in taken:
            self._holders[key] = own
            if key in indices:
                self._shards.native.reset_state(indices[key], _native.TensorHistory("", 0, 0), True)
