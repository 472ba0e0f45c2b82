"""Members on different hosts, which are network namespaces here."""

import contextlib
import os
import subprocess

import pytest

from tests.cluster.test_basic_loops import stock_clipping
from tests.support.cluster import Cluster
from tests.support.models import mlp, wrapped
from tests.support.processes import DEADLINE, daemon, words
from tests.support.runs import Sharded, assert_agrees

ADDRESSES = ("192.0.2.1", "192.0.2.2")
kept = []


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, timeout=DEADLINE)


@pytest.fixture
def hosts():
    """Two namespaces that reach only each other. Yields the words that run a program in each."""
    names = [f"shardkeep-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError:
                if os.environ.get("CI"):
                    raise
                pytest.skip("making a network namespace takes root")
            stack.callback(ip, f"netns delete {name}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield [("ip", "netns", "exec", name) for name in names]


def keep_a_model(job):
    kept.append(wrapped(Sharded(job.rank, {"level": "os"}), mlp()))


@pytest.mark.parametrize("ranks", [2, 4])
def test_two_hosts_train_over_gloo(hosts, tmp_path, ranks):
    listen = ("--listen", f"{ADDRESSES[0]}:0", "--state", tmp_path / "state.db")
    with daemon("shardkeep-coordinator", *listen, prefix=hosts[0]) as coordinator:
        flags = ("--nnodes", 2, "--job", "two-hosts", "--coordinator", coordinator.address)
        with Cluster(ranks, *flags, nodes=[(host, ()) for host in hosts]) as cluster:
            for level in ("os", "os_g"):
                assert_agrees(cluster, stock_clipping, level=level, broadcast_groups=2)
            cluster.run(keep_a_model)
            status = words("shardkeep", "status", "--coordinator", coordinator.address)
            text = subprocess.check_output([*hosts[1], *status], text=True, timeout=DEADLINE)
            assert "level os, over gloo" in text
            assert all(f"http://{address}:" in text for address in ADDRESSES)
            assert cluster.finish() == [0, 0]
