"""Memory that leaves the arena, aliases that outlive a step, and writes that differ by rank."""

import functools
import io
import multiprocessing
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.models import adamw, mlp, train, weights, wrapped
from tests.support.optimizers import Counting
from tests.support.runs import assert_agrees, run_sharded, sample


def around(run, action, make_optimizer=adamw):
    """`action` may return a function, which gives more results after further steps."""
    model, optimizer = wrapped(run, mlp(), make_optimizer)
    train(run, model, optimizer, range(2))
    later = action(run, model, optimizer)
    train(run, model, optimizer, range(2, 4))
    return later() if later else [], weights(model)


def sent_to_a_process(run, model, optimizer):
    """A queue of torch.multiprocessing pickles in this way."""
    received = ForkingPickler.loads(ForkingPickler.dumps(model.state_dict()))
    return lambda: {name: value.clone() for name, value in received.items()}


def shared_on_one_rank(run, model, optimizer):
    if 0 in run.ranks:
        model.share_memory()


def data_set_aside(run, model, optimizer):
    kept = [p.data for p in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()

    def undo():
        for parameter, values in zip(model.parameters(), kept, strict=True):
            parameter.data = values
        return []

    return undo


def data_that_is_held(run, model, optimizer):
    model[0].weight.data = given = sample(5, shape=model[0].weight.shape) / 9
    return given.clone


def there_and_back(run, model, optimizer):
    if getattr(run, "level", "p_g_os") != "p_g_os" or len(run.ranks) > 1:
        model.bfloat16().float()
    else:
        with pytest.raises(sk.UsageError, match="cannot change its dtype"):
            model.bfloat16()
        nn.utils.vector_to_parameters(
            nn.utils.parameters_to_vector(model.parameters()).bfloat16().float(), model.parameters()
        )


def zeroed_through_the_state_dict(run, model, optimizer):
    for entry in optimizer.state_dict()["state"].values():
        entry["exp_avg"].zero_()


def state_dict_that_is_held(run, model, optimizer):
    held = optimizer.state_dict()

    def use():
        file = io.BytesIO()
        torch.save(held, file)
        held["state"][0]["exp_avg"].mul_(2)
        train(run, model, optimizer, [4])
        return torch.load(io.BytesIO(file.getvalue()))["state"], held["state"][1]["step"].clone()

    return use


def swapped_and_restored_on_one_rank(run, model, optimizer):
    if 0 in run.ranks:
        own = weights(model)
        model.load_state_dict({name: value + 1 for name, value in own.items()})
        model.load_state_dict(own)


@pytest.mark.parametrize(
    "action",
    [
        sent_to_a_process,
        shared_on_one_rank,
        data_set_aside,
        data_that_is_held,
        there_and_back,
        zeroed_through_the_state_dict,
        state_dict_that_is_held,
        swapped_and_restored_on_one_rank,
    ],
)
def test_agrees_with_one_process(cluster_of, action, level):
    # Rounding to bfloat16 turns a last bit into a far larger difference.
    tolerance = 4e-3 if action is there_and_back else 1e-6
    loop = functools.partial(around, action=action)
    assert_agrees(cluster_of(2), loop, atol=tolerance, level=level)


def stale_state_dict(run):
    held = []
    around(
        run,
        lambda run, model, optimizer: held.append(optimizer.state_dict()),
        lambda p: Counting(p, 0.1),
    )
    return held[0]["state"][0]["average"].sum()


def test_a_state_dict_that_cannot_follow_raises(cluster_of):
    outcomes = cluster_of(2).attempt(run_sharded, loop=stale_state_dict, level="os")
    assert_all_fail(outcomes, sk.UsageError, "taken before the optimizer's last step")


def forked(run, model, optimizer):
    context = multiprocessing.get_context("fork")
    own, other = context.Pipe()

    def read_later():
        other.recv()
        other.send(model[0].weight.tolist())
        model[0].weight.data.zero_()
        other.send(None)

    multiprocessing.current_process().daemon = False
    child = context.Process(target=read_later, daemon=True)
    child.start()

    def ask():
        own.send(None)
        answers = [own.recv() for _ in range(2) if own.poll(30)]
        child.join(30)
        return torch.tensor(answers[0])

    return ask


def test_a_forked_child_has_the_weights_of_the_fork(cluster_of):
    assert_agrees(cluster_of(2), functools.partial(around, action=forked), level="os_g")
    assert_agrees(cluster_of(2), functools.partial(around, action=forked), level="os")


def one_element(run, model, optimizer):
    with torch.no_grad():
        model[2].weight[8, 3] = run.ranks[0]


def noise_through_data(run, model, optimizer):
    model[2].weight.data.add_(sample(run.ranks[0], shape=model[2].weight.shape))


def assigned_on_one_rank(run, model, optimizer):
    if run.ranks == [1]:
        model[2].weight.data = model[2].weight.data * 2


def state_on_one_rank(run, model, optimizer):
    if run.ranks == [0]:
        optimizer.state[model[2].weight]["exp_avg"].zero_()


@pytest.mark.parametrize(
    "action", [one_element, noise_through_data, assigned_on_one_rank, state_on_one_rank]
)
def test_a_write_that_ranks_make_differently_is_an_error(cluster_of, action, level):
    loop = functools.partial(around, action=action)
    outcomes = cluster_of(2).attempt(run_sharded, loop=loop, level=level)
    assert_all_fail(
        outcomes, sk.UsageError, "Write weights and optimizer state alike on every rank"
    )
