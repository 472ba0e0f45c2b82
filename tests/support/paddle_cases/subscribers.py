"""A Paddle trainer subscribes to its own job."""

import numpy
import paddle
from paddle import nn

import shardkeep.paddle as sk


def pulling(job, dtype):
    def build():
        return nn.Sequential(nn.Embedding(500, 8), nn.LayerNorm(8))

    model = build()
    paddle.set_default_dtype(dtype)
    copy = build()
    paddle.set_default_dtype("float32")
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    sk.group_sharded_parallel(model, optimizer, "os_g", name=dtype)
    with sk.subscribe(job.coordinator, job.name, model=dtype) as feed:
        for step in range(1, 4):
            model(paddle.to_tensor([step, job.rank]))[:, 0].sum().backward()
            optimizer.step()
            optimizer.clear_grad()
            before = feed.bytes_received
            assert feed.pull(copy) == step
            assert step == 1 or feed.bytes_received - before < 1000
            whole = dict(feed.tensors())
            for name, value in model.state_dict().items():
                numpy.testing.assert_array_equal(whole[name], value)
                numpy.testing.assert_array_equal(copy.state_dict()[name], value.astype(dtype))
