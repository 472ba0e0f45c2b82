"""Sends each gradient to the workers as soon as autograd has computed it, and serves `.grad`."""

import functools
import math
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import paddle

from shardkeep import _native
from shardkeep._native import Statistic
from shardkeep.core.gradients import GradientLedger
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._job import DTYPES
from shardkeep.paddle._manifest import Manifest
from shardkeep.paddle._passes import EndOfPass
from shardkeep.paddle._weights import checksum, write


def _call_if_alive(method: "weakref.WeakMethod[Any]", index: int) -> None:
    if (alive := method()) is not None:
        alive(index)


class _Copy:
    """Holds a gathered gradient that the script has been given, and may change in place."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self.is_stale = False  # The workers' gradient may have changed since it was gathered.
        self.accept()

    def accept(self) -> None:
        """Takes the present values for unchanged."""
        self.checksum, self._version = checksum(self.values), self.values.inplace_version

    def has_changed(self) -> bool:
        # Some writes raise no version, but only the version shows a write to stale NaNs.
        written = self.is_stale and self.values.inplace_version != self._version
        return written or checksum(self.values) != self.checksum

    def fill(self, value: float) -> None:
        write(self.values, paddle.full_like(self.values, value))
        self.accept()


class Gradients:
    """Hooks the parameters, and keeps the workers' gradients as the script has left them.

    `.grad` is a gathered copy of the average. The script's clearing, edits and assignments reach
    the workers together, in `collect`, at the next use of the gradients.
    """

    def __init__(
        self, native: _native.Model, manifest: Manifest, on_taken: Callable[[int], None]
    ) -> None:
        self.ledger = GradientLedger(manifest.names)
        # An update of these waits for other optimizers, and any change must wait with it.
        self.held: set[int] = set()
        self._native = native
        self._manifest = manifest
        self._on_taken = on_taken
        self._trainable = [not parameter.stop_gradient for parameter in manifest.parameters]
        self._end_of_pass = EndOfPass(lambda: native.end_backward())
        self._present = bytearray(len(manifest.parameters))  # That includes the zeroed ones.
        self._empty = {i for i, piece in manifest.pieces.items() if 0 in piece.shape}
        self._cleared: dict[int, bool] = {}  # True means zeroed, and False means dropped.
        self._assigned: dict[int, Any] = {}
        self._copies: dict[int, _Copy] = {}
        # No pass has run since these were cleared, so a read need not ask the other ranks.
        self._idle = set(range(len(manifest.parameters)))
        self._zeroed: set[int] = set()  # This rank has added nothing since it zeroed these.
        self._refilled: set[int] = set()  # The script has written to these after zeroing them.
        self._clipped: set[int] = set()  # The step clipped these in place; Paddle clips copies.
        # Paddle garbles an exception from a hook, so this waits for the next use of a gradient.
        self._problem: str | None = None
        for index, parameter in enumerate(manifest.parameters):
            # A frozen parameter refuses a hook, but it needs one in case it is unfrozen later.
            parameter.stop_gradient = False
            hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._see), index)
            getattr(parameter, _internals.ADD_GRADIENT_HOOK)(hook)
            parameter.stop_gradient = not self._trainable[index]
            self._take(index)

    # ---- `.grad`

    def read(self, index: int) -> Any:
        self.check_not_clipped([index])
        if index in self._assigned:
            self.prepare([index])
        copy = self._copies.get(index)
        if copy is None and not self._exists(index):
            return None
        if copy is None or copy.is_stale:
            copy = self._gather(index)
        self._raise_problem()
        if (piece := self._manifest.pieces.get(index)) is not None:
            return piece.on_mesh(copy.values)
        alias = paddle.Tensor()  # As in Paddle, each read gives a new object for the same tensor.
        _internals.take_contents(alias, copy.values)
        return alias

    def assign(self, index: int, gradient: Any) -> None:
        """Replaces this rank's gradient, which is averaged like one from backward."""
        parameter = self._manifest.parameters[index]
        layout = (gradient.shape, gradient.dtype) if isinstance(gradient, paddle.Tensor) else None
        if layout != (parameter.shape, parameter.dtype):
            raise UsageError(
                f'the gradient of "{self._manifest.names[index]}" must be None, or a tensor of '
                f"{parameter.dtype} with the shape {list(parameter.shape)}."
            )
        values, copy = self._manifest.piece_of(index, gradient), self._copies.get(index)
        if copy is None:
            self._assigned[index] = values.clone()
        elif not values.size or values.data_ptr() != copy.values.data_ptr():
            write(copy.values, values)
            self._assigned[index] = copy.values
        else:
            return  # This is the end of `p.grad *= 2`, which is an edit in place.
        self._cleared[index] = False
        self._present[index] = True
        self._clipped.discard(index)
        self.ledger.lost.discard(index)

    def clear(self, index: int, set_to_zero: bool) -> None:
        was_assigned = self._assigned.pop(index, None) is not None
        if (copy := self._copies.pop(index, None)) is not None and set_to_zero:
            copy.fill(0)
        if was_assigned and set_to_zero:
            shape, dtype = self._manifest.layouts[index]
            self._assigned[index] = paddle.zeros(shape, dtype)
        self._cleared[index] = set_to_zero and self._cleared.get(index, True)
        self._present[index] &= bool(set_to_zero)
        self.ledger.note_cleared(index)
        self._idle.add(index)
        self._clipped.discard(index)
        self._refilled.discard(index)
        if set_to_zero and self._present[index]:
            self._zeroed.add(index)
        else:
            self._zeroed.discard(index)

    def _exists(self, index: int) -> bool:
        if self._present[index] or index in self._idle or not self._trainable[index]:
            return bool(self._present[index])
        return index in self._native.tensors_with_gradients()

    def _gather(self, index: int) -> _Copy:
        shape, dtype = self._manifest.layouts[index]
        values = paddle.zeros(shape, paddle.float32)  # After a fault, the read leaves it so.
        if index not in self._idle and values.size:
            self._native.read_gradient(index, values.data_ptr())
        if (copy := self._copies.get(index)) is None:
            copy = self._copies[index] = _Copy(values.astype(dtype))
        else:
            self._check_unchanged(index, copy)
            write(copy.values, values.astype(dtype))
            copy.accept()
            copy.is_stale = False
        return copy

    def _check_unchanged(self, index: int, copy: _Copy) -> None:
        if copy.is_stale and copy.has_changed():
            copy.accept()
            self._note_problem(
                index,
                "was changed through a tensor from before the last backward pass or assignment. "
                "Read .grad again after those.",
            )

    def _note_problem(self, index: int, text: str) -> None:
        self._problem = self._problem or f'the gradient of "{self._manifest.names[index]}" {text}'

    def _raise_problem(self) -> None:
        problem, self._problem = self._problem, None
        if problem is not None:
            raise UsageError(problem)

    # ---- Norms and scaling, which gather nothing new. `prepare` must come first.

    def prepare(self, indices: Collection[int]) -> None:
        """Brings the workers up to date, for a use of these gradients."""
        if not self.held.isdisjoint(indices):
            self._native.synchronize()  # Any read commits the update that was held back.
        self.collect()
        self._raise_problem()
        self.check_not_clipped(indices)

    def norms(self, indices: Sequence[int], order: float) -> list[float]:
        """Returns each gradient's norm, of the order 0, 1, 2 or infinity."""

        def convert(index: int, norm: float) -> float:
            if order == 2 or not 0 < norm < math.inf:
                return norm
            statistic = functools.partial(self._native.gradient_statistic, index)
            if order == math.inf:
                return max(statistic(Statistic.MAX), -statistic(Statistic.MIN))
            return statistic(Statistic.MAGNITUDES if order == 1 else Statistic.NONZEROS)

        return list(map(convert, indices, self._native.gradient_norms(indices)))

    def scale(self, indices: Sequence[int], factor: float) -> None:
        if factor != 1:
            self._native.scale_gradients(indices, factor)
            self._refresh(indices)

    def clamp(self, indices: Sequence[int], low: float, high: float) -> None:
        self._native.clamp_gradients(indices, low, high)
        self._refresh(indices)

    def _refresh(self, indices: Iterable[int]) -> None:
        for index in sorted(self._copies.keys() & indices) if self._copies else ():
            self._gather(index)

    def mark_clipped(self, indices: Iterable[int]) -> None:
        """Precedes a clipping that the script's copies must not show."""
        for index in indices:
            self._clipped.add(index)
            self._copies.pop(index, None)

    def check_not_clipped(self, indices: Iterable[int]) -> None:
        for index in sorted(self._clipped.intersection(indices)) if self._clipped else ():
            if self._trainable[index]:
                raise UsageError(
                    "the last step's grad_clip has changed the gradient of "
                    f'"{self._manifest.names[index]}". Read it before the step, and call '
                    "clear_grad() after it."
                )

    # ---- Keeping the workers up to date

    def collect(self) -> None:
        """Tells the workers what the script has done to the gradients, and what it has frozen."""
        self._end_of_pass.armed = False  # A pass that has raised leaves this set.
        cleared, self._cleared = self._cleared, {}
        for index in self.held.intersection(cleared):
            self._cleared[index] = cleared.pop(index)
        if zeroed := [index for index, zero in cleared.items() if zero]:
            self._native.zero_gradients(zeroed)
        if dropped := [index for index, zero in cleared.items() if not zero]:
            self._native.drop_gradients(dropped)
        for index, parameter in enumerate(self._manifest.parameters):
            if parameter.stop_gradient == self._trainable[index]:
                self._trainable[index] = not parameter.stop_gradient
                self._native.set_trainable(index, self._trainable[index])
        self._send_edits()
        self._send_assigned()

    def _send_edits(self) -> None:
        for index in sorted(self._copies.keys() - self._assigned.keys() - self.held):
            copy = self._copies[index]
            self._check_unchanged(index, copy)
            if (copy.values.shape, copy.values.dtype) != self._manifest.layouts[index]:
                del self._copies[index]
                self._note_problem(index, "was given another shape or dtype. Change a clone of it.")
            elif not copy.is_stale and copy.has_changed():
                copy.accept()
                values = copy.values.astype(paddle.float32).contiguous()
                self._native.write_gradient(index, values.data_ptr(), copy.checksum)
                self._note_written(index, values)

    def _send_assigned(self) -> None:
        indices = sorted(self._assigned.keys() - self.held, reverse=True)  # As backward goes.
        for index in indices:
            values = self._assigned.pop(index).clone()
            self._add(index, values)
            self._note_written(index, values)
            if (copy := self._copies.get(index)) is not None:
                copy.accept()
                copy.is_stale = True
        if indices:
            self._native.end_backward()

    def _note_written(self, index: int, values: Any) -> None:
        self._idle.discard(index)
        self.ledger.note_pass()
        if index in self._zeroed and values.size and values.astype(paddle.bool).any():
            self._refilled.add(index)

    def note_step(self, indices: Sequence[int]) -> None:
        """Takes note of an update, before which another rank may have added to any gradient."""
        self.ledger.note_pass()
        self._zeroed.difference_update(indices)
        # An empty piece counts its updates too, so that all ranks' state dicts have the same keys.
        if empty := [i for i in sorted(self._empty.intersection(indices)) if self._present[i]]:
            self._native.create_zero_gradients(empty)

    def record(self, several_optimizers: bool) -> bytes:
        # One optimizer's gradients stay zero through the passes and the step of another.
        for index in self._zeroed - self._refilled if several_optimizers else ():
            self.ledger.note_cleared(index)
        return self.ledger.record(bytes(self._present))

    def restore(self, record: bytes, exact: bool) -> None:
        """Gives every gradient its recorded state, once the workers have dropped them all."""
        present = self.ledger.restore(record, exact)
        self._cleared, self._assigned, self._copies = {}, {}, {}
        self._clipped, self._refilled = set(), set()
        self._idle, self._zeroed = set(range(len(self._present))), {*present} - self.ledger.lost
        self._present = bytearray(len(self._present))
        for index in present:
            self._present[index] = True
        if present:
            self._native.create_zero_gradients(present)

    # ---- Backward

    def _see(self, index: int) -> None:
        if not self._end_of_pass.armed or self._cleared:
            self._begin_pass()
        if index in self._refilled:
            self._refilled.remove(index)
            self._note_problem(
                index,
                "was written between clear_grad() and backward, where Paddle would discard the "
                "values. Write it after backward, or clear it with set_to_zero=False.",
            )
        if (copy := self._copies.get(index)) is not None:
            copy.fill(math.nan)  # Paddle's would follow the sum, which is not known yet.
        self._take(index)
        self._on_taken(index)

    def _begin_pass(self) -> None:
        if self.held:
            self._native.synchronize()  # Any read commits the update that was held back.
        self.collect()
        self.ledger.note_pass()
        # In Paddle too, a gradient that was read while it was zero stays so.
        self._copies = {i: copy for i, copy in self._copies.items() if i not in self._idle}
        for copy in self._copies.values():
            copy.accept()
            copy.is_stale = True
        self._idle.clear()
        self._end_of_pass.arm()

    def _take(self, index: int) -> None:
        parameter = self._manifest.parameters[index]
        gradient = _internals.gradient_of(parameter)
        if gradient is None:
            return
        if not gradient.is_dense() and not gradient.is_dist():
            self._note_problem(index, "is sparse. Only dense ones can be sharded.")
            paddle.Tensor.clear_gradient(parameter, False)
            return
        values = self._manifest.piece_of(index, gradient).reshape([-1])  # It keeps the memory.
        paddle.Tensor.clear_gradient(parameter, False)
        self._present[index] = True
        self._idle.discard(index)
        self._zeroed.discard(index)
        self._add(index, values)

    def _add(self, index: int, values: Any) -> None:
        if index not in self._empty:
            self._native.add_gradient(index, values.data_ptr(), DTYPES[values.dtype], values)
