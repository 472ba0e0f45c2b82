"""Runs a job on two hosts with 1 Gbit/s between them."""

import contextlib
import sys
import tempfile
from pathlib import Path

from bench.engines import ENGINES
from bench.launch import PROGRAMS, ROOT, Run, Words, read_run, started, variables_for
from bench.stages import ADDRESS_VARIABLE
from tools.hosts import Host, two_hosts

# In the hosts' own namespaces, where all ports are free.
RENDEZVOUS_PORT, METRICS_PORT = 7400, 9400


def launch_on_slow_link(engine: str, workload: str) -> Run:
    with tempfile.TemporaryDirectory() as directory:
        trainer = [str(ROOT / "bench/trainer.py"), engine, workload, directory]
        run_on_slow_link(1, trainer, ours=ENGINES[engine].flags is not None)
        return read_run(directory)


def run_on_slow_link(ranks: int, script: Words, *, ours: bool = True) -> None:
    """Runs that many ranks on each host."""
    variables = variables_for() | {"GLOO_SOCKET_IFNAME": "wire"}
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(two_hosts())
        except PermissionError as error:
            sys.exit(f"{error}. Run this as root, or choose other --workloads.")
        first = hosts[0].address
        if ours:
            state = Path(stack.enter_context(tempfile.TemporaryDirectory()), "state.db")
            flags = f"--listen={first}:{RENDEZVOUS_PORT}", f"--state={state}"
            coordinator: Words = [*hosts[0].prefix, PROGRAMS / "shardkeep-coordinator", *flags]
            stack.enter_context(started(coordinator, variables, ends=False))
        for node, host in enumerate(hosts):
            host.limit_wire("1gbit")
            launcher = (_shardkeep_run if ours else _torchrun)(ranks, first, host)
            command = [*host.prefix, *launcher, "--nnodes=2", f"--node-rank={node}", *script]
            stack.enter_context(started(command, variables))


def _shardkeep_run(ranks: int, first: str, host: Host) -> Words:
    metrics = f"{ADDRESS_VARIABLE}={host.address}:{METRICS_PORT}"
    flags = (
        "--job=bench",
        f"--coordinator={first}:{RENDEZVOUS_PORT}",
        f"--metrics-port={METRICS_PORT}",
    )
    return ["env", metrics, PROGRAMS / "shardkeep", "run", f"-n{ranks}", *flags]


def _torchrun(ranks: int, first: str, host: Host) -> Words:
    rendezvous = f"--master-addr={first}", f"--master-port={RENDEZVOUS_PORT}"
    return [
        PROGRAMS / "torchrun",
        f"--nproc-per-node={ranks}",
        *rendezvous,
        f"--local-addr={host.address}",
    ]
