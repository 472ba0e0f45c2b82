"""Runs a wrapped optimizer's step in the workers."""

import atexit
import contextlib
import functools
import os
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep import _native
from shardkeep.batches import DATA_SHARES
from shardkeep.errors import ShardkeepError, UsageError
from shardkeep.session import has_crashed, notify, session
from shardkeep.torch._buffers import Buffers
from shardkeep.torch._checkpoints import Checkpoints
from shardkeep.torch._copies import Copies
from shardkeep.torch._filling import Filling
from shardkeep.torch._gradients import Gradients
from shardkeep.torch._groups import Groups
from shardkeep.torch._guards import Guards, lift
from shardkeep.torch._hybrid import clip_jointly, follow_pipelines
from shardkeep.torch._keeping import Keeping
from shardkeep.torch._link import Link
from shardkeep.torch._manifest import Manifest
from shardkeep.torch._optimizers import Kind, indices_of, read_groups
from shardkeep.torch._state import State
from shardkeep.torch._state_dicts import StateDicts
from shardkeep.torch._steps import Steps
from shardkeep.torch._stream import HomeStream
from shardkeep.torch._tracked import Tracked
from shardkeep.torch._weights import Weights

_MOST_SKIPS_IN_A_ROW = 20
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _synchronize_all() -> None:
    for engine in list(_engines):
        with contextlib.suppress(ShardkeepError):  # Whoever reads a weight will be told.
            engine.synchronize()


def _finish_all() -> None:
    for engine in list(_engines):
        # A step that a crash has cut short must not commit, and nobody is left to recover for.
        with contextlib.suppress(ShardkeepError, SystemExit):
            if not (engine.keeping.kept and (has_crashed() or engine.keeping.needs_repair())):
                engine.synchronize()


def _around_micro_batch(stage: Any, last: bool) -> contextlib.AbstractContextManager[None] | None:
    parameter = next(stage.submod.parameters(), None)
    engine = next((engine for engine in _engines if id(parameter) in engine._indices), None)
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


# Neither a forked child nor code that runs after the session has closed can wait for weights.
os.register_at_fork(before=_synchronize_all)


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


class Engine:
    """One wrapped model and optimizer. It lives as long as either of them."""

    def __init__(self, client: _native.Model, setup: Setup) -> None:
        manifest, stream = setup.manifest, setup.stream
        link = Link(client)
        native = link.model
        tracked = Tracked(setup.model, setup.optimizer, setup.scaler, manifest, stream.device)
        self._stream = stream
        self._native = native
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
        self._optimizer = setup.optimizer
        self._ranks = setup.groups.group or range(session().world_size)
        self._skips = 0
        self._stepped = False  # At all, or in this iteration of steps().
        self._resumable = False
        self.keeping = Keeping(client, link, self, tracked, setup.replicas)
        self.checkpoints = Checkpoints(self.keeping)
        self.no_sync = _NoSync(self, native)
        self.has_parts = native.parts() > 1
        self._may_be_a_stage = self.has_parts or setup.groups.step_group_is_chosen
        if self.has_parts:
            clip_jointly(self._gradients)
            DATA_SHARES[self] = setup.groups.data_share()
        follow_pipelines(_around_micro_batch)
        _engines.add(self)
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)  # After the session's own, so that it runs before.

    def install(self, model: Any, optimizer: Any) -> None:
        """Changes the two objects in place. Their classes stay as they are."""

        def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
            with self._copies.lock:
                self._step(optimizer)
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
        optimizer.synchronize = self.synchronize
        optimizer.steps = Steps(self.keeping, self.checkpoints, self)
        optimizer.state = self._state
        optimizer.state_dict = self.state_dicts.state_dict
        optimizer.load_state_dict = self.state_dicts.load_state_dict
        # Or GradScaler would leave the unscaling to a fused optimizer's own kernel.
        optimizer._step_supports_amp_scaling = False
        vars(model)["no_sync"] = self.no_sync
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

    def committed_steps(self) -> int:
        """Reading this before the first step is what says that a plain loop can resume."""
        keeping = self.keeping
        with self._copies.lock:
            keeping.settle()
            if keeping.catching_up and not keeping.stored()["looping"]:
                keeping.catch_up()
            elif not keeping.kept and not self._stepped:
                self._resumable = True
                self._native.set_resumable(True)
        return self._native.committed_steps()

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

    def _step(self, optimizer: Any) -> None:
        keeping = self.keeping
        follow_pipelines(_around_micro_batch)
        looping = keeping.iteration is not None
        if looping and self._stepped and not keeping.ignoring:
            raise UsageError("an iteration of steps() has one optimizer.step(). Take one in each.")
        optimizer._opt_called = self._stepped = True
        if keeping.catching_up:
            notify("a step before the loop is discarded, as the job is past it.")
            return
        groups = read_groups(optimizer, self._kind, self._indices)
        self.hand_over()
        # As after any change in place, backward through an earlier graph must fail.
        torch.autograd.graph.increment_version(
            [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        )
        unguarded = self._weights.unguardable() if self._overlap else range(len(self._parameters))
        # Only if every read of the new values would be seen can their commit wait.
        seen = not (unguarded or self._copies.keeps_any or self._state.keeps_any)
        defers = keeping.kept and looping and seen
        if keeping.kept and looping:
            self._share_buffers()
        if defers and not self._gradients.all_standing():
            self._gradients.stand_in_for_peers()
        self._guards.set_all()  # Before the step, in case that is interrupted.
        try:
            keeping.step(groups, defers)
        except UsageError:
            self._gradients.stand_in_for_peers()  # The step was refused, and training may go on.
            raise
        if not defers:
            self._gradients.stand_in_for_peers()
        self._end_step()
        for index in unguarded:
            lift(self._parameters[index])
        if not (keeping.kept and looping):
            self._share_buffers()
        if self._resumable:
            self._resumable = False
            self._native.set_resumable(False)
            if not keeping.looping and self._native.all_resumable():
                keeping.keep(None)
        self._check_skips()

    def _end_step(self) -> None:
        with self._copies.lock:
            self._copies.end_step()
        self._state.end_step()

    def begin_iteration(self, step: int) -> None:
        self._stepped = False
        self.keeping.begin_iteration(step)

    def end_iteration(self) -> None:
        with self._copies.lock:
            # An iteration without a step, as after an overflow, counts all the same.
            if not self._stepped:
                self.hand_over()
                self.keeping.step([], may_defer=True)
                self._end_step()
            self.keeping.end_iteration()
        self._check_skips()

    def count(self, updated: bool) -> None:
        self._skips = 0 if updated else self._skips + 1
        if not updated and self._skips < _MOST_SKIPS_IN_A_ROW:
            warnings.warn(
                f"step {self._native.committed_steps() - 1} was skipped on every rank, as its "
                "gradients are not finite.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _check_skips(self) -> None:
        if self._skips >= _MOST_SKIPS_IN_A_ROW:
            raise ShardkeepError(
                f"the gradients have not been finite for {self._skips} steps in a row, all of "
                "which were skipped. Check the data and the loss, or lower the learning rate."
            )


def engine_of(model: torch.nn.Module) -> Engine:
    no_sync = getattr(model, "no_sync", None)
    if not isinstance(no_sync, _NoSync):
        raise UsageError("the model is not sharded. Pass the one given to group_sharded_parallel.")
    return no_sync.engine


def engine_of_optimizer(optimizer: Any) -> Engine:
    engine = getattr(getattr(optimizer, "synchronize", None), "__self__", None)
    if not isinstance(engine, Engine):
        raise UsageError(
            "the optimizer is not sharded. Pass the one given to group_sharded_parallel."
        )
    return engine


class _CommittedSteps:
    """`optimizer.committed_steps`. An attribute of the instance could not tell that it is read."""

    def __get__(self, optimizer: Any, _: Any = None) -> int:
        engine = getattr(vars(optimizer or self).get("synchronize"), "__self__", None)
        if not isinstance(engine, Engine):
            raise AttributeError("only a sharded optimizer has committed_steps")
        return engine.committed_steps()


torch.optim.Optimizer.committed_steps = _CommittedSteps()  # type: ignore[attr-defined]


class _ModelHook:
    """In a copy of the model, which is not sharded, it does nothing."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method

    def __call__(self, *arguments: Any) -> None:
        if self._method is not None:
            self._method(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ModelHook, ()


class _NoSync:
    """`model.no_sync`. In a copy of the model, which is not sharded, it does nothing."""

    def __init__(self, engine: Engine, native: _native.Model) -> None:
        self.engine = engine  # The model keeps it alive.
        self._native = native
        self._depth = 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Within this, backward adds gradients up on this rank, and sends nothing."""
        self._enter(1)
        try:
            yield
        finally:
            self._enter(-1)

    def _enter(self, levels: int) -> None:
        self._depth += levels
        self._native.set_no_sync(self._depth > 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # Of the standard library alone, so that a pickled model loads without this package.
        return functools.partial, (contextlib.nullcontext,)
