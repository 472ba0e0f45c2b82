"""Finds plain inputs that differ within one mesh, where Paddle takes them for equal."""

import zlib
from typing import Any

import paddle

from shardkeep.paddle._weights import checksum

_WHAT = (
    "the model's plain inputs, which must be the same on all ranks of its mesh, or else be one "
    "batch that sk.shard_tensor has split"
)


class PlainInputs:
    """Sums up a step's inputs, which the ranks then compare at its vote."""

    def __init__(self) -> None:
        self._digest: int | None = None

    def before_forward(self, model: Any, args: Any, kwargs: Any) -> None:
        inputs = paddle.utils.flatten([args, kwargs]) if paddle.is_grad_enabled() else ()
        for value in inputs:
            if isinstance(value, paddle.Tensor) and not value.is_dist():
                self._digest = zlib.crc32(repr(checksum(value)).encode(), self._digest or 0)

    def describe(self) -> dict[str, int]:
        return {} if self._digest is None else {_WHAT: self._digest}

    def clear(self) -> None:
        self._digest = None
