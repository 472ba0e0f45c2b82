"""Joins the job."""

import functools
import json
import multiprocessing
import os

import torch
import torch.distributed as dist

from shardkeep.errors import UsageError
from shardkeep.job import Job, job_on
from shardkeep.session import Framework, attach, session
from shardkeep.torch._runtime.rendezvous import share

_PARENTS_JOB = "SHARDKEEP_PARENTS_JOB"


def _place() -> tuple[int, int] | None:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None


def accelerator_type() -> str | None:
    """Returns PyTorch's name for the GPUs that it was built for, such as "cuda"."""
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def join(device: torch.device | None = None) -> Job[torch.device]:
    """Joins the job. An embedded worker runs on `device`, by default on a GPU if there is one."""
    # A DataLoader's spawned process imports the trainer's script again, and is no trainer.
    importing = getattr(multiprocessing.current_process(), "_inheriting", False)
    if importing and _PARENTS_JOB in os.environ:
        name, rank, size, where = json.loads(os.environ[_PARENTS_JOB])
        return Job(name, rank, size, torch.device(where))

    def default_device() -> tuple[str, int]:
        if device is not None:
            return device.type, -1 if device.index is None else device.index
        if not torch.cuda.is_available():
            return "cpu", -1
        index = -1 if "LOCAL_RANK" in os.environ else torch.accelerator.current_device_index()
        return "cuda", index

    attach(Framework(_place, default_device, share, disconnect, torch.accelerator.empty_cache))
    return _job()


@functools.cache
def _job() -> Job[torch.device]:
    worker = session()
    device = torch.device("cpu")
    if worker.device == "cuda":
        if (kind := accelerator_type()) is None:
            raise UsageError(
                "this rank's worker is on a GPU, but this PyTorch was built without CUDA. Install "
                "one with it, or choose the CPU with --device (SHARDKEEP_DEVICE)."
            )
        device = torch.device(kind, worker.device_index)
        torch.accelerator.set_device_index(device.index)
    os.environ[_PARENTS_JOB] = json.dumps([worker.job, worker.rank, worker.world_size, str(device)])
    return job_on(device)
