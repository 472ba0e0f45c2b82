"""Runs a wrapped optimizer's step in the workers."""

import atexit
import contextlib
import functools
import os
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import ShardkeepError, UsageError
from shardkeep.torch._gradients import Gradients
from shardkeep.torch._guards import Guards, lift
from shardkeep.torch._manifest import Manifest
from shardkeep.torch._optimizers import ShardedState, indices_of, read_groups, refuse_state_access
from shardkeep.torch._stream import HomeStream
from shardkeep.torch._weights import Weights

_MOST_SKIPS_IN_A_ROW = 20
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _synchronize_all() -> None:
    for engine in list(_engines):
        with contextlib.suppress(ShardkeepError):  # Whoever reads a weight will be told.
            engine.synchronize()


# Neither a forked child nor code that runs after the session has closed can wait for weights.
os.register_at_fork(before=_synchronize_all)


class Engine:
    """One wrapped model and optimizer. It lives as long as either of them."""

    def __init__(
        self, native: _native.Model, manifest: Manifest, stream: HomeStream, overlap: bool
    ) -> None:
        self._stream = stream
        self._native = native
        self._overlap = overlap
        self._parameters = manifest.parameters
        self._indices = {id(p): index for index, p in enumerate(manifest.parameters)}
        self._weights = Weights(native, manifest)
        self._gradients = Gradients(native, manifest.parameters, manifest.names, stream)
        self._guards = Guards(native, manifest.parameters, self._weights, stream)
        self._skips = 0
        _engines.add(self)
        atexit.unregister(_synchronize_all)
        atexit.register(_synchronize_all)  # After the session's own, so that it runs before.

    def install(self, model: Any, optimizer: Any) -> None:
        """Changes the two objects in place. Their classes stay as they are."""

        def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
            with torch.enable_grad():
                loss = None if closure is None else closure()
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
        optimizer.committed_steps = 0
        optimizer.state = ShardedState()
        optimizer.register_state_dict_pre_hook(refuse_state_access)
        optimizer.register_load_state_dict_pre_hook(refuse_state_access)
        # Or GradScaler would leave the unscaling to a fused optimizer's own kernel.
        optimizer._step_supports_amp_scaling = False
        vars(model)["no_sync"] = _NoSync(self, self._native)

    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""
        self._guards.lift_all()

    def _step(self, optimizer: Any) -> None:
        if not isinstance(optimizer.state, ShardedState):
            refuse_state_access()
        groups = read_groups(optimizer, self._indices)
        self.synchronize()
        self._weights.reclaim()
        self._gradients.collect()
        # As after any change in place, backward through an earlier graph must fail.
        torch.autograd.graph.increment_version(
            [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        )
        unguardable = self._weights.unguardable()
        self._guards.set_all()  # Before the step, in case that is interrupted.
        self._stream.catch_up()
        try:
            updated = self._native.step(groups)
        except UsageError:
            self._gradients.stand_in_for_peers()  # The step was refused, and training may go on.
            raise
        self._gradients.stand_in_for_peers()
        for index in unguardable if self._overlap else range(len(self._parameters)):
            lift(self._parameters[index])
        optimizer._opt_called = True
        optimizer.committed_steps = self._native.committed_steps()
        self._skips = 0 if updated else self._skips + 1
        if not updated:
            self._report_skip(optimizer.committed_steps - 1)

    def _report_skip(self, step: int) -> None:
        if self._skips >= _MOST_SKIPS_IN_A_ROW:
            raise ShardkeepError(
                f"the gradients have not been finite for {self._skips} steps in a row, all of "
                "which were skipped. Check the data and the loss, or lower the learning rate."
            )
        warnings.warn(
            f"step {step} was skipped on every rank, as its gradients are not finite.",
            RuntimeWarning,
            stacklevel=1,
        )


class _NoSync:
    """`model.no_sync`. In a copy of the model, which is not sharded, it does nothing."""

    def __init__(self, engine: Engine, native: _native.Model) -> None:
        self._engine = engine  # The model keeps it alive.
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
