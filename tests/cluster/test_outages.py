"""Jobs whose coordinator is cut off, gone or forgetful, and jobs that are suspended."""

import contextlib
import os
import shutil
import signal

import pytest

from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.processes import DEADLINE, daemon, eventually, status
from tests.support.relay import Relay
from tests.support.stopped import assert_saved

STEP = 6


@contextlib.contextmanager
def coordinator_at(folder, address="127.0.0.1:0"):
    flags = ("--listen", address, "--state", folder / "db", "--lease", 3)
    with daemon("shardkeep-coordinator", *flags) as process:
        yield process


def job_under(address, folder, *options, flags=()):
    flags = ("--job", "j", "--coordinator", address, *flags)
    job = KeptJob(folder, "--hold-at", STEP, 12, 18, *options, flags=flags).launch(2)
    eventually(lambda: sum(entry.get("began") == STEP for entry in job.log()) == 2)
    return job


def kill_a_trainer(job):
    os.kill(job.log()[-1]["pid"], signal.SIGKILL)
    job.release(STEP)


def have_a_trainer_restarted(job):
    job.strike("trainer", 1)
    eventually(lambda: sum(entry.get("began") == STEP for entry in job.log()) == 3)


def await_states(address, states):
    eventually(lambda: [member["state"] for member in status(address)["members"]] == states)


def test_a_job_outlasts_a_cut_a_frozen_holder_and_the_end_of_its_coordinator(tmp_path):
    with (
        coordinator_at(tmp_path) as coordinator,
        Relay(coordinator.address) as link,
        job_under(link.address, tmp_path) as job,
    ):
        link.open.clear()
        await_states(coordinator.address, ["lost", "lost"])
        job.release(STEP)
        job.await_step(12)
        link.open.set()
        await_states(coordinator.address, ["training", "training"])

        job.strike("worker", 1, signal.SIGSTOP)
        eventually(lambda: "its shards have no other copy" in job.output)
        assert job.add_node(1, options=["--half"]).wait(DEADLINE) == 1  # It replaces nobody.
        job.launchers.pop()
        job.strike("worker", 1, signal.SIGCONT)
        job.release(12)
        job.await_step(18)

        coordinator.kill()
        job.release(18)
        assert job.finish() == [0], job.output
        assert_same(job.finals(), undisturbed(2)[0])


@pytest.mark.parametrize("database", ["lost", "older"])
def test_workers_that_the_coordinator_cannot_take_back_save_without_it(tmp_path, database):
    (tmp_path / "backup").mkdir()
    with coordinator_at(tmp_path) as first, job_under(first.address, tmp_path) as job:
        if database == "older":
            first.send_signal(signal.SIGSTOP)
            for file in tmp_path.glob("db*"):
                shutil.copy(file, tmp_path / "backup")
            first.send_signal(signal.SIGCONT)
            have_a_trainer_restarted(job)
        first.kill()
        first.wait()
        with coordinator_at(tmp_path / "backup", first.address):
            kill_a_trainer(job)
            assert job.finish() != [0]
        assert_saved(job.output, STEP)


def test_a_break_saves_without_the_coordinator(tmp_path):
    options = ("--break-at", STEP, "--checkpoint-every", 100)
    with (
        coordinator_at(tmp_path) as coordinator,
        job_under(coordinator.address, tmp_path, *options) as job,
    ):
        coordinator.kill()
        job.release(STEP)
        assert job.finish() == [0], job.output
        assert_saved(job.output, STEP + 1)


def test_a_recovery_that_times_out_saves(tmp_path):
    with (
        coordinator_at(tmp_path) as coordinator,
        job_under(coordinator.address, tmp_path, flags=("--timeout", 10)) as job,
    ):
        have_a_trainer_restarted(job)  # The launcher then knows that the job recovers.
        coordinator.kill()
        kill_a_trainer(job)
        assert job.finish() == [1]
        assert "cannot reach the coordinator" in job.output
        assert_saved(job.output, STEP)
