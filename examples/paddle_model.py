"""Defines the model, the data and the loop of the Paddle examples, without any sharding."""

from collections.abc import Iterable
from typing import Any

import numpy
import paddle
from paddle import nn

WIDTH, CLASSES, BATCH = 64, 10, 48


def mlp(width: int = WIDTH) -> nn.Layer:
    paddle.seed(0)
    hidden = nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def adamw(parameters: Any) -> paddle.optimizer.AdamW:
    clip = nn.ClipGradByGlobalNorm(1.0)
    return paddle.optimizer.AdamW(0.01, epsilon=1e-4, parameters=parameters, grad_clip=clip)


def batch(step: int, rank: int = 0, ranks: int = 1) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Returns one rank's share of the inputs and their classes."""
    values = numpy.random.default_rng(step).standard_normal((BATCH, WIDTH), numpy.float32)
    inputs = paddle.to_tensor(values[rank::ranks])
    return inputs, inputs[:, :CLASSES].argmax(1)


def train(model: Any, optimizer: Any, steps: Iterable[int], rank: int = 0, ranks: int = 1) -> None:
    for step in steps:
        inputs, classes = batch(step, rank, ranks)
        loss = nn.functional.cross_entropy(model(inputs), classes)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        if rank == 0 and step % 10 == 9:
            print(f"step {step + 1}: loss {loss.item():.4f}")
