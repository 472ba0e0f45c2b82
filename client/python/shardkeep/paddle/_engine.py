"""Runs the steps of a wrapped model's optimizers in the workers."""

import contextlib
import functools
import math
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
import paddle

from shardkeep import _native
from shardkeep.core import engine as neutral
from shardkeep.core.initial import share_initial_values
from shardkeep.core.options import Options
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._changes import ModelWatch
from shardkeep.paddle._clipping import clip_for_step
from shardkeep.paddle._gradients import Gradients
from shardkeep.paddle._inputs import PlainInputs
from shardkeep.paddle._job import has_process_group
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._optimizers import Kind, clip_of, groups_of, options_of, parameters_of
from shardkeep.paddle._parameters import Inert, Present, follow_copies
from shardkeep.paddle._passes import depth
from shardkeep.paddle._state import State
from shardkeep.paddle._tracked import Tracked
from shardkeep.paddle._weights import Weights, in_arena, write
from shardkeep.session import notify

paddle.optimizer.Optimizer.committed_steps = neutral.CommittedSteps()


def _unscale(stock: Callable[..., None], scaler: Any, optimizer: Any) -> None:
    """Lets a GradScaler unscale the gradients that the workers hold."""
    unscale = getattr(optimizer, "_unscale_shards", None)
    if unscale is None or not _internals.unscale_with(unscale, scaler, optimizer):
        stock(scaler, optimizer)


def _engines() -> list["Engine"]:
    return [engine for engine in list(neutral.ENGINES) if isinstance(engine, Engine)]


def _after_fork_in_parent() -> None:
    for engine in _engines():
        engine.after_fork_in_parent()


os.register_at_fork(after_in_parent=_after_fork_in_parent)


def _update_plainly(stock: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Precedes the update of an optimizer that is not sharded."""
    for engine in _engines():
        engine.check_not_held_by(optimizer)
    return stock(optimizer, *args, **kwargs)


def _backward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Gives weights their memory back, for a graph from before another optimizer's step."""
    for engine in _engines():
        if engine.is_mid_step():
            engine.commit_held()
            engine.synchronize()
    return stock(*args, **kwargs)


def _zero_grad(stock: Callable[..., None], layer: Any, set_to_none: bool = True) -> None:
    """Clears wrapped parameters without the read of `.grad`, which would gather each gradient."""
    parameters = layer.parameters()
    if not any(isinstance(parameter, Present) for parameter in parameters):
        stock(layer, set_to_none)
        return
    for parameter in parameters:
        if isinstance(parameter, Present) or parameter.grad is not None:
            parameter.clear_gradient(not set_to_none)


def check_overlap(manifest: Manifest, broadcast_overlap: bool) -> None:
    if broadcast_overlap and manifest.pieces:
        raise UsageError(
            "a parameter on a mesh cannot wait for its values, as Paddle aborts on one without "
            "memory. Leave broadcast overlap off."
        )


class Engine(neutral.Engine):
    def __init__(
        self,
        native: _native.Model,
        options: Options,
        kinds: Sequence[Kind],
        manifest: Manifest,
        sharded: set[int],
    ) -> None:
        """`kinds` has the kind of each optimizer."""
        self._native = native
        self._options, self.manifest = options, manifest
        self.has_parts = native.parts() > 1  # Other ranks hold other pieces of the model.
        self._overlap: dict[str, bool] = {}
        self._set_overlap(reduce=options.reduce_overlap, broadcast=options.broadcast_overlap)
        self._states = {
            id(optimizer): State(native, manifest, optimizer, kind)
            for optimizer, kind in zip(options.optimizers, kinds, strict=True)
        }
        self._weights = Weights(native, manifest, sharded, self)
        self._share_buffers(native.start)
        self.gradients = Gradients(native, manifest, self._weights.has_its_gradient)
        self._watch = ModelWatch(options.model, manifest)
        self._held_writes: dict[str, int] = {}  # They were sent with an update that is held.
        self._inputs = PlainInputs()
        tracked = Tracked(options, manifest)
        super().__init__(native, tracked, options, contextlib.nullcontext())

    def start_as_the_first(self) -> None:
        """Gives a restarted trainer the values that wrapping gave the one that it replaces."""
        manifest = self.manifest
        layouts = zip(manifest.names, manifest.layouts, strict=True)
        sizes = {name: math.prod(shape) * 4 for name, (shape, _) in layouts}
        buffers = {name: manifest.buffer(name) for name in manifest.shared_buffers}
        indices = {name: index for index, name in enumerate(manifest.names)}

        def read(name: str) -> Any:
            return buffers[name] if name in buffers else self._weights.values_of(indices[name])

        buffer_sizes = {name: b.size * b.element_size() for name, b in buffers.items()}
        initial = share_initial_values(self._native.inherited(), sizes, buffer_sizes, read)
        for name, values in initial.items():
            if name in buffers:
                write(buffers[name], values)
            else:
                self._weights.keep(indices[name])
                write(manifest.parameters[indices[name]], values)
        if self._native.inherited():
            self._weights.on_next_read = self.note_shard_read

    def install(self) -> None:
        super().install()
        model = self.model
        self._weights.follow_layers(model)
        patch(_internals.UNSCALE, _unscale)  # A script need not pass its scaler, so patch all.
        for name in _internals.UPDATES:
            patch(name, _update_plainly)
        patch("paddle.nn:Layer.zero_grad", _zero_grad)
        patch("paddle.nn:Layer.state_dict", neutral.watch_state_dict)
        for name in ("set_state_dict", "set_dict", "load_dict"):
            patch(f"paddle.nn:Layer.{name}", neutral.watch_load_state_dict)
        if len(self.optimizers) > 1:
            for name in ("paddle:Tensor.backward", "paddle.autograd:backward", "paddle:grad"):
                patch(name, _backward)
        follow_copies()
        vars(model).update({name: Inert(method) for name, method in self._switches().items()})
        vars(model)["get_all_parameters"] = Inert(self._get_all_parameters)
        if self._options.sync_buffers and self.manifest.shared_buffers:
            model.register_forward_pre_hook(Inert(self._before_forward))

    def compare_inputs(self) -> None:
        """Must be called if the ranks that average their gradients are on one mesh."""
        hook = Inert(self._inputs.before_forward)
        self.model.register_forward_pre_hook(hook, with_kwargs=True)

    def _install_on(self, optimizer: Any) -> None:
        super()._install_on(optimizer)
        methods: dict[str, Callable[..., Any]] = {
            "step": self._step_unless_overflowed,
            "minimize": self._minimize,
            "clip_grad_norm_": self._clip_grad_norm,
            "state_dict": self._state_dict,
            "set_state_dict": self._set_state_dict,
            "load_state_dict": self._set_state_dict,
            "_unscale_shards": self._unscale_shards,
        }
        bound = {name: functools.partial(method, optimizer) for name, method in methods.items()}
        vars(optimizer).update(self._switches() | bound)

    def _switches(self) -> dict[str, Callable[..., Any]]:
        return {
            "_set_reduce_overlap": self._set_reduce_overlap,
            "_set_broadcast_overlap": self._set_broadcast_overlap,
        }

    # ---- What the workers cannot follow

    def follow_changes(self) -> None:
        self._weights.check_not_forked("step, save or load its parent's model")
        self._watch.check()

    def join(self, others: Sequence[neutral.Engine]) -> neutral.Engine:
        raise UsageError(
            "Paddle's models cannot be joined once they are wrapped. Wrap one paddle.nn.LayerList "
            "that holds them all, with the list of their optimizers."
        )

    def check_not_held_by(self, optimizer: Any) -> None:
        """Raises if an optimizer that is not sharded would update a parameter of this model."""
        names = {id(p): name for name, p in self._watch.strangers().items()}
        for parameter in (p for p in parameters_of(optimizer) if not p.stop_gradient):
            index = self.manifest.indices.get(id(parameter))
            if name := names.get(id(parameter)) if index is None else self.manifest.names[index]:
                raise UsageError(
                    f'this {type(optimizer).__name__} is not sharded, but holds "{name}" of a '
                    "wrapped model. Create all parameters and optimizers before wrapping, and pass "
                    "the optimizers to group_sharded_parallel in one list."
                )

    def before_fork(self) -> None:
        self._weights.before_fork()

    def after_fork(self) -> None:
        self._weights.after_fork()

    def after_fork_in_parent(self) -> None:
        self._weights.for_child.clear()

    # ---- Called by the parameters

    def fetch(self, parameter: Any) -> None:
        self._weights.fetch(self.manifest.indices[id(parameter)])

    def keep(self, parameter: Any) -> None:
        self._weights.keep(self.manifest.indices[id(parameter)])

    def read_gradient(self, parameter: Any) -> Any:
        self._weights.check_not_forked("gather its parent's gradients")
        return self.gradients.read(self.manifest.indices[id(parameter)])

    def assign_gradient(self, parameter: Any, gradient: Any) -> None:
        self.gradients.assign(self.manifest.indices[id(parameter)], gradient)

    def clear_gradient(self, parameter: Any, set_to_zero: bool) -> None:
        self.gradients.clear(self.manifest.indices[id(parameter)], set_to_zero)

    def check_stock_clipping(self) -> None:
        if self.has_parts:
            raise UsageError(
                "Paddle's own clip_grad_norm_ cannot take a norm across meshes. Call it with a "
                "list, and by its full name, paddle.nn.utils.clip_grad_norm_. In your own code, "
                "read .grad in place of .grad_."
            )

    # ---- The model's and the optimizers' new methods

    def _state_dict(self, optimizer: Any) -> dict[str, Any]:
        self._weights.check_not_forked("gather its parent's optimizer state")
        self.before_state_dict()
        return self._states[id(optimizer)].state_dict()

    def _set_state_dict(self, optimizer: Any, state_dict: Any) -> None:
        self.commit_held()  # Loaded state takes effect before the update that it commits with.
        self._states[id(optimizer)].set_state_dict(state_dict)

    def _set_overlap(self, **switches: bool) -> None:
        self._overlap |= {name: bool(value) for name, value in switches.items()}
        self._native.set_overlap(self._overlap["reduce"], self._overlap["broadcast"])

    def _set_reduce_overlap(self, reduce_overlap: bool) -> None:
        self._set_overlap(reduce=reduce_overlap)

    def _set_broadcast_overlap(
        self, broadcast_overlap: bool, layers: Any = None, num_groups: int | None = None
    ) -> None:
        check_overlap(self.manifest, broadcast_overlap)
        if broadcast_overlap and num_groups not in (None, self._options.broadcast_groups):
            notify(
                f"num_groups has no effect, as the group has formed. For that, wrap the model with "
                f"broadcast_groups={num_groups}."
            )
        self._set_overlap(broadcast=broadcast_overlap)

    def _get_all_parameters(self, convert2cpu: bool = False) -> list[Any]:
        """Gives every parameter its values, until the next step."""
        for index in range(len(self.manifest.parameters)):
            self._weights.keep(index)
        return list(self.manifest.parameters)

    def _step_unless_overflowed(
        self, optimizer: Any, closure: Callable[[], Any] | None = None
    ) -> Any:
        loss = None if closure is None else closure()
        self.follow_changes()
        if not _internals.has_overflowed(optimizer):
            self.step(optimizer)
        return loss

    def _minimize(
        self, optimizer: Any, loss: Any, *args: Any, **kwargs: Any
    ) -> tuple[list[Any], list[Any]]:
        if any(argument is not None for argument in (*args, *kwargs.values())):
            raise UsageError("minimize takes only the loss here. Freeze what is not to be trained.")
        self._step_unless_overflowed(optimizer)
        return [], []

    def _clip_grad_norm(self, optimizer: Any, max_norm: float) -> Any:
        """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
        if not float(max_norm) >= 0:
            raise UsageError(f"max_norm is {max_norm}, but must not be negative.")
        indices = self._optimized(optimizer)
        norm = self._native.joint_gradient_norm(indices)
        if (factor := float(max_norm) / (norm + 1e-6)) < 1:
            self.gradients.scale(indices, factor)
        return paddle.to_tensor(norm)

    def _unscale_shards(self, optimizer: Any, factor: float) -> bool:
        indices = self._optimized(optimizer)
        self.gradients.scale(indices, factor)
        if len(self.optimizers) == 1:
            return self._native.has_overflowed()
        return not all(map(math.isfinite, self.gradients.norms(indices, 2)))

    def _optimized(self, optimizer: Any) -> list[int]:
        """Brings the gradients up to date, and returns the parameters that a step updates."""
        self.gradients.prepare(indices := self._trained_by(optimizer))
        return indices

    def _trained_by(self, optimizer: Any) -> list[int]:
        return self.manifest.indices_of(p for p in parameters_of(optimizer) if not p.stop_gradient)

    # ---- The step

    def synchronize(self) -> None:
        self._weights.synchronize()

    def send_changes(self) -> None:
        self._send_changes()

    def _send_changes(self) -> dict[str, int]:
        """Returns a checksum of each write that only the owners see, by its description."""
        written, changed = self._weights.send_changes(self.keeping.ignoring)
        self.gradients.collect()
        names = self.manifest.names
        writes = self._held_writes | {f'"{names[i]}"': mark for i, mark in changed.items()}
        for state in self._states.values():
            writes |= {f'the state of "{names[i]}"': m for i, m in state.send_changes().items()}
        self.note_writes(written, _describe(writes | self._inputs.describe()))
        return writes

    def refresh(self) -> None:
        self._weights.discard_replaced()
        self._end_step()

    def record_gradients(self) -> bytes:
        return self.gradients.record(len(self.optimizers) > 1)

    def restore_gradients(self, record: bytes, exact: bool) -> None:
        self.gradients.restore(record, exact)

    def owns(self, module: Any) -> bool:
        parameters = module.parameters() if isinstance(module, paddle.nn.Layer) else ()
        return any(id(parameter) in self.manifest.indices for parameter in parameters)

    def digest(self, tensors: Iterable[Any]) -> int:
        sums = []
        for tensor in tensors:
            index = self.manifest.indices.get(id(tensor))
            values = (tensor if index is None else self._weights.values_of(index)).numpy()
            bits = numpy.ascontiguousarray(values).reshape(-1).view(f"i{min(values.itemsize, 4)}")
            sums.append(int(bits.sum(dtype=bits.dtype)))
        return neutral.combine(sums)

    def follow_arena(self) -> None:
        self._weights.follow_arena()

    def has_process_group(self) -> bool:
        return has_process_group()

    def can_move(self) -> bool:
        return True

    def _prepare_update(self, optimizer: Any) -> list[_native.ParameterGroup]:
        kind, manifest = self._states[id(optimizer)].kind, self.manifest
        optimized, ledger = self._optimized(optimizer), self.gradients.ledger
        if ledger.lost and not self.keeping.ignoring:
            ledger.check(optimized)
        self.gradients.note_step(optimized)
        alike: dict[tuple[tuple[str, float], ...], list[int]] = {}
        for group in groups_of(optimizer):
            indices = manifest.indices_of(p for p in group["params"] if not p.stop_gradient)
            each = options_of(optimizer, kind, group, (manifest.parameters[i] for i in indices))
            for index, options in zip(indices, each, strict=True):
                alike.setdefault(tuple(options.items()), []).append(index)
            wanted = [i for i in indices if getattr(manifest.parameters[i], "need_clip", True)]
            clip_for_step(self._native, self.gradients, clip_of(group), wanted)
        return [_native.ParameterGroup(kind.name, dict(key), own) for key, own in alike.items()]

    def _hold_update(self, optimizer: Any) -> bool:
        if not self._overlap["broadcast"]:  # The script may read an alias, which has no guard.
            return False
        self._held_writes = self._send_changes()
        optimized = self._trained_by(optimizer)
        self.gradients.held.update(optimized)
        self._weights.drop_copies()
        self._weights.guard()
        self._weights.held.update(optimized)
        return True

    def _commit(self, groups: Sequence[_native.ParameterGroup], deferrable: bool) -> None:
        try:
            self.send_changes()
            if self._options.sync_buffers:
                self._share_buffers(self._native.share_bytes)
            self._weights.guard()  # This comes first, in case the step is interrupted.
            self.keeping.step(groups, may_defer=deferrable and self._overlap["broadcast"])
        finally:
            self.gradients.held.clear()
            self._weights.held.clear()
            self._inputs.clear()
        self._end_step()
        if not self._overlap["broadcast"]:
            self.synchronize()

    def _end_step(self) -> None:
        self._weights.end_step()
        self._held_writes = {}
        for state in self._states.values():
            state.loaded = {}

    def _before_forward(self, model: Any, _: Any) -> None:
        # One rank may evaluate alone, and a forward within backward is only a recomputation.
        if model.training and paddle.is_grad_enabled() and depth() == 0:
            self._share_buffers(self._native.share_bytes)

    def _share_buffers(self, collective: Callable[[], None]) -> None:
        """Gives all ranks the first rank's buffers. `collective` copies them between arenas."""
        manifest, pairs = self.manifest, []
        for index, name in enumerate(manifest.shared_buffers, len(manifest.parameters)):
            buffer = manifest.buffer(name)
            pairs.append((buffer, in_arena(self._native, index, buffer.shape, buffer.dtype)))
            write(pairs[-1][1], buffer)
        collective()
        for buffer, shared in pairs:
            buffer.detach().copy_(shared, False)


def _describe(writes: dict[str, int]) -> str:
    """Names the first of the things that have been written, given a checksum of each."""
    if not writes:
        return ""
    items = sorted(writes.items())
    more = f" and {len(items) - 1} more" if len(items) > 1 else ""
    return f"{items[0][0]}{more} (digest {zlib.crc32(repr(items).encode()):08x})"
