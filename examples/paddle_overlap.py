"""Stage 2 with both overlaps: shardkeep run -n 2 examples/paddle_overlap.py"""

from typing import Any

from paddle_model import adamw, mlp, train

import shardkeep.paddle as sk


def build() -> tuple[Any, Any]:
    model = mlp()
    return model, adamw(model.parameters())


def main(steps: int = 40) -> Any:
    job = sk.init()
    model, optimizer, _ = sk.group_sharded_parallel(
        *build(), "os_g", buffer_max_size=2048, broadcast_groups=2
    )
    model._set_reduce_overlap(True)
    optimizer._set_broadcast_overlap(True, layers=model, num_groups=2)
    train(model, optimizer, range(steps), job.rank, job.world_size)
    if job.rank == 0:
        for name, stage in job.stage_stats().items():
            print(f"{name:<12}{stage.overlap:>5.0%} overlapped")
    return model


if __name__ == "__main__":
    main()
