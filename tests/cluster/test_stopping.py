"""A job under `steps()` that ends short of its total saves first."""

import os
import re
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.processes import (
    DEADLINE,
    ROOT,
    daemon,
    eventually,
    run,
    started,
    taken_port,
    words,
)
from tests.support.stopped import assert_saved

EMBEDDED = ("--mode", "embedded")
STEP = 6


def held(folder, *options, flags=()):
    """Returns a job whose ranks all wait in one step. Its launcher leads a process group."""
    job = KeptJob(folder, "--hold-at", STEP, *options, flags=flags)
    # Under nohup, the job would inherit that SIGHUP is ignored.
    return job.launch(2, prefix=["env", "--default-signal=HUP", "setsid"])


def await_all(job):
    eventually(lambda: sum(entry.get("began") == STEP for entry in job.log()) == 2)


def send(job, target, number):
    launcher = job.launchers[0].pid
    if target == "everyone":  # As Slurm does.
        for process in [psutil.Process(launcher), *psutil.Process(launcher).children(True)]:
            os.kill(process.pid, number)
    elif target in ("run", "group"):
        os.kill(launcher if target == "run" else -launcher, number)
    else:
        job.strike(target, 1, number)


@pytest.mark.parametrize(
    ("target", "number", "flags"),
    [
        ("run", signal.SIGTERM, ()),
        ("everyone", signal.SIGTERM, ("--replicas", 1)),
        ("group", signal.SIGINT, ()),
        ("group", signal.SIGHUP, EMBEDDED),
        ("run", signal.SIGUSR1, (*EMBEDDED, "--replicas", 1)),
        ("trainer", signal.SIGUSR2, ()),
    ],
)
def test_a_signal_saves(tmp_path, target, number, flags):
    with held(tmp_path, flags=flags) as job:
        await_all(job)
        send(job, target, number)
        assert job.finish() == [128 + number], job.output
        assert_saved(job.output, STEP)


def test_a_job_resumes_from_that_save_with_the_bits_of_an_undisturbed_one(tmp_path):
    with held(tmp_path, "--checkpoint-every", 100) as job:
        await_all(job)
        job.launchers[0].terminate()
        assert job.finish() == [143]
        job.release(STEP)
        assert job.launch(2).finish() == [143, 0]
        assert f"resuming at step {STEP}" in job.output
        assert_same(job.finals(), undisturbed(2)[0])


@pytest.mark.parametrize(
    ("name", "flags", "code"), [("SIGTERM", ("--grace", 60), 143), ("SIGUSR1", EMBEDDED, 0)]
)
def test_workers_outlive_a_handler_and_save_if_it_does_not(tmp_path, name, flags, code):
    with held(tmp_path, "--handle", name, flags=flags) as job:
        await_all(job)
        send(job, "group", getattr(signal, name))
        eventually(lambda: len({entry["rank"] for entry in job.log() if "signalled" in entry}) == 2)
        job.release(STEP)
        assert job.finish() == [code], job.output
        assert len(job.finals()) == 2
        assert_saved(job.output, STEP + 1)


OWN_HANDLER = """
import tests.support.warm
import pathlib, signal, sys, torch, shardkeep.torch as sk
signals, job, model = [], sk.init(), torch.nn.Linear(3, 3)
signal.signal(signal.SIGUSR1, lambda *_: signals.append(1))
optimizer = torch.optim.AdamW(model.parameters())
sk.group_sharded_parallel(model, optimizer, sys.argv[1], segment_size=0)
while not job.all_reduce(len(signals), "max"):
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    pathlib.Path(f"ready-{job.rank}").touch()
sk.save("ckpt", optimizer).result()
"""


def test_a_plain_loops_own_handler_saves(tmp_path, level):
    (script := tmp_path / "script.py").write_text(OWN_HANDLER)
    command = words("shardkeep", "run", "-n", 2, script, level)
    with started(command, cwd=tmp_path) as launcher:
        eventually(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        launcher.send_signal(signal.SIGUSR1)
        launcher.wait(DEADLINE)
    assert len(list(tmp_path.glob("ckpt/step-*/manifest.json"))) == 1


@pytest.mark.parametrize(
    ("crash", "flags", "code", "cause"),
    [
        ((1, STEP, "exit"), (), 3, "rank 1's trainer"),
        (("all", STEP, "misuse"), (), 1, "has raised UsageError: op is 'median'"),
        (("all", STEP, "raise"), (*EMBEDDED, "--replicas", 1), 1, "a bug in the loop"),
        ((1, STEP, "thread"), ("--max-restarts", 0), 1, "a bug in the loop"),
        ((1, STEP, "raise"), EMBEDDED, 1, "a bug in the loop"),
    ],
)
def test_a_failure_saves(tmp_path, crash, flags, code, cause):
    with KeptJob(tmp_path, "--crash", *crash, "--always", flags=flags) as job:
        assert job.launch(2).finish() == [code], job.output
        assert cause in job.output
        assert_saved(job.output, STEP)


@pytest.mark.parametrize(("total", "flags"), [(STEP + 1, ()), (30, EMBEDDED)])
def test_a_break_saves_into_a_checkpoint_directory(tmp_path, total, flags):
    options = ("--steps", total, "--break-at", STEP, "--checkpoint-every", 100)
    with KeptJob(tmp_path, *options, flags=flags) as job:
        assert job.launch(2).finish() == [0], job.output
        assert_saved(job.output, STEP + 1)


def test_embedded_workers_beside_a_process_group_save_and_restart_from_there(tmp_path):
    options = ("--dist", "--crash", 1, STEP, "SIGKILL", "--checkpoint-every", 100)
    with KeptJob(tmp_path, *options, flags=(*EMBEDDED, "--replicas", 1)) as job:
        assert job.launch(2).finish() == [0], job.output
        assert f"resuming at step {STEP}" in job.output
        assert_same(job.finals(), undisturbed(2)[0])


@pytest.mark.parametrize("how", ["SIGTERM", "reraise", "raise"])
def test_ranks_without_a_launcher_save(tmp_path, how):
    with taken_port(listening=False) as master:
        port = master.split(":")[1]
    script = words(
        "python", ROOT / "tests/support/kept_script.py", tmp_path, "--crash", 0, STEP, how
    )
    place = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    with (
        started(script, place | {"RANK": "0"}, **options) as first,
        started(script, place | {"RANK": "1"}, **options) as second,
    ):
        outputs = [process.communicate(timeout=DEADLINE)[1] for process in (first, second)]
    assert (first.returncode, second.returncode) == (1 if how == "raise" else -15, 1), outputs
    for output in outputs:
        assert_saved(output, STEP)


def test_a_rank_without_a_launcher_is_saved_from_its_twin(tmp_path):
    script = ROOT / "tests/support/kept_script.py", tmp_path, "--crash", 1, STEP, "SIGKILL"
    command = words(
        "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *script
    )
    with started(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert f"Its state after {STEP} steps is saved" in process.communicate(timeout=DEADLINE)[1]


def test_a_failed_save_means_a_copy_in_the_working_directory_and_a_failed_exit(tmp_path):
    with held(tmp_path, "--handle", "SIGUSR1", "--checkpoint-every", 100) as job:
        await_all(job)
        shutil.rmtree(tmp_path / "ckpt")
        (tmp_path / "ckpt").touch()
        send(job, "run", signal.SIGUSR1)
        eventually(lambda: any("signalled" in entry for entry in job.log()))
        job.release(STEP)
        assert job.finish() == [1]
        assert "could not be saved in its own directory" in job.output
        aside, fallback = re.search(r"move (\S+) aside, and copy (\S+) to its", job.output).groups()
        os.rename(aside, tmp_path / "aside")
        shutil.copytree(fallback, aside)
        assert job.launch(2).finish() == [1, 0]
        assert f"resuming at step {STEP + 1}" in job.output
        assert_same(job.finals(), undisturbed(2)[0])


def test_a_save_that_no_worker_reports_means_a_failed_exit(tmp_path):
    with held(tmp_path, flags=("--lease", 3)) as job:
        await_all(job)
        for rank in range(2):
            job.strike("worker", rank, signal.SIGSTOP)
        send(job, "run", signal.SIGTERM)
        assert job.finish() == [1]
        assert "no worker has reported a save" in job.output


def test_a_stop_does_not_outrank_a_later_checkpoint_of_another_job(tmp_path):
    other = tmp_path / "other"
    other.mkdir()
    with held(tmp_path, "--checkpoint-every", 100) as job:
        with KeptJob(other, "--checkpoint-every", 100) as later:
            assert later.launch(2).finish() == [0]
        await_all(job)
        shutil.copytree(other / "ckpt", tmp_path / "ckpt", dirs_exist_ok=True)
        send(job, "run", signal.SIGTERM)
        assert job.finish() == [143]
        assert f"ckpt/overtaken/step-{STEP:08}-1, apart from a later checkpoint" in job.output
        assert [path.name for path in tmp_path.glob("ckpt/step-*")] == ["step-00000030-1"]


def test_a_second_interrupt_skips_the_save(tmp_path):
    with held(tmp_path, "--handle", "SIGINT", flags=("--grace", 600)) as job:
        await_all(job)
        send(job, "run", signal.SIGINT)
        eventually(lambda: "Another Ctrl-C" in job.output)
        # A repeat that comes very soon is taken for a wrapper's copy of the first.
        eventually(lambda: job.launchers[0].send_signal(signal.SIGINT) or job.launchers[0].poll())
        assert job.finish() == [130]
        assert not list(tmp_path.glob("shardkeep-*"))


def test_a_host_that_twins_cover_just_leaves_and_the_last_one_saves(tmp_path):
    listen = ("--listen", "127.0.0.1:0", "--state", tmp_path / "db")
    with daemon("shardkeep-coordinator", *listen) as coordinator:
        flags = ("--nnodes", 2, "--job", "j", "--coordinator", coordinator.address, "--replicas", 1)
        with KeptJob(tmp_path, "--hold-at", STEP, flags=flags) as job:
            await_all(job.launch(1).launch(1))
            for launcher in job.launchers:
                assert "is saved" not in job.output
                launcher.terminate()
                assert launcher.wait(DEADLINE) == 143
            assert_saved(job.output, STEP)


ALONE = """
import tests.support.warm
import shutil, sys
import torch
import shardkeep.torch as sk

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Dropout())
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
sk.group_sharded_parallel(model, optimizer, "os_g")
try:
    for step in optimizer.steps(6, checkpoint_dir="ckpt"):
        model(torch.randn(8, 4)).sum().backward()
        assert step != 3 or not {"finally", "inside"} & {*sys.argv}
        optimizer.step()
        if step == 2 and "inside" in sys.argv:
            sk.save("ckpt", optimizer).result()
        scheduler.step()
        optimizer.zero_grad()
finally:
    if "finally" in sys.argv:
        sk.save("last", optimizer).result()
if "removed" in sys.argv:
    shutil.rmtree("ckpt")
    sys.exit(1)
print({name: value.tolist() for name, value in model.state_dict().items()})
"""


def run_alone(folder, *arguments):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(ALONE)
    return run("python", "train.py", *arguments, prefix=("env", "-C", folder))


@pytest.mark.parametrize(("habit", "steps"), [("finally", 3), ("inside", 3), ("removed", 6)])
def test_the_scripts_own_saves_do_not_spoil_that_of_a_stop(tmp_path, habit, steps):
    assert run_alone(tmp_path, habit).returncode == 1
    if habit == "inside":  # A second stop at the same place makes no further copy.
        saved = sorted(tmp_path.glob("ckpt/step-*"))
        assert f"is saved in {saved[-1]}." in run_alone(tmp_path, habit).stderr
        assert sorted(tmp_path.glob("ckpt/step-*")) == saved
    resumed = run_alone(tmp_path)
    assert f"resuming at step {steps}" in resumed.stderr
    assert resumed.stdout == run_alone(tmp_path / "calm").stdout != ""


PADDLE = """
import os, signal, time
import paddle
import shardkeep.paddle as sk

model = paddle.nn.Linear(4, 4)
optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
sk.group_sharded_parallel(model, optimizer, "os_g")
for step in optimizer.steps(6):
    if step == 3:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    model(paddle.ones([2, 4])).sum().backward()
    optimizer.step()
    optimizer.clear_grad()
"""


def test_a_frameworks_crash_report_does_not_count_as_a_handler(tmp_path):
    result = run("python", "-c", PADDLE, prefix=("env", "-C", tmp_path))
    assert result.returncode == -signal.SIGTERM
    assert "after 3 steps is saved in" in result.stderr
