"""Two hosts on one machine, which are network namespaces. Making them takes root."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

TOKEN = "the-secret-of-two-hosts"


class Host(NamedTuple):
    address: str
    prefix: tuple[str, ...]  # The words that run a program on it, with the hosts' token.

    @property
    def without_token(self) -> tuple[str, ...]:
        return self.prefix[2:]

    def set_wire(self, state: str) -> None:
        _run(f"ip -n {self.prefix[-1]} link set wire {state}")

    def limit_wire(self, rate: str) -> None:
        """A smaller burst would cost a whole core."""
        bucket = f"tbf rate {rate} burst 512kb latency 20ms"
        _run(f"tc -n {self.prefix[-1]} qdisc replace dev wire root {bucket}")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=120)


@contextlib.contextmanager
def two_hosts() -> Iterator[list[Host]]:
    """They reach only each other, by an interface named wire."""
    names = [f"shardkeep-{os.getpid()}-{index}" for index in range(2)]
    enter = ("env", f"SHARDKEEP_TOKEN={TOKEN}", "ip", "netns", "exec")
    hosts = [Host(f"192.0.2.{index + 1}", (*enter, name)) for index, name in enumerate(names)]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                _run(f"ip netns add {name}")
            except subprocess.CalledProcessError as error:
                raise PermissionError("making a network namespace takes root") from error
            stack.callback(_run, f"ip netns delete {name}")
        _run(f"ip link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, host in zip(names, hosts, strict=True):
            _run(f"ip -n {name} address add {host.address}/24 dev wire")
            _run(f"ip -n {name} link set wire up")
            _run(f"ip -n {name} link set lo up")
        yield hosts
