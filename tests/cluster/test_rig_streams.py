"""Every wait between streams in the adapter is needed, and so is every `record_stream`.

Each loop here is right in plain PyTorch, and arranges the one order of streams that shows a fault.
The rig runs a stream only when something waits for it, or when the loop lets it run ahead.
"""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from shardkeep import _native
from shardkeep.torch._weights.arena import bytes_in_arena
from tests.rig import controls
from tests.rig.mutants import ordering_statements, without
from tests.rig.streams import Side, on_device, paused_at_the_update
from tests.rig.trainer import assert_follows_the_cpu, run_on_device, shared_rig
from tests.support.models import WIDTH, error_of, mlp, sgd, train, weights
from tests.support.runs import run_unsharded

# When a model goes, its worker frees memory. That waits for all streams, and so would order them.
_kept = []


@pytest.fixture(scope="module")
def rig():
    with shared_rig() as get:
        yield get


def trained(run, model=None, **options):
    model = mlp() if model is None else model
    optimizer = sgd(model.parameters())
    run.wrap(model, optimizer, buffer_max_size=2**23, **options)
    _kept.append((model, optimizer))
    train(run, model, optimizer, range(3))
    return model, optimizer, Side()


def forward_on_two_streams(run):
    model, optimizer, side = trained(run)
    batch = torch.ones(WIDTH)
    error_of(model, 0).backward()
    with paused_at_the_update(first=side.stream):
        optimizer.step()
        side.fork()
        at_home = model(batch)
        with side.current():
            aside = model(batch)
    side.join()
    return at_home, aside


class HandingOver(nn.Module):
    """Makes a view of a parameter on one stream, and uses it on another."""

    def forward(self, weight, side):
        side.fork()
        view = weight.t()
        with side.current():
            result = view * 2
        if on_device():
            controls.run_ahead(side.stream)
        side.join()
        return result


def view_used_aside(run):
    model, optimizer, side = trained(run)
    error_of(model, 0).backward()
    optimizer.step()
    return HandingOver()(model[0].weight, side)


def test_a_view_may_be_used_on_another_stream(rig):
    for _ in range(2):  # The first launches of the loop's kernels wait for all streams.
        assert_follows_the_cpu(rig(), view_used_aside, level="os_g", slow_to_confirm=True)


def gradient_made_aside(run):
    model, optimizer, side = trained(run)
    error_of(model, 0).backward()
    side.fork()
    with side.current():
        model[0].bias.grad.add_(torch.ones(31))
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    side.join()
    optimizer.step()
    return weights(model)


def gradient_freed_aside(run):
    model = mlp()
    model.large = nn.Parameter(torch.zeros(2**16))  # A small gradient would be held for a batch.
    model, optimizer, side = trained(run, model)
    with run.no_sync(model):
        (error_of(model, 0) + model.large.sum()).backward()
        with side.ahead_of_home():
            model.large.grad.add_(torch.ones(2**16))
    optimizer.step()
    return weights(model)


def weight_written_aside(run):
    model, optimizer, side = trained(run)
    error_of(model, 0).backward()
    with side.between_fork_and_join(), torch.no_grad():
        model[0].weight.mul_(0.5)
        optimizer.step()
    return weights(model)


def buffer_written_aside(run):
    """One rank gets nothing from sharing, so this looks at what it would have sent to others."""
    model, side, sent = mlp(), Side(), []
    model.register_buffer("count", torch.zeros(3))
    stock = _native.Model.share_bytes

    def share_bytes(native):
        stock(native)
        with side.home:
            sent.append(bytes_in_arena(native, 6).view(torch.float32).cpu())

    trained(run, model, sync_buffers=True)
    with mock.patch.object(_native.Model, "share_bytes", share_bytes), side.between_fork_and_join():
        model.count.add_(1)
        model(torch.ones(WIDTH))
    return sent[-1] if on_device() else model.count


def read_ahead_of_its_copy(run, read):
    model, _, side = trained(run)
    with torch.no_grad():
        model[0].weight * 2  # The bucket is then here, and the host need not wait for it.
        with side.ahead_of_home():
            return read(model[2].weight)


def used_aside(run):
    return read_ahead_of_its_copy(run, lambda parameter: parameter * 2)


def detached_aside(run):
    return read_ahead_of_its_copy(run, lambda parameter: parameter.detach() * 2)


def copy_released_while_used_aside(run):
    model, _, side = trained(run)
    with torch.no_grad():
        with side.current():
            result = model[0].weight * 2
        model[2].weight * 2
    side.let_home_run_ahead()
    side.join()
    return result


def alias_read_aside_after_a_step(run):
    model, optimizer, side = trained(run)
    alias = model[0].weight.detach()
    error_of(model, 0).backward()
    with side.between_fork_and_join():
        optimizer.step()
        return alias.cpu()


def alias_written_aside_and_released(run):
    model, _, side = trained(run)
    with torch.no_grad():
        with side.current():
            model[0].weight.data.mul_(0.5)
        for index in (2, 4):
            model[index].weight * 2
    side.join()
    return weights(model)


def replacement_written_aside(run):
    model, optimizer, side = trained(run)
    model[0].weight.data = values = model[0].weight.detach().clone()
    error_of(model, 0).backward()
    with side.between_fork_and_join():
        values.mul_(0.5)
        optimizer.step()
    return weights(model)


def gradient_read_aside(run):
    model, _, side = trained(run)
    error_of(model, 0).backward()
    with side.between_fork_and_join():
        return model[0].weight.grad.cpu()


class Transposing(torch.optim.SGD):
    """Runs in the trainer, and leaves its results in another order, so that they must be copied."""

    def step(self):
        for p in self.param_groups[0]["params"]:
            p.data = (p.data - 0.1 * p.grad).t().contiguous().t()


def updated_aside(run):
    model, side = mlp(), Side()
    optimizer = Transposing([model[0].weight])
    run.wrap(model, optimizer, buffer_max_size=2**23)
    _kept.append((model, optimizer))
    train(run, model, optimizer, range(2))
    error_of(model, 0).backward()
    # A mutant may read a header of garbage.
    with side.between_fork_and_join(), contextlib.suppress(sk.UsageError):
        optimizer.step()
    return weights(model)


# By the statement, the loop that shows its absence and the level for that.
CATCHERS = {
    "Averages._fetch.share_with_current": (gradient_read_aside, "os_g"),
    "TrainerUpdate._gather.share_with_current": (updated_aside, "os_g"),
    "TrainerUpdate._scatter.wait_for_current": (updated_aside, "os_g"),
    "Buffers.share.wait_for_current": (buffer_written_aside, "os_g"),
    "Copies._await.wait_for_current": (replacement_written_aside, "p_g_os"),
    "Copies.end_step.share_with_current": (alias_read_aside_after_a_step, "p_g_os"),
    "Copies.expose.share_with_current": (detached_aside, "p_g_os"),
    "Copies._hand_out.share_with_current": (used_aside, "p_g_os"),
    "Engine.send_changes.wait_for_current": (weight_written_aside, "os_g"),
    "Gradients._send.wait_for_current": (gradient_made_aside, "os_g"),
    "Guards.follow.follow_weights": (forward_on_two_streams, "os_g"),
    "ModelStream.wait_for_current.record_stream": (gradient_freed_aside, "os"),
    "ModelStream.wait_for_current.wait_stream": (gradient_made_aside, "os_g"),
    "ModelStream.equal.wait_stream": (alias_written_aside_and_released, "p_g_os"),
    "ModelStream.share_with_current.record_stream": (copy_released_while_used_aside, "p_g_os"),
    "ModelStream.share_with_current.wait_stream": (used_aside, "p_g_os"),
}


def test_every_statement_has_a_mutant():
    assert sorted(ordering_statements()) == sorted(CATCHERS)


def run_without(job, statement, **arguments):
    with without(statement):
        return run_on_device(job, **arguments)


@pytest.mark.parametrize("statement", CATCHERS)
def test_the_loop_agrees_with_the_cpu_and_not_without_the_statement(rig, statement):
    loop, level = CATCHERS[statement]
    # This also loads the loop's kernels, whose first launches wait for all streams.
    assert_follows_the_cpu(rig(), loop, level=level)
    assert_follows_the_cpu(rig(), loop, level=level)
    (mutated,) = rig().run(run_without, statement=statement, loop=loop, level=level)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(mutated, run_unsharded(loop, 1), rtol=1e-4, atol=1e-6)
