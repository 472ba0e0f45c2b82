"""The stock trainers, against their runs with DDP and through faults. The soak has more faults."""

import contextlib
import functools
import random

import pytest
import torch

from tests.support import trainers
from tests.support.processes import DEADLINE, daemon, eventually, started
from tests.support.trainer_cases import STEPS

RECOVERING = ["trainer", "sft", "lightning", "accelerate", "gan", "muon"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Returns a function that gives the folder of a case's run. The level None is DDP's."""

    @functools.cache
    def folder_of(case, level="os_g", **options):
        folder = tmp_path_factory.mktemp(case)
        trainers.finish(folder, case, level=level, **options)
        return folder

    with trainers.warm_starts():
        yield folder_of


@pytest.mark.parametrize(
    ("case", "level"),
    [
        *((case, "os_g") for case in ("trainer", "sft", "lightning", "accelerate", "gan")),
        *((case, "p_g_os") for case in ("dpo", "grpo", "lightning")),
    ],
)
def test_it_follows_its_run_with_ddp(undisturbed, case, level):
    ours, stock = (trainers.finals(undisturbed(case, own), case) for own in (level, None))
    assert len(ours) == 2
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mode", ["daemon", "embedded"])
@pytest.mark.parametrize("case", RECOVERING)
def test_a_kill_changes_no_bit(undisturbed, tmp_path, case, mode):
    reference, draw = undisturbed(case), random.Random(case + mode)
    step, calls = draw.randrange(4, STEPS - 2), draw.randrange(trainers.CALLS[case])
    faults = [("kill", step, draw.randrange(2), calls)]
    trainers.finish(tmp_path, case, "--mode", mode, faults=faults)
    trainers.assert_undisturbed(tmp_path, reference, case, len(faults))


@pytest.mark.parametrize("case", ["trainer", "lightning"])
def test_a_preempted_job_goes_on_as_its_framework_resumes(undisturbed, tmp_path, case):
    reference, faults = undisturbed(case, workers=1), [("stop", 7, 1, 5000)]
    trainers.finish_through_stops(tmp_path, case, "--grace", 1, faults=faults, workers=1)
    trainers.assert_undisturbed(tmp_path, reference, case, len(faults))


def test_a_rank_that_hangs_and_a_lost_worker_change_no_bit(undisturbed, tmp_path):
    reference, faults = undisturbed("sft"), [("hang", 2, 1, 5000), ("worker", 6, 0, 5000)]
    trainers.finish(tmp_path, "sft", "--timeout", 5, "--replicas", 1, faults=faults)
    trainers.assert_undisturbed(tmp_path, reference, "sft", len(faults))


@pytest.mark.parametrize("case", ["trainer", "lightning"])
def test_a_lost_node_is_replaced_and_changes_no_bit(undisturbed, tmp_path, case):
    reference, faults = undisturbed(case), [("hang", 5, 1, 100)]
    flags = "--listen", "127.0.0.1:0", "--state", tmp_path / "db", "--lease", 3
    with daemon("shardkeep-coordinator", *flags) as coordinator, contextlib.ExitStack() as nodes:

        def start(rank):
            flags = "--nnodes", 2, "--node-rank", rank, "--job", "nodes", "--replicas", 1
            flags += "--coordinator", coordinator.address, "--lease", 3
            command = trainers.command_for(tmp_path, case, *flags, faults=faults, ranks=1)
            return nodes.enter_context(started(command, cwd=tmp_path))

        first, lost = start(0), start(1)
        eventually((tmp_path / case / "struck-0").exists)
        lost.kill()
        assert [node.wait(DEADLINE) for node in (start(1), first)] == [0, 0]
    trainers.assert_undisturbed(tmp_path, reference, case, len(faults))


def test_a_kill_between_two_uses_of_one_generation_changes_no_bit(undisturbed, tmp_path):
    reference, faults = undisturbed("grpo", "p_g_os"), [("kill", 5, 1, 100)]
    trainers.finish(tmp_path, "grpo", level="p_g_os", faults=faults)
    trainers.assert_undisturbed(tmp_path, reference, "grpo", len(faults))


@pytest.mark.parametrize("kind", ["kill", "stop"])
def test_a_fault_in_a_second_training_leaves_the_first_as_it_was(undisturbed, tmp_path, kind):
    reference, faults = undisturbed("phases"), [(kind, 7, 1, 0)]
    trainers.finish_through_stops(tmp_path, "phases", "--grace", 1, faults=faults)
    trainers.assert_undisturbed(tmp_path, reference, "phases", len(faults))


def test_an_average_of_the_weights_outlives_faults_in_fit_and_after_it(undisturbed, tmp_path):
    reference = undisturbed("averaging")
    faults = [("stop", 2, 1, 0), ("kill", 6, 1, 0), ("kill", STEPS, 0, 0)]
    trainers.finish_through_stops(tmp_path, "averaging", "--grace", 1, faults=faults)
    trainers.assert_undisturbed(tmp_path, reference, "averaging", len(faults))


def test_the_command_that_resumes_also_makes_the_first_start(tmp_path):
    assert "so training begins anew" in trainers.finish(tmp_path, "trainer", resume=True)


def test_a_resume_takes_the_latest_stop_and_not_the_furthest(undisturbed, tmp_path):
    faults = [("stop", 2, 1, 0), ("stop", 1, 1, 0)]
    for count in (1, 2):
        assert trainers.launch(tmp_path, "trainer", "--grace", 1, faults=faults[:count])[0] == 143
    assert "resuming at step 1 " in trainers.finish(tmp_path, "trainer", resume=True)
