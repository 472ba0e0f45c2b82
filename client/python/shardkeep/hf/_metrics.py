"""Feeds the job's metrics from a Trainer."""

from typing import Any

import torch
import transformers

import shardkeep.torch as sk


class MetricsCallback(transformers.TrainerCallback):
    """Sums a step's metrics on the device, and reads them only once the step has ended."""

    def __init__(self, job: sk.Job[torch.device]) -> None:
        self._job = job
        self._passes: list[tuple[int, int | torch.Tensor, torch.Tensor]] = []

    def add(self, size: tuple[int, int | torch.Tensor], loss: torch.Tensor) -> None:
        """Takes one micro-batch, with its share of the step's loss."""
        self._passes.append((*size, loss))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._passes.clear()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._passes:
            samples, tokens, losses = zip(*self._passes, strict=True)
            self._passes.clear()
            self._job.record(sum(samples), int(sum(tokens)), sum(loss.float() for loss in losses))


def size_of(model: Any, inputs: Any) -> tuple[int, int | torch.Tensor]:
    """Returns the numbers of samples and of tokens in a batch, as far as they can be told."""
    if not hasattr(inputs, "get"):
        return len(inputs), 0
    main, mask = (
        inputs.get(getattr(model, "main_input_name", "input_ids")),
        inputs.get("attention_mask"),
    )
    if not torch.is_tensor(main):
        return 0, 0
    if main.is_floating_point():
        return len(main), 0
    is_masked = torch.is_tensor(mask) and mask.shape == main.shape
    return len(main), mask.count_nonzero() if is_masked else main.numel()
