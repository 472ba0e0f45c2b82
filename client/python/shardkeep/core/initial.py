"""Gives a restarted trainer the weights and buffers that wrapping gave the first one."""

from collections.abc import Callable, Mapping
from typing import Any

from shardkeep.packing import pack, unpack
from shardkeep.session import BYTES_OF_A_COLLECTIVE, session

# Every worker keeps this much for as long as the job runs, in its log of the job's collectives.
_MOST_BYTES = 4 << 20
_BYTES_OF_A_HEADER = 256
_used = [0]  # The models that this process has wrapped have taken so much of that.


def share_initial_values(
    restarted: bool,
    weights: Mapping[str, int],
    buffers: Mapping[str, int],
    read: Callable[[str], Any],
) -> dict[str, Any]:
    """Returns the first rank's initial values to a `restarted` trainer, by name.

    All ranks of the job call this once for each model, with the size of each tensor in bytes.
    Weights that are too large to keep are left out, and a restarted trainer then starts from those
    that it has built itself.
    """
    limit = min(_MOST_BYTES, BYTES_OF_A_COLLECTIVE // session().world_size)
    values: dict[str, Any] = {}
    for sizes in (buffers, weights) if session().rank == 0 and not restarted else ():
        size = sum(sizes.values()) + _BYTES_OF_A_HEADER * len(sizes)
        if _used[0] + size <= limit:
            values |= {name: read(name) for name in sizes}
            _used[0] += size
    first = session().all_gather(pack(values) if values else b"", False)[0]
    return dict(unpack(first)) if first and restarted else {}
