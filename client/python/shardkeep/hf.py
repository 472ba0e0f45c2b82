"""Runs Hugging Face's Trainer on Shardkeep. docs/huggingface.md is the guide."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

import shardkeep.torch as sk
from shardkeep import _native

__all__ = ["Trainer"]

# Each of these training arguments would also shard, split or rebuild the model.
_CONFLICTING = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size")


class _MetricsCallback(transformers.TrainerCallback):
    """Sums a step's metrics on the device, and reads them only once the step has ended."""

    def __init__(self, job: sk.Job[torch.device]) -> None:
        self._job = job
        self._passes: list[tuple[int, int | torch.Tensor, torch.Tensor]] = []

    def add(self, samples: int, tokens: int | torch.Tensor, loss: torch.Tensor) -> None:
        """Takes one micro-batch, with its share of the step's loss."""
        self._passes.append((samples, tokens, loss))

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._passes.clear()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if self._passes:
            samples, tokens, losses = zip(*self._passes, strict=True)
            self._passes.clear()
            self._job.record(sum(samples), int(sum(tokens)), sum(loss.float() for loss in losses))


class Trainer(transformers.Trainer):
    """Extends `transformers.Trainer` to use Shardkeep in place of DistributedDataParallel.

    Args:
        sharding_level: "os", "os_g" or "p_g_os".
        sharding_options: further arguments of `group_sharded_parallel`.
    """

    def __init__(
        self,
        *args: Any,
        sharding_level: str = "os_g",
        sharding_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        _native.check_level(str(sharding_level))
        self.sharding_level = sharding_level
        self.sharding_options = dict(sharding_options or {})
        self._job = sk.init()
        self._metrics = _MetricsCallback(self._job)
        super().__init__(*args, **kwargs)
        self.add_callback(self._metrics)
        casts = ("bf16_full_eval", "fp16_full_eval") if sharding_level == "p_g_os" else ()
        for name in (name for name in (*_CONFLICTING, *casts) if getattr(self.args, name, None)):
            raise sk.UsageError(f"{name} is set, which Shardkeep cannot work with. Leave it out.")
        if self.args.world_size != self._job.world_size or self.args.n_gpu > 1:
            raise sk.UsageError(
                f"the job has {self._job.world_size} rank(s), but the Trainer sees "
                f"{self.args.world_size} with {self.args.n_gpu} GPU(s) each. On CPUs, pass "
                "use_cpu=True; on GPUs, start one rank for each."
            )

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self.create_optimizer()
        # Accelerate wraps it.
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        model: Any = self.model
        if "steps" not in vars(optimizer):
            sk.group_sharded_parallel(
                model, optimizer, self.sharding_level, **self.sharding_options
            )
        # This adds autocast. It also marks the model as prepared, so Accelerate adds no DDP.
        self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        stock: Any = super()
        return stock._prepare_for_training(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        main = inputs.get(getattr(model, "main_input_name", "input_ids"))
        mask = inputs.get("attention_mask")
        samples = 0
        tokens: int | torch.Tensor = 0
        if torch.is_tensor(main):
            samples, tokens = len(main), 0 if main.is_floating_point() else main.numel()
        if tokens and torch.is_tensor(mask) and mask.shape == main.shape:
            tokens = mask.count_nonzero()
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._metrics.add(samples, tokens, loss)
        return loss
