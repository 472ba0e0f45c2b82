"""Puts off `abs`, squares and casts of a gradient, since a reduction usually follows them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardkeep.torch import _internals
from shardkeep.torch._gradients.reductions import REDUCTIONS, Form, Terms
from shardkeep.torch._gradients.remote import Remote


def answer(terms: Terms, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operator on `args[0]`, which `terms` describes, or returns NotImplemented."""
    if func in REDUCTIONS:
        return REDUCTIONS[func](terms, *args[1:], **kwargs)
    form, dtype = _form_after(terms.form, func, args, kwargs), kwargs.get("dtype", args[0].dtype)
    if form is None:
        return NotImplemented
    source = args[0]

    def compute() -> torch.Tensor:
        values = source.gathered()
        result: torch.Tensor = func(*[values if arg is source else arg for arg in args], **kwargs)
        return result

    return DerivedTensor.make(replace(terms, form=form), dtype, compute)


def _form_after(form: Form, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Form | None:
    if func is torch.ops.aten.abs.default:
        return Form.ABSOLUTE if form is Form.PLAIN else form
    squares = (func is torch.ops.aten.pow.Tensor_Scalar and args[1] == 2) or (
        func is torch.ops.aten.mul.Tensor and args[1] is args[0]
    )
    if squares:
        return None if form is Form.SQUARED else Form.SQUARED
    widens = kwargs.keys() == {"dtype"} and kwargs["dtype"] in (torch.float32, torch.float64)
    return form if func is _internals.to_copy and widens else None


class DerivedTensor(Remote):
    """Becomes an ordinary tensor at its first other use, or before the gradient changes."""

    tensor_index: int
    _terms: Terms
    _compute: Callable[[], torch.Tensor] | None
    _result: torch.Tensor

    @staticmethod
    def make(
        terms: Terms, dtype: torch.dtype, compute: Callable[[], torch.Tensor]
    ) -> "DerivedTensor":
        like = terms.like
        tensor: DerivedTensor = _internals.make_without_memory(
            DerivedTensor, like.shape, strides=like.stride(), dtype=dtype, device=like.device
        )
        tensor.tensor_index, tensor._terms, tensor._compute = terms.index, terms, compute
        terms.averages.note_derived(tensor)
        return tensor

    def gathered(self) -> torch.Tensor:
        if self._compute is not None:
            self._result, self._compute = self._compute(), None
            # Others may have been derived from this one, which the caller may now change.
            self._terms.averages.compute_derived([self.tensor_index])
            del self._terms
        return self._result

    def before_change(self) -> None:
        pass

    def note_changed(self) -> None:
        pass

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._compute is None:
            return NotImplemented
        return answer(replace(self._terms, like=self), func, args, kwargs)

    @property
    def data(self) -> torch.Tensor:
        return self.gathered().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        self.gathered().data = values

    def numpy(self, *, force: bool = False) -> Any:
        return self.gathered().numpy(force=force)

    def data_ptr(self) -> int:
        return self.gathered().data_ptr()
