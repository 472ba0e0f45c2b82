"""Moves parameters into the arena or to their owners, and fetches them when they are used."""

import functools
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import paddle

from shardkeep import _native
from shardkeep._native import Purpose
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals, _job
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._parameters import Fetching, Inert, Owner, classes_for
from shardkeep.paddle._passes import EndOfPass, depth, in_training_forward


def in_arena(native: _native.Model, index: int, shape: list[int], dtype: Any) -> Any:
    return paddle.from_dlpack(native.weights(index)).view(dtype).reshape(shape)


def write(target: Any, values: Any) -> None:
    with paddle.no_grad():
        paddle.assign(values.detach().contiguous(), target)


def _listed_parameters(layer: Any) -> list[Any]:
    """Returns the parameters that a layer reads from a list, as recurrent layers do."""
    lists = "extra_parameters", _internals.RNN_WEIGHTS
    return [parameter for key in lists for parameter in vars(layer).get(key, ())]


@dataclass
class _Call:
    """Records a running forward call of a layer, with a fingerprint of each copy it fetched."""

    layer: Any
    versions: dict[int, object] = field(default_factory=dict)


class Weights:
    """Gathers a sharded parameter for a layer's forward, and again for its backward.

    A copy that was fetched anywhere else, or was changed, stays until the step, and then goes to
    the owners.

    On a GPU, a training forward makes only its stream wait for an unsharded parameter. The
    parameter gets its memory back, but counts as absent until all ranks have confirmed the
    broadcast. So any other use still waits for the confirmation, and raises if the broadcast has
    failed.
    """

    def __init__(
        self, native: _native.Model, manifest: Manifest, sharded: Collection[int], owner: Owner
    ) -> None:
        self.sharded = sharded
        self.kept: set[int] = set()
        self.on_next_read: Callable[[], None] | None = None
        self._native = native
        self._manifest = manifest
        self._parameters = manifest.parameters
        self._absent: set[int] = set()
        self._unconfirmed: set[int] = set()  # These count as absent, but have their memory.
        self._on_gpu = _job.on_gpu()
        self._calls: list[_Call] = []
        self._in_backward: dict[int, int] = {}  # It holds the depth of the fetching pass.
        self._end_of_pass = EndOfPass(lambda: self._release(list(self._in_backward)))
        self._views: dict[int, Any] = {}
        classes = {kind: classes_for(kind, owner) for kind in {*map(type, self._parameters)}}
        self._classes = [classes[type(parameter)] for parameter in self._parameters]
        for index, parameter in enumerate(self._parameters):
            values = parameter.detach().contiguous()
            if index in sharded:
                native.write_weights(index, values.data_ptr())
                self._evict(index)
            else:
                self._views[index] = in_arena(native, index, *manifest.layouts[index])
                write(self._views[index], values)
                self._attach(index, self._views[index])

    def follow_layers(self, model: Any) -> None:
        for layer in model.sublayers(include_self=True):
            vars(layer)[_internals.PARAMETERS] = Fetching(_internals.parameters_of(layer))
            if self.sharded or _listed_parameters(layer):
                layer.register_forward_pre_hook(Inert(self._begin_call))
                layer.register_forward_post_hook(Inert(self._end_call), always_call=True)

    def fetch(self, index: int, may_follow: bool = True) -> None:
        if index not in self._absent or self._adopt(index):
            return
        if index not in self.sharded:
            if may_follow and self._on_gpu and in_training_forward():
                self._follow(index)
            else:
                self._native.await_weights(index)
                self._make_present(index)
        elif not self._calls:
            self._gather(index, Purpose.OTHER)
            self.kept.add(index)
        else:
            training = Purpose.BACKWARD if depth() else Purpose.FORWARD
            self._gather(index, training if paddle.is_grad_enabled() else Purpose.OTHER)
            self._calls[-1].versions[index] = self._fingerprint(index)

    def keep(self, index: int) -> None:
        self.fetch(index, may_follow=False)
        if index in self.sharded:
            self.kept.add(index)

    def values_of(self, index: int) -> Any:
        """Returns a parameter's values, without keeping a sharded one gathered."""
        if index not in self.sharded or index not in self._absent:
            return self._parameters[index].detach()
        values = paddle.empty(*self._manifest.layouts[index])
        self._native.read_weights(index, values.data_ptr(), Purpose.OTHER)
        return values

    def has_its_gradient(self, index: int) -> None:
        if index in self._in_backward and self._in_backward[index] == depth():
            self._release([index])

    def synchronize(self) -> None:
        for index in self._views:
            self.fetch(index, may_follow=False)

    def send_changes(self) -> None:
        """Sends the kept copies, and moves parameters that got other memory back to the arena."""
        self.synchronize()
        for index in list(self._absent):
            self._adopt(index)
        for index in (*self._views, *sorted(self.kept)):
            parameter, view = self._parameters[index], self._views.get(index)
            if (parameter.shape, parameter.dtype) != self._manifest.layouts[index]:
                raise UsageError(
                    f'"{self._manifest.names[index]}" has changed its shape or dtype. Convert a '
                    "model, as by amp.decorate, before wrapping it."
                )
            if view is None:
                values = parameter.detach().contiguous()
                self._native.write_weights(index, values.data_ptr())
            elif parameter.data_ptr() != view.data_ptr():
                write(view, parameter)
                self._attach(index, view)

    def drop_copies(self) -> None:
        self.kept.clear()
        self._calls.clear()
        self._end_of_pass.armed = False
        self._release(self.sharded)

    def discard_replaced(self) -> None:
        """Points unsharded parameters back at the arena, discarding any other memory they got."""
        self.synchronize()
        for index, view in self._views.items():
            self._attach(index, view)

    def guard(self) -> None:
        """Makes the next use of each unsharded parameter wait for its new values."""
        for index in self._views.keys() - self._absent:
            self._evict(index)

    def follow_arena(self) -> None:
        for index in self._views:
            self._views[index] = in_arena(self._native, index, *self._manifest.layouts[index])
            if index not in self._absent or index in self._unconfirmed:
                self._attach(index, self._views[index])

    def _follow(self, index: int) -> None:
        self._native.follow_weights(index, _job.stream())
        self._make_present(index)
        if not self._native.weights_are_whole():
            self._parameters[index].__class__ = self._classes[index][1]
            self._absent.add(index)
            self._unconfirmed.add(index)

    def _make_present(self, index: int) -> None:
        """Gives an unsharded parameter its memory, unless it already has some."""
        if index in self._unconfirmed:
            self._unconfirmed.remove(index)
            self._absent.remove(index)
            self._parameters[index].__class__ = self._classes[index][0]
        else:
            self._attach(index, self._views[index])

    def _fingerprint(self, index: int) -> object:
        return self._parameters[index].inplace_version, self._parameters[index].data_ptr()

    def _adopt(self, index: int) -> bool:
        """Returns whether an operator has written to an absent parameter, giving it memory."""
        parameter = self._parameters[index]
        if index in self._unconfirmed or not _internals.has_memory(parameter):
            return False
        parameter.__class__ = self._classes[index][0]
        self._absent.discard(index)
        if index in self.sharded:
            self.kept.add(index)
        else:
            self._native.await_weights(index)
        return True

    def _attach(self, index: int, values: Any) -> None:
        self._parameters[index].__class__ = self._classes[index][0]
        _internals.share_memory(values, self._parameters[index])
        self._absent.discard(index)
        self._unconfirmed.discard(index)

    def _evict(self, index: int) -> None:
        _internals.free_memory(paddle.Tensor.get_tensor(self._parameters[index]))
        self._parameters[index].__class__ = self._classes[index][1]
        self._absent.add(index)

    def _gather(self, index: int, purpose: Purpose) -> None:
        if self.on_next_read is not None:
            self.on_next_read()
            self.on_next_read = None
        values = paddle.empty(*self._manifest.layouts[index])
        self._native.read_weights(index, values.data_ptr(), purpose)
        self._attach(index, values)

    def _release(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._in_backward.pop(index, None)
            if index not in self.kept:
                self._evict(index)

    def _begin_call(self, layer: Any, _: Any) -> None:
        self._calls.append(_Call(layer))
        for parameter in _listed_parameters(layer):
            if id(parameter) in self._manifest.indices:
                self.fetch(self._manifest.indices[id(parameter)])

    def _end_call(self, layer: Any, _: Any, outputs: Any) -> None:
        if not self._calls or self._calls[-1].layer is not layer:
            return  # An earlier hook has raised.
        versions = self._calls.pop().versions
        self.kept.update(i for i, v in versions.items() if self._fingerprint(i) != v)
        if versions and paddle.is_grad_enabled():
            tensors = [o for o in paddle.utils.flatten(outputs) if isinstance(o, paddle.Tensor)]
            if not tensors and outputs is not None:  # No hook could detect its backward.
                self.kept.update(versions)
            for tensor in (t for t in tensors if not t.stop_gradient and not t.is_leaf):
                tensor.register_hook(functools.partial(self._before_backward, list(versions)))
        self._release(versions)

    def _before_backward(self, indices: list[int], _: Any) -> None:
        self._end_of_pass.arm()
        for index in reversed(indices):
            if index in self._absent and not self._adopt(index):
                self._gather(index, Purpose.BACKWARD)
                self._in_backward[index] = depth()
