import numpy
import paddle
from paddle import nn
from paddle_model import batch

import shardkeep.paddle as sk

SIZES = {"buffer_max_size": 2048, "segment_size": 0}


def arrays(state):
    return {
        name: arrays(value) if isinstance(value, dict) else numpy.array(value.astype("float32"))
        for name, value in state.items()
        if name != "LR_Scheduler"
    }


def assert_close(actual, expected, rtol=1e-4, atol=2e-6):
    assert actual.keys() == expected.keys()
    for name in expected:
        numpy.testing.assert_allclose(actual[name], expected[name], rtol, atol, err_msg=name)


class Run:
    """With a job it is one sharded rank, and without one plain Paddle on the whole batch."""

    def __init__(self, job=None, **options):
        self.job, self.options = job, options
        self.share = (job.rank, job.world_size) if job else (0, 1)

    def wrap(self, model, optimizer, **options):
        if self.job:
            sk.group_sharded_parallel(model, optimizer, **SIZES | self.options | options)

    def loss(self, model, step):
        inputs, classes = batch(step, *self.share)
        return nn.functional.cross_entropy(model(inputs), classes)

    def train(self, model, optimizer, steps=range(4), after=lambda step: None):
        for step in steps:
            self.loss(model, step).backward()
            optimizer.step()
            optimizer.clear_grad()
            after(step)

    def result_of(self, loop):
        """The weights and the optimizer's state."""
        with paddle.utils.unique_name.guard():
            paddle.seed(0)
            model, optimizer = loop(self)
        return arrays(model.state_dict()) | arrays(optimizer.state_dict())


def assert_agrees(job, loop, **options):
    assert_close(Run(job, **options).result_of(loop), Run().result_of(loop))
