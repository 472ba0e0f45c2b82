"""A model on two meshes: shardkeep run -n 4 examples/paddle_two_meshes.py

Every rank runs this same program. The ranks of the second mesh have the loss.
"""

from typing import Any

import paddle
from paddle import nn
from paddle_model import CLASSES, WIDTH, batch

import shardkeep.paddle as sk

HIDDEN = 30


class TwoMeshes(nn.Layer):  # type: ignore[misc]
    def __init__(self, first: sk.ProcessMesh, second: sk.ProcessMesh) -> None:
        super().__init__()
        self.second = second
        w0, w1 = self.create_parameter([WIDTH, HIDDEN]), self.create_parameter([HIDDEN, CLASSES])
        self.w0 = sk.shard_tensor(w0, dist_attr=sk.DistAttr(first, ["x", None]))
        self.w1 = sk.shard_tensor(w1, second, [sk.Shard(0)])

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        hidden = sk.reshard(paddle.matmul(x, self.w0), self.second, [sk.Replicate()])
        return paddle.matmul(hidden, self.w1)


def train(model: Any, parameters: Any, steps: int, reports: bool = False) -> None:
    optimizer = paddle.optimizer.SGD(0.5, parameters=parameters)
    for step in range(steps):
        inputs, classes = batch(step)
        loss = (model(inputs) - nn.functional.one_hot(classes, CLASSES)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if reports and step % 10 == 9:
            print(f"step {step + 1}: loss {sk.local(loss).item():.4f}")


if __name__ == "__main__":
    paddle.seed(0)
    model = TwoMeshes(sk.ProcessMesh([0, 1], ["x"]), sk.ProcessMesh([2, 3], ["x"]))
    train(model, model.parameters(), 40, reports=sk.init().rank == 2)
