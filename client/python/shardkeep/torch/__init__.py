"""Shardkeep for PyTorch. docs/pytorch.md is the guide."""

from shardkeep.errors import NoCheckpoint, ShardkeepError, StepAborted, UsageError
from shardkeep.job import Group, Job, StageStats, new_group
from shardkeep.torch._api import group_sharded_parallel, init, load, save, save_group_sharded_model
from shardkeep.torch._checkpoints import SaveFuture
from shardkeep.torch._sampler import BatchSampler

__all__ = [
    "BatchSampler",
    "Group",
    "Job",
    "NoCheckpoint",
    "SaveFuture",
    "ShardkeepError",
    "StageStats",
    "StepAborted",
    "UsageError",
    "group_sharded_parallel",
    "init",
    "load",
    "new_group",
    "save",
    "save_group_sharded_model",
]
