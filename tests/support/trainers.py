"""Runs trainer_script.py under `shardkeep run`, and compares what comes of it."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.support.kept import assert_same
from tests.support.processes import DEADLINE, ROOT, started, words
from tests.support.zygote import zygote

# Two steps of each case, with an evaluation and a save, make about so many calls of functions.
CALLS = {
    "trainer": 160_000, "sft": 230_000, "dpo": 320_000, "grpo": 300_000, "lightning": 150_000,
    "accelerate": 36_000, "gan": 28_000, "muon": 18_000,
}  # fmt: skip
LIBRARIES = (
    "lightning.pytorch", "transformers.models.gpt2.modeling_gpt2", "transformers.trainer",
    "trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer", "trl.trainer.sft_trainer",
)  # fmt: skip


@contextlib.contextmanager
def warm_starts():
    """Scripts start with the frameworks imported, and those stay off the network."""
    with tempfile.TemporaryDirectory() as cache:
        variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": cache, "TOKENIZERS_PARALLELISM": "false"}
        with mock.patch.dict(os.environ, variables), zygote(*LIBRARIES):
            yield


def command_for(folder, cases, *flags, level="os_g", faults=(), ranks=2, **options):
    options = json.dumps({"level": level, "faults": faults, **options})
    script = ROOT / "tests/support/trainer_script.py", folder, cases, options
    return words("shardkeep", "run", "-n", ranks, *flags, *script)


def launch(folder, cases, *flags, **options):
    """Returns the exit code, and what was written to the standard error."""
    command = command_for(folder, cases, *flags, **options)
    path = Path(folder, "errors")
    with (
        path.open("w") as errors,
        started(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors) as process,
    ):
        Path(folder, "launcher").write_text(str(process.pid))
        return process.wait(3 * DEADLINE), path.read_text()


def finish(folder, cases, *flags, **options):
    code, errors = launch(folder, cases, *flags, **options)
    assert code == 0, errors
    return errors


def finish_through_stops(folder, case, *flags, faults, **options):
    """Starts the job again after each stop, as a scheduler would."""
    resume = False
    for _ in (fault for fault in faults if fault[0] == "stop"):
        code, errors = launch(folder, case, *flags, faults=faults, resume=resume, **options)
        assert code == 128 + signal.SIGTERM, errors
        resume = True
    return finish(folder, case, *flags, faults=faults, resume=resume, **options)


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
