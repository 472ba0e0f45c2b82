"""The adapter's entry points."""

import os
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import Group, Job, new_group, whole_number
from shardkeep.session import session
from shardkeep.torch._engine import Engine
from shardkeep.torch._job import join
from shardkeep.torch._manifest import Manifest
from shardkeep.torch._optimizers import check_optimizer
from shardkeep.torch._stream import HomeStream

Model = TypeVar("Model", bound=torch.nn.Module)
Scaler = TypeVar("Scaler")


def init() -> Job[torch.device]:
    """Joins the job, if that has not happened yet, and returns it.

    On a GPU this also makes `job.device` the current device.
    """
    return join()


def group_sharded_parallel(
    model: Model,
    optimizer: torch.optim.Optimizer,
    level: str,
    scaler: Scaler | None = None,
    group: Any = None,
    offload: bool = False,
    sync_buffers: bool = False,
    buffer_max_size: int = 2**23,
    segment_size: int = 2**20,
    sync_comm: bool = False,
    dp_group: Any = None,
    exclude_layer: Iterable[Any] | None = None,
    *,
    reduce_overlap: bool = True,
    broadcast_overlap: bool = True,
    broadcast_groups: int = 1,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    replicas: int | None = None,
    name: str | None = None,
    init_fn: Callable[[torch.nn.Module], None] | None = None,
    weights: str | os.PathLike[str] | None = None,
    step_group: Any = None,
) -> tuple[Model, Any, Scaler | None]:
    """Shards the training of `model` over a group, and returns the very objects it was given.

    Every rank of the group calls this with the same model, and gets the first rank's weights and
    buffers. From then on gradients are averaged over the group, and `optimizer.step()` runs in the
    workers. The optimizer gains `clip_grad_norm_`, `synchronize` and `committed_steps`, and the
    model `no_sync`.

    Args:
        level: "os" shards the optimizer's state, and "os_g" the gradients too.
        scaler: a stock `GradScaler`, which needs no change.
        group: None for all ranks, or from `new_group`, or a process group or 1-D device mesh.
        offload: has no effect on a CPU, and is not supported on a GPU.
        buffer_max_size: the most elements in a bucket. 0 turns fusion off.
        segment_size, sync_comm, exclude_layer: concern stage 3, and so have no effect here.
        reduce_overlap: whether backward goes on while gradients are being reduced.
        broadcast_overlap: whether `step()` returns before the new weights have arrived.
        broadcast_groups: how many communicators share the broadcast.
        name: what status and errors call the model; by default its class.

    Raises:
        UsageError: for what is not supported, which includes the remaining arguments, and when the
            ranks disagree. The model and the optimizer are then as they were.
    """
    _native.check_level(str(level))
    _refuse_unsupported(
        sync_buffers=sync_buffers,
        dp_group=dp_group is not None,
        param_dtype=param_dtype is not None,
        reduce_dtype=reduce_dtype not in (None, torch.float32),
        replicas=replicas not in (None, 0),
        init_fn=init_fn is not None,
        weights=weights is not None,
        step_group=step_group is not None,
    )
    check_optimizer(optimizer)
    manifest = Manifest(model, optimizer)
    device = join(manifest.parameters[0].device.type).device
    manifest.check_device(device)
    if offload and device.type != "cpu":
        _refuse_unsupported(offload=True)
    stream = HomeStream(device)
    native = session().open(
        type(model).__name__ if name is None else str(name),
        manifest.specs(),
        level,
        whole_number("buffer_max_size", buffer_max_size),
        whole_number("broadcast_groups", broadcast_groups, bits=32),
        _ranks_of(group),
        stream.handle,
    )
    native.set_overlap(bool(reduce_overlap), bool(broadcast_overlap))
    Engine(native, manifest, stream, bool(broadcast_overlap)).install(model, optimizer)
    return model, optimizer, scaler


def _refuse_unsupported(**used: bool) -> None:
    for argument, is_used in used.items():
        if is_used:
            raise UsageError(f"{argument} is not supported in this release. Leave it out.")


def _ranks_of(group: Any) -> tuple[int, ...]:
    if group is None:
        return ()
    if isinstance(group, Group):
        return group.ranks
    if isinstance(group, list | tuple | range):
        return new_group(group).ranks
    if dist.is_available():
        if isinstance(group, DeviceMesh) and group.ndim == 1:
            return new_group(group.mesh.tolist()).ranks
        if isinstance(group, dist.ProcessGroup):
            return new_group(dist.get_process_group_ranks(group)).ranks
    raise UsageError(
        f"group is {group!r}. Pass None, or a group that this rank is in: one from new_group, a "
        "process group, or a device mesh of one dimension."
    )
