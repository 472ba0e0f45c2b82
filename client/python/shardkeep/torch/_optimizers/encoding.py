"""Lays one parameter's optimizer state out in a row of bytes, which the workers shard like weights.

The row starts with the length of a header, in eight bytes. The header is packed plain data that
describes the entry, and its tensors follow. A row of zeros is an empty entry. Decoding runs no code
that the row names: a tensor subclass must be one that this run's optimizer has made.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack

Entry = dict[Any, Any]
_Placed = list[tuple[int, torch.Tensor]]  # Each tensor has its offset.

_LENGTH_BYTES = 8
_HEADER_UNIT = 1024  # The header's room grows in such steps, so that the tensors rarely move.
_ALIGNMENT = 128
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _end_of(tensors: _Placed) -> int:
    return tensors[-1][0] + _round_up(tensors[-1][1].nbytes, _ALIGNMENT) if tensors else 0


def _place(row: torch.Tensor, start: int, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if start + size > len(row):
        raise UsageError(
            "the optimizer's stored state is larger than this optimizer's. Build the same."
        )
    # Each tensor gets a storage of its own, since compiled code cannot change aliases in place.
    start += int(row.storage_offset())
    own = row.untyped_storage()[start : start + size]
    return row.new_empty(0, dtype=dtype).set_(own).view(shape)


def _check_room(name: str, size: int, room: int) -> None:
    if size > room:
        raise UsageError(
            f"the {name.strip('<>')} takes {size} bytes, and the optimizer's first step needed at "
            f"most {room}. Load only state of the same optimizer and shapes. Leave an optimizer "
            "out of group_sharded_parallel if its state grows later, or a wrapper adds to it."
        )


class Encoding:
    """Converts the entries of one optimizer."""

    def __init__(self) -> None:
        self._classes: dict[str, Any] = {}

    def size_of(self, entry: Entry, device: torch.device) -> int:
        """Returns the bytes that such an entry needs, with room for its header to grow."""
        header, _, size = self._describe(entry, device)
        return _round_up(len(header), _HEADER_UNIT) + _HEADER_UNIT + size

    def check(self, name: str, entry: Entry, room: int) -> None:
        """Raises unless the entry can be stored in so many bytes."""
        _check_room(name, self.size_of(entry, torch.device("cpu")) - _HEADER_UNIT, room)

    def encode(
        self, name: str, entry: Entry, row: torch.Tensor, device: torch.device
    ) -> torch.Tensor:
        """Returns `row` with the entry in it, or a new row if a tensor had to move.

        `device` is where the entry's tensors are, apart from those that are to stay on the host.
        """
        header, tensors, size = self._describe(entry, device)
        start = _round_up(len(header), _HEADER_UNIT)
        _check_room(name, start + size, len(row))
        address = row.data_ptr() + start
        if not all(t.data_ptr() == address + at and t.is_contiguous() for at, t in tensors):
            row = torch.empty_like(row)
            row[start + size :].zero_()
            for at, tensor in tensors:
                row[
                    start + at + tensor.nbytes : start + _round_up(at + tensor.nbytes, _ALIGNMENT)
                ] = 0
                _place(row, start + at, tensor.dtype, tensor.shape).copy_(tensor)
        row[:start].copy_(
            torch.frombuffer(bytearray(header.ljust(start, b"\0")), dtype=torch.uint8)
        )
        return row

    def decode(self, row: torch.Tensor) -> Entry:
        """Returns the entry, whose tensors lie in the row."""
        front = bytes(row[:_HEADER_UNIT].tolist())
        end = _LENGTH_BYTES + int.from_bytes(front[:_LENGTH_BYTES], "little")
        if end == _LENGTH_BYTES:
            return {}
        header = front + bytes(row[_HEADER_UNIT:end].tolist())
        body = row[_round_up(end, _HEADER_UNIT) :]
        entry: Entry = self._build(body, *unpack(header[_LENGTH_BYTES:end]))
        return entry

    def _build(self, body: torch.Tensor, kind: str, *parts: Any) -> Any:
        build = functools.partial(self._build, body)
        if kind == "tensor":
            at, dtype, shape, on_host = parts
            tensor = _place(body, at, build("dtype", dtype), shape)
            return tensor.cpu() if on_host else tensor
        if kind == "subclass":
            name, inner, context, shape, strides = parts
            if name not in self._classes:
                raise UsageError(f"the stored state has a {name}, and this optimizer's has not.")
            unflatten = self._classes[name].__tensor_unflatten__
            return unflatten(build(*inner), build(*context), shape, strides)
        if kind == "dict":
            return {key: build(*value) for key, value in parts}
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](build(*item) for item in parts)
        return vars(torch)[parts[0]] if kind == "dtype" else parts[0]

    def _describe(self, entry: Entry, device: torch.device) -> tuple[bytes, _Placed, int]:
        """Returns the header, the tensors with their offsets, and the bytes that those take."""
        tensors: _Placed = []
        header = pack(self._outline(device, tensors, entry)) if entry else b""
        return len(header).to_bytes(_LENGTH_BYTES, "little") + header, tensors, _end_of(tensors)

    def _outline(self, device: torch.device, tensors: _Placed, value: Any) -> tuple[Any, ...]:
        """Returns what `_build` takes, and appends the value's tensors to `tensors`."""
        outline = functools.partial(self._outline, device, tensors)
        if hasattr(value, "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            self._classes[type(value).__qualname__] = type(value)
            inner = outline({name: getattr(value, name) for name in names})
            geometry = tuple(value.shape), value.stride()
            return "subclass", type(value).__qualname__, inner, outline(context), *geometry
        if torch.is_tensor(value) and value.ndim > 0 and value.numel() > 0:
            tensors.append((at := _end_of(tensors), value.detach()))
            on_host = value.is_cpu and device.type != "cpu"
            return "tensor", at, outline(value.dtype)[1], tuple(value.shape), on_host
        if isinstance(value, Mapping):
            return "dict", *((key, outline(item)) for key, item in value.items())
        if type(value) in (list, tuple):
            return type(value).__name__, *map(outline, value)
        if isinstance(value, torch.dtype):
            return "dtype", str(value).removeprefix("torch.")
        return "plain", value
