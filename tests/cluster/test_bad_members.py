"""One member cannot take the job down."""

import os
import signal

import pytest
import torch

from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.processes import DEADLINE, eventually


@pytest.mark.parametrize("flags", [(), ("--mode", "embedded", "--replicas", 1)])
def test_a_rank_that_hangs_is_shown_and_then_restarted_with_its_stack(tmp_path, flags):
    with KeptJob(tmp_path, "--crash", 1, 6, "hang", flags=("--timeout", 10, *flags)) as job:
        job.launch(2).await_step(6)
        eventually(lambda: job.status()["members"][1]["awaited_seconds"])
        assert "waiting for rank 1 since" in job.command("status").stdout
        assert "waiting for rank 1 since" in job.command("top", "--interval", 0.1).stdout
        assert [member["step"] for member in job.status()["members"]] == [6, 6]
        assert job.finish() == [0], job.output
        assert "rank 1's trainer hangs" in job.output
        assert "in crash_at" in job.output
        assert_same(job.finals(), undisturbed(2)[0])


@pytest.mark.parametrize(
    ("crash", "cause"), [((2, 9, "raise"), "a bug in the loop"), (("all", 9, "misuse"), "median")]
)
def test_a_joiner_with_which_the_job_cannot_step_is_sent_away(tmp_path, crash, cause):
    with KeptJob(tmp_path, "--any-size", "--hold-at", 8, "--crash", *crash) as job:
        job.launch(2).await_step(8)
        joiner = job.add_node(1)
        job.await_state(2, "joining")
        job.release(8)
        assert joiner.wait(DEADLINE) == 1
        assert job.finish() == [0, 1], job.output
        told = next(line for line in job.output.splitlines() if "had just joined" in line)
        assert cause in told
        expected = undisturbed(2, "--any-size")[0][0]["model"]
        torch.testing.assert_close(job.finals()[0]["model"], expected, atol=1e-4, rtol=0)


def test_a_second_fault_during_a_fall_back_is_survived(tmp_path):
    options = ("--checkpoint-every", 10, "--hold-at", 15, "--crash", 1, 0, "SIGKILL@start")
    (tmp_path / "crashed-1").touch()
    with KeptJob(tmp_path, *options) as job:
        job.launch(2).await_step(15)
        job.await_checkpoint(10)
        (tmp_path / "crashed-1").unlink()
        job.strike("worker", 0)
        eventually(lambda: job.output.count("falls back to its newest checkpoint") >= 2)
        job.release(15)
        assert job.finish() == [0], job.output
        assert_same(job.finals(), undisturbed(2)[0])


@pytest.mark.parametrize(("victim", "options"), [("worker", ()), ("trainer", ("--dist",))])
def test_a_fault_after_another_rank_has_finished_is_survived(tmp_path, victim, options):
    with KeptJob(tmp_path, *options, "--linger", flags=("--grace", 0)) as job:
        job.launch(2).await_state(1, "finished")
        if victim == "worker":
            job.strike("worker", 1)
            eventually(lambda: job.status().get("error"))
        else:
            os.kill(job.pid_of("trainer", 0), signal.SIGKILL)
        job.release("end")
        assert job.finish() == [0], job.output
        assert_same(job.finals(), undisturbed(2)[0])
