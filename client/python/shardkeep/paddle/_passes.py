"""Finds out whether the trainer is in a forward or a backward pass."""

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import paddle

from shardkeep.paddle import _internals


def _callers(function: str, kind: type) -> Iterator[Any]:
    """Yields the first argument of each running function of that name, if it is of that kind."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == function and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            if isinstance(first, kind):
                yield first
        frame = frame.f_back


def depth() -> int:
    """Returns how deeply backward passes are nested. `recompute` runs one within a PyLayer."""
    return sum(1 for _ in _callers("backward", paddle.autograd.PyLayerContext))


def in_training_forward() -> bool:
    """Returns whether a layer is running a forward pass that a backward pass can follow."""
    layer = next(_callers("__call__", paddle.nn.Layer), None)
    if layer is None or paddle.is_grad_enabled():
        return layer is not None
    # A PyLayer, such as that of `recompute`, runs its forward without gradients.
    contexts = _callers("forward", paddle.autograd.PyLayerContext)
    return layer.training and next(contexts, None) is not None


class EndOfPass:
    """Runs a callback when the current backward pass ends, unless that pass is a nested one."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.armed = False

    def arm(self) -> None:
        if not self.armed:
            self.armed = True
            _internals.at_end_of_backward(self._fire)

    def _fire(self) -> None:
        self.armed = False
        if depth() == 0:
            self._callback()
