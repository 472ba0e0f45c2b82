"""Notices gradients that are assigned by hand.

Such a gradient is one rank's. Code that reads it back, to clip it for one, must get the stand-in
for the group's instead. So while an assignment is likely, a parameter's class is a subclass of its
own in which reading `.grad` first hands the gradient over.
"""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from shardkeep.torch._stand_in import StandIn

_GRAD: Any = torch.Tensor.grad
# Reads `.grad` past a watch.
gradient_of: Callable[[Any], torch.Tensor | None] = _GRAD.__get__


class _Watched:
    """The first base of a watched parameter's class."""

    _adopt: ClassVar["weakref.WeakMethod[Callable[[Any], None]]"]
    _unwatched: ClassVar[type[Any]]

    @property
    def grad(self) -> Any:
        gradient = gradient_of(self)
        adopt = self._adopt()
        if gradient is not None and not isinstance(gradient, StandIn) and adopt is not None:
            unwatch(self)
            adopt(self)
        return gradient_of(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        _GRAD.__set__(self, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy is of the parameter's own class."""
        watched = type(self)
        unwatch(self)
        try:
            return copy.deepcopy(self, memo)
        finally:
            self.__class__ = watched


def unwatch(parameter: Any) -> bool:
    """Restores the parameter's class, and returns whether it was being watched."""
    watched = isinstance(parameter, _Watched)
    if watched:
        parameter.__class__ = parameter._unwatched
    return watched


class Watch:
    """Calls the method `adopt` with a parameter whose plain gradient is about to be read."""

    def __init__(self, parameters: Sequence[torch.Tensor], adopt: Callable[[Any], None]) -> None:
        self._classes = {
            kind: type(
                kind.__name__,
                (_Watched, kind),
                {"_adopt": weakref.WeakMethod(adopt), "_unwatched": kind},
            )
            for kind in {type(parameter) for parameter in parameters}
        }

    def begin(self, parameter: torch.Tensor) -> None:
        parameter.__class__ = self._classes.get(type(parameter), type(parameter))
