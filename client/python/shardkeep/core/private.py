"""Looks up and patches a framework's private names, for the adapters' `_internals` modules."""

import contextlib
import functools
import pkgutil
import re
from collections.abc import Callable
from typing import Any, NoReturn

from shardkeep.errors import ShardkeepError


class _Missing:
    """Takes the place of a name that this release lacks, so that only its use fails."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ShardkeepError(
            f"this release of the framework lacks {self._name}, which Shardkeep needs. Install a "
            "release that the docs list as tested."
        )

    __getattr__ = __call__


def find(*names: str) -> Any:
    """Returns the object that a name such as "package.module:Class.method" stands for.

    Any further names are those that it has in other releases.
    """
    for name in names:
        with contextlib.suppress(ImportError, AttributeError):
            return pkgutil.resolve_name(name)
    return _Missing(names[0])


@functools.cache
def patch(name: str, replacement: Callable[..., Any]) -> None:
    """Routes calls of the named function to `replacement(original, ...)`. Repeats do nothing."""
    original = find(name)
    owner, attribute = re.split(r"[.:](?=\w+$)", name)
    routed = functools.wraps(original)(lambda *a, **k: replacement(original, *a, **k))
    setattr(find(owner), attribute, routed)
