"""Defines the class of parameters of which this rank holds only a shard.

Such a parameter has no memory, and neither has a view of it. PyTorch hands every operation on one
to `__torch_dispatch__`, in forward and in backward, and that runs it on a whole copy. So autograd
saves no weights, and nothing depends on which module uses which.
"""

import copy
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from shardkeep._native import Purpose
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._runtime.operators import traits_of
from shardkeep.torch._runtime.purpose import purpose, serves_training
from shardkeep.torch._stage3.copies import Copies

_HALVES = (torch.bfloat16, torch.float16)
_COPYING = {_internals.to_copy, torch.ops.aten.clone.default, torch.ops.aten.copy_.default}


class Source:
    """Says which parameter a sharded tensor is, or is a view of."""

    __slots__ = ("copies", "geometry", "index", "is_whole", "layout", "views")

    def __init__(self, copies: Copies, index: int, layout: torch.Tensor) -> None:
        self.copies, self.index = copies, index
        self.layout = layout  # This meta tensor is the parameter's layout, or a view of it.
        self.is_whole = layout is copies.layouts[index]
        self.geometry = layout.shape, layout.stride(), layout.storage_offset()
        self.views: dict[Any, Source] = {}  # These are the results of operators without options.

    def within(self, values: torch.Tensor) -> torch.Tensor:
        if self.is_whole:
            return values
        if values.dtype == self.layout.dtype:
            return values.as_strided(*self.geometry)
        shape, strides, offset = self.geometry
        empty = values.new_empty(0, dtype=self.layout.dtype)
        return empty.set_(values.untyped_storage(), offset, shape, strides)

    def expose(self, lasting: bool = False) -> torch.Tensor:
        with self.copies.lock:
            values = self.copies.expose(self.index, lasting)
            return values if self.is_whole else self.within(values).data


def _through_alias(name: str, lasting: bool = False) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        alias = self._source.expose(lasting).requires_grad_(self.requires_grad)
        return getattr(alias, name)(*args, **kwargs)

    return method


class Sharded:
    """This is the first base of the class of a sharded parameter, and of its views."""

    _source: Source
    _plain: type[Any]  # This is the class that the parameter had before.
    __torch_function__ = _internals.no_torch_function

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._plain(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        traits = traits_of(func)
        if traits.pure and (result := _run_in_slot(func, types, args, kwargs)) is not None:
            return result
        # Under inference_mode, operators such as reshape arrive undecomposed, and may copy.
        if traits.composite:
            return _internals.kernel_caller(func)(_internals.composite_key, *args, **kwargs)
        if args and isinstance(args[0], Sharded):
            source = args[0]._source
            if traits.views:
                return _view(func, args, kwargs)
            if traits.shape_only:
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
            if func is _internals.to_copy and kwargs.get("dtype") in _HALVES:
                _warn_of_autocast(source)
        return _run(func, traits.changes, args, kwargs)

    # The following members bypass the dispatcher, or are expected to return a plain tensor.

    @property
    def data(self) -> torch.Tensor:
        return self._source.expose()

    @data.setter
    def data(self, values: Any) -> None:
        if values is self:
            return
        source = self._source
        own = source.layout.dtype, source.copies.device
        if (values.dtype, values.device) != own or isinstance(self, _View):
            raise UsageError(
                "a sharded parameter cannot change its dtype or device. Convert and move a model "
                "before wrapping it."
            )
        with source.copies.lock:
            if values.shape == source.layout.shape:
                source.copies.replace(source.index, values.data)
            else:
                source.copies.note_reshaped(source.index)
                unshard(self, values.data)

    def detach(self) -> torch.Tensor:
        # Within backward the caller is activation checkpointing, which needs no values.
        in_backward = _internals.backward_pass_id() != -1
        return super().detach() if in_backward else self.data  # type: ignore[misc]

    __dlpack__ = _through_alias("__dlpack__")
    numpy = _through_alias("numpy")
    tolist = _through_alias("tolist")
    data_ptr = _through_alias("data_ptr", lasting=True)
    untyped_storage = _through_alias("untyped_storage", lasting=True)

    def _as_plain(self: Any, values: torch.Tensor) -> Any:
        plain = _internals.make_subclass(self._plain, values, self.requires_grad)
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


def _without_memory(kind: type[Any], source: Source) -> Any:
    dtype, device = source.layout.dtype, source.copies.device
    tensor = _internals.make_without_memory(kind, *source.geometry, dtype=dtype, device=device)
    _internals.forbid_access(
        torch.Tensor.untyped_storage(tensor),
        "a sharded parameter has no memory of its own, which a C++ extension has asked for. Pass "
        "it p.clone(), or keep its layer whole with exclude_layer.",
    )
    tensor._source = source
    return tensor


def swap_contents(parameter: Any, other: torch.Tensor) -> None:
    """Gives a parameter another tensor's contents, even where assigning to `.data` would fail."""
    gradient = parameter.grad
    names = _internals.GRADIENT_HOOKS, _internals.ACCUMULATE_HOOKS
    hooks = {name: getattr(parameter, name) for name in names}
    _internals.swap_tensors(parameter, other.requires_grad_(parameter.requires_grad))
    # `other` now holds what the parameter was, and C++ code may still refer to that.
    if _internals.tensor_use_count(other) > 1 and not other.is_meta:
        other.data = other.new_empty(()).expand(other.shape)
        _internals.forbid_access(
            other.untyped_storage(),
            "this parameter has been sharded since TorchScript or a graph took it. Script the "
            "model, or run forward, after wrapping it.",
        )
    if gradient is not None:
        parameter.grad = gradient.to(parameter.dtype)
    for name in filter(hooks.get, names):
        setattr(parameter, name, hooks[name])


def source_of(tensor: Sharded) -> Source:
    return tensor._source


def is_plain_parameter(parameter: object) -> bool:
    """Returns whether it is sharded, and was no subclass of `nn.Parameter` before that."""
    return isinstance(parameter, Sharded) and parameter._plain is nn.Parameter


def shard(parameter: nn.Parameter, copies: Copies, index: int) -> None:
    """Turns the parameter into a sharded one in place, and frees its memory."""
    source = Source(copies, index, copies.layouts[index])
    if not isinstance(parameter, Sharded):
        kind = _class_for(type(parameter))
        swap_contents(parameter, _without_memory(kind, source))
        parameter.__class__ = kind
    vars(parameter)["_source"] = source


def unshard(parameter: Any, values: torch.Tensor) -> None:
    """Makes a sharded parameter a plain one again, with these values and without a gradient."""
    shell = values.detach().requires_grad_(parameter.requires_grad)
    names = _internals.GRADIENT_HOOKS, _internals.ACCUMULATE_HOOKS
    hooks = {name: getattr(parameter, name) for name in names}
    parameter.__class__ = parameter._plain
    _internals.swap_tensors(parameter, shell)
    # An older graph may still refer to what the parameter was.
    shell.__class__, vars(shell)["_source"] = _View, vars(parameter).pop("_source")
    for name in filter(hooks.get, names):
        setattr(parameter, name, hooks[name])


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    source = args[0]._source
    in_inference = torch.is_inference_mode_enabled() or args[0].is_inference()
    if not in_inference and (known := source.views.get(func)):
        return _without_memory(_View, known)
    if func.namespace != "aten" or func is _internals.conjugate_view:
        return func(source.expose(), *args[1:], **kwargs)
    with torch.inference_mode(args[0].is_inference()):
        layouts = func(source.layout, *args[1:], **kwargs)
        views = [
            _without_memory(_View, Source(source.copies, source.index, layout))
            for layout in (layouts if isinstance(layouts, list) else [layouts])
        ]
    if isinstance(layouts, list):
        return views
    if len(_internals.schema_of(func).arguments) == 1 and not in_inference:
        source.views[func] = views[0]._source
    return views[0]


def _run_in_slot(
    func: Any, types: Iterable[type[Any]], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Runs an operator on the weights where the worker has put them, or returns None."""
    places = [place for place, argument in enumerate(args) if isinstance(argument, Sharded)]
    if not places or not all(issubclass(kind, Sharded) for kind in types):
        return None
    sources = [args[place]._source for place in places]
    copies = sources[0].copies
    indices = [source.index for source in sources if source.copies is copies]
    if len(indices) != len(sources):
        return None
    with copies.lock:
        if not (lent := copies.lend(indices, purpose())):
            return None
        reads, plain = copies.reads, list(args)
        for place, source, values in zip(places, sources, lent, strict=True):
            plain[place] = source.within(values)
        result = func(*plain, **kwargs)
        # A signal handler may have read other weights into the slot meanwhile.
        return result if copies.reads == reads else None


def _purpose_of(func: Any, models: Iterable[Copies]) -> Purpose:
    """Treats a copy made outside training as one that may be saved, and so must be confirmed."""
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


def _warn_of_autocast(source: Source) -> None:
    # Within the dispatcher autocast appears to be off, but its nesting level still shows.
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
