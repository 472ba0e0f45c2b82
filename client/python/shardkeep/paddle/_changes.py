"""Notices that a wrapped model has gained or replaced parameters."""

import itertools
import operator
from typing import Any

from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._manifest import Manifest


class ModelWatch:
    """Compares the layers' members with what they were, which is cheap enough for every step."""

    def __init__(self, model: Any, manifest: Manifest) -> None:
        self._model, self._manifest = model, manifest
        self._names = frozenset(itertools.chain.from_iterable(manifest.all_names))
        self._scan()

    def strangers(self) -> dict[str, Any]:
        """Returns the model's parameters that the workers do not hold, by name."""
        members = self._read_members()
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            self._scan()
        return self._strangers

    def check(self) -> None:
        """Raises for a new parameter, unless it is frozen and has taken no other's place."""
        for name, parameter in self.strangers().items():
            if not parameter.stop_gradient or name in self._names:
                raise UsageError(
                    f'"{name}" was added or replaced after the model was wrapped, so the workers '
                    "do not hold it. Create all parameters before wrapping; they may stay frozen "
                    "until they are needed. To give one new values, call its set_value."
                )

    def _scan(self) -> None:
        named = list(self._model.named_sublayers(include_self=True))
        self._layers = [layer for _, layer in named]
        self._members = self._read_members()
        self._strangers = {
            f"{path}.{key}".removeprefix("."): parameter
            for path, layer in named
            for key, parameter in _internals.parameters_of(layer).items()
            if parameter is not None and id(parameter) not in self._manifest.indices
        }

    def _read_members(self) -> list[Any]:
        parameters = map(_internals.parameters_of, self._layers)
        dicts = itertools.chain(parameters, map(_internals.sublayers_of, self._layers))
        return list(itertools.chain.from_iterable(map(dict.values, dicts)))  # It fetches nothing.
