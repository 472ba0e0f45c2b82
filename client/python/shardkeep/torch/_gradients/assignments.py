"""Notices when the script assigns a tensor to a parameter's `.grad`, and when it changes that.

PyTorch has no hook for an assignment, so the parameter's class gets a property in its place.
Its getter is PyTorch's own, and other parameters of that class behave as before.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep.torch import _internals

_GRAD: Any = torch.Tensor.grad
# These read and write `.grad` without being intercepted.
gradient_of: Callable[[Any], torch.Tensor | None] = _GRAD.__get__
set_gradient: Callable[[Any, torch.Tensor | None], None] = _GRAD.__set__
_unreported: set[int] = set()  # These are the ids of parameters.


class ReportingHook:
    """Is a hook for a parameter's accumulated gradient, which also hears of assignments."""

    __slots__ = ()

    def on_assignment(self, gradient: torch.Tensor) -> None:
        raise NotImplementedError


def hooks_of(parameter: object) -> list[ReportingHook]:
    hooks = getattr(parameter, _internals.ACCUMULATE_HOOKS, None) or {}
    return [hook for hook in hooks.values() if isinstance(hook, ReportingHook)]


def assign(parameter: Any, gradient: torch.Tensor | None) -> None:
    """Carries out the script's `parameter.grad = gradient`."""
    set_gradient(parameter, gradient)
    if gradient is not None:
        _report(parameter, gradient)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _report(parameter: Any, gradient: torch.Tensor) -> None:
    for hook in () if id(parameter) in _unreported else hooks_of(parameter):
        hook.on_assignment(gradient)


def report_assignments(kind: type[Any]) -> None:
    """Gives a class of parameters the property, unless it already has a `.grad` of its own."""
    for name in ("grad", _internals.GRADIENT_ALIAS):
        if getattr(kind, name) is getattr(torch.Tensor, name):
            setattr(kind, name, property(gradient_of, assign, _GRAD.__delete__))


@contextlib.contextmanager
def unreported(parameter: Any) -> Iterator[None]:
    """Surrounds an optimizer's own code, whose assignments are not the script's gradients."""
    _unreported.add(id(parameter))
    try:
        yield
    finally:
        _unreported.discard(id(parameter))


class Assigned:
    """Tells whether a tensor is changed in place later on, without holding its memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided:
            tensor = tensor.detach()  # It goes on sharing the count of changes.
            tensor.data = tensor.new_empty(0)
        self._alias, self._version = tensor, _internals.version_of(tensor)

    def has_changed(self) -> bool:
        return bool(_internals.version_of(self._alias) != self._version)
