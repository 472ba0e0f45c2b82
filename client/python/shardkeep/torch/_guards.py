"""Makes the first use of a parameter after `step()` wait for its new value.

While its value is on its way, a parameter's class is a subclass of its own that sees every
operation. The first that needs the value waits, and restores the class, so later ones cost nothing.
A few of PyTorch's functions do not ask the class. For those, the parameter's memory is a trap.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from shardkeep import _native
from shardkeep.torch._stream import HomeStream

if TYPE_CHECKING:
    from shardkeep.torch._weights import Weights

_GRAD: Any = torch.Tensor.grad
_PROPERTIES = (
    "device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_sparse",
    "layout", "ndim", "requires_grad", "shape",
)  # fmt: skip
_METHODS = (
    "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "numel",
    "requires_grad_", "size", "stride",
)  # fmt: skip
# What does not need the value.
_METADATA = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(torch.Tensor, name).__set__ for name in ("grad", "requires_grad")]
    + [getattr(torch.Tensor, name) for name in _METHODS]
)

# What hands the value out as it is.
_EXPORTS = frozenset(
    [torch.Tensor.data.__get__, torch.detach]  # type: ignore[attr-defined]
    + [getattr(torch.Tensor, name) for name in ("clone", "cpu", "detach", "item", "tolist")]
)


class _Guarded:
    """The first base of a guarded parameter's class."""

    _guards: ClassVar["Guards"]
    _unguarded: ClassVar[type[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._unguarded(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        found = list(_guarded_in([args, list(kwargs.values())]))
        if not found:  # It is in some container that is not known here.
            cls._guards.lift_all()
        # What is computed for a backward pass is checked by the next vote, and other reads are not.
        checked = torch.is_grad_enabled() and func not in _EXPORTS
        for parameter in found:
            lift(parameter, checked)
        return func(*args, **kwargs)

    # Every step reads and clears this, and the way above costs several times as much.
    @property
    def grad(self) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _GRAD.__get__(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            _GRAD.__set__(self, value)

    # These would otherwise pass the guarded class on to their results.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return lift(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return lift(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(lift(self))


class _GuardedSpread(_Guarded):
    """The same for a DTensor, whose methods go straight for its piece."""

    @property
    def _local_tensor(self) -> Any:
        return lift(self)._local_tensor

    @_local_tensor.setter
    def _local_tensor(self, value: Any) -> None:
        lift(self)._local_tensor = value


def lift(parameter: Any, checked: bool = False) -> Any:
    """Waits for a parameter's value if it is guarded, and returns the parameter."""
    if isinstance(parameter, _Guarded):
        parameter._guards.await_value(parameter, checked)
    return parameter


def _guarded_in(values: Sequence[Any]) -> Iterator[_Guarded]:
    for value in values:
        if isinstance(value, _Guarded):
            yield value
        elif isinstance(value, list | tuple):
            yield from _guarded_in(value)


class Guards:
    """The guards of one model."""

    def __init__(
        self,
        native: _native.Model,
        parameters: Sequence[torch.Tensor],
        pieces: Sequence[torch.Tensor],
        weights: "Weights",
        stream: HomeStream,
    ) -> None:
        self._native = native
        self._homes = weights.homes
        self._traps = weights.traps
        self._stream = stream
        self._parameters = pieces
        # By index: the DTensors, which are guarded along with their pieces.
        self._spread = {i: p for i, p in enumerate(parameters) if p is not pieces[i]}
        self._indices = {id(p): i for i, p in [*enumerate(pieces), *self._spread.items()]}
        self.follow_plan()
        bases = {type(piece): _Guarded for piece in pieces}
        bases |= {type(whole): _GuardedSpread for whole in self._spread.values()}
        self._classes = {
            kind: type(kind.__name__, (base, kind), {"_guards": self, "_unguarded": kind})
            for kind, base in bases.items()
        }

    def follow_plan(self) -> None:
        self._buckets = [self._native.buckets(index) for index in range(len(self._parameters))]
        self._within = collections.defaultdict(list)  # By bucket: what lies in no other.
        for index, (first, end) in enumerate(self._buckets):
            if end == first + 1:
                self._within[first].append(index)

    def set_all(self) -> None:
        for index, trap in self._traps.items():
            parameter = self._parameters[index]
            parameter.data = trap
            parameter.__class__ = self._classes[type(parameter)]
            if (whole := self._spread.get(index)) is not None:
                whole.__class__ = self._classes[type(whole)]

    def lift_all(self) -> None:
        self._native.synchronize()
        self._restore(self._traps)

    def await_value(self, parameter: object, checked: bool) -> None:
        """Also lifts the guards of the parameters that arrive with this one.

        If the use is `checked`, only the GPU's stream waits, and may get garbage after a fault.
        """
        index = self._indices[id(parameter)]
        if checked and self._stream.is_current():
            self._native.follow_weights(index, self._stream.handle)
        else:
            self._native.await_weights(index)
        self._restore([index, *self._within[self._buckets[index][1] - 1]])

    def _restore(self, indices: Iterable[int]) -> None:
        for index in indices:
            parameter: Any = self._parameters[index]
            if isinstance(parameter, _Guarded):
                parameter.__class__ = parameter._unguarded
                self._parameters[index].data = self._homes[index]
                if isinstance(whole := self._spread.get(index), _Guarded):
                    whole.__class__ = whole._unguarded
