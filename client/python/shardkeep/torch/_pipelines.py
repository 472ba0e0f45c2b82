"""Makes PyTorch's pipeline schedules reduce gradients once a step, and not once a micro-batch."""

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


def follow_pipelines(around: Callable[[Any, bool], AbstractContextManager[Any] | None]) -> None:
    """Runs the backward of each micro-batch within `around(stage, is_last)`.

    It does nothing until the script has imported pipelining, and nothing after its first effect.
    """
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None or hasattr(module._PipelineStageBase.backward_maybe_with_nosync, "_ours"):
        return
    stock = module._PipelineStageBase.backward_maybe_with_nosync

    @functools.wraps(stock)
    def backward(
        stage: Any, backward_type: Any, bwd_kwargs: Any, last_backward: bool = False
    ) -> Any:
        with around(stage, last_backward) or contextlib.nullcontext():
            return stock(stage, backward_type, bwd_kwargs, last_backward)

    vars(backward)["_ours"] = True
    module._PipelineStageBase.backward_maybe_with_nosync = backward
