"""Describes several models as one, which the workers then commit, recover and save together."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from shardkeep.core.options import Options
from shardkeep.errors import UsageError
from shardkeep.torch._runtime.names import class_name_of

_LEVELS = "os", "os_g", "p_g_os"
# The workers have one value of each for all tensors.
_SHARED = "offload", "reduce_dtype", "replicas", "buffer_max_size", "broadcast_groups"
_MOST_NAME_CHARACTERS = 60


class Joint(nn.ModuleList):
    """Holds models that the script uses one by one."""


def name_of(options: Options) -> str:
    return class_name_of(options.model) if options.name is None else str(options.name)


def prefix_of(options: Options, model: nn.Module) -> str:
    """Returns what the names of a model's tensors begin with in the manifest."""
    paths = (path for path, module in options.model.named_modules() if module is model)
    return "" if model is options.model else f"{next(paths)}."


@contextlib.contextmanager
def trainable_as(flags: Sequence[tuple[Any, bool]]) -> Iterator[None]:
    """Sets `requires_grad` for a while. A restarted trainer joins its models at another line."""
    present = [(parameter, parameter.requires_grad) for parameter, _ in flags]
    for parameter, flag in flags:
        parameter.requires_grad_(flag)
    try:
        yield
    finally:
        for parameter, flag in present:
            parameter.requires_grad_(flag)


def _common(name: str, values: Sequence[Any]) -> Any:
    if len(distinct := list(dict.fromkeys(values))) > 1:
        raise UsageError(
            f"job.steps() runs the models as one, but one has {name}={distinct[0]} and another "
            f"{distinct[1]}. Wrap them all with the same."
        )
    return distinct[0] if distinct else None


def joint_options(members: Sequence[Options]) -> Options:
    """Each model keeps its own choice of weights to shard or cast, and of buffers to share."""
    dtypes = [own.param_dtype for own in members if own.param_dtype is not None]
    return dataclasses.replace(
        members[0],
        model=Joint(own.model for own in members),
        optimizers=[optimizer for own in members for optimizer in own.optimizers],
        level=max((own.level for own in members), key=_LEVELS.index),
        scaler=None,  # All scalers of the process are then tracked.
        reduce_overlap=all(own.reduce_overlap for own in members),
        broadcast_overlap=all(own.broadcast_overlap for own in members),
        sync_comm=any(own.sync_comm for own in members),
        name="+".join(name_of(own).replace("+", "-") for own in members)[:_MOST_NAME_CHARACTERS],
        param_dtype=_common("param_dtype", dtypes),
        members=members,
        **{name: _common(name, [getattr(own, name) for own in members]) for name in _SHARED},
    )
