"""Runs a wrapped optimizer's step in the workers."""

import contextlib
import math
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
from shardkeep.paddle._gradients import Gradients
from shardkeep.paddle._job import has_process_group
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._optimizers import Kind, clip_of, groups_of, options_of
from shardkeep.paddle._parameters import Inert, follow_copies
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


class Engine(neutral.Engine):
    def __init__(
        self,
        native: _native.Model,
        options: Options,
        kind: Kind,
        manifest: Manifest,
        sharded: set[int],
    ) -> None:
        self._native = native
        self._options, self._kind, self.manifest = options, kind, manifest
        self._overlap: dict[str, bool] = {}
        self._set_overlap(reduce=options.reduce_overlap, broadcast=options.broadcast_overlap)
        self._state = State(native, manifest, options.optimizers[0], kind)
        self._optimizer = options.optimizers[0]
        self._weights = Weights(native, manifest, sharded, self)
        self._share_buffers(native.start)
        self._gradients = Gradients(native, manifest, self._weights.has_its_gradient)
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
        initial = share_initial_values(self._native, sizes, buffer_sizes, read)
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
        model, optimizer = self.model, self._optimizer
        self._weights.follow_layers(model)
        patch(_internals.UNSCALE, _unscale)  # A script need not pass its scaler, so patch all.
        patch("paddle.nn:Layer.state_dict", neutral.watch_state_dict)
        for name in ("set_state_dict", "set_dict", "load_dict"):
            patch(f"paddle.nn:Layer.{name}", neutral.watch_load_state_dict)
        follow_copies()
        switches: dict[str, Callable[..., Any]] = {
            "_set_reduce_overlap": self._set_reduce_overlap,
            "_set_broadcast_overlap": self._set_broadcast_overlap,
        }
        vars(model).update({name: Inert(method) for name, method in switches.items()})
        vars(model)["get_all_parameters"] = Inert(self._get_all_parameters)
        vars(optimizer).update(
            switches,
            step=self._step_unless_overflowed,
            minimize=self._minimize,
            clip_grad_norm_=self._clip_grad_norm,
            state_dict=self._state_dict,
            set_state_dict=self._state.set_state_dict,
            load_state_dict=self._state.set_state_dict,
            _unscale_shards=self._unscale_shards,
        )
        if self._options.sync_buffers and self.manifest.shared_buffers:
            model.register_forward_pre_hook(Inert(self._before_forward))

    # ---- Called by the parameters

    def fetch(self, parameter: Any) -> None:
        self._weights.fetch(self.manifest.indices[id(parameter)])

    def keep(self, parameter: Any) -> None:
        self._weights.keep(self.manifest.indices[id(parameter)])

    def check_no_gradient(self, parameter: Any) -> None:
        self._gradients.check_none(self.manifest.indices[id(parameter)])

    def clear_gradient(self, parameter: Any, set_to_zero: bool) -> None:
        self._gradients.clear(self.manifest.indices[id(parameter)], set_to_zero)

    # ---- The model's and the optimizer's new methods

    def _state_dict(self) -> dict[str, Any]:
        self.before_state_dict()
        return self._state.state_dict()

    def _set_overlap(self, **switches: bool) -> None:
        self._overlap |= {name: bool(value) for name, value in switches.items()}
        self._native.set_overlap(self._overlap["reduce"], self._overlap["broadcast"])

    def _set_reduce_overlap(self, reduce_overlap: bool) -> None:
        self._set_overlap(reduce=reduce_overlap)

    def _set_broadcast_overlap(
        self, broadcast_overlap: bool, layers: Any = None, num_groups: int | None = None
    ) -> None:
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

    def _step_unless_overflowed(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        if not _internals.has_overflowed(self._optimizer):
            self.step(self._optimizer)
        return loss

    def _minimize(self, loss: Any, *args: Any, **kwargs: Any) -> tuple[list[Any], list[Any]]:
        if any(argument is not None for argument in (*args, *kwargs.values())):
            raise UsageError("minimize takes only the loss here. Freeze what is not to be trained.")
        self._step_unless_overflowed()
        return [], []

    def _clip_grad_norm(self, max_norm: float) -> Any:
        """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
        return paddle.to_tensor(self._native.clip_gradient_norm(self._optimized(), float(max_norm)))

    def _unscale_shards(self, factor: float) -> bool:
        self._native.scale_gradients(self._optimized(), factor)
        return self._native.has_overflowed()

    def _optimized(self) -> list[int]:
        """Brings the gradients up to date, and returns the parameters that a step updates."""
        self._gradients.collect()
        self._gradients.check_not_clipped()
        parameters = [p for group in groups_of(self._optimizer) for p in group["params"]]
        return self.manifest.indices_of(p for p in parameters if not p.stop_gradient)

    # ---- The step

    def synchronize(self) -> None:
        self._weights.synchronize()

    def send_changes(self) -> None:
        self._weights.send_changes()
        self._gradients.collect()
        self._state.send_changes()
        self.note_writes()

    def refresh(self) -> None:
        self._weights.discard_replaced()
        self._end_step()

    def record_gradients(self) -> bytes:
        return self._gradients.record()

    def restore_gradients(self, record: bytes, exact: bool) -> None:
        self._gradients.restore(record, exact)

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
        kind, manifest = self._kind, self.manifest
        optimized, ledger = self._optimized(), self._gradients.ledger
        if ledger.lost and not self.keeping.ignoring:
            ledger.check(optimized)
        ledger.note_pass()
        alike: dict[tuple[tuple[str, float], ...], list[int]] = {}
        for group in groups_of(optimizer):
            indices = manifest.indices_of(p for p in group["params"] if not p.stop_gradient)
            for index in indices:
                options = options_of(optimizer, kind, group, manifest.parameters[index])
                alike.setdefault(tuple(options.items()), []).append(index)
            wanted = [i for i in indices if getattr(manifest.parameters[i], "need_clip", True)]
            self._clip(clip_of(group), wanted)
        return [_native.ParameterGroup(kind.name, dict(key), own) for key, own in alike.items()]

    def _hold_update(self, optimizer: Any) -> None:
        self.send_changes()
        self._weights.guard()

    def _commit(self, groups: Sequence[_native.ParameterGroup], deferrable: bool) -> None:
        self.send_changes()
        if self._options.sync_buffers:
            self._share_buffers(self._native.share_bytes)
        self._weights.guard()  # This comes first, in case the step is interrupted.
        self.keeping.step(groups, may_defer=deferrable and self._overlap["broadcast"])
        self._end_step()
        if not self._overlap["broadcast"]:
            self.synchronize()

    def _end_step(self) -> None:
        self._weights.drop_copies()
        self._state.loaded = {}

    def _clip(self, clip: Any, indices: list[int]) -> None:
        if clip is None or not indices:
            return
        jointly = isinstance(clip, paddle.nn.ClipGradByGlobalNorm)
        self._gradients.mark_clipped(() if jointly else indices)
        if isinstance(clip, paddle.nn.ClipGradByValue):
            self._native.clamp_gradients(indices, clip.min, clip.max)
            return
        norms = self._native.gradient_norms(indices)
        parts = [([index], norm) for index, norm in zip(indices, norms, strict=True)]
        for own, norm in [(indices, math.hypot(*norms))] if jointly else parts:
            if clip.clip_norm < norm < math.inf:
                self._native.scale_gradients(own, clip.clip_norm / norm)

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
