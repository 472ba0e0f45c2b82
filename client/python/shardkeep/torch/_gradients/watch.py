"""Intercepts accesses to `.grad` while it may not reflect the group's gradient.

That is the case when the script has assigned this rank's gradient by hand, and when only other
ranks may have one. Meanwhile the parameter is given a subclass that reports accesses. The class
below that one may be a guard's (see `_weights/guards.py`), which can come and go independently.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from shardkeep.torch._gradients.assignments import assign, gradient_of

# A listener takes the parameter, and True for a read of `.grad` or False for an assignment.
Listener = Callable[[Any, bool], None]


class _Watched:
    """This is the first base of a watched parameter's class."""

    _watch: ClassVar["Watch"]
    _unwatched: ClassVar[type[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._unwatched(*args, **kwargs)

    @property
    def grad(self) -> Any:
        if listener := self._watch.listener():
            listener(self, True)
        return gradient_of(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        if listener := self._watch.listener():
            listener(self, False)
        assign(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Returns a copy that has the parameter's original class."""
        watch = self._watch
        unwatch(self)
        try:
            return copy.deepcopy(self, memo)
        finally:
            watch.begin(self)


def unwatch(parameter: Any) -> None:
    """Restores the parameter's class."""
    if issubclass(type(parameter), _Watched):  # `isinstance` is slow to say no.
        parameter.__class__ = parameter._unwatched


def unwatch_all(parameters: Sequence[Any]) -> None:
    if any(issubclass(kind, _Watched) for kind in set(map(type, parameters))):
        for parameter in parameters:
            unwatch(parameter)


def class_of(parameter: Any) -> type[Any]:
    """Returns the parameter's class, apart from any watch."""
    return parameter._unwatched if isinstance(parameter, _Watched) else type(parameter)


def change_class(parameter: Any, kind: type[Any]) -> None:
    """Changes the parameter's class, so that a watched parameter stays watched."""
    watched = isinstance(parameter, _Watched)
    parameter.__class__ = parameter._watch.class_over(kind) if watched else kind


class Watch:
    """Calls a method before each access to the `.grad` of a watched parameter."""

    def __init__(self, listener: Listener) -> None:
        self.listener = weakref.WeakMethod(listener)
        self._classes: dict[type[Any], type[Any]] = {}

    def begin(self, parameter: Any) -> None:
        if not isinstance(parameter, _Watched):
            parameter.__class__ = self.class_over(type(parameter))

    def class_over(self, kind: type[Any]) -> type[Any]:
        if kind not in self._classes:
            attributes = {"_watch": self, "_unwatched": kind}
            self._classes[kind] = type(kind.__name__, (_Watched, kind), attributes)
        return self._classes[kind]
