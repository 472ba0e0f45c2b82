"""Sends each gradient to the workers as soon as autograd has computed it."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from shardkeep import _native
from shardkeep.core.gradients import GradientLedger
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals
from shardkeep.paddle._manifest import DTYPES, Manifest
from shardkeep.paddle._passes import EndOfPass


def _call_if_alive(method: "weakref.WeakMethod[Any]", index: int) -> None:
    if (alive := method()) is not None:
        alive(index)


class Gradients:
    """Hooks the parameters. `clear_grad` reaches the workers in one call, at the next use."""

    def __init__(
        self, native: _native.Model, manifest: Manifest, on_taken: Callable[[int], None]
    ) -> None:
        self.ledger = GradientLedger(manifest.names)
        self._native = native
        self._manifest = manifest
        self._on_taken = on_taken
        self._trainable = [not parameter.stop_gradient for parameter in manifest.parameters]
        self._end_of_pass = EndOfPass(lambda: native.end_backward())
        self._taken: set[int] = set()  # These have a gradient in the workers.
        self._present = bytearray(len(manifest.parameters))  # That includes the zeroed ones.
        self._cleared: dict[int, bool] = {}  # True means zeroed, and False means dropped.
        self._clipped: set[int] = set()  # The step clipped these in place; Paddle clips copies.
        for index, parameter in enumerate(manifest.parameters):
            # A frozen parameter refuses a hook, but it needs one in case it is unfrozen later.
            parameter.stop_gradient = False
            hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._see), index)
            getattr(parameter, _internals.ADD_GRADIENT_HOOK)(hook)
            parameter.stop_gradient = not self._trainable[index]
            self._take(index)

    def check_none(self, index: int) -> None:
        if index in self._taken:
            raise UsageError(
                f'the gradient of "{self._manifest.names[index]}" is with the workers. Train all '
                "parameters with the one wrapped optimizer, clip with its grad_clip or "
                "clip_grad_norm_, and use register_hook to see this rank's gradient."
            )

    def clear(self, index: int, set_to_zero: bool) -> None:
        self._cleared[index] = set_to_zero and self._cleared.get(index, True)
        self._present[index] &= bool(set_to_zero)
        self.ledger.note_cleared(index)
        self._clipped.discard(index)
        self._taken.discard(index)

    def mark_clipped(self, indices: Iterable[int]) -> None:
        self._clipped.update(indices)

    def collect(self) -> None:
        """Tells the workers which gradients were cleared, and which parameters are frozen."""
        self._end_of_pass.armed = False  # A pass that has raised leaves this set.
        cleared, self._cleared = self._cleared, {}
        if zeroed := [index for index, zero in cleared.items() if zero]:
            self._native.zero_gradients(zeroed)
        if dropped := [index for index, zero in cleared.items() if not zero]:
            self._native.drop_gradients(dropped)
        for index, parameter in enumerate(self._manifest.parameters):
            if parameter.stop_gradient == self._trainable[index]:
                self._trainable[index] = not parameter.stop_gradient
                self._native.set_trainable(index, self._trainable[index])

    def check_not_clipped(self) -> None:
        if any(self._trainable[index] for index in self._clipped):
            raise UsageError(
                "the last step's grad_clip has changed these gradients. Call clear_grad() after it."
            )

    def record(self) -> bytes:
        return self.ledger.record(bytes(self._present))

    def restore(self, record: bytes, exact: bool) -> None:
        """Gives every gradient its recorded state, once the workers have dropped them all."""
        present = self.ledger.restore(record, exact)
        self._cleared, self._clipped, self._taken = {}, set(), set(self.ledger.lost)
        self._present = bytearray(len(self._present))
        for index in present:
            self._present[index] = True
        if present:
            self._native.create_zero_gradients(present)

    def _see(self, index: int) -> None:
        if not self._end_of_pass.armed or self._cleared:
            self.collect()
            self.check_not_clipped()
            self.ledger.note_pass()
            self._end_of_pass.arm()
        self._take(index)
        self._on_taken(index)

    def _take(self, index: int) -> None:
        parameter = self._manifest.parameters[index]
        gradient = _internals.gradient_of(parameter)
        if gradient is None:
            return
        if not gradient.is_dense():
            name = self._manifest.names[index]
            raise UsageError(f'the gradient of "{name}" is sparse. Only dense ones can be sharded.')
        values = gradient.detach().contiguous().reshape([-1])  # This keeps the memory alive.
        paddle.Tensor.clear_gradient(parameter, False)
        self._taken.add(index)
        self._present[index] = True
        self._native.add_gradient(index, values.data_ptr(), DTYPES[values.dtype], values)
