"""Faults in loops that read weights, evaluate, break, or come in epochs."""

import functools
import re
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support.kept import assert_same
from tests.support.processes import ROOT, run


def launch(folder, *arguments, flags=()):
    script = (ROOT / "tests/support/struck_script.py", folder, *arguments)
    command = ("shardkeep", "run", "-n", 2, "--replicas", 1, "--grace", 1, *flags, *script)
    return run(*command, prefix=("env", "-C", folder))


def finals(folder, *arguments, flags=()):
    result = launch(folder, *arguments, flags=flags)
    assert result.returncode == 0, result.stderr
    return [torch.load(Path(folder, f"final-{rank}.pt")) for rank in range(2)], result.stderr


@functools.cache
def undisturbed(loop):
    with tempfile.TemporaryDirectory() as folder:
        return finals(folder, loop)[0]


@pytest.mark.parametrize(
    ("arguments", "restarted"),
    [
        (("late_reader", "read 4", 0), {"0"}),
        (("late_reader", "step 4", 0, "worker"), {"1"}),
        (("averaging", "average 4"), {"1"}),
        (("evaluations", "evaluation 3"), {"1"}),
        (("clamping", "clamp 3"), {"1"}),
        (("aliases", "step 5"), {"1"}),
        (("leaving", "step 5"), {"0", "1"}),
    ],
    ids=lambda value: "-".join(map(str, sorted(value) if isinstance(value, set) else value)),
)
def test_it_ends_as_if_undisturbed(tmp_path, arguments, restarted):
    actual, output = finals(tmp_path, *arguments)
    assert set(re.findall(r"rank (\d) of 2 goes on", output)) == restarted, output
    assert_same(actual, undisturbed(arguments[0]))


def test_a_rank_that_waits_for_a_reader_does_not_hold_it_up(tmp_path):
    """Else every step would take a lease, and the run would pass its deadline."""
    first, second = finals(tmp_path, "one_reader", flags=("--lease", 60))[0]
    assert_same(first, second)


@pytest.mark.parametrize("loop", ["epochs", "epochs_with_saves"])
def test_a_resume_does_not_repeat_what_stands_between_earlier_loops(tmp_path, loop):
    assert launch(tmp_path, loop, "step 10", 1, "job").returncode == 3
    actual, output = finals(tmp_path, loop)
    assert output.count("resuming at step") == 1
    assert_same(actual, undisturbed(loop))
