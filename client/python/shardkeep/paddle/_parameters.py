"""The classes that a wrapped model's parameters take on.

Paddle's operators tell nobody that they read a parameter. So one whose values are not here has no
memory, on which they raise, and every way to it that Python sees fetches the values first.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, Protocol

import paddle

from shardkeep.errors import UsageError

# What needs no values.
_BLIND = frozenset(
    (
        "__class__", "__dict__", "_grad_ivar", "_owner", "_register_backward_hook", "clear_grad",
        "clear_gradient", "do_model_average", "dtype", "grad", "grad_", "is_distributed", "name",
        "ndim", "need_clip", "optimize_attr", "persistable", "register_hook", "regularizer",
        "requires_grad", "shape", "stop_gradient", "trainable",
    )
)  # fmt: skip
_NOT_OPERATORS = (
    "class", "del", "delattr", "dir", "getattribute", "hash", "init", "init_subclass", "new",
    "setattr", "subclasshook",
)  # fmt: skip


class Owner(Protocol):
    def fetch(self, parameter: Any) -> None:
        """Brings the values, if they are away."""

    def keep(self, parameter: Any) -> None:
        """The same, of values that may be about to change."""

    def check_no_gradient(self, parameter: Any) -> None: ...
    def clear_gradient(self, parameter: Any, set_to_zero: bool) -> None: ...


class Present:
    """The first base of a parameter's class while it has its values."""

    _owner: Owner

    @property
    def grad(self) -> None:
        self._owner.check_no_gradient(self)

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None:
            raise UsageError("a sharded gradient cannot be assigned. Let backward make it.")
        self._owner.clear_gradient(self, set_to_zero=False)

    def _grad_ivar(self) -> None:
        self._owner.check_no_gradient(self)

    grad_ = grad
    _grad_value = gradient = _grad_ivar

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


# These write past the version counter.
for _name in ("copy_", "get_tensor", "set_value", "value"):
    setattr(Present, _name, _after("keep", _name))


class Away(Present):
    """The same, while it has none."""

    def __getattribute__(self, name: str) -> Any:
        if name not in _BLIND:
            self._owner.fetch(self)
        return object.__getattribute__(self, name)


for _name in dir(paddle.base.framework.EagerParamBase):
    _special = _name.startswith("__") and _name.strip("_") not in _NOT_OPERATORS
    if _special and callable(getattr(paddle.base.framework.EagerParamBase, _name)):
        setattr(Away, _name, _after("fetch", _name))
Away.__hash__ = paddle.Tensor.__hash__  # type: ignore[method-assign]


def _fetched(value: Any) -> Any:
    if isinstance(value, Away):
        value._owner.fetch(value)
    return value


@functools.cache
def follow_copies() -> None:
    """Wraps what would take a source without memory for an empty one, or write unnoticed."""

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
    """They are the model's own, since Paddle copies a parameter's attributes with it."""
    present, away = (
        type(kind.__name__, (base, kind), {"_owner": owner}) for base in (Present, Away)
    )
    return present, away


class Fetching(collections.OrderedDict[str, Any]):
    """A layer's `_parameters`, through which `layer.weight` goes. `items()` fetches nothing."""

    def __getitem__(self, key: str) -> Any:
        return _fetched(super().__getitem__(key))

    def items(self) -> Any:
        return dict.items(self)

    def values(self) -> Any:
        return [_fetched(parameter) for parameter in dict.values(self)]  # For a ParameterList.

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.items())


class Inert:
    """A hook or method of a model that does nothing in a copy of it, which is not sharded."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._method and self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Inert, ()
