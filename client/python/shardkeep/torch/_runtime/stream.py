"""The GPU stream on which the client works for a model: the one that was current at wrapping."""

import contextlib
from collections.abc import Iterator

import torch


def _handle_of(stream: torch.Stream) -> int:
    return int(stream.native_handle)  # type: ignore[attr-defined]


class HomeStream:
    """Orders other streams against it. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = None if device.type == "cpu" else self._current()
        self._borrowers: set[torch.Stream] = set()

    @property
    def handle(self) -> int:
        return 0 if self._stream is None else _handle_of(self._stream)

    def current_handle(self) -> int:
        """Only on a GPU: returns the handle of this thread's current stream."""
        return _handle_of(self._current())

    def catch_up(self, tensor: torch.Tensor | None = None) -> None:
        """Puts the current stream's work so far first. `tensor` is about to be read at home."""
        if self._stream is not None and (current := self._current()) != self._stream:
            self._stream.wait_stream(current)
            if tensor is not None:
                tensor.record_stream(self._stream)

    def empty_like(self, layout: torch.Tensor) -> torch.Tensor:
        """Returns memory that is about to be written at home."""
        with self._at_home():
            return torch.empty_like(layout, device=self.device)

    def lend(self, tensor: torch.Tensor) -> None:
        """Lets the current stream use a tensor that was written at home."""
        if self._stream is not None and (current := self._current()) != self._stream:
            current.wait_stream(self._stream)
            tensor.record_stream(current)
            self._borrowers.add(current)

    def equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        """Compares two tensors that were written at home, and may have been changed while lent."""
        if self._stream is None:
            return torch.equal(first, second)
        for borrower in self._borrowers:
            self._stream.wait_stream(borrower)
        with self._at_home():
            return torch.equal(first, second)

    def _current(self) -> torch.Stream:
        return torch.accelerator.current_stream(self.device.index)

    @contextlib.contextmanager
    def _at_home(self) -> Iterator[None]:
        # A stream's own `with` cannot be entered by two threads at once in older releases.
        assert self._stream is not None
        with torch.accelerator.device_index(self.device.index):
            before = self._current()
            torch.accelerator.set_stream(self._stream)
            try:
                yield
            finally:
                torch.accelerator.set_stream(before)
