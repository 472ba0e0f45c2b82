"""Plain data as the bytes of a safetensors file, and back. Unpacking runs no code from them.

Arrays are the file's tensors. All else is JSON in one more, "structure", in which anything but a
JSON scalar is a list that begins with its kind.
"""

import collections
import json
import struct
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from shardkeep.errors import UsageError

# The header keeps its length from step to step, so that the bytes after it do not shift.
_HEADER_UNIT = 512
_FRAMEWORKS = ("torch", "paddle")
ANOTHER_FRAMEWORK = (
    "the tracked state is of another framework. To load a checkpoint of PyTorch's in Paddle, pass "
    "names= to sk.load."
)
_FORMAT_NAMES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "int64": "I64",
    "int32": "I32", "int16": "I16", "int8": "I8", "uint64": "U64", "uint32": "U32",
    "uint16": "U16", "uint8": "U8", "bool": "BOOL", "complex64": "C64",
}  # fmt: skip
_SEQUENCES: dict[str, type[Any]] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, type[Any]] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "dict": dict,
}


@dataclass(frozen=True)
class Array:
    """Elements in row-major order. `note` is for the codec that made it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    note: str = ""


@dataclass(frozen=True)
class Codec:
    """For one library's arrays. `encode` returns None for any other value."""

    encode: Callable[[Any], Array | None]
    decode: Callable[[Array], Any]


@dataclass(frozen=True)
class Named:
    """An array that is stored under this key, where other programs can find it."""

    key: str
    value: Any


def _encode_numpy(value: Any) -> Array | None:
    numpy = sys.modules.get("numpy")
    if numpy is None or not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    if value.dtype.kind not in "biufc" or not value.dtype.isnative:
        return None
    note = "" if isinstance(value, numpy.ndarray) else "scalar"
    return Array(value.dtype.name, value.shape, value.tobytes(), note)


def _decode_numpy(array: Array) -> Any:
    import numpy

    values = numpy.frombuffer(array.data, array.dtype).reshape(array.shape).copy()
    return values[()] if array.note else values


# By the kind that they are stored as. An adapter adds its framework's.
CODECS = {
    "bytes": Codec(
        lambda value: Array("uint8", (len(value),), value) if type(value) is bytes else None,
        lambda array: array.data,
    ),
    "numpy": Codec(_encode_numpy, _decode_numpy),
}


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    key, value = (value.key, value.value) if isinstance(value, Named) else ("", value)
    if isinstance(value, Mapping):
        kind = next((name for name, known in _MAPPINGS.items() if isinstance(value, known)), "dict")
        return [kind, *[_encode(part, arrays) for item in value.items() for part in item]]
    for kind, known in _SEQUENCES.items():
        if isinstance(value, known):
            return [kind, *[_encode(item, arrays) for item in value]]
    if isinstance(value, collections.deque):
        return ["deque", value.maxlen, *[_encode(item, arrays) for item in value]]
    for kind, codec in CODECS.items():
        if (array := codec.encode(value)) is not None:
            key = key or f"values/{len(arrays)}"
            arrays[key] = array
            return [kind, key, array.dtype, array.shape, array.note]
    raise UsageError(
        f"a {type(value).__name__} cannot be sent or stored, since nothing is pickled. Use "
        "numbers, strings, bytes, dense tensors and arrays, and lists, tuples, sets and dicts."
    )


def pack(value: Any) -> bytes:
    """Raises UsageError for what is not plain data."""
    arrays: dict[str, Array] = {}
    structure = json.dumps(_encode(value, arrays), separators=(",", ":")).encode()

    def alignment(key: str) -> int:
        size = len(arrays[key].data)
        return min(size & -size, 16) or 16

    keys = sorted(arrays, key=alignment, reverse=True)
    arrays["structure"] = Array("uint8", (len(structure),), structure)
    header, end = {}, 0
    for key in [*keys, "structure"]:
        array, size = arrays[key], len(arrays[key].data)
        known = array.dtype in _FORMAT_NAMES
        header[key] = {
            "dtype": _FORMAT_NAMES[array.dtype] if known else "U8",
            "shape": array.shape if known else (size,),
            "data_offsets": (end, end + size),
        }
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_UNIT)
    return b"".join([struct.pack("<Q", len(text)), text, *(arrays[key].data for key in header)])


def unpack(packed: bytes, framework: str | None = None) -> Any:
    """Raises UsageError for bytes that `pack` has not made.

    With a `framework`, the tensors of all become its own.
    """

    def stored(key: str) -> bytes:
        begin, end = header[key]["data_offsets"]
        return packed[start + begin : start + end]

    def decode(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        kind = framework if framework and kind in _FRAMEWORKS else kind
        if kind in _FRAMEWORKS and kind not in CODECS:
            raise UsageError(ANOTHER_FRAMEWORK)
        if kind in CODECS:
            key, dtype, shape, note = parts
            return CODECS[kind].decode(Array(dtype, tuple(shape), stored(key), note))
        items = [decode(part) for part in parts]
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(items[::2], items[1::2], strict=True)))
        return (
            collections.deque(items[1:], items[0]) if kind == "deque" else _SEQUENCES[kind](items)
        )

    try:
        start = 8 + struct.unpack_from("<Q", packed)[0]
        header = json.loads(packed[8:start])
        return decode(json.loads(stored("structure")))
    except UsageError:
        raise
    except (struct.error, ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise UsageError(
            f"the tracked state was not written by this kind of trainer ({error!r})."
        ) from error
