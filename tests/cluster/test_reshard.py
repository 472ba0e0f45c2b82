"""Meshes, `shard_tensor` and `reshard`."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import shardkeep.torch as sk
from shardkeep.torch._meshes.dtensors import from_piece
from tests.support.cluster import assert_all_fail
from tests.support.runs import assert_identical, sample

MESHES = [
    [0, 1, 2, 3], [0, 1], [2, 3], [1, 2, 3], [3, 0, 2], [1], [[0, 1], [2, 3]], [[3, 1], [0, 2]],
    [[0], [2]], [[[0, 1]], [[2, 3]]],
]  # fmt: skip
DTYPES = [torch.float32] * 3 + [torch.bfloat16, torch.float64, torch.int64]


def draw_placements(draw, mesh, dimensions):
    choices = [sk.Replicate(), sk.Partial(), *map(sk.Shard, range(dimensions))]
    return [draw.choice(choices) for _ in range(mesh.ndim)]


def piece_by_slicing(whole, mesh, placements, rank):
    """Along a partial axis, each rank but the last has the same noise, and the last the rest."""
    if rank not in mesh:
        return whole.new_zeros((0,) if whole.ndim else ())
    coordinates = (torch.tensor(mesh.process_ids).view(mesh.shape) == rank).nonzero()[0].tolist()
    for placement, index, count in zip(placements, coordinates, mesh.shape, strict=True):
        if placement.is_partial():
            noise = whole.new_ones(whole.shape)
            whole = whole - (count - 1) * noise if index == count - 1 else noise
        elif placement.is_shard():
            size = -(-whole.shape[placement.dim] // count)
            whole = whole[
                (slice(None),) * placement.dim + (slice(index * size, (index + 1) * size),)
            ]
    return whole.clone()


def made_by_slicing(whole, mesh, placements, rank):
    piece = piece_by_slicing(whole, mesh, placements, rank)
    # DTensor.from_local would give the placeholder of a scalar another shape.
    return from_piece(piece, mesh.device_mesh, placements, whole.shape)


def whole_placements(placements):
    return [sk.Replicate() if placement.is_partial() else placement for placement in placements]


def check_drawn_cases(job, seeds):
    meshes = [sk.ProcessMesh(ranks) for ranks in MESHES]
    compared = 0
    for seed in seeds:
        draw = random.Random(seed)
        shape = [draw.choice([0, 1, 2, 3, 5, 7, 10, 4, 8]) for _ in range(draw.randint(0, 3))]
        dtype = draw.choice(DTYPES)
        whole, weights = (sample(seed, shape=(2, *shape)) * 4).round().to(dtype)
        first = draw.choice(meshes)
        second = draw.choice([first, draw.choice(meshes), draw.choice(meshes)])
        before, after = (draw_placements(draw, mesh, len(shape)) for mesh in (first, second))
        source = made_by_slicing(whole, first, before, job.rank)
        source.requires_grad_(dtype.is_floating_point)

        moved = sk.reshard(source, second, after)
        assert (moved.shape, moved.placements) == (whole.shape, tuple(after))
        # PyTorch adds the terms of the result up, so that this does not check itself.
        summed = (
            moved.detach().redistribute(placements=whole_placements(after))
            if job.rank in second
            else moved
        )
        expected = piece_by_slicing(whole, second, whole_placements(after), job.rank)
        assert_identical(sk.local(summed), expected)
        if first is second and job.rank in first and after == whole_placements(after):
            assert_identical(
                sk.local(moved), source.detach().redistribute(placements=after).to_local()
            )
            compared += 1
        if dtype.is_floating_point:
            moved.backward(
                made_by_slicing(
                    weights, second, draw_placements(draw, second, len(shape)), job.rank
                )
            )
            expected = piece_by_slicing(weights, first, whole_placements(before), job.rank)
            assert_identical(sk.local(source.grad), expected)
    return compared


def test_reshard_and_its_gradient_agree_with_slicing_and_with_dtensor(mesh_cluster):
    assert min(mesh_cluster.run(check_drawn_cases, seeds=range(250))) > 20


def bytes_received(job):
    left, right, all_four = map(sk.ProcessMesh, ([0, 1], [2, 3], [0, 1, 2, 3]))
    whole = (sample(1, shape=(2000, 2504)) * 4).round()  # Several rounds' worth.
    counts = []
    for first, before, second, after in [
        (left, sk.Shard(0), right, sk.Shard(1)),
        (left, sk.Shard(0), all_four, sk.Shard(0)),
        (all_four, sk.Partial(), all_four, sk.Replicate()),
        (all_four, sk.Replicate(), left, sk.Shard(1)),
    ]:
        source = made_by_slicing(whole, first, [before], job.rank)
        start = job.stage_stats()["reshard"].bytes
        moved = sk.local(sk.reshard(source, second, [after]))
        received = job.stage_stats()["reshard"].bytes - start
        if job.rank in {*second.process_ids} - {*first.process_ids}:
            received -= 8  # It is told the source's placement.
        counts.append(received / whole.nbytes)
        assert torch.equal(moved, piece_by_slicing(whole, second, [after], job.rank))
    return counts


def test_only_what_a_rank_lacks_is_moved(mesh_cluster):
    by_case = list(zip(*mesh_cluster.run(bytes_received), strict=True))
    assert by_case == [(0, 0, 0.5, 0.5), (0, 0.25, 0.25, 0.25), (1.5,) * 4, (0,) * 4]


def other_reductions(job):
    mesh, other = sk.ProcessMesh([0, 1, 2]), sk.ProcessMesh([3, 1])
    terms = sample(2, shape=(3, 5))
    for (name, reduce), target in itertools.product(
        {"avg": torch.mean, "max": torch.amax, "min": torch.amin}.items(),
        (sk.Shard(0), sk.Partial()),
    ):
        source = DTensor.from_local(terms[job.rank % 3], mesh.device_mesh, [sk.Partial(name)])
        moved = sk.reshard(source, other, [target])
        if job.rank in other:
            torch.testing.assert_close(moved.full_tensor(), reduce(terms, 0))


def test_averages_and_extremes_are_resolved(mesh_cluster):
    mesh_cluster.run(other_reductions)


def parameter_stays_one(job):
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["x", "y"])
    assert (mesh["y"].process_ids, mesh.get_local_rank("x")) == (
        [job.rank & 2, job.rank | 1],
        job.rank // 2,
    )
    plain = nn.Parameter(sample(job.rank, shape=(5, 4)))
    plain.no_decay = True
    module = nn.Module()
    module.weight = sk.shard_tensor(plain, dist_attr=sk.DistAttr(mesh, ["y", None]))
    module.frozen = sk.shard_tensor(nn.Parameter(torch.ones(3), False), mesh, [sk.Shard(-1)] * 2)
    for each in (module, copy.deepcopy(module)):
        assert [name for name, _ in each.named_parameters()] == ["weight", "frozen"]
        assert isinstance(each.weight, nn.Parameter)
        assert each.weight.no_decay
        assert each.weight.placements == (sk.Replicate(), sk.Shard(0))
        assert not each.frozen.requires_grad
    for each in (copy.deepcopy(module), module):
        each.weight.square().sum().backward()
        torch.optim.SGD([each.weight], 0.25).step()
        assert_identical(each.weight.full_tensor(), sample(0, shape=(5, 4)) / 2)

    x = torch.ones(3, requires_grad=True)
    sk.local(sk.shard_tensor(x, mesh, [sk.Shard(0), sk.Replicate()])).sum().mul(2).backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_a_sharded_parameter_registers_copies_and_trains(mesh_cluster):
    mesh_cluster.run(parameter_stays_one)


def make_mesh(job, usual, odd, names=None):
    sk.ProcessMesh(odd if job.rank == 2 else usual, names)


@pytest.mark.parametrize(
    ("odd", "names", "text"),
    [
        ([[0, 1], [2]], None, "is ragged"),
        ([0, [1, 2]], None, "is not a mesh"),
        ([], None, "is not a mesh"),
        ([0, 1, 2, 4], None, "List ranks from 0 to 3"),
        ([0, 1, 2, 2], None, "each once"),
        ([0, 1, 2, 3], ["a", "b"], "Give 1 different name"),
        ([2, 3], None, "rank 2 disagrees with rank 0 on a mesh"),
    ],
)
def test_a_bad_mesh_on_one_rank_raises_on_all(mesh_cluster, odd, names, text):
    outcomes = mesh_cluster.attempt(make_mesh, usual=[0, 1, 2, 3], odd=odd, names=names)
    assert_all_fail(outcomes, sk.UsageError, text)


def reshard_oddly(job, **odd):
    left, right = sk.ProcessMesh([0, 1]), sk.ProcessMesh([2, 3], ["x"])
    usual = {"placements": [sk.Shard(0)], "dtype": torch.float32, "grad": False, "specs": None}
    own = usual | odd if job.rank == 3 else usual
    source = sk.shard_tensor(torch.ones(4, 6), left, [sk.Shard(1)]).to(own["dtype"])
    placements = sk.DistAttr(right, own["specs"]) if own["specs"] else own["placements"]
    sk.reshard(source.requires_grad_(own["grad"]), right, placements)


@pytest.mark.parametrize(
    ("odd", "text"),
    [
        ({"placements": [sk.Shard(2)]}, "Shard(2) is out of range for a tensor of 2"),
        ({"placements": [sk.Shard(0)] * 2}, "for each of the mesh's 1 axes"),
        ({"specs": ["x"]}, "for a tensor of 1 dimension(s), not 2"),
        ({"placements": [sk.Shard(1)]}, "rank 3 disagrees with rank 0 on what to reshard"),
        ({"placements": [sk.Partial("avg")]}, "with terms of avg"),
        ({"dtype": torch.int32}, "torch.int32"),
        ({"grad": True}, "with a gradient"),
    ],
)
def test_a_bad_call_on_one_rank_raises_on_all_and_spoils_nothing(mesh_cluster, odd, text):
    assert_all_fail(mesh_cluster.attempt(reshard_oddly, **odd), sk.UsageError, text)
    mesh_cluster.run(reshard_oddly)
