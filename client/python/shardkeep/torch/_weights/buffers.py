"""Gives all ranks the first rank's buffers."""

from collections.abc import Callable, Container

import torch
from torch import nn

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._runtime.stream import ModelStream
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._weights.arena import bytes_in_arena, move_into_arena


class Buffers:
    """Copies buffers between ranks through the places that they have in the arena."""

    def __init__(
        self, native: _native.Model, model: nn.Module, manifest: Manifest, stream: ModelStream
    ) -> None:
        self._native = native
        self._stream = stream
        self._first = len(manifest.parameters)
        # A module may assign a new tensor, so each buffer is found by its dict and key.
        self._places = []
        self._unsaved: set[str] = set()
        modules = dict(model.named_modules())
        for index, (name, buffer) in enumerate(manifest.buffers.items(), self._first):
            path, _, key = name.rpartition(".")
            shared = bytes_in_arena(native, index).view(buffer.dtype).view(buffer.shape)
            if key in _internals.unsaved_buffers_of(modules[path]):
                self._unsaved.add(name)
            self._places.append((name, _internals.buffers_of(modules[path]), key, shared))

    def follow_arena(self) -> None:
        for index, (*_, shared) in enumerate(self._places, self._first):
            move_into_arena(shared, self._native, index)

    def share(self, collective: Callable[[], None], but: Container[str] = ()) -> None:
        """Gives all ranks the first rank's buffers. `collective` copies them between arenas."""
        pairs = []
        for name, buffers, key, shared in self._places:
            if name in but:
                continue
            buffer = buffers[key]
            if buffer is None or (buffer.shape, buffer.dtype) != (shared.shape, shared.dtype):
                if name in self._unsaved:  # It is a cache that has grown on this rank.
                    continue
                raise UsageError(
                    f'the buffer "{name}" has changed its shape or dtype, and so cannot be shared. '
                    "Keep it as it was when wrapped, or leave sync_buffers out."
                )
            pairs.append((buffer.data, shared.copy_(buffer.data)))
        self._stream.wait_for_current()
        collective()
        for buffer, shared in pairs:
            if not torch.equal(buffer, shared.to(buffer.device)):
                buffer.copy_(shared)
