"""The commonest loops, against one process, in every configuration."""

import functools

import pytest

from tests.support.loops import LOOPS, OPTIMIZERS, stock_clipping, with_optimizer
from tests.support.runs import assert_agrees, assert_identical, run_sharded


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.quick), 3])
def test_agrees_with_one_process(cluster_of, ranks, transport, loop, level):
    assert_agrees(cluster_of(ranks, transport), loop, level=level)


@pytest.mark.parametrize("loop", LOOPS)
def test_overlap_broadcast_groups_and_transport_change_no_bit(cluster_of, loop, level):
    expected = cluster_of(3).run(run_sharded, loop=loop, level=level)
    for transport in ("shm", "gloo"):
        for options in (
            {"reduce_overlap": False},
            {"broadcast_overlap": False},
            {"reduce_overlap": False, "broadcast_overlap": False},
            {"broadcast_groups": 3, "sync_comm": True},
        ):
            actual = cluster_of(3, transport).run(run_sharded, loop=loop, level=level, **options)
            assert_identical(actual, expected)


@pytest.mark.parametrize("size", [0, 1, 2**23])
def test_any_bucket_size_agrees(cluster_of, size, level):
    assert_agrees(cluster_of(2), stock_clipping, level=level, buffer_max_size=size)


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimizer_options(cluster_of, kind, options):
    loop = functools.partial(with_optimizer, kind=kind, lr=0.03, **options)
    assert_agrees(cluster_of(2), loop, level="os_g")
