"""Strikes jobs again and again, and checks that each ends with the bits of an undisturbed one."""

import argparse
import collections
import contextlib
import os
import random
import signal
import tempfile
import time

from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.processes import daemon
from tests.support.runs import LEVELS
from tests.support.zygote import zygote
from tools.hosts import two_hosts

FAULTS_IN_A_JOB = 20
STEPS = 600
LEASE = 3
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "pause": signal.SIGSTOP}


def strike(job, draw, hosts, embedded):
    """Returns what it has done. A pause or a partition may be shorter than the lease, or longer."""
    how = draw.choices(["kill", "stop", "pause", "partition"], [12, 2, 3, 12 if hosts else 0])[0]
    victims = ["trainer"] if embedded else ["trainer", "worker", "worker"]
    victim = draw.choice(victims + ["coordinator"] * (how != "stop" and not hosts))
    pid = job.pid_of(victim, draw.randrange(len(job.status()["members"])))
    time.sleep(draw.random() / 30)
    if how == "partition":
        hosts[1].set_wire("down")
        time.sleep(draw.random() * 2 * LEASE)
        hosts[1].set_wire("up")
        return "partition"
    os.kill(pid, SIGNALS[how])
    if how == "pause":
        process = os.pidfd_open(pid)  # Its id may be another's by then.
        time.sleep(draw.random() * 2 * LEASE)
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(process, signal.SIGCONT)
        os.close(process)
    return f"{how} {victim}"


def soak_one(seed, faults, done):
    draw = random.Random(seed)
    options = ("--level", LEVELS[seed % 3], "--steps", STEPS)
    shape = ["shm", "hosts", "gloo", "embedded", "hosts"][seed % 5]
    ranks = 3 if shape in ("shm", "gloo") else 2
    flags = ["--replicas", 1, "--lease", LEASE]
    flags += {"gloo": ["--transport", "gloo"], "embedded": ["--mode", "embedded"]}.get(shape, [])
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        hosts = stack.enter_context(two_hosts()) if shape == "hosts" else []
        prefix = hosts[0].prefix if hosts else ()
        if hosts:
            listen = (
                "--listen",
                f"{hosts[0].address}:0",
                "--state",
                f"{folder}/db",
                "--lease",
                LEASE,
            )
            served = daemon("shardkeep-coordinator", *listen, "--log-level", "error", prefix=prefix)
            flags += [
                "--nnodes",
                2,
                "--job",
                "soak",
                "--coordinator",
                stack.enter_context(served).address,
            ]
        held = (*options, "--hold-at", STEPS - 1, "--pace", 0.01)
        job = stack.enter_context(KeptJob(folder, *held, flags=flags, prefix=prefix))
        for host in hosts:
            job.launch(1, prefix=host.prefix)
        if not hosts:
            job.launch(ranks)
        struck = []
        try:
            for _ in range(faults):
                job.await_step(min(job.latest_step() + draw.randint(3, 8), STEPS - 1))
                struck.append(strike(job, draw, hosts, shape == "embedded"))
            assert job.latest_step() < STEPS - 1, "the job has run out of steps"
            job.release(STEPS - 1)
            assert set(job.finish()) == {0}
            assert_same(job.finals(), undisturbed(ranks, *options)[0])
            assert job.repeats() <= faults
        except BaseException:
            print(f"{job.output}\nseed {seed} has failed, after {struck}")
            raise
        done.update(struck)
        print(
            f"seed {seed}, {shape}, {options[1]}: {faults} faults, {job.repeats()} steps redone",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser("./dev soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    arguments = parser.parse_args()
    done = collections.Counter()
    with zygote():
        for seed, first in enumerate(range(0, arguments.faults, FAULTS_IN_A_JOB), arguments.seed):
            soak_one(seed, min(FAULTS_IN_A_JOB, arguments.faults - first), done)
    print(f"Every job ended bit for bit as an undisturbed one, after {dict(sorted(done.items()))}.")


if __name__ == "__main__":
    main()
