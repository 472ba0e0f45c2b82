"""Processes that die, freeze or leave in the middle of training."""

import os
import signal
import time

import pytest
import torch

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.models import mlp, train, weights, wrapped
from tests.support.processes import daemon, eventually
from tests.support.runs import Sharded, assert_identical, run_unsharded

LEASE = 4
kept = {}  # On each trainer, between a test's calls.


def begin(job, level="os_g"):
    torch.manual_seed(0)
    run = Sharded(job.rank, {"level": level, "buffer_max_size": 256, "segment_size": 0})
    kept["training"] = run, *wrapped(run, mlp())
    train(*kept["training"], range(2))


def go_on(job, steps):
    train(*kept["training"], steps)
    return weights(kept["training"][1])


def strike_in_backward(job, pid, signal_number):
    if job.rank == 1:
        kept["training"][1][0].weight.register_hook(lambda _: os.kill(pid, signal_number))
    go_on(job, range(2, 4))


@pytest.mark.parametrize(
    ("victim", "signal_number", "transport", "level"),
    [
        ("trainer", signal.SIGKILL, "shm", "os_g"),
        ("trainer", signal.SIGSTOP, "gloo", "os_g"),
        ("worker", signal.SIGKILL, "shm", "os_g"),
        ("worker", signal.SIGKILL, "gloo", "os_g"),
        ("worker", signal.SIGSTOP, "shm", "os_g"),
        ("worker", signal.SIGSTOP, "gloo", "os_g"),
        ("trainer", signal.SIGKILL, "gloo", "p_g_os"),
        ("worker", signal.SIGKILL, "shm", "p_g_os"),
        ("worker", signal.SIGSTOP, "gloo", "p_g_os"),
    ],
)
def test_every_rank_is_told_who_is_dead_or_frozen(victim, signal_number, transport, level, capfd):
    with Cluster(3, "--transport", transport, "--lease", LEASE) as cluster:
        cluster.run(begin, level=level)
        pid = cluster.status()["members"][1][f"{victim}_pid"]
        start = time.monotonic()
        outcomes = cluster.attempt(
            strike_in_backward,
            answering=[0, 2] if victim == "trainer" else [0, 1, 2],
            pid=pid,
            signal_number=signal_number,
        )
        # The other deadline is of half an hour. The margin is for a machine under load.
        assert time.monotonic() - start < 2 * LEASE
        assert_all_fail(outcomes, sk.StepAborted, f"rank 1's {victim}")
        assert cluster.finish() != [0]
    assert f"shardkeep: rank 1's {victim}" in capfd.readouterr().err


def state(job):
    _, model, optimizer = kept["training"]
    return weights(model), optimizer.state_dict()["state"]


@pytest.mark.parametrize(("ranks", "transport"), [(2, "shm"), (3, "gloo")])
def test_a_rank_that_runs_out_of_batches_is_named_and_all_can_be_saved(ranks, transport, level):
    others = [rank for rank in range(ranks) if rank != 1]
    with Cluster(ranks, "--transport", transport) as cluster:
        cluster.run(begin, level=level)
        expected = cluster.run(state)[0]
        cluster.dismiss(1)
        outcomes = cluster.attempt(go_on, answering=others, steps=range(2, 4))
        assert_all_fail(outcomes, sk.StepAborted, "rank 1's trainer")
        assert_identical(cluster.attempt(state, answering=others), [expected] * len(others))


def wait_for_rank_zero(job):
    if job.rank == 0:
        go_on(job, [2])


def test_a_rank_that_lives_but_never_comes_is_named_at_the_timeout():
    with Cluster(2, "--timeout", 5) as cluster:
        cluster.run(begin)
        outcomes = cluster.attempt(wait_for_rank_zero)
        assert_all_fail(outcomes[:1], sk.StepAborted, "gave up waiting for rank 1")


def six_steps(run):
    model, optimizer = wrapped(run, mlp())
    train(run, model, optimizer, range(6))
    return weights(model)


def without_progress(jobs):
    """Heartbeats bring the progress, which the coordinator does not store."""
    blank = dict.fromkeys(("step", "waiting_seconds", "awaited_seconds"))
    return [job | {"members": [member | blank for member in job["members"]]} for job in jobs]


def test_training_outlasts_the_coordinator_which_comes_back_with_its_state(tmp_path):
    state = ("--state", tmp_path / "state.db")
    with (
        daemon("shardkeep-coordinator", "--listen", "127.0.0.1:0", *state) as first,
        Cluster(2, "--coordinator", first.address) as cluster,
    ):
        cluster.run(begin)
        before = cluster.status()
        first.kill()
        first.wait()
        cluster.run(go_on, steps=range(2, 4))
        with daemon("shardkeep-coordinator", "--listen", first.address, *state):
            stored = [job | {"events": []} for job in before["jobs"]]
            assert without_progress(cluster.status()["jobs"]) == without_progress(stored)
            for result in cluster.run(go_on, steps=range(4, 6)):
                torch.testing.assert_close(result, run_unsharded(six_steps, 2))
            cluster.run(begin)
            assert cluster.finish() == [0]
            eventually(lambda: {m["state"] for m in cluster.status()["members"]} == {"stopped"})
