"""Connects autograd to the client: takes each gradient as it is made."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import paddle

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.paddle._manifest import DTYPES, Manifest
from shardkeep.paddle._passes import EndOfPass


def _call_if_alive(method: "weakref.WeakMethod[Any]", index: int) -> None:
    if (alive := method()) is not None:
        alive(index)


class Gradients:
    """Clearing reaches the workers in one piece, when the gradients are next used."""

    def __init__(
        self, native: _native.Model, manifest: Manifest, on_taken: Callable[[int], None]
    ) -> None:
        self._native = native
        self._manifest = manifest
        self._on_taken = on_taken
        self._trainable = [not parameter.stop_gradient for parameter in manifest.parameters]
        self._end_of_pass = EndOfPass(lambda: native.end_backward())
        self._taken: set[int] = set()  # Since each was last cleared.
        self._cleared: dict[int, bool] = {}  # Whether to zeros.
        self._spent: set[int] = set()  # The step has clipped them, where Paddle's clips copies.
        for index, parameter in enumerate(manifest.parameters):
            # A frozen parameter takes no hook, but keeps one for the day that it thaws.
            parameter.stop_gradient = False
            hook = functools.partial(_call_if_alive, weakref.WeakMethod(self._see), index)
            parameter._register_backward_hook(hook)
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
        self._spent.discard(index)
        self._taken.discard(index)

    def spend(self, indices: Iterable[int]) -> None:
        self._spent.update(indices)

    def collect(self) -> None:
        """Brings the workers up to date."""
        self._end_of_pass.armed = False  # A pass that has raised leaves it so.
        cleared, self._cleared = self._cleared, {}
        if zeroed := [index for index, zero in cleared.items() if zero]:
            self._native.zero_gradients(zeroed)
        if dropped := [index for index, zero in cleared.items() if not zero]:
            self._native.drop_gradients(dropped)
        for index, parameter in enumerate(self._manifest.parameters):
            if parameter.stop_gradient == self._trainable[index]:
                self._trainable[index] = not parameter.stop_gradient
                self._native.set_trainable(index, self._trainable[index])

    def check_unspent(self) -> None:
        if any(self._trainable[index] for index in self._spent):
            raise UsageError(
                "the last step's grad_clip has changed these gradients. Call clear_grad() after it."
            )

    def forget(self) -> None:
        """The workers have dropped all gradients."""
        self._cleared, self._spent, self._taken = {}, set(), set()

    def _see(self, index: int) -> None:
        if not self._end_of_pass.armed or self._cleared:
            self.collect()
            self.check_unspent()
            self._end_of_pass.arm()
        self._take(index)
        self._on_taken(index)

    def _take(self, index: int) -> None:
        parameter = self._manifest.parameters[index]
        gradient = paddle.Tensor._grad_ivar(parameter)
        if gradient is None:
            return
        if not gradient.is_dense():
            name = self._manifest.names[index]
            raise UsageError(f'the gradient of "{name}" is sparse. Only dense ones can be sharded.')
        values = gradient.detach().contiguous().reshape([-1])  # Keeps the memory.
        paddle.Tensor.clear_gradient(parameter, False)
        self._taken.add(index)
        self._native.add_gradient(index, values.data_ptr(), DTYPES[values.dtype], values)
