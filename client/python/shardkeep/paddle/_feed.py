"""Implements `sk.subscribe` for Paddle."""

import zlib
from typing import Any

import numpy as np
import paddle
from paddle import nn

from shardkeep.core import feed
from shardkeep.errors import UsageError

# Paddle takes an array of uint16 for bfloat16.
_DTYPES = {"BF16": "uint16", "BOOL": "bool", "U8": "uint8", "C64": "complex64"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}


class Feed(feed.Feed[Any]):
    """Reads a running job's weights into Paddle's tensors."""

    def _targets_in(self, model: Any) -> dict[str, Any]:
        if not isinstance(model, nn.Layer):
            raise UsageError(f"the model is a {type(model).__name__}, but must be a Layer.")
        targets = dict(model.state_dict())
        for name in (name for name, target in targets.items() if target.is_dist()):
            raise UsageError(f'"{name}" is on a mesh. Load the model from feed.tensors().')
        return targets

    def _fingerprint_of(self, target: Any) -> object:
        return target.dtype, zlib.crc32(target.numpy().tobytes())

    def _tensor_of(self, update: feed.Update) -> Any:
        values = np.frombuffer(update.values, _DTYPES[update.tensor.dtype])
        shape = update.tensor.shape if update.indices is None else [-1]
        return paddle.to_tensor(values.reshape(shape), place=paddle.CPUPlace())

    def _write(self, update: feed.Update, target: Any) -> None:
        values = self._tensor_of(update).astype(target.dtype).numpy()
        if update.indices is not None:
            changed, values = values, target.numpy()
            values.put(np.frombuffer(update.indices, np.int64), changed)
        target.set_value(values)


subscribe = Feed
