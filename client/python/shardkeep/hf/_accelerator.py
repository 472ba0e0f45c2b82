"""Makes an Accelerator use Shardkeep in place of DistributedDataParallel."""

import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import accelerate
import torch

import shardkeep.torch as sk
from shardkeep import _native
from shardkeep.core.engine import (
    OriginalOnly,
    engine_of,
    is_sharded,
    is_sharded_optimizer,
    joint_engine,
)
from shardkeep.core.saving import save_whole
from shardkeep.packing import pack, unpack
from shardkeep.torch._frameworks.process_group import apply_timeout
from shardkeep.torch._spec.joint import Joint
from shardkeep.torch._spec.optimizers import parameters_of
from shardkeep.torch._state.streaming import streaming

_PROGRESS = "shardkeep_{rank}.safetensors"  # `save_state` adds this file for each rank.


def _updates(optimizer: Any, model: torch.nn.Module) -> bool:
    return not {*map(id, parameters_of(optimizer))}.isdisjoint(map(id, model.parameters()))


class _Progress:
    """Tracks where the Accelerator is in an accumulation, and in its numbered checkpoints."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.run = secrets.token_hex(8)  # It is that of the first trainer that this descends from.

    def state_dict(self) -> dict[str, Any]:
        own = self._accelerator
        saves = own.project_configuration.iteration
        return {"step": own.step, "syncs": own.sync_gradients, "saves": saves, "run": self.run}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own, self.run = self._accelerator, state["run"]
        own.step, own.sync_gradients = state["step"], state["syncs"]
        own.project_configuration.iteration = state["saves"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Extends `accelerate.Accelerator`. A prepared optimizer also has `steps()`.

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
        super().__init__(*args, **kwargs)
        kinds = accelerate.DistributedType
        plain = self.distributed_type in (kinds.NO, kinds.MULTI_CPU, kinds.MULTI_GPU)
        if not plain or self.parallelism_config is not None:
            raise sk.UsageError(
                f"the Accelerator is set up for {self.distributed_type.value}, or with a "
                "parallelism_config. Shardkeep takes the place of those, so leave them out."
            )
        job = sk.init()
        if self.num_processes != job.world_size:
            raise sk.UsageError(
                f"the job has {job.world_size} rank(s), but the Accelerator sees "
                f"{self.num_processes}. On CPUs, pass cpu=True."
            )
        apply_timeout()
        self.sharding_level = sharding_level
        shares = self.ddp_handler is None or self.ddp_handler.broadcast_buffers
        self.sharding_options = {"sync_buffers": shares, **(sharding_options or {})}
        self._progress = _Progress(self)
        self._trained: list[torch.nn.Module] = []  # The stock class would put these under DDP.
        self._hooks: dict[int, Any] = {}  # A model has one until it is sharded. The keys are ids.
        self.register_save_state_pre_hook(self._save_progress)

    # ---- Preparing

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        places = device_placement or [None] * len(args)
        models = {
            id(item): self._prepare_unsharded(item, place)
            for item, place in zip(args, places, strict=False)
            if isinstance(item, torch.nn.Module)
        }
        self._shard([item for item in args if isinstance(item, torch.optim.Optimizer)])
        self._await_optimizers()
        prepared = [models.get(id(item), item) for item in args]
        return super().prepare(*prepared, device_placement=device_placement)

    def prepare_model(
        self, model: Any, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if evaluation_mode:
            return super().prepare_model(model, device_placement, evaluation_mode)
        prepared = self._prepare_unsharded(model, device_placement)
        self._await_optimizers()
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        self._shard([optimizer])
        # To place an optimizer, the stock method would gather its whole state on every device.
        placement = False if is_sharded_optimizer(optimizer) else device_placement
        prepared = super().prepare_optimizer(optimizer, placement)
        prepared.steps = self._steps
        return prepared

    def _prepare_unsharded(self, model: torch.nn.Module, placement: bool | None) -> Any:
        original = self.unwrap_model(model, keep_torch_compile=False)
        is_known = any(original is own for own in self._trained)
        if not is_known and any(parameter.requires_grad for parameter in model.parameters()):
            self._trained.append(original)
        placement = False if is_sharded(model) else placement
        return super().prepare_model(model, placement, evaluation_mode=True)

    def _shard(self, optimizers: Sequence[Any]) -> None:
        """Shards the models that the optimizers update, as one."""
        new = [own for own in optimizers if not {"synchronize", "steps"} & vars(own).keys()]
        models = [model for model in self._trained if any(_updates(own, model) for own in new)]
        new = [own for own in new if any(_updates(own, model) for model in models)]
        if any(map(is_sharded, models)):
            self._wrap_the_rest()
            if len(models) > 1:
                joint_engine()
            sk.group_sharded_parallel(models[0], new, self.sharding_level)
        elif models:
            self._wrap(models, new)

    def _wrap(self, models: Sequence[torch.nn.Module], optimizers: Sequence[Any]) -> None:
        for model in models:
            if (hook := self._hooks.pop(id(model), None)) is not None:
                hook.remove()
        whole = models[0] if len(models) == 1 else Joint(models)
        sk.group_sharded_parallel(whole, optimizers, self.sharding_level, **self.sharding_options)

    def _await_optimizers(self) -> None:
        """A model whose optimizer comes in a later call gets the first rank's values meanwhile."""
        for model in self._trained:
            if id(model) in self._hooks or getattr(model, "no_sync", None) is not None:
                continue
            self._hooks[id(model)] = model.register_forward_pre_hook(
                OriginalOnly(self._before_forward)
            )
            for tensor in [*model.parameters(), *model.buffers()]:
                if self.use_distributed and not tensor.is_meta:
                    torch.distributed.broadcast(tensor.data, 0)

    def _before_forward(self, model: torch.nn.Module, _: Any) -> None:
        if torch.is_grad_enabled():  # One rank may evaluate alone.
            self._wrap_the_rest()

    def _wrap_the_rest(self) -> None:
        """Their gradients must be averaged, even if their optimizers were never prepared."""
        if waiting := [model for model in self._trained if id(model) in self._hooks]:
            self._wrap(waiting, [])

    # ---- Looping

    def _steps(self, total: int, track: Any = (), *args: Any, **kwargs: Any) -> Iterator[int]:
        """Does what `job.steps` does, and also tracks what is registered for checkpointing."""
        self._wrap_the_rest()
        if isinstance(track, list | tuple):
            registered = [own for own in self._custom_objects if id(own) not in map(id, track)]
            track = [*track, *registered, self._progress]
        return sk.init().steps(total, track, *args, **kwargs)

    # ---- Checkpoints

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        self._remove_broken_save()
        with streaming():
            return super().save_state(*args, **kwargs)

    def _remove_broken_save(self) -> None:
        """The stock method refuses a numbered folder, even one that a fault has left."""
        if not self.project_configuration.automatic_checkpoint_naming:
            return
        folder = Path(self.project_dir, "checkpoints", f"checkpoint_{self.save_iteration}")
        if self.is_main_process and folder.is_dir():
            path = folder / _PROGRESS.format(rank=0)
            is_ours = path.exists() and unpack(path.read_bytes())["run"] == self._progress.run
            if is_ours or not any(folder.iterdir()):
                shutil.rmtree(folder)
        self.wait_for_everyone()

    def _save_progress(self, _: Any, __: Any, folder: str) -> None:
        state = {"run": self._progress.run, **self._read_position()}
        path = Path(folder, _PROGRESS.format(rank=self.process_index))
        save_whole(lambda data, part: Path(part).write_bytes(data), pack(state), path)

    def _read_position(self) -> Mapping[str, Any]:
        looping = (
            e for e in map(engine_of, filter(is_sharded, self._trained)) if e.keeping.looping
        )
        return next((engine.checkpoints.read_position() for engine in looping), {})

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        kwargs.setdefault("map_location", "cpu")  # The whole state would not fit on every GPU.
        positions: list[Mapping[str, Any]] = []

        def before_loading(_: Any, folder: str) -> None:
            own = Path(folder, _PROGRESS.format(rank=self.process_index))
            path = own if own.exists() else own.with_name(_PROGRESS.format(rank=0))
            if path.exists() and "steps" in (position := unpack(path.read_bytes())):
                self._wrap_the_rest()
                joint_engine().keeping.tracked.note_start()
                positions.append({**position, "borrowed": path != own})

        with self.register_load_state_pre_hook(before_loading):
            result = super().load_state(*args, **kwargs)
        for position in positions:
            joint_engine().checkpoints.restore_position(position)
        return result
