"""The optimizer's state: reading it, changing it, and moving a run in and out."""

import collections
import copy
import functools
import io

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.loops import OPTIMIZERS
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.runs import (
    Sharded,
    Unsharded,
    assert_agrees,
    assert_identical,
    run_sharded,
    run_unsharded,
)


def through_a_file(content):
    torch.save(content, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def partly_unused():
    model = nn.Sequential(mlp(), nn.Linear(WIDTH, WIDTH))
    model[0][0].weight = nn.Parameter(model[0][0].weight.detach().T.contiguous().T)
    return model


def moved_in_and_out(run, index, load_first):
    """Three stretches of one run, of which only the middle one is sharded."""
    kind, options = OPTIMIZERS[index]
    saved = None
    states = []
    for stretch in range(3):
        model = partly_unused()
        optimizer = kind(model.parameters(), lr=0.03, **options)
        own = run if stretch == 1 else Unsharded(run.size)
        if not load_first:
            own.wrap(model, optimizer)
        if saved:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        if load_first:
            own.wrap(model, optimizer)
        states.append(through_a_file(optimizer.state_dict())["state"])
        train(own, model[0], optimizer, range(2 * stretch, 2 * stretch + 2))
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
    return saved[0], saved[1]["state"], states


@pytest.mark.parametrize("index", range(len(OPTIMIZERS)))
def test_a_run_moves_in_and_out(cluster_of, index, level):
    loop = functools.partial(moved_in_and_out, index=index, load_first=level == "os_g")
    assert_agrees(cluster_of(3), loop, level=level)


def between_steps(run, statement):
    model, optimizer = wrapped(run, mlp(), adamw)
    names = {"optimizer": optimizer, "state": optimizer.state, "p": model[2].weight, "seen": []}
    names |= {"copy": copy, "collections": collections, "rank": run.ranks[0]}
    for step in range(4):
        train(run, model, optimizer, [step])
        exec(statement, names | {"names": names, "step": step})
    return weights(model), names["seen"], optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    "statement",
    [
        "seen.append([len(state), p in state, state[p]['exp_avg'].norm()])",
        "rank == 0 and (optimizer.state_dict(), list(state.values()))",
        "state[p]['exp_avg'].data.mul_(0.5)",
        "state[p]['step'] += 3; state[p]['own'] = state[p].get('own', 0) + 1",
        "del state[p]",
        "step == 1 and state.clear()",
        "if step == 1: optimizer.state = collections.defaultdict(dict)",
        "seen.append(names.setdefault('held', state[p]['exp_avg']).clone())",
        "seen.append(copy.deepcopy(optimizer).state_dict()['state'])",
        "optimizer.load_state_dict(copy.deepcopy(names.setdefault('old', "
        "copy.deepcopy(optimizer.state_dict()))))",
    ],
)
def test_state_behaves_as_in_one_process(cluster_of, statement, level):
    assert_agrees(cluster_of(2), functools.partial(between_steps, statement=statement), level=level)


def peeked_at_before_the_first_step(run):
    model, optimizer = wrapped(run, mlp(), lambda ps: torch.optim.Adagrad(ps, eps=1e-2))
    if run.ranks[0] == 0:
        assert not optimizer.state[model[0].bias]["sum"].any()
    train(run, model, optimizer)
    return weights(model)


def test_one_rank_may_read_state_that_exists_from_the_start(cluster_of):
    assert_agrees(cluster_of(2), peeked_at_before_the_first_step, level="os_g")


def resumed_in_half_precision(run, pause):
    model, optimizer = wrapped(run, mlp(), adamw)
    train(run, model, optimizer, range(3))
    if pause:
        saved = through_a_file([model.state_dict(), optimizer.state_dict()])
        model, optimizer = wrapped(run, mlp(), adamw)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
    train(run, model, optimizer, range(3, 6))
    return weights(model), optimizer.state_dict()["master_weights"]


def test_masters_travel_with_the_state(cluster_of, level):
    straight, resumed = (
        cluster_of(2).run(
            run_sharded,
            loop=functools.partial(resumed_in_half_precision, pause=pause),
            level=level,
            param_dtype=torch.bfloat16,
        )
        for pause in (False, True)
    )
    assert_identical(resumed, straight)


def loaded_on_one_rank_first(run):
    model, optimizer = wrapped(run, mlp())
    train(run, model, optimizer, range(1))
    saved = through_a_file(optimizer.state_dict())
    train(run, model, optimizer, range(1, 3))
    run.backward(functools.partial(error_of, model))
    if isinstance(run, Sharded):
        if run.ranks == [1]:
            optimizer.load_state_dict(saved)
        with pytest.raises(sk.UsageError, match="the optimizer's state: loaded against kept"):
            optimizer.step()
    optimizer.load_state_dict(saved)
    optimizer.step()
    return weights(model)


def test_a_load_on_some_ranks_is_refused_until_all_have_made_it(cluster_of, level):
    assert_agrees(cluster_of(2), loaded_on_one_rank_first, level=level)


def load_another(run, make_model, make_optimizer):
    other = make_model()
    other_optimizer = make_optimizer(other.parameters())
    train(Unsharded(1), other, other_optimizer, range(1))
    _, optimizer = wrapped(run, mlp(), adamw)
    try:
        optimizer.load_state_dict(other_optimizer.state_dict())
    finally:
        assert not optimizer.state
        assert optimizer.param_groups[0]["lr"] == 0.02


def narrower():
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, 5), nn.Linear(5, WIDTH))


@pytest.mark.parametrize(
    ("make_model", "make_optimizer", "text"),
    [
        (mlp, sgd, "same kind of optimizer"),
        (narrower, adamw, '"0.weight" is not a tensor of shape'),
    ],
)
def test_foreign_state_is_refused_and_changes_nothing(cluster_of, make_model, make_optimizer, text):
    loop = functools.partial(load_another, make_model=make_model, make_optimizer=make_optimizer)
    assert_all_fail(cluster_of(2).attempt(run_sharded, loop=loop, level="os"), sk.UsageError, text)


def trained(run, folder=None):
    model, optimizer = wrapped(run, mlp(), adamw)
    train(run, model, optimizer)
    if folder is None:
        return weights(model), optimizer.state_dict()["state"]
    if run.ranks == [1]:
        sk.save_group_sharded_model(model, folder, optimizer)
    return None


@pytest.mark.parametrize("param_dtype", [None, torch.bfloat16])
def test_one_rank_saves_files_that_plain_pytorch_loads(cluster_of, tmp_path, param_dtype, level):
    loop = functools.partial(trained, folder=tmp_path / "new")
    cluster_of(2).run(run_sharded, loop=loop, level=level, param_dtype=param_dtype)
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"model.pt", "optimizer.pt"}
    model = mlp()
    optimizer = adamw(model.parameters())
    model.load_state_dict(torch.load(tmp_path / "new/model.pt"))
    optimizer.load_state_dict(torch.load(tmp_path / "new/optimizer.pt"))
    loaded = weights(model), optimizer.state_dict()["state"]
    atol = 2e-3 if param_dtype else 1e-6
    torch.testing.assert_close(loaded, run_unsharded(trained, 2), rtol=1e-4, atol=atol)
    assert not torch.equal(model[0].weight, model[0].weight.bfloat16().float())
