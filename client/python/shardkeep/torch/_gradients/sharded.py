"""What `.grad` holds after backward.

The gradient itself is spread over the workers. Its stand-in has no memory, and passes on the
operations that stock training code applies to gradients. Any other raises.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch

from shardkeep import _native
from shardkeep.errors import UsageError


class Owner(Protocol):
    """What a stand-in acts on."""

    native: _native.Model
    has_parts: bool  # Whether other ranks hold other tensors of the model.

    def accumulate(self, index: int, gradient: torch.Tensor) -> None: ...


class StandIn(torch.Tensor):
    """The averaged gradient of one parameter."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _owner: "weakref.ref[Owner]"
    _index: int
    _retired: list[bool]  # Shared with its aliases.

    @staticmethod
    def make(like: torch.Tensor, owner: Owner, index: int) -> "StandIn":
        # The workers hold float32, and GradScaler refuses what calls itself float16.
        dtype = torch.float32 if like.dtype == torch.float16 else like.dtype
        stand_in = torch.Tensor._make_wrapper_subclass(
            StandIn, like.shape, strides=like.stride(), dtype=dtype, device=like.device
        )
        stand_in._owner = weakref.ref(owner)
        stand_in._index = index
        stand_in._retired = like._retired if isinstance(like, StandIn) else [False]
        return stand_in

    def retire(self) -> None:
        """The gradient has been dropped, and this must not pass for the next one."""
        self._retired[0] = True

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # `grad.data *= 2` assigns the alias back, which does no harm.
        if not isinstance(value, StandIn) or value._retired is not self._retired:
            _refuse("assigning to .data")

    @property
    def owner(self) -> Owner:
        owner = self._owner()
        if owner is None:
            raise UsageError("this gradient's sharded model is gone. Set .grad to None.")
        if self._retired[0]:
            _refuse("use after zero_grad")
        return owner

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(*args)
        if name in _BATCHED and _of_one_owner(args[0]) and not any(map(_is_list, args[1:])):
            return _BATCHED[name](*args, **kwargs)
        if name == "_foreach_norm":
            return [torch.linalg.vector_norm(tensor, *args[1:], **kwargs) for tensor in args[0]]
        each = name.removeprefix("_foreach_")
        if each != name and each in _OPERATIONS:
            for i, tensor in enumerate(args[0]):
                rest = [arg[i] if _is_list(arg) else arg for arg in args[1:]]
                getattr(tensor, each)(*rest, **kwargs)
            return None
        if name not in _OPERATIONS or not isinstance(args[0], StandIn):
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
torch.utils._foreach_utils._foreach_supported_types.append(StandIn)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _of_one_owner(tensors: Sequence[Any]) -> bool:
    first = tensors[0]
    return all(
        isinstance(t, StandIn) and t.owner is first.owner and t.dtype == first.dtype
        for t in tensors
    )


def _refuse(operation: str) -> NoReturn:
    raise UsageError(
        f"a sharded gradient does not support {operation}: it is already averaged, and its values "
        "are spread over the workers. It supports its 2-norm, mul_ and div_ by a number, clamp_, "
        "add_ and zero_, and so clip_grad_norm_, clip_grad_value_ and GradScaler."
    )


def _number(value: Any) -> float:
    if isinstance(value, torch.Tensor) and (isinstance(value, StandIn) or value.numel() != 1):
        _refuse("an operand that is not a single number")
    return float(value)


def _norm(
    self: StandIn, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> torch.Tensor:
    if keepdim or (dim is not None and len(dim) not in (0, self.ndim)):
        _refuse("this kind of norm")
    return _norm_each([self], order, dtype)[0]


def _norm_each(
    stand_ins: Sequence[StandIn], order: Any = 2, dtype: Any = None
) -> list[torch.Tensor]:
    if order not in (2, None):
        _refuse("this kind of norm")
    norms = stand_ins[0].owner.native.gradient_norms([stand_in._index for stand_in in stand_ins])
    first = stand_ins[0]
    return list(torch.tensor(norms, dtype=dtype or first.dtype, device=first.device).unbind())


def _scale(self: StandIn, factor: Any) -> None:
    _scale_each([self], factor)


def _scale_each(stand_ins: Sequence[StandIn], factor: Any) -> None:
    stand_ins[0].owner.native.scale_gradients(
        [stand_in._index for stand_in in stand_ins], _number(factor)
    )


def _divide(self: StandIn, divisor: Any, rounding_mode: str | None = None) -> None:
    if rounding_mode is not None:
        _refuse("rounded division")
    number = _number(divisor)
    _scale(self, 1 / number if number else math.inf)


def _clamp(self: StandIn, min: Any = None, max: Any = None) -> None:
    low = -math.inf if min is None else _number(min)
    high = math.inf if max is None else _number(max)
    self.owner.native.clamp_gradients([self._index], low, high)


def _add(self: StandIn, other: Any, alpha: Any = 1) -> None:
    if isinstance(other, StandIn):
        _refuse("adding another one to it")
    # Autograd hands over a tensor that nobody will change. Anybody else's is copied by the product.
    if alpha != 1 or torch._C._current_graph_task_id() == -1:
        other = torch.as_tensor(other, dtype=torch.float32) * alpha
    self.owner.accumulate(self._index, other.expand(self.shape))


def _unscale(gradients: Sequence[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    # The norms are the whole group's, so every rank finds the same.
    norms = torch._foreach_norm(list(gradients), 2, dtype=torch.float64)
    owners = {g.owner: None for g in gradients if isinstance(g, StandIn) and g.owner.has_parts}
    if (
        any(owner.native.has_overflowed() for owner in owners)
        or not torch.stack(norms).isfinite().all()
    ):
        found.fill_(1)
    torch._foreach_mul_(list(gradients), factor.item())


_BATCHED: dict[str, Callable[..., Any]] = {
    "_foreach_mul_": _scale_each,
    "_foreach_norm": _norm_each,
}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add_": _add,
    "clamp_": _clamp,
    "clamp_max_": lambda self, high: _clamp(self, max=high),
    "clamp_min_": lambda self, low: _clamp(self, min=low),
    "detach": lambda self: StandIn.make(self, self.owner, self._index),
    "div_": _divide,
    "linalg_vector_norm": _norm,
    "mul_": _scale,
    "neg_": lambda self: _scale(self, -1),
    "norm": _norm,
    "sub_": lambda self, other, alpha=1: _add(self, other, -alpha),
    "zero_": lambda self: self.owner.native.zero_gradients([self._index]),
}
