"""From PyTorch to Paddle."""

import paddle
import pytest
import torch
from paddle import nn
from paddle_model import CLASSES, WIDTH, batch

import shardkeep.paddle as sk
import shardkeep.torch
from tests.support.paddle_cases.common import SIZES, Run, arrays, assert_close


def train_in_torch(model, optimizer, steps):
    for step in steps:
        inputs, classes = (torch.tensor(values.numpy()) for values in batch(step))
        torch.nn.functional.cross_entropy(model(inputs), classes).backward()
        optimizer.step()
        optimizer.zero_grad()


def in_torch():
    torch.manual_seed(0)
    hidden = torch.nn.Linear(WIDTH, 37), torch.nn.BatchNorm1d(37), torch.nn.Linear(37, 37)
    model = torch.nn.Sequential(*hidden, torch.nn.Tanh(), torch.nn.Linear(37, CLASSES))
    return model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


def resume_from_torch(job, level, folder):
    model, optimizer = in_torch()
    shardkeep.torch.group_sharded_parallel(model, optimizer, "os_g", **SIZES)
    train_in_torch(model, optimizer, range(3))
    shardkeep.torch.save(folder, optimizer).result()

    hidden = nn.Linear(WIDTH, 37), nn.BatchNorm1D(37), nn.Linear(37, 37), nn.Tanh()
    ours = nn.Sequential(*zip("0123", hidden, strict=True), ("head", nn.Linear(37, CLASSES)))
    adamw = paddle.optimizer.AdamW(0.01, epsilon=1e-3, parameters=ours.parameters())
    Run(job, level=level).wrap(ours, adamw)
    names = {"head.weight": "4.weight", "head.bias": "4.bias"}
    for wrong, text in (
        ({"names": {}}, 'without "head.weight"'),
        ({"names": names, "transposed": []}, r'"0.weight" has \[37, 64\] there'),
        ({"names": {"tail": "4.bias"}}, 'has no "tail"'),
    ):
        with pytest.raises(sk.UsageError, match=text):
            sk.load(folder, adamw, **wrong)
    assert sk.load(folder, adamw, names=names) == 3
    assert_close(arrays({"": ours[1]._variance}), {"": model[1].running_var.numpy()}, 0, 0)
    Run().train(ours, adamw, range(3, 6))

    plain, plain_optimizer = in_torch()
    train_in_torch(plain, plain_optimizer, range(6))
    expected = {name: p.detach().numpy().T for name, p in plain.named_parameters()}
    actual = {names.get(name, name): p for name, p in ours.named_parameters() if "._" not in name}
    assert_close(arrays(actual), expected, atol=1e-5)
