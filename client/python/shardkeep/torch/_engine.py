"""Runs the steps of a wrapped model's optimizers."""

import contextlib
import gc
import weakref
import zlib
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.batches import DATA_SHARES
from shardkeep.core import engine as neutral
from shardkeep.core.checkpoints import await_saves
from shardkeep.core.options import Options
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch._changes import ModelWatch, find_change
from shardkeep.torch._gradients.clipping import serve_clipping
from shardkeep.torch._meshes.dtensors import is_dtensor, local_of
from shardkeep.torch._methods import install_on_model, install_on_optimizer
from shardkeep.torch._pipelines import Stage, patch_pipelines
from shardkeep.torch._precision import cast_inputs, cast_outputs
from shardkeep.torch._runtime.checksums import bits_of
from shardkeep.torch._sharding import Sharding
from shardkeep.torch._spec.description import Description, Earlier
from shardkeep.torch._spec.joint import Joint, joint_options, prefix_of, trainable_as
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
from shardkeep.torch._tying import add_tied_gradients_in_place
from shardkeep.torch._weights.arena import CAN_MOVE
from shardkeep.torch._weights.filling import Filling
from shardkeep.torch._weights.guards import lift
from shardkeep.torch._wrapped import WrappedOptimizers


class Engine(neutral.Engine):
    def __init__(self, sharding: Sharding, earlier: Sequence["Engine"] = ()) -> None:
        """`earlier` has the engines of the models that this one joins."""
        native, options, groups = sharding.native, sharding.described.options, sharding.groups
        self.shards = Shards(native, sharding.manifest)
        self._wrapped = WrappedOptimizers(options.optimizers, self.shards)
        if not earlier:
            self._wrapped.add(options.optimizers, sharding.described.methods, late=False)
        for engine in earlier:
            self._wrapped.take_over(engine._wrapped)
        self._tracked = Tracked(options, sharding.manifest, self._wrapped, sharding.stream.device)
        ranks = groups.group or range(session().world_size)
        # This says which parameters were trainable at wrapping, as a restarted trainer finds them.
        self._trainable = [(p, p.requires_grad) for p in sharding.manifest.parameters]
        self._stepping: list[torch.Tensor] = []  # The parameters of the update under way.
        self._is_applied = False  # The trainers have written that update into the owners' state.
        self._buffers_are_due = True
        super().__init__(native, self._tracked, options, sharding.copies.lock)
        self._use(sharding)
        self.has_parts = native.parts() > 1
        self.spans_the_job = len(ranks) == session().world_size and not self.has_parts
        self.stage = Stage(ranks, self.has_parts or groups.step_group_is_chosen)
        if self.has_parts:
            DATA_SHARES[self] = groups.data_share()
        patch_pipelines()

    def _use(self, sharding: Sharding) -> None:
        self._sharding = sharding
        self._copies, self._gradients = sharding.copies, sharding.gradients
        self._native = self.keeping.native = self.shards.native = sharding.native
        self.manifest: Manifest = sharding.manifest
        self.shards.manifest = self.manifest
        serve_clipping(sharding.gradients)
        self._watch = ModelWatch(self.model, self.manifest, self._before_changed_forward)
        # The collector cannot see all that holds the copies, so they must not hold the model.
        watch = weakref.proxy(self._watch)
        self._copies.on_reshape = lambda: watch.suspect()
        self._tracked.strangers, self._tracked.renamed = self._watch.strangers, self._watch.renamed

    # ---- The new methods of the model and its optimizers

    def install_on_model(self, options: Options) -> None:
        """Takes the options that the model, or one of those that are joined, was wrapped with."""
        casts = options.param_dtype is not None and bool(self.manifest.cast)
        for model in options.model if isinstance(options.model, Joint) else [options.model]:
            shares = options.sync_buffers and self._sharding.buffers is not None
            install_on_model(model, _ModelHook, shares, casts)
            add_tied_gradients_in_place(model, self.manifest)
            if casts:
                cast = {id(self.manifest.parameters[index]) for index in self.manifest.cast}
                cast_inputs(model, cast, options.param_dtype)
                cast_outputs(model, options.param_dtype)

    def _models(self) -> list[Any]:
        found = [self.model]
        for model in found:
            found += model if isinstance(model, Joint) else ()
        return found

    def _install_on(self, optimizer: Any) -> None:
        if not neutral.is_sharded_optimizer(optimizer):
            install_on_optimizer(optimizer)
        super()._install_on(optimizer)
        optimizer.state = self._wrapped[optimizer].state
        optimizer.load_state_dict = self._wrapped[optimizer].state_dicts.load_state_dict

    def step_optimizer(self, optimizer: Any) -> None:
        patch_pipelines()
        self._wrapped[optimizer].state.check_alive()
        self.follow_changes()
        self.step(optimizer)

    def state_dict_of(self, optimizer: Any) -> Any:
        self.before_state_dict()
        return self._wrapped[optimizer].state_dicts.state_dict()

    def clip(self, optimizer: Any, max_norm: float) -> torch.Tensor:
        self.follow_changes()
        self._gradients.collect()
        self._gradients.install_for_peers()
        indices = self.manifest.indices_of(parameters_of(optimizer))
        self._gradients.averages.before_change(indices)
        norm = self._native.clip_gradient_norm(indices, max_norm)
        return torch.tensor(norm, device=self._sharding.stream.device)

    def clearing(self) -> contextlib.AbstractContextManager[None]:
        return self._gradients.clearing()

    def suspect_changes(self) -> None:
        self._watch.suspect()

    def before_training_forward(self) -> None:
        """As under DDP, a pass under `no_sync` is not followed by a sharing of the buffers."""
        if self._buffers_are_due:
            self._sharding.share_buffers()
        self._buffers_are_due = self._no_sync_depth == 0

    def load_masters(self, model: torch.nn.Module, state_dict: Any, prefix: str) -> None:
        load_masters(self.shards, prefix_of(self.options, model), state_dict, prefix)

    # ---- Changes to the model and to its set of optimizers

    def has_any_of(self, parameters: Container[int]) -> bool:
        """Returns whether one of the parameters with these ids is this model's, by now."""
        own = [*self.manifest.indices, *map(id, self._watch.strangers().values())]
        return any(key in parameters for key in own)

    def add_optimizers(self, optimizers: Sequence[Any]) -> None:
        """Shards more optimizers. Nothing has changed if it raises."""
        # Only a script whose trainers all restart together is sure to repeat this in its place.
        may_change = self.keeping.how_to_resume is not None and self.keeping.iteration is None
        if self.keeping.kept and not may_change:
            raise _too_late("an optimizer has been added")
        for optimizer in optimizers:
            check_optimizer(optimizer)
        self.synchronize()
        methods = choose_methods(optimizers, lambda: self._sharding.stream.device)
        with self._lock:
            if not self.keeping.kept:  # No write of an earlier optimizer's state may follow.
                self._flush()
            self._wrapped.add(optimizers, methods, late=True)
            self._begin_step()
        for optimizer in optimizers:
            self._install_on(optimizer)
        self._tracked.begin_anew()
        self._watch.suspect()

    def before_unsharded_step(self, optimizer: Any) -> None:
        """Lets an optimizer that runs as it is find the averaged gradients."""
        is_tracked = any(optimizer is item for item in self._tracked.objects)
        if not is_tracked and self.checkpoints.has_unclaimed(optimizer):
            raise UsageError(
                f"the checkpoint has the state of this {type(optimizer).__name__}, which is not "
                "sharded, and has not been loaded. List the optimizer in the track of sk.load."
            )
        self.left_out[id(optimizer)] = optimizer
        if self.keeping.kept and not is_tracked:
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
        known = Earlier([self.manifest], [wrapped.method for wrapped in self._wrapped])
        device = earlier.stream.device
        described = Description(self.options, lambda _: device, known)
        described.manifest.check_device(device)
        filling = Filling(self.model, described.manifest, None, None)
        reshaped = earlier.weights.reshaped()
        for index in reshaped:
            self.manifest.parameters[index].grad = None
        earlier.weights.let_go(reshaped)
        self._flush(sending_state=False)

        native = earlier.open_like(described)
        with neutral.setting_up(native):
            sharding = Sharding(
                native, described, [filling], earlier.stream, earlier.groups, [earlier]
            )
            sharding.take_state(earlier, reshaped)
        self._use(sharding)
        self.shards.end_step()
        self.tell_no_sync()
        self._tracked.follow_manifest(self.manifest)
        native.flush(False)
        earlier.native.close()
        cast = [self.manifest.parameters[index] for index in self.manifest.cast]
        cast_inputs(self.model, {*map(id, cast)} - earlier.manifest.known, self.options.param_dtype)
        del earlier, known
        gc.collect()  # That frees the earlier arena.

    def join(self, others: Sequence[neutral.Engine]) -> "Engine":
        engines = [self, *(engine for engine in others if isinstance(engine, Engine))]
        for engine in engines:
            engine._check_may_join(len(engines) == len(others) + 1)
        await_saves()
        for engine in engines:
            engine.follow_changes()
            engine.synchronize()
            engine._flush()
        shardings, device = [engine._sharding for engine in engines], self._sharding.stream.device
        options = joint_options([own for e in engines for own in e.options.members or [e.options]])
        options.optimizers[:] = [optimizer for engine in engines for optimizer in engine.optimizers]
        methods = [wrapped.method for engine in engines for wrapped in engine._wrapped]
        with trainable_as([flag for engine in engines for flag in engine._trainable]):
            known = Earlier([engine.manifest for engine in engines], methods)
            described = Description(options, lambda _: device, known)
            native = self._sharding.open_like(described)
            with neutral.setting_up(native):
                filling = Filling(options.model, described.manifest, None, None)
                stream, groups = self._sharding.stream, self._sharding.groups
                sharding = Sharding(native, described, [filling], stream, groups, shardings)
                for earlier in shardings:
                    sharding.take_state(earlier, ())
            joint = Engine(sharding, engines)
        joint.install()
        native.flush(False)
        for engine in engines:
            joint.succeed(engine)
        return joint

    def _check_may_join(self, of_one_framework: bool) -> None:
        if not self.spans_the_job or not of_one_framework:
            raise UsageError(
                "job.steps() joins PyTorch models that each span all ranks, but "
                f"{type(self.model).__name__} is on some ranks, on a mesh, or beside a model of "
                "Paddle. Use optimizer.steps(), under which a fault ends such a job."
            )
        if self.keeping.kept or self.keeping.looping:
            raise UsageError(
                f"{type(self.model).__name__} has had a loop before the other models were joined "
                "to it. Wrap all models first, and run every loop by job.steps()."
            )

    # ---- What the core needs

    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""
        self._sharding.guards.lift_all()

    def before_fork(self) -> None:
        self._sharding.fork_copies.make()

    def after_fork(self) -> None:
        self._sharding.fork_copies.adopt()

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
        self._copies.slots.follow_arena()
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

    def _hold_update(self, optimizer: Any) -> bool:
        own = {*self.manifest.indices_of(self._stepping)}
        if not own.isdisjoint(self._unguarded()) or any(
            self._copies.kept(index) is not None for index in own
        ):
            return False
        self.send_changes()
        if isinstance(self._wrapped[optimizer].method, Kind):
            self._gradients.averages.held.update(self.manifest.indices_of(parameters_of(optimizer)))
        self._sharding.guards.set_all()
        return True

    def _unguarded(self) -> Sequence[int]:
        """Returns the parameters whose new values must be in place when `step` returns."""
        everything = range(len(self.manifest.parameters))
        if not self.options.broadcast_overlap:
            return everything
        return self._sharding.unguardable(self._watch.modules)

    def _commit(self, groups: Sequence[_native.ParameterGroup], deferrable: bool) -> None:
        stepping, self._stepping = self._stepping, []
        applied, self._is_applied = self._is_applied, False
        # Against results that are in place already, this trainer's copies would pass for writes.
        if applied:
            self.note_writes()
        else:
            self.send_changes()
        self._gradients.ledger.note_pass()
        # As after any change in place, backward through an earlier graph must fail.
        torch.autograd.graph.increment_version([p for p in stepping if p.requires_grad])
        unguarded = self._unguarded()
        # The commit can be deferred only if every read of the new values would be noticed.
        keeps_state = self.shards.pending_masters() or any(w.state.keeps_any for w in self._wrapped)
        defers = deferrable and not (unguarded or self._copies.keeps_any or keeps_state)
        if deferrable:
            self._sharding.share_buffers()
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
            self._sharding.share_buffers()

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
        self._buffers_are_due = True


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


class _ModelHook(neutral.OriginalOnly):
    """Pickled models refer to this class by name, so it must stay in this module."""
