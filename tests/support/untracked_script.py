"""Loops that name nothing in `track`: untracked_script.py FOLDER LOOP [STEP...].

At each of these steps one rank is killed, once. Each rank saves what its loop returns.
"""

import tests.support.warm  # noqa: F401

# isort: split
import itertools
import os
import signal
import subprocess
import sys
from pathlib import Path

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import shardkeep.torch as sk
from tests.support.processes import words
from tests.support.untracked import WIDTH, DecayScheduler, Drifting, Noisy, every_loader

folder, kills = Path(sys.argv[1]), [int(step) for step in sys.argv[3:]]
job = sk.init()
torch.manual_seed(0)
model = Drifting()
optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
parts = [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=n) for n in (3, 9)]
schedulers = [lr_scheduler.SequentialLR(optimizer, parts, [3]), DecayScheduler(optimizer)]
sk.group_sharded_parallel(model, optimizer, "os_g")
plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=2)
scaler = torch.amp.GradScaler("cpu", growth_interval=3)
torch.manual_seed(job.rank)
for module in ("random", "numpy.random"):
    sys.modules[module].seed(job.rank)


def train(step, inputs):
    scaler.scale(model(inputs).square().mean()).backward()
    mark = folder / f"killed-{step}"
    if step in kills and kills.index(step) % 2 == job.rank and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    for scheduler in schedulers:
        scheduler.step()
    plateau.step(1.0)


def followed():
    loaders, held_out = every_loader(job), DataLoader(Noisy(4), 1)
    for total in (5, 11):
        for step, *batches in zip(optimizer.steps(total), *map(sk.follow, loaders), strict=False):
            sample = iter(held_out)  # This pass is never finished, and never read again.
            batches += [next(sample), *held_out]
            train(step, torch.cat([batch.view(-1, WIDTH) for batch in batches]))
    return scaler.get_scale(), optimizer.param_groups[0]["lr"]


def cycled():
    batches = itertools.cycle(DataLoader(Noisy(4), 2))
    for step in optimizer.steps(6):
        train(step, next(batches))


def scheduler_made_in_the_loop():
    for step in optimizer.steps(6):
        if step == 1:
            schedulers.append(lr_scheduler.ExponentialLR(optimizer, 0.5))
        train(step, torch.ones(1, WIDTH))


def drained():
    """Returns the samples of all ranks, for three steps after the last rank has left."""
    loader = DataLoader(range(12), 2, sampler=DistributedSampler(range(12), 3, job.rank, False))
    drains, seen = [], {}
    for step, batch in zip(optimizer.steps(10**6, [seen]), sk.follow(loader), strict=False):
        if (step, job.rank) == (1, 0) and not drains:
            drains.append(subprocess.Popen(words("shardkeep", "drain", 2)))
        if job.world_size == 2:
            seen[step] = sorted(itertools.chain(*job.all_gather(batch.tolist())))
        if len(seen) == 3:
            break
    assert all(drain.wait() == 0 for drain in drains)
    return list(seen.values())


result = globals()[sys.argv[2]]()
torch.save([result, [*model.linear.state_dict().values()]], folder / f"final-{job.rank}.pt")
