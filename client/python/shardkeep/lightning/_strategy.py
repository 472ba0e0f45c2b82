"""Implements the strategy that uses Shardkeep in place of DistributedDataParallel."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

import shardkeep.torch as sk
from shardkeep import _native
from shardkeep.core.engine import is_sharded
from shardkeep.core.past import check_not_past, remembered
from shardkeep.core.saving import save_whole
from shardkeep.lightning._recovery import Recovery, local_path
from shardkeep.torch._frameworks.process_group import apply_timeout
from shardkeep.torch._runtime.job import join
from shardkeep.torch._state.streaming import streaming


def _is_launched() -> bool:
    return "SHARDKEEP_MEMBER" in os.environ


class _Launched(TorchElasticEnvironment):
    """`shardkeep run` sets torchrun's variables, and decides the number of ranks."""

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


class ShardkeepStrategy(DDPStrategy):
    """Shards the training of a LightningModule, and lets `fit` outlive faults.

    Args:
        level: "os", "os_g" or "p_g_os".
        options: further arguments of `group_sharded_parallel`.
    """

    strategy_name = "shardkeep"

    def __init__(self, level: str = "os_g", **options: Any) -> None:
        _native.check_level(str(level))
        super().__init__(cluster_environment=_Launched() if _is_launched() else None)
        self.level, self.options = level, {"sync_buffers": True, **options}
        self._recovery: Recovery | None = None  # It is set during `fit`.
        self._fitting = contextlib.ExitStack()
        self._wanted_checkpoint: Any = None

    @property
    def _is_sharded(self) -> bool:
        return is_sharded(self.lightning_module)

    # ---- Processes

    @property
    def root_device(self) -> torch.device:
        if not _is_launched():
            return super().root_device
        assert self.parallel_devices
        first = self.parallel_devices[0]
        if first.type == "cpu":
            return first
        has_enough = self.local_rank < len(self.parallel_devices)
        return (
            self.parallel_devices[self.local_rank]
            if has_enough
            else torch.device(first.type, self.local_rank)
        )

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        """The launcher is the only part of a strategy that sees the arguments of `fit`."""
        super()._configure_launcher()
        launcher: Any = self.launcher
        stock = launcher.launch

        def launch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(function).bind_partial(*args).arguments
            self._wanted_checkpoint = given.get("ckpt_path")
            run = functools.partial(stock, function, *args, **kwargs)
            if kwargs["trainer"].state.fn == TrainerFn.PREDICTING:
                check_not_past("predict()")
            is_evaluation = kwargs["trainer"].state.fn in (TrainerFn.VALIDATING, TrainerFn.TESTING)
            return remembered(run) if is_evaluation else run()

        launcher.launch = launch

    def setup_environment(self) -> None:
        super().setup_environment()
        join(self.root_device)
        apply_timeout()
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        _replace_sigterm_handling(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            self._recovery = Recovery(trainer, self._wanted_checkpoint)
            self._fitting.enter_context(self._recovery.fitting())

    # ---- Setting up

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        assert self.model is not None
        if self._recovery is None and not self._is_sharded:
            super().setup(trainer)
            return
        self.accelerator.setup(trainer)
        if not self._is_sharded:
            self.model = self._layer_sync.apply(self.model) if self._layer_sync else self.model
            self.precision_plugin.convert_module(self.model)
            self.model_to_device()
        if self._recovery is not None:
            self.setup_optimizers(trainer)
            sk.group_sharded_parallel(self.model, self.optimizers, self.level, **self.options)
            self._recovery.boundary.before_loading(self.model)
        self.setup_precision_plugin()

    def process_dataloader(self, dataloader: object) -> object:
        return dataloader if self._recovery is None else self._recovery.follow(dataloader)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        model: Any = self.lightning_module
        with model.no_sync() if self._is_sharded else contextlib.nullcontext():
            yield

    def teardown(self) -> None:
        self._recovery = None
        self._fitting.close()
        if not self._is_sharded:
            super().teardown()
            return
        # The stock method would also move the model and the optimizers' state to the host.
        assert self.accelerator is not None
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()
        if self.cluster_environment is not None:
            self.cluster_environment.teardown()

    # ---- Checkpoints

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        # Another plugin may copy the checkpoint, or write it after the next step.
        is_stock = type(self.checkpoint_io) is TorchCheckpointIO
        if not self.is_global_zero:
            return {}
        with streaming() if is_stock else contextlib.nullcontext():
            return super().optimizer_state(optimizer)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """The stock method would then move the whole state to every device."""
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        path = local_path(filepath)
        if self._recovery is not None and path is not None:
            self._recovery.before_save(path, is_whole="optimizer_states" in checkpoint)
        if path is None or storage_options or type(self.checkpoint_io) is not TorchCheckpointIO:
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif self.is_global_zero:  # The stock plugin would first build the whole file in memory.
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            save_whole(torch.save, checkpoint, Path(path))


def _replace_sigterm_handling(trainer: Any) -> None:
    """Lightning makes a collective within its handler, and waits for the device in each batch.

    Here each rank just leaves its loop, and the workers save the last commit.
    """
    connector, launcher = trainer._signal_connector, trainer.strategy.launcher

    def note(number: int, _: Any) -> None:
        if not connector.received_sigterm and launcher is not None:
            launcher.kill(number)
        connector.received_sigterm = True

    connector._sigterm_notifier_fn = note
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None
