"""Runs the steps of a wrapped model's optimizers."""

import contextlib
import functools
import gc
import sys
import types
import warnings
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.batches import DATA_SHARES
from shardkeep.core import engine as neutral
from shardkeep.core.checkpoints import await_saves
from shardkeep.core.initial import share_initial_values
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch import _internals
from shardkeep.torch._changes import ModelWatch, find_change
from shardkeep.torch._gradients.clipping import clip_jointly
from shardkeep.torch._meshes.dtensors import is_dtensor, local_of
from shardkeep.torch._precision import cast_inputs
from shardkeep.torch._runtime.checksums import bits_of
from shardkeep.torch._sharding import Sharding
from shardkeep.torch._spec.description import Description
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import (
    Kind,
    check_optimizer,
    choose_methods,
    parameters_of,
    read_groups,
)
from shardkeep.torch._state.shards import Shards
from shardkeep.torch._state.state_dicts import load_masters
from shardkeep.torch._state.tracked import Tracked
from shardkeep.torch._trainer_update import TrainerUpdate
from shardkeep.torch._weights.arena import CAN_MOVE
from shardkeep.torch._weights.filling import Filling
from shardkeep.torch._weights.guards import lift
from shardkeep.torch._wrapped import WrappedOptimizers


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
    def __init__(self, sharding: Sharding, built: dict[int, torch.Tensor]) -> None:
        """`built` has the sharded weights that a restarted trainer keeps until it has caught up."""
        native, options, groups = sharding.native, sharding.described.options, sharding.groups
        self.shards = Shards(native, sharding.manifest)
        self._wrapped = WrappedOptimizers(options.optimizers, self.shards)
        self._wrapped.add(options.optimizers, sharding.described.methods, late=False)
        self._tracked = Tracked(options, sharding.manifest, self._wrapped, sharding.stream.device)
        self.level = options.level
        self._ranks = groups.group or range(session().world_size)
        self._stepping: list[torch.Tensor] = []  # The parameters of the update under way.
        self._unnoticed: str | None = None  # It says what may be read while an update is held.
        self._is_applied = False  # The trainers have written that update into the owners' state.
        super().__init__(native, self._tracked, options, sharding.copies.lock)
        self._use(sharding)
        if len(self._ranks) == session().world_size:
            self._start_as_the_first(built)
        self.has_parts = native.parts() > 1
        self._may_be_a_stage = self.has_parts or groups.step_group_is_chosen
        if self.has_parts:
            clip_jointly(sharding.gradients)
            DATA_SHARES[self] = groups.data_share()
        _patch_pipelines()

    def _use(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._copies, self._gradients = sharding.copies, sharding.gradients
        self._native = self.keeping.native = self.shards.native = sharding.native
        self.manifest: Manifest = sharding.manifest
        self.shards.manifest = self.manifest
        self._watch = ModelWatch(self.model, self.manifest, self._before_changed_forward)
        # The collector cannot see all that holds the copies, so they must not hold the model.
        watch = weakref.proxy(self._watch)
        self._copies.on_reshape = lambda: watch.suspect()

    def _start_as_the_first(self, built: dict[int, torch.Tensor]) -> None:
        """Gives a restarted trainer the values that wrapping gave the one that it replaces."""
        manifest = self.manifest
        weights = dict(zip(manifest.names, manifest.pieces, strict=True))
        buffers = {name: self.model.get_buffer(name) for name in manifest.buffers}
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
        self._sharding.weights.note_versions()

    # ---- The new methods of the model and its optimizers

    def install(self) -> None:
        super().install()
        model = self.model
        patch("torch.nn:Module.state_dict", neutral.watch_state_dict)
        patch("torch.nn:Module.load_state_dict", neutral.watch_load_state_dict)
        vars(model).setdefault(_internals.DDP_IGNORE_LIST, _RefusesDdp())
        if self._sharding.buffers:
            model.register_forward_pre_hook(_ModelHook(self._before_forward), prepend=True)
        if self.manifest.cast:
            hook = _ModelHook(functools.partial(load_masters, self.shards))
            model.register_load_state_dict_pre_hook(hook)

    def _install_on(self, optimizer: Any) -> None:
        super()._install_on(optimizer)
        wrapped = self._wrapped[optimizer]
        clear, add_group = optimizer.zero_grad, optimizer.add_param_group

        def state_dict() -> Any:
            self.before_state_dict()
            return wrapped.state_dicts.state_dict()

        def step(optimizer: Any, closure: Callable[[], Any] | None = None, **others: Any) -> Any:
            for name in others:
                raise UsageError(
                    f'a sharded step() takes only a closure, and was given "{name}". Put that '
                    "value into the optimizer's groups."
                )
            with torch.enable_grad():
                loss = None if closure is None else closure()
            _patch_pipelines()
            setattr(optimizer, _internals.STEP_WAS_CALLED, True)
            wrapped.state.check_alive()
            self.follow_changes()
            self.step(optimizer)
            return loss

        @functools.wraps(clear)
        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            with self._gradients.clearing():
                return clear(*args, **kwargs)

        @functools.wraps(add_group)
        def add_param_group(*args: Any, **kwargs: Any) -> Any:
            self._watch.suspect()
            return add_group(*args, **kwargs)

        def clip_grad_norm_(max_norm: float) -> torch.Tensor:
            """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
            self.follow_changes()
            self._gradients.collect()
            self._gradients.install_for_peers()
            indices = self.manifest.indices_of(parameters_of(optimizer))
            self._gradients.averages.before_change(indices)
            norm = self._native.clip_gradient_norm(indices, float(max_norm))
            return torch.tensor(norm, device=self._sharding.stream.device)

        hooked: Any = torch.compiler.disable(torch.optim.Optimizer.profile_hook_step(step))
        setattr(hooked, _internals.STEP_SETS_FLAG, True)
        optimizer.step = types.MethodType(hooked, optimizer)
        optimizer.zero_grad = torch.compiler.disable(zero_grad)
        optimizer.add_param_group = add_param_group
        optimizer.clip_grad_norm_ = clip_grad_norm_
        optimizer.state = wrapped.state
        optimizer.state_dict = state_dict
        optimizer.load_state_dict = wrapped.state_dicts.load_state_dict
        # Otherwise GradScaler would leave the unscaling to a fused optimizer's own kernel.
        setattr(optimizer, _internals.STEP_UNSCALES, False)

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

    # ---- Changes to the model and to its set of optimizers

    def has_any_of(self, parameters: Container[int]) -> bool:
        """Returns whether one of the parameters with these ids is this model's, by now."""
        own = [*self.manifest.indices, *map(id, self._watch.strangers().values())]
        return any(key in parameters for key in own)

    def add_optimizers(self, optimizers: Sequence[Any]) -> None:
        """Shards more optimizers. Nothing has changed if it raises."""
        if self.keeping.kept:
            raise _too_late("an optimizer has been added")
        for optimizer in optimizers:
            check_optimizer(optimizer)
        self.synchronize()
        methods = choose_methods(optimizers, lambda: self._sharding.stream.device)
        with self._lock:
            self._flush()  # A write of an earlier optimizer's state must not follow the new one's.
            self._wrapped.add(optimizers, methods, late=True)
            self._begin_step()
        for optimizer in optimizers:
            self._install_on(optimizer)
        self._tracked.begin_anew()
        self._watch.suspect()

    def before_unsharded_step(self, optimizer: Any) -> None:
        """Lets an optimizer that runs as it is find the averaged gradients."""
        if self.keeping.kept and not any(optimizer is item for item in self._tracked.objects):
            raise UsageError(
                f"this {type(optimizer).__name__} updates the wrapped model under steps(), but a "
                "fault would lose its state. Pass all optimizers to group_sharded_parallel, in one "
                "list. List one that cannot be sharded in track."
            )
        self.follow_changes()
        self._gradients.collect()
        self._gradients.install_for_peers()

    def follow_changes(self) -> None:
        settled = self.keeping.kept or self.has_parts
        if change := find_change(self._watch, self._sharding, self._wrapped, settled):
            with self._lock:
                self._shard_anew(change)
        if self._watch.is_suspect:
            self._watch.acquit()

    def _before_changed_forward(self) -> None:
        if not self.keeping.kept and not self.has_parts:  # Otherwise the step says what is wrong.
            self.follow_changes()

    def _shard_anew(self, change: str) -> None:
        """Opens a new model in the workers, and moves all that stays into it."""
        earlier = self._sharding
        if self.keeping.kept:
            raise _too_late(change)
        if self.has_parts or any(map(is_dtensor, self.manifest.parameters)):
            raise UsageError(
                f"{change}, but a model on a mesh or in a pipeline cannot change once it is "
                "wrapped. Create all parameters before wrapping."
            )
        self.synchronize()
        await_saves()
        known = self.manifest, [wrapped.method for wrapped in self._wrapped]
        options, dtypes = earlier.described.options, earlier.described.dtypes
        device = earlier.stream.device
        described = Description(options, dtypes, lambda _: device, known)
        described.manifest.check_device(device)
        filling = Filling(self.model, described.manifest, None, None)
        reshaped = earlier.weights.reshaped()
        for index in reshaped:
            self.manifest.parameters[index].grad = None
        earlier.weights.let_go(reshaped)
        self._flush(sending_state=False)

        native = earlier.open_like(described)
        with neutral.setting_up(native):
            sharding = Sharding(native, described, filling, earlier.stream, earlier.groups, earlier)
            sharding.take_state(earlier, reshaped)
        self._use(sharding)
        self.shards.end_step()
        self.no_sync.tell_workers()
        self._tracked.follow_manifest(self.manifest)
        native.flush(False)
        earlier.native.close()
        cast = [self.manifest.parameters[index] for index in self.manifest.cast]
        cast_inputs(self.model, {*map(id, cast)} - earlier.manifest.known, dtypes[0])
        del earlier, known
        gc.collect()  # That frees the earlier arena.

    # ---- What the core needs

    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""
        self._sharding.guards.lift_all()

    def before_fork(self) -> None:
        self._sharding.fork_copies.make()

    def after_fork(self) -> None:
        self._sharding.fork_copies.adopt()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, model: torch.nn.Module, _: Any) -> None:
        # One rank may evaluate alone, and a forward within backward is only a recomputation.
        if model.training and torch.is_grad_enabled() and _internals.backward_pass_id() == -1:
            self._share_buffers()

    def _share_buffers(self) -> None:
        if self._sharding.buffers:
            self._sharding.buffers.share(self._native.share_bytes)

    def send_changes(self, sending_state: bool = True) -> None:
        for wrapped in self._wrapped:
            wrapped.state_dicts.adopt_assigned()
        self.synchronize()
        self._sharding.weights.adopt_replaced()
        self._gradients.collect()
        names, changes = self.manifest.names, {}
        for number, wrapped in enumerate(self._wrapped if sending_state else ()):
            for key, mark in wrapped.state.begin_step(not self.keeping.ignoring).items():
                changes[f'the state of "{names[self.manifest.indices[key]]}"', number] = mark
        self.shards.begin_step()
        with self._copies.lock:
            changes |= {(f'"{names[i]}"', 0): mark for i, mark in self._copies.begin_step().items()}
        self.note_writes(self._sharding.weights.written(), _describe(changes))
        self._sharding.stream.wait_for_current()

    def refresh(self) -> None:
        for wrapped in self._wrapped:
            wrapped.state_dicts.adopt_assigned()
        self.synchronize()
        self._sharding.weights.discard_replaced()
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
                bits = bits_of(local_of(tensor).clone())
                sums.append(int(bits.sum(dtype=bits.dtype)))
        return neutral.combine(sums)

    def follow_arena(self) -> None:
        self._sharding.weights.follow_arena()
        self._sharding.guards.follow_plan()
        if self._sharding.buffers:
            self._sharding.buffers.follow_arena()

    def has_process_group(self) -> bool:
        return torch.distributed.is_initialized()

    def can_move(self) -> bool:
        return CAN_MOVE

    # ---- The step

    def _prepare_update(self, optimizer: Any) -> list[_native.ParameterGroup]:
        wrapped, parameters = self._wrapped[optimizer], parameters_of(optimizer)
        if len(self.optimizers) > 1:
            self._wrapped.claim_moments(wrapped)
        ledger = self._gradients.ledger
        if ledger.lost and not self.keeping.ignoring:
            self._gradients.collect()
            ledger.check(self.manifest.indices_of(parameters))
        if isinstance(wrapped.method, Kind):
            groups = read_groups(optimizer, wrapped.method, self.manifest)
        else:
            self.send_changes()
            update = TrainerUpdate(
                self._sharding,
                self.shards,
                wrapped.method,
                wrapped.state,
                lambda: self.keeping.ignoring,
            )
            if not self.keeping.kept:  # Nothing could undo the update, so the ranks agree first.
                self._native.flush(False)
                self._end_step()
            groups = update.run()
            self._is_applied = not self.keeping.kept
        self._stepping += parameters
        return groups

    def _hold_update(self, optimizer: Any) -> None:
        self.send_changes()
        if isinstance(self._wrapped[optimizer].method, Kind):
            self._gradients.averages.held.update(self.manifest.indices_of(parameters_of(optimizer)))
        own = {*self.manifest.indices_of(self._stepping)}
        unnoticed = own.intersection(self._sharding.unguardable())
        unnoticed |= {index for index in own if self._copies.kept(index) is not None}
        self._unnoticed = self.manifest.names[min(unnoticed)] if unnoticed else None
        self._sharding.guards.set_all()

    def _commit(self, groups: Sequence[_native.ParameterGroup], deferrable: bool) -> None:
        stepping, self._stepping = self._stepping, []
        unnoticed, self._unnoticed = self._unnoticed, None
        applied, self._is_applied = self._is_applied, False
        if unnoticed is not None and self.is_mid_step() and not self.keeping.ignoring:
            raise UsageError(
                f'"{unnoticed}" may have been read, through an alias or by compiled code, while '
                "its update waited for another optimizer. Under steps(), step all optimizers one "
                "after another in every iteration. A step without gradients changes nothing."
            )
        # Against results that are in place already, this trainer's copies would pass for writes.
        if applied:
            self.note_writes()
        else:
            self.send_changes()
        self._gradients.ledger.note_pass()
        # As after any change in place, backward through an earlier graph must fail.
        torch.autograd.graph.increment_version([p for p in stepping if p.requires_grad])
        overlaps = self._sharding.described.options.broadcast_overlap
        unguarded = (
            self._sharding.unguardable() if overlaps else range(len(self.manifest.parameters))
        )
        # The commit can be deferred only if every read of the new values would be noticed.
        keeps_state = self.shards.pending_masters() or any(w.state.keeps_any for w in self._wrapped)
        defers = deferrable and not (unguarded or self._copies.keeps_any or keeps_state)
        if deferrable:
            self._share_buffers()
        if defers and not self._gradients.all_installed():
            self._gradients.install_for_peers()
        self._sharding.guards.set_all()  # This comes first, in case the step is interrupted.
        try:
            self.keeping.step(groups, defers)
        except UsageError:
            self._gradients.install_for_peers()  # The step was refused, and training may go on.
            raise
        finally:
            self._gradients.release_held()
        if not defers:
            self._gradients.install_for_peers()
        for index in unguarded:
            lift(self.manifest.parameters[index])
        self._end_step()
        if not deferrable:
            self._share_buffers()

    def _flush(self, sending_state: bool = True) -> None:
        """Commits the trainer's changes to a model that is not kept."""
        self.send_changes(sending_state)
        self._native.flush(False)
        self._end_step(sending_state)

    def _end_step(self, sent_state: bool = True) -> None:
        with self._copies.lock:
            self._copies.end_step()
        self.shards.end_step()
        for wrapped in self._wrapped if sent_state else ():
            wrapped.state.end_step()
        self._sharding.weights.update_mirrors()
        self._sharding.weights.note_versions()
        self._sharding.fork_copies.drop()


def _describe(changes: dict[tuple[str, int], int]) -> str:
    """Names the first of the things that have been written, given a checksum of each."""
    if not changes:
        return ""
    items = sorted(changes.items())
    more = f" and {len(items) - 1} more" if len(items) > 1 else ""
    return f"{items[0][0][0]}{more} (digest {zlib.crc32(repr(items).encode()):08x})"


def _too_late(change: str) -> UsageError:
    return UsageError(
        f"{change}, but a model and its optimizers cannot change once steps() has begun or "
        "committed_steps has been read, since a restarted script could not repeat that. Create "
        "them all before wrapping, and freeze a parameter after wrapping until it is needed."
    )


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
