"""Sends each gradient to the workers, and leaves a `ShardedGradient` in `.grad`."""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.core.gradients import GradientLedger
from shardkeep.core.manifest import Manifest
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._gradients.sharded import ShardedGradient
from shardkeep.torch._gradients.watch import Watch, gradient_of, unwatch
from shardkeep.torch._meshes.dtensors import PieceGradient, is_dtensor, local_of
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._runtime.stream import ModelStream


class _Hook:
    """Refers to its model weakly, as the garbage collector cannot see autograd's references."""

    def __init__(self, method: Callable[[int], None], index: int) -> None:
        self.method = weakref.WeakMethod(method)
        self._index = index

    def __call__(self, _: torch.Tensor) -> None:
        method = self.method()
        if method is not None:
            method(self._index)


def is_hooked(parameter: torch.Tensor) -> bool:
    """Returns whether the parameter belongs to a sharded model."""
    hooks = (getattr(parameter, _internals.ACCUMULATE_HOOKS) or {}).values()
    return any(isinstance(hook, _Hook) and hook.method() is not None for hook in hooks)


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
        self.has_parts = native.parts() > 1
        self.names = manifest.names
        self.ledger = GradientLedger(manifest.names)
        self.device = stream.device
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
        self._indices = manifest.indices
        self._watch = Watch(self._before_access)
        self._task = -1
        for index, parameter in enumerate(parameters):
            if parameter.dtype != self._sharded[index].dtype:
                parameter.grad_dtype = None
            # A frozen parameter refuses a hook, but it needs one in case it is unfrozen later.
            parameter.requires_grad_(True)
            parameter.register_hook(torch.utils.hooks.unserializable_hook(_Hook(self._see, index)))
            parameter.register_post_accumulate_grad_hook(_Hook(self._take, index))
            parameter.requires_grad_(self._trainable[index])

    def _see(self, index: int) -> None:
        """Starts watching `.grad`, since `torch.autograd.grad` may take this gradient instead."""
        self._watch.begin(self._parameters[index])

    def _take(self, index: int) -> None:
        """Takes the gradient that autograd has just put into `.grad`."""
        unwatch(self._parameters[index])
        self._unknown.discard(index)
        gradient = self._parameters[index].grad
        if gradient is None or self._is_sharded(index, gradient):
            return  # Autograd has added to the ShardedGradient, which calls `accumulate`.
        self.accumulate(index, gradient)
        self._install(index)

    def accumulate(self, index: int, gradient: torch.Tensor) -> None:
        """Adds this rank's `gradient`, which must not change afterwards."""
        task = _internals.backward_pass_id()
        if task != self._task:
            self._task = task
            self._reconcile()
            self.ledger.note_pass()
            if task != -1:
                _internals.at_end_of_backward(self._end_backward)
        if index in self._pieces:
            gradient = self._pieces[index](self._parameters[index], gradient)
            if gradient.numel() == 0:
                return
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
        self._stream.wait_for_current(gradient)
        self.native.add_gradient(index, gradient.data_ptr(), DTYPES[gradient.dtype], gradient)

    def zero(self, index: int) -> None:
        self.ledger.note_cleared(index)
        self.native.zero_gradients([index])

    def collect(self) -> None:
        """Brings the workers up to date, also with gradients that were assigned by hand."""
        self._unknown.clear()
        watched = [unwatch(parameter) for parameter in self._parameters]
        self._reconcile()
        for index, parameter in enumerate(self._parameters):
            gradient = None if index in self._installed else parameter.grad
            if gradient is None:
                continue
            if _internals.version_of(gradient) > 0 and not watched[index]:
                raise UsageError(
                    f'the gradient of "{self.names[index]}" was assigned by hand and changed in '
                    "place, which this rank did to its own and not to the average. Assign a clone "
                    "of the finished tensor, and clip with optimizer.clip_grad_norm_."
                )
            self._adopt(parameter)

    def _before_access(self, parameter: Any, reading: bool) -> None:
        if self._indices[id(parameter)] in self._unknown:
            self.install_for_peers()
        gradient = gradient_of(parameter)
        if reading and gradient is not None and not isinstance(gradient, ShardedGradient):
            unwatch(parameter)
            self._adopt(parameter)

    def _adopt(self, parameter: Any) -> None:
        index = self._indices[id(parameter)]
        if index in self._installed:
            self._reconcile()
        self.accumulate(index, parameter.grad.detach().clone())
        self._install(index)

    def install_for_peers(self) -> None:
        """Sets `.grad` of each parameter for which only other ranks have a gradient."""
        self._unknown.clear()
        for index in self.native.tensors_with_gradients():
            if index not in self._installed and gradient_of(self._parameters[index]) is None:
                self._install(index)

    def all_installed(self) -> bool:
        """Returns whether this rank has a gradient for every parameter that is trained."""
        return all(i in self._installed for i, wanted in enumerate(self._trainable) if wanted)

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
        for parameter in self._parameters:
            unwatch(parameter)
            parameter.grad = None
        for index in self._installed:
            self._sharded[index].invalidate()
            self._sharded[index] = ShardedGradient.make(self._parameters[index], self, index)
        self._installed.clear()
        self._unknown.clear()
        if present := self.ledger.restore(record, exact):
            self.native.create_zero_gradients(present)
        for index in present:
            self._install(index)

    def _end_backward(self) -> None:
        # Under reentrant checkpointing this is an inner backward, and the pass goes on.
        if _internals.current_node() is None:
            self.native.end_backward()
        for index, parameter in enumerate(self._parameters):
            if self._trainable[index] and index not in self._installed:
                self._unknown.add(index)
                self._watch.begin(parameter)

    def _reconcile(self) -> None:
        dropped = []
        for index, parameter in enumerate(self._parameters):
            if parameter.requires_grad != self._trainable[index]:
                self._trainable[index] = parameter.requires_grad
                self.native.set_trainable(index, parameter.requires_grad)
            if index in self._installed and not self._is_sharded(index, gradient_of(parameter)):
                dropped.append(index)
        for index in dropped:
            self._sharded[index].invalidate()
            self._sharded[index] = ShardedGradient.make(self._parameters[index], self, index)
        if dropped:
            self._installed.difference_update(dropped)
            self.ledger.lost.difference_update(dropped)
            self.native.drop_gradients(dropped)

    def _install(self, index: int) -> None:
        unwatch(self._parameters[index])
        self._parameters[index].grad = self._sharded[index]
        self._installed.add(index)

    def _is_sharded(self, index: int, gradient: torch.Tensor | None) -> bool:
        if not isinstance(gradient, ShardedGradient):
            return False
        if index not in self._installed or gradient._index != index or gradient.owner is not self:
            raise UsageError(
                f'"{self.names[index]}" was given a sharded gradient that is not its present one. '
                "A gradient cannot be set aside or moved; assign None or a plain tensor."
            )
        return True
