"""This is Shardkeep's adapter for Paddle. docs/paddle.md is the guide."""

from paddle.distributed import Partial, Replicate, Shard

from shardkeep.core.checkpoints import SaveFuture
from shardkeep.core.saving import save
from shardkeep.errors import JobEnded, NoCheckpoint, ShardkeepError, StepAborted, UsageError
from shardkeep.job import Group, Job, StageStats
from shardkeep.mesh import DistAttr
from shardkeep.paddle._api import (
    group_sharded_parallel,
    init,
    load,
    new_group,
    save_group_sharded_model,
)
from shardkeep.paddle._feed import Feed, subscribe
from shardkeep.paddle._loaders import follow
from shardkeep.paddle._meshes import ProcessMesh
from shardkeep.paddle._reshard import local, reshard, shard_tensor

__all__ = [
    "DistAttr",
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
    "UsageError",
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
