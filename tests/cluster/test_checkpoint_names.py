"""A checkpoint loads whatever the script's wrappers, its order of groups, and its path are."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardkeep.torch as sk
from tests.support import processes
from tests.support.models import WIDTH, adamw, error_of, mlp, wrapped
from tests.support.processes import ROOT
from tests.support.runs import assert_identical, run_sharded, run_unsharded

# `part` has saved this after two steps. It has the wrappers in its names, as older checkpoints do.
FIXTURE = ROOT / "tests/fixtures/checkpoint-v1-compiled"


def part(run, first, end, folder=None, with_wrappers=False, swapped=False):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    model[1].register_buffer("count", torch.zeros(()))
    inner, groups = (
        model[1],
        [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1].parameters()}],
    )
    optimizer = adamw(groups[::-1] if swapped else groups)
    whole = model
    if with_wrappers:
        model[1] = checkpoint_wrapper(model[1])
        whole = torch.compile(model, backend="eager")
    run.wrap(whole, optimizer)
    if first:
        assert sk.load(folder, optimizer) == first
    for step in range(first, end):
        inner.count += 1
        run.backward(lambda rank, step=step: error_of(model, step, rank) * inner.count)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[int(swapped)]["lr"] /= 2
    if folder and not first:
        sk.save(folder, optimizer).result()
    return [tensor.detach().clone() for tensor in (*model.parameters(), inner.count)]


def assert_goes_on(cluster, folder, level, **how):
    rest = functools.partial(part, first=2, end=4, folder=folder, **how)
    expected = run_unsharded(functools.partial(part, first=0, end=4), 2)
    actual, _ = cluster.run(run_sharded, loop=rest, level=level)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [({"with_wrappers": True}, {}), ({}, {"with_wrappers": True}), ({}, {"swapped": True})],
)
def test_it_loads_into_another_arrangement(cluster_of, tmp_path, saved, loaded, level):
    start = functools.partial(part, first=0, end=2, folder=tmp_path, **saved)
    cluster_of(2).run(run_sharded, loop=start, level=level)
    manifest = json.loads(next(tmp_path.glob("*/manifest.json")).read_text())
    assert manifest["model"] == "Sequential"
    assert [tensor["name"] for tensor in manifest["tensors"]][-1] == "1.0.bias"
    assert_goes_on(cluster_of(2), tmp_path, level, **loaded)


@pytest.mark.parametrize("with_wrappers", [False, True])
def test_a_stored_checkpoint_with_the_wrappers_names_loads(cluster_of, tmp_path, with_wrappers):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    assert_goes_on(cluster_of(2), folder, "os_g", with_wrappers=with_wrappers)


def saving(run, path):
    return sk.save(path, wrapped(run, mlp())[1]).result()


def test_the_parent_of_a_link_is_that_of_its_target(cluster_of, tmp_path, level):
    (tmp_path / "disk/run").mkdir(parents=True)
    (tmp_path / "link").symlink_to("disk/run")
    loop = functools.partial(saving, path=tmp_path / "link/../ckpt")
    cluster_of(2).run(run_sharded, loop=loop, level=level)
    assert len(list(tmp_path.glob("disk/ckpt/step-*"))) == 1


class Counter(nn.Linear):
    passes = 0

    def forward(self, x):
        self.passes += 1
        return super().forward(x) * self.passes

    def get_extra_state(self):
        return torch.tensor(self.passes)

    def set_extra_state(self, state):
        self.passes = int(state)


def with_extra_state(run, folder):
    saved, loaded = Counter(12, 5), Counter(12, 5)
    optimizer = wrapped(run, saved)[1]
    for _ in range(3):
        saved(torch.ones(12)).sum().backward()
        optimizer.step()
    sk.save(folder, optimizer).result()
    sk.load(folder, wrapped(run, loaded)[1])
    assert loaded.passes == 3
    return {name: value.clone() for name, value in saved.state_dict().items()}


def test_extra_state_is_resumed_and_exported(cluster_of, tmp_path, level):
    loop = functools.partial(with_extra_state, folder=tmp_path)
    expected = cluster_of(2).run(run_sharded, loop=loop, level=level)[0]
    assert processes.run("shardkeep", "checkpoint", "export", tmp_path).returncode == 0
    assert_identical(load_file(tmp_path / "model.safetensors"), expected)
