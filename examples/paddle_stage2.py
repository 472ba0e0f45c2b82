"""Stage 2 with parameter groups: shardkeep run -n 2 examples/paddle_stage2.py

The model and its optimizer end in the folder "output", where plain Paddle loads them.
"""

from typing import Any

from paddle_model import adamw, mlp, train

import shardkeep.paddle as sk


def build() -> tuple[Any, Any]:
    model = mlp()
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    biases = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    groups = [{"params": matrices}, {"params": biases, "weight_decay": 0.0, "learning_rate": 0.5}]
    return model, adamw(groups)


def main(steps: int = 40, output: str = "output") -> Any:
    job = sk.init()
    group = sk.new_group(range(job.world_size))  # Any subgroup works too, as does None.
    model, optimizer, _ = sk.group_sharded_parallel(*build(), "os_g", group=group)
    train(model, optimizer, range(steps), job.rank, job.world_size)
    if job.rank == 0:
        sk.save_group_sharded_model(model, output, optimizer)
    return model


if __name__ == "__main__":
    main()
