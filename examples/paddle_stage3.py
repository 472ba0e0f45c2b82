"""Stage 3 with a shared and an excluded layer: shardkeep run -n 2 examples/paddle_stage3.py"""

from typing import Any

import paddle
from paddle import nn
from paddle_model import CLASSES, WIDTH, adamw, train

import shardkeep.paddle as sk


def build() -> tuple[Any, Any]:
    paddle.seed(0)
    shared = nn.Linear(WIDTH, WIDTH)
    parents = [nn.Sequential(shared, nn.Tanh()) for _ in range(3)]
    norm = nn.Unflatten(1, [WIDTH, 1]), nn.GroupNorm(4, WIDTH, data_format="NCL"), nn.Flatten()
    model = nn.Sequential(*parents, *norm, nn.Linear(WIDTH, CLASSES))
    return model, adamw(model.parameters())


def main(steps: int = 40) -> Any:
    job = sk.init()
    model, optimizer, _ = sk.group_sharded_parallel(
        *build(), "p_g_os", segment_size=0, exclude_layer=["GroupNorm"]
    )
    train(model, optimizer, range(steps), job.rank, job.world_size)
    return model


if __name__ == "__main__":
    main()
