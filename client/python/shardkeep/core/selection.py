"""`exclude_layer`."""

from collections.abc import Sequence
from typing import Any

from shardkeep.errors import UsageError


def excluded_layers(layers: Sequence[Any], exclude_layer: Any, base: type) -> list[Any]:
    """`base` is the class of all layers."""
    single = isinstance(exclude_layer, str | type | int | base)
    found = []
    for entry in [exclude_layer] if single else exclude_layer or ():
        matching = [layer for layer in layers if _matches(layer, entry)]
        if not matching:
            raise UsageError(
                f"{entry!r} in exclude_layer matches no layer of the model. Give a class, its "
                "name, a module or its id."
            )
        found += matching
    return found


def _matches(layer: Any, entry: Any) -> bool:
    if isinstance(entry, str):
        return type(layer).__name__ == entry
    if isinstance(entry, type):
        return isinstance(layer, entry)
    return entry == id(layer) if isinstance(entry, int) else entry is layer
