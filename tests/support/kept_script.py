"""A script under `steps()` that uses all that is tracked: kept_script.py FOLDER [OPTIONS].

Each trainer appends a line to FOLDER/log for every iteration, and at the end saves its weights.
"""

import tests.support.warm  # noqa: F401

# isort: split
import argparse
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.optimizers import Counting

GLOBAL_BATCH = 12
parser = argparse.ArgumentParser()
add = parser.add_argument
add("folder", type=Path)
add("--level", default="os_g")
add("--steps", type=int, default=30)
add("--hold-at", type=int, nargs="*", default=[], help="steps that wait for FOLDER/go-STEP")
add("--any-size", action="store_true", help="nothing depends on how the batch is shared out")
add("--checkpoint-every", type=int)
add("--checkpoint-dir", help="by default FOLDER/ckpt")
add("--ballast", type=int, help="the first value of a frozen parameter of 110 MB")
add("--record", action="store_true", help="save each step's state dict as FOLDER/after-STEPS.pt")
add("--crash", nargs=3, metavar=("RANK", "STEP", "HOW"))
add("--always", action="store_true", help="crash at every try")
add("--clamp", action="store_true", help="write weights after the step")
add("--two-optimizers", action="store_true", help="one of them runs in the trainers")
add("--half", action="store_true")
add("--handle", help="a signal after which all ranks leave the loop")
add("--break-at", type=int)
add("--linger", action="store_true", help="the first rank ends after FOLDER/go-end")
add("--misfit", action="store_true", help="track one more object")
add("--dist", action="store_true")
add("--pace", type=float, default=0, help="seconds of idling in each step")
add("--pace-rank", type=int, help="the only rank that idles")
options = parser.parse_args()


def log(**fields):
    line = json.dumps({"rank": job.rank, "size": job.world_size, "pid": os.getpid(), **fields})
    with open(options.folder / "log", "a") as file:
        file.write(line + "\n")


def die_by_default(number, _):
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)


def crash_at(step, place):
    if not options.crash or options.crash[0] not in ("all", str(job.rank)):
        return
    if options.crash[1] != str(step):
        return
    how, _, where = options.crash[2].partition("@")
    mark = options.folder / f"crashed-{job.rank}"
    if (where or "backward") == place and (options.always or not mark.exists()):
        mark.touch()
        if how == "raise":
            raise RuntimeError("a bug in the loop")
        if how == "exit":
            sys.exit(3)
        if how == "misuse":
            job.all_reduce(1, "median")
        if how == "thread":
            threading.Thread(target=signal.pause).start()
            raise RuntimeError("a bug in the loop")
        if how == "reraise":
            signal.signal(signal.SIGTERM, die_by_default)
            how = "SIGTERM"
        if how == "hang":
            signal.pause()
        os.kill(os.getpid(), getattr(signal, how))


signals = []
if options.handle:
    signal.signal(getattr(signal, options.handle), lambda *_: signals.append(log(signalled=True)))
if options.dist:
    torch.distributed.init_process_group("gloo")
job = sk.init()
crash_at(0, "start")
token = job.broadcast(os.getpid())  # A restarted trainer must get the first answer again.
torch.manual_seed(0)
inputs = torch.randn(100, 12)
targets = inputs.cumsum(1).sin()
own = [] if options.any_size else [nn.BatchNorm1d(31), nn.Dropout(0.1)]
model = nn.Sequential(nn.Linear(12, 31), *own, nn.Tanh(), nn.Linear(31, 17), nn.Linear(17, 12))
matrices = [p for p in model.parameters() if p.ndim == 2 and options.two_optimizers]
rest = [p for p in model.parameters() if p.ndim != 2 or not matrices]
optimizer = torch.optim.AdamW(rest, 0.02, eps=1e-3)
later = [Counting(matrices, 0.02)] if matrices else []
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
if options.ballast:
    values = torch.arange(options.ballast, options.ballast + 27_500_000, dtype=torch.int32)
    model.ballast = nn.Parameter(values, requires_grad=False)
sk.group_sharded_parallel(
    model,
    [optimizer, *later] if later else optimizer,
    options.level,
    buffer_max_size=2**23 if options.ballast else 256,
    segment_size=20,
    param_dtype=torch.bfloat16 if options.half else None,
)
alias = model[0].bias.detach() if options.clamp else None
torch.manual_seed(job.rank)
random.seed(job.rank)
seen = {"steps": 0}
directory = options.checkpoint_dir or options.folder / "ckpt"
saving = {"checkpoint_dir": directory, "checkpoint_every": options.checkpoint_every}
track = [scheduler, seen, {}] if options.misfit else [scheduler, seen]

for step in optimizer.steps(
    options.steps, track=track, **saving if options.checkpoint_every else {}
):
    if options.record and job.rank == 0:
        torch.save(model.state_dict(), options.folder / f"after-{step}.pt")
    log(began=step)
    if (hang := options.folder / f"hang-{job.rank}").exists():
        hang.unlink()
        time.sleep(3600)
    while step in options.hold_at and not (options.folder / f"go-{step}").exists():
        time.sleep(0.01)
    batch = job.batch_indices(step, len(inputs), GLOBAL_BATCH)
    noise = 0 if options.any_size else random.random() / 100
    loss = nn.functional.mse_loss(model(inputs[batch] + noise), targets[batch])
    time.sleep(options.pace if options.pace_rank in (None, job.rank) else 0)
    loss.backward()
    crash_at(step, "backward")
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    for other in later:
        optimizer.zero_grad()
        crash_at(step, "between")
        other.step()
        other.zero_grad()
    if options.clamp:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.3, 0.3)
    crash_at(step, "tail")
    scheduler.step()
    optimizer.zero_grad()
    seen["steps"] += 1
    job.record(samples=len(batch), tokens=inputs[batch].numel(), loss=loss)
    if options.dist:
        torch.distributed.barrier()
    log(step=step, loss=job.all_reduce(loss.item(), "mean"))
    if step == options.break_at or (options.handle and job.all_reduce(len(signals), "max")):
        break

crash_at(options.steps, "end")
assert alias is None or torch.equal(alias, model[0].bias)
assert len(set(job.all_gather(token))) == 1
final = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "seen": seen}
if options.ballast:
    final["ballast"] = final["model"].pop("ballast")[::1000].clone()
final["later"] = [other.state_dict() for other in later]
while options.linger and job.rank == 0 and not (options.folder / "go-end").exists():
    time.sleep(0.01)
torch.save(final, options.folder / f"final-{job.rank}.pt")
