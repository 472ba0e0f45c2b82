"""Orders other GPU streams against the one on which the client works for a model."""

import contextlib
from collections.abc import Iterator

import torch


def _handle_of(stream: torch.Stream) -> int:
    return int(stream.native_handle)  # type: ignore[attr-defined]


class ModelStream:
    """Wraps the stream that was current when the model was wrapped. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = None if device.type == "cpu" else self._current()
        self._readers: set[torch.Stream] = set()

    @property
    def handle(self) -> int:
        return 0 if self._stream is None else _handle_of(self._stream)

    def current_handle(self) -> int:
        """Returns the handle of this thread's current stream. It works only on a GPU."""
        return _handle_of(self._current())

    def is_current(self) -> bool:
        return self._stream is None or self._current() == self._stream

    def wait_for_current(self, tensor: torch.Tensor | None = None) -> None:
        """Makes this stream wait for the current one, before it reads `tensor`."""
        if self._stream is not None and (current := self._current()) != self._stream:
            self._stream.wait_stream(current)
            if tensor is not None:
                tensor.record_stream(self._stream)

    def empty_like(self, layout: torch.Tensor) -> torch.Tensor:
        """Allocates memory that this stream is about to write."""
        with contextlib.nullcontext() if self._stream is None else self._made_current():
            return torch.empty_like(layout, device=self.device)

    def share_with_current(self, tensor: torch.Tensor) -> None:
        """Lets the current stream use a tensor that this stream has written."""
        if self._stream is not None and (current := self._current()) != self._stream:
            current.wait_stream(self._stream)
            tensor.record_stream(current)
            self._readers.add(current)

    def equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Compares two tensors of this stream, after the streams that may have changed them."""
        if self._stream is None:
            return torch.equal(first, second)
        for reader in self._readers:
            self._stream.wait_stream(reader)
        with self._made_current():
            return torch.equal(first, second)

    def _current(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device.index)

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        # In older PyTorch releases, two threads cannot be in a stream's own `with` at once.
        assert self._stream is not None
        with torch.accelerator.device_index(self.device.index):
            before = self._current()
            torch.accelerator.set_stream(self._stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before)
