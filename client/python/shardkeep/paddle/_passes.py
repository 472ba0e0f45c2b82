"""Where in a backward pass the trainer is."""

import sys
from collections.abc import Callable
from types import FrameType

import paddle


def depth() -> int:
    """How many PyLayers are in their backward. `recompute` runs a whole pass within one."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "backward" and code.co_argcount:
            first = frame.f_locals.get(code.co_varnames[0])
            count += isinstance(first, paddle.autograd.PyLayerContext)
        frame = frame.f_back
    return count


class EndOfPass:
    """Calls back when the backward pass in which it was armed ends, unless that is an inner one."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self.armed = False

    def arm(self) -> None:
        if not self.armed:
            self.armed = True
            paddle.base.core.eager._add_backward_final_hook(self._fire)

    def _fire(self) -> None:
        self.armed = False
        if depth() == 0:
            self._callback()
