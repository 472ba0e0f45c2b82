"""Models with several optimizers, or with none."""

import numpy
import paddle
import pytest
from paddle import nn
from paddle import optimizer as optim
from paddle_model import adamw, batch, mlp

import shardkeep.paddle as sk
from shardkeep.core.engine import engine_of
from tests.support.paddle_cases.common import Run, arrays, assert_close, assert_sees_the_same
from tests.support.paddle_cases.loops import enabled_scaler


def wrapped(run):
    model = mlp()
    rate, clip = optim.lr.ExponentialDecay(0.1, 0.8), nn.ClipGradByValue(0.01)
    first = optim.Momentum(rate, parameters=model[:2].parameters(), grad_clip=clip)
    optimizers = [first, adamw(model[2:].parameters())]
    run.wrap(model, optimizers)
    return model, optimizers, rate


def in_turn(run, model, optimizers, rate, steps, see):
    """Each optimizer clears its gradients before the next one steps."""
    for step in steps:
        run.loss(model, step).backward()
        for optimizer in optimizers[: 1 if step == 2 else 2]:
            optimizer.step()
            optimizer.clear_grad(set_to_zero=step % 2 == 0)
            see(model[0].bias.grad, model[4].bias.grad)
        rate.step()


def adversarial(run, model, optimizers, rate, steps, see):
    """The second optimizer's loss uses the first one's new weights."""
    for step in steps:
        for number, optimizer in enumerate(optimizers):
            optimizer.clear_grad()
            run.loss(model, step + 9 * number).backward()
            optimizer.step()
        see(model[0].bias)


def two_losses(run, model, optimizers, rate, steps, see):
    """Both graphs are from before the first step."""
    for step in steps:
        inputs, _ = batch(step, *run.share)
        losses = model[:2](inputs).square().mean(), run.loss(model[2:], step)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            see(nn.utils.clip_grad_norm_(model.parameters(), 0.3))
            optimizer.step()
            optimizer.clear_grad()


def overflowing_in_one(run, model, optimizers, rate, steps, see):
    scaler = enabled_scaler()
    for step in steps:
        spoilt = model[4 * (step % 2)].bias.sum() * (numpy.inf if step % 4 in (1, 2) else 0)
        scaler.scale(run.loss(model, step) + spoilt).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.clear_grad(set_to_zero=False)
        scaler.update()
    see(scaler._scale)


def loops(job, kept, **options):
    """Runs them all on one model, since only a job's one and only model is kept by `steps()`."""

    built = {}

    def all_in_a_row(run, see):
        model, optimizers, rate = built[run.job] = wrapped(run)
        looping = kept and run.job
        for number, loop in enumerate([in_turn, adversarial, two_losses, overflowing_in_one], 1):
            steps = optimizers[1].steps(4 * number) if looping else range(4 * number)[-4:]
            loop(run, model, optimizers, rate, steps, see)
            model.clear_gradients()
        if looping:
            assert engine_of(model).keeping.kept
            assert optimizers[0].committed_steps == 16
        return model, optimizers

    assert_sees_the_same(job, all_in_a_row, **options)
    if kept and options["broadcast_overlap"]:  # Otherwise no update waits for another.
        assert_refuses_a_write_between_steps(Run(job), *built[job][:2])


def assert_refuses_a_write_between_steps(run, model, optimizers):
    bias = model[0].bias
    for step in optimizers[0].steps(17):
        run.loss(model, step).backward()
        optimizers[0].step()
        paddle.assign(paddle.ones(bias.shape), bias)
        with pytest.raises(sk.UsageError, match=r'"0\.bias" was written by a function'):
            optimizers[1].step()
        break


def saved_and_loaded(job, folder):
    def train(run, model, optimizers, rate, steps):
        for step in steps:
            run.loss(model, step).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.clear_grad()
            rate.step()
        return arrays(model.state_dict())

    run = Run(job, level="os_g")
    model, optimizers, rate = wrapped(run)
    train(run, model, optimizers, rate, range(2))
    optimizers[1].set_lr(0.003)
    sk.save(folder, optimizers).result()
    sk.save_group_sharded_model(model, folder / "whole", optimizers)
    states = paddle.load(str(folder / "whole/model.pdopt"))
    for state, optimizer in zip(states, optimizers, strict=True):
        assert_close(arrays(state), arrays(optimizer.state_dict()), 0, 0)
    expected = train(run, model, optimizers, rate, range(2, 4))

    run = Run(job, level="p_g_os")
    model, optimizers, rate = wrapped(run)
    assert sk.load(folder, optimizers) == 2
    assert_close(train(run, model, optimizers, rate, range(2, 4)), expected, 0, 0)


def frozen(job, level):
    teacher, plain = mlp(), mlp()
    for parameter in teacher.parameters():
        parameter.stop_gradient = True
    assert sk.group_sharded_parallel(teacher, None, level, segment_size=0) == (teacher, None, None)
    results = []
    for model in (teacher, plain):
        inputs, _ = batch(job.rank)
        inputs.stop_gradient = False
        (scores := model(inputs)).square().sum().backward()
        results.append(arrays({"scores": scores, "gradient": inputs.grad}))
    assert_close(*results, 0, 0)
    assert [p.grad for p in teacher.parameters()] == [None] * 6
    assert any(map(paddle.Tensor._is_initialized, teacher.parameters())) == (level != "p_g_os")


def refusals(job):
    model = mlp()
    overlapping = [adamw(model.parameters()), adamw(model[4].parameters())]
    with pytest.raises(sk.UsageError, match=r'"4\.weight" is in two optimizers'):
        sk.group_sharded_parallel(model, overlapping, "os")
    optimizers = [adamw(model[0].parameters()), adamw(model[4].parameters())]
    assert sk.group_sharded_parallel(model, optimizers, "os")[1] is optimizers
    with pytest.raises(sk.UsageError, match="list of all its optimizers"):
        sk.group_sharded_parallel(model, adamw(model[2].parameters()), "os")
