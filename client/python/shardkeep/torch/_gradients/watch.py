"""Intercepts accesses to `.grad` while it may not reflect the group's gradient.

That is the case when the script may assign this rank's gradient by hand, and when only other ranks
may have a gradient. Meanwhile the parameter is given a subclass that reports accesses. The class
below that one may be a guard's (see `_weights/guards.py`), which can come and go independently.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

_GRAD: Any = torch.Tensor.grad
# This reads `.grad` without being intercepted.
gradient_of: Callable[[Any], torch.Tensor | None] = _GRAD.__get__
set_gradient: Callable[[Any, torch.Tensor | None], None] = _GRAD.__set__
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
        set_gradient(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Returns a copy that has the parameter's original class."""
        watch = self._watch
        unwatch(self)
        try:
            return copy.deepcopy(self, memo)
        finally:
            watch.begin(self)


def unwatch(parameter: Any) -> bool:
    """Restores the parameter's class, and returns whether it was being watched."""
    watched = issubclass(type(parameter), _Watched)  # `isinstance` is slow to say no.
    if watched:
        parameter.__class__ = parameter._unwatched
    return watched


def unwatch_all(parameters: Sequence[Any]) -> set[int]:
    """Returns the ids of the parameters that were being watched."""
    if not any(issubclass(kind, _Watched) for kind in set(map(type, parameters))):
        return set()
    return set(map(id, filter(unwatch, parameters)))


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
