"""Implements `estimate`."""

import inspect
import re
from typing import Any

import torch

from shardkeep.core.estimate import Estimate, estimate_for
from shardkeep.core.options import Options
from shardkeep.errors import UsageError
from shardkeep.job import Group, whole_number
from shardkeep.torch._api import Optimizers, group_sharded_parallel
from shardkeep.torch._meshes.dtensors import is_dtensor
from shardkeep.torch._spec.description import Description


def estimate(
    model: torch.nn.Module,
    optimizer: Optimizers,
    level: str,
    *arguments: Any,
    world_size: int,
    device: str | torch.device = "cuda",
    steps: bool = True,
    **options: Any,
) -> Estimate:
    """Returns what `group_sharded_parallel` with the same arguments would cost each rank.

    It needs no job and no GPU, and changes neither the model nor the optimizer. The model may be
    on any device, and takes no memory on the meta device. By default the estimate is for a loop
    over `optimizer.steps()` with twins, which needs the most. docs/sizing.md says what it omits.

    Args:
        world_size: the number of ranks.
        device: "cuda" or "cpu", where the job will run.
        steps: whether the loop is over `optimizer.steps()`.
        options: those of `group_sharded_parallel`. `replicas=0` leaves the twin out. Since there is
            no job, `group` and `dp_group` are lists of ranks, or just their numbers.

    Raises:
        UsageError: for the arguments that wrapping refuses, and for a model on a mesh.
    """
    signature = inspect.signature(group_sharded_parallel)
    try:
        call = signature.bind(model, optimizer, level, *arguments, **options)
    except TypeError as error:
        raise UsageError(
            f"estimate() {error}. It takes world_size, device, steps and the arguments of "
            "group_sharded_parallel."
        ) from None
    call.apply_defaults()
    given = call.arguments
    if isinstance(model, torch.nn.Module) and any(map(is_dtensor, model.parameters())):
        raise UsageError(
            "the model is on a mesh, which an estimate does not cover. Build one rank's part of it "
            "from plain tensors, and pass the number of ranks that share that part as world_size."
        )
    members, shard_groups = _arrange(world_size, given["group"], given["dp_group"])
    spec = Description(Options.from_call(given), lambda _: torch.device("cpu")).spec
    device_type = re.sub(r":\d+$", "", str(device))
    return estimate_for(spec, members, shard_groups, device_type, bool(steps), given["replicas"])


def _arrange(world_size: int, group: Any, dp_group: Any) -> tuple[int, int]:
    """Returns how many ranks share the model, and how many such groups there are."""
    world_size = _count_ranks("world_size", whole_number("world_size", world_size), 0)
    members = world_size if group is None else _count_ranks("group", group, world_size)
    shard_groups = 1 if dp_group is None else _count_ranks("dp_group", dp_group, world_size)
    if group is None and shard_groups > 1:
        raise UsageError("dp_group needs a group to shard within. Pass group too.")
    if members * shard_groups > world_size:
        raise UsageError(
            f"the groups take {members * shard_groups} ranks, but world_size is {world_size}. "
            "Pass the size of the whole job."
        )
    return members, shard_groups


def _count_ranks(argument: str, group: Any, world_size: int) -> int:
    count = ranks = group.ranks if isinstance(group, Group) else group
    if isinstance(ranks, list | tuple | range):
        count = len(ranks)
        if len({rank for rank in ranks if rank in range(world_size)}) < count:
            raise UsageError(
                f"{argument} is {group!r}. List ranks from 0 to {world_size - 1}, each once."
            )
    if not isinstance(count, int) or isinstance(count, bool):
        raise UsageError(f"{argument} is {group!r}. For an estimate, pass its number of ranks.")
    if count < 1:
        raise UsageError(f"{argument} is {group!r}, but there must be at least one rank.")
    return whole_number(argument, count, bits=32)
