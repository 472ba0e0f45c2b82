"""A Paddle script under `steps()`: paddle_script.py FOLDER LEVEL STEPS [KILLED_AT]."""

import os
import signal
import sys
from pathlib import Path

import shardkeep.paddle as sk

# isort: split
import numpy
import paddle
from paddle import nn
from paddle_model import CLASSES, WIDTH, batch

folder, level, steps, killed_at = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4:]
job = sk.init()
paddle.seed(job.rank)
hidden = nn.Linear(WIDTH, 20), nn.BatchNorm1D(20), nn.Dropout(0.2)
model = nn.Sequential(*hidden, nn.Linear(20, CLASSES))
scheduler = paddle.optimizer.lr.ExponentialDecay(0.02, 0.9)
clip = nn.ClipGradByGlobalNorm(0.5)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters(), grad_clip=clip)
overlap = level == "p_g_os"
sk.group_sharded_parallel(model, optimizer, level, segment_size=20, broadcast_overlap=overlap)
for step in optimizer.steps(steps, checkpoint_dir=folder / "ckpt"):
    inputs, classes = batch(step, job.rank, job.world_size)
    nn.functional.cross_entropy(model(inputs), classes).backward()
    if job.rank == 1 and [str(step)] == killed_at and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.step()
    scheduler.step()
    optimizer.clear_grad()

assert "torch" not in sys.modules
numpy.savez(folder / f"{job.rank}.npz", **{k: v.numpy() for k, v in model.state_dict().items()})
