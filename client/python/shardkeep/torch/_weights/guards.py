"""Makes the first use of a parameter after `step()` wait for its new value.

While its value is on its way, a parameter's class is a subclass of its own that sees every
operation. The first that needs the value waits, and restores the class, so later ones cost nothing.
A few of PyTorch's functions do not ask the class. For those, the parameter's memory is a trap.

On a GPU, training does not wait on the host. Each stream that uses the parameter follows its
broadcast, and the guard stays until all ranks have confirmed that. The trap is taken away only for
an operation of the forward pass, and again for the backward pass. So whatever would save the value
still waits for the confirmation, and raises if the broadcast has failed. An operation that returns
a view waits too, since no guard would see what becomes of the view.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_leaves

from shardkeep import _native
from shardkeep._native import Purpose
from shardkeep.torch._gradients.watch import change_class, class_of
from shardkeep.torch._meshes.dtensors import local_of
from shardkeep.torch._runtime.purpose import purpose, serves_training
from shardkeep.torch._runtime.stream import HomeStream
from shardkeep.torch._weights.arena import Weights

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
    [torch.Tensor.data.__get__, torch.clone, torch.detach]  # type: ignore[attr-defined]
    + [getattr(torch.Tensor, name) for name in ("clone", "cpu", "detach", "item", "tolist")]
)
# What gives the parameter other memory.
_ASSIGNMENTS = frozenset(
    [torch.Tensor.data.__set__, torch.Tensor.set_]  # type: ignore[attr-defined]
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
        elif cls._guards.on_gpu and _may_follow(func, types):
            with torch._C.DisableTorchFunctionSubclass():
                result = _run_ahead(found, lambda: func(*args, **kwargs))
                if not isinstance(result, torch.Tensor) or result.device == cls._guards.device:
                    return result
            # The value has left the GPU, so it is read again once it is sure.
        for parameter in found:
            lift(parameter)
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
        return self._guards.piece_of(self)

    @_local_tensor.setter
    def _local_tensor(self, value: Any) -> None:
        lift(self)._local_tensor = value


def _may_follow(func: Callable[..., Any], types: Sequence[type[Any]]) -> bool:
    """Whether the operation can run with the guards in place, ahead of the confirmation."""
    # It would run past the __torch_function__ of every class, and so none other may have one.
    kinds = (kind._unguarded if issubclass(kind, _Guarded) else kind for kind in types)
    plain = all(
        kind is torch.Tensor or kind.__torch_function__ is torch._C._disabled_torch_function_impl
        for kind in kinds
    )
    return plain and func not in _EXPORTS and func not in _ASSIGNMENTS and serves_training()


def lift(parameter: Any) -> Any:
    """Waits for a parameter's value if it is guarded, and returns the parameter."""
    if isinstance(parameter, _Guarded):
        parameter._guards.await_value(parameter._guards.index_of(parameter))
    return parameter


def _run_ahead(parameters: Sequence[Any], operation: Callable[[], Any]) -> Any:
    """Runs an operation of training on these parameters, without waiting on the host if it can."""
    guarded = [(p._guards, p._guards.index_of(p)) for p in parameters if isinstance(p, _Guarded)]
    opened = [(guards, index) for guards, index in guarded if guards.open(index)]
    try:
        result = operation()
    finally:
        for guards, index in opened:
            guards.close(index)
    with torch._C.DisableTorchFunctionSubclass():
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        # A change in place would take a view's own node out of the graph, but not its base's.
        nodes = {(t if t._base is None else t._base).grad_fn for t in outputs} - {None}
        # Apart from a number, such as an address for a kernel, a result may hide a view or a node.
        opaque = not outputs and not isinstance(result, int)
        for guards, index in guarded:
            if opaque or any(guards.is_alias(output, index) for output in outputs):
                guards.await_value(index)
    for node in nodes:
        node.register_prehook(functools.partial(_open_for_backward, guarded))
    return result


def _open_for_backward(parameters: Sequence[tuple["Guards", int]], _: Any) -> None:
    for guards, index in parameters:
        if torch.is_grad_enabled():  # The nodes that this pass creates will have no hooks.
            guards.await_value(index)
        else:
            guards.open(index)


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
        weights: Weights,
        stream: HomeStream,
    ) -> None:
        self.device = stream.device
        self.on_gpu = stream.device.type != "cpu"
        self._native = native
        self._homes = weights.homes
        self._traps = weights.traps
        self._stream = stream
        self._parameters = pieces
        self._open: set[int] = set()  # The guarded parameters whose traps are away.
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
        # Since the last step: the pairs of a bucket and the handle of a stream that follows it.
        self._followed: set[tuple[int, int]] = set()
        self._within = collections.defaultdict(list)  # By bucket: what lies in no other.
        for index, (first, end) in enumerate(self._buckets):
            if end == first + 1:
                self._within[first].append(index)

    def set_all(self) -> None:
        self._followed.clear()
        self._open.clear()
        for index, trap in self._traps.items():
            parameter = self._parameters[index]
            parameter.data = trap
            parameter.__class__ = self._classes[type(parameter)]
            if (whole := self._spread.get(index)) is not None:
                whole.__class__ = self._classes[type(whole)]

    def lift_all(self) -> None:
        self._native.synchronize()
        self._restore(self._traps)

    def index_of(self, parameter: object) -> int:
        return self._indices[id(parameter)]

    def is_alias(self, tensor: torch.Tensor, index: int) -> bool:
        if isinstance(tensor, _Guarded):  # An operation may return the parameter itself.
            return self._indices.get(id(tensor)) == index
        return torch._C._is_alias_of(local_of(tensor), self._homes[index])

    def await_value(self, index: int) -> None:
        """Also lifts the guards of the parameters that arrive with this one."""
        self._native.await_weights(index)
        self._restore([index, *self._within[self._buckets[index][1] - 1]])

    def open(self, index: int) -> bool:
        """Lets the current stream use the value, which may be garbage after a fault.

        Returns whether the caller must close it again. The end of a backward pass does that itself.
        """
        if not isinstance(self._parameters[index], _Guarded):
            return False
        self.follow(index)
        if self._native.weights_are_whole():
            self._restore(self._traps)
            return False
        if index in self._open:
            return False
        self._open.add(index)
        self._point_at(index, self._homes)
        if purpose() is not Purpose.BACKWARD:
            return True
        torch.autograd.Variable._execution_engine.queue_callback(lambda: self.close(index))
        return False

    def close(self, index: int) -> None:
        if index in self._open:
            self._open.remove(index)
            self._point_at(index, self._traps)

    def follow(self, index: int) -> None:
        """Makes the current stream wait for the parameter's broadcast."""
        stream = self._stream.current_handle()
        wanted = {(bucket, stream) for bucket in range(*self._buckets[index])}
        if not wanted <= self._followed:
            self._native.follow_weights(index, stream)
            self._followed |= wanted

    def piece_of(self, parameter: object) -> torch.Tensor:
        """Returns a DTensor's piece, which the caller may use past its guard."""
        index = self.index_of(parameter)
        if self.on_gpu and (index in self._open or purpose() is Purpose.BACKWARD):
            self.open(index)
        else:
            self.await_value(index)
        return self._parameters[index]

    def run_unguarded(self, indices: Sequence[int], code: Callable[[], Any]) -> Any:
        """Runs code that must see no guard, and uses these parameters on the current stream."""
        parameters = [self._parameters[index] for index in indices]

        def run() -> Any:
            guarded = [(t, class_of(t)) for index in indices for t in self._guarded_tensors(index)]
            for tensor, _ in guarded:
                change_class(tensor, tensor._unguarded)
            try:
                return code()
            finally:
                for tensor, kind in guarded:
                    change_class(tensor, kind)

        if serves_training():
            return _run_ahead(parameters, run)
        for parameter in parameters:
            lift(parameter)
        return code()

    def _point_at(self, index: int, memory: dict[int, torch.Tensor]) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._parameters[index].data = memory[index]

    def _guarded_tensors(self, index: int) -> list[_Guarded]:
        tensors: list[object] = [self._parameters[index], self._spread.get(index)]
        return [tensor for tensor in tensors if isinstance(tensor, _Guarded)]

    def _restore(self, indices: Iterable[int]) -> None:
        for index in indices:
            parameter: Any = self._parameters[index]
            if isinstance(parameter, _Guarded):
                self._open.discard(index)
                change_class(parameter, parameter._unguarded)
                self._parameters[index].data = self._homes[index]
                if isinstance(whole := self._spread.get(index), _Guarded):
                    change_class(whole, whole._unguarded)
