"""Joins the job."""

import datetime
import functools
import os

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from shardkeep.errors import UsageError
from shardkeep.job import Job
from shardkeep.session import Framework, attach, session

# Rank 0 may be the store's server, which must outlive the other ranks' reads.
_stores: list[object] = []


def _share(text: str) -> str:
    """Through the store at MASTER_ADDR, which a process group can use as well."""
    timeout = datetime.timedelta(seconds=float(os.environ.get("SHARDKEEP_TIMEOUT") or 1800))
    try:
        store, _, _ = next(rendezvous("env://", timeout=timeout))
        _stores.append(store)
        # torchrun's store outlives a restart of its trainers.
        key = f"shardkeep/coordinator/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        if text:
            store.set(key, text)
        return bytes(store.get(key)).decode()
    except (ValueError, dist.DistError) as error:
        raise UsageError(
            f"the ranks cannot find each other: {error}. Start them with torchrun or shardkeep run."
        ) from error


def join(device: str | None = None) -> Job[torch.device]:
    """`device` is that of a worker which has to be embedded; by default a GPU if there is one."""
    attach(Framework(lambda: device or ("cuda" if torch.cuda.is_available() else "cpu"), _share))
    return _job()


@functools.cache
def _job() -> Job[torch.device]:
    worker = session()
    device = torch.device("cpu")
    if worker.device == "cuda":
        device = torch.device("cuda", worker.device_index)
        torch.cuda.set_device(device)
    return Job(worker.job, worker.rank, worker.world_size, device)
