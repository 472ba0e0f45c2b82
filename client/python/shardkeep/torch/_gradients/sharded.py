"""Defines what `.grad` holds after backward.

The gradient itself is sharded over the workers, and a `ShardedGradient` has no memory. The workers
carry out what training does at every step, and the common reductions. Any other operator runs on a
gathered copy, and the owners get their parts of whatever it writes.
"""

import math
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch

from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.averages import Averages
from shardkeep.torch._gradients.derived import answer
from shardkeep.torch._gradients.reductions import Form, Terms
from shardkeep.torch._gradients.remote import Remote, Shortcut, is_list, meta_like
from shardkeep.torch._meshes.dtensors import is_dtensor
from shardkeep.torch._runtime.operators import traits_of

_index_of = operator.attrgetter("_source.index")
_kind_of = operator.attrgetter("_has_all", "_source.dropped", "_source.owner", "_source.dtype")


class Owner(Protocol):
    """Lists what a `ShardedGradient` needs from `Gradients`."""

    averages: Averages

    def accumulate(self, index: int, gradient: torch.Tensor) -> None: ...
    def zero(self, index: int) -> None: ...


class _Source:
    """Names one gradient, which a `ShardedGradient` shares with its views."""

    __slots__ = ("dropped", "dtype", "elements", "index", "on_mesh", "owner")

    def __init__(self, parameter: torch.Tensor, owner: Owner, index: int) -> None:
        self.owner, self.index, self.dropped = weakref.ref(owner), index, False
        # The workers hold float32, and GradScaler refuses to unscale a float16 gradient.
        self.dtype = torch.float32 if parameter.dtype == torch.float16 else parameter.dtype
        self.elements, self.on_mesh = parameter.numel(), is_dtensor(parameter)


class ShardedGradient(Remote):
    """Represents the averaged gradient of one parameter, or a view of it."""

    _source: _Source
    _view: Callable[[torch.Tensor], torch.Tensor] | None = None  # It takes the whole gradient.
    _has_all = True  # It has each element of the gradient once.

    @staticmethod
    def make(parameter: torch.Tensor, owner: Owner, index: int) -> "ShardedGradient":
        source = _Source(parameter, owner, index)
        return _without_memory(source, parameter, source.dtype, parameter.device)

    @property
    def tensor_index(self) -> int:
        return self._source.index

    def is_alias_of(self, other: "ShardedGradient") -> bool:
        return self._source is other._source and self._view is None

    def invalidate(self) -> None:
        """Marks the gradient as dropped, so that this object is not taken for the next one."""
        self._source.dropped = True

    @property
    def owner(self) -> Owner:
        owner = self._source.owner()
        if owner is None:
            raise UsageError("this gradient's sharded model is gone. Set .grad to None.")
        if self._source.dropped:
            raise UsageError(
                "this gradient was used after zero_grad and the next backward or step, when the "
                "workers no longer have its values. Keep p.grad.clone() in place of p.grad."
            )
        return owner

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        # `grad.data *= 2` assigns the alias back, which does no harm.
        if not (isinstance(values, ShardedGradient) and values.is_alias_of(self)):
            self.copy_(values)

    def gathered(self) -> torch.Tensor:
        values = self.owner.averages.read(self.tensor_index, self._source.dtype)
        if self._view is None:
            return values
        view = self._view(values)
        vars(view)["gathered_gradient"] = values  # This keeps the gathered copy in use.
        return view

    def note_changed(self) -> None:
        averages = self.owner.averages
        averages.write(self.tensor_index, averages.read(self.tensor_index, self._source.dtype))

    def before_change(self) -> None:
        self.owner.averages.compute_derived([self.tensor_index])

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        direct = self._has_all and name in _OPERATIONS
        if direct and (result := _OPERATIONS[name](*args, **kwargs)) is not NotImplemented:
            return result
        if (traits := traits_of(func)).views and not traits.composite:
            return _views(func, args, kwargs)
        if not self._has_all or self._source.on_mesh:
            return NotImplemented
        terms = Terms(self.owner.averages, self.tensor_index, Form.PLAIN, self)
        return answer(terms, func, args, kwargs)

    @classmethod
    def shortcut_for_lists(cls, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == _internals.UNSCALE:
            return _unscale(*args)
        each, tensors = name.removeprefix(_internals.FOREACH), args[0]
        batched = each in _BATCHED and _of_one_owner(tensors) and not any(map(is_list, args[1:]))
        if batched and (result := _BATCHED[each](*args, **kwargs)) is not NotImplemented:
            return result
        if each == "norm":
            return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in tensors]
        if each not in _OPERATIONS:
            return NotImplemented
        for i, tensor in enumerate(tensors):
            getattr(tensor, each)(*[arg[i] if is_list(arg) else arg for arg in args[1:]], **kwargs)
        return None

    def __repr__(self) -> str:  # type: ignore[override]
        if self._source.dropped or self._source.owner() is None:
            return f"<dropped gradient of shape {list(self.shape)}>"
        return super().__repr__()


# Stock clipping then makes two calls for all gradients, and not two for each.
_internals.foreach_types.append(ShardedGradient)


def _references(gradients: Sequence[Any], index: int) -> int:
    return sys.getrefcount(gradients[index]) + sys.getrefcount(gradients[index]._source)


_OWN_REFERENCES = _references([types.SimpleNamespace(_source=object())], 0)


def held_elsewhere(gradients: Sequence[ShardedGradient], indices: Iterable[int]) -> list[int]:
    """Returns the gradients that anything but this list refers to, or has given an attribute."""
    return [
        index
        for index in indices
        if _references(gradients, index) > _OWN_REFERENCES
        or _internals.tensor_use_count(gradients[index]) > 1
        or len(vars(gradients[index])) > 1
        or weakref.getweakrefcount(gradients[index])
    ]


def _without_memory(
    source: _Source, layout: torch.Tensor, dtype: torch.dtype, device: torch.device
) -> ShardedGradient:
    gradient: ShardedGradient = _internals.make_without_memory(
        ShardedGradient, layout.shape, strides=layout.stride(), dtype=dtype, device=device
    )
    gradient._source = source
    return gradient


def _views(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    base, *rest = args
    earlier = base._view

    def make(layout: torch.Tensor, place: int | None) -> ShardedGradient:
        def view_of(values: torch.Tensor) -> Any:
            result = func(values if earlier is None else earlier(values), *rest, **kwargs)
            return result if place is None else result[place]

        view = _without_memory(base._source, layout, layout.dtype, base.device)
        dense = torch.empty_like(layout).stride() == layout.stride()
        same = (layout.numel(), layout.dtype) == (base._source.elements, base._source.dtype)
        view._view, view._has_all = view_of, base._has_all and dense and same
        return view

    with torch.inference_mode(base.is_inference()):
        layouts = func(meta_like(base), *rest, **kwargs)
        if isinstance(layouts, list):
            return [make(layout, place) for place, layout in enumerate(layouts)]
        return make(layouts, None)


def _alias(self: ShardedGradient) -> ShardedGradient:
    with torch.inference_mode(self.is_inference()):
        alias = _without_memory(self._source, self, self.dtype, self.device)
    alias._view = self._view
    return alias


def _of_one_owner(tensors: Sequence[Any]) -> bool:
    if set(map(type, tensors)) != {ShardedGradient}:
        return False
    return len(set(map(_kind_of, tensors))) == 1 and tensors[0]._has_all


def norms_in_one(tensors: Sequence[Any]) -> torch.Tensor | None:
    """Returns a vector of the 2-norms, if the tensors are one model's float32 gradients."""
    if not _of_one_owner(tensors) or (first := tensors[0]).dtype != torch.float32:
        return None
    norms = first.owner.averages.norms(list(map(_index_of, tensors)))
    return torch.tensor(norms, dtype=first.dtype, device=first.device)


def _is_number(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or value.numel() == 1


def _norm(
    self: ShardedGradient, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if keepdim or (dim is not None and len(dim) not in (0, self.ndim)):
        return NotImplemented
    norms = _norm_each([self], order, dtype)
    return norms if norms is NotImplemented else norms[0]


def _norm_each(gradients: Sequence[ShardedGradient], order: Any = 2, dtype: Any = None) -> Any:
    if order not in (2, None):
        return NotImplemented
    first = gradients[0]
    norms = first.owner.averages.norms(list(map(_index_of, gradients)))
    return list(torch.tensor(norms, dtype=dtype or first.dtype, device=first.device).unbind())


def _scale_each(gradients: Sequence[ShardedGradient], factor: Any) -> Any:
    if not _is_number(factor):
        return NotImplemented
    return gradients[0].owner.averages.scale(list(map(_index_of, gradients)), float(factor))


def _divide(self: ShardedGradient, divisor: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is not None or not _is_number(divisor):
        return NotImplemented
    return _scale_each([self], 1 / number if (number := float(divisor)) else math.inf)


def _clamp(self: ShardedGradient, min: Any = None, max: Any = None) -> Any:
    if not (_is_number(min) and _is_number(max)):
        return NotImplemented
    low, high = -math.inf if min is None else float(min), math.inf if max is None else float(max)
    return self.owner.averages.clamp(self.tensor_index, low, high)


def _add(self: ShardedGradient, other: Any, alpha: Any = 1) -> Any:
    """Adds to this rank's own contribution, as a backward pass does."""
    if self._view is not None or isinstance(other, Remote):
        return NotImplemented
    # Either way it is a copy. `other` may be a kernel's workspace, and change before it is read.
    if alpha == 1 and isinstance(other, torch.Tensor):
        other = other.clone()
    else:
        other = torch.as_tensor(other, dtype=torch.float32) * alpha
    return self.owner.accumulate(self.tensor_index, other.expand(self.shape))


def _unscale(gradients: Sequence[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    # The norms are the whole group's, so every rank finds the same.
    norms = _internals.foreach_norm(list(gradients), 2, dtype=torch.float64)
    models = {g.owner.averages: None for g in gradients if isinstance(g, ShardedGradient)}
    overflowed = any(model.has_parts and model.native.has_overflowed() for model in models)
    if overflowed or not torch.stack(norms).isfinite().all():
        found.fill_(1)
    _internals.foreach_multiply(list(gradients), factor.item())


_BATCHED: dict[str, Shortcut] = {"mul_": _scale_each, "norm": _norm_each}
_OPERATIONS: dict[str, Shortcut] = {
    "add_": _add,
    "clamp_": _clamp,
    "clamp_max_": lambda self, high: _clamp(self, max=high),
    "clamp_min_": lambda self, low: _clamp(self, min=low),
    "detach": _alias,
    "div_": _divide,
    "linalg_vector_norm": _norm,
    "mul_": lambda self, factor: _scale_each([self], factor),
    "neg_": lambda self: _scale_each([self], -1),
    "norm": _norm,
    "sub_": lambda self, other, alpha=1: _add(self, other, -alpha),
    "zero_": lambda self: self.owner.zero(self.tensor_index),
}
