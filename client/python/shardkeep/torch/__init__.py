"""This is Shardkeep's adapter for PyTorch. docs/pytorch.md is the guide."""

import importlib
from typing import TYPE_CHECKING, Any

from shardkeep.core.boundary import StepBoundary
from shardkeep.core.checkpoints import SaveFuture
from shardkeep.core.estimate import Estimate
from shardkeep.core.saving import save
from shardkeep.errors import JobEnded, NoCheckpoint, ShardkeepError, StepAborted, UsageError
from shardkeep.job import Group, Job, StageStats, new_group
from shardkeep.mesh import DistAttr
from shardkeep.torch._api import group_sharded_parallel, init, save_group_sharded_model
from shardkeep.torch._estimate import estimate
from shardkeep.torch._feed import Feed, subscribe
from shardkeep.torch._loaders import follow
from shardkeep.torch._loading import load
from shardkeep.torch._meshes import ProcessMesh
from shardkeep.torch._sampler import BatchSampler

if TYPE_CHECKING:
    from shardkeep.torch._meshes.reshard import (
        Partial,
        Replicate,
        Shard,
        local,
        reshard,
        shard_tensor,
    )

__all__ = [
    "BatchSampler",
    "DistAttr",
    "Estimate",
    "Feed",
    "Group",
    "Job",
    "JobEnded",
    "NoCheckpoint",
    "Partial",
    "ProcessMesh",
    "Replicate",
    "SaveFuture",
    "Shard",
    "ShardkeepError",
    "StageStats",
    "StepAborted",
    "StepBoundary",
    "UsageError",
    "estimate",
    "follow",
    "group_sharded_parallel",
    "init",
    "load",
    "local",
    "new_group",
    "reshard",
    "save",
    "save_group_sharded_model",
    "shard_tensor",
    "subscribe",
]


def __getattr__(name: str) -> Any:
    """Imports the remaining names on first use, since PyTorch's DTensors are slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("shardkeep.torch._meshes.reshard"), name)
