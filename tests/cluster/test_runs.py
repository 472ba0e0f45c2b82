"""Starts of one job, told apart by --run-id, on a coordinator that outlasts them."""

import pytest

from tests.support.kept import KeptJob
from tests.support.processes import daemon, eventually, fetch, status


@pytest.fixture
def coordinator(tmp_path):
    flags = ("--listen", "127.0.0.1:0", "--metrics-port", 0, "--state", tmp_path / "db")
    with daemon("shardkeep-coordinator", *flags, "--lease", 4) as process:
        yield process.address


@pytest.fixture
def job_of(coordinator, tmp_path_factory):
    def make(run_id, *options, flags=()):
        flags = ("--coordinator", coordinator, "--job", "it", "--run-id", run_id, *flags)
        return KeptJob(tmp_path_factory.mktemp("run"), *options, flags=flags)

    return make


def has_failed(coordinator):
    page = fetch(f"{status(coordinator)['coordinator']['metrics_address']}/metrics")
    return 'shardkeep_job_failed{job_name="it"} 1' in page


def test_another_run_waits_for_the_end_of_the_last_and_does_not_join_it(job_of):
    with job_of("old", "--hold-at", 5) as old, job_of("new") as new:
        old.launch(2).await_step(5)
        assert new.launch(2, "--timeout", 1).finish() == [1]
        assert "waiting for another run" in new.output
        new.launchers.clear()
        new.launch(2)
        old.launchers[0].kill()
        assert new.finish() == [0], new.output
        assert len(new.losses()) == 30


def test_a_run_that_has_given_up_does_not_start_over(job_of, coordinator):
    with job_of("one", "--crash", 1, 3, "raise", "--always", flags=("--max-restarts", 0)) as job:
        assert job.launch(2).finish() == [1]
        assert has_failed(coordinator)
        logged = job.log()
        assert job.launch(2).finish() == [1, 1]
        assert "this run has given up" in job.output
        assert job.log() == logged
    with job_of("two") as job:
        assert job.launch(2).finish() == [0], job.output
        assert not has_failed(coordinator)


def test_a_run_that_has_lost_its_state_does_not_start_from_step_0(job_of, coordinator):
    with job_of("one", "--hold-at", 5) as job:
        job.launch(2).await_step(5)
        eventually(lambda: job.status()["members"][0]["step"] == 5)
        job.strike("worker", 1)
        job.release(5)
        assert job.finish() == [1]
        logged = job.losses()
        assert job.launch(2).finish() == [1, 1]
        assert "has not resumed from a checkpoint" in job.output
        assert job.losses() == logged
        assert has_failed(coordinator)
        assert job.launch(2).finish() == [1, 1, 1]
        assert "has given up" not in job.output


def test_a_run_resumes_after_a_stop(job_of):
    with job_of("one", "--hold-at", 5, "--checkpoint-every", 100) as job:
        job.launch(2).await_step(5)
        eventually(lambda: job.status()["members"][0]["step"] == 5)
        job.launchers[0].terminate()
        job.finish()
        job.release(5)
        assert job.launch(2).finish() == [143, 0], job.output


def test_a_node_that_the_run_has_finished_without_is_not_needed(job_of):
    with job_of(
        "one", "--any-size", "--hold-at", 5, flags=("--nnodes", 2, "--min-members", 1)
    ) as job:
        job.launch(1, "--node-rank", 0).launch(1, "--node-rank", 1).await_step(5)
        eventually(lambda: job.status()["members"][0]["step"] == 5)
        job.launchers[1].terminate()
        eventually(lambda: "leaving the job" in job.output)
        job.release(5)
        assert job.finish() == [0, 143], job.output
        assert job.launch(1, "--node-rank", 1).finish() == [0, 143, 0], job.output
        assert "has finished without this node" in job.output
