"""What is sharded at the level p_g_os, and when it is gathered."""

import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.models import WIDTH, error_of, mlp, sgd, train, weights, wrapped
from tests.support.runs import Sharded, assert_agrees, run_sharded


def is_whole(parameter):
    return type(parameter).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def whole_names(job, options):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.MultiheadAttention(8, 2))
    options = eval(f"dict({options})", {"model": model, "nn": nn})
    sk.group_sharded_parallel(model, sgd(model.parameters()), "p_g_os", **options)
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())
    return {name for name, parameter in model.named_parameters() if is_whole(parameter)}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("segment_size=0", set()),
        ("segment_size=8", {"0.bias", "1.weight", "1.bias", "2.out_proj.bias"}),
        ("segment_size=0, exclude_layer=['LayerNorm']", {"1.weight", "1.bias"}),
        ("segment_size=0, exclude_layer=[nn.LayerNorm]", {"1.weight", "1.bias"}),
        ("segment_size=0, exclude_layer=[model[0]]", {"0.weight", "0.bias"}),
        ("segment_size=0, exclude_layer=[id(model[2])]", {"2.in_proj_weight", "2.in_proj_bias"}),
    ],
)
def test_what_stays_whole(cluster_of, options, expected):
    assert cluster_of(2).run(whole_names, options=options) == [expected] * 2


def live_bytes(size):
    """Of the tensors that are as large as a layer's weight, and have memory of their own.

    The views that are lent from the arena's slots have none, and so cannot be resized.
    """
    plain = [item for item in gc.get_objects() if type(item) is torch.Tensor and not item.is_meta]
    return sum(t.nbytes for t in plain if t.numel() == size and t.untyped_storage().resizable())


def copies_and_gathers(job, sync_comm):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(32)))
    options = {"level": "p_g_os", "segment_size": 0, "buffer_max_size": 4096}
    model, optimizer = wrapped(Sharded(job.rank, options | {"sync_comm": sync_comm}), model)
    live = []
    for _ in range(3):
        before = job.stage_stats()["gather"].bytes
        loss = model(torch.ones(64, requires_grad=True)).sum()
        live.append(live_bytes(64 * 64))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        gathered = job.stage_stats()["gather"].bytes - before
        for parameter in model.parameters():
            parameter.detach().norm()
        live.append(live_bytes(64 * 64))
    before = job.stage_stats()["gather"].bytes
    model[0](torch.ones(64))
    optimizer.step()
    return max(live), gathered, job.stage_stats()["gather"].bytes - before


@pytest.mark.parametrize("sync_comm", [False, True])
def test_layers_are_gathered_once_each_way_released_and_prefetched(cluster_of, sync_comm):
    layer = 64 * 64 * 4
    for live, gathered, for_one in cluster_of(2).run(copies_and_gathers, sync_comm=sync_comm):
        assert live <= 3 * layer
        assert 60 * layer <= gathered <= 64 * layer
        assert for_one == (layer if sync_comm else 3 * layer)


def alone_before_a_barrier(run):
    """Over Gloo the ranks gather together, and here one does not come."""
    model, optimizer = wrapped(run, mlp())
    train(run, model, optimizer, range(3))
    if isinstance(run, Sharded):
        dist.init_process_group("gloo")
        if run.ranks == [1]:
            error_of(model, 0)
        dist.barrier()
        dist.destroy_process_group()
    train(run, model, optimizer, range(3, 6))
    return weights(model)


def test_a_forward_on_one_rank_does_not_wait_for_the_others(cluster_of):
    assert_agrees(cluster_of(2, "gloo"), alone_before_a_barrier, level="p_g_os")


def misuse(run, statement):
    model, _ = wrapped(run, mlp())
    exec(statement, {"model": model, "torch": torch})


@pytest.mark.parametrize(
    ("statement", "text"),
    [
        ("model.half()", "Convert and move a model before wrapping it"),
        ("with torch.no_grad(): model[0].weight.t_()", "use exclude_layer"),
        (
            "list(torch.utils.data.DataLoader("
            "[0], num_workers=1, collate_fn=lambda _: model[0].bias.tolist()))",
            "a forked process cannot gather",
        ),
    ],
)
def test_what_a_sharded_parameter_cannot_honour_raises(cluster_of, statement, text):
    loop = functools.partial(misuse, statement=statement)
    assert_all_fail(
        cluster_of(2).attempt(run_sharded, loop=loop, level="p_g_os"), sk.UsageError, text
    )


kept = []


def hold_a_model(job, level):
    model = nn.Sequential(nn.Linear(WIDTH, 2**14, bias=False), nn.Linear(2**14, WIDTH, bias=False))
    model[0].requires_grad_(False)
    run = Sharded(job.rank, {"level": level, "buffer_max_size": 2**12})
    kept[:] = wrapped(run, model)
    train(run, *kept, range(1))


def test_a_worker_holds_its_share_and_no_moments_for_what_is_frozen(level):
    with Cluster(3) as cluster:
        cluster.run(hold_a_model, level=level)
        samples = cluster.metrics(0)
    layer = WIDTH * 2**14 * 4
    share = 2 * layer / 3 + 5 * 2**14 if level == "p_g_os" else 2 * layer
    assert samples["shardkeep_memory_bytes", "parameters"] == pytest.approx(share, rel=0.01)
    assert samples["shardkeep_memory_bytes", "optimizer_state"] == layer / 3
