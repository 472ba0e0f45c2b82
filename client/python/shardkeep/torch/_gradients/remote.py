"""Defines tensors whose values lie in the workers, and runs any operator on gathered copies."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._runtime.operators import traits_of

Shortcut = Callable[..., Any]  # It returns NotImplemented for arguments that it cannot handle.


class Remote(torch.Tensor):
    """Has no memory. A subclass says how its values are gathered, and what needs no gather."""

    __torch_function__ = _internals.no_torch_function

    def gathered(self) -> torch.Tensor:
        """Returns the values. A caller that changes them does so between the next two calls."""
        raise NotImplementedError

    def before_change(self) -> None:
        raise NotImplementedError

    def note_changed(self) -> None:
        raise NotImplementedError

    def shortcut(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an operator whose first argument this is, or returns NotImplemented."""
        raise NotImplementedError

    @classmethod
    def shortcut_for_lists(cls, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Does the same for an operator that takes lists of tensors."""
        return NotImplemented

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name.startswith(_internals.FOREACH) or name == _internals.UNSCALE:
            result = cls.shortcut_for_lists(name, args, kwargs)
            if result is NotImplemented and name != _internals.UNSCALE:
                result = _run_on_each(func, args, kwargs)
            return _run_on_whole(func, args, kwargs) if result is NotImplemented else result
        traits = traits_of(func)
        if args and isinstance(first := args[0], Remote):
            if (result := first.shortcut(func, args, kwargs)) is not NotImplemented:
                return first if 0 in traits.changes else result
            if traits.shape_only:
                kwargs = {**kwargs, "device": kwargs.get("device") or first.device}
                return func(meta_like(first), *args[1:], **kwargs)
            if traits.reshapes:
                raise UsageError(
                    f"a gradient lies in the workers, and cannot change its shape or its memory, "
                    f"as {name} would. Do that to a clone, and assign the clone to .grad."
                )
        # Under inference_mode, operators such as reshape arrive undecomposed.
        if traits.composite:
            return _internals.kernel_caller(func)(_internals.composite_key, *args, **kwargs)
        return _run_on_whole(func, args, kwargs)

    # The following members bypass the dispatcher.

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a read-only copy, since nothing would see a write to it."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.gathered().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    def __format__(self, specification: str) -> str:
        return format(self.gathered(), specification)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.gathered())


def meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _run_on_each(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Takes the tensors of the lists one at a time, so that only one of them is whole at once."""
    count = len(args[0])
    if count == 1 or any(torch.is_tensor(arg) and arg.ndim > 0 for arg in args):
        return NotImplemented
    results = [
        func(*[arg[i : i + 1] if is_list(arg) else arg for arg in args], **kwargs)
        for i in range(count)
    ]
    return None if results[0] is None else [result[0] for result in results]


def _run_on_whole(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    changes = traits_of(func).changes
    changed: dict[int, Remote] = {}  # The keys are the ids of their gathered values.
    held = []  # While these live, a view and its base are gathered into the same memory.

    def whole(argument: Any, changing: bool) -> Any:
        if is_list(argument):
            return [whole(item, changing) for item in argument]
        if not isinstance(argument, Remote):
            return argument
        if changing:
            argument.before_change()
        held.append(values := argument.gathered())
        if changing:
            changed[id(values)] = argument
        return values

    result = func(
        *[whole(argument, place in changes) for place, argument in enumerate(args)],
        **{name: whole(argument, name in changes) for name, argument in kwargs.items()},
    )
    for tensor in changed.values():
        tensor.note_changed()
    return _internals.tree_map_only(torch.Tensor, lambda t: changed.get(id(t), t), result)
