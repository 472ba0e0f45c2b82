"""Shardkeep for PyTorch. docs/pytorch.md is the guide."""

from shardkeep.errors import ShardkeepError, StepAborted, UsageError
from shardkeep.job import Group, Job, StageStats, new_group
from shardkeep.torch._api import group_sharded_parallel, init, save_group_sharded_model

__all__ = [
    "Group",
    "Job",
    "ShardkeepError",
    "StageStats",
    "StepAborted",
    "UsageError",
    "group_sharded_parallel",
    "init",
    "new_group",
    "save_group_sharded_model",
]
