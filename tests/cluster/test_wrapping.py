"""What `group_sharded_parallel` takes, returns and refuses."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.models import adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.processes import eventually
from tests.support.runs import LEVELS, Sharded, assert_agrees, assert_identical, run_unsharded


def simple(run):
    model, optimizer = wrapped(run, mlp())
    train(run, model, optimizer)
    return weights(model)


def wrap_and_compare(job, level):
    torch.manual_seed(job.rank)
    model = nn.Sequential(mlp(), nn.BatchNorm1d(12))
    model[1].running_mean.normal_()
    before, parameters = weights(model), list(model.parameters())
    optimizer, scaler = adamw(parameters), torch.amp.GradScaler("cpu")
    returned = sk.group_sharded_parallel(model, optimizer, level, scaler, segment_size=0)
    assert all(a is b for a, b in zip(returned, (model, optimizer, scaler), strict=True))
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert (type(model), type(optimizer)) == (nn.Sequential, torch.optim.AdamW)
    return before, weights(model)


def test_the_same_objects_come_back_with_the_first_ranks_values(cluster_of, level):
    results = cluster_of(3).run(wrap_and_compare, level=level)
    for _, after in results:
        assert_identical(after, results[0][0])


def train_in_subgroups(job, own_groups):
    members = [0, 2] if job.rank != 1 else [1]
    group = sk.new_group(members)
    if not own_groups:
        dist.init_process_group("gloo")
        group = [dist.new_group(ranks) for ranks in ([0, 2], [1])][job.rank % 2]
    torch.manual_seed(0)
    result = simple(Sharded(members.index(job.rank), {"level": "os_g", "group": group}))
    if not own_groups:
        dist.destroy_process_group()
    return result


@pytest.mark.parametrize("own_groups", [True, False])
def test_subgroups_train_apart(cluster_of, own_groups):
    results = cluster_of(3).run(train_in_subgroups, own_groups=own_groups)
    expected = [run_unsharded(simple, size) for size in (2, 1, 2)]
    torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-6)


def wrap_differently(job, change, level):
    model, options = mlp(), {"level": level}
    if job.rank == 1:
        exec(change, {"model": model, "options": options, "nn": nn, "torch": torch})
    sk.group_sharded_parallel(model, sgd(model.parameters()), **options)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("model[4] = nn.Linear(17, 5)", 'on "4.weight": [5, 17] against [12, 17]'),
        ("model[4] = nn.Identity()", 'on tensor 4: nothing against "4.weight"'),
        ("model[0].half()", 'on "0.weight": float16 against float32'),
        ("options['reduce_dtype'] = torch.half", "on reduce_dtype: float16 against float32"),
        ("options['level'] = 'os_g' if options['level'] == 'os' else 'os'", "on the level: os"),
    ],
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_that_disagree_are_all_told_and_can_go_on(cluster_of, ranks, change, text, level):
    cluster = cluster_of(ranks)
    outcomes = cluster.attempt(wrap_differently, change=change, level=level)
    assert_all_fail(outcomes, sk.UsageError, f"rank 1 disagrees with rank 0 {text}")
    assert_agrees(cluster, simple, level="os_g")


def with_its_own_step(optimizer):
    optimizer.step = lambda: None
    return optimizer


def wrap_wrongly(job, change, level):
    model = mlp()
    arguments = {"model": model, "optimizer": sgd(model.parameters()), "level": level}
    arguments.update(eval(f"dict({change})", globals() | arguments | {"ps": model.parameters()}))
    before = weights(model)
    try:
        sk.group_sharded_parallel(**arguments)
    finally:
        assert_identical(weights(model), before)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("level='stage2'", 'the level "stage2" is unknown. Use "os"'),
        ("optimizer=torch.optim.LBFGS(ps)", "LBFGS cannot take a step"),
        ("optimizer=with_its_own_step(optimizer)", "has been given a step() of its own"),
        ("optimizer=sgd(mlp().parameters())", "none of the model's parameters"),
        ("model=nn.DataParallel(model)", "pass the plain model"),
        ("model=nn.Sequential(model, nn.Embedding(3, 3, sparse=True))", "sparse=False"),
        ("model=nn.Sequential(model, nn.Linear(3, 3).double())", "float32, bfloat16 or float16"),
        ("model=sk.group_sharded_parallel(model, optimizer, 'os')[0]", "is sharded already"),
        ("model=nn.Sequential(model, nn.Embedding(3, 3, max_norm=1))", "has max_norm"),
        ("group=[0, 5]", "List ranks from 0 to"),
        ("exclude_layer=['Conv2d']", "'Conv2d' in exclude_layer matches no layer"),
        ("param_dtype=torch.float64", "param_dtype is torch.float64. Use"),
        ("reduce_dtype='bf16'", "reduce_dtype is 'bf16'. Use"),
        ("group='all'", "Pass None, or a group"),
        ("buffer_max_size=-1", "the bucket size"),
        ("broadcast_groups=0", "broadcast_groups"),
        ("broadcast_groups=2.5", "must be a whole number"),
    ],
)
@pytest.mark.parametrize("ranks", [2, 3])
def test_what_cannot_work_is_refused(cluster_of, ranks, change, text, level):
    outcomes = cluster_of(ranks).attempt(wrap_wrongly, change=change, level=level)
    assert_all_fail(outcomes, sk.UsageError, text)


def rates_differ_once(run):
    model, optimizer = wrapped(run, mlp())
    run.backward(functools.partial(error_of, model))
    if isinstance(run, Sharded):
        optimizer.param_groups[0]["lr"] = [0.1, 0.25, 0.1][run.ranks[0]]
        with pytest.raises(sk.UsageError, match=r'on "lr" of parameter group 0: 0.25 against 0.1'):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    return weights(model)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_step_with_different_rates_is_refused_and_loses_nothing(cluster_of, ranks, level):
    assert_agrees(cluster_of(ranks), rates_differ_once, level=level)


def wrap_large(job, level):
    model = nn.Linear(1000, 1000)
    sk.group_sharded_parallel(model, sgd(model.parameters()), level)


def train_and_forget(job, level):
    simple(Sharded(job.rank, {"level": level, "segment_size": 0}))
    gc.collect()


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_model_that_does_not_fit_is_refused_and_one_that_is_gone_costs_nothing(ranks):
    with Cluster(ranks, variables={"SHARDKEEP_MEMORY_LIMIT": "1000000"}) as cluster:
        for level in LEVELS:
            outcomes = cluster.attempt(wrap_large, level=level)
            assert_all_fail(outcomes, sk.ShardkeepError, "bytes for weights")
            cluster.run(train_and_forget, level=level)
            eventually(lambda: cluster.metrics(0)["shardkeep_memory_bytes", "parameters"] == 0)
