"""Makes PyTorch's pipeline schedules reduce once in a step, and checks how stages were wrapped."""

import contextlib
import sys
import warnings
from collections.abc import Collection
from typing import Any

import torch

from shardkeep.core.engine import ENGINES
from shardkeep.core.private import patch
from shardkeep.errors import UsageError
from shardkeep.torch import _internals


class Stage:
    """Knows whether a model was wrapped in a way that suits a stage of a pipeline."""

    def __init__(self, ranks: Collection[int], is_meant_as_one: bool) -> None:
        self._ranks = ranks
        self._is_settled = is_meant_as_one

    def check(self, pipeline_group: Any) -> None:
        """Raises, or warns once, if the model is a stage but was not wrapped as one."""
        if self._is_settled:
            return
        shared = {*torch.distributed.get_process_group_ranks(pipeline_group)} & {*self._ranks}
        if len(shared) > 1:
            raise UsageError(
                f"the ranks {sorted(shared)} are different stages of a pipeline, but were wrapped "
                "as replicas of one. Pass each stage's data-parallel ranks as group."
            )
        self._is_settled = True
        warnings.warn(
            "this pipeline stage was wrapped as a model of its own, so clipping, overflows and "
            "checkpoints cover it alone. Wrap it with its data-parallel ranks as group, and the "
            "ranks of all stages as step_group.",
            RuntimeWarning,
            stacklevel=1,
        )


def patch_pipelines() -> None:
    """It has no effect until the script has imported them."""
    if "torch.distributed.pipelining.stage" in sys.modules:
        patch(_internals.STAGE_BACKWARD, _stage_backward)


def _stage_backward(
    stock: Any, stage: Any, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False
) -> Any:
    """Runs the backward passes of all micro-batches but the last under `no_sync`."""
    key = id(next(stage.submod.parameters(), None))
    engines: list[Any] = list(ENGINES)
    engine = next((engine for engine in engines if key in engine.manifest.indices), None)
    if engine is not None and stage.group_size > 1:
        engine.stage.check(stage.group)
    with contextlib.nullcontext() if engine is None or last_backward else engine.no_sync():
        return stock(stage, backward_type, bwd_kwargs, last_backward)
