"""Moves parameters into the arena or to their owners, and fetches them when they are used."""

import functools
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy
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


def checksum(tensor: Any) -> int:
    return zlib.crc32(numpy.ascontiguousarray(tensor.numpy()).data)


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

    A parameter on a mesh is never absent, since Paddle's operators would abort the process.
    """

    def __init__(
        self, native: _native.Model, manifest: Manifest, sharded: Collection[int], owner: Owner
    ) -> None:
        self.sharded = sharded
        self.kept: set[int] = set()
        self.held: set[int] = set()  # An update of these waits for other optimizers.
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
        # These have the fingerprints of parameters that are known not to have been written since.
        self._unwritten: dict[int, object] = {}
        self._sent: dict[int, object] = {}  # They count as unwritten once the step has ended.
        self.for_child: dict[int, Any] = {}  # It has copies of the arena, during a fork.
        self._is_child = False
        classes = {kind: classes_for(kind, owner) for kind in {*map(type, self._parameters)}}
        self._classes = [classes[type(parameter)] for parameter in self._parameters]
        for index, parameter in enumerate(self._parameters):
            values = manifest.piece_of(index, parameter)
            if not values.size:
                parameter.__class__ = self._classes[index][0]
            elif index in sharded:
                native.write_weights(index, values.data_ptr())
                self._evict(index)
            else:
                self._views[index] = in_arena(native, index, *manifest.layouts[index])
                write(self._views[index], values)
                self._attach(index, self._views[index])
                self._unwritten[index] = self._fingerprint(index)

    def follow_layers(self, model: Any) -> None:
        for layer in model.sublayers(include_self=True):
            vars(layer)[_internals.PARAMETERS] = Fetching(_internals.parameters_of(layer))
            if self.sharded or _listed_parameters(layer):
                layer.register_forward_pre_hook(Inert(self._begin_call))
                layer.register_forward_post_hook(Inert(self._end_call), always_call=True)

    def fetch(self, index: int, may_follow: bool = True) -> None:
        if index in self._absent:
            self._commit_held()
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
        self._unwritten.pop(index, None)
        if index in self.sharded:
            self.kept.add(index)

    def values_of(self, index: int) -> Any:
        """Returns a parameter's values, without keeping a sharded one gathered."""
        if index not in self.sharded or index not in self._absent:
            return self._manifest.piece_of(index, self._parameters[index])
        return self._read(index, Purpose.OTHER)

    def _read(self, index: int, purpose: Purpose) -> Any:
        self.check_not_forked("gather its parent's sharded weights")
        values = paddle.empty(*self._manifest.layouts[index])
        self._native.read_weights(index, values.data_ptr(), purpose)
        return values

    def has_its_gradient(self, index: int) -> None:
        if index in self._in_backward and self._in_backward[index] == depth():
            self._release([index])

    def synchronize(self) -> None:
        if self._manifest.pieces and not self._is_child:
            self._native.synchronize()
        for index in self._views:
            self.fetch(index, may_follow=False)

    def send_changes(self, discarding: bool) -> tuple[list[int], dict[int, int]]:
        """Sends the kept copies, and moves parameters that got other memory back to the arena.

        Returns the unsharded parameters that may have been written, and a checksum of each sharded
        one that has changed.
        """
        self.synchronize()
        for index in list(self._absent):
            self._adopt(index)
        written, changed = [], {}
        for index in self._manifest.pieces or (*self._views, *sorted(self.kept)):
            values, view = self._parameters[index], self._views.get(index)
            if self._manifest.pieces and not (values := self.values_of(index)).size:
                continue
            if (values.shape, values.dtype) != self._manifest.layouts[index]:
                raise UsageError(
                    f'"{self._manifest.names[index]}" has changed its shape or dtype. Convert a '
                    "model, as by amp.decorate, before wrapping it."
                )
            fingerprint = self._fingerprint(index)
            is_suspect = self._unwritten.get(index) != fingerprint
            if view is None:
                values = values.detach().contiguous()
                if is_suspect and not discarding:
                    own = checksum(values)
                    if own != checksum(self._read(index, Purpose.OTHER)):
                        changed[index] = own
                self._native.write_weights(index, values.data_ptr())
                continue
            if values.data_ptr() != view.data_ptr():
                write(view, values)
                self._attach(index, view)
            if is_suspect:
                written.append(index)
                self._sent[index] = self._fingerprint(index)
        return written, changed

    def end_step(self) -> None:
        self.drop_copies()
        self._unwritten |= self._sent
        self._sent = {}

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
        for index in () if self._manifest.pieces else self._views.keys() - self._absent:
            self._evict(index)

    def follow_arena(self) -> None:
        for index in self._views:
            self._views[index] = in_arena(self._native, index, *self._manifest.layouts[index])
            if index not in self._absent or index in self._unconfirmed:
                self._attach(index, self._views[index])

    def before_fork(self) -> None:
        """Copies the arena in the parent, which may take its next step before the child runs."""
        self.for_child = {i: view.clone() for i, view in self._views.items() if not self._on_gpu}

    def after_fork(self) -> None:
        self._is_child = True
        while self.for_child:
            index, copy = self.for_child.popitem()
            if self._parameters[index].data_ptr() == self._views[index].data_ptr():
                self._attach(index, copy)
            self._views[index] = copy

    def check_not_forked(self, action: str) -> None:
        if self._is_child:
            raise UsageError(
                f"a forked process cannot {action}. Give it a copy.deepcopy of the model, made "
                "before the fork."
            )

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
        if index in self.held:
            raise UsageError(
                f'"{self._manifest.names[index]}" was written by a function while its update '
                "waited for another optimizer. Write it after the last optimizer's step."
            )
        self._unwritten.pop(index, None)
        parameter.__class__ = self._classes[index][0]
        self._absent.discard(index)
        if index in self.sharded:
            self.kept.add(index)
        else:
            self._native.await_weights(index)
        return True

    def _attach(self, index: int, values: Any) -> None:
        self._parameters[index].__class__ = self._classes[index][0]
        if (piece := self._manifest.pieces.get(index)) is None:
            _internals.share_memory(values, self._parameters[index])
        else:
            _internals.take_contents(self._parameters[index], piece.on_mesh(values))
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
        self._attach(index, self._read(index, purpose))
        self._unwritten[index] = self._fingerprint(index)

    def _commit_held(self) -> None:
        """Precedes a read, so that the end of the step does not come in the middle of it."""
        if self._native.holds_update:
            self._native.synchronize()

    def _release(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._in_backward.pop(index, None)
            if index not in self.kept:
                self._evict(index)

    def _begin_call(self, layer: Any, _: Any) -> None:
        self._commit_held()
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
        self._commit_held()
        self._end_of_pass.arm()
        for index in reversed(indices):
            if index in self._absent and not self._adopt(index):
                self._gather(index, Purpose.BACKWARD)
                self._in_backward[index] = depth()
