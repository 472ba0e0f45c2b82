"""Shardkeep is ZeRO as a service. Training code imports an adapter, such as `shardkeep.torch`."""

from shardkeep._native import __version__
from shardkeep.errors import JobEnded, NoCheckpoint, ShardkeepError, StepAborted, UsageError

__all__ = ["JobEnded", "NoCheckpoint", "ShardkeepError", "StepAborted", "UsageError", "__version__"]
