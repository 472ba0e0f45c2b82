"""A job under `shardkeep run`, whose trainers run the tests' functions."""

import collections
import contextlib
import os
import socket
import tempfile
from multiprocessing.connection import Connection

from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import DEADLINE, ROOT, fetch, started, status, words

Failure = collections.namedtuple("Failure", "kind message traceback")


def _variable(job, name):
    return os.environ[name]


class Cluster(contextlib.ExitStack):
    """`nodes` has, for each `shardkeep run`, the words that go before it and its own flags."""

    def __init__(self, ranks, *flags, variables=None, nodes=(((), ()),)):
        super().__init__()
        self.ranks = ranks
        self.healthy = True
        self.trainer_pids = {}
        self._trainers = {}
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            address = f"{self.enter_context(tempfile.TemporaryDirectory())}/agents"
            listener = self.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            listener.settimeout(DEADLINE)
            agent = (ROOT / "tests/support/agent.py", address)
            self.launchers = []
            for prefix, own in nodes:
                command = words("shardkeep", "run", "-n", ranks // len(nodes), *flags, *own, *agent)
                self.launchers.append(self.enter_context(started([*prefix, *command], variables)))
            for _ in range(ranks):
                trainer = self.enter_context(Connection(listener.accept()[0].detach()))
                rank, self.trainer_pids[rank] = trainer.recv()
                self._trainers[rank] = trainer
            self.coordinator = self.run(_variable, name="SHARDKEEP_COORDINATOR")[0]
            on_failure.pop_all()

    def attempt(self, function, answering=None, **arguments):
        """Calls `function(job, **arguments)` on every rank.

        Returns the results of the ranks that are `answering`. An exception comes back as a Failure.
        """
        self.healthy = False
        for trainer in self._trainers.values():
            trainer.send((function, arguments))
        outcomes = []
        for rank in range(self.ranks) if answering is None else answering:
            assert self._trainers[rank].poll(DEADLINE), f"rank {rank} hangs, after {outcomes}"
            outcomes.append(self._trainers[rank].recv())
        self.healthy = answering is None
        return outcomes

    def run(self, function, **arguments):
        """The same, where no rank may fail."""
        outcomes = self.attempt(function, **arguments)
        failures = {rank: o for rank, o in enumerate(outcomes) if isinstance(o, Failure)}
        if failures:
            self.healthy = False
            ranks = {failure.traceback: rank for rank, failure in failures.items()}
            raise AssertionError("".join(f"rank {r} failed:\n{text}" for text, r in ranks.items()))
        return outcomes

    def dismiss(self, rank):
        """Lets a trainer's script end in the ordinary way."""
        if trainer := self._trainers.pop(rank, None):
            trainer.send(None)

    def finish(self):
        """Lets the trainers end, and returns the exit code of each launcher."""
        for rank in range(self.ranks):
            with contextlib.suppress(OSError):
                self.dismiss(rank)
        return [launcher.wait(DEADLINE) for launcher in self.launchers]

    def status(self):
        return status(self.coordinator)

    def metrics(self, rank):
        """Returns a worker's samples by name, or by name and label values."""
        address = self.status()["members"][rank]["metrics_address"]
        return {
            (sample.name, *sample.labels.values()) if sample.labels else sample.name: sample.value
            for family in text_string_to_metric_families(fetch(f"{address}/metrics"))
            for sample in family.samples
        }


def assert_all_fail(outcomes, kind, text):
    for outcome in outcomes:
        assert isinstance(outcome, Failure), f"a rank returned {outcome!r}"
        assert outcome.kind is kind, outcome.traceback
        assert text in outcome.message
