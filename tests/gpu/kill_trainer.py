"""One rank of kill_check.py's job: kill_trainer.py FOLDER LEVEL KILL_AT.

The last rank kills itself once, in the middle of backward. Each rank saves what it has ended with.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

import shardkeep.torch as sk

STEPS, WIDTH = 10, 512
folder, level, kill_at = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
mark = folder / "killed"


def die(gradient):
    mark.write_text(repr(time.time()))
    os.kill(os.getpid(), signal.SIGKILL)


job = sk.init()
torch.manual_seed(0)
with job.device:
    blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Dropout(0.1)) for _ in range(4)]
    front, back = nn.Sequential(*blocks[:2]), nn.Sequential(*blocks[2:])
    samples = torch.randn(256, WIDTH)
model = nn.Sequential(front, back)
optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
# With several buckets, some reductions are under way at the kill.
sk.group_sharded_parallel(
    model, optimizer, level, buffer_max_size=2**17, param_dtype=torch.bfloat16
)
torch.manual_seed(job.rank)

ends = {}  # When this process ended each step.
for step in optimizer.steps(STEPS, track=[scheduler]):
    inputs = samples[job.batch_indices(step, len(samples), 16)]
    middle = front(inputs)
    if step == kill_at and job.rank == job.world_size - 1 and not mark.exists():
        middle.register_hook(die)
    nn.functional.mse_loss(back(middle).float(), inputs.roll(1, 1)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()
    ends[step] = time.time()

state = {
    "weights": {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()},
    "optimizer": optimizer.state_dict()["state"],
}
torch.save({"state": state, "ends": ends}, folder / f"{job.rank}.pt")
