"""Members on different hosts."""

import subprocess

import pytest

from tests.support.cluster import Cluster
from tests.support.loops import stock_clipping
from tests.support.models import mlp, wrapped
from tests.support.processes import DEADLINE, daemon, words
from tests.support.runs import Sharded, assert_agrees

kept = []


def keep_a_model(job):
    kept.append(wrapped(Sharded(job.rank, {"level": "os"}), mlp()))


@pytest.mark.parametrize("ranks", [2, 4])
def test_two_hosts_train_over_gloo(hosts, tmp_path, ranks):
    listen = ("--listen", f"{hosts[0].address}:0", "--state", tmp_path / "state.db")
    with daemon("shardkeep-coordinator", *listen, prefix=hosts[0].prefix) as coordinator:
        flags = ("--nnodes", 2, "--job", "two-hosts", "--coordinator", coordinator.address)
        with Cluster(ranks, *flags, nodes=[(host.prefix, ()) for host in hosts]) as cluster:
            for level in ("os", "os_g"):
                assert_agrees(cluster, stock_clipping, level=level, broadcast_groups=2)
            cluster.run(keep_a_model)
            status = words("shardkeep", "status", "--coordinator", coordinator.address)
            text = subprocess.check_output([*hosts[1].prefix, *status], text=True, timeout=DEADLINE)
            assert "level os, over gloo" in text
            assert all(f"http://{host.address}:" in text for host in hosts)
            assert cluster.finish() == [0, 0]
