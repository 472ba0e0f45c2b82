"""Checkpoints in S3, against a real server on loopback."""

import os
import pathlib
import signal
import uuid

import pytest
import safetensors.torch
import torch

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.processes import DEADLINE, eventually, run
from tests.support.runs import assert_identical
from tests.support.stopped import shards_in, undisturbed_shards


@pytest.fixture
def s3(monkeypatch):
    from tests.support.s3 import S3  # The trainers import this module too.

    with S3() as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            monkeypatch.delenv(name)
        for name, value in server.variables.items():
            monkeypatch.setenv(name, value)
        server.make_bucket(uuid.uuid4().hex)
        yield server


def test_a_job_killed_in_mid_upload_resumes_at_another_size(tmp_path, s3):
    options = "--any-size", "--checkpoint-dir", f"s3://{s3.bucket}/a run", "--checkpoint-every", 10
    with KeptJob(tmp_path, *options, "--ballast", 1, "--hold-at", 15) as job:
        job.launch(2).await_step(15)
        eventually(lambda: s3.steps() == [10])
        s3.holds_parts = True
        job.release(15)
        assert s3.has_held.wait(DEADLINE)
        job.await_step(29)  # Training has not waited for the upload.
        job.launchers[0].kill()
        job.finish()
    s3.holds_parts = False
    assert s3.steps() == [10]
    assert s3.uploads()
    with KeptJob(tmp_path, *options, "--ballast", 2) as job:
        assert job.launch(3).finish() == [0], job.output
        assert f"resuming at step 10 from s3://{s3.bucket}/a run/step-00000010-" in job.output
        final, expected = job.finals()[0], undisturbed(2, "--any-size")[0][0]
    torch.testing.assert_close(final["model"], expected["model"], atol=1e-4, rtol=0)
    assert_identical(final["ballast"], torch.arange(1, 27_500_001, 1000, dtype=torch.int32))
    assert s3.steps() == [10, 20, 30]
    assert s3.uploads() == []
    assert [key for key in s3.objects() if "/." in key] == []


@pytest.mark.parametrize("mode", ["daemon", "embedded"])
def test_a_signal_to_every_process_saves_into_the_bucket(tmp_path, s3, mode):
    import psutil

    options = "--checkpoint-dir", f"s3://{s3.bucket}", "--checkpoint-every", 100
    with KeptJob(tmp_path, *options, "--hold-at", 7, flags=("--mode", mode)) as job:
        job.launch(2).await_step(7)
        launcher = psutil.Process(job.launchers[0].pid)
        for process in [launcher, *launcher.children(recursive=True)]:  # Slurm does this.
            process.send_signal(signal.SIGTERM)
        assert job.finish() == [128 + signal.SIGTERM], job.output
    assert s3.steps() == [7], job.output
    with KeptJob(tmp_path, *options, flags=("--mode", mode)) as job:
        assert job.launch(2).finish() == [0], job.output
        assert_same(job.finals(), undisturbed(2)[0])


def test_the_save_on_stopping_outlasts_an_outage(tmp_path, s3):
    options = "--checkpoint-dir", f"s3://{s3.bucket}", "--checkpoint-every", 100
    with KeptJob(tmp_path, *options, "--hold-at", 7) as job:
        job.launch(2).await_step(7)
        s3.down = True
        job.launchers[0].send_signal(signal.SIGTERM)
        eventually(lambda: s3.refused_writes > 8)  # Each attempt begins by writing a lock.
        # A scheduler may not wait for the store, so the state is already on disk.
        (copy,) = tmp_path.glob("shardkeep-*/step-*/manifest.json")
        assert_same(shards_in(copy.parent), undisturbed_shards(7))
        s3.down = False
        assert job.finish() == [128 + signal.SIGTERM], job.output
    assert s3.steps() == [7], job.output
    assert not copy.parent.exists()


def test_training_goes_on_while_the_store_is_silent(tmp_path, s3):
    options = "--checkpoint-dir", f"s3://{s3.bucket}", "--checkpoint-every", 16
    with KeptJob(tmp_path, *options, "--hold-at", 7) as job:
        job.launch(2).await_step(7)
        s3.answers.clear()
        job.release(7)
        job.await_step(29)
        s3.answers.set()
        assert job.finish() == [0], job.output
    assert s3.steps() == [16, 30], job.output


_RUN = {}


def begin(job, level):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(300, 200), torch.nn.BatchNorm1d(200))
    optimizer = torch.optim.AdamW(model.parameters())
    sk.group_sharded_parallel(model, optimizer, level, sync_buffers=True)
    _RUN.update(model=model, optimizer=optimizer)


def step_and_save(job, url):
    _RUN["model"](torch.randn(4, 300)).square().sum().backward()
    _RUN["optimizer"].step()
    return sk.save(url, _RUN["optimizer"], keep_last=2).result(), state(job)


def state(job):
    return {name: value.clone() for name, value in _RUN["model"].state_dict().items()}


def load(job, url):
    return sk.load(url, _RUN["optimizer"]), state(job)


def test_saves_loads_and_commands_through_an_outage_and_damage(tmp_path, s3):
    url = f"s3://{s3.bucket}/runs/é #1"
    with Cluster(2) as cluster:
        cluster.run(begin, level="os_g")
        assert_all_fail(cluster.attempt(load, url=url), sk.NoCheckpoint, "no checkpoint in")
        for given, kind, text in [
            ("s3://no-such-bucket/run", sk.ShardkeepError, "Check the bucket"),
            ("memory://run", sk.UsageError, "is not an object store"),
        ]:
            assert_all_fail(cluster.attempt(step_and_save, url=given), kind, text)
            assert_all_fail(cluster.attempt(load, url=given), kind, text)
        saved = [cluster.run(step_and_save, url=own)[0] for own in (url, pathlib.Path(url), url)]
        assert s3.steps() == [4, 5]

        s3.down = True
        assert_all_fail(
            cluster.attempt(step_and_save, url=url), sk.ShardkeepError, "Service Unavailable"
        )
        assert_all_fail(cluster.attempt(load, url=url), sk.ShardkeepError, "Service Unavailable")
        s3.down = False
        cluster.run(begin, level="p_g_os")
        assert_identical(cluster.run(load, url=url)[0], (5, saved[2][1]))

        assert saved[2][0] in run("shardkeep", "checkpoint", "inspect", url + "/").stdout
        assert run("shardkeep", "checkpoint", "export", url).returncode == 0
        found = s3.client.get_object(Bucket=s3.bucket, Key="runs/é #1/model.safetensors")
        assert_identical(safetensors.torch.load(found["Body"].read()), saved[2][1])

        shard = saved[2][0].split("/", 3)[3] + "/shard-00001.safetensors"
        s3.client.put_object(Bucket=s3.bucket, Key=shard, Body=b"short")
        assert "is truncated" in run("shardkeep", "checkpoint", "verify", url).stderr
        assert_identical(cluster.run(load, url=url)[0], (4, saved[1][1]))
        assert cluster.finish() == [0]
