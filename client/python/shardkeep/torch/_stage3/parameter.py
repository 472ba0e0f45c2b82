"""Parameters of which this rank holds only a shard.

Such a parameter has no memory, and neither has a view of it. PyTorch hands every operation on one
to `__torch_dispatch__`, in forward and in backward, and that runs it on a whole copy. So autograd
saves no weights, and nothing depends on which module uses which.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardkeep._native import Purpose
from shardkeep.errors import UsageError
from shardkeep.torch._runtime.purpose import purpose, serves_training
from shardkeep.torch._stage3.copies import Copies

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HALVES = (torch.bfloat16, torch.float16)
_COPYING = frozenset(
    getattr(torch.ops.aten, name).default for name in ("_to_copy", "clone", "copy_")
)
# What needs only the shape of its first argument.
_BLIND = frozenset(
    [f"{kind}_like" for kind in ("empty", "full", "ones", "rand", "randn", "zeros")]
    + [f"new_{kind}" for kind in ("empty", "empty_strided", "full", "ones", "zeros")]
)


@dataclass(frozen=True)
class _Source:
    copies: Copies
    index: int
    layout: torch.Tensor  # On the meta device: the parameter's own, or a view of that.

    def within(self, values: torch.Tensor) -> torch.Tensor:
        layout = self.layout
        if layout is self.copies.layouts[self.index]:
            return values
        geometry = layout.storage_offset(), layout.shape, layout.stride()
        return values.new_empty(0, dtype=layout.dtype).set_(values.untyped_storage(), *geometry)

    def expose(self, lasting: bool = False) -> torch.Tensor:
        with self.copies.lock:
            return self.within(self.copies.expose(self.index, lasting))


def _through_alias(name: str, lasting: bool = False) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        alias = self._source.expose(lasting).requires_grad_(self.requires_grad)
        return getattr(alias, name)(*args, **kwargs)

    return method


class Sharded:
    """The first base of a sharded parameter's class, and of its views'."""

    _source: _Source
    _plain: type[Any]  # The class that it had.
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, reshape and its like arrive whole, and may or may not copy.
        traits = _traits_of(func)
        if traits.composite:
            return func._op_dk(_COMPOSITE, *args, **kwargs)
        if args and isinstance(args[0], Sharded):
            source = args[0]._source
            if traits.views:
                return _view(func, args, kwargs)
            if traits.blind:
                kwargs = {**kwargs, "device": kwargs.get("device") or source.copies.device}
                return func(source.layout, *args[1:], **kwargs)
            if func is torch.ops.aten.set_.source_Tensor:
                args[0].data = args[1]
                return args[0]
            if traits.reshapes:
                raise UsageError(
                    f"a sharded parameter does not support {func.__name__}, which would change its "
                    "shape or its memory. Do that before wrapping, or use exclude_layer."
                )
            if func is torch.ops.aten._to_copy.default and kwargs.get("dtype") in _HALVES:
                _warn_of_autocast(source)
        return _run(func, traits.changes, args, kwargs)

    # What follows does not go through the dispatcher, or is expected to give a plain tensor.

    @property
    def data(self) -> torch.Tensor:
        return self._source.expose()

    @data.setter
    def data(self, values: Any) -> None:
        if values is self:
            return
        source = self._source
        own = source.layout.shape, source.layout.dtype, source.copies.device
        if (values.shape, values.dtype, values.device) != own or isinstance(self, _View):
            raise UsageError(
                "a sharded parameter cannot change its shape, dtype or device. Convert and move a "
                "model before wrapping it."
            )
        with source.copies.lock:
            source.copies.replace(source.index, values.data)

    def detach(self) -> torch.Tensor:
        # In backward it is activation checkpointing that asks, and that needs no memory.
        in_backward = torch._C._current_graph_task_id() != -1
        return super().detach() if in_backward else self.data  # type: ignore[misc]

    __dlpack__ = _through_alias("__dlpack__")
    numpy = _through_alias("numpy")
    tolist = _through_alias("tolist")
    data_ptr = _through_alias("data_ptr", lasting=True)
    untyped_storage = _through_alias("untyped_storage", lasting=True)

    def _as_plain(self: Any, values: torch.Tensor) -> Any:
        plain = torch.Tensor._make_subclass(self._plain, values, self.requires_grad)
        vars(plain).update({key: value for key, value in vars(self).items() if key != "_source"})
        return plain

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if id(self) not in memo:
            plain = self._as_plain(self.data)
            memo[id(self)] = copy.deepcopy(plain)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_plain(self.data).__reduce_ex__(protocol)

    def __format__(self, specification: str) -> str:
        return format(self._as_plain(self.data), specification)

    def __repr__(self) -> str:
        return repr(self._as_plain(self.data))


class _View(Sharded, torch.Tensor):  # type: ignore[misc]
    _plain = torch.Tensor


@functools.cache
def _class_for(kind: type[Any]) -> type[Any]:
    return type(kind.__name__, (Sharded, kind), {"_plain": kind})


def _without_memory(kind: type[Any], source: _Source) -> Any:
    layout = source.layout
    tensor: Any = torch.Tensor._make_wrapper_subclass(
        kind,
        layout.shape,
        layout.stride(),
        layout.storage_offset(),
        dtype=layout.dtype,
        device=source.copies.device,
    )
    torch._C._set_storage_data_ptr_access_error_msg(
        torch._C.TensorBase.untyped_storage(tensor)._cdata,
        "a sharded parameter has no memory of its own, which a C++ extension has asked for. Pass "
        "it p.clone(), or keep its layer whole with exclude_layer.",
    )
    tensor._source = source
    return tensor


def become(parameter: Any, other: torch.Tensor) -> None:
    """Gives a parameter another's memory and kind, where assigning to `.data` would refuse."""
    gradient = parameter.grad
    hooks = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    torch._C._swap_tensor_impl(parameter, other.requires_grad_(parameter.requires_grad))
    if other._use_count() > 1 and not other.is_meta:  # That is now what the parameter was.
        other.data = other.new_empty(()).expand(other.shape)
        torch._C._set_storage_data_ptr_access_error_msg(
            other.untyped_storage()._cdata,
            "this parameter has been sharded since TorchScript or a graph took it. Script the "
            "model, or run forward, after wrapping it.",
        )
    if gradient is not None:
        parameter.grad = gradient.to(parameter.dtype)
    if hooks[0]:
        parameter._backward_hooks = hooks[0]
    if hooks[1]:
        parameter._post_accumulate_grad_hooks = hooks[1]


def shard(parameter: nn.Parameter, copies: Copies, index: int) -> None:
    """Makes the very object a sharded parameter, and lets go of its memory."""
    kind, source = _class_for(type(parameter)), _Source(copies, index, copies.layouts[index])
    become(parameter, _without_memory(kind, source))
    parameter.__class__ = kind
    vars(parameter)["_source"] = source


@dataclass(frozen=True)
class _Traits:
    composite: bool
    views: bool
    blind: bool
    reshapes: bool
    changes: frozenset[int | str]  # The arguments that it writes to, by place and by name.


@functools.cache
def _traits_of(func: Any) -> _Traits:
    changes = [
        key
        for place, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in (place, argument.name)
    ]
    return _Traits(
        torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE),
        func.is_view,
        func.overloadpacket.__name__ in _BLIND,
        torch.Tag.inplace_view in func.tags,
        frozenset(changes),
    )


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source = args[0]._source
    if func.namespace != "aten" or func is torch.ops.aten._conj.default:
        return func(source.expose(), *args[1:], **kwargs)
    with torch.inference_mode(args[0].is_inference()):
        layouts = func(source.layout, *args[1:], **kwargs)
        views = [
            _without_memory(_View, _Source(source.copies, source.index, layout))
            for layout in (layouts if isinstance(layouts, list) else [layouts])
        ]
    return views if isinstance(layouts, list) else views[0]


def _purpose_of(func: Any, models: Iterable[Copies]) -> Purpose:
    """A copy that is made outside training may be about to be saved, and so must be right."""
    copies_on_gpu = func in _COPYING and any(copies.device.type != "cpu" for copies in models)
    return Purpose.OTHER if copies_on_gpu and not serves_training() else purpose()


def _run(
    func: Any, changes: frozenset[int | str], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    wanted: dict[Copies, list[int]] = {}
    for argument in (*args, *kwargs.values()):
        for item in argument if isinstance(argument, list | tuple) else [argument]:
            if isinstance(item, Sharded):
                wanted.setdefault(item._source.copies, []).append(item._source.index)
    for copies, indices in wanted.items():
        with copies.lock:
            copies.make_room(set(indices))
    used_for = _purpose_of(func, wanted)

    def whole(argument: Any, changing: bool) -> Any:
        if isinstance(argument, list | tuple):
            return [whole(item, changing) for item in argument]
        if not isinstance(argument, Sharded):
            return argument
        source = argument._source
        with source.copies.lock:
            return source.within(source.copies.use(source.index, used_for, changing))

    result = func(
        *[whole(argument, place in changes) for place, argument in enumerate(args)],
        **{name: whole(argument, name in changes) for name, argument in kwargs.items()},
    )
    for copies, indices in wanted.items():
        if len(indices) > 1:
            with copies.lock:
                copies.make_room(indices[-1:])
    return args[0] if 0 in changes and isinstance(result, torch.Tensor) else result


def _warn_of_autocast(source: _Source) -> None:
    # This far down, autocast counts as switched off, but its nesting shows.
    within = torch.autocast_increment_nesting() > 1
    torch.autocast_decrement_nesting()
    if within and source.layout.dtype == torch.float32 and not source.copies.warned_of_autocast:
        source.copies.warned_of_autocast = True
        warnings.warn(
            "autocast keeps a half-precision copy of every sharded layer until backward, which "
            'undoes much of the level "p_g_os". Wrap the model with param_dtype instead.',
            RuntimeWarning,
            stacklevel=1,
        )
