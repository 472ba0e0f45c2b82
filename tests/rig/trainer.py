"""One trainer on the rig, which runs the tests' functions as a `Cluster`'s trainers do."""

import contextlib
import socket
import tempfile
from multiprocessing.connection import Connection
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from shardkeep import _native
from tests.support.cluster import Cluster
from tests.support.processes import DEADLINE, ROOT, started, words
from tests.support.runs import Unsharded, run_sharded


class Rig(Cluster):
    """`variables` go into its environment."""

    def __init__(self, **variables):
        contextlib.ExitStack.__init__(self)
        self.ranks, self.healthy = 1, True
        variables = {"SHARDKEEP_TIMEOUT": "30"} | variables
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self)
            address = f"{self.enter_context(tempfile.TemporaryDirectory())}/agent"
            listener = self.enter_context(socket.create_server(address, family=socket.AF_UNIX))
            listener.settimeout(DEADLINE)
            command = words("python", ROOT / "tests/rig/agent.py", address)
            self.launchers = [self.enter_context(started(command, variables))]
            self._trainers = {0: self.enter_context(Connection(listener.accept()[0].detach()))}
            assert self._trainers[0].poll(DEADLINE), "the trainer does not start"
            self._trainers[0].recv()
            on_failure.pop_all()


@contextlib.contextmanager
def shared_rig(**variables):
    """Yields a function that returns a running rig, which is a new one after a failure."""
    rigs = []

    def get():
        if rigs and not rigs[0].healthy:
            rigs.pop().close()
        rigs[:] = rigs or [Rig(**variables)]
        return rigs[0]

    yield get
    for rig in rigs:
        with rig:
            assert not rig.healthy or rig.finish() == [0]


def run_on_device(job, loop, level, slow_to_confirm=False, **options):
    """The rig draws the CPU's random numbers, so the loop starts from the same weights.

    With `slow_to_confirm`, a broadcast counts as confirmed only once the host has waited for that.
    """
    never = mock.patch.object(_native.Model, "weights_are_whole", return_value=False)
    with torch.device(job.device), never if slow_to_confirm else contextlib.nullcontext():
        result = run_sharded(job, loop, level, **options)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), result)


def run_on_cpu(loop):
    """With one thread, as the rig has, since the order of a kernel's sums follows the threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        torch.manual_seed(0)
        return loop(Unsharded(1))
    finally:
        torch.set_num_threads(threads)


def assert_follows_the_cpu(rig, loop, rtol=1e-4, atol=1e-6, **options):
    (actual,) = rig.run(run_on_device, loop=loop, **options)
    torch.testing.assert_close(actual, run_on_cpu(loop), rtol=rtol, atol=atol)
