"""Sends each gradient to the workers, and leaves a `ShardedGradient` in `.grad`."""

import contextlib
import itertools
import math
import operator
import warnings
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.core.gradients import GradientLedger
from shardkeep.core.manifest import Manifest
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.assignments import (
    Assigned,
    ReportingHook,
    gradient_of,
    hooks_of,
    report_assignments,
    set_gradient,
)
from shardkeep.torch._gradients.averages import Averages
from shardkeep.torch._gradients.remote import Remote
from shardkeep.torch._gradients.sharded import ShardedGradient, held_elsewhere
from shardkeep.torch._gradients.watch import Watch, class_of, unwatch, unwatch_all
from shardkeep.torch._meshes.dtensors import PieceGradient, is_dtensor, local_of
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._runtime.stream import ModelStream

# Subtracting so many times the norm of what remains leaves that about four digits.
_MOST_RETRACTED = 4096
_requires_grad = operator.attrgetter("requires_grad")


def _where(flags: Iterable[bool]) -> Iterator[int]:
    return itertools.compress(itertools.count(), flags)


class _Hook(ReportingHook):
    """Refers to its model weakly, as the garbage collector cannot see autograd's references."""

    __slots__ = ("gradients", "index")

    def __init__(self, gradients: "Gradients", index: int) -> None:
        self.gradients, self.index = weakref.ref(gradients), index

    def __call__(self, parameter: torch.Tensor) -> None:
        if (gradients := self.gradients()) is not None:
            gradients.take(self.index, parameter)

    def on_assignment(self, gradient: torch.Tensor) -> None:
        if (gradients := self.gradients()) is not None:
            gradients.note_assigned(self.index, gradient)


def is_hooked(parameter: torch.Tensor) -> bool:
    """Returns whether the parameter belongs to a sharded model."""
    return any(isinstance(hook, _Hook) and hook.gradients() for hook in hooks_of(parameter))


class Gradients:
    """Keeps the workers' gradients consistent with the parameters' `.grad`.

    A `.grad` that is None, or has been replaced, means that the old gradient was dropped. PyTorch
    has no hook for that, so it is checked when backward starts and at the step.
    """

    def __init__(
        self,
        native: _native.Model,
        manifest: Manifest,
        stream: ModelStream,
        averaged: Sequence[Collection[int]],
    ) -> None:
        """`averaged` has this rank's groups over which the workers average gradients."""
        self.native = native
        self.averages = Averages(native, manifest.parameters, stream)
        self.names = manifest.names
        self.ledger = GradientLedger(manifest.names)
        self._stream = stream
        self._parameters = parameters = manifest.parameters
        self._sharded = [ShardedGradient.make(p, self, index) for index, p in enumerate(parameters)]
        self._strides = [local_of(parameter).stride() for parameter in parameters]
        self._pieces = {
            i: PieceGradient(p, averaged) for i, p in enumerate(parameters) if is_dtensor(p)
        }
        self._trainable = [parameter.requires_grad for parameter in parameters]
        self._installed: set[int] = set()  # These had a ShardedGradient when last checked.
        self._unknown: set[int] = set()  # This rank has no gradient for them, but another may.
        self._assigned: dict[int, Assigned] = {}  # The script may still hold these tensors.
        self._indices = manifest.indices
        self._watch = Watch(self._before_access)
        self._task = -1
        self._in_pass = False  # It stays set after a backward pass that has raised.
        self._has_retracted = False  # This rank alone has taken its gradients out of the sums.
        self._clears_again = False  # It is in another `zero_grad` since, with nothing to take out.
        self._hooks = []
        for index, parameter in enumerate(parameters):
            if parameter.dtype not in DTYPES:
                continue
            if parameter.dtype != self._sharded[index].dtype:
                parameter.grad_dtype = None
            # A frozen parameter refuses a hook, but it needs one in case it is unfrozen later.
            parameter.requires_grad_(True)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(_Hook(self, index)))
            parameter.requires_grad_(self._trainable[index])
        for kind in set(map(class_of, parameters)):
            report_assignments(kind)
        for index, parameter in enumerate(parameters):
            if (gradient := gradient_of(parameter)) is not None:
                self.note_assigned(index, gradient)

    def note_assigned(self, index: int, gradient: torch.Tensor) -> None:
        """Makes the next read of `.grad` hand this rank's own tensor to the workers."""
        if self._is_sharded(index, gradient):
            return
        self._watch.begin(self._parameters[index])
        self._assigned.pop(index, None)
        if not (isinstance(gradient, Remote) or gradient.is_inference()):
            self._assigned[index] = Assigned(gradient)

    def take(self, index: int, parameter: torch.Tensor) -> None:
        """Takes the gradient that autograd has just put into `.grad`."""
        unwatch(parameter)
        self._unknown.discard(index)
        self._assigned.pop(index, None)
        gradient: Any = gradient_of(parameter)
        # This runs for every tensor, so the usual case skips what autograd has already checked.
        if (
            type(gradient) is torch.Tensor
            and _internals.backward_pass_id() == self._task
            and gradient.stride() == self._strides[index]
            and not (gradient.is_sparse or gradient.is_neg() or self.averages.is_in_use)
            and gradient.dtype in DTYPES
        ):
            self._send(index, gradient)
        elif gradient is None or self._is_sharded(index, gradient):
            return  # Autograd has added to the ShardedGradient, which calls `accumulate`.
        else:
            self.accumulate(index, gradient)
        set_gradient(parameter, self._sharded[index])
        self._installed.add(index)

    def accumulate(self, index: int, gradient: torch.Tensor) -> None:
        """Adds this rank's `gradient`, which must not change afterwards."""
        task = _internals.backward_pass_id()
        if task != self._task:
            self._task = task
            if self.averages.held:
                self.native.synchronize()  # Any read commits the update that was held back.
            self._reconcile(may_be_alone=self._in_pass)
            self.averages.let_go()
            self.ledger.note_pass()
            self._has_retracted = False
            if task != -1:
                self._in_pass = True
                _internals.at_end_of_backward(self._end_backward)
        if task == -1 or self.averages.is_in_use:
            self.averages.before_change([index])
        if index in self._pieces:
            gradient = self._pieces[index](self._parameters[index], gradient)
            if gradient.numel() == 0:
                return
        if isinstance(gradient, Remote):
            gradient = gradient.clone()
        if type(gradient) is not torch.Tensor or gradient.layout != torch.strided:
            raise UsageError(
                f'the gradient of "{self.names[index]}" is a {type(gradient).__name__}, '
                f"{gradient.layout}. Only plain dense gradients can be sharded."
            )
        strides = self._strides[index]
        device = self._sharded[index].device
        usable = gradient.dtype in DTYPES and gradient.device == device and not gradient.is_neg()
        if not usable or gradient.stride() != strides:
            copy = torch.empty_strided(gradient.shape, strides, dtype=torch.float32, device=device)
            gradient = copy.copy_(gradient.detach())
        self._send(index, gradient)

    def _send(self, index: int, gradient: torch.Tensor) -> None:
        self._stream.wait_for_current(gradient)
        self.native.add_gradient(index, gradient.data_ptr(), DTYPES[gradient.dtype], gradient)

    def zero(self, index: int) -> None:
        if self._clears_again:
            return
        self.ledger.note_cleared(index)
        self.averages.let_go([index])
        self.averages.unsent_zeros.add(index)
        if not self._in_pass:  # Otherwise this rank may be about to drop its whole batch.
            self.averages.send_zeros()

    @contextlib.contextmanager
    def clearing(self) -> Iterator[None]:
        """Surrounds `zero_grad`, so that a rank whose backward has failed can still clip."""
        for parameter in self._parameters if self._has_retracted else ():
            unwatch(parameter)
        self._clears_again = self._has_retracted
        try:
            yield
        finally:
            self._clears_again = False
        if self._in_pass and _internals.backward_pass_id() == -1:
            remaining = (self._parameters[i] for i in self._installed - self.averages.unsent_zeros)
            if all(gradient_of(parameter) is None for parameter in remaining):
                self._reconcile(may_be_alone=True)
                self._in_pass = False
        if self._has_retracted:
            self._watch_unknown()

    def release_held(self) -> None:
        """Follows a commit, and carries out the zeroing that had to wait for it."""
        self.averages.held.clear()
        for index in self.averages.unsent_zeros:
            self.ledger.note_cleared(index)
        self.averages.send_zeros()

    def retire(self) -> None:
        """Takes all hooks and gradients off the parameters. The workers' can still be read."""
        unwatch_all(self._parameters)
        for hook in self._hooks:
            hook.remove()
        for index in self._installed:
            self._sharded[index].invalidate()
            self._parameters[index].grad = None

    def set(self, index: int, values: torch.Tensor) -> None:
        """Sets the averaged gradient. All ranks call this with the same values."""
        self.averages.write(index, values)
        self._install(index)

    def collect(self) -> None:
        """Brings the workers up to date, also with gradients that were assigned by hand."""
        self._unknown.clear()
        unwatch_all(self._parameters)
        self._check_assigned()
        self._reconcile(may_be_alone=True)
        self._in_pass = self._has_retracted = False
        for index in self._not_installed():
            if gradient_of(parameter := self._parameters[index]) is not None:
                self._adopt(parameter)
        self.averages.let_go()
        if self.averages.retracted_norm:
            self._check_retraction()

    def _check_assigned(self) -> None:
        for index, assigned in list(self._assigned.items()):
            if gradient_of(self._parameters[index]) is None:
                del self._assigned[index]
            elif assigned.has_changed():
                raise UsageError(
                    f'the tensor that was assigned to the .grad of "{self.names[index]}" has since '
                    "been changed in place. That is this rank's own gradient, and not the average. "
                    "Assign it when it is finished, and make later changes through .grad."
                )

    def _check_retraction(self) -> None:
        """Has all ranks skip the step if what this one has subtracted has rounded theirs away."""
        retracted, self.averages.retracted_norm = self.averages.retracted_norm, 0
        indices = self.native.tensors_with_gradients()
        if indices and retracted > _MOST_RETRACTED * math.hypot(*self.averages.norms(indices)):
            warnings.warn(
                "the batch that this rank has dropped had gradients so large that they have "
                "swamped the other ranks'. All ranks will skip this step.",
                RuntimeWarning,
                stacklevel=1,
            )
            for index in indices:
                self.accumulate(index, torch.full_like(self._sharded[index], torch.nan))
                self._install(index)

    def _before_access(self, parameter: Any, reading: bool) -> None:
        if self._indices[id(parameter)] in self._unknown:
            self.install_for_peers()
        gradient = gradient_of(parameter)
        index = self._indices[id(parameter)]
        if reading and gradient is not None and not self._is_sharded(index, gradient):
            unwatch(parameter)
            self._adopt(parameter)

    def _adopt(self, parameter: Any) -> None:
        index = self._indices[id(parameter)]
        if index in self.averages.held:
            self.native.synchronize()
        if index in self._installed:
            self._reconcile()
        self.accumulate(index, parameter.grad.detach().clone())
        self._install(index)

    def install_for_peers(self) -> None:
        """Sets `.grad` of each parameter for which only other ranks have a gradient."""
        self._unknown.clear()
        for index in {*self.native.tensors_with_gradients()} - self._installed:
            if gradient_of(self._parameters[index]) is None:
                self._assigned.pop(index, None)
                self._install(index)

    def all_installed(self) -> bool:
        """Returns whether this rank has a gradient for every parameter that is trained."""
        return not any(map(self._trainable.__getitem__, self._not_installed()))

    def _not_installed(self) -> list[int]:
        everything = range(len(self._parameters))
        return list(itertools.filterfalse(self._installed.__contains__, everything))

    def all_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self._parameters)

    def record(self) -> bytes:
        """Returns which gradients there are. It runs at every step, and so has no Python loop."""
        with _internals.without_torch_function():
            gradients = map(gradient_of, self._parameters)
            return self.ledger.record(
                bytes(map(operator.is_not, gradients, itertools.repeat(None)))
            )

    def restore(self, record: bytes, exact: bool) -> None:
        """Gives every `.grad` its recorded state, once the workers have dropped all gradients."""
        self.averages.let_go()
        self.averages.unsent_zeros.clear()
        self.averages.retracted_norm = 0
        self._in_pass = self._has_retracted = False
        for parameter in self._parameters:
            unwatch(parameter)
            parameter.grad = None
        self._renew(self._installed)
        self._installed.clear()
        self._assigned.clear()
        self._unknown.clear()
        if present := self.ledger.restore(record, exact):
            self.native.create_zero_gradients(present)
        for index in present:
            self._install(index)

    def _end_backward(self) -> None:
        # Under reentrant checkpointing this is an inner backward, and the pass goes on.
        if _internals.current_node() is None:
            self._in_pass = False
            self.native.end_backward()
        self._watch_unknown()

    def _watch_unknown(self) -> None:
        for index in filter(self._trainable.__getitem__, self._not_installed()):
            self._unknown.add(index)
            self._watch.begin(self._parameters[index])

    def _reconcile(self, may_be_alone: bool = False) -> None:
        """With `may_be_alone`, it waits for the other ranks if this one has cleared everything."""
        with _internals.without_torch_function():
            trainable = list(map(_requires_grad, self._parameters))
            gradients = list(map(gradient_of, self._parameters))
        for index in _where(map(operator.ne, trainable, self._trainable)):
            self._trainable[index] = trainable[index]
            self.native.set_trainable(index, trainable[index])
        dropped = []
        for index in _where(map(operator.is_not, gradients, self._sharded)):
            if (gradient := gradients[index]) is not None:
                if self._is_sharded(index, gradient):
                    continue
                if isinstance(gradient, Remote):  # Its values may be about to go.
                    set_gradient(self._parameters[index], gradient.clone())
            if index in self._installed and index not in self.averages.held:
                dropped.append(index)
        if self.averages.send_zeros(may_be_alone and self.averages.unsent_zeros >= self._installed):
            self._has_retracted = True
        if not dropped:
            return
        self.averages.let_go(set(dropped))
        self._renew(dropped)
        self._installed.difference_update(dropped)
        self.ledger.lost.difference_update(dropped)
        if may_be_alone and not self._installed and self.averages.retract(dropped):
            self.native.disown_gradients(dropped)
            self._has_retracted = True
        else:
            self.native.drop_gradients(dropped)

    def _renew(self, dropped: Iterable[int]) -> None:
        """Replaces the objects that the script still holds, and keeps the others for reuse."""
        for index in held_elsewhere(self._sharded, dropped):
            self._sharded[index].invalidate()
            self._sharded[index] = ShardedGradient.make(self._parameters[index], self, index)

    def _install(self, index: int) -> None:
        unwatch(self._parameters[index])
        set_gradient(self._parameters[index], self._sharded[index])
        self._installed.add(index)

    def _is_sharded(self, index: int, gradient: torch.Tensor) -> bool:
        """Returns whether it is the parameter's present gradient in the workers."""
        return isinstance(gradient, ShardedGradient) and gradient.is_alias_of(self._sharded[index])
