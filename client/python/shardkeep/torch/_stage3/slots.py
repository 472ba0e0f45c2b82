"""Lends sharded parameters straight from the arena's fetch slots, so that nothing is copied."""

from collections.abc import Mapping

import torch

from shardkeep import _native
from shardkeep._native import Purpose


class Slots:
    """A tensor that has been lent may be read until the next read of the model's weights."""

    def __init__(self, native: _native.Model, layouts: Mapping[int, torch.Tensor]) -> None:
        self._native = native
        self._layouts = layouts
        self._purpose: Purpose | None = None
        self._lent: set[int] = set()  # These have been lent in the present pass.
        self._views: dict[tuple[int, int], torch.Tensor] = {}  # By parameter and address.

    def follow_arena(self) -> None:
        self._views.clear()

    def end_pass(self) -> None:
        self._purpose = None

    def lend(self, indices: list[int], purpose: Purpose) -> list[torch.Tensor]:
        """Returns nothing unless the parameters lie in one bucket, and are new to this pass.

        A layer that runs in a loop is better copied, since its bucket could be fetched every time.
        """
        if purpose is not self._purpose:
            self._purpose = purpose
            self._lent.clear()
        if not self._lent.isdisjoint(indices):
            return []
        self._lent.update(indices)
        views = []
        for key in zip(indices, self._native.lend_weights(indices, purpose), strict=False):
            if (view := self._views.get(key)) is None:
                view = self._views[key] = self._view(*key)
            views.append(view)
        return views

    def _view(self, index: int, address: int) -> torch.Tensor:
        layout = self._layouts[index]
        with torch.inference_mode(False):  # It is used again after inference mode has ended.
            flat = torch.utils.dlpack.from_dlpack(self._native.arena_at(address, layout.nbytes))
            return flat.view(layout.dtype).as_strided(layout.shape, layout.stride()).data
