"""Implements `sk.subscribe` for PyTorch."""

from typing import Any

import torch
from torch import nn

from shardkeep.core import feed
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._runtime.checksums import bits_of, checksum
from shardkeep.torch._runtime.dtypes import RAW_DTYPES
from shardkeep.torch._runtime.names import plain_name

_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_DTYPES |= {name: dtype for dtype, name in RAW_DTYPES.items()}
_ROW_BYTES = 1 << 10


class Feed(feed.Feed[torch.Tensor]):
    """Reads a running job's weights into PyTorch's tensors."""

    _extra_state_suffixes = (_internals.EXTRA_STATE,)

    def _targets_in(self, model: Any) -> dict[str, torch.Tensor]:
        if not isinstance(model, nn.Module):
            raise UsageError(f"the model is a {type(model).__name__}, but must be a Module.")
        saved = {*map(plain_name, model.state_dict(keep_vars=True))}
        named = dict(model.named_parameters(remove_duplicate=False))
        targets: dict[str, torch.Tensor] = {plain_name(name): p for name, p in named.items()}
        for name, buffer in model.named_buffers(remove_duplicate=False):
            if plain_name(name) in saved:
                targets[plain_name(name)] = buffer
        for name, target in targets.items():
            if target.is_meta or type(target.data) is not torch.Tensor:
                raise UsageError(
                    f'"{name}" has no plain values to write. Load the model from feed.tensors().'
                )
        return targets

    def _fingerprint_of(self, target: torch.Tensor) -> object:
        # The sums of short rows and of their columns are quick, and also show a change of order.
        raw = bits_of(target).view(torch.uint8)
        end = 0 if raw.storage_offset() % 8 else len(raw) // _ROW_BYTES * _ROW_BYTES
        parts = [raw[end:]]
        if end:
            rows = raw[:end].view(torch.int64).view(-1, _ROW_BYTES // 8)
            parts += [rows.sum(axis).view(torch.uint8) for axis in (0, 1)]
        return target.dtype, checksum(torch.cat(parts))

    def _tensor_of(self, update: feed.Update) -> torch.Tensor:
        dtype = _DTYPES[update.tensor.dtype]
        if not update.values:
            return torch.empty(update.tensor.shape, dtype=dtype, device="cpu")
        values = torch.frombuffer(update.values, dtype=dtype)
        return values.view(update.tensor.shape) if update.indices is None else values

    @torch.inference_mode()
    def _write(self, update: feed.Update, target: torch.Tensor) -> None:
        values = self._tensor_of(update)
        if update.indices is None:
            target.copy_(values)
            return
        indices = torch.frombuffer(update.indices, dtype=torch.int64).to(target.device)
        # Unlike put_, these are allowed under use_deterministic_algorithms.
        if target.is_contiguous():
            target.view(-1)[indices] = values.to(target)
        else:
            target[torch.unravel_index(indices, target.shape)] = values.to(target)


subscribe = Feed
