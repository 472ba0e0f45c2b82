"""Defines what `.grad` holds after backward.

The gradient itself is sharded over the workers. A `ShardedGradient` has no memory, and forwards to
them the operations that usual training code applies to gradients. Any other operation raises.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch import _internals


class Owner(Protocol):
    """Lists what a `ShardedGradient` needs from `Gradients`."""

    native: _native.Model
    has_parts: bool  # It is set if other ranks hold other tensors of the model.

    def accumulate(self, index: int, gradient: torch.Tensor) -> None: ...
    def zero(self, index: int) -> None: ...


class ShardedGradient(torch.Tensor):
    """Represents the averaged gradient of one parameter."""

    __torch_function__ = _internals.no_torch_function
    _owner: "weakref.ref[Owner]"
    _index: int
    _invalid: list[bool]  # Its aliases share this flag.

    @staticmethod
    def make(like: torch.Tensor, owner: Owner, index: int) -> "ShardedGradient":
        # The workers hold float32, and GradScaler refuses to unscale a float16 gradient.
        dtype = torch.float32 if like.dtype == torch.float16 else like.dtype
        gradient: ShardedGradient = _internals.make_without_memory(
            ShardedGradient, like.shape, strides=like.stride(), dtype=dtype, device=like.device
        )
        gradient._owner = weakref.ref(owner)
        gradient._index = index
        gradient._invalid = like._invalid if isinstance(like, ShardedGradient) else [False]
        return gradient

    def invalidate(self) -> None:
        """Marks the gradient as dropped, so that this object is not taken for the next one."""
        self._invalid[0] = True

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `grad.data *= 2` assigns the alias back, which does no harm.
        if not isinstance(value, ShardedGradient) or value._invalid is not self._invalid:
            _refuse("assigning to .data")

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        if owner is None:
            raise UsageError("this gradient's sharded model is gone. Set .grad to None.")
        if self._invalid[0]:
            _refuse("use after zero_grad")
        return owner

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if name == _internals.UNSCALE:
            return _unscale(*args)
        each = name.removeprefix(_internals.FOREACH)
        foreach = each if each != name else None
        if foreach in _BATCHED and _of_one_owner(args[0]) and not any(map(_is_list, args[1:])):
            return _BATCHED[each](*args, **kwargs)
        if foreach == "norm":
            return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
        if foreach in _OPERATIONS:
            for i, tensor in enumerate(args[0]):
                rest = [arg[i] if _is_list(arg) else arg for arg in args[1:]]
                getattr(tensor, each)(*rest, **kwargs)
            return None
        if name not in _OPERATIONS or not isinstance(args[0], ShardedGradient):
            _refuse(name)
        result = _OPERATIONS[name](*args, **kwargs)
        return args[0] if name.endswith("_") else result

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of shape {list(self.shape)}>"

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        _refuse("saving")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        _refuse("copying")

    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse("numpy")

    def tolist(self) -> NoReturn:
        _refuse("tolist")


# Stock clipping then makes two calls for all gradients, and not two for each.
_internals.foreach_types.append(ShardedGradient)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _of_one_owner(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    return all(
        isinstance(t, ShardedGradient) and t.owner is first.owner and t.dtype == first.dtype
        for t in tensors
    )


def _refuse(operation: str) -> NoReturn:
    raise UsageError(
        f"a sharded gradient does not support {operation}: it is already averaged, and its values "
        "are spread over the workers. It supports its 2-norm, mul_ and div_ by a number, clamp_, "
        "add_ and zero_, and so clip_grad_norm_, clip_grad_value_ and GradScaler."
    )


def _number(value: Any) -> float:
    if isinstance(value, torch.Tensor) and (
        isinstance(value, ShardedGradient) or value.numel() != 1
    ):
        _refuse("an operand that is not a single number")
    return float(value)


def _norm(
    self: ShardedGradient, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> torch.Tensor:
    if keepdim or (dim is not None and len(dim) not in (0, self.ndim)):
        _refuse("this kind of norm")
    return _norm_each([self], order, dtype)[0]


def _norm_each(
    gradients: Sequence[ShardedGradient], order: Any = 2, dtype: Any = None
) -> list[torch.Tensor]:
    if order not in (2, None):
        _refuse("this kind of norm")
    first = gradients[0]
    norms = first.owner.native.gradient_norms([gradient._index for gradient in gradients])
    return list(torch.tensor(norms, dtype=dtype or first.dtype, device=first.device).unbind())


def _scale_each(gradients: Sequence[ShardedGradient], factor: Any) -> None:
    indices = [gradient._index for gradient in gradients]
    gradients[0].owner.native.scale_gradients(indices, _number(factor))


def _divide(self: ShardedGradient, divisor: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode is not None:
        _refuse("rounded division")
    number = _number(divisor)
    _scale_each([self], 1 / number if number else math.inf)


def _clamp(self: ShardedGradient, min: Any = None, max: Any = None) -> None:
    low = -math.inf if min is None else _number(min)
    high = math.inf if max is None else _number(max)
    self.owner.native.clamp_gradients([self._index], low, high)


def _add(self: ShardedGradient, other: Any, alpha: Any = 1) -> None:
    if isinstance(other, ShardedGradient):
        _refuse("adding another one to it")
    # Autograd's tensor will not change. Anybody else's may, so the product copies it.
    if alpha != 1 or _internals.backward_pass_id() == -1:
        other = torch.as_tensor(other, dtype=torch.float32) * alpha
    self.owner.accumulate(self._index, other.expand(self.shape))


def _unscale(gradients: Sequence[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    # The norms are the whole group's, so every rank finds the same.
    norms = _internals.foreach_norm(list(gradients), 2, dtype=torch.float64)
    owners = {
        g.owner: None for g in gradients if isinstance(g, ShardedGradient) and g.owner.has_parts
    }
    overflowed = any(owner.native.has_overflowed() for owner in owners)
    if overflowed or not torch.stack(norms).isfinite().all():
        found.fill_(1)
    _internals.foreach_multiply(list(gradients), factor.item())


_BATCHED: dict[str, Callable[..., Any]] = {"mul_": _scale_each, "norm": _norm_each}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "clamp_": _clamp,
    "clamp_max_": lambda self, high: _clamp(self, max=high),
    "clamp_min_": lambda self, low: _clamp(self, min=low),
    "detach": lambda self: ShardedGradient.make(self, self.owner, self._index),
    "div_": _divide,
    "linalg_vector_norm": _norm,
    "mul_": lambda self, factor: _scale_each([self], factor),
    "neg_": lambda self: _scale_each([self], -1),
    "norm": _norm,
    "sub_": lambda self, other, alpha=1: _add(self, other, -alpha),
    "zero_": lambda self: self.owner.zero(self._index),
}
