"""Optimizers that run in the trainers, and several optimizers for one model."""

import functools
import json
import random
import shutil

import pytest
import safetensors.torch
import torch
from torch import nn

import shardkeep.torch as sk
from shardkeep.torch._optimizers.waves import share_out
from tests.support.cluster import assert_all_fail
from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.optimizers import (
    ByIdentity,
    ByPlace,
    Clearing,
    Counting,
    Coupling,
    CouplingLater,
    Hoarding,
    NeverSkipping,
    Noisy,
)
from tests.support.processes import ROOT, run
from tests.support.runs import (
    Unsharded,
    assert_agrees,
    assert_identical,
    run_sharded,
    run_unsharded,
)

FIXTURE = ROOT / "tests/fixtures/checkpoint-v3"


def of_timm(name, parameters, lr, **options):
    import timm.optim

    return getattr(timm.optim, name)(parameters, lr, **options)


OPTIMIZERS = {
    "Adafactor": lambda p: torch.optim.Adafactor(p, 0.02),
    "Adadelta": lambda p: torch.optim.Adadelta(p, 0.5, eps=1e-3),
    "ASGD": lambda p: torch.optim.ASGD(p, 0.1, t0=2),
    "NAdam": lambda p: torch.optim.NAdam(p, 0.02, eps=1e-2),
    "RAdam": lambda p: torch.optim.RAdam(p, 0.05, foreach=True),
    "Lion": lambda p: of_timm("Lion", p, 0.01, weight_decay=0.1),
    "Lamb": lambda p: of_timm("Lamb", p, 0.02, eps=1e-3, max_grad_norm=0.1),
    "Counting": lambda p: Counting(p, 0.02),
    "ByIdentity": lambda p: ByIdentity(p, 0.1),
    "NeverSkipping": lambda p: NeverSkipping(p, 0.1),
}


def with_one(run, name):
    model = nn.ModuleList([mlp(), nn.Linear(3, 3)])  # The second is never used.
    model, optimizer = wrapped(run, model, OPTIMIZERS[name])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in range(6):
        train(run, model[0], optimizer, [step])
        scheduler.step()
    return weights(model), optimizer.state_dict()["state"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_agrees_with_one_process(cluster_of, name, level):
    cluster = cluster_of(3, "gloo") if level == "os" else cluster_of(2)
    assert_agrees(cluster, functools.partial(with_one, name=name), atol=1e-5, level=level)


def with_eight_bits(run):
    from torchao.optim import AdamW8bit

    model = nn.Sequential(nn.Linear(WIDTH, 64), nn.Linear(64, 64), nn.Linear(64, WIDTH))
    with torch.compiler.set_stance("force_eager"):
        model, optimizer = wrapped(run, model, lambda p: AdamW8bit(p, 0.01, eps=1e-2))
        train(run, model, optimizer, range(2))
        optimizer.load_state_dict(optimizer.state_dict())
        train(run, model, optimizer, range(2, 4))
    assert optimizer.state[model[1].weight]["exp_avg"].codes.dtype == torch.uint8
    return weights(model)


def test_eight_bit_state_agrees_with_one_process(cluster_of):
    # A sum that is rounded differently may get the next code.
    assert_agrees(cluster_of(2), with_eight_bits, atol=1e-4, level="os_g")


def split(model, of_matrices, of_others=adamw):
    parameters = list(model.parameters())
    return [
        of_matrices([p for p in parameters if p.ndim == 2]),
        of_others([p for p in parameters if p.ndim != 2]),
    ]


def step_all(run, model, optimizers, steps):
    for step in steps:
        run.backward(lambda rank, step=step: error_of(model, step, rank))
        for optimizer in optimizers:
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.2)
            optimizer.step()
            optimizer.zero_grad()


def with_muon(run):
    model = mlp()
    optimizers = split(model, lambda p: torch.optim.Muon(p, 0.02))
    run.wrap(model, optimizers)
    step_all(run, model, optimizers, range(4))
    step_all(run, model, optimizers[::-1], range(4, 6))
    assert getattr(optimizers[1], "committed_steps", 6) == 6
    return weights(model)


def test_muon_beside_adamw_agrees_with_one_process(cluster_of, level):
    # Muon orthogonalises in bfloat16, which turns a last bit of a gradient into a percent.
    assert_agrees(cluster_of(2), with_muon, atol=5e-4, level=level)


def counting_updates(job):
    updated = []

    class Noting(Counting):
        def step(self):
            groups = self.param_groups
            updated.extend(tuple(p.shape) for g in groups for p in g["params"] if len(p) > 8)
            super().step()

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(6)))
    optimizers = [Noting(model.parameters(), 0.02)]
    assert sk.group_sharded_parallel(model, optimizers, "os_g")[1] is optimizers
    updated.clear()
    error_of(model, job.rank).backward()
    optimizers[0].step()
    return len(updated)


def test_each_tensor_is_updated_once_in_the_job(cluster_of):
    assert cluster_of(3).run(counting_updates) == [2, 2, 2]


@pytest.mark.parametrize("seed", range(20))
def test_waves_cover_every_tensor_and_are_balanced(seed):
    draw = random.Random(seed)
    members, budget = draw.randint(1, 9), draw.choice([10, 1000])
    sizes = {tensor: draw.choice([1, 30, 90, 400]) for tensor in range(draw.randint(0, 99))}
    waves = share_out(sizes, members, budget)
    assert sorted(tensor for wave in waves for tensor in wave) == sorted(sizes)
    for wave in waves:
        loads = [sum(sizes[t] for t in wave if wave[t] == member) for member in range(members)]
        largest = max(map(sizes.get, wave))
        assert max(loads) - min(loads) <= largest
        assert max(loads) <= 4 * budget + largest


def in_waves(run):
    from shardkeep.torch import _trainer_update

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_trainer_update, "_BUDGET_ON_CPU", 1)
        return with_one(run, "Counting"), with_one(run, "Lamb")


def test_several_waves_count_as_one_step(cluster_of):
    assert_agrees(cluster_of(2), in_waves, atol=1e-5, level="p_g_os")


def in_half_precision(run):
    model, optimizer = wrapped(run, mlp().bfloat16(), lambda p: Counting(p, 1e-4))
    for step in range(8):
        run.backward(lambda rank, step=step: error_of(lambda x: model(x.bfloat16()), step, rank))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)["0.weight"], optimizer.state_dict()["master_weights"][0]


def test_half_precision_weights_have_masters(cluster_of, level):
    torch.manual_seed(0)
    initial = mlp().bfloat16()[0].weight.detach()
    rounded, masters = cluster_of(2).run(run_sharded, loop=in_half_precision, level=level)[0]
    assert_identical(masters.bfloat16(), rounded)
    assert (masters != initial).float().mean() > 0.99 > (rounded != initial).float().mean()


def on_the_same_parameters(run):
    model = mlp()
    optimizers = [adamw(model.parameters()), sgd(model[2:].parameters())]
    run.wrap(model, optimizers)
    for step in range(6):
        model.zero_grad()
        train(run, model, optimizers[step % 2], [step])
    return weights(model), [optimizer.state_dict()["state"] for optimizer in optimizers]


def with_state_from_before(run):
    model = mlp()
    optimizer = torch.optim.Adafactor(model.parameters(), 0.02)
    error_of(model).backward()
    optimizer.step()
    run.wrap(model, optimizer)
    train(run, model, optimizer, range(2))
    optimizer.state[model[0].weight]["row_var"].mul_(4)
    del optimizer.state[model[2].weight]
    train(run, model, optimizer, range(2, 4))
    return weights(model), optimizer.state_dict()["state"]


def with_an_unsharded_one(run):
    model = mlp()
    optimizer = Coupling(model.parameters(), 0.05)
    run.wrap(model, None)
    train(run, model, optimizer)
    train(run, model, Hoarding(model.parameters(), 0.05))
    return weights(model)


def without_backward_on_one_rank(run):
    model, optimizer = wrapped(run, mlp(), lambda p: Counting(p, 0.02))
    optimizer.step()
    optimizer.param_groups[0]["count"] = optimizer.calls = 0
    for step in range(2):
        run.backward(lambda rank, step=step: error_of(model, step) if rank else None)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def made_late_under_a_scaler(run):
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    run.wrap(model, None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
    for step in range(2):
        run.backward(lambda rank, step=step: scaler.scale(error_of(model, step, rank)))
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model)


def with_a_frozen_model(run):
    teacher = mlp().requires_grad_(False)
    run.wrap(teacher, None)
    model, optimizer = wrapped(run, mlp())
    train(run, lambda x: model(x) - teacher(x), optimizer)
    return weights(model)


@pytest.mark.parametrize(
    "loop",
    [
        on_the_same_parameters,
        with_state_from_before,
        with_an_unsharded_one,
        made_late_under_a_scaler,
        without_backward_on_one_rank,
        with_a_frozen_model,
    ],
)
def test_other_arrangements_agree(cluster_of, loop, level):
    assert_agrees(cluster_of(2), loop, atol=1e-5, level=level)


def wrapping_with(run, make):
    wrapped(run, mlp(), make)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (functools.partial(Coupling, lr=0.1), "Coupling updates a tensor differently"),
        (functools.partial(Hoarding, lr=0.1), "keeps state outside optimizer.state"),
        (functools.partial(Coupling, lr=1e-12), "Coupling updates a tensor differently"),
        (functools.partial(CouplingLater, lr=0.1), "CouplingLater updates a tensor differently"),
        (functools.partial(ByPlace, lr=0.1), "ByPlace updates a tensor differently"),
        (functools.partial(Noisy, lr=0.1), "Noisy draws random numbers"),
        (functools.partial(Clearing, lr=0.1), "Clearing clears the gradients"),
        (torch.optim.LBFGS, "LBFGS cannot take a step on some of its parameters"),
    ],
)
def test_what_would_differ_is_refused(cluster_of, make, text):
    loop = functools.partial(wrapping_with, make=make)
    assert_all_fail(cluster_of(2).attempt(run_sharded, loop=loop, level="os"), sk.UsageError, text)


def with_different_rates(run):
    model, optimizer = wrapped(run, mlp(), lambda p: Counting(p, 0.02))
    if len(run.ranks) == 1:
        optimizer.param_groups[0]["lr"] += run.ranks[0]
        with pytest.raises(sk.UsageError, match='"lr" of parameter group 0'):
            train(run, model, optimizer, [0])
        optimizer.param_groups[0]["lr"] = 0.02
        optimizer.zero_grad()
        run.backward(lambda rank: error_of(model) * torch.nan)
        with pytest.warns(RuntimeWarning, match="was skipped"):
            optimizer.step()
        optimizer.zero_grad()
    train(run, model, optimizer)
    return weights(model)


def test_a_step_that_is_refused_or_skipped_changes_nothing(cluster_of):
    assert_agrees(cluster_of(2), with_different_rates, atol=1e-5, level="os_g")


def between(run, first, end, load=None, save=None):
    model = mlp()
    model.codes = nn.Parameter(torch.arange(-5, 7).to(torch.int8), requires_grad=False)
    optimizers = split(model, lambda p: Counting(p, 0.02), adamw_of_floats)
    run.wrap(model, optimizers)
    if load:
        model.codes.zero_()
        assert sk.load(load, optimizers) == first
    # Every rank has the same batches, so that their number makes no difference.
    alone = Unsharded(1)
    step_all(alone, lambda x: model(x + model.codes / 8), optimizers, range(first, end))
    if save:
        sk.save(save, optimizers).result()
    return weights(model)


def adamw_of_floats(parameters):
    return adamw([p for p in parameters if p.requires_grad])


def test_a_checkpoint_resumes_at_another_size_and_exports(cluster_of, tmp_path):
    start = functools.partial(between, first=0, end=2, save=tmp_path)
    saved = cluster_of(3).run(run_sharded, loop=start, level="p_g_os")[0]
    (manifest,) = tmp_path.glob("*/manifest.json")
    assert json.loads(manifest.read_text())["version"] == 3
    exported = run("shardkeep", "checkpoint", "export", tmp_path, tmp_path / "model.safetensors")
    assert exported.returncode == 0, exported.stderr
    assert_identical(safetensors.torch.load_file(tmp_path / "model.safetensors"), saved)
    assert_resumes(cluster_of(2), tmp_path)


def looking_ahead(run, first, end, folder=None):
    import timm.optim

    model, optimizer = wrapped(run, mlp(), adamw)
    optimizer.param_groups[0]["kind"] = torch.bfloat16
    wrapper = timm.optim.Lookahead(optimizer, k=2)
    if first:
        sk.load(folder, optimizer)
        assert optimizer.param_groups[0]["kind"] is torch.bfloat16
    train(run, model, wrapper, range(first, end))
    if folder and not first:
        sk.save(folder, optimizer).result()
    return weights(model)


def assert_goes_on_from_a_save(cluster, loop, folder):
    expected = run_unsharded(functools.partial(loop, first=0, end=6), 2)
    for first in (0, 3):
        half = functools.partial(loop, first=first, end=first + 3, folder=folder)
        actual, _ = cluster.run(run_sharded, loop=half, level="os_g")
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_keys_that_a_wrapper_adds_are_in_checkpoints(cluster_of, tmp_path):
    assert_goes_on_from_a_save(cluster_of(2), looking_ahead, tmp_path)


def with_one_left_out(run, first, end, folder=None, listed=True):
    model = mlp()
    optimizers = split(model, adamw, sgd)
    run.wrap(model, optimizers[0])
    if first:
        sk.load(folder, optimizers[0], track=optimizers[1:] if listed else None)
    step_all(run, model, optimizers, range(first, end))
    if folder and not first:
        sk.save(folder, optimizers[0]).result()
    return weights(model)


def test_an_optimizer_that_was_left_out_is_saved_and_must_be_loaded(cluster_of, tmp_path):
    assert_goes_on_from_a_save(cluster_of(2), with_one_left_out, tmp_path)
    loop = functools.partial(with_one_left_out, first=3, end=6, folder=tmp_path, listed=False)
    outcomes = cluster_of(2).attempt(run_sharded, loop=loop, level="os_g")
    assert_all_fail(outcomes, sk.UsageError, "List the optimizer in the track of sk.load")


def test_the_fixture_of_version_3_opens_whole(cluster_of, tmp_path):
    assert_resumes(cluster_of(3), shutil.copytree(FIXTURE, tmp_path / "copy"))


def assert_resumes(cluster, folder):
    rest = functools.partial(between, first=2, end=5, load=folder)
    expected = run_unsharded(functools.partial(between, first=0, end=5), cluster.ranks)
    for result in cluster.run(run_sharded, loop=rest, level="os_g"):
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "place"), [((), "between"), (("--level", "p_g_os", "--half"), "tail")]
)
def test_kills_cost_no_bit(tmp_path, options, place):
    options = ("--two-optimizers", *options)
    faults = ("--crash", 0, 7, f"SIGKILL@{place}", "--hold-at", 15)
    with KeptJob(tmp_path, *options, *faults, flags=("--replicas", 1)) as job:
        job.launch(2).await_step(15)
        job.strike("worker", 1)
        job.release(15)
        assert job.finish() == [0], job.output
        assert len({entry["pid"] for entry in job.log()}) > 2
        assert_same(job.finals(), undisturbed(2, *options)[0])
