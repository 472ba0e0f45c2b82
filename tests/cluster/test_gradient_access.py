"""Loops that do something to `.grad`."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.models import WIDTH, error_of, mlp, weights, wrapped
from tests.support.runs import Sharded, assert_agrees, run_sharded, sample


def between_backward_and_step(run, action, clear=lambda optimizer: optimizer.zero_grad()):
    model, optimizer = wrapped(run, mlp())
    seen = []
    for step in range(4):
        run.backward(functools.partial(error_of, model, step))
        seen.append(action(list(model.parameters()), optimizer))
        optimizer.step()
        clear(optimizer)
    return weights(model), seen


def clipped_by_value(run):
    return between_backward_and_step(run, lambda ps, _: nn.utils.clip_grad_value_(ps, 0.01))


def clipped_in_parts(run):
    def clip(parameters, _):
        return [nn.utils.clip_grad_norm_(part, 0.05) for part in (parameters[:2], parameters[1:])]

    return between_backward_and_step(run, clip)


def clipped_by_the_optimizer(run):
    def clip(parameters, optimizer):
        if isinstance(run, Sharded):
            return optimizer.clip_grad_norm_(0.1)
        return nn.utils.clip_grad_norm_(parameters, 0.1)

    return between_backward_and_step(run, clip)


def scaled_and_logged(run):
    def scale(parameters, _):
        parameters[0].grad /= 4
        parameters[1].grad.data.mul_(3)
        return [parameter.grad.detach().norm() for parameter in parameters]

    return between_backward_and_step(run, scale)


def decay_added_by_hand(run):
    def add(parameters, _):
        for parameter in parameters:
            parameter.grad.add_(parameter.detach(), alpha=0.1)
        return nn.utils.clip_grad_norm_(parameters, 0.2)

    return between_backward_and_step(run, add)


def one_dropped(run):
    return between_backward_and_step(run, lambda ps, _: setattr(ps[0], "grad", None))


def zeroed_in_place(run):
    return between_backward_and_step(run, lambda *_: None, lambda o: o.zero_grad(set_to_none=False))


def never_cleared(run):
    return between_backward_and_step(run, lambda *_: None, lambda _: None)


def pass_discarded(run):
    model, optimizer = wrapped(run, mlp())
    for step in range(3):
        run.backward(functools.partial(error_of, model, step, 0))
        model.zero_grad()
        run.backward(functools.partial(error_of, model, step, 1))
        optimizer.step()
    return weights(model)


def assigned_by_hand(run):
    model, optimizer = wrapped(run, mlp())
    parameters = list(model.parameters())
    for step in range(3):
        loss = run.mean(functools.partial(error_of, model, step))
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = grad
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()
    return weights(model)


def taken_from_a_copy(run):
    model, optimizer = wrapped(run, mlp())
    norms = []
    for step in range(4):
        own = copy.deepcopy(model)
        if step % 2:
            run.mean(functools.partial(error_of, own, step)).backward()
            grads = [parameter.grad for parameter in own.parameters()]
        else:
            loss = run.mean(functools.partial(error_of, own, step))
            grads = torch.autograd.grad(loss, list(own.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
    return weights(model), norms


def added_up_by_hand(run):
    model, optimizer = wrapped(run, mlp())
    parameters = list(model.parameters())
    for step, part in itertools.product(range(3), range(2)):
        loss = run.mean(functools.partial(error_of, model, step, part))
        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            if parameter.grad is None:
                parameter.grad = grad + 0.1 * parameter.detach()
            else:
                parameter.grad += grad
        if part == 1:
            nn.utils.clip_grad_value_(parameters, 0.02)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)


def made_up(run):
    model, optimizer = wrapped(run, mlp())
    for _ in range(2):
        for parameter in model.parameters():
            parameter.grad = run.mean(functools.partial(sample, shape=parameter.shape))
        for parameter in model.parameters():
            parameter.grad = parameter.grad / parameter.grad.norm()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return weights(model)


def only_where_there_is_a_gradient(run):
    experts, optimizer = wrapped(run, nn.ModuleList(mlp() for _ in range(4)))
    seen = []
    for step in range(3):
        run.backward(lambda rank, step=step: error_of(experts[rank], step, rank))
        if step > 0:
            for parameter in experts.parameters():
                if parameter.grad is not None:
                    parameter.grad.add_(parameter.detach().sign(), alpha=0.01)
            experts[0][0].bias.grad.data *= 0.5
        optimizer.step()
        seen.append([parameter.grad is None for parameter in experts.parameters()])
        optimizer.zero_grad()
    return weights(experts), seen


def closure(run):
    model, optimizer = wrapped(run, mlp())
    for step in range(3):
        optimizer.zero_grad()
        optimizer.step(functools.partial(run.backward, functools.partial(error_of, model, step)))
    return weights(model)


def uneven_numbers_of_passes(run):
    model, optimizer = wrapped(run, mlp())
    for step in range(3):
        for index in range(3):
            loss_of = functools.partial(error_of, model, step, index)
            run.backward(lambda rank, f=loss_of, i=index: f(rank) if i <= rank else None)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def overflow_on_one_rank(run):
    model, optimizer = wrapped(run, mlp())
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=2)
    for step in range(6):

        def loss_of(rank, step=step):
            loss = error_of(model, step, rank)
            return scaler.scale(loss * torch.inf if (step, rank) == (2, 1) else loss)

        run.backward(loss_of)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return weights(model), scaler.get_scale()


@pytest.mark.parametrize(
    "loop",
    [
        clipped_by_value,
        clipped_in_parts,
        clipped_by_the_optimizer,
        scaled_and_logged,
        decay_added_by_hand,
        one_dropped,
        zeroed_in_place,
        never_cleared,
        pass_discarded,
        assigned_by_hand,
        taken_from_a_copy,
        added_up_by_hand,
        made_up,
        only_where_there_is_a_gradient,
        closure,
        uneven_numbers_of_passes,
        overflow_on_one_rank,
    ],
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_agrees_with_one_process(cluster_of, ranks, loop, level):
    assert_agrees(cluster_of(ranks), loop, level=level)


def changed_after_assignment(run, read, step):
    model, optimizer = wrapped(run, mlp())
    model[0].bias.grad = own = sample(*run.ranks, shape=(31,))
    if read:
        assert model[0].bias.grad is not None
    if step:
        optimizer.step()
    own.clamp_(-0.1, 0.1)
    optimizer.step()


@pytest.mark.parametrize(("read", "step"), [(False, False), (True, False), (False, True)])
def test_changing_one_ranks_own_gradient_raises(cluster_of, read, step):
    loop = functools.partial(changed_after_assignment, read=read, step=step)
    outcomes = cluster_of(2).attempt(run_sharded, loop=loop, level="os_g")
    assert_all_fail(outcomes, sk.UsageError, "has since been changed in place")


def assigned_in_compiled_code(run):
    model, optimizer = wrapped(run, mlp())

    @torch.compile(backend="aot_eager", fullgraph=True)
    def assign(parameter, values):
        parameter.grad = values * 2

    for parameter in (model[0].bias, nn.Parameter(torch.ones(31))):
        assign(parameter, run.mean(functools.partial(sample, shape=(31,))))
    norm = model[0].bias.grad.norm()
    optimizer.step()
    return weights(model), norm, parameter.grad.shape


def test_compiled_code_may_assign_a_gradient(cluster_of):
    assert_agrees(cluster_of(2), assigned_in_compiled_code, level="os_g")


def reading_an_old_gradient(run):
    model, optimizer = wrapped(run, mlp())
    run.backward(functools.partial(error_of, model))
    old = model[0].bias.grad
    optimizer.step()
    optimizer.zero_grad()
    run.backward(functools.partial(error_of, model))
    old.norm()


def test_an_old_gradient_does_not_pass_for_the_new_one(cluster_of):
    outcomes = cluster_of(2).attempt(run_sharded, loop=reading_an_old_gradient, level="os")
    assert_all_fail(outcomes, sk.UsageError, "used after zero_grad")


def not_finite(run):
    model, optimizer = wrapped(run, mlp())
    before = weights(model)

    def step():
        run.backward(lambda rank: error_of(model, rank) * (torch.nan if rank == 1 else 1))
        optimizer.step()
        optimizer.zero_grad()

    for number in range(19):
        with pytest.warns(RuntimeWarning, match=f"step {number} was skipped"):
            step()
    torch.testing.assert_close(weights(model), before, rtol=0, atol=0)
    step()


@pytest.mark.parametrize("ranks", [2, 3])
def test_steps_that_are_not_finite_are_skipped_and_a_streak_raises(cluster_of, ranks, level):
    outcomes = cluster_of(ranks).attempt(run_sharded, loop=not_finite, level=level)
    assert_all_fail(outcomes, sk.ShardkeepError, "not been finite for 20 steps")


class ProductWithWorkspace(torch.autograd.Function):
    """Returns the gradients of all layers in the same memory."""

    workspace = torch.empty(WIDTH, WIDTH)

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, torch.mm(x.T, gradient, out=ProductWithWorkspace.workspace)


def through_a_workspace(run):
    model = torch.nn.ParameterList(sample(layer, shape=(WIDTH, WIDTH)) / 4 for layer in range(3))
    model, optimizer = wrapped(run, model)
    for step in range(3):
        for part in range(2):
            run.backward(
                lambda rank, key=(step, part): error_of(
                    lambda x: functools.reduce(ProductWithWorkspace.apply, model, x), *key, rank
                )
            )
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def marked_once_a_step(run):
    model, optimizer = wrapped(run, mlp())
    for step in range(3):
        run.backward(lambda rank, step=step: error_of(model, step, rank))
        for parameter in [*model.parameters()] * 2:
            if not hasattr(parameter.grad, "is_scaled"):
                parameter.grad.mul_(0.1).is_scaled = True
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("loop", [through_a_workspace, marked_once_a_step])
def test_no_object_of_an_earlier_gradient_leaks_into_the_next(cluster_of, loop):
    assert_agrees(cluster_of(2), loop, level="os_g", buffer_max_size=None)
