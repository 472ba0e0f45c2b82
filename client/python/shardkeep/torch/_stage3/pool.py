"""Allocates host memory for short-lived copies of weights.

From malloc they would leave holes between autograd's small allocations, until the heap had grown
by the whole model. A fresh mapping for each would cost more in page faults than the gather does.
"""

import collections
import contextlib
import mmap
import weakref
from collections.abc import Iterable

import torch

_SMALLEST = 2**17  # malloc does well below this many bytes.
_MOST_SPARE = 4  # A compiled block may use so many tensors of one size at once.


class Pool:
    """Keeps a few spare mappings of each size that recurs, as the sizes of repeated layers do."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._recurring = {size for size, count in collections.Counter(sizes).items() if count > 2}
        self._spare: dict[int, list[mmap.mmap]] = collections.defaultdict(list)

    def empty_like(self, layout: torch.Tensor) -> torch.Tensor:
        if layout.nbytes < _SMALLEST:
            return torch.empty_like(layout, device="cpu")
        spare = self._spare[layout.nbytes]
        mapping = spare.pop() if spare else _new_mapping(layout.nbytes)
        lent = memoryview(mapping)  # The tensor's storage holds it for as long as it lives.
        weakref.finalize(lent, self._keep, mapping).atexit = False
        flat = torch.frombuffer(lent, dtype=layout.dtype)
        return flat.as_strided(layout.shape, layout.stride()).data

    def _keep(self, mapping: mmap.mmap) -> None:
        if len(mapping) in self._recurring and len(self._spare[len(mapping)]) < _MOST_SPARE:
            self._spare[len(mapping)].append(mapping)


def _new_mapping(size: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # Huge pages are only a hint.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
