"""Jobs under `steps()` whose processes die or freeze."""

import random
import signal
import time

import pytest
import torch

from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.models import mlp, train, weights, wrapped
from tests.support.processes import daemon, run
from tests.support.runs import run_unsharded

SHORT_LEASE = ("--lease", 4)


def assert_undisturbed(job, ranks, *options, faults=1):
    assert set(job.finish()) == {0}, job.output
    assert_same(job.finals(), undisturbed(ranks, *options)[0])
    assert job.repeats() <= faults


def strike_in_turn(job, victims, seed):
    """Each at a drawn moment of a step. The script waits at step 29, so none comes too late."""
    draw = random.Random(seed)
    for victim, rank, signal_number in victims:
        job.await_step(min(job.latest_step() + draw.randint(2, 4), 29))
        time.sleep(draw.random() / 30)
        job.strike(victim, rank, signal_number)
    job.release(29)


@pytest.mark.parametrize(
    ("options", "transport"),
    [(("--level", "os"), "shm"), ((), "gloo"), (("--level", "p_g_os", "--half"), "shm")],
)
def test_kills_change_no_bit(tmp_path, options, transport):
    flags = ("--replicas", 1, "--transport", transport)
    with KeptJob(tmp_path, *options, "--hold-at", 29, "--pace", 0.02, flags=flags) as job:
        victims = [("trainer", 1), ("coordinator", 0), ("worker", 0)]
        strike_in_turn(
            job.launch(2), [(*victim, signal.SIGKILL) for victim in victims], str(options)
        )
        assert_undisturbed(job, 2, *options, faults=2)
        assert "What it has written or loaded until now is discarded" in job.output


def test_frozen_processes_are_replaced(tmp_path):
    flags = ("--replicas", 1, *SHORT_LEASE)
    with KeptJob(tmp_path, "--hold-at", 29, "--pace", 0.02, flags=flags) as job:
        victims = [("worker", 1, signal.SIGSTOP), ("trainer", 0, signal.SIGSTOP)]
        strike_in_turn(job.launch(2), victims, 0)
        assert_undisturbed(job, 2, faults=2)


@pytest.mark.quick
def test_an_embedded_worker_comes_back_from_its_twin(tmp_path):
    flags = ("--replicas", 1, "--mode", "embedded")
    options = ("--hold-at", 29, "--pace", 0.02, "--crash", 1, 3, "raise")
    with KeptJob(tmp_path, *options, flags=flags) as job:
        job.launch(2).await_step(5)
        strike_in_turn(job, [("trainer", 0, signal.SIGKILL)], 1)
        assert_undisturbed(job, 2, faults=2)


@pytest.mark.parametrize("crash", [(0, 7, "raise@tail"), (1, 30, "SIGKILL@end")])
def test_a_trainer_needs_no_twin_wherever_it_dies(tmp_path, crash):
    with KeptJob(tmp_path, "--crash", *crash) as job:
        assert_undisturbed(job.launch(2), 2)


def test_trainers_with_a_process_group_restart_together(tmp_path):
    with KeptJob(tmp_path, "--dist", "--crash", 1, 7, "SIGKILL") as job:
        assert_undisturbed(job.launch(2), 2)
        assert len({entry["pid"] for entry in job.log()}) == 4


def test_writes_after_the_step_commit_with_it(tmp_path):
    options = ("--clamp", "--hold-at", 9)
    with KeptJob(tmp_path, *options, flags=("--replicas", 1)) as job:
        job.launch(2).await_step(9)
        job.strike("worker", 1)
        job.release(9)
        assert_undisturbed(job, 2, "--clamp")


def test_a_crash_before_those_writes_are_committed_undoes_the_step(tmp_path):
    with KeptJob(tmp_path, "--clamp", "--crash", 1, 7, "SIGKILL@tail") as job:
        assert_undisturbed(job.launch(2), 2, "--clamp")


def test_a_host_that_is_cut_off_rejoins_and_a_lost_one_is_replaced(hosts, tmp_path):
    listen = ("--listen", f"{hosts[0].address}:0", "--state", tmp_path / "state.db", *SHORT_LEASE)
    with daemon("shardkeep-coordinator", *listen, prefix=hosts[0].prefix) as coordinator:
        flags = ("--nnodes", 2, "--job", "hosts", "--coordinator", coordinator.address)
        options = ("--hold-at", 9, 19)
        with KeptJob(
            tmp_path, *options, flags=(*flags, "--replicas", 1), prefix=hosts[0].prefix
        ) as job:
            for rank, host in enumerate(hosts):
                job.launch(1, "--node-rank", rank, prefix=host.prefix)
            job.await_step(9)
            hosts[1].set_wire("down")
            job.release(9)
            job.await_state(1, "lost")
            hosts[1].set_wire("up")
            job.await_step(19)
            job.launchers.pop().kill()
            job.release(19)
            job.await_state(1, "lost", "stopped")
            job.launch(1, prefix=hosts[1].prefix)
            assert_undisturbed(job, 2, faults=2)


def test_without_a_twin_the_job_falls_back_to_its_checkpoint_and_says_so(tmp_path):
    with KeptJob(tmp_path, "--checkpoint-every", 10, "--hold-at", 25) as job:
        job.launch(2).await_step(25)
        job.await_checkpoint(20)
        job.strike("worker", 1)
        job.release(25)
        assert job.finish() == [0], job.output
        assert "The job falls back to its newest checkpoint" in job.output
        assert "resuming at step 20" in job.output
        assert_same(job.finals(), undisturbed(2)[0])


def test_with_neither_it_ends_and_names_both_remedies(tmp_path):
    with KeptJob(tmp_path, "--hold-at", 5, flags=("--grace", 0)) as job:
        job.launch(2).await_step(5)
        job.strike("worker", 1)
        assert job.finish() == [1]
        assert "--replicas 1 gives one. There is no checkpoint_dir" in job.output


def test_a_crash_loop_ends_with_a_checkpoint(tmp_path):
    options = ("--crash", 1, 7, "raise", "--always")
    with KeptJob(tmp_path, *options, flags=("--max-restarts", 1, "--job", "loop")) as job:
        assert job.launch(2).finish() == [1]
        assert job.output.count("RuntimeError: a bug in the loop") == 2
        assert "after 1 restart(s) with no step in between" in job.output
        assert f"after 7 steps is saved in {tmp_path}/shardkeep-loop/" in job.output
    assert run("shardkeep", "checkpoint", "verify", tmp_path / "shardkeep-loop").returncode == 0
    (tmp_path / "shardkeep-loop").rename(tmp_path / "ckpt")
    with KeptJob(tmp_path, "--checkpoint-every", 100) as job:
        assert_undisturbed(job.launch(2), 2, faults=3)


PLAIN = """
import tests.support.warm
import os, signal, sys, torch, shardkeep.torch as sk
from tests.support.models import error_of, mlp, sgd
job = sk.init()
torch.manual_seed(0)
model = mlp()
optimizer = sgd(model.parameters())
sk.group_sharded_parallel(model, optimizer, "os_g")
step = first = optimizer.committed_steps if sys.argv[2] == "resumes" else 0
while step < 8:
    try:
        error_of(model, step, job.rank).backward()
        if (job.rank, step, first) == (1, 4, 0):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        assert model[0].weight.grad is not None
        optimizer.zero_grad()
        step += 1
    except sk.StepAborted:
        if sys.argv[2] != "resumes":
            raise
        step = optimizer.committed_steps
torch.save(model.state_dict(), f"{sys.argv[1]}/{job.rank}.pt")
"""


def eight_steps(run):
    model, optimizer = wrapped(run, mlp())
    train(run, model, optimizer, range(8))
    return weights(model)


def test_a_plain_loop_is_restarted_only_if_it_reads_committed_steps(tmp_path):
    (script := tmp_path / "plain.py").write_text(PLAIN)
    result = run("shardkeep", "run", "-n", 2, script, tmp_path, "replays")
    assert result.returncode == 137
    assert "Restarting" not in result.stderr
    result = run("shardkeep", "run", "-n", 2, script, tmp_path, "resumes")
    assert result.returncode == 0, result.stderr
    for rank in range(2):
        final = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(dict(final), run_unsharded(eight_steps, 2))
