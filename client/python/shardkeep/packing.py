"""Packs plain data into the bytes of a safetensors file. Unpacking never runs code from them.

Arrays become the file's tensors. Everything else is JSON in one more tensor, "structure", where any
value but a JSON scalar is a list that begins with the value's kind.
"""

import ctypes
import json
import struct
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError, deserialize

from shardkeep.errors import UsageError

# The header is padded to a multiple of this, so that the data does not shift from step to step. The
# safetensors library cannot pad so far, which is why `pack` writes the header itself.
_HEADER_UNIT = 512
_LARGE_BYTES = 64 * 1024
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
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (Counter, OrderedDict, dict)}
_MALFORMED = SafetensorError, ValueError, KeyError, TypeError, AttributeError, RuntimeError


@dataclass(frozen=True)
class Array:
    """Holds an array's elements in row-major order. Only the codec that made it reads `note`."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes | memoryview
    note: str = ""


@dataclass(frozen=True)
class Codec:
    """Converts one library's arrays. `encode` returns None for any other value."""

    encode: Callable[[Any], Array | None]
    decode: Callable[[Array], Any]


@dataclass(frozen=True)
class Named:
    """Marks an array to be stored under this key, so that other programs can find it."""

    key: str
    value: Any


def bytes_at(address: int, size: int, owner: object) -> bytes | memoryview:
    """Returns the memory of `owner`. A large one is not copied, since `pack` will copy it."""
    if size < _LARGE_BYTES:
        return ctypes.string_at(address, size)
    memory = (ctypes.c_char * size).from_address(address)
    vars(memory)["owner"] = owner
    return memoryview(memory)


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


# The keys are the kinds that are stored. Each adapter adds the codec of its framework.
CODECS = {
    "bytes": Codec(
        lambda value: Array("uint8", (len(value),), value) if type(value) is bytes else None,
        lambda array: array.data,
    ),
    "numpy": Codec(_encode_numpy, _decode_numpy),
}


def array_of(value: Any) -> Array | None:
    """Returns the elements of a tensor or an array, which is cheaper than packing it."""
    return next(filter(None, (codec.encode(value) for codec in CODECS.values())), None)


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
    if isinstance(value, deque):
        return ["deque", value.maxlen, *[_encode(item, arrays) for item in value]]
    for kind, codec in CODECS.items():
        if (array := codec.encode(value)) is not None:
            key = key or f"values/{len(arrays)}"
            arrays[key] = array
            return [kind, key, array.dtype, array.shape, array.note]
    raise UsageError(
        f"a {type(value).__name__} cannot be sent or stored, since nothing is pickled. Use "
        "numbers, strings, bytes, tensors and arrays, and lists, tuples, sets and dicts."
    )


def pack(value: Any) -> bytes:
    """Returns the value as bytes. Raises UsageError if it is not plain data."""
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
    """Returns the value that was packed. Raises UsageError for bytes that `pack` has not made.

    If a `framework` is given, the tensors of any framework are returned as its tensors.
    """

    def decode(node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, *parts = node
        kind = framework if framework and kind in _FRAMEWORKS else kind
        if kind in _FRAMEWORKS and kind not in CODECS:
            raise UsageError(ANOTHER_FRAMEWORK)
        if kind in CODECS:
            key, dtype, shape, note = parts
            return CODECS[kind].decode(Array(dtype, tuple(shape), stored[key], note))
        items = [decode(part) for part in parts]
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(items[::2], items[1::2], strict=True)))
        if kind == "deque":
            return deque(items[1:], items[0])
        return _SEQUENCES[kind](items)

    try:
        stored = {key: bytes(entry["data"]) for key, entry in deserialize(packed)}
        return decode(json.loads(stored["structure"]))
    except UsageError:
        raise
    except _MALFORMED as error:
        raise UsageError(
            f"the tracked state was not written by this kind of trainer ({error!r})."
        ) from error
