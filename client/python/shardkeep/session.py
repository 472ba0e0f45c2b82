"""This process's one attachment to a worker: a daemon's, or else one that it embeds."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass

from shardkeep import _native
from shardkeep.errors import UsageError

_attached: list[_native.Session] = []


@dataclass(frozen=True)
class Framework:
    """What an embedded worker needs to know of the framework around it."""

    # "cpu" or "cuda", unless $SHARDKEEP_DEVICE says.
    default_device: Callable[[], str]
    # Takes rank 0's text, which is empty on other ranks, and returns it on all.
    share: Callable[[str], str]


def attach(framework: Framework) -> _native.Session:
    """Attaches on first use, and says goodbye when the process exits."""
    if not _attached:
        daemon = os.environ.get("SHARDKEEP_WORKER")
        _attached.append(_native.Session.connect() if daemon else _embed(framework))
        atexit.register(_attached[0].close)
    return _attached[0]


def session() -> _native.Session:
    """Returns the attachment that an adapter has made."""
    return _attached[0]


def place_in_job() -> tuple[int, int]:
    """Returns the rank and the world size, from the session or else from torchrun's variables."""
    if _attached:
        return _attached[0].rank, _attached[0].world_size
    rank, size = os.environ.get("RANK") or "0", os.environ.get("WORLD_SIZE") or "1"
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size) < 2**31):
        raise UsageError(
            f"RANK is {rank} and WORLD_SIZE is {size}. Set both as torchrun does, or neither."
        )
    return int(rank), int(size)


def _embed(framework: Framework) -> _native.Session:
    rank, size = place_in_job()
    one_host = os.environ.get("LOCAL_WORLD_SIZE", "1" if size == 1 else "") == str(size)
    return _native.Session.embed(
        rank,
        size,
        os.environ.get("SHARDKEEP_JOB") or "embedded",
        os.environ.get("SHARDKEEP_DEVICE") or framework.default_device(),
        os.environ.get("SHARDKEEP_COORDINATOR", ""),
        "127.0.0.1" if one_host else os.environ.get("MASTER_ADDR", "127.0.0.1"),
        framework.share,
    )
