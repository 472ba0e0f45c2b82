"""Gives a forked child the weights as of the fork, although the arena is shared memory.

The parent makes the copy, since it may take its next step before the child has run at all.
"""

import torch

from shardkeep.torch._runtime.checksums import bits_of
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._weights.arena import CAN_MOVE, Weights, move_memory


class ForkCopies:
    def __init__(self, manifest: Manifest, weights: Weights) -> None:
        self._parameters = manifest.pieces
        self._views = weights.views if weights.device.type == "cpu" else {}
        self._copies: dict[int, torch.Tensor] = {}

    def make(self) -> None:
        """A loader forks several workers in a row, which then share one copy."""
        for index, view in self._views.items():
            copy = self._copies.get(index)
            if copy is None or not torch.equal(bits_of(copy), bits_of(view)):
                self._copies[index] = view.clone()

    def drop(self) -> None:
        self._copies.clear()

    def adopt(self) -> None:
        """Runs in the child."""
        while self._copies:
            index, copy = self._copies.popitem()
            view = self._views[index]
            if CAN_MOVE:
                move_memory(view, copy.untyped_storage())
            elif self._parameters[index].is_set_to(view):
                self._parameters[index].data = copy
