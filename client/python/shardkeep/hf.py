"""Hugging Face's Trainer on Shardkeep. docs/huggingface.md is the guide."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

import shardkeep.torch as sk
from shardkeep import _native

__all__ = ["Trainer"]

# Each of these would shard, split or rebuild the model too.
_RIVALS = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size")


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, with Shardkeep in place of its DistributedDataParallel.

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
        self._step_loss = 0.0
        super().__init__(*args, **kwargs)
        casts = ("bf16_full_eval", "fp16_full_eval") if sharding_level == "p_g_os" else ()
        for name in (name for name in (*_RIVALS, *casts) if getattr(self.args, name, None)):
            raise sk.UsageError(f"{name} is set, which Shardkeep cannot work with. Leave it out.")
        if self.args.world_size != self._job.world_size or self.args.n_gpu > 1:
            raise sk.UsageError(
                f"the job has {self._job.world_size} rank(s), but the Trainer sees "
                f"{self.args.world_size} with {self.args.n_gpu} GPU(s) each. On CPUs, pass "
                "use_cpu=True; on GPUs, start one rank for each."
            )

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self.create_optimizer()
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)  # In Accelerate's.
        model: Any = self.model
        if "steps" not in vars(optimizer):
            sk.group_sharded_parallel(
                model, optimizer, self.sharding_level, **self.sharding_options
            )
        # This adds autocast, and Accelerate wraps no model that it has prepared once.
        self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        stock: Any = super()
        return stock._prepare_for_training(*args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        main = inputs.get(getattr(model, "main_input_name", "input_ids"))
        mask = inputs.get("attention_mask")
        samples = tokens = 0
        if torch.is_tensor(main):
            samples, tokens = len(main), 0 if main.is_floating_point() else main.numel()
        if tokens and torch.is_tensor(mask) and mask.shape == main.shape:
            tokens = int(mask.count_nonzero())
        loss = super().training_step(model, inputs, *args, **kwargs)
        self._step_loss += loss.item()  # Each pass has its share of the step's.
        last = self.accelerator.sync_gradients
        self._job.record(samples, tokens, self._step_loss if last else None)
        self._step_loss = 0.0 if last else self._step_loss
        return loss
