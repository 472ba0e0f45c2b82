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
        result = arrays(model.state_dict())
        for own in optimizer if isinstance(optimizer, list) else [optimizer]:
            result |= arrays(own.state_dict())
        return result


def assert_agrees(job, loop, **options):
    assert_close(Run(job, **options).result_of(loop), Run().result_of(loop))


def assert_sees_the_same(job, loop, **options):
    """Also compares what the loop passes to `see`. Only the first rank must pass something."""
    seen = [], []

    def result_of(run, log):
        def see(*values):
            log.extend(None if v is None else numpy.array(v, "float64") for v in values)

        return run.result_of(lambda run: loop(run, see))

    assert_close(result_of(Run(job, **options), seen[0]), result_of(Run(), seen[1]))
    for number, (ours, theirs) in enumerate(zip(*seen, strict=job.rank == 0 or bool(seen[0]))):
        assert (ours is None) == (theirs is None), f"value {number}"
        if ours is not None:
            numpy.testing.assert_allclose(ours, theirs, 1e-4, 2e-6, err_msg=f"value {number}")
