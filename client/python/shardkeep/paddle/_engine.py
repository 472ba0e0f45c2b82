"""Runs a wrapped optimizer's step in the workers."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle

from shardkeep import _native
from shardkeep.core import engine as neutral
from shardkeep.core.link import Link
from shardkeep.errors import UsageError
from shardkeep.paddle._gradients import Gradients
from shardkeep.paddle._job import has_process_group
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._optimizers import Kind, clip_of, groups_of, options_of
from shardkeep.paddle._parameters import Inert, follow_copies
from shardkeep.paddle._passes import depth
from shardkeep.paddle._scaler import follow_scalers
from shardkeep.paddle._state import State
from shardkeep.paddle._tracked import Tracked
from shardkeep.paddle._weights import Weights, in_arena, write
from shardkeep.session import notify

paddle.optimizer.Optimizer.committed_steps = neutral.CommittedSteps()


@dataclass(frozen=True)
class Setup:
    """What wrapping has been given, checked."""

    model: Any
    optimizer: Any
    kind: Kind
    manifest: Manifest
    sharded: set[int]  # By index.
    reduce_overlap: bool
    broadcast_overlap: bool
    broadcast_groups: int
    sync_buffers: bool
    scaler: Any
    replicas: int | None


class Engine(neutral.Engine):
    def __init__(self, client: _native.Model, setup: Setup) -> None:
        link = Link(client)
        self._native = native = link.model
        self._setup = setup
        self.manifest = manifest = setup.manifest
        self._overlap = {"reduce": setup.reduce_overlap, "broadcast": setup.broadcast_overlap}
        native.set_overlap(*self._overlap.values())
        self._state = State(native, manifest, setup.optimizer, setup.kind)
        self._state.forget_stock()
        self._weights = Weights(native, manifest, setup.sharded, self)
        self._share_buffers(native.start)
        self._gradients = Gradients(native, manifest, self._weights.has_its_gradient)
        tracked = Tracked(setup.model, setup.optimizer, setup.scaler, manifest)
        super().__init__(client, link, tracked, setup.replicas, contextlib.nullcontext())

    def install(self, model: Any, optimizer: Any) -> None:
        super().install(model, optimizer)
        self._weights.follow_layers(model)
        follow_scalers()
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
            state_dict=self._state.state_dict,
            set_state_dict=self._state.set_state_dict,
            load_state_dict=self._state.set_state_dict,
            _unscale_shards=self._unscale,
        )
        if self._setup.sync_buffers and self.manifest.shared_buffers:
            model.register_forward_pre_hook(Inert(self._before_forward))

    # ---- For the parameters

    def fetch(self, parameter: Any) -> None:
        self._weights.fetch(self.manifest.indices[id(parameter)])

    def keep(self, parameter: Any) -> None:
        self._weights.keep(self.manifest.indices[id(parameter)])

    def check_no_gradient(self, parameter: Any) -> None:
        self._gradients.check_none(self.manifest.indices[id(parameter)])

    def clear_gradient(self, parameter: Any, set_to_zero: bool) -> None:
        self._gradients.clear(self.manifest.indices[id(parameter)], set_to_zero)

    # ---- The model's and the optimizer's new methods

    def _set_reduce_overlap(self, reduce_overlap: bool) -> None:
        self._overlap["reduce"] = bool(reduce_overlap)
        self._native.set_overlap(*self._overlap.values())

    def _set_broadcast_overlap(
        self, broadcast_overlap: bool, layers: Any = None, num_groups: int | None = None
    ) -> None:
        if broadcast_overlap and num_groups not in (None, self._setup.broadcast_groups):
            notify(
                f"num_groups has no effect, as the group has formed. For that, wrap the model with "
                f"broadcast_groups={num_groups}."
            )
        self._overlap["broadcast"] = bool(broadcast_overlap)
        self._native.set_overlap(*self._overlap.values())

    def _get_all_parameters(self, convert2cpu: bool = False) -> list[Any]:
        """Gives every parameter its values, until the next step."""
        for index in range(len(self.manifest.parameters)):
            self._weights.keep(index)
        return list(self.manifest.parameters)

    def _step_unless_overflowed(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        overflowed = self._setup.optimizer._get_auxiliary_var("found_inf")
        if overflowed is None or not bool(overflowed):
            self.step()
        return loss

    def _minimize(self, loss: Any, *args: Any, **kwargs: Any) -> tuple[list[Any], list[Any]]:
        if any(argument is not None for argument in (*args, *kwargs.values())):
            raise UsageError("minimize takes only the loss here. Freeze what is not to be trained.")
        self._step_unless_overflowed()
        return [], []

    def _clip_grad_norm(self, max_norm: float) -> Any:
        """Clips the optimizer's gradients by their joint 2-norm, and returns that norm."""
        return paddle.to_tensor(self._native.clip_gradient_norm(self._optimized(), float(max_norm)))

    def _unscale(self, factor: float) -> bool:
        self._native.scale_gradients(self._optimized(), factor)
        return self._native.has_overflowed()

    def _optimized(self) -> list[int]:
        """Brings the gradients up to date, and returns the parameters that a step updates."""
        self._gradients.collect()
        self._gradients.check_unspent()
        groups = groups_of(self._setup.optimizer)
        return self.manifest.indices_of(
            p for g in groups for p in g["params"] if not p.stop_gradient
        )

    # ---- The step

    def synchronize(self) -> None:
        self._weights.synchronize()

    def hand_over(self) -> None:
        self._weights.hand_over()
        self._gradients.collect()
        self._state.hand_over()

    def take_back(self) -> None:
        self._weights.disown()
        self._end_step()

    def forget_gradients(self) -> None:
        self._gradients.forget()

    def follow_arena(self) -> None:
        self._weights.follow_arena()

    def has_process_group(self) -> bool:
        return has_process_group()

    def can_move(self) -> bool:
        return True

    def _step(self, deferrable: bool) -> None:
        optimizer, kind, manifest = self._setup.optimizer, self._setup.kind, self.manifest
        self._optimized()
        alike: dict[tuple[tuple[str, float], ...], list[int]] = {}
        for group in groups_of(optimizer):
            indices = manifest.indices_of(p for p in group["params"] if not p.stop_gradient)
            for index in indices:
                options = options_of(optimizer, kind, group, manifest.parameters[index])
                alike.setdefault(tuple(options.items()), []).append(index)
            wanted = [i for i in indices if getattr(manifest.parameters[i], "need_clip", True)]
            self._clip(clip_of(group), wanted)
        groups = [_native.ParameterGroup(kind.name, dict(key), own) for key, own in alike.items()]
        self.hand_over()
        if self._setup.sync_buffers:
            self._share_buffers(self._native.share_bytes)
        self._weights.guard()  # Before the step, in case that is interrupted.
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
        self._gradients.spend(() if jointly else indices)
        if isinstance(clip, paddle.nn.ClipGradByValue):
            self._native.clamp_gradients(indices, clip.min, clip.max)
            return
        norms = self._native.gradient_norms(indices)
        parts = [([index], norm) for index, norm in zip(indices, norms, strict=True)]
        for own, norm in [(indices, math.hypot(*norms))] if jointly else parts:
            if clip.clip_norm < norm < math.inf:
                self._native.scale_gradients(own, clip.clip_norm / norm)

    def _before_forward(self, model: Any, _: Any) -> None:
        # An evaluation may be one rank's alone, and a forward within backward is a repetition.
        if model.training and paddle.is_grad_enabled() and depth() == 0:
            self._share_buffers(self._native.share_bytes)

    def _share_buffers(self, collective: Callable[[], None]) -> None:
        """`collective` gives all ranks' arenas the first rank's bytes."""
        manifest, pairs = self.manifest, []
        for index, name in enumerate(manifest.shared_buffers, len(manifest.parameters)):
            buffer = manifest.buffer(name)
            pairs.append((buffer, in_arena(self._native, index, buffer.shape, buffer.dtype)))
            write(pairs[-1][1], buffer)
        collective()
        for buffer, shared in pairs:
            buffer.detach().copy_(shared, False)
