"""Lets Paddle's GradScaler unscale gradients that are with the workers."""

import functools
from typing import Any

import paddle
from paddle.amp.grad_scaler import AmpScaler, OptimizerState


@functools.cache
def follow_scalers() -> None:
    """Wraps the class, so that a scaler works whether or not it was passed in."""
    stock = AmpScaler._unscale

    @functools.wraps(stock)
    def unscale(scaler: Any, optimizer: Any) -> None:
        state = scaler._optimizer_states[id(optimizer)] if scaler._enable else {}
        if state.get("state") is OptimizerState.INIT and hasattr(optimizer, "_unscale_shards"):
            overflowed = optimizer._unscale_shards(1 / scaler._scale.item())
            scaler._found_inf = paddle.to_tensor([overflowed])
            state["state"] = OptimizerState.UNSCALED
        else:
            stock(scaler, optimizer)

    AmpScaler._unscale = unscale
