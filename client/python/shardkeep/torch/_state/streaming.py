"""Lets `torch.save` write an optimizer's state dict while this rank holds one entry at a time.

`torch.save` first pickles a structure, and then copies each storage in it to the host and writes
it. The objects here pickle as ordinary tensors, with storages that are read at that moment. The
file is the one that PyTorch writes for the whole state dict.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch

from shardkeep.torch import _internals

_SMALL_BYTES = 1024  # A tensor up to this size is simply held.
_streaming = contextvars.ContextVar("streaming", default=False)


@contextlib.contextmanager
def streaming() -> Iterator[None]:
    """Within this, a sharded optimizer's state dict is lazy. Save it before the next step."""
    token = _streaming.set(True)
    try:
        yield
    finally:
        _streaming.reset(token)


def is_streaming() -> bool:
    return _streaming.get()


class _LazyStorage(torch.UntypedStorage):
    read: Callable[[], torch.Tensor]

    def cpu(self) -> torch.UntypedStorage:
        values = self.read().contiguous()
        is_whole = values.untyped_storage().nbytes() == self.nbytes()
        return (values if is_whole else values.clone()).untyped_storage()


class LazyTensor:
    def __init__(self, like: torch.Tensor, read: Callable[[], torch.Tensor]) -> None:
        self._layout = torch.empty(like.shape, dtype=like.dtype, device="meta")
        self._read = read

    def __reduce__(self) -> tuple[Any, ...]:
        storage = _LazyStorage(self._layout.nbytes, device="meta")  # type: ignore[no-untyped-call]
        storage.read = self._read
        return _internals.reduce_as_host_tensor(storage, self._layout)


class LazyEntry(Mapping[Any, Any]):
    """Stands for one parameter's state. `outline` need return only its tensors' layouts."""

    def __init__(
        self, outline: Callable[[], Mapping[Any, Any]], read: Callable[[], Mapping[Any, Any]]
    ) -> None:
        self._outline, self._read = outline, read
        self._held: Mapping[Any, Any] | None = None
        self._unwritten = 0  # It is held until so many more of its tensors have been asked for.

    def __getitem__(self, key: Any) -> Any:
        return self._read()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._outline())

    def __len__(self) -> int:
        return len(self._outline())

    def __reduce__(self) -> tuple[Any, ...]:
        items = [(key, self._lazy(value, (key,))) for key, value in self._outline().items()]
        return collections.OrderedDict, (), None, None, iter(items)

    def _lazy(self, value: Any, path: tuple[Any, ...]) -> Any:
        """`path` has the value's key, and then its places in containers and tensor subclasses."""
        if type(value) is dict:
            return {key: self._lazy(item, (*path, key)) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._lazy(item, (*path, at)) for at, item in enumerate(value))
        if hasattr(value, "__tensor_flatten__"):
            for name in value.__tensor_flatten__()[0]:
                vars(value)[name] = self._lazy(getattr(value, name), (*path, name))
            return value
        if type(value) is not torch.Tensor:
            return value
        if not value.is_meta and value.nbytes <= _SMALL_BYTES:
            return value.clone()  # It may be a view of the whole entry's memory.
        self._unwritten += 1
        return LazyTensor(value, lambda: self._take(path))

    def _take(self, path: tuple[Any, ...]) -> torch.Tensor:
        entry = self._held or self._read()
        self._unwritten -= 1
        self._held = entry if self._unwritten > 0 else None
        value: Any = entry
        for key in path:
            value = getattr(value, key) if torch.is_tensor(value) else value[key]
        return cast(torch.Tensor, value)
