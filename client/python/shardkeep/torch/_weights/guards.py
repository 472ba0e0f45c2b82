"""Makes the first use of a parameter after `step()` wait for its new value.

Until its value arrives, a parameter is guarded: it has a subclass that sees every operation. The
first operation that needs the value waits and restores the class, so later ones cost nothing. A few
of PyTorch's functions bypass the class, so the parameter's storage is also a trap that raises on
access.

On a GPU, training does not wait on the host. Each stream that uses the parameter waits for its
broadcast, and the guard stays until all ranks have confirmed that. The trap is removed only during
an operation of the forward pass, and again for the backward pass. So whatever would save the value
still waits for the confirmation, and raises if the broadcast has failed. An operation that returns
a view waits too, since no guard would see what becomes of the view.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch

from shardkeep import _native
from shardkeep._native import Purpose
from shardkeep.torch import _internals
from shardkeep.torch._gradients.assignments import assign, gradient_of
from shardkeep.torch._gradients.watch import change_class, class_of
from shardkeep.torch._meshes.dtensors import local_of
from shardkeep.torch._runtime.purpose import purpose, serves_training
from shardkeep.torch._runtime.stream import ModelStream
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._weights.arena import Weights

_PROPERTIES = (
    "device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_sparse",
    "layout", "ndim", "requires_grad", "shape",
)  # fmt: skip
_METHODS = (
    "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point", "numel",
    "requires_grad_", "size", "stride",
)  # fmt: skip
# These operations do not need the value.
_METADATA = frozenset(
    [getattr(torch.Tensor, name).__get__ for name in _PROPERTIES]
    + [getattr(torch.Tensor, name).__set__ for name in ("grad", "requires_grad")]
    + [getattr(torch.Tensor, name) for name in _METHODS]
)

# These operations hand the value out unchanged.
_EXPORTS = frozenset(
    [torch.Tensor.data.__get__, torch.clone, torch.detach]  # type: ignore[attr-defined]
    + [getattr(torch.Tensor, name) for name in ("clone", "cpu", "detach", "item", "tolist")]
)
# These operations give the parameter other memory.
_ASSIGNMENTS = frozenset(
    [torch.Tensor.data.__set__, torch.Tensor.set_]  # type: ignore[attr-defined]
)


class _Guarded:
    """This is the first base of a guarded parameter's class."""

    _guards: ClassVar["Guards"]
    _unguarded: ClassVar[type[Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._unguarded(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with _internals.without_torch_function():
                return func(*args, **kwargs)
        found = list(_guarded_in([args, list(kwargs.values())]))
        if not found:  # The parameter is in a container that `_guarded_in` does not search.
            cls._guards.lift_all()
        elif cls._guards.on_gpu and _may_follow(func, types):
            with _internals.without_torch_function():
                # A compiled backward pass calls operators directly, and keeps its views to itself.
                compiled = hasattr(func, "overloadpacket") and purpose() is Purpose.BACKWARD
                result = _run_ahead(found, lambda: func(*args, **kwargs), compiled)
                if not isinstance(result, torch.Tensor) or result.device == cls._guards.device:
                    return result
            # The result has left the GPU, so it is computed again after the confirmation.
        for parameter in found:
            lift(parameter)
        return func(*args, **kwargs)

    # Every step reads and clears `.grad`, and `__torch_function__` costs several times as much.
    @property
    def grad(self) -> Any:
        with _internals.without_torch_function():
            return gradient_of(self)

    @grad.setter
    def grad(self, value: Any) -> None:
        with _internals.without_torch_function():
            assign(self, value)

    # These would otherwise pass the guarded class on to their results.
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return lift(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return lift(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(lift(self))


class _GuardedDTensor(_Guarded):
    """Guards a DTensor, whose methods access its local piece directly."""

    def _get_piece(self) -> Any:
        return self._guards.piece_of(self)

    def _set_piece(self, value: Any) -> None:
        setattr(lift(self), _internals.LOCAL_TENSOR, value)

    vars()[_internals.LOCAL_TENSOR] = property(_get_piece, _set_piece)


def _may_follow(func: Callable[..., Any], types: Sequence[type[Any]]) -> bool:
    """Returns whether the operation may run before the broadcast has been confirmed."""
    # It would bypass every class's __torch_function__, so no other class may have one.
    kinds = (kind._unguarded if issubclass(kind, _Guarded) else kind for kind in types)
    plain = all(
        kind is torch.Tensor or kind.__torch_function__ is _internals.no_torch_function
        for kind in kinds
    )
    return plain and func not in _EXPORTS and func not in _ASSIGNMENTS and serves_training()


def lift(parameter: Any) -> Any:
    """Waits for a parameter's value if it is guarded, and returns the parameter."""
    if isinstance(parameter, _Guarded):
        parameter._guards.await_value(parameter._guards.index_of(parameter))
    return parameter


def _run_ahead(
    parameters: Sequence[Any], operation: Callable[[], Any], may_view: bool = False
) -> Any:
    """Runs an operation of training on these parameters, without waiting on the host if it can."""
    guarded = [(p._guards, p._guards.index_of(p)) for p in parameters if isinstance(p, _Guarded)]
    opened = [(guards, index) for guards, index in guarded if guards.open(index)]
    try:
        result = operation()
    finally:
        for guards, index in opened:
            guards.close(index)
    with _internals.without_torch_function():
        outputs = [t for t in _internals.tree_leaves(result) if isinstance(t, torch.Tensor)]
        # A change in place would take a view's own node out of the graph, but not its base's.
        bases = [t if (base := _internals.base_of(t)) is None else base for t in outputs]
        nodes = {tensor.grad_fn for tensor in bases if tensor.grad_fn is not None}
        # A result without tensors may hide a view or a node, unless it is just a number.
        opaque = not outputs and not isinstance(result, int)
        for guards, index in () if may_view else guarded:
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
    """Sets and lifts the guards of one model's parameters."""

    def __init__(
        self, native: _native.Model, manifest: Manifest, weights: Weights, stream: ModelStream
    ) -> None:
        parameters, pieces = manifest.parameters, manifest.pieces
        self.device = stream.device
        self.on_gpu = stream.device.type != "cpu"
        self._native = native
        self._views = weights.views
        self._traps = weights.traps
        self._stream = stream
        self._parameters = pieces
        self._open: set[int] = set()  # These are guarded, but their traps are removed.
        # A DTensor is guarded along with its local piece.
        self._dtensors = {i: p for i, p in enumerate(parameters) if p is not pieces[i]}
        self._indices = {id(p): i for i, p in [*enumerate(pieces), *self._dtensors.items()]}
        self.follow_plan()
        bases = {class_of(piece): _Guarded for piece in pieces}
        bases |= {class_of(whole): _GuardedDTensor for whole in self._dtensors.values()}
        self._classes = {
            kind: type(kind.__name__, (base, kind), {"_guards": self, "_unguarded": kind})
            for kind, base in bases.items()
        }

    def follow_plan(self) -> None:
        self._buckets = [self._native.buckets(index) for index in range(len(self._parameters))]
        # This has a bucket and a stream's handle for each wait that was queued since the step.
        self._followed: set[tuple[int, int]] = set()
        self._within = collections.defaultdict(list)  # It lists the tensors within each bucket.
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
            if (whole := self._dtensors.get(index)) is not None:
                whole.__class__ = self._classes[type(whole)]

    def lift_all(self) -> None:
        self._native.synchronize()
        self._restore(self._traps)

    def index_of(self, parameter: object) -> int:
        return self._indices[id(parameter)]

    def is_alias(self, tensor: torch.Tensor, index: int) -> bool:
        if isinstance(tensor, _Guarded):  # An operation may return the parameter itself.
            return self._indices.get(id(tensor)) == index
        return _internals.is_alias_of(local_of(tensor), self._views[index])

    def await_value(self, index: int) -> None:
        """Waits for a parameter, and lifts its guard and those of the others in its bucket."""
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
        self._point_at(index, self._views)
        if purpose() is not Purpose.BACKWARD:
            return True
        _internals.at_end_of_backward(lambda: self.close(index))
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
        """Returns a DTensor's local piece, which the caller may use without a guard."""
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
        with _internals.without_torch_function():
            self._parameters[index].data = memory[index]

    def _guarded_tensors(self, index: int) -> list[_Guarded]:
        tensors: list[object] = [self._parameters[index], self._dtensors.get(index)]
        return [tensor for tensor in tensors if isinstance(tensor, _Guarded)]

    def _restore(self, indices: Iterable[int]) -> None:
        for index in indices:
            parameter: Any = self._parameters[index]
            if isinstance(parameter, _Guarded):
                self._open.discard(index)
                change_class(parameter, parameter._unguarded)
                self._parameters[index].data = self._views[index]
                if isinstance(whole := self._dtensors.get(index), _Guarded):
                    change_class(whole, whole._unguarded)
