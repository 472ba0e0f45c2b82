"""The PyTorch adapter's device code, on the rig, against one process on the CPU.

The rig is an imitation. These tests say nothing about a real GPU's kernels or speed.
"""

import contextlib
import copy
import functools
import io
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardkeep.torch as sk
from shardkeep import _native
from tests.rig import controls
from tests.rig.loops import DEVICE_LOOPS, six_steps, under_autocast, with_dropout
from tests.rig.streams import on_device, paused_at_the_update
from tests.rig.trainer import Rig, assert_follows_the_cpu, run_on_cpu, run_on_device, shared_rig
from tests.support.loops import LOOPS
from tests.support.models import WIDTH, adamw, mlp, train, weights, wrapped
from tests.support.runs import Sharded, sample


@pytest.fixture(scope="module")
def rig():
    with shared_rig() as get:
        yield get


@pytest.mark.parametrize("loop", LOOPS + DEVICE_LOOPS)
def test_agrees_with_the_cpu(rig, loop, level):
    assert_follows_the_cpu(rig(), loop, level=level)


@pytest.mark.parametrize("loop", LOOPS + DEVICE_LOOPS)
def test_agrees_with_the_cpu_while_the_guards_stay(rig, loop):
    assert_follows_the_cpu(rig(), loop, level="os_g", slow_to_confirm=True)


def test_autocast_agrees_with_the_cpu(rig):
    assert_follows_the_cpu(rig(), under_autocast, level="os_g")


def until(run, end, folder):
    model, optimizer = wrapped(run, with_dropout(), adamw)
    steps = []
    for step in optimizer.steps(end, checkpoint_dir=folder):
        train(run, model, optimizer, [step])
        steps.append(step)
    return steps, weights(model)


def test_steps_resumes_in_a_new_process(tmp_path, level):
    """Only a process that wraps one model has its state kept, and its commits deferred."""
    for end in (3, 6):
        loop = functools.partial(until, end=end, folder=tmp_path)
        with Rig() as own:
            (result,) = own.run(run_on_device, loop=loop, level=level)
            assert own.finish() == [0]
    expected = [3, 4, 5], run_on_cpu(six_steps)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-6)


def plain(model):
    return model


def reentrant(model):
    return lambda x: checkpoint(model[1:], model[0](x), use_reentrant=True)


def not_reentrant(model):
    return lambda x: checkpoint(model[1:], model[0](x), use_reentrant=False)


def compiled_blocks(model):
    if on_device():
        torch.compiler.reset()
        model[0] = torch.compile(model[0], backend="aot_eager", fullgraph=True)
        model[1].compile(backend="aot_eager", fullgraph=True)
    return model


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def never_waiting(run, prepare, under_steps=False):
    """In the last steps, the device stands still from the update until backward has returned."""
    layers = Block(WIDTH, 31), Block(31, WIDTH), nn.LayerNorm(WIDTH), mlp()
    model, optimizer = wrapped(run, nn.Sequential(*layers))
    function, batches = prepare(model), sample(0, shape=(6, 4, WIDTH))
    with contextlib.ExitStack() as pause:
        for step in optimizer.steps(6) if under_steps and on_device() else range(6):
            function(batches[step]).square().mean().backward()
            if step > 3 and on_device():
                assert all(type(parameter) is not nn.Parameter for parameter in model.parameters())
            pause.close()
            if step in (3, 4):
                pause.enter_context(paused_at_the_update())
            optimizer.step()
            optimizer.zero_grad()
    return list(weights(model).values())


@pytest.mark.parametrize(
    ("prepare", "level"),
    [
        (plain, "os"),
        (plain, "os_g"),
        (reentrant, "os_g"),
        (not_reentrant, "os_g"),
        (compiled_blocks, "os_g"),
        (plain, "p_g_os"),
        (not_reentrant, "p_g_os"),
    ],
)
def test_a_steady_step_waits_for_the_device_only_at_the_vote(rig, prepare, level):
    loop = functools.partial(never_waiting, prepare=prepare)
    assert_follows_the_cpu(rig(), loop, level=level)


def test_a_step_under_steps_waits_for_the_device_only_at_the_vote():
    loop = functools.partial(never_waiting, prepare=plain, under_steps=True)
    with Rig() as own:
        assert_follows_the_cpu(own, loop, level="os_g", buffer_max_size=2**23)


class Offloading(nn.Module):
    def forward(self, parameter):
        return parameter.to("cpu")


class Transposing(nn.Module):
    def forward(self, parameter):
        return parameter.t()


def past_the_guard(parameter):
    """PyTorch does not ask the parameter's class here, so what raises is the trap."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.tensor(parameter)
    except RuntimeError as error:
        raise sk.ShardkeepError from error


EXPORTS = [
    lambda model: past_the_guard(model[0].weight),
    lambda model: past_the_guard(model[0].bias),
    lambda model: Transposing()(model[0].weight),
    lambda model: Offloading()(model[0].weight),
    lambda model: model.state_dict(),
    lambda model: torch.save(model, io.BytesIO()),
    copy.deepcopy,
    lambda model: model[0].weight.cpu(),
    lambda model: model[0].weight.half(),
    lambda model: nn.utils.parameters_to_vector(model.parameters()),
]


def exports_after_a_failed_broadcast(run, backward):
    model, optimizer = wrapped(run, mlp())
    train(run, model, optimizer, range(3))
    batch = torch.ones(WIDTH)
    model(batch).sum().backward()
    optimizer.synchronize()
    controls.fail_next_all_gather()
    with controls.paused_at_the_update():
        optimizer.step()
        loss = model(batch).sum()
        if backward:
            loss.backward()
    refused = []
    for index, export in enumerate(EXPORTS):
        try:
            export(model)
        except sk.ShardkeepError:
            refused.append(index)
    return refused


@pytest.mark.parametrize("backward", [False, True])
def test_no_weight_can_be_saved_after_a_failed_broadcast(backward):
    loop = functools.partial(exports_after_a_failed_broadcast, backward=backward)
    options = {"level": "os_g", "buffer_max_size": 2**23}
    # The worker reports the failure only after a lease, in which a peer might be named.
    with Rig(SHARDKEEP_LEASE="3") as own:
        (refused,) = own.run(run_on_device, loop=loop, **options)
    assert refused == list(range(len(EXPORTS)))


def purposes_of_gathers(run):
    purposes = []
    stock = _native.Model.read_weights

    def read_weights(native, index, address, purpose):
        purposes.append(purpose.name)
        stock(native, index, address, purpose)

    model, optimizer = wrapped(run, nn.Linear(WIDTH, WIDTH, bias=False))
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()  # This drops any copy that wrapping has read.
    with mock.patch.object(_native.Model, "read_weights", read_weights):
        model(model(torch.ones(WIDTH)))  # The first use borrows a slot, and the second copies.
        model.weight.half()
    return purposes


def test_a_copy_of_a_sharded_weight_is_not_made_from_what_training_has_gathered(rig):
    """Only the next vote checks those gathers."""
    (purposes,) = rig().run(run_on_device, loop=purposes_of_gathers, level="p_g_os")
    assert purposes == ["FORWARD", "OTHER"]


def first_step_with_a_full_cache(run):
    """The optimizer's state is made at that step, and fits only in what PyTorch has cached."""
    model, optimizer = wrapped(run, nn.Linear(512, 512), adamw)
    model(torch.ones(512)).square().sum().backward()
    torch.empty(2**23)
    sharded = isinstance(run, Sharded)
    with controls.with_room_for(0) if sharded else contextlib.nullcontext():
        optimizer.step()
        result = weights(model)
    assert not sharded or torch.accelerator.memory_reserved() < 2**25
    return result


def test_the_cache_is_emptied_before_the_worker_refuses():
    with Rig() as own:
        assert_follows_the_cpu(own, first_step_with_a_full_cache, level="os", buffer_max_size=2**23)
