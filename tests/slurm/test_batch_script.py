"""The documented batch script, under a real Slurm."""

import os

import pytest
import torch

from tests.slurm.cluster import ADDRESSES, Slurm, patiently
from tests.support.kept import KeptJob, undisturbed
from tests.support.processes import ROOT, daemon


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with Slurm(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.start()
        secret = cluster.folder / "secret"
        cluster.run("shardkeep", "token", "--output", secret)
        cluster.run("shardkeep", "token", "--token-file", secret, "--user", "root", "-o", "token")
        flags = "--listen", f"{ADDRESSES['head']}:7470", "--state", cluster.folder / "db"
        with daemon("shardkeep-coordinator", *flags, "--token-file", secret):
            yield cluster


class Batch(KeptJob):
    def __init__(self, slurm, folder, *flags):
        super().__init__(folder)
        self._slurm = slurm
        script = ROOT / "tests/support/kept_script.py", folder, "--any-size", "--hold-at", 5, 20
        script += "--checkpoint-every", 100
        self.number = slurm.run(
            *("sbatch", "--parsable", "--time=60", f"--output={folder}/output"),
            *(ROOT / "deploy/slurm/train.sbatch", *flags, *script),
            SHARDKEEP_COORDINATOR="head:7470",
            SHARDKEEP_TOKEN_FILE=str(slurm.folder / "token"),
        )

    def await_step(self, step):
        def arrived():
            assert not self.has_ended(), self.output
            return self.latest_step() >= step

        patiently(arrived)

    def has_ended(self):
        return self._slurm.job(self.number)["JobState"] in ("COMPLETED", "FAILED", "NODE_FAIL")

    def assert_trained_once(self):
        patiently(self.has_ended)
        assert self.finals(), self.output
        expected = undisturbed(2, "--any-size")[0][0]["model"]
        torch.testing.assert_close(self.finals()[0]["model"], expected, atol=1e-4, rtol=0)
        assert self.repeats() <= 1


def test_it_saves_at_the_time_limit_and_resumes_when_it_is_requeued(slurm, tmp_path):
    job = Batch(slurm, tmp_path)
    job.await_step(5)
    cores = os.sched_getaffinity(0)
    trainers = slurm.run("pgrep", "-f", "python.*kept_script").split()
    assert [os.sched_getaffinity(int(pid)) for pid in trainers] == [cores, cores]
    slurm.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=5")
    patiently(lambda: "Its state after 5 steps is saved" in job.output)
    patiently(lambda: slurm.job(job.number)["Restarts"] == "1")
    slurm.run("scontrol", "update", f"JobId={job.number}", "TimeLimit=60")
    job.release(5)
    job.release(20)
    job.assert_trained_once()
    assert "resuming at step 5" in job.output
    assert slurm.job(job.number)["JobState"] == "COMPLETED"


def test_it_outlives_a_node(slurm, tmp_path):
    job = Batch(slurm, tmp_path, "--min-members", 1)
    job.await_step(5)
    slurm.set_link("node2", "down")
    job.release(5)
    job.await_step(20)
    patiently(lambda: slurm.state_of_nodes()[1].startswith("down"))
    job.release(20)
    job.assert_trained_once()
    assert slurm.job(job.number)["Restarts"] == "0"
