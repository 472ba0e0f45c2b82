"""What a test can do to the rig's GPU. These work only in a process that has loaded the rig."""

import contextlib
import ctypes
import functools
from pathlib import Path

import torch

BUILD = Path(__file__).resolve().parents[2] / "build/python/tests/rig"
NATIVE = BUILD / "librig_native.so"
_CAPACITY = 2**32


@functools.cache
def _gpu():
    library = ctypes.CDLL(NATIVE)
    library.RigFreeBytes.restype = ctypes.c_int64
    return library


def _handle(stream):
    return ctypes.c_void_p(stream.native_handle)


@contextlib.contextmanager
def with_room_for(size):
    """Shrinks the GPU, until only so many bytes are free."""
    _gpu().RigSetCapacity(ctypes.c_int64(_CAPACITY - _gpu().RigFreeBytes() + size))
    try:
        yield
    finally:
        _gpu().RigSetCapacity(ctypes.c_int64(_CAPACITY))


@contextlib.contextmanager
def paused_at_the_update(first=None):
    """From when the worker launches an update, all streams stand still.

    If PyTorch then waits for the device it raises, and if the client does it times out.
    Afterwards the stream `first`, or the current one, runs ahead of all others.
    """
    _gpu().RigPauseAtUpdate()
    try:
        yield
    finally:
        _gpu().RigResume(_handle(first or torch.accelerator.current_stream()))


@contextlib.contextmanager
def held(stream):
    """What is queued on the stream in this block starts only after it."""
    _gpu().RigHold(_handle(stream))
    try:
        yield
    finally:
        _gpu().RigRelease()


def run_ahead(stream):
    """Runs as much of the stream's work as can run now, and of others' only what it needs."""
    _gpu().RigRunAhead(_handle(stream))


def fail_next_all_gather():
    """The next broadcast or gather leaves garbage, and reports its error late."""
    _gpu().RigFailNextAllGather()
