"""A framework's own `torch.save` of an optimizer, which must never hold its whole state."""

import functools
import gc
import io

import pytest
import torch
from torch import nn

from shardkeep.torch._state.streaming import streaming
from tests.support.models import adamw, wrapped
from tests.support.optimizers import Counting
from tests.support.runs import assert_identical, run_sharded

LAYERS, WIDTH = 12, 50


def matrices_alive():
    tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor)
    return sum(not tensor.is_meta and tensor.numel() >= WIDTH**2 for tensor in tensors)


def saving(run, make):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model, optimizer = wrapped(run, model, make)
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    gc.collect()
    before, counts = matrices_alive(), []

    class Watched(io.BytesIO):
        def write(self, data):
            if len(data) >= WIDTH**2:
                counts.append(matrices_alive() - before)
            return super().write(data)

    with streaming():
        torch.save(optimizer.state_dict(), file := Watched())
    saved, whole = torch.load(io.BytesIO(file.getvalue())), optimizer.state_dict()
    assert_identical(saved["state"], whole["state"])
    assert saved["param_groups"] == whole["param_groups"]
    return counts


@pytest.mark.parametrize("make", [adamw, functools.partial(Counting, lr=0.1)], ids=["fused", "own"])
def test_it_writes_the_whole_state_and_holds_one_entry(cluster_of, make):
    loop = functools.partial(saving, make=make)
    for counts in cluster_of(2).run(run_sharded, loop=loop, level="os_g"):
        assert len(counts) >= LAYERS
        assert max(counts) <= 4
