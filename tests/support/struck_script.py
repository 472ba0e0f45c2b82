"""Loops with much around their step: struck_script.py FOLDER LOOP [PLACE [RANK [VICTIM]]].

The rank kills the victim when it first comes to the place. Each saves what its loop returns.
"""

import tests.support.warm  # noqa: F401

# isort: split
import collections
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.optim import lr_scheduler

import shardkeep.torch as sk
from tests.support.processes import words

given = dict(enumerate(sys.argv))
folder, place, rank, victim = Path(given[1]), given.get(3), int(given.get(4, 1)), given.get(5)
job = sk.init()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
sk.group_sharded_parallel(model, optimizer, "p_g_os", segment_size=4)


def reach(here):
    if (here, job.rank) != (place, rank) or (folder / "struck").exists():
        return
    (folder / "struck").touch()
    if victim == "job":
        sys.exit(3)
    if victim != "worker":
        os.kill(os.getpid(), signal.SIGKILL)
    members = json.loads(subprocess.check_output(words("shardkeep", "status", "--json")))["members"]
    os.kill(members[1 - rank]["worker_pid"], signal.SIGKILL)


def loss_at(step):
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + job.rank))
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def train(step):
    reach(f"step {step}")
    loss_at(step).backward()
    optimizer.step()
    optimizer.zero_grad()


def late_reader():
    scheduler, seen = lr_scheduler.ExponentialLR(optimizer, 0.9), []
    for step in optimizer.steps(8, track=[scheduler, seen]):
        train(step)
        time.sleep(0.3 * ((step, job.rank) == (4, 0)))  # The other rank reads long before.
        scheduler.step()
        seen.append(step)
        reach(f"read {step}")
        model[0].weight.norm().item()
    return seen, scheduler.last_epoch


def one_reader():
    for step in optimizer.steps(20):
        train(step)
        if job.rank == 0:
            model[0].weight.norm().item()
        job.barrier()


def evaluations():
    scheduler, history = lr_scheduler.ExponentialLR(optimizer, 0.9), {}
    for step in optimizer.steps(6, track=[scheduler, history]):
        train(step)
        with torch.no_grad():
            own = loss_at(100).item()
        reach(f"evaluation {step}")
        history[step] = job.all_reduce(own, "mean")
        scheduler.step()
    return history, scheduler.last_epoch


def averaging():
    average, counts = [torch.zeros(16, 8)], {"samples": 0}
    for step in optimizer.steps(8, track=[average, counts]):
        train(step)
        weight = model[0].weight.detach().clone()
        reach(f"average {step}")
        average[0].lerp_(weight, 0.5)
        counts["samples"] += job.rank == 0
        job.all_reduce(step)
    return average, counts


def clamping():
    for step in optimizer.steps(8):
        train(step)
        model[0].weight.norm().item()
        reach(f"clamp {step}")
        model[0].weight.data.clamp_(-0.1, 0.1)


def epochs(save=False):
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for epoch in range(4):
        for step in optimizer.steps(3 * (epoch + 1), track=[scheduler], checkpoint_dir="ckpt"):
            train(step)
        scheduler.step()
        if save:
            sk.save("ckpt", optimizer).result()
        with torch.no_grad():
            model[0].weight.mul_(0.9)
    return scheduler.last_epoch


def epochs_with_saves():
    return epochs(save=True)


def aliases():
    average, data = nn.Linear(8, 16).requires_grad_(False), torch.arange(8.0)
    state = {
        "average": [average.weight.data],
        "row": data[0],
        "counts": collections.defaultdict(int),
    }
    for step in optimizer.steps(8, track=[state]):
        state["average"][0].lerp_(model[0].weight.detach(), 0.1)
        state["row"] = data[step]
        state["counts"][step] += 1
        train(step)
    return average.weight, data, dict(state["counts"])


def leaving():
    for step in optimizer.steps(100):
        train(step)
        if step == 5:
            break
    optimizer.synchronize()
    return optimizer.committed_steps


result = globals()[given[2]]()
torch.save(
    [list(result) if isinstance(result, tuple) else result, model.state_dict()],
    folder / f"final-{job.rank}.pt",
)
