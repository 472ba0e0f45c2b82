"""Moves parameters into the arena or to their owners, and fetches them when they are used."""

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import paddle

from shardkeep import _native
from shardkeep._native import Purpose
from shardkeep.errors import UsageError
from shardkeep.paddle import _job
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._parameters import Fetching, Inert, Owner, classes_for
from shardkeep.paddle._passes import EndOfPass, depth, in_training_forward


def in_arena(native: _native.Model, index: int, shape: list[int], dtype: Any) -> Any:
    return paddle.from_dlpack(native.weights(index)).view(dtype).reshape(shape)


def write(target: Any, values: Any) -> None:
    with paddle.no_grad():
        paddle.assign(values.detach().contiguous(), target)


def _borrowed(layer: Any) -> list[Any]:
    """The parameters that a layer reads from a list, as the recurrent ones do."""
    return [p for key in ("extra_parameters", "_all_weights") for p in vars(layer).get(key, ())]


@dataclass
class _Call:
    """A layer's forward that is under way."""

    layer: Any
    versions: dict[int, object] = field(default_factory=dict)  # Of the copies that it has fetched.


class Weights:
    """A sharded parameter has a whole copy for a layer's forward, and again for its backward.

    A copy that was fetched anywhere else, or was changed, stays until the step, and then goes to
    the owners.

    On a GPU, a training forward makes only its stream wait for a whole parameter. That gets its
    memory back, but counts as away until all ranks have confirmed the broadcast. So any other use
    still waits for the confirmation, and raises if the broadcast has failed.
    """

    def __init__(
        self, native: _native.Model, manifest: Manifest, sharded: Collection[int], owner: Owner
    ) -> None:
        self.sharded = sharded
        self.kept: set[int] = set()
        self._native = native
        self._manifest = manifest
        self._parameters = manifest.parameters
        self._away: set[int] = set()
        self._unconfirmed: set[int] = set()  # Away, but with their memory.
        self._on_gpu = _job.on_gpu()
        self._calls: list[_Call] = []
        self._in_backward: dict[int, int] = {}  # The depth of the pass that has fetched each.
        self._end_of_pass = EndOfPass(lambda: self._release(list(self._in_backward)))
        self._homes: dict[int, Any] = {}
        classes = {kind: classes_for(kind, owner) for kind in {*map(type, self._parameters)}}
        self._classes = [classes[type(parameter)] for parameter in self._parameters]
        for index, parameter in enumerate(self._parameters):
            values = parameter.detach().contiguous()
            if index in sharded:
                native.write_weights(index, values.data_ptr())
                self._leave(index)
            else:
                self._homes[index] = in_arena(native, index, *manifest.layouts[index])
                write(self._homes[index], values)
                self._arrive(index, self._homes[index])

    def follow_layers(self, model: Any) -> None:
        for layer in model.sublayers(include_self=True):
            vars(layer)["_parameters"] = Fetching(layer._parameters)
            if self.sharded or _borrowed(layer):
                layer.register_forward_pre_hook(Inert(self._begin_call))
                layer.register_forward_post_hook(Inert(self._end_call), always_call=True)

    def fetch(self, index: int, may_follow: bool = True) -> None:
        if index not in self._away or self._adopt(index):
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
            self._calls[-1].versions[index] = self._version(index)

    def keep(self, index: int) -> None:
        self.fetch(index, may_follow=False)
        if index in self.sharded:
            self.kept.add(index)

    def has_its_gradient(self, index: int) -> None:
        if index in self._in_backward and self._in_backward[index] == depth():
            self._release([index])

    def synchronize(self) -> None:
        for index in self._homes:
            self.fetch(index, may_follow=False)

    def hand_over(self) -> None:
        """Sends the copies, and takes over the values of those that were given other memory."""
        self.synchronize()
        for index in list(self._away):
            self._adopt(index)
        for index in (*self._homes, *sorted(self.kept)):
            parameter, home = self._parameters[index], self._homes.get(index)
            if (parameter.shape, parameter.dtype) != self._manifest.layouts[index]:
                raise UsageError(
                    f'"{self._manifest.names[index]}" has changed its shape or dtype. Convert a '
                    "model, as by amp.decorate, before wrapping it."
                )
            if home is None:
                values = parameter.detach().contiguous()
                self._native.write_weights(index, values.data_ptr())
            elif parameter.data_ptr() != home.data_ptr():
                write(home, parameter)
                self._arrive(index, home)

    def drop_copies(self) -> None:
        self.kept.clear()
        self._calls.clear()
        self._end_of_pass.armed = False
        self._release(self.sharded)

    def disown(self) -> None:
        """Drops what whole parameters were given other memory for."""
        self.synchronize()
        for index, home in self._homes.items():
            self._arrive(index, home)

    def guard(self) -> None:
        """Until a whole parameter is next used, its new values may be on their way."""
        for index in self._homes.keys() - self._away:
            self._leave(index)

    def follow_arena(self) -> None:
        for index in self._homes:
            self._homes[index] = in_arena(self._native, index, *self._manifest.layouts[index])
            if index not in self._away or index in self._unconfirmed:
                self._arrive(index, self._homes[index])

    def _follow(self, index: int) -> None:
        self._native.follow_weights(index, _job.stream())
        self._make_present(index)
        if not self._native.weights_are_whole():
            self._parameters[index].__class__ = self._classes[index][1]
            self._away.add(index)
            self._unconfirmed.add(index)

    def _make_present(self, index: int) -> None:
        """Gives a whole parameter its memory, unless it has that or other memory already."""
        if index in self._unconfirmed:
            self._unconfirmed.remove(index)
            self._away.remove(index)
            self._parameters[index].__class__ = self._classes[index][0]
        else:
            self._arrive(index, self._homes[index])

    def _version(self, index: int) -> object:
        return self._parameters[index].inplace_version, self._parameters[index].data_ptr()

    def _adopt(self, index: int) -> bool:
        """An operator gives memory to an output that has none. Returns whether one has, here."""
        parameter = self._parameters[index]
        if index in self._unconfirmed or not paddle.Tensor._is_initialized(parameter):
            return False
        parameter.__class__ = self._classes[index][0]
        self._away.discard(index)
        if index in self.sharded:
            self.kept.add(index)
        else:
            self._native.await_weights(index)
        return True

    def _arrive(self, index: int, values: Any) -> None:
        self._parameters[index].__class__ = self._classes[index][0]
        values._share_buffer_to(self._parameters[index])
        self._away.discard(index)
        self._unconfirmed.discard(index)

    def _leave(self, index: int) -> None:
        paddle.Tensor.get_tensor(self._parameters[index])._clear()
        self._parameters[index].__class__ = self._classes[index][1]
        self._away.add(index)

    def _gather(self, index: int, purpose: Purpose) -> None:
        values = paddle.empty(*self._manifest.layouts[index])
        self._native.read_weights(index, values.data_ptr(), purpose)
        self._arrive(index, values)

    def _release(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._in_backward.pop(index, None)
            if index not in self.kept:
                self._leave(index)

    def _begin_call(self, layer: Any, _: Any) -> None:
        self._calls.append(_Call(layer))
        for parameter in _borrowed(layer):
            if id(parameter) in self._manifest.indices:
                self.fetch(self._manifest.indices[id(parameter)])

    def _end_call(self, layer: Any, _: Any, outputs: Any) -> None:
        if not self._calls or self._calls[-1].layer is not layer:
            return  # An earlier hook has raised.
        versions = self._calls.pop().versions
        self.kept.update(i for i, v in versions.items() if self._version(i) != v)
        if versions and paddle.is_grad_enabled():
            tensors = [o for o in paddle.utils.flatten(outputs) if isinstance(o, paddle.Tensor)]
            if not tensors and outputs is not None:  # Nothing would announce its backward.
                self.kept.update(versions)
            for tensor in (t for t in tensors if not t.stop_gradient and not t.is_leaf):
                tensor.register_hook(functools.partial(self._before_backward, list(versions)))
        self._release(versions)

    def _before_backward(self, indices: list[int], _: Any) -> None:
        self._end_of_pass.arm()
        for index in reversed(indices):
            if index in self._away and not self._adopt(index):
                self._gather(index, Purpose.BACKWARD)
                self._in_backward[index] = depth()
