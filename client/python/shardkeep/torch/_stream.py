"""The CUDA stream on which the client works for a model: the one that was current at wrapping."""

import torch


class HomeStream:
    """Orders other streams against it. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    @property
    def handle(self) -> int:
        return 0 if self._stream is None else int(self._stream.cuda_stream)

    def is_current(self) -> bool:
        stream = self._stream
        return stream is not None and torch.cuda.current_stream(stream.device) == stream

    def catch_up(self, tensor: torch.Tensor | None = None) -> None:
        """Puts the current stream's work so far first. `tensor` is about to be read at home."""
        stream = self._stream
        if stream is not None and not self.is_current():
            stream.wait_stream(torch.cuda.current_stream(stream.device))
            if tensor is not None:
                tensor.record_stream(stream)

    def empty_like(self, layout: torch.Tensor) -> torch.Tensor:
        """Returns memory that is about to be written at home."""
        with torch.cuda.stream(self._stream):
            return torch.empty_like(layout, device=self.device)

    def lend(self, tensor: torch.Tensor) -> None:
        """Lets the current stream use a tensor that was written at home."""
        if self._stream is not None and not self.is_current():
            current = torch.cuda.current_stream(self.device)
            current.wait_stream(self._stream)
            tensor.record_stream(current)
