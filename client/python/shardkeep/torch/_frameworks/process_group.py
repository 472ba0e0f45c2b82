"""Bounds the waits in a framework's own collectives."""

import datetime
import os

import torch.distributed as dist

from shardkeep.session import DEFAULT_TIMEOUT_SECONDS, timeout_seconds
from shardkeep.torch import _internals


def apply_timeout() -> None:
    """Gives the process group a lowered `--timeout`, so that a hang is found there too."""
    launched = "SHARDKEEP_MEMBER" in os.environ and dist.is_initialized()
    if launched and timeout_seconds() < DEFAULT_TIMEOUT_SECONDS:
        _internals.set_group_timeout(datetime.timedelta(seconds=timeout_seconds()))
