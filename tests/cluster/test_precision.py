"""Half-precision weights and reductions."""

import copy
import functools

import pytest
import torch
from torch import nn

from tests.support.models import WIDTH, error_of, mlp, sgd, train, weights, wrapped
from tests.support.runs import Sharded, assert_agrees, assert_identical, run_sharded, sample

HALVES = [torch.bfloat16, torch.float16]


def with_masters(ranks, dtype, scaler=None):
    """Mixed precision by hand: each rank's gradients are made in halves, and summed here."""
    torch.manual_seed(0)
    masters = mlp()
    optimizer = sgd(masters.parameters())
    for step in range(5):
        for rank in range(ranks):
            half = copy.deepcopy(masters).to(dtype)
            half.zero_grad()
            scaled(scaler, lambda x, half=half: half(x.to(dtype)), step, rank).backward()
            for master, p in zip(masters.parameters(), half.parameters(), strict=True):
                master.grad = p.grad.float() / ranks + (0 if rank == 0 else master.grad)
        finish_step(masters, optimizer, scaler)
    return weights(masters.to(dtype))


def scaled(scaler, function, step, rank):
    loss = error_of(function, step, rank)
    if scaler is None:
        return loss
    return scaler.scale(loss * 1e6 if (step, rank) == (2, 1) else loss)


def finish_step(model, optimizer, scaler):
    if scaler is None:
        optimizer.step()
    else:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad()


def new_scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)


def in_float32_terms(run, scaling=False):
    model, optimizer = wrapped(run, mlp())
    scaler = new_scaler() if scaling else None
    for step in range(5):
        run.backward(functools.partial(scaled, scaler, model, step))
        finish_step(model, optimizer, scaler)
    assert model(torch.ones(WIDTH)).dtype == torch.float32
    return weights(model), scaler and scaler.get_scale()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("ranks", [2, 3])
def test_param_dtype_is_training_with_float32_masters(cluster_of, ranks, dtype, level):
    results = cluster_of(ranks).run(
        run_sharded, loop=in_float32_terms, level=level, param_dtype=dtype
    )
    expected = with_masters(ranks, dtype)
    for actual, _ in results:
        torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("ranks", [2, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all(cluster_of, ranks, level):
    loop = functools.partial(in_float32_terms, scaling=True)
    results = cluster_of(ranks).run(run_sharded, loop=loop, level=level, param_dtype=torch.float16)
    scaler = new_scaler()
    expected = with_masters(ranks, torch.float16, scaler=scaler)
    assert scaler.get_scale() == 2048  # It has grown twice, and backed off once.
    torch.testing.assert_close(results, [(expected, 2048.0)] * ranks, rtol=2**-10, atol=1e-5)


def tiny_updates(run, swapping):
    model = nn.Linear(1, 64, bias=False)
    nn.init.constant_(model.weight, 1 + 2**-9)
    model, optimizer = wrapped(run, model, lambda ps: torch.optim.SGD(ps, 2**-10))
    seen = []
    for _ in range(3):
        run.backward(lambda _: -model(torch.ones(1)).sum())
        optimizer.step()
        optimizer.zero_grad()
        seen.append(model.weight[0].item())
        if swapping:
            own = weights(model)
            model.load_state_dict({"weight": torch.ones(64, 1)})
            model.load_state_dict(own)
    return seen


@pytest.mark.parametrize("swapping", [False, True])
def test_masters_keep_what_rounding_would_lose_from_the_start(cluster_of, swapping, level):
    loop = functools.partial(tiny_updates, swapping=swapping)
    results = cluster_of(2).run(run_sharded, loop=loop, level=level, param_dtype=torch.bfloat16)
    assert results == [[1, 1, 1 + 2**-7]] * 2


class Noting(nn.Linear):
    def forward(self, x, notes):
        notes.append(x.dtype)
        return super().forward(x)


class Timed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = Noting(1, 1)

    def forward(self, time, notes):
        notes.append(time.item())
        return self.layer(time, notes)


def inputs_seen(run):
    model, _ = wrapped(run, Timed())
    model(torch.tensor([997.0]), notes := [])
    return notes


def test_param_dtype_casts_only_what_goes_into_a_layer(cluster_of):
    results = cluster_of(2).run(
        run_sharded, loop=inputs_seen, level="os", param_dtype=torch.bfloat16
    )
    assert results == [[997, torch.bfloat16]] * 2


def clamped_in_bfloat16(run):
    model, optimizer = wrapped(run, mlp().bfloat16())
    for step in range(4):
        train(run, lambda x: model(x.bfloat16()), optimizer, [step])
        model[0].weight.data.clamp_(-0.125, 0.125)
        with torch.no_grad():
            model[2].weight.clamp_(-0.0625, 0.0625)
    return weights(model)


def adapters_and_batch_norm(run):
    """The ranks share their data, since BatchNorm's statistics are each rank's own."""
    base = mlp().bfloat16().requires_grad_(False)
    model = nn.ModuleList([base, nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), mlp().bfloat16()])
    model, optimizer = wrapped(run, model)

    def function(x):
        return model[3](model[2](model[0](x.bfloat16()) + model[1](x)).bfloat16())

    for step in range(4):
        error_of(function, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("loop", [clamped_in_bfloat16, adapters_and_batch_norm])
@pytest.mark.parametrize("ranks", [2, 3])
def test_agrees_up_to_rounding(cluster_of, ranks, loop, level):
    assert_agrees(cluster_of(ranks), loop, rtol=2**-6, atol=3e-3, level=level)


def with_batch_norm(run):
    model, optimizer = wrapped(run, nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH), mlp()))
    train(run, model, optimizer, range(2))
    return {name[0]: parameter.dtype for name, parameter in model.named_parameters()}


def test_param_dtype_leaves_batch_norm_in_float32(cluster_of, level):
    results = cluster_of(2).run(
        run_sharded, loop=with_batch_norm, level=level, param_dtype=torch.bfloat16
    )
    assert results[0] == {"0": torch.bfloat16, "1": torch.float32, "2": torch.bfloat16}


def one_step_on_given_gradients(job, level, dtype):
    model = nn.Linear(1, 900, bias=False)
    nn.init.zeros_(model.weight)
    run = Sharded(job.rank, {"level": level, "reduce_dtype": dtype, "buffer_max_size": 256})
    model, optimizer = wrapped(run, model, lambda ps: torch.optim.SGD(ps, job.world_size))
    before = job.stage_stats()["reduce"].bytes
    model(torch.ones(1)).backward(-sample(job.rank, shape=(900,)))
    optimizer.step()
    return model.weight.detach().flatten().clone(), job.stage_stats()["reduce"].bytes - before


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_reduce_dtype_halves_the_bytes_and_sums_in_float32(cluster_of, transport, dtype, level):
    cluster = cluster_of(3, transport)
    results = cluster.run(one_step_on_given_gradients, level=level, dtype=dtype)
    _, full_bytes = cluster.run(one_step_on_given_gradients, level=level, dtype=None)[0]
    expected = sum(sample(rank, shape=(900,)).to(dtype).float() for rank in range(3))
    for weight, moved in results:
        torch.testing.assert_close(weight, expected, rtol=1e-6, atol=0)
        assert_identical(moved, full_bytes // 2)


def under_autocast(run):
    model, optimizer = wrapped(run, mlp())
    function = torch.autocast("cpu", torch.bfloat16)(model)
    if isinstance(run, Sharded) and run.level == "p_g_os":
        with pytest.warns(RuntimeWarning, match="param_dtype"):
            function(torch.ones(WIDTH))
    train(run, function, optimizer)
    return weights(model)


@pytest.mark.parametrize("ranks", [2, 3])
def test_autocast_agrees_and_at_stage_three_warns(cluster_of, ranks, level):
    assert_agrees(cluster_of(ranks), under_autocast, rtol=1e-2, atol=1e-3, level=level)
