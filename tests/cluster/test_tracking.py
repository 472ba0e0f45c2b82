"""State that a script does not name, followed and unfollowed loaders, and changed options."""

import contextlib
import io
import itertools
import random

import numpy
import pytest
import safetensors.torch
import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler

import shardkeep.torch as sk
from shardkeep.packing import pack, unpack
from tests.support.kept import assert_same
from tests.support.models import mlp, weights
from tests.support.processes import ROOT, run
from tests.support.untracked import WIDTH, Drifting, Noisy, Recipe, Stream

# ---- Faults


def launch(folder, *arguments, ranks=2):
    folder.mkdir(exist_ok=True)
    script = (ROOT / "tests/support/untracked_script.py", folder, *arguments)
    command = (
        "shardkeep",
        "run",
        "-n",
        ranks,
        "--min-members",
        2,
        "--replicas",
        1,
        "--grace",
        1,
        *script,
    )
    return run(*command, prefix=("env", "-C", folder))


def finals(folder, *arguments, ranks=2):
    result = launch(folder, *arguments, ranks=ranks)
    assert result.returncode == 0, result.stderr
    return [torch.load(folder / f"final-{rank}.pt") for rank in range(2)]


def test_kills_change_nothing_though_nothing_is_named(tmp_path):
    """The kills fall on the first step, a buffer's first use, and the starts of a loop and pass."""
    actual = finals(tmp_path / "struck", "followed", 0, 2, 5, 8)
    assert len(list(tmp_path.glob("struck/killed-*"))) == 4
    assert_same(actual, finals(tmp_path / "calm", "followed"))


def test_a_distributed_sampler_follows_a_resize(tmp_path):
    for batches, _ in finals(tmp_path, "drained", ranks=3):
        assert sorted(batches) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


@pytest.mark.parametrize(
    ("loop", "cause"),
    [
        ("cycled", "reads the DataLoader over a Noisy of 4 samples without following it"),
        ("scheduler_made_in_the_loop", "has made a scheduler or scaler (ExponentialLR at step 1)"),
    ],
)
def test_a_fault_that_would_change_the_run_stops_it(tmp_path, loop, cause):
    result = launch(tmp_path, loop, 4)
    assert result.returncode != 0
    assert (tmp_path / "killed-4").exists()
    assert cause in result.stderr


# ---- Resumes


def build(model=None, **options):
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    model = (model or mlp)()
    optimizer = torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "eps": 1e-3} | options)
    sk.group_sharded_parallel(model, optimizer, "os_g")
    return model, optimizer


def take_step(model, optimizer):
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()


def told(job, loop, **arguments):
    """Returns the result or the UsageError's text, and what the user was told."""
    with contextlib.redirect_stderr(io.StringIO()) as text:
        try:
            return loop(job, **arguments), text.getvalue()
        except sk.UsageError as error:
            return str(error), text.getvalue()


def forever(loader):
    while True:
        yield from loader


def read(job, folder, totals, how="follow", batch=2, seed=0):
    """Returns the indices of each step's batch, and how many samples were loaded."""
    model, optimizer = build()
    dataset, seen = Noisy(), {}
    sampler = DistributedSampler(dataset, job.world_size, job.rank, seed=seed)
    loader = DataLoader(dataset, batch, sampler=sampler)
    batches = {"follow": sk.follow, "zip": iter, "forever": forever}[how](loader)
    for total in totals:
        steps = optimizer.steps(total, checkpoint_dir=folder)
        for step, samples in zip(steps, batches, strict=False):
            seen[step] = samples[:, 0].int().tolist()
            take_step(model, optimizer)
            assert len(list(DataLoader(Noisy(), 6))) == 2  # An evaluation does no harm.
    return seen, dataset.loads


def stock_batches(rank, ranks, epochs=3):
    sampler, batches = DistributedSampler(range(12), ranks, rank), []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        batches += [batch.tolist() for batch in DataLoader(range(12), 2, sampler=sampler)]
    return dict(enumerate(batches))


def test_a_followed_loader_resumes_without_loading_and_at_any_size(cluster_of, tmp_path):
    for rank, (seen, _) in enumerate(cluster_of(2).run(read, folder=tmp_path, totals=[2, 4])):
        assert seen == dict(itertools.islice(stock_batches(rank, 2).items(), 4))
    for error, _ in cluster_of(2).run(told, loop=read, folder=tmp_path, totals=[5], seed=1):
        assert "now gives other batches" in error
    for rank, (seen, loads) in enumerate(cluster_of(2).run(read, folder=tmp_path, totals=[5])):
        assert (seen, loads) == ({4: stock_batches(rank, 2)[4]}, 2)
    # Eight of the second epoch's samples are used, which fill one whole batch of three ranks.
    for rank, (seen, _) in enumerate(cluster_of(3, "gloo").run(read, folder=tmp_path, totals=[7])):
        assert seen == {5: stock_batches(rank, 3)[3], 6: stock_batches(rank, 3)[4]}


@pytest.mark.parametrize(("how", "steps"), [("zip", 2), ("zip", 1), ("forever", 1)])
def test_an_unfollowed_loader_stops_a_resume_until_it_is_followed(cluster_of, tmp_path, how, steps):
    cluster = cluster_of(2)
    cluster.run(read, folder=tmp_path, totals=[steps], how=how)
    for error, _ in cluster.run(told, loop=read, folder=tmp_path, totals=[3], how=how):
        assert "reads the DataLoader over a Noisy of 12 samples without following it" in error
        assert "sk.follow(loader)" in error
    for rank, (seen, _) in enumerate(cluster.run(read, folder=tmp_path, totals=[3])):
        assert seen == {step: stock_batches(rank, 2)[step] for step in range(steps, 3)}


def streamed(job, folder, total, stream=Stream, **options):
    model, optimizer = build()
    steps, seen = optimizer.steps(total, checkpoint_dir=folder), []
    for _, batch in zip(steps, sk.follow(DataLoader(stream()), **options), strict=False):
        seen.append(int(batch[0, 0]))
        take_step(model, optimizer)
    return seen


def test_a_stream_stops_at_a_resize_or_begins_its_next_pass(cluster_of, tmp_path):
    cluster_of(2).run(streamed, folder=tmp_path, total=2)
    larger = cluster_of(3, "gloo")
    for error, _ in larger.run(told, loop=streamed, folder=tmp_path, total=4):
        assert "restart_on_resize=True" in error
    assert larger.run(streamed, folder=tmp_path, total=4, restart_on_resize=True) == [[0, 1]] * 3


def scheduled(job, folder, total, cosine=None, patience=None, frozen=False, halve=False, **options):
    model, optimizer = build(**options)
    first = next(model.parameters()).requires_grad_(not frozen)
    schedulers = [lr_scheduler.CosineAnnealingLR(optimizer, cosine)] if cosine else []
    plateau = patience and lr_scheduler.ReduceLROnPlateau(optimizer, patience=patience)
    for _ in optimizer.steps(total, [plateau] if plateau else [], checkpoint_dir=folder):
        take_step(model, optimizer)
        for scheduler in schedulers:
            scheduler.step()
        optimizer.param_groups[0]["lr"] /= 1 + halve
    group = {key: optimizer.param_groups[0][key] for key in ("lr", "betas", "weight_decay")}
    return group | {"trains": first.requires_grad, "patience": plateau and plateau.patience}


def test_a_changed_constant_is_honoured_with_a_line(cluster_of, tmp_path):
    cluster, changes = cluster_of(2), {"lr": 0.5, "betas": (0.5, 0.6), "patience": 7}
    before = cluster.run(scheduled, folder=tmp_path, total=2, patience=3)[0]
    options = {"loop": scheduled, "folder": tmp_path, "frozen": True} | changes
    for total, said in [(3, True), (4, False)]:
        after, text = cluster.run(told, total=total, **options)[0]
        assert after == before | changes | {"trains": False}
        assert ("has changed lr of parameter group 0 from 0.01 to 0.5" in text) == said


@pytest.mark.parametrize(
    ("first", "then", "text"),
    [
        ({"cosine": 10}, {"cosine": 20}, "T_max of CosineAnnealingLR from 10 to 20"),
        ({"cosine": 10}, {"cosine": 10, "lr": 0.5}, "lr of parameter group 0 from 0.01 to 0.5"),
        ({"cosine": 10}, {}, "scheduler of the run from 'CosineAnnealingLR' to None"),
        ({"halve": True}, {"lr": 0.5}, "lr of parameter group 0 from 0.01 to 0.5"),
    ],
)
def test_an_unclear_change_is_refused(cluster_of, tmp_path, first, then, text):
    cluster = cluster_of(2)
    cluster.run(scheduled, folder=tmp_path, total=2, **first)
    for error, _ in cluster.run(told, loop=scheduled, folder=tmp_path, total=4, **then):
        assert text in error
        assert "Set it back" in error
    assert cluster.run(scheduled, folder=tmp_path, total=4, **first) == cluster.run(
        scheduled, folder=None, total=4, **first
    )


def loaded(job, folder, later, built, then=None):
    model, optimizer = build()
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, built)
    sk.load(folder, optimizer)
    scheduler.T_max = then or scheduler.T_max
    for _ in optimizer.steps(optimizer.committed_steps + 2, checkpoint_dir=later):
        take_step(model, optimizer)
        scheduler.step()
    return scheduler.T_max, scheduler.last_epoch


def test_an_option_may_be_set_after_a_load(cluster_of, tmp_path):
    cluster, old = cluster_of(2), tmp_path / "old"
    cluster.run(scheduled, folder=old, total=2, cosine=10)
    options = {"loop": loaded, "folder": old, "later": tmp_path / "new", "built": 20}
    assert "from 10 to 20" in cluster.run(told, **options | {"later": None})[0][0]
    assert cluster.run(told, then=30, **options)[0][0] == (30, 4)
    assert "from 30 to 40" in cluster.run(told, then=40, **options)[0][0]


def drifting(job, folder, total, table=1.0, rename=False):
    model, optimizer = build(lambda: Drifting(table))
    if rename:
        model.get_extra_state = lambda: {"calls": model.calls, "recipe": Recipe(str(model.calls))}
    for _ in optimizer.steps(total, checkpoint_dir=folder):
        model(torch.ones(2, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model.linear), model.table.clone()


def test_a_checkpoint_has_all_buffers_but_large_constants(cluster_of, tmp_path):
    cluster = cluster_of(2)
    cluster.run(drifting, folder=tmp_path, total=4)
    (shard,) = tmp_path.glob("step-*/shard-00000.safetensors")
    tracked = safetensors.torch.load_file(shard)["tracked"].numpy().tobytes()
    assert len(tracked) < Drifting().mask.nbytes / 10
    assert {key for key in safetensors.torch.load(tracked) if "buffers/" in key} == {
        "buffers/bare.seen"
    }
    assert_same(
        [*map(list, cluster.run(drifting, folder=tmp_path, total=6))],
        [*map(list, cluster.run(drifting, folder=None, total=6))],
    )
    (_, table), text = cluster.run(told, loop=drifting, folder=tmp_path, total=7, table=2.0)[0]
    assert table.tolist() == [2] * WIDTH
    assert "builds the buffers ['table'] differently" in text


def test_extra_state_that_is_not_plain_stops_only_a_resume(cluster_of, tmp_path):
    cluster_of(2).run(drifting, folder=tmp_path, total=2, rename=True)
    for error, _ in cluster_of(2).run(told, loop=drifting, folder=tmp_path, total=3, rename=True):
        assert '"_extra_state" holds a Recipe that has changed' in error


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_come_back_as_they_were():
    dense = torch.eye(4)
    twice = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    for tensor in (twice, dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))):
        assert repr(unpack(pack(tensor))) == repr(tensor)
