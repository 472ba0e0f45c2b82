"""Strikes jobs again and again, and checks that each ends with the bits of an undisturbed one."""

import argparse
import collections
import contextlib
import random
import signal
import tempfile
import time
from pathlib import Path

import psutil

from tests import soak_trainers
from tests.support.kept import KeptJob, assert_same, undisturbed
from tests.support.processes import DEADLINE, daemon, eventually
from tests.support.relay import Relay
from tests.support.runs import LEVELS
from tests.support.zygote import zygote
from tools.hosts import two_hosts

FAULTS_IN_A_JOB = 20
STEPS = 1_000_000  # A job is told to end long before.
LEASE = 3
TIMEOUT = 20
SHAPES = {
    "shm": (3, ()),
    "hosts": (2, ("--nnodes", 2)),
    "gloo": (3, ("--transport", "gloo")),
    "embedded": (2, ("--mode", "embedded")),
    "standing": (2, ()),  # Its coordinator is not the launcher's, and lies behind a relay.
}


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


class Soak(contextlib.ExitStack):
    """One job. Each kind of fault is a method, which returns what it has done."""

    def __init__(self, seed):
        super().__init__()
        self.draw = random.Random(seed)
        self.shape = list(SHAPES)[seed % len(SHAPES)]
        self.level = LEVELS[seed % 3]
        self.ranks, flags = SHAPES[self.shape]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.hosts = self.enter_context(two_hosts()) if self.shape == "hosts" else []
        self.prefix = self.hosts[0].prefix if self.hosts else ()
        flags += ("--replicas", 1, "--lease", LEASE, "--timeout", TIMEOUT)
        if self.shape in ("hosts", "standing"):
            self.start_coordinator(f"{self.hosts[0].address if self.hosts else '127.0.0.1'}:0")
            self.link = None if self.hosts else self.enter_context(Relay(self.coordinator.address))
            flags += ("--job", "soak", "--coordinator", (self.link or self.coordinator).address)
        # The only checkpoints are those of stops, so a fall-back shows as steps that are redone.
        options = ("--level", self.level, "--steps", STEPS, "--checkpoint-every", STEPS)
        options += ("--pace", 0.02, "--handle", "SIGUSR2")
        job = KeptJob(self.folder, *options, flags=flags, prefix=self.prefix)
        self.job = self.enter_context(job)
        self.launch()

    def start_coordinator(self, address):
        flags = ("--listen", address, "--state", self.folder / "db", "--lease", LEASE)
        served = daemon("shardkeep-coordinator", *flags, "--log-level", "error", prefix=self.prefix)
        self.coordinator = self.enter_context(served)

    def launch(self):
        for host in self.hosts:
            self.job.launch(1, prefix=host.prefix)
        if not self.hosts:
            self.job.launch(self.ranks)

    def strike(self):
        standing = self.shape == "standing"
        weights = {
            self.kill: 12,
            self.freeze: 2,
            self.pause: 3,
            self.suspend: 2,
            self.stop: 3,
            self.hang: 1,
            self.bad_joiner: 0 if self.hosts else 2,
            self.partition: 12 if self.hosts else 0,
            self.cut_coordinator: 6 if standing else 0,
            self.lose_database: 4 if standing else 0,
        }
        return self.draw.choices(list(weights), list(weights.values()))[0]()

    def choose_victim(self, or_coordinator=False):
        victims = ["trainer"] if self.shape == "embedded" else ["trainer", "worker", "worker"]
        victim = self.draw.choice(victims + ["coordinator"] * (or_coordinator and not self.hosts))
        pid = self.job.pid_of(victim, self.draw.randrange(self.ranks))
        time.sleep(self.draw.random() / 30)
        return victim, psutil.Process(pid)

    def processes(self):
        launchers = [psutil.Process(launcher.pid) for launcher in self.job.launchers]
        return [each for own in launchers for each in (own, *own.children(recursive=True))]

    def outage(self):
        """It may be shorter than the lease, or longer."""
        time.sleep(self.draw.random() * 2 * LEASE)

    def resume(self):
        """Waits for the job to stop by itself, and starts it again."""
        self.job.finish()
        self.job.launchers.clear()
        self.launch()

    def kill(self):
        victim, process = self.choose_victim(or_coordinator=True)
        process.kill()
        if victim == "coordinator" and self.shape == "standing":
            self.coordinator.wait()
            self.start_coordinator(self.coordinator.address)
        return f"kill {victim}"

    def freeze(self):
        victim, process = self.choose_victim()
        process.suspend()
        return f"freeze {victim}"

    def pause(self):
        victim, process = self.choose_victim(or_coordinator=True)
        process.suspend()
        self.outage()
        signal_all([process], signal.SIGCONT)
        return f"pause {victim}"

    def suspend(self):
        trainers = [self.job.pid_of("trainer", rank) for rank in range(self.ranks)]
        processes = [*self.processes(), *map(psutil.Process, trainers)]
        signal_all(processes, signal.SIGSTOP)
        self.outage()
        signal_all(processes, signal.SIGCONT)
        return "suspend"

    def stop(self):
        number = self.draw.choice([signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1])
        everyone = self.draw.random() < 0.5
        launchers = [psutil.Process(launcher.pid) for launcher in self.job.launchers]
        signal_all(self.processes() if everyone else launchers, number)
        self.resume()
        return f"{number.name} to {'all' if everyone else 'run'}"

    def hang(self):
        mark = self.folder / f"hang-{self.draw.randrange(self.ranks)}"
        mark.touch()
        eventually(lambda: not mark.exists())
        return "hang"

    def bad_joiner(self):
        joiner = self.job.add_node(1, "--join", options=["--misfit"])
        assert joiner.wait(DEADLINE) == 1
        self.job.launchers.remove(joiner)
        return "bad joiner"

    def partition(self):
        self.hosts[1].set_wire("down")
        self.outage()
        self.hosts[1].set_wire("up")
        return "partition"

    def cut_coordinator(self):
        self.link.open.clear()
        self.outage()
        self.link.open.set()
        return "cut coordinator"

    def lose_database(self):
        self.coordinator.kill()
        self.coordinator.wait()
        for file in self.folder.glob("db*"):
            file.unlink()
        self.start_coordinator(self.coordinator.address)
        self.resume()
        return "lose database"


def soak_one(seed, faults, done):
    with Soak(seed) as soak:
        job, struck = soak.job, []
        try:
            for _ in range(faults):
                job.await_step(job.latest_step() + soak.draw.randint(3, 8))
                struck.append(soak.strike())
            job.await_step(job.latest_step() + 3)
            job.launchers[0].send_signal(signal.SIGUSR2)
            assert set(job.finish()) == {0}
            finals = job.finals()
            options = ("--level", soak.level, "--steps", finals[0]["seen"]["steps"])
            assert_same(finals, undisturbed(soak.ranks, *options)[0])
            assert job.repeats() <= faults + struck.count("bad joiner")  # It comes, and goes.
        except BaseException:
            print(f"{job.output}\nseed {seed} has failed, after {struck}")
            raise
        done.update(struck)
        summary = f"{faults} faults, {job.repeats()} steps redone"
        print(f"seed {seed}, {soak.shape}, {soak.level}: {summary}", flush=True)


def soak(faults, first_seed):
    """Returns how many faults of each kind it has caused."""
    done = collections.Counter()
    with zygote():
        for seed, first in enumerate(range(0, faults, FAULTS_IN_A_JOB), first_seed):
            soak_one(seed, min(FAULTS_IN_A_JOB, faults - first), done)
    return done


def main():
    parser = argparse.ArgumentParser("./dev soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="of the first job")
    parser.add_argument("--trainers", action="store_true", help="strike the stock trainers instead")
    arguments = parser.parse_args()
    done = (soak_trainers.soak if arguments.trainers else soak)(arguments.faults, arguments.seed)
    print(f"Every job ended bit for bit as an undisturbed one, after {dict(sorted(done.items()))}.")


if __name__ == "__main__":
    main()
