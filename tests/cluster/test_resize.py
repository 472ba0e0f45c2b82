"""Members that join and leave a running job."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.kept import KeptJob, undisturbed
from tests.support.processes import DEADLINE


def sizes(job):
    """The world sizes that the job has gone through."""
    seen = [entry["size"] for entry in job.log() if "step" in entry and entry["rank"] == 0]
    return [size for size, before in zip(seen, [0, *seen], strict=False) if size != before]


def assert_follows(job, *options):
    assert set(job.finish()) == {0}, job.output
    finals, losses = undisturbed(2, "--any-size", *options)
    assert job.losses() == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(job.finals()[0]["model"], finals[0]["model"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "leaver"),
    [
        (("--clamp",), "drain"),
        (("--level", "p_g_os"), "launcher"),
        (("--two-optimizers",), "drain"),
    ],
)
def test_two_three_two(tmp_path, options, leaver):
    with KeptJob(tmp_path, "--any-size", *options, "--hold-at", 9, 19) as job:
        job.launch(2).await_step(9)
        third = job.add_node(1)
        job.await_state(2, "joining")
        job.release(9)
        job.await_step(19)
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(job.command, "drain", 0) if leaver == "drain" else third.terminate()
            job.await_state(0 if asked else 2, "leaving")
            job.release(19)
        assert not asked or "has 2 member(s) now" in asked.result().stdout
        if not asked:
            assert job.launchers.pop().wait(DEADLINE) == 128 + signal.SIGTERM
        assert_follows(job, *options)
        assert sizes(job) == [2, 3, 2]
        steps = [e["step"] for e in job.log() if "step" in e and e["rank"] == 0]
        assert steps == list(range(30))
        assert len({entry["pid"] for entry in job.log()}) == 3
        assert len(job.finals()) == 2


@pytest.mark.parametrize("mode", ["daemon", "embedded"])
def test_with_min_members_the_survivors_go_on(tmp_path, mode):
    flags = ("--replicas", 1, "--min-members", 2, "--mode", mode)
    with KeptJob(tmp_path, "--any-size", "--hold-at", 9, 19, flags=flags) as job:
        job.launch(3).await_step(9)
        job.strike("worker", 0)
        job.release(9)
        job.await_step(19)
        assert [(m["rank"], m["trainer_rank"]) for m in job.status()["members"]] == [(1, 0), (2, 1)]
        refusal = job.command("drain", 1)
        assert refusal.returncode == 1
        assert "must keep 2 member(s)" in refusal.stderr
        job.strike("worker", 2)  # One too many, so it is replaced.
        job.release(19)
        assert_follows(job)
        assert sizes(job) == [3, 2]


def test_sigterm_drains_a_worker_and_a_process_group_is_made_anew(tmp_path):
    with KeptJob(
        tmp_path, "--any-size", "--dist", "--hold-at", 9, flags=("--min-members", 1)
    ) as job:
        job.launch(2).await_step(9)
        job.strike("worker", 0, signal.SIGTERM)
        job.await_state(0, "leaving")
        job.release(9)
        assert_follows(job)
        assert sizes(job) == [2, 1]
