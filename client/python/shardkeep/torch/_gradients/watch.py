"""Notices accesses to `.grad` while it does not hold the group's truth.

That is when a gradient may be assigned by hand, and so is one rank's, and when this rank has none
but another may. For that time a parameter's class is a subclass of its own that tells of accesses.
Its own may be a guard's class, which can come and go underneath.
"""

import copy
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

_GRAD: Any = torch.Tensor.grad
# Reads `.grad` past a watch.
gradient_of: Callable[[Any], torch.Tensor | None] = _GRAD.__get__
# Takes the parameter, and whether its gradient is about to be read or replaced.
Listener = Callable[[Any, bool], None]


class _Watched:
    """The first base of a watched parameter's class."""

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
        _GRAD.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy is of the parameter's own class."""
        watch = self._watch
        unwatch(self)
        try:
            return copy.deepcopy(self, memo)
        finally:
            watch.begin(self)


def unwatch(parameter: Any) -> bool:
    """Restores the parameter's class, and returns whether it was being watched."""
    watched = isinstance(parameter, _Watched)
    if watched:
        parameter.__class__ = parameter._unwatched
    return watched


def class_of(parameter: Any) -> type[Any]:
    """Returns the parameter's class, apart from any watch."""
    return parameter._unwatched if isinstance(parameter, _Watched) else type(parameter)


def change_class(parameter: Any, kind: type[Any]) -> None:
    """A watched parameter stays watched."""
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
