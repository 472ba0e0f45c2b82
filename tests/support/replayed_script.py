"""Scripts with much between their loops: replayed_script.py FOLDER STORY [RANK:PLACE...].

Each rank dies when it first comes to one of its places, and saves what its story returns.
"""

import tests.support.warm  # noqa: F401

# isort: split
import copy
import os
import random
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import shardkeep.torch as sk

folder, story, strikes = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
job = sk.init()
torch.manual_seed(0)
data = torch.randn(24, 8)
# The largest model has too many weights for the workers to keep its initial ones.
width = 70_000 if story.startswith("large") else 16
torch.manual_seed(0 if story == "large_teacher_seeded_alike" else job.rank)
random.seed(0)
model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 8))
model.register_buffer("offset", torch.randn(8), persistent=False)
optimizer = torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3)
level = "os" if story == "totals" else "p_g_os"
sk.group_sharded_parallel(model, optimizer, level, segment_size=8)


def reach(place):
    if f"{job.rank}:{place}" in strikes and not (mark := folder / f"struck-{place}").exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def loss_of(inputs, teacher=None):
    targets = inputs + model.offset if teacher is None else teacher(inputs) + model.offset
    return (model(inputs) - targets).square().mean()


def train(step, teacher=None):
    reach(f"step-{step}")
    loss_of(data[job.batch_indices(step, len(data), 4)], teacher).backward()
    optimizer.step()
    optimizer.zero_grad()


def epochs():
    """Uses job.epochs(), accumulates over three iterations, and has a layer that sits steps out."""
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    generator, history = torch.Generator().manual_seed(1), []
    for epoch in job.epochs(4):
        order = torch.randperm(len(data))
        noise = job.all_reduce(torch.rand(8, generator=generator if epoch == 2 else None))
        reach(f"head-{epoch}")
        track = [scheduler, generator, history]
        for step in optimizer.steps(6 * (epoch + 1), track, checkpoint_dir="ckpt"):
            inputs = data[order[step % 6 * 4 :][:4]] + noise + torch.rand(8, generator=generator)
            (
                model[0](inputs).square().mean() if step % 6 > 2 else loss_of(inputs, teacher)
            ).backward()
            reach(f"step-{step}")
            if step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
        history.append(job.all_reduce(loss_of(data).item()))
        scheduler.step()
        reach(f"tail-{epoch}")
        if job.rank == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], f"epoch-{epoch}.pt")
        future = sk.save("ckpt" if epoch % 2 else "milestones", optimizer)
        reach(f"save-{epoch}")
        future.result()
        with torch.no_grad():
            model[0].weight.mul_(0.9)
        if job.rank == 0:
            with open("ended", "a") as log:
                print(epoch, file=log)
    reach("end")
    job.barrier()
    return history, [torch.load(f"epoch-{epoch}.pt") for epoch in range(4)]


def totals():
    """Has epochs by totals alone, and stops two loops early, one of them after an evaluation."""
    indices = list(range(len(data)))
    for epoch in range(3):
        random.shuffle(indices)
        order = torch.randperm(len(data))[indices]
        for step in optimizer.steps(4 * (epoch + 1), checkpoint_dir="ckpt"):
            optimizer.zero_grad()
            loss_of(data[order[step % 4 * 4 :][:4]]).backward()
            reach(f"step-{step}")
            optimizer.step()
        if job.rank == 0:
            sk.save_group_sharded_model(model, f"epoch-{epoch}")
    optimizer.zero_grad()
    for step in optimizer.steps(100, checkpoint_dir="ckpt"):
        train(step)
        if step == 14:
            break
    reach("first-break")
    for step in optimizer.steps(200, checkpoint_dir="ckpt"):
        train(step)
        if job.all_reduce(loss_of(data).item()) > 0 and step == 17:
            break
    reach("second-break")
    job.barrier()
    return optimizer.committed_steps, [torch.load(f"epoch-{e}/model.pt") for e in range(3)]


def slow_save():
    for epoch in range(2):
        for step in optimizer.steps(2 * (epoch + 1)):
            train(step)
        if epoch == 0:
            future = sk.save("ckpt", optimizer)
            reach("save")
            future.result()
    return sorted(path.parent.name[:13] for path in Path("ckpt").glob("*/manifest.json"))


def state_dicts(epochs=range):
    for epoch in epochs(3):
        for step in optimizer.steps(2 * (epoch + 1), checkpoint_dir="ckpt"):
            train(step)
        torch.save(model.state_dict(), f"epoch-{epoch}.pt")


def state_dicts_in_epochs():
    state_dicts(job.epochs)


def gradients_never_cleared():
    for step in optimizer.steps(4):
        reach(f"step-{step}")
        loss_of(data).backward()
        optimizer.step()


def large_teacher():
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    for step in optimizer.steps(3):
        train(step, teacher)
    assert len(set(job.all_gather(teacher[0].weight.sum().item()))) == 1


large_teacher_seeded_alike = large_teacher
result = globals()[story]()
torch.save([list(result or ()), model.state_dict()], folder / f"final-{job.rank}.pt")
