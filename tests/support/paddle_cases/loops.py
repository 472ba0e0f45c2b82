"""Loops that must end as they do in plain Paddle."""

import copy
import functools
from unittest import mock

import numpy
import paddle
import pytest
from paddle import nn
from paddle import optimizer as optim
from paddle.amp.auto_cast import amp_global_state
from paddle.distributed.fleet.utils import recompute
from paddle.regularizer import L1Decay, L2Decay
from paddle_model import CLASSES, WIDTH, adamw, batch, mlp

import shardkeep.paddle as sk
from shardkeep import _native
from shardkeep.paddle import _weights
from tests.support.paddle_cases.common import Run, arrays, assert_agrees, assert_close

ADAM = {"learning_rate": 0.01, "epsilon": 1e-3}


def two_groups(model, **second):
    return [{"params": model[0].parameters()}, {"params": model[2:].parameters(), **second}]


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(0.1, m.parameters(), 0.01, nn.ClipGradByValue(0.004)),
    "momentum": lambda m: optim.Momentum(0.1, 0.8, m.parameters(), weight_decay=L2Decay(0.02)),
    "nesterov": lambda m: optim.Momentum(
        0.1, 0.8, two_groups(m, momentum=0.5, weight_decay=0.1), True, 0.01, nn.ClipGradByNorm(0.1)
    ),
    "adam": lambda m: optim.Adam(
        parameters=two_groups(m, learning_rate=0.3, beta1=0.7, grad_clip=None),
        weight_decay=0.05,
        grad_clip=nn.ClipGradByGlobalNorm(0.1),
        **ADAM,
    ),
    "amsgrad": lambda m: optim.Adam(parameters=m.parameters(), beta2=0.5, amsgrad=True, **ADAM),
    "adamw": lambda m: optim.AdamW(
        parameters=two_groups(m, weight_decay=0.5),
        apply_decay_param_fun=lambda name: ".b_" not in name,
        grad_clip=nn.ClipGradByGlobalNorm(0.1),
        **ADAM,
    ),
    "adamax": lambda m: optim.Adamax(parameters=m.parameters(), weight_decay=0.02, **ADAM),
}


def optimizers(job, **options):
    def loop(run, make):
        model = mlp()
        model[0].bias.need_clip = False
        optimizer = make(model)
        model[2].bias.optimize_attr["learning_rate"] = 2.0
        run.wrap(model, optimizer)
        run.train(model, optimizer)
        return model, optimizer

    for name, make in OPTIMIZERS.items():
        try:
            assert_agrees(job, functools.partial(loop, make=make), **options)
        except AssertionError as error:
            raise AssertionError(name) from error


def wrapped(run, model=None, **options):
    model = model or mlp()
    optimizer = adamw(model.parameters())
    run.wrap(model, optimizer, **options)
    return model, optimizer


def scheduled(run):
    model, scheduler = mlp(), optim.lr.ExponentialDecay(0.1, 0.5)
    optimizer = optim.Momentum(scheduler, parameters=model.parameters())
    run.wrap(model, optimizer)
    run.train(model, optimizer, after=lambda _: scheduler.step())
    return model, optimizer


def accumulating_without_clearing(run):
    model, optimizer = wrapped(run)
    for step in range(6):
        run.loss(model, step).backward()
        (3 * run.loss(model, step + 9)).backward()
        optimizer.minimize(run.loss(model, step))
        if step % 3 == 2:
            model.clear_gradients()
    return model, optimizer


def idle_and_thawed(run):
    model = mlp()
    model[0].weight.stop_gradient = True
    _, optimizer = wrapped(run, model)
    for step in range(6):
        run.loss(model if step in (0, 3) else lambda x: model[4](model[0](x)), step).backward()
        optimizer.step()
        optimizer.clear_grad(set_to_zero=step < 3)
        model[0].weight.trainable = step >= 2
    return model, optimizer


def writing_weights(run):
    model, optimizer = wrapped(run)
    held = model[2].weight

    def write(step):
        model[0].weight.set_value(model[0].weight * 0.9)
        with paddle.no_grad():
            held.clip_(-0.1, 0.1)
        if step == 1:
            model.set_state_dict(copy.deepcopy(model).state_dict() | {"4.bias": paddle.ones([10])})
            model[2].bias.data = paddle.full([WIDTH], 0.5)

    run.train(model, optimizer, after=write)
    return model, optimizer


def swapping_with_a_teacher(run):
    model, optimizer = wrapped(run)
    teacher = mlp()

    def swap(step):
        pairs = list(zip(teacher.parameters(), model.parameters(), strict=True))
        with paddle.no_grad():
            for theirs, ours in pairs if step % 2 else ():
                paddle.assign(theirs * 0.9, ours)
            for theirs, ours in pairs if step == 0 else ():
                theirs.copy_(ours, False)
            if step == 2:
                teacher.set_state_dict(teacher.state_dict() | {"0.bias": pairs[1][1]})
                pairs[-1][0][:] = pairs[-1][1]

    run.train(model, optimizer, range(5), after=swap)
    return model, optimizer


class Listed(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([self.create_parameter([WIDTH, WIDTH]) for _ in range(2)])
        self.fresh = True

    def forward(self, x):
        if self.fresh:
            nn.initializer.Constant(0.01)(self.weights[0])
            self.fresh = False
        for weight in self.weights:
            x = paddle.matmul(x, weight).tanh()
        return x


def listed_and_set_in_forward(run):
    model, optimizer = wrapped(run, Listed())
    run.train(model, optimizer)
    return model, optimizer


class Borrowing(nn.Layer):
    def __init__(self, weight):
        super().__init__()
        vars(self).update(extra_parameters=[weight], held=[weight])

    def forward(self, x):
        return paddle.matmul(x, self.held[0], transpose_y=True)


class Unusual(nn.Layer):
    """It borrows a weight, reads one of a child's, and recomputes."""

    def __init__(self):
        super().__init__()
        self.first, self.block, self.last = nn.Linear(WIDTH, 20), mlp(), nn.Linear(CLASSES, CLASSES)
        self.memory = nn.LSTM(WIDTH, WIDTH)
        self.back = Borrowing(self.first.weight)

    def forward(self, x):
        x = self.back(self.first(x).tanh())
        x = self.memory(x.unsqueeze(1))[0].squeeze(1)
        scores = recompute(self.block, x) + recompute(self.block, -x, use_reentrant=False)
        return paddle.matmul(scores + self.block(x), self.last.weight) + self.last(scores)


def unusual(run):
    model, optimizer = wrapped(run, Unusual())
    run.train(model, optimizer)
    return model, optimizer


def scaled(run):
    model, optimizer = wrapped(run)
    scaler = enabled_scaler()
    for step in range(4):
        spoilt = step == 1 and run.share[0] == 0
        scaler.scale(run.loss(model, step) * (numpy.inf if spoilt else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()
    assert scaler._scale.item() == 2**14
    return model, optimizer


def enabled_scaler():
    """Paddle turns it off on a CPU, though its kernels are there."""
    with pytest.MonkeyPatch.context() as patch:
        for place in (paddle.base.libpaddle.Place, paddle.CPUPlace):
            patch.setattr(place, "is_gpu_place", lambda _: True, raising=False)
        scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**15, decr_every_n_nan_or_inf=1)
    amp_global_state().amp_dtype = "float16"  # As auto_cast sets it on a GPU.
    scaler._scale = scaler._scale.reshape(
        []
    )  # Its update takes float(), which NumPy refuses in 1-D.
    assert scaler.is_enable()
    return scaler


def state_before_and_after_wrapping(run):
    model = mlp()
    optimizer = adamw(model.parameters())
    Run().train(model, optimizer, range(3))
    run.wrap(model, optimizer)
    run.train(model, optimizer, range(2))
    saved = {name: value.clone() for name, value in optimizer.state_dict().items()}
    run.train(model, optimizer, range(2))
    optimizer.set_state_dict(saved)
    assert_close(arrays(optimizer.state_dict()), arrays(saved))
    run.train(model, optimizer, range(2))
    return model, optimizer


def loop(job, name, **options):
    assert_agrees(job, globals()[name], **options)


def no_stale_read(job, level):
    model, optimizer = wrapped(Run(job, level=level, broadcast_overlap=True))
    plain, plain_optimizer = wrapped(Run())
    reads = (lambda p: p.numpy(), lambda p: (p + 0).numpy(), numpy.array, lambda p: p.detach()[:])
    for step, read in enumerate(reads):
        Run(job).train(model, optimizer, [step])
        Run().train(plain, plain_optimizer, [step])
        with pytest.raises((RuntimeError, ValueError)):
            paddle.sum(model.parameters()[0])
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            numpy.testing.assert_allclose(read(ours), theirs.numpy(), 1e-4, 2e-6)
    Run(job).train(model, optimizer, [0])
    assert all(paddle.sum(parameter).isfinite() for parameter in model.get_all_parameters())


def forward_only_follows(job):
    """As on a GPU whose broadcast is not yet confirmed. On a CPU, following it is a wait."""
    awaited = []
    stock = _native.Model.await_weights

    def await_weights(native, index):
        awaited.append(index)
        stock(native, index)

    def loop(run):
        model, optimizer = wrapped(run)
        for step in range(3):
            awaited.clear()
            inputs, classes = batch(step, *run.share)
            outputs = recompute(model[2:], model[:2](inputs))
            nn.functional.cross_entropy(outputs, classes).backward()
            assert not awaited
            model.parameters()[0].numpy()
            assert awaited == ([0] if run.job and step else [])
            optimizer.step()
            optimizer.clear_grad()
        return model, optimizer

    with (
        mock.patch.object(_weights, "_job", on_gpu=lambda: True, stream=lambda: 0),
        mock.patch.object(_native.Model, "weights_are_whole", return_value=False),
        mock.patch.object(_native.Model, "await_weights", await_weights),
    ):
        assert_agrees(job, loop, level="os_g", broadcast_overlap=True)


def copies_are_released(job):
    model, _ = wrapped(Run(job, level="p_g_os"), exclude_layer=[])

    def present():
        return sum(map(paddle.Tensor._is_initialized, model.parameters()))

    seen = []
    inputs, _ = batch(0)
    inputs.stop_gradient = False
    model[2].register_forward_pre_hook(
        lambda _, x: x[0].register_hook(lambda _: seen.append(present())) and None
    )
    loss = model(inputs).sum()
    seen.append(present())
    loss.backward()
    assert (seen[0], present()) == (0, 0)
    assert seen[1] <= 2


def buffers_are_the_first_ranks(job):
    paddle.seed(job.rank)
    model = nn.Sequential(nn.BatchNorm1D(WIDTH), nn.Linear(WIDTH, CLASSES))
    run, plain = Run(job, level="os_g", sync_buffers=True), nn.BatchNorm1D(WIDTH)
    run.train(*wrapped(run, model))
    for step in range(4):
        plain(batch(step, 0, job.world_size)[0])
    numpy.testing.assert_allclose(model[0]._variance, plain._variance, 1e-6)


def refusals(job):
    def refused(text, make, model=None, **options):
        model = model or mlp()
        with pytest.raises(sk.UsageError, match=text):
            sk.group_sharded_parallel(model, make(model.parameters()), "os_g", **options)
        assert type(model.parameters()[0]) is paddle.base.framework.EagerParamBase

    refused("Lamb is not supported", lambda p: optim.Lamb(parameters=p))
    refused("L1Decay", lambda p: optim.SGD(0.1, p, L1Decay(0.1)))
    refused("sparse", adamw, nn.Embedding(4, 4, sparse=True))
    refused("matches no layer", adamw, exclude_layer=["Conv2D"])
    refused("disagrees", adamw, mlp(8 + job.rank))
    model, optimizer = wrapped(run := Run(job, level="os"))
    assert model[0].weight.grad is None
    run.loss(model, 0).backward()
    model[0].bias.clear_gradient()
    with pytest.raises(sk.UsageError, match=r'SGD is not sharded, but holds "2\.weight"'):
        optim.SGD(parameters=model[2].parameters()).step()
    with pytest.raises(sk.UsageError, match="none of this optimizer's parameters"):
        optimizer.set_state_dict({"other.w_0_moment1_0": paddle.ones([2])})
