"""Loops that read, change and clip `.grad`, and must end as they do in plain Paddle."""

import math
from unittest import mock

import numpy
import paddle
import pytest
from paddle import nn
from paddle import optimizer as optim
from paddle.nn.utils.clip_grad_norm_ import clip_grad_norm_ as paddles_own_clip
from paddle_model import WIDTH, mlp

import shardkeep.paddle as sk
from shardkeep import _native
from tests.support.paddle_cases.common import Run, assert_sees_the_same


def wrapped(run, clip=None):
    model = mlp()
    optimizer = optim.Momentum(0.1, parameters=model.parameters(), grad_clip=clip)
    run.wrap(model, optimizer)
    return model, optimizer


def reading(run, see):
    model, optimizer = wrapped(run, nn.ClipGradByGlobalNorm(0.1))
    for step in range(3):
        see(*(p.grad for p in model.parameters()))
        for part in range(2):
            run.loss(model, step + 9 * part).backward()
            see(*(p.grad for p in model.parameters()))
        held = model[0].weight.grad
        see(held.norm(), held.isfinite().all(), paddle.max(held), model[0].bias.gradient())
        optimizer.step()
        see(held, model[2].weight.grad)
        optimizer.clear_grad(set_to_zero=step != 1)
        see(held if step != 1 else None)  # Paddle frees it with the gradient.
    return model, optimizer


def reading_on_one_rank(run, see):
    model, optimizer = wrapped(run)
    for step in range(3):
        run.loss(model, step).backward()
        if run.share[0] == 0:
            see(model[0].weight.grad)
        optimizer.step()
        optimizer.clear_grad()
    return model, optimizer


def used_on_one_rank(run, see):
    model, optimizer = wrapped(run)
    inputs = paddle.ones([1, WIDTH])
    losses = [lambda: model(inputs).mean(), lambda: model[0](inputs).mean()]
    (losses[run.share[0]]() if run.job else (losses[0]() + losses[1]()) / 2).backward()
    see(*(p.grad for p in model.parameters()))
    optimizer.step()
    return model, optimizer


def editing(run, see):
    model, optimizer = wrapped(run)
    for step in range(3):
        run.loss(model, step).backward()
        with paddle.no_grad():
            model[0].weight.grad[:8] = 0
            model[0].bias.grad.copy_(model[2].bias.grad, False)
            model[2].weight.grad *= 3
            model[4].weight.grad.detach().clip_(-0.01, 0.01)
        if step == 1:
            run.loss(model, 9).backward()
        held = model[2].weight.grad
        see(nn.utils.clip_grad_norm_(model.parameters(), 0.2), held)
        held.set_value(held.numpy().T.copy())
        optimizer.step()
        optimizer.clear_grad()
    return model, optimizer


def assigning(run, see):
    model, optimizer = wrapped(run)
    for step in range(4):
        if step == 2:  # Each rank has the gradient of its own share of the batch.
            parameters = model.get_all_parameters() if run.job else model.parameters()
            found = paddle.grad(run.loss(model, step), parameters)
            for parameter, gradient in zip(parameters, found, strict=True):
                parameter.grad = gradient
        else:
            run.loss(model, step).backward()
        for parameter in model[2].parameters():
            parameter.grad = parameter.grad.sign() * 0.01
        model[0].bias.grad = paddle.full([WIDTH], 0.02)
        model[4].bias.grad = None
        if step == 1:
            run.loss(model, 9).backward()
        see(model[0].bias.grad, model[2].weight.grad, model[4].bias.grad)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=step % 2 == 0)
    return model, optimizer


def clipping(run, see):
    model, optimizer = wrapped(run)
    outsider = paddle.create_parameter([3], "float32", is_bias=True)
    with mock.patch.object(_native.Model, "read_gradient", side_effect=AssertionError("gathered")):
        for step, order in enumerate([2, 1, math.inf, 0, 2]):
            (run.loss(model, step) + outsider.sum() / 9).backward()
            limit = 99 if step == 4 else 0.05
            see(nn.utils.clip_grad_norm_([*model.parameters(), outsider], limit, order))
            nn.utils.clip_grad_value_(model[2].parameters(), 0.0005)
            see(outsider.grad, nn.utils.clip_grad_norm_(model[0].bias, 0.001))
            optimizer.step()
            model.zero_grad(set_to_none=step % 2 == 0)
    run.loss(model, 9).backward()
    see(paddles_own_clip(model.parameters(), 0.1))
    optimizer.step()
    (run.loss(model, 0) * math.inf).backward()
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(model.parameters(), 1, math.inf, error_if_nonfinite=True)
    see(model[0].weight.grad.isfinite().all())
    return model, optimizer


def loop(job, name, **options):
    assert_sees_the_same(job, globals()[name], **options)


def halves(job, dtype):
    layer = nn.Layer()
    zeros = nn.initializer.Constant(0)
    layer.weight = paddle.create_parameter([4], dtype, default_initializer=zeros)
    optimizer = optim.SGD(1.0, layer.parameters())
    Run(job, level="os_g").wrap(layer, optimizer)
    (layer.weight.astype("float32") * (job.rank + 1)).sum().backward()
    gradient = layer.weight.grad
    assert (gradient.dtype, gradient.astype("float32").tolist()) == (layer.weight.dtype, [1.5] * 4)
    gradient[1] = 0.25
    optimizer.step()
    assert layer.weight.astype("float32").tolist() == [-1.5, -0.25, -1.5, -1.5]


def refusals(job):
    run = Run(job, level="os_g")
    model, optimizer = wrapped(run)
    bias = model[0].bias
    with pytest.raises(sk.UsageError, match=rf'"0.bias" must be .* shape \[{WIDTH}\]'):
        bias.grad = paddle.ones([3])

    run.loss(model, 0).backward()
    bias.grad[0] = job.rank + 1.0
    with pytest.raises(sk.UsageError, match="edit them alike on every rank"):
        optimizer.step()
    optimizer.clear_grad()

    run.loss(model, 0).backward()
    early = bias.grad
    run.loss(model, 1).backward()
    assert numpy.isnan(early.numpy()).all()
    early.scale_(2)
    with pytest.raises(sk.UsageError, match="from before the last backward pass"):
        optimizer.step()
    optimizer.clear_grad()

    run.loss(model, 0).backward()
    bias.grad.copy_(paddle.ones([3]), False)
    with pytest.raises(sk.UsageError, match="another shape or dtype"):
        optimizer.step()
    optimizer.clear_grad()

    bias.grad = paddle.ones([WIDTH])
    run.loss(model, 0).backward()
    with pytest.raises(sk.UsageError, match="Paddle would discard"):
        optimizer.step()

    model, optimizer = wrapped(run, nn.ClipGradByValue(0.001))
    run.loss(model, 0).backward()
    optimizer.step()
    for use in (lambda: model[0].bias.grad, optimizer.step):
        with pytest.raises(sk.UsageError, match="grad_clip has changed"):
            use()
