"""Connects this process to its one worker, which is either a daemon or embedded."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardkeep import _native
from shardkeep.errors import ShardkeepError, StepAborted, UsageError

# srun and mpirun set these variables to the number of processes that they have started.
_OTHER_LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
DEFAULT_TIMEOUT_SECONDS = 1800
_STANDARD_ERROR = 2
_SECONDS_FOR_THREADS = 2

# All ranks together send at most this much in a collective of Shardkeep's own.
BYTES_OF_A_COLLECTIVE = 8 << 20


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
_guarded: list[_native.Session] = []
_releasers: set[Callable[[], None]] = set()


def attach(framework: Framework) -> _native.Session:
    """Attaches to the worker on first use, and detaches when the process exits."""
    if "SHARDKEEP_SPARE" in os.environ:
        raise UsageError("a spare cannot join the job. Call init() in the script, not on import.")
    daemon = os.environ.get("SHARDKEEP_WORKER")
    place = None if daemon or os.environ.get("RANK") else framework.place()
    _releasers.add(framework.release_memory)
    if not _attached:
        _attached.append(_native.Session.connect() if daemon else _embed(framework, place))
        atexit.register(_detach)
        # A launcher asks for the stacks before it kills a trainer that hangs.
        faulthandler.register(_native.DUMP_STACKS_SIGNAL, _STANDARD_ERROR)
    if place not in (None, place_in_job()):
        raise UsageError(
            f"this process has joined its job alone, but its process group is of {place[1]}. "
            "Make the process group before the first call to Shardkeep, or set RANK and WORLD_SIZE."
        )
    return _attached[0]


def guard() -> None:
    """Makes the job save its state however this process ends. A loop over `steps()` calls it."""
    if not _guarded:
        _guarded.append(session())
        threading.Thread(target=_detach_if_held_up, name="shardkeep-exit", daemon=True).start()
    _watch_signals()


def _watch_signals() -> None:
    # A handler of SIGTERM that Python does not know is a library's crash report, such as Paddle's.
    session().guard_against_signals(handles_sigterm=callable(signal.getsignal(signal.SIGTERM)))


def set_handler(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Takes the place of `signal.signal`, which removes the guard from that signal."""
    earlier = stock(*args, **kwargs)
    _watch_signals()
    return earlier


def has_crashed() -> bool:
    """Returns whether the script has ended with an exception."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")  # A prompt outlives its errors.


def _shield_the_save() -> None:
    """Takes the script's signal handlers away, since one that raises would break a save off.

    A signal then ends this process only after its embedded worker is done.
    """
    if not (_guarded and session().embedded):
        return
    for number in _native.stop_signals():
        if callable(signal.getsignal(number)):
            with contextlib.suppress(ValueError):  # Only the main thread may do this.
                signal.signal(number, signal.SIG_DFL)
    _watch_signals()


def end(ending: _native.Ending, reason: str) -> None:
    """Tells the worker how this trainer ends. `reason` completes "rank 1's trainer ..."."""
    _shield_the_save()
    session().end(ending, reason)


def _detach() -> None:
    if has_crashed():
        error = sys.last_value
        own = isinstance(error, ShardkeepError) and not isinstance(error, StepAborted)
        final = own or isinstance(error, KeyboardInterrupt)  # A restart would not help.
        text = ": ".join(filter(None, (type(error).__name__, str(error).partition("\n")[0])))
        reason = f"has raised {text[:300].rstrip('.')}".encode(errors="replace").decode()
        end(_native.Ending.FAILED if final else _native.Ending.CRASHED, reason)
    elif _guarded:
        _shield_the_save()
        session().end_at_exit()
    else:
        end(_native.Ending.FINISHED, "")


def _detach_if_held_up() -> None:
    """Reports a crash even though a thread of the script keeps the process alive."""
    threading.main_thread().join()
    time.sleep(_SECONDS_FOR_THREADS)
    if has_crashed() and any(own.is_alive() and not own.daemon for own in threading.enumerate()):
        _detach()
        if "SHARDKEEP_MEMBER" in os.environ:  # Its launcher waits to restart it.
            sys.stdout.flush()
            os._exit(1)


def timeout_seconds() -> float:
    """Returns how long a rank waits for the others."""
    return float(os.environ.get("SHARDKEEP_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS)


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
    if has_crashed():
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
    os.environ.setdefault("SHARDKEEP_PYTHON", sys.executable)  # It reaches object stores.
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
