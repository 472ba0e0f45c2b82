"""What is deleted from a directory of checkpoints, who may save there, and whose are loaded."""

import contextlib
import json
import os
import shlex
import shutil
import stat
import subprocess
import threading

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.cluster.test_checkpoints import FIXTURE, build, flip, listed, loop, take
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.models import mlp, sgd, weights
from tests.support.processes import daemon, eventually, run

# ---- What is deleted


def train_and_save(job, folder, saves, keep_last, load=True, spoil_at=None):
    """Resumes if it is told to, and saves after each further step."""
    model, optimizer, scheduler = parts = build(job, "os_g")
    first = sk.load(folder, optimizer, track=[scheduler]) if load else 0
    for step in range(first, first + saves):
        take([step], job, *parts)
        if step == spoil_at:
            model.half_way.data[-1, -1] = torch.inf
        sk.save(folder, optimizer, track=[scheduler], keep_last=keep_last).result()
    return first


def test_what_the_user_has_put_there_stays_and_never_outranks(cluster_of, tmp_path):
    cluster, old, folder = cluster_of(2), tmp_path / "old", tmp_path / "moved"
    cluster.run(train_and_save, folder=old, saves=4, keep_last=None, load=False)
    shutil.copytree(old, folder, ignore=shutil.ignore_patterns(".shardkeep-lock*"))
    copies = ["step-1-20250101", "step-00000001-20250101", "step-00000001-9"]
    for name in copies:
        shutil.copytree(folder / "step-00000001-1", folder / name)
    (folder / "step-7-0").write_text("samples")
    (folder / "step-00000005-5").write_text("This has the name of the next checkpoint.")
    (folder / "step-00000009-50").mkdir()
    (folder / "step-00000009-50/manifest.json").write_text("{}")
    (folder / "step-00000001-1/notes").write_text("notes")
    (folder / "best").symlink_to("step-00000002-2")
    shutil.rmtree(folder / "step-00000003-3")
    (folder / "step-00000003-3").symlink_to(old / "step-00000003-3")
    before = set(listed(folder))

    assert cluster.run(train_and_save, folder=folder, saves=2, keep_last=1) == [4, 4]
    assert set(listed(folder)) == before - {"step-00000004-4"} | {"step-00000006-7"}
    assert listed(folder / "step-00000001-1") == ["notes"]
    assert run("shardkeep", "checkpoint", "verify", folder).returncode == 0


def test_only_a_job_that_resumes_prunes_an_earlier_ones(cluster_of, tmp_path):
    cluster = cluster_of(2)
    shutil.copytree(FIXTURE / "step-00000003-1", tmp_path / "step-00000003-1")
    shutil.copytree(FIXTURE / "step-00000003-1", tmp_path / "step-00000003-20250101")
    shutil.copytree(FIXTURE / "step-00000003-1", tmp_path / "step-00000004-2.partial")
    assert cluster.run(train_and_save, folder=tmp_path, saves=2, keep_last=1) == [3, 3]
    assert listed(tmp_path) == ["step-00000003-20250101", "step-00000005-3"]
    cluster.run(train_and_save, folder=tmp_path, saves=6, keep_last=1, load=False)
    assert listed(tmp_path) == ["step-00000003-20250101", "step-00000005-3", "step-00000006-9"]


def test_weights_that_are_not_finite_push_no_finite_ones_out(cluster_of, tmp_path):
    options = {"folder": tmp_path, "keep_last": 2}
    cluster_of(2).run(train_and_save, saves=5, load=False, spoil_at=3, **options)
    cluster_of(2).run(train_and_save, saves=2, **options)
    found = json.loads(run("shardkeep", "checkpoint", "inspect", "--json", tmp_path).stdout)
    assert {one["steps"]: one["finite"] for one in found} == {7: False, 6: False, 3: True, 2: True}


@contextlib.contextmanager
def unreadable(path):
    """Not even root can open a socket, so one takes the file's place."""
    aside = path.rename(path.with_name("aside"))
    os.mknod(path, 0o600 | stat.S_IFSOCK)
    yield
    aside.replace(path)


def test_what_cannot_be_read_or_has_failed_its_checksum_does_not_count(cluster_of, tmp_path):
    cluster, options = cluster_of(2), {"folder": tmp_path, "saves": 1, "keep_last": 3}
    cluster.run(train_and_save, folder=tmp_path, saves=5, keep_last=None, load=False)
    with unreadable(tmp_path / "step-00000005-5/shard-00001.safetensors"):
        outcomes = cluster.attempt(train_and_save, **options)
        assert_all_fail(outcomes, sk.ShardkeepError, "shard-00001.safetensors cannot be read")
    flip(tmp_path / "step-00000004-4/shard-00000.safetensors", -40)
    assert run("shardkeep", "checkpoint", "verify", tmp_path).returncode == 1
    with unreadable(tmp_path / "step-00000001-1/shard-00000.safetensors"):
        assert cluster.run(train_and_save, **options) == [5, 5]
    assert [int(name[-1]) for name in listed(tmp_path)] == [1, 3, 4, 5, 6]


# ---- Whose checkpoint is loaded


def wrapped(name, seed):
    torch.manual_seed(seed)
    model = mlp()
    optimizer = sgd(model.parameters())
    sk.group_sharded_parallel(model, optimizer, "os_g", name=name)
    return model, optimizer


def share_a_directory(job, folder):
    models = {name: wrapped(name, seed) for seed, name in enumerate(["policy", "value"])}
    _, namesake = wrapped("policy", 2)
    saved = {name: weights(model) for name, (model, _) in models.items()}
    path = sk.save(folder, models["policy"][1], keep_last=1).result()
    with pytest.raises(sk.UsageError, match='has one of another model, "policy"') as error:
        sk.load(folder, models["value"][1])
    assert not isinstance(error.value, sk.NoCheckpoint)
    sk.save(folder, models["value"][1], keep_last=1).result()
    with pytest.raises(sk.UsageError, match="its own name or its own directory"):
        sk.save(folder, namesake, keep_last=1).result()

    for name in models:
        model, optimizer = wrapped(name, 3)
        sk.load(folder, optimizer)
        assert_same(weights(model), saved[name])
    renamed, optimizer = wrapped("renamed", 4)
    sk.load(path, optimizer)
    assert_same(weights(renamed), saved["policy"])
    sk.save(folder, optimizer, keep_last=1).result()

    sk.save(folder, wrapped("policy", 5)[1], keep_last=1).result()
    nn.init.zeros_(models["policy"][0][0].weight)
    sk.load(folder, models["policy"][1])
    assert_same(weights(models["policy"][0]), saved["policy"])


def test_models_in_one_directory_neither_load_nor_prune_each_others(cluster_of, tmp_path):
    cluster_of(2).run(share_a_directory, folder=tmp_path)
    assert len(listed(tmp_path)) == 4


# ---- Who may save there


def test_a_second_job_is_refused_while_the_first_outlives_its_first_worker(cluster_of, tmp_path):
    folder = tmp_path / "ckpt"
    with KeptJob(tmp_path, "--checkpoint-every", 10, "--hold-at", 15) as job:
        job.launch(2, "--replicas", 1).await_step(15)
        eventually(lambda: (folder / "step-00000010-1/manifest.json").exists())
        first = job.pid_of("worker")
        job.strike("worker")  # The other member's hold on the lock remains.
        eventually(lambda: job.pid_of("worker") not in (first, None, 0))
        outcomes = cluster_of(2).attempt(
            train_and_save, folder=folder, saves=1, keep_last=1, load=False
        )
        assert_all_fail(outcomes, sk.ShardkeepError, "is in use by another job")
        job.release(15)
        assert job.finish() == [0], job.output
        assert_same(job.finals(), undisturbed(2)[0])
    assert not list(folder.rglob(".*")), "a lock or a marker is left"


def test_a_holder_on_another_host_counts_while_it_renews_its_lease(cluster_of, tmp_path):
    lease = tmp_path / ".shardkeep-lock-1-2-3-4-5-6-7"
    lease.write_text("a job far away")
    draft = tmp_path / "step-00000009-1"
    draft.mkdir()
    (draft / ".unfinished-3-1").touch()
    (draft / "shard-00000.safetensors").write_text("half")
    done = threading.Event()

    def renew():
        while not done.wait(0.1):
            os.utime(lease)

    renewer = threading.Thread(target=renew)
    renewer.start()
    try:
        outcomes = cluster_of(2).attempt(loop, folder=tmp_path, total=2)
    finally:
        done.set()
        renewer.join()
    assert_all_fail(outcomes, sk.ShardkeepError, "in use by another job: a job far away")
    assert draft.exists()
    os.utime(lease, (0, 0))
    cluster_of(2).run(loop, folder=tmp_path, total=2)
    assert not lease.exists()
    assert listed(tmp_path) == ["step-00000002-1"]


def begin_steps(job, folder):
    """Returns the error of a loop's first step, and what this rank then sees in the directory."""
    _, optimizer, _ = build(job, "os_g")
    with pytest.raises(sk.ShardkeepError) as error:
        next(optimizer.steps(1, checkpoint_dir=folder))
    assert not isinstance(error.value, sk.UsageError)
    return str(error.value), listed(folder)


def on_a_small_disk(job, folder):
    """A killed save has left no room."""
    leftover = folder / "step-00000001-1.partial"
    leftover.mkdir()
    with contextlib.suppress(OSError):
        (leftover / "shard-00000.safetensors").write_bytes(bytes(1 << 20))
    assert shutil.disk_usage(folder).free == 0
    loop(job, folder, total=2)
    return listed(folder)


def with_own_disks(options):
    """Returns the words before a command that has a tmpfs of its own at each of these paths."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        assert not os.environ.get("CI")
        pytest.skip("this needs the right to mount")
    mounts = [f"mount -t tmpfs -o {how} none {shlex.quote(path)}" for path, how in options.items()]
    return "unshare", "--mount", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"


def test_a_directory_that_cannot_serve_is_refused_before_the_first_step(tmp_path):
    unshared, read_only = tmp_path / "unshared", tmp_path / "read-only"
    unshared.mkdir()
    read_only.mkdir()
    with daemon(
        "shardkeep-coordinator", "--listen", "127.0.0.1:0", "--state", tmp_path / "db"
    ) as c:
        flags = "--coordinator", c.address, "--job", "two", "--nnodes", 2
        nodes = [
            (with_own_disks({str(read_only): "ro"}), ("--node-rank", 0)),
            (with_own_disks({str(unshared): "size=1m"}), ("--node-rank", 1)),
        ]
        with Cluster(2, *flags, nodes=nodes) as cluster:
            for folder, text in (unshared, "that all hosts share"), (read_only, "Read-only"):
                for message, left in cluster.run(begin_steps, folder=folder):
                    assert text in message
                    assert left == []
            assert cluster.finish() == [0, 0]


def test_leftovers_are_removed_first_from_a_full_disk(tmp_path):
    with Cluster(1, nodes=[(with_own_disks({str(tmp_path): "size=256k"}), ())]) as cluster:
        assert cluster.run(on_a_small_disk, folder=tmp_path) == [["step-00000002-1"]]


UNAWAITED = """
import tests.support.warm
import os, sys, torch, shardkeep.torch as sk
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.AdamW(model.parameters())
sk.group_sharded_parallel(model, optimizer, os.environ["LEVEL"], segment_size=0)
for directory in sys.argv[1:]:
    sk.save(directory, optimizer)
"""


@pytest.mark.parametrize(("directories", "code"), [(["file/x"], 1), (["file/x", "good"], 0)])
def test_a_script_fails_if_its_last_save_has_failed_unseen(tmp_path, directories, code, level):
    (tmp_path / "file").touch()
    (tmp_path / "script.py").write_text(UNAWAITED)
    result = run(
        "shardkeep",
        "run",
        "-n",
        2,
        *(tmp_path / n for n in ("script.py", *directories)),
        LEVEL=level,
    )
    assert result.returncode == code, result.stderr
    assert "a checkpoint was not written" in result.stderr
