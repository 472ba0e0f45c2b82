"""Implements small collectives over plain data, which need no model and survive a fault."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack
from shardkeep.session import session

# During a step, the loop appends the function that gathers values as a part of that step.
IN_STEP: list[Callable[[bytes], list[bytes]]] = []


def _extreme(name: str, builtin: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def combine(first: Any, second: Any) -> Any:
        if hasattr(first, name):
            return getattr(first, name)(second)
        if hasattr(first, "clip"):
            return first.clip(second, None) if builtin is max else first.clip(None, second)
        return second if second != second else builtin(first, second)  # NaN propagates.

    return combine


_OPERATIONS = {
    "sum": operator.add,
    "mean": operator.add,
    "max": _extreme("maximum", max),
    "min": _extreme("minimum", min),
}


def gather(call: str, value: Any) -> list[Any]:
    """Returns all ranks' values. `call` names the collective, and must be the same on all ranks."""
    packed = pack((call, value))
    # A single rank asks its worker too, so that a trainer that starts later finds the answer.
    parts = IN_STEP[-1](packed) if IN_STEP else session().all_gather(packed, False)
    calls, values = zip(*map(unpack, parts), strict=True)
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise UsageError(
                f"rank {rank} has called {other} where rank 0 has called {calls[0]}. Make the "
                "same collectives on every rank, in the same order."
            )
    return list(values)


def reduce(value: Any, op: str) -> Any:
    """Combines the values in rank order, so that all ranks get the same bits."""
    if op not in _OPERATIONS:
        raise UsageError(f'op is {op!r}. Use "sum", "mean", "max" or "min".')
    return _combine(gather(f"all_reduce({op})", value), op)


def _outline(value: Any) -> Any:
    if isinstance(value, Mapping):
        return set(value)
    return len(value) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))


def _combine(values: list[Any], op: str) -> Any:
    first = values[0]
    if any(_outline(value) != _outline(first) for value in values):
        raise UsageError("the ranks' values differ in shape or keys. Use all_gather for those.")
    if isinstance(first, Mapping):
        return {key: _combine([value[key] for value in values], op) for key in first}
    if isinstance(first, list | tuple):
        return type(first)(_combine(list(parts), op) for parts in zip(*values, strict=True))
    if first is None or isinstance(first, str | bytes):
        raise UsageError(f"all_reduce takes numbers and tensors, and not {first!r}.")
    total = functools.reduce(_OPERATIONS[op], values)
    return total / len(values) if op == "mean" else total
