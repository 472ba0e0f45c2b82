"""What a script does behind the workers' back is right, or raises."""

import os

import numpy
import paddle
import pytest
from paddle import nn
from paddle import optimizer as optim
from paddle_model import CLASSES, WIDTH, mlp

import shardkeep.paddle as sk
from tests.support.paddle_cases.common import Run, assert_agrees
from tests.support.paddle_cases.loops import wrapped


def late_parameters(job):
    run = Run(job, level="os_g")
    model, optimizer = wrapped(run)
    model.add_sublayer("late", late := nn.Linear(CLASSES, CLASSES))
    run.loss(model, 0).backward()
    with pytest.raises(sk.UsageError, match=r'"late\.weight" was added or replaced'):
        optimizer.step()
    for step in (
        optim.SGD(0.1, late.parameters()).step,
        lambda: optim.LBFGS(parameters=late.parameters()).step(lambda: run.loss(model, 0)),
    ):
        with pytest.raises(sk.UsageError, match=r'not sharded, but holds "late\.weight"'):
            step()
    late.weight.stop_gradient = late.bias.stop_gradient = True
    optimizer.step()
    model[0].bias = model[0].create_parameter([WIDTH])
    model[0].bias.stop_gradient = True
    with pytest.raises(sk.UsageError, match=r'"0\.bias" was added or replaced'):
        optimizer.step()


def different_writes(job, level):
    """The difference is in the middle, where the workers' check of both ends does not see it."""
    run = Run(job, level=level)

    def by_value(weight):
        values = weight.numpy()
        values[WIDTH // 2, 5] = job.rank
        weight.set_value(values)

    def in_place(weight):
        with paddle.no_grad():
            if job.rank == 1:
                weight[WIDTH // 2, 5] = 1.0

    for write in (by_value, in_place):
        model, optimizer = wrapped(run)
        run.train(model, optimizer, [0])
        write(model[2].weight)
        with pytest.raises(sk.UsageError, match=r'"2\.weight"'):
            run.train(model, optimizer, [1])

    model, optimizer = wrapped(run)
    run.train(model, optimizer, [0])
    state = optimizer.state_dict()
    state[f"{model[2].weight.name}_moment1_0"] += job.rank
    optimizer.set_state_dict(state)
    with pytest.raises(sk.UsageError, match="what was written: the state of"):
        run.train(model, optimizer, [1])

    def only_reading(run):
        model, optimizer = wrapped(run)
        reads = [lambda _: [p.data.numpy() for p in model.parameters()], lambda _: None]
        run.train(model, optimizer, after=reads[run.share[0]])
        return model, optimizer

    assert_agrees(job, only_reading, level=level)


def forked_child(job, level):
    run = Run(job, level=level, broadcast_overlap=True, segment_size=WIDTH)
    model, optimizer = wrapped(run)
    run.train(model, optimizer, [0])
    plain = mlp()
    Run().train(*wrapped(Run(), plain), [0])
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.read(reading, 1)  # By then the parent has stepped again.
            numpy.testing.assert_allclose(model[0].bias.numpy(), plain[0].bias.numpy(), 1e-4, 2e-6)
            model[0].bias.set_value(numpy.full(WIDTH, 7, "float32"))
            uses = [optimizer.step, optimizer.state_dict, lambda: model[0].bias.grad]
            for use in uses + [lambda: model[0].weight] * (level == "p_g_os"):
                with pytest.raises(sk.UsageError, match="a forked process cannot"):
                    use()
            status = 0
        finally:
            os._exit(status)
    run.train(model, optimizer, [1])
    before = model[0].bias.tolist()
    os.write(writing, b"x")
    assert os.waitpid(child, 0)[1] == 0
    assert model[0].bias.tolist() == before
    os.close(reading)
    os.close(writing)
