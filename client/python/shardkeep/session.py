"""Connects this process to its one worker, which is either a daemon or embedded."""

import atexit
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shardkeep import _native
from shardkeep.errors import ShardkeepError, StepAborted, UsageError

# srun and mpirun set these variables to the number of processes that they have started.
_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


@dataclass(frozen=True)
class Framework:
    """Holds the callbacks by which an embedded worker uses the framework around it."""

    # Returns the rank and the world size of the framework's process group, if it has one.
    place: Callable[[], tuple[int, int] | None]
    # Returns "cpu" or "cuda", and a GPU's index, where -1 stands for the local rank.
    default_device: Callable[[], tuple[str, int]]
    # Takes the rank, the world size and rank 0's text, and returns that text on all ranks.
    share: Callable[[int, int, str], str]
    # Ends the framework's own connections, so that no rank waits for this one in its collectives.
    disconnect: Callable[[], None]
    # Frees the device memory that the framework has cached. It is called on another thread.
    release_memory: Callable[[], None] = lambda: None


_attached: list[_native.Session] = []
_embedded_in: list[Framework] = []
_releasers: set[Callable[[], None]] = set()


def attach(framework: Framework) -> _native.Session:
    """Attaches to the worker on first use, and detaches when the process exits."""
    daemon = os.environ.get("SHARDKEEP_WORKER")
    place = None if daemon or os.environ.get("RANK") else framework.place()
    _releasers.add(framework.release_memory)
    if not _attached:
        _attached.append(_native.Session.connect() if daemon else _embed(framework, place))
        atexit.register(_detach)
    if place not in (None, place_in_job()):
        raise UsageError(
            f"this process has joined its job alone, but its process group is of {place[1]}. "
            "Make the process group before the first call to Shardkeep, or set RANK and WORLD_SIZE."
        )
    return _attached[0]


def has_crashed() -> bool:
    """Returns whether the script has ended with an exception that a restart might get past."""
    error = getattr(sys, "last_value", None)
    own = isinstance(error, ShardkeepError) and not isinstance(error, StepAborted)
    return error is not None and not own


def _detach() -> None:
    if has_crashed():
        _attached[0].abandon()
    else:
        _attached[0].close()


def timeout_seconds() -> float:
    """Returns how long a rank waits for the others."""
    return float(os.environ.get("SHARDKEEP_TIMEOUT") or 1800)


def notify(text: str) -> None:
    """Writes a message for the user, which no filter of warnings can hide."""
    sys.stderr.write(f"shardkeep: {text}\n")
    sys.stderr.flush()


def session() -> _native.Session:
    """Returns the session with the worker, which an adapter must have attached."""
    if not _attached:
        raise UsageError("this process is not a trainer, or has not called init().")
    return _attached[0]


def place_in_job() -> tuple[int, int]:
    """Returns the rank and the world size, from the session or else from torchrun's variables."""
    if _attached:
        return _attached[0].rank, _attached[0].world_size
    for name in () if os.environ.get("RANK") else _OTHER_LAUNCHERS:
        if os.environ.get(name, "1") != "1":
            raise UsageError(
                f"{name} is {os.environ[name]}, but RANK is not set, so each process would train "
                "alone. Set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT."
            )
    rank, size = os.environ.get("RANK") or "0", os.environ.get("WORLD_SIZE") or "1"
    if not (rank.isdecimal() and size.isdecimal() and int(rank) < int(size) < 2**31):
        raise UsageError(
            f"RANK is {rank} and WORLD_SIZE is {size}. Set both as torchrun does, or neither."
        )
    return int(rank), int(size)


def keep_serving() -> bool:
    """Tells an embedded worker whether to go on serving its peers after the script has ended."""
    if hasattr(sys, "last_value"):  # The script has ended with an exception.
        return False
    while _embedded_in:
        _embedded_in.pop().disconnect()
    return True


def release_memory() -> None:
    """Frees the frameworks' caches. The client calls this when its worker lacks device memory."""
    for release in list(_releasers):
        release()


def _find_nccl() -> None:
    """Tells an embedded worker where this Python environment has its NCCL library."""
    for folder in sys.path:
        library = Path(folder, "nvidia/nccl/lib/libnccl.so.2").absolute()
        if os.path.exists(library):
            os.environ.setdefault("SHARDKEEP_NCCL", str(library))


def _embed(framework: Framework, place: tuple[int, int] | None) -> _native.Session:
    _embedded_in[:] = [framework]
    rank, size = place or place_in_job()
    one_host = os.environ.get("LOCAL_WORLD_SIZE", "1" if size == 1 else "") == str(size)
    device, gpu = framework.default_device()
    device = os.environ.get("SHARDKEEP_DEVICE") or device
    if device == "cuda":
        _find_nccl()
    return _native.Session.embed(
        rank,
        size,
        os.environ.get("SHARDKEEP_JOB") or "embedded",
        device,
        gpu,
        os.environ.get("SHARDKEEP_COORDINATOR", ""),
        "127.0.0.1" if one_host else os.environ.get("MASTER_ADDR", "127.0.0.1"),
        lambda text: framework.share(rank, size, text),
    )
