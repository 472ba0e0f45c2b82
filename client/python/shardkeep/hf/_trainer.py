"""Makes a Trainer use Shardkeep in place of DistributedDataParallel."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.trainer_utils import TrainOutput

import shardkeep.torch as sk
from shardkeep import _native
from shardkeep.core.engine import is_sharded, is_sharded_optimizer
from shardkeep.core.past import check_not_past, is_catching_up, is_past, remembered
from shardkeep.core.tracking.opaque import refill
from shardkeep.hf._metrics import MetricsCallback, size_of
from shardkeep.hf._recovery import LAST_COMMIT, Recovery, setting
from shardkeep.torch._state.streaming import streaming

TrainerClass = TypeVar("TrainerClass", bound=type[transformers.Trainer])
if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object

# Each of these training arguments would also shard, split or rebuild the model.
_CONFLICTING = ("deepspeed", "fsdp", "parallelism_config", "auto_find_batch_size")
_FILTER = "logging_nan_inf_filter"


def _by_name(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Names the arguments of a call to one of the stock Trainer's methods."""
    call = inspect.signature(method).bind(None, *args, **kwargs)
    call.apply_defaults()
    return dict([*call.arguments.items()][1:])


class _Sharded(_Stock):  # type: ignore[misc]
    """Comes before a Trainer class among the bases of its sharded subclass."""

    _recovery: Recovery | None = None  # It is set during `train`.
    _filters_losses = _is_evaluating = False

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
        job = sk.init()
        self._job_metrics = MetricsCallback(job)
        super().__init__(*args, **kwargs)
        self.add_callback(self._job_metrics)
        casts = ("bf16_full_eval", "fp16_full_eval") if sharding_level == "p_g_os" else ()
        for name in (name for name in (*_CONFLICTING, *casts) if getattr(self.args, name, None)):
            raise sk.UsageError(f"{name} is set, which Shardkeep cannot work with. Leave it out.")
        if self.args.world_size != job.world_size or self.args.n_gpu > 1:
            raise sk.UsageError(
                f"the job has {job.world_size} rank(s), but the Trainer sees "
                f"{self.args.world_size} with {self.args.n_gpu} GPU(s) each. On CPUs, pass "
                "use_cpu=True; on GPUs, start one rank for each."
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        recovery = Recovery(self, resume_from_checkpoint)
        self._filters_losses = getattr(self.args, _FILTER)
        with setting(self, "_recovery", recovery), recovery.training():
            result = super().train(recovery.checkpoint, *args, **kwargs)
        values, state = remembered(lambda: (tuple(result), vars(self.state)))
        self.state.__dict__.update(refill(state, vars(self.state)))
        return TrainOutput(*values)

    # ---- Around the training, in code that a restarted script runs again

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        stock = functools.partial(super().evaluate, *args, **kwargs)
        if self._recovery is not None or self._is_evaluating:
            return stock()
        # The results of a restarted script's evaluations before its training have been reported.
        is_repeated = is_catching_up() and not is_sharded(self.model)
        callbacks = [] if is_repeated else self.callback_handler.callbacks
        with (
            setting(self, "_is_evaluating", True),  # It calls itself for each of several datasets.
            setting(self.callback_handler, "callbacks", callbacks),
        ):
            return remembered(stock)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        check_not_past("predict()")
        return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if not is_past():  # Otherwise it has been saved, with the weights of that time.
            super().save_model(*args, **kwargs)

    # ---- Setting up

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        assert self._recovery is not None
        self.create_optimizer()
        optimizer = getattr(self.optimizer, "optimizer", self.optimizer)  # Accelerate wraps it.
        if not is_sharded_optimizer(optimizer):
            options: dict[str, Any] = {"sync_buffers": self.args.ddp_broadcast_buffers is not False}
            options |= self.sharding_options
            sk.group_sharded_parallel(self.model, optimizer, self.sharding_level, **options)
        stock = self.accelerator.prepare_model

        def without_ddp(model: Any, *_: Any, **__: Any) -> Any:
            return stock(model, device_placement=False, evaluation_mode=True)

        # To place an optimizer, Accelerate would gather its whole state on every device.
        with (
            setting(self.accelerator, "prepare_model", without_ddp),
            setting(self.accelerator, "device_placement", False),
        ):
            prepared = super()._prepare_for_training(max_steps, *args, **kwargs)
        self._recovery.open(self.model, max_steps)
        return prepared

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The stock method would put the whole state on every GPU."""
        assert self._recovery is not None
        self._recovery.boundary.before_loading(self.model)
        paths = [os.path.join(checkpoint or "", name) for name in (OPTIMIZER_NAME, SCHEDULER_NAME)]
        if checkpoint is None or not all(map(os.path.isfile, paths)):
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        self.optimizer.load_state_dict(torch.load(paths[0], "cpu", weights_only=True, mmap=True))
        self.lr_scheduler.load_state_dict(torch.load(paths[1], weights_only=True))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if checkpoint != LAST_COMMIT:
            super()._load_rng_state(checkpoint)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if self._recovery is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return self._recovery.skip_batches(super().get_resumed_dataloader, dataloader)

    # ---- The loop

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        assert self._recovery is not None
        epoch = _by_name(transformers.Trainer._run_epoch, *args, **kwargs)
        with setting(self.args, _FILTER, False):  # It would wait for the device in each batch.
            self._recovery.run_epoch(super()._run_epoch, epoch)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        size = size_of(model, inputs)
        loss: torch.Tensor = super().training_step(model, inputs, *args, **kwargs)
        self._job_metrics.add(size, loss)
        if self._recovery is None:
            return loss
        self._recovery.note_batch()
        if not self._filters_losses:
            return loss
        steps = 1 + self.state.global_step - self._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, self._tr_loss / steps)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        stock = functools.partial(super()._maybe_log_save_evaluate, *args, **kwargs)
        if self._recovery is None:
            stock()
            return
        given = _by_name(transformers.Trainer._maybe_log_save_evaluate, *args, **kwargs)
        with setting(self.args, _FILTER, self._filters_losses):  # The arguments may be saved.
            self._recovery.report(stock, given["grad_norm"], given["learning_rate"])

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        is_seeking = self._recovery is not None and self._recovery.is_seeking
        return {} if is_seeking else super()._evaluate(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        with streaming():
            super()._save_optimizer_and_scheduler(output_dir)
        if self._recovery is not None:
            self._recovery.note_saved(output_dir)

    def _finalize_training(self, trial: Any, num_train_samples: Any, start_time: float) -> Any:
        assert self._recovery is not None
        stock = functools.partial(super()._finalize_training, trial, num_train_samples)
        return self._recovery.finish(stock)


@functools.cache
def sharded(trainer_class: TrainerClass) -> TrainerClass:
    """Returns a subclass of a Trainer class that uses Shardkeep in place of DDP.

    Its constructor takes two more arguments: `sharding_level`, which is "os", "os_g" or "p_g_os",
    and `sharding_options`, a dict of further arguments of `group_sharded_parallel`.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise sk.UsageError(
            f"{trainer_class!r} is no subclass of transformers.Trainer. Pass the class itself, as "
            "in sharded(SFTTrainer)(model, ...)."
        )
    if issubclass(trainer_class, _Sharded):
        return trainer_class
    overrides = (name for name, own in vars(_Sharded).items() if inspect.isfunction(own))
    for name in (name for name in overrides if not hasattr(trainer_class, name)):
        raise sk.UsageError(
            f"the Trainer of Transformers {transformers.__version__} has no method {name}, which "
            "Shardkeep extends. Install the release that the docs list as tested."
        )
    attributes = {"__module__": "shardkeep.hf", "__doc__": trainer_class.__doc__}
    return type(trainer_class.__name__, (_Sharded, trainer_class), attributes)  # type: ignore[return-value]


if TYPE_CHECKING:

    class Trainer(_Sharded, transformers.Trainer): ...

else:
    Trainer = sharded(transformers.Trainer)
