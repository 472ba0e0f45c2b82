"""Hands rank 0's text to all ranks, through a store that a process group can use as well."""

import concurrent.futures
import datetime
import secrets
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from shardkeep.errors import UsageError
from shardkeep.session import timeout_seconds
from shardkeep.torch import _internals

_QUIET_SECONDS = 20
# Rank 0 may be the store's server, which must outlive the other ranks' reads.
_stores: list[object] = []


def share(rank: int, size: int, text: str) -> str:
    """Returns rank 0's text. A thread waits for it, as PyTorch's waits cannot be interrupted."""
    result: concurrent.futures.Future[str] = concurrent.futures.Future()

    def work() -> None:
        try:
            result.set_result(_exchange(rank, size, text))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not concurrent.futures.wait([result], _QUIET_SECONDS).done:
        print(f"shardkeep: rank {rank} is waiting for the other ranks to start.", file=sys.stderr)
    try:
        return result.result()
    except (ValueError, TimeoutError, dist.DistError) as error:
        raise UsageError(
            f"the ranks cannot find each other: {error}. Start them with torchrun or shardkeep run."
        ) from error


def _exchange(rank: int, size: int, text: str) -> str:
    """Each rank asks under a random name, since torchrun's store keeps its keys over a restart."""
    seconds = timeout_seconds()
    end = time.monotonic() + seconds
    if dist.is_initialized():
        shared = _internals.default_store()
    else:
        shared, _, _ = next(rendezvous("env://", timeout=datetime.timedelta(seconds=seconds)))
    _stores.append(shared)
    store: Any = dist.PrefixStore("shardkeep", shared)  # type: ignore[attr-defined]

    def get(key: str) -> str:
        return store.get(key).decode() if store.check([key]) else ""

    def await_rank(other: int, arrived: Callable[[int], object]) -> None:
        while not arrived(other):
            if time.monotonic() > end:
                raise TimeoutError(f"rank {other} has not come within {seconds:.0f} s")
            time.sleep(0.01)

    def answered(other: int) -> bool:
        store.set(f"answer/{get(f'question/{other}')}", f"{name} {text}")
        return get(f"receipt/{other}") == name

    name = secrets.token_hex(8)
    if rank == 0:
        for other in range(1, size):
            await_rank(other, answered)
        return text
    store.set(f"question/{rank}", name)
    await_rank(0, lambda _: get(f"answer/{name}"))
    sender, text = get(f"answer/{name}").split(" ", 1)
    store.set(f"receipt/{rank}", sender)
    return text
