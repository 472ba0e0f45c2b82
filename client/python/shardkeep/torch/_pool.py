"""Host memory for short-lived copies of weights.

From malloc they would leave holes between autograd's small allocations, until the heap had grown
by the whole model. A fresh mapping for each would cost more in page faults than the gather does.
"""

import contextlib
import mmap
import weakref

import torch

_SMALLEST = 2**17  # Below it, malloc does well.


class Pool:
    """Keeps the mappings that were last let go of, up to `room` bytes."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._spare: list[mmap.mmap] = []

    def empty_like(self, layout: torch.Tensor) -> torch.Tensor:
        if layout.nbytes < _SMALLEST:
            return torch.empty_like(layout, device="cpu")
        mapping = self._take(layout.nbytes)
        lent = memoryview(mapping)  # The tensor's storage holds it for as long as it lives.
        weakref.finalize(lent, self._keep, mapping).atexit = False
        flat = torch.frombuffer(lent, dtype=layout.dtype)
        return flat.as_strided(layout.shape, layout.stride()).data

    def _take(self, size: int) -> mmap.mmap:
        for mapping in reversed(self._spare):
            if len(mapping) == size:
                self._spare.remove(mapping)
                return mapping
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # Only a hint.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return mapping

    def _keep(self, mapping: mmap.mmap) -> None:
        if len(mapping) <= self._room:
            self._spare.append(mapping)
        while sum(map(len, self._spare)) > self._room:
            del self._spare[0]
