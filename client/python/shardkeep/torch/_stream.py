"""The CUDA stream on which the client works for a model: the one that was current at wrapping."""

import torch


class HomeStream:
    """Orders other streams against it. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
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
