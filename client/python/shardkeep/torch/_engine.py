"""Runs a wrapped optimizer's step in the workers."""

import contextlib
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.batches import DATA_SHARES
from shardkeep.core import engine as neutral
from shardkeep.core.groups import Groups
from shardkeep.core.initial import share_initial_values
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch import _internals
from shardkeep.torch._gradients.clipping import clip_jointly
from shardkeep.torch._gradients.hooks import Gradients
from shardkeep.torch._meshes.dtensors import local_of
from shardkeep.torch._runtime.stream import ModelStream
from shardkeep.torch._spec.description import Description
from shardkeep.torch._spec.optimizers import read_groups
from shardkeep.torch._stage3.copies import Copies
from shardkeep.torch._state.optimizer import State
from shardkeep.torch._state.state_dicts import StateDicts
from shardkeep.torch._state.tracked import Tracked
from shardkeep.torch._weights.arena import CAN_MOVE, Weights
from shardkeep.torch._weights.buffers import Buffers
from shardkeep.torch._weights.compiled import wrap_compiled_modules
from shardkeep.torch._weights.filling import Filling
from shardkeep.torch._weights.guards import Guards, lift

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _patch_pipelines() -> None:
    """Makes pipeline schedules reduce once a step. It has no effect until they are imported."""
    if "torch.distributed.pipelining.stage" in sys.modules:
        patch(_internals.STAGE_BACKWARD, _stage_backward)


def _stage_backward(
    stock: Any, stage: Any, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False
) -> Any:
    """Runs the backward passes of all micro-batches but the last under `no_sync`."""
    parameter = next(stage.submod.parameters(), None)
    ours = (engine for engine in neutral.ENGINES if isinstance(engine, Engine))
    engine = next((engine for engine in ours if id(parameter) in engine.manifest.indices), None)
    if engine is not None and stage.group_size > 1:
        engine.check_stage(stage.group)
    with contextlib.nullcontext() if engine is None or last_backward else engine.no_sync():
        return stock(stage, backward_type, bwd_kwargs, last_backward)


class Engine(neutral.Engine):
    def __init__(
        self,
        native: _native.Model,
        described: Description,
        filling: Filling,
        stream: ModelStream,
        groups: Groups,
    ) -> None:
        options, manifest, kind = described.options, described.manifest, described.kind
        tracked = Tracked(options, manifest, stream.device)
        self._stream = stream
        self._kind = kind
        self._overlap = options.broadcast_overlap
        self.manifest = manifest
        self._state = State(native, manifest, options.optimizer, kind)
        self.state_dicts = StateDicts(manifest, options.optimizer, kind, self._state)
        self._copies = Copies(native, {i: manifest.layouts[i] for i in described.sharded}, stream)
        # A restarted trainer keeps the sharded weights that it has built, until it has caught up.
        keeps = described.sharded if native.inherited() and not filling.has_work else ()
        built = {index: manifest.pieces[index].detach() for index in keeps}
        with torch.no_grad():
            self._weights = Weights(native, manifest, self._copies)
            filling.run(self._weights)
            buffers = Buffers(native, options.model, manifest, stream)
            buffers.share(native.start)
        self._weights.record_holders()
        self._buffers = buffers if options.sync_buffers and manifest.buffers else None
        self._gradients = Gradients(native, manifest, stream, groups.averaged())
        self._guards = Guards(native, manifest, self._weights, stream)
        self._ranks = groups.group or range(session().world_size)
        super().__init__(native, tracked, options, self._copies.lock)
        if len(self._ranks) == session().world_size:
            self._start_as_the_first(built)
        self.has_parts = native.parts() > 1
        self._may_be_a_stage = self.has_parts or groups.step_group_is_chosen
        if self.has_parts:
            clip_jointly(self._gradients)
            DATA_SHARES[self] = groups.data_share()
        _patch_pipelines()

    def _start_as_the_first(self, built: dict[int, torch.Tensor]) -> None:
        """Gives a restarted trainer the values that wrapping gave the one that it replaces."""
        manifest = self.manifest
        weights = dict(zip(manifest.names, manifest.pieces, strict=True))
        buffers = {name: self._model.get_buffer(name) for name in manifest.buffers}
        with torch.no_grad():
            sizes = [
                {name: t.numel() * t.itemsize for name, t in own.items()}
                for own in (weights, buffers)
            ]
            tensors = weights | buffers
            initial = share_initial_values(
                self._native, sizes[0], sizes[1], lambda name: tensors[name].clone()
            )
            for name in buffers.keys() & initial.keys():
                buffers[name].copy_(initial[name])
            for index, name in enumerate(manifest.names if self._native.inherited() else ()):
                values = initial.get(name, built.get(index))
                if values is None and index in self._copies.layouts:
                    self._copies.on_next_read = self.note_shard_read
                elif values is not None and index in self._copies.layouts:
                    self._copies.replace(index, values)
                elif values is not None:
                    weights[name].copy_(values)

    def install(self, model: Any, optimizer: Any) -> None:
        super().install(model, optimizer)
        patch("torch.nn:Module.state_dict", neutral.watch_state_dict)
        patch("torch.nn:Module.load_state_dict", neutral.watch_load_state_dict)

        def state_dict() -> Any:
            self.before_state_dict()
            return self.state_dicts.state_dict()

        def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            _patch_pipelines()
            setattr(optimizer, _internals.STEP_WAS_CALLED, True)
            self.step()
            return loss

        def clip_grad_norm_(max_norm: float) -> torch.Tensor:
            """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
            self._gradients.collect()
            self._gradients.install_for_peers()
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            indices = self.manifest.indices_of(parameters)
            norm = self._native.clip_gradient_norm(indices, float(max_norm))
            return torch.tensor(norm, device=self.manifest.parameters[0].device)

        hooked: Any = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(step))
        setattr(hooked, _internals.STEP_SETS_FLAG, True)
        optimizer.step = types.MethodType(hooked, optimizer)
        optimizer.clip_grad_norm_ = clip_grad_norm_
        optimizer.state = self._state
        optimizer.state_dict = state_dict
        optimizer.load_state_dict = self.state_dicts.load_state_dict
        # Otherwise GradScaler would leave the unscaling to a fused optimizer's own kernel.
        setattr(optimizer, _internals.STEP_UNSCALES, False)
        vars(model).setdefault(_internals.DDP_IGNORE_LIST, _RefusesDdp())
        if self._buffers:
            model.register_forward_pre_hook(_ModelHook(self._before_forward), prepend=True)
        if self.manifest.cast:
            model.register_load_state_dict_pre_hook(_ModelHook(self.state_dicts.load_masters))

    def check_stage(self, pipeline_group: Any) -> None:
        """Raises, or warns once, if the model is a pipeline stage but was not wrapped as one."""
        if self._may_be_a_stage:
            return
        shared = {*torch.distributed.get_process_group_ranks(pipeline_group)} & {*self._ranks}
        if len(shared) > 1:
            raise UsageError(
                f"the ranks {sorted(shared)} are different stages of a pipeline, but were wrapped "
                "as replicas of one. Pass each stage's data-parallel ranks as group."
            )
        self._may_be_a_stage = True
        warnings.warn(
            "this pipeline stage was wrapped as a model of its own, so clipping, overflows and "
            "checkpoints cover it alone. Wrap it with its data-parallel ranks as group, and the "
            "ranks of all stages as step_group.",
            RuntimeWarning,
            stacklevel=1,
        )

    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""
        self._guards.lift_all()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, model: torch.nn.Module, _: Any) -> None:
        # One rank may evaluate alone, and a forward within backward is only a recomputation.
        if model.training and torch.is_grad_enabled() and _internals.backward_pass_id() == -1:
            self._share_buffers()

    def _share_buffers(self) -> None:
        if self._buffers:
            self._buffers.share(self._native.share_bytes)

    def send_changes(self) -> None:
        self.state_dicts.adopt_assigned()
        self.synchronize()
        self._weights.adopt_replaced()
        self._gradients.collect()
        self._state.begin_step()
        with self._copies.lock:
            self._copies.begin_step()
        self._stream.wait_for_current()

    def refresh(self) -> None:
        self.state_dicts.adopt_assigned()
        self.synchronize()
        self._weights.discard_replaced()
        self._end_step()

    def record_gradients(self) -> bytes:
        return self._gradients.record()

    def restore_gradients(self, record: bytes, exact: bool) -> None:
        self._gradients.restore(record, exact)

    def owns(self, module: Any) -> bool:
        parameters = module.parameters() if isinstance(module, torch.nn.Module) else ()
        return any(id(parameter) in self.manifest.indices for parameter in parameters)

    @torch.no_grad()
    def digest(self, tensors: Iterable[Any]) -> int:
        sums = []
        for tensor in tensors:
            if tensor.layout == torch.strided and not tensor.is_meta:
                bits = local_of(tensor).clone().reshape(-1).view(_BITS[min(tensor.itemsize, 4)])
                sums.append(int(bits.sum(dtype=bits.dtype)))
        return neutral.combine(sums)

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
        groups = read_groups(optimizer, self._kind, self.manifest)
        self.send_changes()
        ledger = self._gradients.ledger
        if ledger.lost and not self.keeping.ignoring:
            ledger.check(
                self.manifest.indices_of(p for g in optimizer.param_groups for p in g["params"])
            )
        ledger.note_pass()
        # As after any change in place, backward through an earlier graph must fail.
        torch.autograd.graph.increment_version(
            [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        )
        unguarded = self._unguarded()
        # The commit can be deferred only if every read of the new values would be noticed.
        defers = deferrable and not (unguarded or self._copies.keeps_any or self._state.keeps_any)
        if deferrable:
            self._share_buffers()
        if defers and not self._gradients.all_installed():
            self._gradients.install_for_peers()
        self._guards.set_all()  # This comes first, in case the step is interrupted.
        try:
            self.keeping.step(groups, defers)
        except UsageError:
            self._gradients.install_for_peers()  # The step was refused, and training may go on.
            raise
        if not defers:
            self._gradients.install_for_peers()
        self._end_step()
        for index in unguarded:
            lift(self.manifest.parameters[index])
        if not deferrable:
            self._share_buffers()

    def _unguarded(self) -> Sequence[int]:
        """Returns the parameters whose new values the step must wait for."""
        if not self._overlap:
            return range(len(self.manifest.parameters))
        if not self._guards.on_gpu:
            return self._weights.unguardable(())
        covered = wrap_compiled_modules(self._model, self.manifest.indices, self._guards)
        return self._weights.unguardable(covered)

    def _end_step(self) -> None:
        with self._copies.lock:
            self._copies.end_step()
        self._state.end_step()


torch.optim.Optimizer.committed_steps = neutral.CommittedSteps()  # type: ignore[attr-defined]


class _ModelHook(neutral.OriginalOnly):
    """Pickled models refer to this class by name, so it must stay in this module."""


class _RefusesDdp:
    """Raises when DistributedDataParallel reads it as a list. A copy of it is an empty list."""

    def __iter__(self) -> Iterator[str]:
        raise UsageError(
            "the model is sharded, and so cannot be under DistributedDataParallel too. In place of "
            "transformers.Trainer use shardkeep.hf.Trainer. With Accelerate, prepare the model by "
            "accelerator.prepare_model(model, evaluation_mode=True)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()
