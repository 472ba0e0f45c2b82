"""Stores the plain part of a state that the script has not asked to track.

Such a state must not fail a run that no fault disturbs. So whatever is not plain data is replaced
by a placeholder, and stays as the script has built it. The placeholder holds a digest, which shows
whether that is good enough.
"""

import hashlib
import pickle
from collections import Counter, OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from shardkeep.errors import UsageError
from shardkeep.packing import pack

SCALARS = frozenset({type(None), bool, int, float, str})
_PLACEHOLDER = "<not stored>"


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, dict) and _PLACEHOLDER in value


def _is_reference(value: Any) -> bool:
    """Returns whether this is code, or is restored elsewhere, as a parameter or a scheduler is."""
    is_parameter = getattr(value, "requires_grad", False) and getattr(value, "is_leaf", False)
    return bool(callable(value) or hasattr(value, "optimizer") or is_parameter)


def _digest(value: Any) -> str:
    try:
        return hashlib.blake2b(pickle.dumps(value), digest_size=8).hexdigest()
    except Exception:  # Pickling runs the class's own code, which may raise anything.
        return str(id(value))


def _like(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    kind = type(mapping)
    return kind(items) if kind in (Counter, OrderedDict) else items  # type: ignore[call-arg,return-value]


def sift(value: Any) -> Any:
    """Returns the value with a placeholder for each part that cannot be packed."""
    if type(value) in SCALARS:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(sift, value))
    if isinstance(value, Mapping) and SCALARS.issuperset(map(type, value)):
        return _like(value, {key: sift(item) for key, item in value.items()})
    if _is_reference(value):
        return {_PLACEHOLDER: None}
    try:
        pack(value)
    except UsageError:
        return {_PLACEHOLDER: (type(value).__name__, _digest(value))}
    return value


def _part(own: Any, key: Any) -> Any:
    if isinstance(own, Mapping):
        return own.get(key)
    has_it = isinstance(own, list | tuple) and isinstance(key, int) and key < len(own)
    return own[key] if has_it else None


def refill(saved: Any, own: Any) -> Any:
    """Returns a copy of `saved`, with the same part of `own` for each placeholder."""
    if _is_placeholder(saved):
        return own
    if isinstance(saved, dict):
        return _like(saved, {key: refill(item, _part(own, key)) for key, item in saved.items()})
    if isinstance(saved, list | tuple):
        return type(saved)(refill(item, _part(own, i)) for i, item in enumerate(saved))
    return saved


def lost_types(saved: Any, own: Any) -> Iterator[str]:
    """Yields the type of each part that was not stored, and that has another value in `own`."""
    if _is_placeholder(saved):
        if (stored := saved[_PLACEHOLDER]) and stored[0] == type(own).__name__:
            yield from [stored[0]] if stored[1] != _digest(own) else []
        elif stored and own is None:
            yield stored[0]
    elif isinstance(saved, dict | list | tuple):
        for key, item in saved.items() if isinstance(saved, dict) else enumerate(saved):
            yield from lost_types(item, _part(own, key))
