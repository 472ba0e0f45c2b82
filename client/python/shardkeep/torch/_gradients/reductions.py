"""Answers the common reductions of a gradient from numbers that the workers compute.

Each function takes `Terms`, and then the operator's other arguments. It returns NotImplemented
where only the gathered values can tell, and so for any gradient that is not finite.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._native import Statistic
from shardkeep.torch._gradients.averages import Averages


class Form(enum.Enum):
    PLAIN = enum.auto()
    ABSOLUTE = enum.auto()
    SQUARED = enum.auto()


@dataclass(frozen=True)
class Terms:
    """Stands for all elements of one gradient, each in the given form."""

    averages: Averages
    index: int
    form: Form
    like: torch.Tensor  # It has their shape, dtype and device.

    def norm(self) -> float:
        return self.averages.norms([self.index])[0]

    def get(self, statistic: Statistic) -> float:
        return self.averages.statistic(self.index, statistic)

    def total(self) -> float:
        if self.form is Form.SQUARED:
            return self.norm() ** 2
        return self.get(Statistic.SUM if self.form is Form.PLAIN else Statistic.MAGNITUDES)

    def largest_magnitude(self) -> float:
        return max(abs(self.get(Statistic.MAX)), abs(self.get(Statistic.MIN)))

    def covers(self, dim: Any = None, keepdim: bool = False) -> bool:
        """Returns whether a reduction is of all elements, and they are finite."""
        count = 1 if isinstance(dim, int) else len(dim or ())
        whole = count in (0, self.like.ndim) and not keepdim
        return whole and self.like.numel() > 0 and math.isfinite(self.norm())

    def result(self, value: float, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.tensor(value, dtype=dtype or self.like.dtype, device=self.like.device)


def _sum(terms: Terms, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    return terms.result(terms.total(), dtype) if terms.covers(dim, keepdim) else NotImplemented


def _mean(terms: Terms, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    if not terms.covers(dim, keepdim):
        return NotImplemented
    return terms.result(terms.total() / terms.like.numel(), dtype)


def _max(terms: Terms, dim: Any = None, keepdim: bool = False) -> Any:
    if not terms.covers(dim, keepdim):
        return NotImplemented
    if terms.form is Form.PLAIN:
        return terms.result(terms.get(Statistic.MAX))
    return terms.result(terms.largest_magnitude() ** (2 if terms.form is Form.SQUARED else 1))


def _min(terms: Terms, dim: Any = None, keepdim: bool = False) -> Any:
    if terms.form is not Form.PLAIN or not terms.covers(dim, keepdim):
        return NotImplemented
    return terms.result(terms.get(Statistic.MIN))


def _norm(
    terms: Terms, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    ways: dict[Any, Callable[[], float]] = {
        0: lambda: terms.get(Statistic.NONZEROS),
        1: lambda: terms.get(Statistic.MAGNITUDES),
        2: terms.norm,
        math.inf: terms.largest_magnitude,
    }
    if terms.form is Form.SQUARED or order not in ways or not terms.covers(dim, keepdim):
        return NotImplemented
    return terms.result(ways[order](), dtype)


def _variance(terms: Terms, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Any:
    count = terms.like.numel()
    degrees = count - (1 if correction is None else correction)
    if terms.form is Form.SQUARED or degrees <= 0 or not terms.covers(dim, keepdim):
        return NotImplemented
    squares = terms.norm() ** 2
    spread = squares - terms.total() ** 2 / count
    # Around a large mean, the difference would have lost its digits.
    return terms.result(spread / degrees) if spread >= squares / 8 else NotImplemented


def _deviation(terms: Terms, *args: Any, **kwargs: Any) -> Any:
    variance = _variance(terms, *args, **kwargs)
    return variance if variance is NotImplemented else variance.sqrt()


def _count_nonzero(terms: Terms, dim: Any = None) -> Any:
    if terms.form is Form.SQUARED or not terms.covers(dim):
        return NotImplemented
    return terms.result(terms.get(Statistic.NONZEROS), torch.int64)


def _any(terms: Terms) -> Any:
    count = _count_nonzero(terms)
    return count if count is NotImplemented else count > 0


def _everywhere(terms: Terms, truth: bool) -> Any:
    if terms.form is Form.SQUARED or not terms.covers():
        return NotImplemented
    return torch.full(terms.like.shape, truth, device=terms.like.device)


def _equals(truth: bool) -> Callable[..., Any]:
    """`isfinite` and `isinf` compare a tensor with itself, and its magnitudes with infinity."""

    def compare(terms: Terms, other: Any) -> Any:
        if other is terms.like:
            return _everywhere(terms, truth)
        infinite = isinstance(other, float) and math.isinf(other)
        return _everywhere(terms, not truth) if infinite else NotImplemented

    return compare


_aten = torch.ops.aten
REDUCTIONS: dict[Any, Callable[..., Any]] = {
    _aten.amax.default: _max,
    _aten.amin.default: _min,
    _aten.any.default: _any,
    _aten.count_nonzero.default: _count_nonzero,
    _aten.eq.Scalar: _equals(True),
    _aten.eq.Tensor: _equals(True),
    _aten.isinf.default: lambda terms: _everywhere(terms, False),
    _aten.isnan.default: lambda terms: _everywhere(terms, False),
    _aten.linalg_vector_norm.default: _norm,
    _aten.max.default: _max,
    _aten.mean.default: _mean,
    _aten.mean.dim: _mean,
    _aten.min.default: _min,
    _aten.ne.Scalar: _equals(False),
    _aten.ne.Tensor: _equals(False),
    _aten.std.correction: _deviation,
    _aten.sum.default: _sum,
    _aten.sum.dim_IntList: _sum,
    _aten.var.correction: _variance,
}
