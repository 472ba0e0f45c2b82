"""Any read or edit of `.grad`, and a rank that takes its own gradients back."""

import contextlib
import copy
import functools
import io
import math

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.models import adamw, error_of, mlp, weights, wrapped
from tests.support.runs import assert_agrees, run_sharded, run_unsharded, sample

REDUCTIONS = [
    lambda g: g.abs().max(),
    lambda g: g.abs().mean(),
    lambda g: torch.isfinite(g).all(),
    lambda g: g.isnan().any() | g.isinf().any(),
    lambda g: (g**2).sum(),
    lambda g: g.data.double().square().mean(),
    lambda g: g.detach().flatten().norm(1),
    lambda g: g.norm(math.inf),
    lambda g: torch.stack([g.min(), g.max(), g.sum(), g.mean(), g.std(), g.var(correction=0)]),
    lambda g: g.count_nonzero(),
]
READS = [
    lambda g: g.clone(),
    lambda g: g.norm(3),
    lambda g: g.sum(0),
    lambda g: g[2:5].abs().min(),
    lambda g: torch.cat([g.view(-1), g.t().reshape(-1)]),
    lambda g: torch.tensor(g.tolist()),
    lambda g: torch.tensor(g.numpy()),
    lambda g: copy.deepcopy(g),
    lambda g: g.abs(),  # It is still needed after the gradient has gone.
    lambda g: torch.zeros_like(g).add_(g, alpha=2),
    lambda g: torch.tensor("tensor(" in repr(g)),
    lambda g: through_a_file(g),
]
EDITS = [
    lambda p: p.grad.__setitem__(slice(3), 0),
    lambda p: p.grad.mul_(sample(1, shape=p.shape) > 0),
    lambda p: p.grad.view(-1)[::2].neg_(),
    lambda p: p.grad.sub_(p.grad.mean()),
    lambda p: p.grad.masked_fill_(p.grad.abs() < 0.01, 0),
    lambda p: p.grad.copy_(p.grad.flip(0)),
    lambda p: torch.nan_to_num(p.grad, out=p.grad),
    lambda p: p.grad.add_(p.grad),
    lambda p: setattr(p, "grad", p.grad / 2),
    lambda p: setattr(p, "grad", p.grad.abs()),
    lambda p: setattr(p.grad, "data", p.grad.data.tanh()),
    lambda p: torch._foreach_pow_([p.grad], 3),
]


def through_a_file(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def before_each_step(run, action, steps=2):
    model, optimizer = wrapped(run, mlp(), adamw)
    seen = []
    for step in range(steps):
        run.backward(lambda rank, step=step: error_of(model, step, rank))
        seen.append(action(model))
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), seen


def read_all(model, reads):
    before = [read(p.grad) for p in model.parameters() for read in reads]
    model[0].weight.grad.mul_(-3)
    return before, [read(model[0].weight.grad) for read in reads]


def reading(run):
    model, seen = before_each_step(run, functools.partial(read_all, reads=READS + REDUCTIONS))
    return model, torch.utils._pytree.tree_map(torch.clone, seen)


def editing(run):
    def edit_each_way(model):
        for place, edit in enumerate(EDITS):
            edit([*model.parameters()][place % 6])
        return nn.utils.clip_grad_norm_(model.parameters(), 0.05, norm_type=math.inf)

    return before_each_step(run, edit_each_way)


def sharpness_aware(run):
    model, optimizer = wrapped(run, mlp())
    parameters = list(model.parameters())
    for step in range(3):
        run.backward(lambda rank, step=step: error_of(model, step, rank))
        norm = torch.stack([p.grad.norm() for p in parameters]).norm()
        moves = [p.grad * 0.05 / norm for p in parameters]
        with torch.no_grad():
            torch._foreach_add_(parameters, moves)
        optimizer.zero_grad()
        run.backward(lambda rank, step=step: error_of(model, step, rank))
        with torch.no_grad():
            torch._foreach_sub_(parameters, moves)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("loop", [reading, editing, sharpness_aware])
def test_agrees_with_one_process(cluster_of, loop, level):
    cluster = cluster_of(3, "gloo") if level == "os" else cluster_of(2)
    assert_agrees(cluster, loop, level=level)


def reading_on_the_first_rank(run):
    def read_then_change(model):
        seen = [read(model[2].weight.grad) for read in READS + REDUCTIONS if 0 in run.ranks]
        model[2].weight.grad.mul_(3)
        seen += [model[2].weight.grad.clone() for _ in range(3) if 0 in run.ranks]
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        model[2].weight.grad[0] = 1
        return seen

    model, seen = before_each_step(run, read_then_change)
    return model, torch.utils._pytree.tree_map(torch.clone, seen)


def test_one_rank_reads_while_the_others_go_on_to_edit(cluster_of):
    first, *_ = cluster_of(3).run(run_sharded, loop=reading_on_the_first_rank, level="os_g")
    expected = run_unsharded(reading_on_the_first_rank, 3)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-6)


def bytes_gathered_by(run, reads):
    before = sk.init().stage_stats()["gather"].bytes
    before_each_step(run, lambda model: [read(model[0].weight.grad) for read in reads])
    return sk.init().stage_stats()["gather"].bytes - before


def gathered_bytes(run):
    return bytes_gathered_by(run, REDUCTIONS), bytes_gathered_by(run, READS[:1])


def test_common_reductions_gather_nothing(cluster_of):
    whole = mlp()[0].weight.nbytes
    assert cluster_of(2).run(run_sharded, loop=gathered_bytes, level="os_g") == [(0, 2 * whole)] * 2


def not_finite(run):
    model, _ = wrapped(run, mlp())
    run.backward(lambda rank: model[0].bias[:2] @ torch.tensor([math.inf, math.nan if rank else 1]))
    gradient = model[0].bias.grad
    return gradient.isfinite(), gradient.isnan(), gradient.isinf(), gradient.nan_to_num_(0, 7).sum()


def test_values_that_are_not_finite_are_found(cluster_of):
    assert_agrees(cluster_of(2), not_finite, level="os_g")


def masking_differently(run):
    before_each_step(run, lambda model: model[0].weight.grad[run.ranks[0]].zero_())


def test_an_edit_that_ranks_make_differently_is_an_error(cluster_of):
    outcomes = cluster_of(2).attempt(run_sharded, loop=masking_differently, level="os_g")
    assert_all_fail(outcomes, sk.UsageError, "what was done to the gradients")


def fail_in_backward(run, model):
    """The last layer gets its gradients, and then backward raises."""

    def head(x):
        hidden = model[:3](x)
        hidden.register_hook(lambda _: 1 / 0)
        return model[3:](hidden)

    with contextlib.suppress(ZeroDivisionError):
        error_of(head, 77).backward()


def with_a_failure(run, failing, retries, to_none):
    model, optimizer = wrapped(run, mlp(), adamw)
    for step in range(4):
        fails = [rank for rank in run.ranks if step == 2 and rank in failing]
        if fails:
            fail_in_backward(run, model)
            optimizer.zero_grad(to_none)
        optimizer.zero_grad(to_none)
        skipping = () if retries else fails
        run.backward(lambda r, s=step, k=skipping: None if r in k else error_of(model, s, r))
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad(to_none)
    return weights(model)


@pytest.mark.parametrize(
    ("failing", "retries", "to_none"),
    [((1,), True, True), ((1,), False, True), ((0,), True, False), ((0, 1), True, True)],
)
def test_a_rank_can_drop_or_retry_a_backward_that_failed(
    cluster_of, failing, retries, to_none, level
):
    loop = functools.partial(with_a_failure, failing=failing, retries=retries, to_none=to_none)
    assert_agrees(cluster_of(2), loop, level=level)


def dropping_a_whole_batch(run):
    model, optimizer = wrapped(run, mlp(), adamw)
    for step in range(3):
        dropped = step == 1 and run.ranks == [1]
        skipping = [1] if step == 1 and len(run.ranks) > 1 else []
        run.backward(lambda r, s=step, k=skipping: None if r in k else error_of(model, s, r))
        if dropped:
            model.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def test_a_finished_batch_can_be_dropped_while_the_buffers_hold_it(cluster_of):
    assert_agrees(cluster_of(2), dropping_a_whole_batch, level="os")
    assert_agrees(cluster_of(2), dropping_a_whole_batch, level="os_g", buffer_max_size=512)
    outcomes = cluster_of(2).attempt(
        run_sharded, loop=dropping_a_whole_batch, level="os_g", buffer_max_size=64
    )
    assert_all_fail(outcomes, sk.UsageError, "only while its own are still in its buffers")


def dropping_a_spike(run):
    model, optimizer = wrapped(run, mlp())
    before = weights(model)
    run.backward(lambda rank: error_of(model, rank) * 1e9**rank)
    if run.ranks == [1]:
        optimizer.zero_grad()
    with pytest.warns(RuntimeWarning, match="skip"):
        optimizer.step()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)


def test_a_dropped_spike_that_has_swamped_the_sum_skips_the_step(cluster_of):
    cluster_of(2).run(run_sharded, loop=dropping_a_spike, level="os")
