"""Chooses each step's samples, in a way that no world size or library version changes."""

import hashlib
import struct
import weakref
from dataclasses import dataclass

from shardkeep.errors import UsageError

_ROUNDS = 6
_MASK = 2**64 - 1


@dataclass
class Position:
    """Records where the loop over `steps()` is."""

    step: int | None = None  # It is None outside such a loop.
    turn: int = -1  # It counts this process's iterations, including repeated ones.


POSITION = Position()
# For each model that is split over a mesh, this holds this rank's position among the ranks that get
# different samples, and their number. The model that was wrapped last decides.
DATA_SHARES: "weakref.WeakKeyDictionary[object, tuple[int, int]]" = weakref.WeakKeyDictionary()


class Shuffle:
    """Shuffles one epoch's `size` samples with a Feistel network, which needs no table."""

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self._size = size
        self._bits = max(((size - 1).bit_length() + 1) // 2, 2)
        digest = hashlib.blake2b(f"{seed} {epoch}".encode(), digest_size=8 * _ROUNDS).digest()
        self._keys = struct.unpack(f"<{_ROUNDS}Q", digest)

    def __getitem__(self, index: int) -> int:
        bits, low = self._bits, (1 << self._bits) - 1
        while True:
            left, right = index >> bits, index & low
            for key in self._keys:
                mixed = (right ^ key) * 0x9E3779B97F4A7C15 & _MASK
                mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93 & _MASK
                left, right = right, left ^ mixed >> 64 - bits
            index = left << bits | right
            if index < self._size:  # Otherwise it is permuted again, until it is in range.
                return index


def share_of(global_batch: int, rank: int, world_size: int) -> range:
    """Returns the positions in the global batch that belong to a rank."""
    if global_batch < world_size:
        raise UsageError(
            f"global_batch is {global_batch}, but each of {world_size} ranks needs a sample."
        )
    return range(global_batch * rank // world_size, global_batch * (rank + 1) // world_size)


def samples_at(first: int, places: range, size: int, seed: int | None) -> list[int]:
    """Returns samples `first + place` of an endless run of epochs. Only a seed shuffles them."""
    if size < 1 or first < 0:
        raise UsageError("size must be at least 1, and step must not be negative.")
    located = [divmod(first + place, size) for place in places]
    if seed is None:
        return [index for _, index in located]
    orders = {epoch: Shuffle(size, seed, epoch) for epoch in {epoch for epoch, _ in located}}
    return [orders[epoch][index] for epoch, index in located]
