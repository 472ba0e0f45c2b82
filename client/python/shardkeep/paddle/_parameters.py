"""Defines the classes that a wrapped model's parameters are given.

Paddle has no hook for an operator's read of a parameter. So a parameter whose values are absent has
no memory, which makes operators raise, and every access from Python fetches the values first.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, Protocol

import paddle

from shardkeep.core.engine import OriginalOnly
from shardkeep.paddle import _internals

# These attributes need no values.
_METADATA = frozenset(
    (
        "__class__", "__dict__", "_owner", "clear_grad", "clear_gradient", "do_model_average",
        "dtype", "grad", "grad_", "is_distributed", "name", "ndim", "need_clip", "optimize_attr",
        "persistable", "register_hook", "regularizer", "requires_grad", "shape", "stop_gradient",
        "trainable", "gradient", _internals.ADD_GRADIENT_HOOK, _internals.GRADIENT,
        _internals.GRADIENT_VALUE,
    )
)  # fmt: skip
_NOT_OPERATORS = (
    "class", "del", "delattr", "dir", "getattribute", "hash", "init", "init_subclass", "new",
    "setattr", "subclasshook",
)  # fmt: skip


class Owner(Protocol):
    def fetch(self, parameter: Any) -> None:
        """Fetches the values, if they are absent."""

    def keep(self, parameter: Any) -> None:
        """Fetches the values, and holds them until the step because they may be changed."""

    def read_gradient(self, parameter: Any) -> Any: ...
    def assign_gradient(self, parameter: Any, gradient: Any) -> None: ...
    def check_stock_clipping(self) -> None: ...
    def clear_gradient(self, parameter: Any, set_to_zero: bool) -> None: ...


class Present:
    """This is the first base of a parameter's class while the parameter has its values."""

    _owner: Owner

    def _read_gradient(self) -> Any:
        return self._owner.read_gradient(self)

    def _read_for_clipping(self) -> Any:
        self._owner.check_stock_clipping()
        return self._owner.read_gradient(self)

    def _read_gradient_value(self) -> Any:
        gradient = self._owner.read_gradient(self)
        return None if gradient is None else gradient.get_tensor()

    def _assign_gradient(self, gradient: Any) -> None:
        if gradient is None:
            self._owner.clear_gradient(self, set_to_zero=False)
        else:
            self._owner.assign_gradient(self, gradient)

    grad = property(_read_gradient, _assign_gradient)
    grad_ = property(_read_for_clipping, _assign_gradient)
    vars()[_internals.GRADIENT] = _read_gradient
    vars()[_internals.GRADIENT_VALUE] = _read_gradient_value

    def clear_gradient(self, set_to_zero: bool = True) -> None:
        self._owner.clear_gradient(self, set_to_zero)

    @property
    def data(self) -> Any:
        self._owner.keep(self)
        return paddle.Tensor.data.__get__(self)

    @data.setter
    def data(self, values: Any) -> None:
        self._owner.keep(self)
        paddle.Tensor.data.__set__(self, values)


def _after(call: str, name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        getattr(self._owner, call)(self)
        return getattr(super(Present, self), name)(*args, **kwargs)

    return method


# These methods can write to a tensor without raising its version.
for _name in ("copy_", "get_tensor", "set_value", "value"):
    setattr(Present, _name, _after("keep", _name))


class Absent(Present):
    """This is the first base of a parameter's class while its values are absent."""

    def __getattribute__(self, name: str) -> Any:
        if name not in _METADATA:
            self._owner.fetch(self)
        return object.__getattribute__(self, name)


for _name in dir(_internals.Parameter):
    _special = _name.startswith("__") and _name.strip("_") not in _NOT_OPERATORS
    if _special and callable(getattr(_internals.Parameter, _name)):
        setattr(Absent, _name, _after("fetch", _name))
Absent.__hash__ = paddle.Tensor.__hash__  # type: ignore[method-assign]


def _fetched(value: Any) -> Any:
    if isinstance(value, Absent):
        value._owner.fetch(value)
    return value


@functools.cache
def follow_copies() -> None:
    """Patches the functions that would copy an absent parameter as empty, or write unnoticed."""

    def fetching(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda target, *args, **kwargs: stock(
            target, *map(_fetched, args), **{key: _fetched(value) for key, value in kwargs.items()}
        )

    def initialize(initializer: Any, param: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(param, Present):
            param._owner.keep(param)
        return stock(initializer, param, *args, **kwargs)

    tensor, initializer = paddle.Tensor, paddle.nn.initializer.Initializer
    for name in ("copy_", "set_value", "__setitem__"):
        setattr(tensor, name, fetching(getattr(tensor, name)))
    tensor.data = property(tensor.data.__get__, fetching(tensor.data.__set__))
    stock, initializer.__call__ = initializer.__call__, initialize


def classes_for(kind: type, owner: Owner) -> tuple[type, type]:
    """Makes the two classes for one model. An instance's `_owner` would be copied with it."""
    name, attributes = kind.__name__, {"_owner": owner}
    return type(name, (Present, kind), attributes), type(name, (Absent, kind), attributes)


class Fetching(collections.OrderedDict[str, Any]):
    """Replaces a layer's dict of parameters, so that `layer.weight` fetches the values."""

    def __getitem__(self, key: str) -> Any:
        return _fetched(super().__getitem__(key))

    def items(self) -> Any:
        return dict.items(self)

    def values(self) -> Any:
        return [_fetched(parameter) for parameter in dict.values(self)]  # ParameterList uses it.

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.items())


class Inert(OriginalOnly):
    """Pickled models refer to this class by name, so it must stay in this module."""
