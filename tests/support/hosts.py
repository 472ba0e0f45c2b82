"""Hosts, which are network namespaces here."""

import collections
import contextlib
import os
import subprocess

import pytest

from tests.support.processes import DEADLINE

TOKEN = "the-secret-of-two-hosts"


class Host(collections.namedtuple("Host", "address prefix")):
    """`prefix` is the words that run a program on it, with the hosts' token."""

    @property
    def without_token(self):
        return self.prefix[2:]

    def set_wire(self, state):
        ip(f"-n {self.prefix[-1]} link set wire {state}")


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, timeout=DEADLINE)


@contextlib.contextmanager
def two_hosts():
    """They reach only each other."""
    names = [f"shardkeep-{os.getpid()}-{index}" for index in range(2)]
    enter = ("env", f"SHARDKEEP_TOKEN={TOKEN}", "ip", "netns", "exec")
    hosts = [Host(f"192.0.2.{index + 1}", (*enter, name)) for index, name in enumerate(names)]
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
        for name, host in zip(names, hosts, strict=True):
            ip(f"-n {name} address add {host.address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield hosts
