"""A script with two optimizers, whose rank 1 dies between them: two_optimizers.py FOLDER STEP."""

import os
import signal
import sys
from pathlib import Path

import shardkeep.paddle as sk

# isort: split
import numpy
import paddle
from paddle import nn
from paddle_model import adamw, batch, mlp


def train(job, folder, killed_at=None):
    """Without a kill it runs a plain loop, in which each optimizer commits by itself."""
    folder.mkdir(exist_ok=True)
    model, rate = mlp(), paddle.optimizer.lr.ExponentialDecay(0.1, 0.8)
    first = paddle.optimizer.Momentum(rate, parameters=model[:2].parameters())
    second = adamw(model[2:].parameters())
    sk.group_sharded_parallel(model, [first, second], "p_g_os", segment_size=64)
    for step in range(6) if killed_at is None else second.steps(6):
        inputs, classes = batch(step, job.rank, job.world_size)
        nn.functional.cross_entropy(model(inputs), classes).backward()
        model[2].bias.grad = model[2].bias.grad.sign() * 0.01
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        first.step()
        first.clear_grad()
        rate.step()
        if job.rank == 1 and step == killed_at and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        second.step()
        second.clear_grad()
    numpy.savez(folder / f"{job.rank}.npz", **{k: v.numpy() for k, v in model.state_dict().items()})


if __name__ == "__main__":
    train(sk.init(), Path(sys.argv[1]), int(sys.argv[2]))
