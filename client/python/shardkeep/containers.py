"""Restores a tracked dict, list or set so that other references to its contents stay valid."""

from collections.abc import Collection, Iterator
from typing import Any

Path = tuple[Any, ...]


def _parts(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yields `value` and everything within it that can change in place, each with its path."""
    if isinstance(value, dict | list | set) or getattr(value, "ndim", None) is not None:
        yield path, value
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts(item, (*path, key))


def _fill(target: Any, value: Any) -> Any:
    """Copies `value` into `target` and returns `target`, or returns `value` if it cannot."""
    if isinstance(target, dict | list | set):
        target.clear()
        (target.extend if isinstance(target, list) else target.update)(value)
    elif (target.shape, target.dtype) != (value.shape, value.dtype):
        return value
    elif hasattr(target, "set_value"):
        target.set_value(value)
    elif hasattr(target, "copy_"):
        target.data.copy_(value)
    elif getattr(getattr(target, "flags", None), "writeable", False):
        target[...] = value
    else:
        return value
    return target


class Container:
    """Restores in place each item that the loop has not replaced, since a model may share it.

    An item that the loop has replaced is replaced again, because writing to the old one could
    change whatever that is a view of.
    """

    def __init__(self, root: Any) -> None:
        self.root = root
        self._first = dict(_parts(root))

    def unmoved(self) -> list[Path]:
        return [path for path, part in self._first.items() if self._at(path) is part]

    def restore(self, state: Any, unmoved: Collection[Path]) -> None:
        in_place = {path: self._first[path] for path in {(), *unmoved} & self._first.keys()}

        def merge(value: Any, path: Path) -> Any:
            if isinstance(value, dict):
                for key in value:
                    value[key] = merge(value[key], (*path, key))
            elif isinstance(value, list | tuple):
                value = type(value)(merge(item, (*path, i)) for i, item in enumerate(value))
            return _fill(in_place[path], value) if path in in_place else value

        merge(state, ())

    def _at(self, path: Path) -> Any:
        value = self.root
        for key in path:
            if isinstance(value, dict):
                value = value.get(key)
            elif isinstance(value, list | tuple) and isinstance(key, int) and key < len(value):
                value = value[key]
            else:
                return None
        return value
