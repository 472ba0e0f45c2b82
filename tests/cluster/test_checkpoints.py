"""Sharded checkpoints, and the commands that work on them."""

import contextlib
import copy
import io
import json
import os
import resource
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, weights
from tests.support.processes import ROOT, eventually, run
from tests.support.runs import Sharded

FIXTURE = ROOT / "tests/fixtures/checkpoint-v1"


class Odd(nn.Module):
    """Tied, frozen, transposed, empty and half-precision weights, and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.last.weight = self.first.weight
        self.frozen = nn.Parameter(torch.randn(WIDTH), requires_grad=False)
        self.turned = nn.Parameter(torch.randn(WIDTH, 7).t() / 4)
        self.half_way = nn.Parameter(torch.randn(7, WIDTH).bfloat16() / 4)
        self.empty = nn.Parameter(torch.empty(0, 3))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return self.last(
            (self.first(x) + self.frozen).tanh() @ self.turned.t() @ self.half_way.float()
        )


def build(job, level, make=Odd, make_optimizer=adamw, seed=0):
    torch.manual_seed(seed)
    model = make()
    optimizer = make_optimizer(model.parameters())
    options = {"level": level, "buffer_max_size": 256, "segment_size": 0}
    Sharded(job.rank, options).wrap(model, optimizer)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])


def take(steps, job, model, optimizer, scheduler):
    for step in steps:
        error_of(model, step, job.rank).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def state(model, optimizer, scheduler):
    return {
        "model": weights(model),
        "optimizer": copy.deepcopy(optimizer.state_dict()),
        "schedule": scheduler.state_dict(),
    }


def save_and_go_on(job, folder, level="os_g", steps=3):
    """Training goes on at once, and must not show in the checkpoint."""
    model, optimizer, scheduler = parts = build(job, level)
    take(range(steps), job, *parts)
    with torch.no_grad():
        model.first.weight.mul_(0.5)  # That no step has taken yet.
    saved = state(*parts)
    future = sk.save(folder, optimizer, track=[scheduler])
    take(range(steps, steps + 3), job, *parts)
    return saved, state(*parts), future.result()


def load_and_go_on(job, folder, level="os_g"):
    _, optimizer, scheduler = parts = build(job, level, seed=1)
    take(range(1), job, *parts)
    steps = sk.load(folder, optimizer, track=[scheduler])
    assert steps == optimizer.committed_steps
    loaded = state(*parts)
    take(range(steps, steps + 3), job, *parts)
    return loaded, state(*parts)


def test_a_checkpoint_loads_at_any_size_and_level(cluster_of, tmp_path, level):
    saved, later, path = cluster_of(2).run(save_and_go_on, folder=tmp_path, level=level)[0]
    assert os.path.basename(path) == "step-00000003-1"
    for loaded, resumed in cluster_of(2).run(load_and_go_on, folder=tmp_path, level=level):
        assert_same([loaded, resumed], [saved, later])
    for other in ("os", "p_g_os"):
        for loaded, _ in cluster_of(3, "gloo").run(load_and_go_on, folder=path, level=other):
            assert_same(loaded, saved)


def test_the_commands_and_safetensors_itself_read_it(cluster_of, tmp_path):
    saved, _, path = cluster_of(2).run(save_and_go_on, folder=tmp_path, level="p_g_os")[0]
    (entry,) = json.loads(run("shardkeep", "checkpoint", "inspect", "--json", tmp_path).stdout)
    assert (entry["steps"], entry["shards"], entry["path"]) == (3, 2, path)
    assert "3 updates by adamw" in run("shardkeep", "checkpoint", "inspect", path).stdout
    assert run("shardkeep", "checkpoint", "verify", tmp_path).returncode == 0
    assert run("shardkeep", "checkpoint", "export", tmp_path).returncode == 0
    assert_same(safetensors.torch.load_file(tmp_path / "model.safetensors"), saved["model"])
    shard = safetensors.torch.load_file(f"{path}/shard-00000.safetensors")
    assert safetensors.torch.load(shard["tracked"].numpy().tobytes())["buffers/calls"] == 3


@pytest.mark.quick
def test_format_version_1_loads_whole(cluster_of, tmp_path):
    expected = safetensors.torch.load_file(FIXTURE / "expected.safetensors")
    for loaded, _ in cluster_of(3, "gloo").run(load_and_go_on, folder=FIXTURE):
        assert_same(flattened(loaded), expected)
        assert loaded["schedule"]["last_epoch"] == 3
        assert loaded["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.002)


def flattened(whole):
    optimizer = whole["optimizer"]
    moments = {f"{i}/{k}": v for i, entry in optimizer["state"].items() for k, v in entry.items()}
    masters = {f"{i}/master": value for i, value in optimizer["master_weights"].items()}
    return {k: v.contiguous().clone() for k, v in (whole["model"] | moments | masters).items()}


def listed(folder):
    """Leaves out the locks, which a job's workers release a moment after its models close."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".shardkeep-lock"))


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "is truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "altered": lambda path: flip(path, -40),
    "is missing": lambda path: path.unlink(),
}


def load_and_tell(job, folder):
    with contextlib.redirect_stderr(io.StringIO()) as told:
        return load_and_go_on(job, folder)[0], told.getvalue()


@pytest.mark.parametrize("file", ["shard-00001.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_and_an_older_one_is_used_with_a_notice(cluster_of, tmp_path, damage, file):
    cluster = cluster_of(2)
    older, _, first = cluster.run(save_and_go_on, folder=tmp_path, steps=2)[0]
    cluster.run(save_and_go_on, folder=tmp_path, steps=4)
    (victim,) = tmp_path.glob(f"step-00000004-2/{file}")
    DAMAGE[damage](victim)
    result = run("shardkeep", "checkpoint", "verify", tmp_path)
    assert result.returncode == 1
    loaded, told = cluster.run(load_and_tell, folder=tmp_path)[0]
    assert_same(loaded, older)
    assert f"using the older checkpoint {first}" in told
    for text in (result.stderr, told):
        assert str(victim) in text
        assert damage in text
    shutil.rmtree(first)
    assert_all_fail(
        cluster.attempt(load_and_go_on, folder=tmp_path), sk.ShardkeepError, str(victim)
    )


def wider():
    model = Odd()
    model.frozen = nn.Parameter(torch.zeros(1, WIDTH), requires_grad=False)
    return model


def refused(job, folder, track=True, **options):
    """Returns the error, after which all must be as it was."""
    _, optimizer, scheduler = parts = build(job, "p_g_os", seed=1, **options)
    take(range(1), job, *parts)
    before = state(*parts)
    with pytest.raises(sk.UsageError) as error:
        sk.load(folder, optimizer, track=[scheduler] if track else [{}])
    assert_same(state(*parts), before)
    take(range(1), job, *parts)
    return str(error.value)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"make": wider}, '"frozen" has [12] there, and [1, 12] here'),
        ({"make": mlp}, 'another model, without "0.weight"'),
        ({"make_optimizer": sgd}, "is of AdamW, not SGD"),
        ({"track": False}, "has tracked ['MultiStepLR'], but track is ['dict']"),
        ({"folder": ROOT / "tests/support"}, "there is no checkpoint in"),
        ({"folder": ROOT / "README.md"}, "Give a directory"),
    ],
)
def test_what_does_not_fit_is_refused_and_changes_nothing(cluster_of, options, text):
    for message in cluster_of(2).run(refused, **{"folder": FIXTURE} | options):
        assert text in message


def test_a_full_disk_leaves_the_last_checkpoint_and_the_training(cluster_of, tmp_path):
    cluster = cluster_of(2)
    saved, _, _ = cluster.run(save_and_go_on, folder=tmp_path)[0]
    worker = cluster.status()["members"][1]["worker_pid"]
    limits = resource.prlimit(worker, resource.RLIMIT_FSIZE)
    cluster.run(open_for_saving)
    resource.prlimit(worker, resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for message in cluster.run(fail_to_save, folder=tmp_path):
            assert "cannot write" in message
            assert "shard-00001" in message
    finally:
        resource.prlimit(worker, resource.RLIMIT_FSIZE, limits)
    assert listed(tmp_path) == ["step-00000003-1"]
    assert_same(cluster.run(load_and_go_on, folder=tmp_path)[0][0], saved)


held = []


def open_for_saving(job):
    held.append(build(job, "os_g"))


def fail_to_save(job, folder):
    parts = held.pop()
    take(range(1), job, *parts)
    error = sk.save(folder, parts[1], keep_last=1).exception()
    take(range(1), job, *parts)
    return str(error)


def test_a_kill_in_mid_save_leaves_the_last_checkpoint(tmp_path):
    with KeptJob(tmp_path, "--steps", 10, "--checkpoint-every", 10) as job:
        assert job.launch(2).finish() == [0], job.output
    with KeptJob(tmp_path, "--checkpoint-every", 10) as job:
        job.launch(2, prefix=("env", "SHARDKEEP_INJECT_DELAY=checkpoint=60s"))
        eventually(lambda: list(tmp_path.glob("ckpt/step-00000020-2/.unfinished-*")))
    with KeptJob(tmp_path, "--checkpoint-every", 10) as job:
        assert job.launch(2).finish() == [0], job.output
        assert job.output.count("resuming at step 10") == 2
        assert "older checkpoint" not in job.output
        assert_same(job.finals(), undisturbed(2)[0])
    assert sorted(os.listdir(tmp_path / "ckpt")) == [
        "step-00000010-1",
        "step-00000020-2",
        "step-00000030-3",
    ]


def loop(job, folder, total):
    model, optimizer, scheduler = parts = build(job, "p_g_os")
    options = {"checkpoint_dir": folder, "checkpoint_every": 2, "keep_last": 2} if folder else {}
    take(optimizer.steps(total, [scheduler, model, optimizer], **options), job, *parts)
    return state(*parts)


def test_steps_saves_prunes_and_resumes(cluster_of, tmp_path):
    cluster = cluster_of(2)
    cluster.run(loop, folder=tmp_path, total=5)
    assert listed(tmp_path) == ["step-00000004-2", "step-00000005-3"]
    assert_same(
        cluster.run(loop, folder=tmp_path, total=7), cluster.run(loop, folder=None, total=7)
    )


def test_a_damaged_checkpoint_does_not_push_a_whole_one_out(cluster_of, tmp_path):
    cluster_of(2).run(loop, folder=tmp_path, total=4)
    os.truncate(tmp_path / "step-00000004-2/shard-00001.safetensors", 100)
    cluster_of(2).run(loop, folder=tmp_path, total=4)
    assert listed(tmp_path) == ["step-00000002-1", "step-00000004-2", "step-00000004-3"]
