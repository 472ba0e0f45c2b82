"""Finds out what the end of one MPS client does to another, and whether a restart works.

python -m tests.gpu.mps_probe PATH_OF_mps_client DEVICE

Each probe has a private MPS daemon. Shardkeep assumes the worse answers, so these are findings and
not tests. Where MPS cannot be had, the clients run without it.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONTROL = "nvidia-cuda-mps-control"
TIMEOUT = 12  # In seconds, for any one answer.


class Client(contextlib.AbstractContextManager):
    """A process of mps_client.cc. Its first answer says whether it has started."""

    def __init__(self, command, variables):
        self.process = subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def answer(self):
        if not select.select([self.process.stdout], [], [], TIMEOUT)[0]:
            return f"no answer within {TIMEOUT} s"
        return self.process.stdout.readline().decode().strip() or "the process has died"

    def ask(self, command, argument=0):
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{command} {argument}\n".encode())
        return self.answer()

    def kill(self):
        self.process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(TIMEOUT)

    def __exit__(self, *_):
        self.process.stdin.close()  # On which it finishes its work and exits.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self.kill()
        self.process.stdout.close()


def ask_control(command, variables):
    try:
        return subprocess.run(
            [CONTROL],
            input=f"{command}\n",
            env=variables,
            capture_output=True,
            text=True,
            timeout=5,
        ).stdout
    except subprocess.TimeoutExpired:
        return ""


@contextlib.contextmanager
def private_mps(wanted):
    """Yields the variables that lead a client to a new daemon, or to none if none is `wanted`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        names = "CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"
        variables = os.environ | dict.fromkeys(names, folder)
        if not wanted:
            yield variables
            return
        daemon = subprocess.Popen([CONTROL, "-f"], env=variables, stdin=subprocess.DEVNULL)
        try:
            end = time.monotonic() + TIMEOUT
            while not Path(folder, "control").exists():
                if daemon.poll() is not None or time.monotonic() > end:
                    sys.exit(f"{CONTROL} did not start. Its message, if any, is above.")
                time.sleep(0.02)
            yield variables
        finally:
            ask_control("quit -t 1", variables)  # This also ends the server that it has started.
            with contextlib.suppress(subprocess.TimeoutExpired):
                daemon.wait(5)
            daemon.kill()


def illegal_access(victim, bystander):
    return f"an illegal access ({victim.ask('fault')})"


def kill(victim, bystander):
    victim.ask("spin", 5)
    return "SIGKILL to a busy client"


def terminate_and_kill(victim, bystander):
    victim.ask("spin", 5)
    return f"terminate_client ({bystander.ask('terminate', victim.process.pid)}) and SIGKILL"


def probe(strike, command, with_mps):
    """`strike` comes just before the victim is killed, and returns what to call that."""
    with private_mps(with_mps) as variables, contextlib.ExitStack() as clients:
        victim, bystander = (clients.enter_context(Client(command, variables)) for _ in range(2))
        for client in (victim, bystander):
            if (answer := client.answer()) != "ok":
                sys.exit(f"a client cannot start{' under MPS' * with_mps}: {answer}")
        if with_mps:
            print(table := ask_control("ps", variables))
            if len(table.splitlines()) < 3:
                print("finding: MPS does not list both clients, so they may not be using it")
        bystander.ask("spin", 1)
        event = strike(victim, bystander)
        victim.kill()
        fate = bystander.ask("compute")
        print(f"finding: after {event}, another client says: {fate}", flush=True)
        # As in a job, the replacement may start before a client that was harmed has exited.
        start = time.monotonic()
        replacement = clients.enter_context(Client(command, variables))
        if fate != "ok":
            bystander.kill()
        answer = replacement.answer()
        print(f"finding:     a new client says after {time.monotonic() - start:.1f} s: {answer}")


def main(program, device):
    with_mps = device == "cuda" and shutil.which(CONTROL) is not None
    if not with_mps:
        reason = f"{CONTROL} is not on PATH" if device == "cuda" else "this is a rehearsal"
        print(f"finding: MPS is NOT probed, because {reason}. These clients run without it")
    for strike in (illegal_access, kill, *[terminate_and_kill] * with_mps):
        probe(strike, [program, device], with_mps)


if __name__ == "__main__":
    main(*sys.argv[1:])
