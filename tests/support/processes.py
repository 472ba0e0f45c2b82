"""Starts the installed programs, and makes sure that they end."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
# For any one wait. Nothing comes near it unless it has hung.
DEADLINE = 120


def environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("SHARDKEEP_")}
    return {**inherited, "PYTHONPATH": f"{ROOT}:{ROOT}/examples", "OMP_NUM_THREADS": "1", **extra}


def words(program, *arguments):
    return [str(BIN / program), *map(str, arguments)]


def run(program, *arguments, prefix=(), **variables):
    return subprocess.run(
        [*prefix, *words(program, *arguments)],
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )


def status(coordinator):
    result = run("shardkeep", "status", "--json", "--coordinator", coordinator)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def fetch(page):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{page}", timeout=DEADLINE) as response:
        return response.read().decode()


def eventually(probe):
    """Returns the first true result of something that offers no way to wait for it."""
    end = time.monotonic() + DEADLINE
    while not (result := probe()):
        assert time.monotonic() < end, "the condition never came true"
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def started(command, variables=None, **options):
    process = subprocess.Popen(
        command, env=environment(**variables or {}), stdin=subprocess.DEVNULL, **options
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def daemon(program, *arguments, prefix=()):
    """Yields a daemon's process once it serves, with its `address`."""
    reader, writer = os.pipe()
    command = [*prefix, *words(program, *arguments, "--ready-fd", writer)]
    with open(reader) as ready, started(command, pass_fds=[writer]) as process:
        os.close(writer)
        assert select.select([ready], [], [], DEADLINE)[0], f"{program} did not start"
        process.address = ready.readline().strip()
        assert process.address, f"{program} has ended"
        yield process


@contextlib.contextmanager
def taken_port(listening):
    """Yields an address on loopback that nobody else can listen on."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        if listening:
            holder.listen()
        yield f"127.0.0.1:{holder.getsockname()[1]}"
