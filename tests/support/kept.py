"""Runs kept_script.py under `shardkeep run`, and does harm to it."""

import contextlib
import functools
import itertools
import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.support.processes import DEADLINE, ROOT, environment, eventually, started, words


class KeptJob(contextlib.ExitStack):
    """`options` go to the script, and `flags` to each launcher."""

    def __init__(self, folder, *options, flags=(), prefix=()):
        super().__init__()
        self.folder = Path(folder)
        self.launchers = []
        self._options = options
        self._flags = flags
        self._prefix = prefix

    def launch(self, ranks, *flags, prefix=(), options=()):
        script = (ROOT / "tests/support/kept_script.py", self.folder, *self._options, *options)
        command = words("shardkeep", "run", "-n", ranks, *self._flags, *flags, *script)
        output = self.enter_context((self.folder / "output").open("a"))
        process = started([*prefix, *command], stderr=output, cwd=self.folder)
        self.launchers.append(self.enter_context(process))
        return self

    def add_node(self, ranks, *flags, options=()):
        """Starts one more launcher for the running job."""
        if "--job" not in self._flags:
            flags = ("--job", self.status()["job"], "--coordinator", self.coordinator, *flags)
        return self.launch(ranks, *flags, options=options).launchers[-1]

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def coordinator(self):
        return eventually(lambda: re.findall(r'--coordinator (\S+?)["\n]', self.output))[-1]

    def command(self, *arguments):
        """Runs a subcommand against the job's coordinator."""
        command = words("shardkeep", *arguments, "--coordinator", self.coordinator)
        options = {"capture_output": True, "text": True, "timeout": DEADLINE}
        return subprocess.run([*self._prefix, *command], env=environment(), **options)

    def status(self):
        return json.loads(eventually(lambda: self.command("status", "--json").stdout))

    def pid_of(self, victim, rank=0):
        status = self.status()
        if victim == "coordinator":
            return status["coordinator"]["pid"]
        return next(m for m in status["members"] if m["rank"] == rank)[f"{victim}_pid"]

    def strike(self, victim, rank=0, signal_number=signal.SIGKILL):
        os.kill(self.pid_of(victim, rank), signal_number)

    def log(self):
        path = self.folder / "log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def latest_step(self):
        return max((entry.get("began", -1) for entry in self.log()), default=-1)

    def await_step(self, step):
        def arrived():
            running = any(launcher.poll() is None for launcher in self.launchers)
            assert self.latest_step() >= step or running, self.output
            return self.latest_step() >= step

        eventually(arrived)

    def await_state(self, rank, *states):
        def state():
            return {m["rank"]: m["state"] for m in self.status()["members"]}.get(rank)

        eventually(lambda: state() in states)

    def await_checkpoint(self, step):
        def published():
            manifests = self.folder.glob(f"ckpt/step-{step:08}-*/manifest.json")
            return any(not list(path.parent.glob(".unfinished-*")) for path in manifests)

        eventually(published)

    def release(self, step):
        (self.folder / f"go-{step}").touch()

    def finish(self):
        return [launcher.wait(DEADLINE) for launcher in self.launchers]

    def finals(self):
        return [torch.load(path) for path in sorted(self.folder.glob("final-*.pt"))]

    def losses(self):
        """By step: the first rank's, from its last try."""
        last = {e["step"]: e["loss"] for e in self.log() if "step" in e and e["rank"] == 0}
        return [last[step] for step in range(len(last))]

    def repeats(self):
        """Returns how many steps were begun again. No rank may have gone further back than that."""
        most = 0
        for rank in {entry["rank"] for entry in self.log()}:
            steps = [e["began"] for e in self.log() if "began" in e and e["rank"] == rank]
            strides = [after - before for before, after in itertools.pairwise(steps)]
            assert set(strides) <= {0, 1}, steps
            most = max(most, strides.count(0))
        return most


@functools.cache
def undisturbed(ranks, *options):
    """Returns the final states and the losses."""
    with tempfile.TemporaryDirectory() as folder, KeptJob(folder, *options) as job:
        assert job.launch(ranks).finish() == [0], job.output
        return job.finals(), job.losses()


def assert_same(actual, expected, where="the state"):
    """Bit for bit, through any nesting."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)), where)
    else:
        same = torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected
        assert same, where
