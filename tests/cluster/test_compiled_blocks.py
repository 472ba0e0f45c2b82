"""Blocks that are compiled as whole graphs, at every level, against one process."""

import copy
import functools
import gc

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from tests.support.cluster import assert_all_fail
from tests.support.models import WIDTH, error_of, train, weights, wrapped
from tests.support.runs import assert_agrees, run_sharded

WHOLE = {"backend": "aot_eager", "fullgraph": True}


class Block(nn.Module):
    def __init__(self, write=lambda weight: None):
        super().__init__()
        self.norm, self.linear, self.write = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), write
        self.norm.bias.requires_grad_(False)
        self.unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        self.write(self.linear.weight)
        return x + self.linear(self.norm(x)).tanh()


def blocks(*args):
    torch.compiler.reset()
    torch.manual_seed(0)
    return nn.Sequential(*(Block(*args) for _ in range(3)))


def results(model):
    with torch.no_grad():
        evaluated = model(torch.ones(WIDTH))
    with torch.inference_mode():
        inferred = model(torch.ones(WIDTH))
    return list(weights(model).values()), evaluated, inferred.clone()


def compiled_after_wrapping(run):
    model, optimizer = wrapped(run, blocks())
    for place, block in enumerate(model):
        model[place] = torch.compile(block, **WHOLE)
    train(run, model, optimizer)
    return results(model), copy.deepcopy(model)(torch.ones(WIDTH)).detach()


def compiled_first(run, model=None, **options):
    model = blocks() if model is None else model
    for block in model:
        block.compile(**WHOLE | options)
    return wrapped(run, model)


def tied_and_checkpointed(run, reentrant):
    model = blocks()
    model[2].linear.weight = model[0].linear.weight
    model, optimizer = compiled_first(run, model)

    def forward(x):
        x = model[0](x)
        return model[2](checkpoint(model[1], x, use_reentrant=reentrant))

    train(run, forward, optimizer)
    return results(model)


def clamp(weight):
    with torch.no_grad():
        weight.clamp_(-0.1, 0.1)


def make_positive(weight):
    weight.data.abs_()


def renorm(weight):
    weight.data = torch.renorm(weight.data, 2, 0, 0.25)


def written_in_forward(run, write, whole):
    """Unless the graph is `whole`, the write is made by eager code."""
    model = blocks(write if whole else torch.compiler.disable(write))
    model, optimizer = compiled_first(run, model, fullgraph=whole)
    train(run, model, optimizer, range(4))
    return list(weights(model).values())


@pytest.mark.parametrize(
    "loop",
    [
        compiled_after_wrapping,
        functools.partial(tied_and_checkpointed, reentrant=True),
        functools.partial(tied_and_checkpointed, reentrant=False),
    ],
)
@pytest.mark.parametrize("level", ["os_g", "p_g_os"])
def test_agrees_with_one_process(cluster_of, loop, level):
    assert_agrees(cluster_of(2), loop, level=level)


@pytest.mark.parametrize("write", [clamp, make_positive, renorm])
@pytest.mark.parametrize("whole", [True, False])
def test_a_write_in_forward_lasts(cluster_of, write, whole):
    loop = functools.partial(written_in_forward, write=write, whole=whole)
    assert_agrees(cluster_of(2), loop, level="p_g_os")


def whole_between_the_passes(run):
    """Returns how many weights are gathered while the graph waits for backward."""
    model, optimizer = compiled_first(run)
    train(run, model, optimizer, range(2))
    seen = []

    def note(module, _):
        seen.append(StorageWeakRef(module.linear.weight.untyped_storage()))

    for block in model:
        binding = vars(block)["_compiled_call_impl"]
        binding._compiled = lambda x, b=block, inner=binding._compiled: note(b, x) or inner(x)
    loss = error_of(model, 2, run.ranks[0])
    gc.collect()
    alive = sum(not storage.expired() for storage in seen)
    loss.backward()
    return len(seen), alive


def test_autograd_keeps_no_weights(cluster_of):
    for counts in cluster_of(2).run(run_sharded, loop=whole_between_the_passes, level="p_g_os"):
        assert counts == (3, 1)  # The last block's go when the next are gathered.


def backward_after_the_step(run):
    model, optimizer = compiled_first(run)
    late = error_of(model, 0, run.ranks[0])
    train(run, model, optimizer, [0])
    late.backward()


def test_backward_through_weights_that_have_changed_raises(cluster_of):
    outcomes = cluster_of(2).attempt(run_sharded, loop=backward_after_the_step, level="p_g_os")
    assert_all_fail(outcomes, RuntimeError, "modified by an inplace operation")
