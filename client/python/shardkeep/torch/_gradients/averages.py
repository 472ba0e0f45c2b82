"""Reads and changes the averaged gradients that the workers hold."""

import contextlib
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from shardkeep import _native
from shardkeep._native import Statistic
from shardkeep.core.keeping import IGNORING
from shardkeep.torch._meshes.dtensors import dtensor_like, local_of
from shardkeep.torch._runtime.checksums import checksum
from shardkeep.torch._runtime.stream import ModelStream


class Derived(Protocol):
    """A tensor that is computed from a gradient only when it is needed."""

    tensor_index: int

    def gathered(self) -> torch.Tensor: ...


class Averages:
    """Passes all accesses to the workers, but first settles whatever depends on the old values."""

    def __init__(
        self, native: _native.Model, parameters: Sequence[torch.Tensor], stream: ModelStream
    ) -> None:
        self.native = native
        self.has_parts = native.parts() > 1  # Other ranks hold other tensors of the model.
        self.device = stream.device
        # An update of these waits for other optimizers, and their gradients must wait with it.
        self.held: set[int] = set()
        self.unsent_zeros: set[int] = set()
        self.retracted_norm = 0.0  # That of the largest contribution that `retract` has subtracted.
        self._parameters = parameters
        self._stream = stream
        self._derived: weakref.WeakValueDictionary[int, Derived] = weakref.WeakValueDictionary()
        self._has_derived = False  # It spares most scripts the slow look at a weak dictionary.
        # The latest gathered gradient is kept, and so is any other for as long as it is in use.
        self._gathered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._latest: torch.Tensor | None = None

    @property
    def is_in_use(self) -> bool:
        """Returns whether anything has been read that a change would concern."""
        return self._latest is not None or (self._has_derived and len(self._derived) > 0)

    def norms(self, indices: Sequence[int]) -> list[float]:
        self._before_read(indices)
        return self.native.gradient_norms(indices)

    def statistic(self, index: int, statistic: Statistic) -> float:
        self._before_read([index])
        return self.native.gradient_statistic(index, statistic)

    def read(self, index: int, dtype: torch.dtype) -> torch.Tensor:
        """Returns a whole gradient. A caller that changes it must pass it to `write`."""
        self._before_read([index])
        values: torch.Tensor | None = self._gathered.get(index)
        if values is None:
            # The copy may still be in use after inference mode has ended.
            inferring = torch.is_inference_mode_enabled()
            with torch.inference_mode(False) if inferring else contextlib.nullcontext():
                piece, _ = self._fetch(index, self.native.read_gradient)
                if self.native.state() in IGNORING:
                    piece.zero_()
                values = dtensor_like(self._parameters[index], piece.to(dtype))
            self._gathered[index] = values
        self._latest = values
        return values

    def write(self, index: int, values: torch.Tensor) -> None:
        self.before_change([index])
        piece = local_of(values).float()
        # The checksum waits for the values, and the call returns only once they have been copied.
        self.native.write_gradient(index, piece.data_ptr(), checksum(piece))
        self._gathered[index] = self._latest = values

    def scale(self, indices: Sequence[int], factor: float) -> None:
        self.before_change(indices)
        self.native.scale_gradients(indices, factor)

    def clamp(self, index: int, low: float, high: float) -> None:
        self.before_change([index])
        self.native.clamp_gradients([index], low, high)

    def retract(self, indices: Sequence[int]) -> bool:
        """Takes this rank's contributions out of the sums, if the other ranks are keeping theirs.

        Returns False if they are not, or if that is no longer possible.
        """
        if not self.native.clears_alone():
            return False
        negatives = {}
        for index in indices:
            values, is_complete = self._fetch(index, self.native.read_contribution)
            if not is_complete:
                return False
            if values.any():
                negatives[index] = values.neg_()
        # Reading the norms waits for the values, so any stream may use them afterwards.
        norms = (torch.linalg.vector_norm(values).item() for values in negatives.values())
        self.retracted_norm = max(self.retracted_norm, math.hypot(*norms))
        for index, values in negatives.items():
            self.native.add_gradient(index, values.data_ptr(), _native.DType.FLOAT32, values)
        self.native.end_backward()
        return True

    def note_derived(self, derived: Derived) -> None:
        self._derived[id(derived)] = derived
        self._has_derived = True

    def before_change(self, indices: Collection[int]) -> None:
        if self.held and not self.held.isdisjoint(indices):
            self.native.synchronize()  # Any read commits the update.
        self.send_zeros()
        self.let_go(indices)

    def let_go(self, indices: Collection[int] | None = None) -> None:
        """Makes all that was read of these gradients, or of all, independent of what follows."""
        self.compute_derived(indices)
        if self._gathered:
            self._latest = None
            for index in list(self._gathered) if indices is None else indices:
                self._gathered.pop(index, None)

    def compute_derived(self, indices: Collection[int] | None) -> None:
        for key, derived in list(self._derived.items()) if self._derived else ():
            if indices is None or derived.tensor_index in indices:
                self._derived.pop(key, None)
                derived.gathered()

    def send_zeros(self, whole_batch: bool = False) -> bool:
        """With `whole_batch`, they may be this rank's alone. Returns whether they were."""
        if self.unsent_zeros and (zeros := sorted(self.unsent_zeros - self.held)):
            self.unsent_zeros.difference_update(zeros)
            if whole_batch and self.retract(zeros):
                return True
            self.native.zero_gradients(zeros)
        return False

    def _before_read(self, indices: Collection[int]) -> None:
        if not self.unsent_zeros.isdisjoint(indices):
            self.before_change(indices)

    def _fetch(self, index: int, read: Callable[[int, int], Any]) -> tuple[torch.Tensor, Any]:
        """Returns a new tensor that `read` has filled, and what that has returned."""
        piece = local_of(self._parameters[index])
        layout = torch.empty_strided(
            piece.shape, piece.stride(), dtype=torch.float32, device="meta"
        )
        values = self._stream.empty_like(layout)
        outcome = read(index, values.data_ptr())
        self._stream.share_with_current(values)
        return values, outcome
