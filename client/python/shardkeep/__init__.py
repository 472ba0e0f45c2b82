"""ZeRO as a service. Training code imports an adapter, such as `shardkeep.torch`."""

from shardkeep._native import __version__
from shardkeep.errors import ShardkeepError, StepAborted, UsageError

__all__ = ["ShardkeepError", "StepAborted", "UsageError", "__version__"]
