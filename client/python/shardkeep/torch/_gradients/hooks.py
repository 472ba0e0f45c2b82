"""Connects autograd to the client: takes each gradient as it is made, and leaves a stand-in."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.torch._gradients.sharded import StandIn
from shardkeep.torch._gradients.watch import Watch, gradient_of, unwatch
from shardkeep.torch._meshes.dtensors import PieceGradient, is_spread, local_of
from shardkeep.torch._runtime.dtypes import DTYPES
from shardkeep.torch._runtime.stream import HomeStream


class _Hook:
    """Does not keep its model alive, as the collector cannot see all of autograd's references."""

    def __init__(self, method: Callable[[int], None], index: int) -> None:
        self.method = weakref.WeakMethod(method)
        self._index = index

    def __call__(self, _: torch.Tensor) -> None:
        method = self.method()
        if method is not None:
            method(self._index)


def is_hooked(parameter: torch.Tensor) -> bool:
    """Whether the parameter belongs to a sharded model."""
    hooks = (parameter._post_accumulate_grad_hooks or {}).values()
    return any(isinstance(hook, _Hook) and hook.method() is not None for hook in hooks)


class Gradients:
    """Keeps the workers' gradients in step with what the parameters' `.grad` say.

    A `.grad` that is None, or has been replaced, means that the old gradient was dropped. Nothing
    tells of that when it happens, so it is looked for when backward starts, and at the step.
    """

    def __init__(
        self,
        native: _native.Model,
        parameters: Sequence[torch.Tensor],
        names: Sequence[str],
        stream: HomeStream,
        averaged: Sequence[Collection[int]],
    ) -> None:
        """`averaged` has the groups of ranks, around this one, that the workers average over."""
        self.native = native
        self.has_parts = native.parts() > 1
        self.names = names
        self.device = stream.device
        self._stream = stream
        self._parameters = parameters
        self._stand_ins = [StandIn.make(p, self, index) for index, p in enumerate(parameters)]
        self._strides = [local_of(parameter).stride() for parameter in parameters]
        self._pieces = {
            i: PieceGradient(p, averaged) for i, p in enumerate(parameters) if is_spread(p)
        }
        self._trainable = [parameter.requires_grad for parameter in parameters]
        self._standing: set[int] = set()  # Those whose stand-in was in place when last seen.
        self._unknown: set[int] = set()  # This rank has no gradient for them, but another may.
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._watch = Watch(self._before_access)
        self._task = -1
        for index, parameter in enumerate(parameters):
            if parameter.dtype != self._stand_ins[index].dtype:
                parameter.grad_dtype = None
            # A frozen parameter takes no hook, but keeps one for the day that it thaws.
            parameter.requires_grad_(True)
            parameter.register_hook(torch.utils.hooks.unserializable_hook(_Hook(self._see, index)))
            parameter.register_post_accumulate_grad_hook(_Hook(self._take, index))
            parameter.requires_grad_(self._trainable[index])

    def _see(self, index: int) -> None:
        """Autograd has a gradient. Unless `_take` follows, it goes to `torch.autograd.grad`."""
        self._watch.begin(self._parameters[index])

    def _take(self, index: int) -> None:
        """Takes the gradient that autograd has just put into `.grad`."""
        unwatch(self._parameters[index])
        self._unknown.discard(index)
        gradient = self._parameters[index].grad
        if gradient is None or self._is_stand_in(index, gradient):
            return  # Autograd added to the stand-in, which has called accumulate.
        self.accumulate(index, gradient)
        self._stand(index)

    def accumulate(self, index: int, gradient: torch.Tensor) -> None:
        """Adds this rank's `gradient`, which must not change afterwards."""
        task = torch._C._current_graph_task_id()
        if task != self._task:
            self._task = task
            self._reconcile()
            if task != -1:
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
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
        device = self._stand_ins[index].device
        usable = gradient.dtype in DTYPES and gradient.device == device and not gradient.is_neg()
        if not usable or gradient.stride() != strides:
            copy = torch.empty_strided(gradient.shape, strides, dtype=torch.float32, device=device)
            gradient = copy.copy_(gradient.detach())
        self._stream.catch_up(gradient)
        self.native.add_gradient(index, gradient.data_ptr(), DTYPES[gradient.dtype], gradient)

    def collect(self) -> None:
        """Brings the workers up to date, also with gradients that were assigned by hand."""
        self._unknown.clear()
        watched = [unwatch(parameter) for parameter in self._parameters]
        self._reconcile()
        for index, parameter in enumerate(self._parameters):
            gradient = None if index in self._standing else parameter.grad
            if gradient is None:
                continue
            if gradient._version > 0 and not watched[index]:
                raise UsageError(
                    f'the gradient of "{self.names[index]}" was assigned by hand and changed in '
                    "place, which this rank did to its own and not to the average. Assign a clone "
                    "of the finished tensor, and clip with optimizer.clip_grad_norm_."
                )
            self._adopt(parameter)

    def _before_access(self, parameter: Any, reading: bool) -> None:
        if self._indices[id(parameter)] in self._unknown:
            self.stand_in_for_peers()
        gradient = gradient_of(parameter)
        if reading and gradient is not None and not isinstance(gradient, StandIn):
            unwatch(parameter)
            self._adopt(parameter)

    def _adopt(self, parameter: Any) -> None:
        index = self._indices[id(parameter)]
        if index in self._standing:
            self._reconcile()
        self.accumulate(index, parameter.grad.detach().clone())
        self._stand(index)

    def stand_in_for_peers(self) -> None:
        """Gives a stand-in to each parameter for which only other ranks have a gradient."""
        self._unknown.clear()
        for index in self.native.tensors_with_gradients():
            if index not in self._standing and gradient_of(self._parameters[index]) is None:
                self._stand(index)

    def all_standing(self) -> bool:
        """Whether this rank has a gradient for every parameter that is trained."""
        return all(i in self._standing for i, wanted in enumerate(self._trainable) if wanted)

    def all_frozen(self) -> bool:
        return not any(parameter.requires_grad for parameter in self._parameters)

    def forget(self) -> None:
        """The workers have dropped all gradients."""
        for parameter in self._parameters:
            unwatch(parameter)
            parameter.grad = None
        for index in self._standing:
            self._stand_ins[index].retire()
            self._stand_ins[index] = StandIn.make(self._parameters[index], self, index)
        self._standing.clear()
        self._unknown.clear()

    def _end_backward(self) -> None:
        # Under reentrant checkpointing this is an inner backward, and the pass goes on.
        if torch._C._current_autograd_node() is None:
            self.native.end_backward()
        for index, parameter in enumerate(self._parameters):
            if self._trainable[index] and index not in self._standing:
                self._unknown.add(index)
                self._watch.begin(parameter)

    def _reconcile(self) -> None:
        dropped = []
        for index, parameter in enumerate(self._parameters):
            if parameter.requires_grad != self._trainable[index]:
                self._trainable[index] = parameter.requires_grad
                self.native.set_trainable(index, parameter.requires_grad)
            if index in self._standing and not self._is_stand_in(index, gradient_of(parameter)):
                dropped.append(index)
        for index in dropped:
            self._stand_ins[index].retire()
            self._stand_ins[index] = StandIn.make(self._parameters[index], self, index)
        if dropped:
            self._standing.difference_update(dropped)
            self.native.drop_gradients(dropped)

    def _stand(self, index: int) -> None:
        unwatch(self._parameters[index])
        self._parameters[index].grad = self._stand_ins[index]
        self._standing.add(index)

    def _is_stand_in(self, index: int, gradient: torch.Tensor | None) -> bool:
        if not isinstance(gradient, StandIn):
            return False
        if index not in self._standing or gradient._index != index or gradient.owner is not self:
            raise UsageError(
                f'"{self.names[index]}" was given a sharded gradient that is not its present one. '
                "A gradient cannot be set aside or moved; assign None or a plain tensor."
            )
        return True
