"""Runs trainer_script.py under `shardkeep run`, and compares what comes of it."""

import itertools
import json
import subprocess
from pathlib import Path

import torch

from tests.support.kept import assert_same
from tests.support.processes import DEADLINE, ROOT, started, words

# A step of each case makes fewer calls of functions than this, but not far fewer.
CALLS_IN_A_STEP = {
    "trainer": 30_000, "sft": 30_000, "dpo": 30_000, "grpo": 30_000, "lightning": 20_000,
    "accelerate": 8_000, "gan": 15_000, "muon": 10_000,
}  # fmt: skip


def launch(folder, cases, *flags, level="os_g", faults=(), ranks=2, **options):
    """Returns the exit code, and what was written to the standard error."""
    options = json.dumps({"level": level, "faults": faults, **options})
    script = ROOT / "tests/support/trainer_script.py", folder, cases, options
    command = words("shardkeep", "run", "-n", ranks, *flags, *script)
    path = Path(folder, "errors")
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path(folder, "cache"))}
    with (
        path.open("w") as errors,
        started(
            command, variables, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors
        ) as process,
    ):
        Path(folder, "launcher").write_text(str(process.pid))
        return process.wait(3 * DEADLINE), path.read_text()


def finish(folder, cases, *flags, **options):
    code, errors = launch(folder, cases, *flags, **options)
    assert code == 0, errors
    return errors


def finals(folder, case):
    return [torch.load(path) for path in sorted(Path(folder, case).glob("final-*.pt"))]


def entries(folder, case):
    return [json.loads(line) for line in Path(folder, case, "log").read_text().splitlines()]


def reports(folder, case):
    return [entry for entry in entries(folder, case) if entry[0] != "began"]


def assert_undisturbed(folder, reference, case, faults):
    """The result and all reports are the reference's, and no fault has cost two steps."""
    assert len(list(Path(folder, case).glob("struck-*"))) == faults
    assert_same(finals(folder, case), finals(reference, case))
    assert reports(folder, case) == reports(reference, case)
    steps = [entry[1] for entry in entries(folder, case) if entry[0] == "began"]
    strides = [after - before for before, after in itertools.pairwise(steps)]
    assert set(strides) <= {0, 1}, steps
    assert strides.count(0) <= faults, steps
