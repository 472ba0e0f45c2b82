"""Members on different hosts."""

import subprocess

import pytest

from tests.support.cluster import Cluster
from tests.support.kept import KeptJob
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


def on(host, command):
    return subprocess.check_output([*host.prefix, *command.split()], text=True, timeout=DEADLINE)


def train_on_both(hosts, folder, listen, *variables):
    """Returns the TCP connections of the second host in mid-run."""
    flags = "--listen", listen, "--state", folder / "state.db"
    with daemon("shardkeep-coordinator", *flags, prefix=hosts[0].prefix) as coordinator:
        flags = "--nnodes", 2, "--job", "both", "--coordinator", coordinator.address
        with KeptJob(folder, "--hold-at", 3, flags=flags) as job:
            for host in hosts:
                job.launch(1, prefix=(*host.prefix, "env", *variables))
            job.await_step(3)
            connections = on(hosts[1], "ss -Htn state established")
            job.release(3)
            assert job.finish() == [0, 0], job.output
    return connections


def test_hosts_that_have_only_ipv6(hosts, tmp_path):
    for number, host in enumerate(hosts, 1):
        on(host, "ip -4 address flush dev wire")
        on(host, f"ip address add 2001:db8::{number}/64 dev wire nodad")
    assert "[2001:db8::1]" in train_on_both(hosts, tmp_path, "[2001:db8::1]:0")
    (alone := tmp_path / "alone").mkdir()
    with KeptJob(alone) as job:
        assert job.launch(2, prefix=hosts[0].prefix).finish() == [0], job.output


def test_gloo_takes_the_interface_that_is_named(hosts, tmp_path):
    on(hosts[0], f"ip link add fast type veth peer name fast netns {hosts[1].prefix[-1]}")
    for number, host in enumerate(hosts, 1):
        on(host, f"ip address add 198.51.100.{number}/24 dev fast")
        on(host, "ip link set fast up")
    listen = f"{hosts[0].address}:0"
    assert "198.51.100.1:" in train_on_both(hosts, tmp_path, listen, "GLOO_SOCKET_IFNAME=fast")
