"""Runs a wrapped optimizer's step in the workers."""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep import _native
from shardkeep.batches import DATA_SHARES
from shardkeep.core import engine as neutral
from shardkeep.core.groups import Groups
from shardkeep.core.link import Link
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch._gradients.clipping import clip_jointly
from shardkeep.torch._gradients.hooks import Gradients
from shardkeep.torch._pipelines import follow_pipelines
from shardkeep.torch._runtime.stream import HomeStream
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import Kind, indices_of, read_groups
from shardkeep.torch._stage3.copies import Copies
from shardkeep.torch._state.optimizer import State
from shardkeep.torch._state.state_dicts import StateDicts
from shardkeep.torch._state.tracked import Tracked
from shardkeep.torch._weights.arena import CAN_MOVE, Weights
from shardkeep.torch._weights.buffers import Buffers
from shardkeep.torch._weights.compiled import covered_by_entries
from shardkeep.torch._weights.filling import Filling
from shardkeep.torch._weights.guards import Guards, lift


def _around_micro_batch(stage: Any, last: bool) -> contextlib.AbstractContextManager[None] | None:
    parameter = next(stage.submod.parameters(), None)
    ours = (engine for engine in neutral.ENGINES if isinstance(engine, Engine))
    engine = next((engine for engine in ours if id(parameter) in engine._indices), None)
    if engine is not None and stage.group_size > 1 and not engine._may_be_a_stage:
        shared = {*torch.distributed.get_process_group_ranks(stage.group)} & {*engine._ranks}
        if len(shared) > 1:
            raise UsageError(
                f"the ranks {sorted(shared)} are different stages of a pipeline, but were wrapped "
                "as replicas of one. Pass each stage's data-parallel ranks as group."
            )
        engine._may_be_a_stage = True
        warnings.warn(
            "this pipeline stage was wrapped as a model of its own, so clipping, overflows and "
            "checkpoints cover it alone. Wrap it with its data-parallel ranks as group, and the "
            "ranks of all stages as step_group.",
            RuntimeWarning,
            stacklevel=1,
        )
    return None if engine is None or last else engine.no_sync()


@dataclass(frozen=True)
class Setup:
    """What wrapping has been given, checked."""

    model: Any
    optimizer: Any
    kind: Kind
    manifest: Manifest
    sharded: set[int]  # By index.
    filling: Filling
    stream: HomeStream
    groups: Groups
    broadcast_overlap: bool
    sync_buffers: bool
    scaler: Any
    replicas: int | None


class Engine(neutral.Engine):
    def __init__(self, client: _native.Model, setup: Setup) -> None:
        manifest, stream = setup.manifest, setup.stream
        tracked = Tracked(setup.model, setup.optimizer, setup.scaler, manifest, stream.device)
        link = Link(client)
        native = link.model
        self._stream = stream
        self._kind = setup.kind
        self._overlap = setup.broadcast_overlap
        self._parameters = manifest.parameters
        self._indices = manifest.indices
        self._state = State(native, manifest, setup.optimizer, setup.kind)
        self.state_dicts = StateDicts(manifest, setup.optimizer, setup.kind, self._state)
        self._copies = Copies(native, {i: manifest.layouts[i] for i in setup.sharded}, stream)
        with torch.no_grad():
            self._weights = Weights(native, manifest, self._copies)
            setup.filling.run(self._weights)
            buffers = Buffers(native, setup.model, manifest, stream)
            buffers.share(native.start)
        self._weights.settle()
        self._buffers = buffers if setup.sync_buffers and manifest.buffers else None
        self._casts = bool(manifest.cast)
        self._gradients = Gradients(
            native, manifest.parameters, manifest.names, stream, setup.groups.averaged()
        )
        self._guards = Guards(native, manifest.parameters, manifest.pieces, self._weights, stream)
        self._model = setup.model
        self._optimizer = setup.optimizer
        self._ranks = setup.groups.group or range(session().world_size)
        super().__init__(client, link, tracked, setup.replicas, self._copies.lock)
        self.has_parts = native.parts() > 1
        self._may_be_a_stage = self.has_parts or setup.groups.step_group_is_chosen
        if self.has_parts:
            clip_jointly(self._gradients)
            DATA_SHARES[self] = setup.groups.data_share()
        follow_pipelines(_around_micro_batch)

    def install(self, model: Any, optimizer: Any) -> None:
        super().install(model, optimizer)

        def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            follow_pipelines(_around_micro_batch)
            optimizer._opt_called = True
            self.step()
            return loss

        def clip_grad_norm_(max_norm: float) -> torch.Tensor:
            """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
            self._gradients.collect()
            self._gradients.stand_in_for_peers()
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            indices = indices_of(parameters, self._indices)
            norm = self._native.clip_gradient_norm(indices, float(max_norm))
            return torch.tensor(norm, device=self._parameters[0].device)

        hooked: Any = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(step))
        hooked._wrapped_by_lr_sched = True  # _step does what the schedulers' wrapper would.
        optimizer.step = types.MethodType(hooked, optimizer)
        optimizer.clip_grad_norm_ = clip_grad_norm_
        optimizer.state = self._state
        optimizer.state_dict = self.state_dicts.state_dict
        optimizer.load_state_dict = self.state_dicts.load_state_dict
        # Or GradScaler would leave the unscaling to a fused optimizer's own kernel.
        optimizer._step_supports_amp_scaling = False
        vars(model).setdefault("_ddp_params_and_buffers_to_ignore", _RefusesDdp())
        if self._buffers:
            model.register_forward_pre_hook(_ModelHook(self._before_forward), prepend=True)
        if self._casts:
            model.register_load_state_dict_pre_hook(_ModelHook(self.state_dicts.load_masters))

    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""
        self._guards.lift_all()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, model: torch.nn.Module, _: Any) -> None:
        # An evaluation may be one rank's alone, and a forward within backward is a repetition.
        if model.training and torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            self._share_buffers()

    def _share_buffers(self) -> None:
        if self._buffers:
            self._buffers.share(self._native.share_bytes)

    def hand_over(self) -> None:
        self.state_dicts.adopt_assigned()
        self.synchronize()
        self._weights.reclaim()
        self._gradients.collect()
        self._state.begin_step()
        with self._copies.lock:
            self._copies.begin_step()
        self._stream.catch_up()

    def take_back(self) -> None:
        self.state_dicts.adopt_assigned()
        self.synchronize()
        self._weights.disown()
        self._end_step()

    def forget_gradients(self) -> None:
        self._gradients.forget()

    def follow_arena(self) -> None:
        self._weights.follow_arena()
        self._guards.follow_plan()
        if self._buffers:
            self._buffers.follow_arena()

    def has_process_group(self) -> bool:
        return torch.distributed.is_initialized()

    def can_move(self) -> bool:
        return CAN_MOVE

    def _step(self, deferrable: bool) -> None:
        optimizer = self._optimizer
        groups = read_groups(optimizer, self._kind, self._indices)
        self.hand_over()
        # As after any change in place, backward through an earlier graph must fail.
        torch.autograd.graph.increment_version(
            [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        )
        unguarded = self._unguarded()
        # Only if every read of the new values would be seen can their commit wait.
        defers = deferrable and not (unguarded or self._copies.keeps_any or self._state.keeps_any)
        if deferrable:
            self._share_buffers()
        if defers and not self._gradients.all_standing():
            self._gradients.stand_in_for_peers()
        self._guards.set_all()  # Before the step, in case that is interrupted.
        try:
            self.keeping.step(groups, defers)
        except UsageError:
            self._gradients.stand_in_for_peers()  # The step was refused, and training may go on.
            raise
        if not defers:
            self._gradients.stand_in_for_peers()
        self._end_step()
        for index in unguarded:
            lift(self._parameters[index])
        if not deferrable:
            self._share_buffers()

    def _unguarded(self) -> Sequence[int]:
        """Returns the parameters whose new values the step must wait for."""
        if not self._overlap:
            return range(len(self._parameters))
        if not self._guards.on_gpu:
            return self._weights.unguardable(())
        covered = covered_by_entries(self._model, self._indices, self._guards)
        return self._weights.unguardable(covered)

    def _end_step(self) -> None:
        with self._copies.lock:
            self._copies.end_step()
        self._state.end_step()


torch.optim.Optimizer.committed_steps = neutral.CommittedSteps()  # type: ignore[attr-defined]


class _ModelHook:
    """In a copy of the model, which is not sharded, it does nothing."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method

    def __call__(self, *arguments: Any) -> None:
        if self._method is not None:
            self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelHook, ()


class _RefusesDdp:
    """DistributedDataParallel reads this list of a model first. In a copy it is empty."""

    def __iter__(self) -> Iterator[str]:
        raise UsageError(
            "the model is sharded, and so cannot be under DistributedDataParallel too. In place of "
            "transformers.Trainer use shardkeep.hf.Trainer. With Accelerate, prepare the model by "
            "accelerator.prepare_model(model, evaluation_mode=True)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()
