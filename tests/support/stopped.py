"""Checks what a job has saved when it stopped."""

import functools
import re
import tempfile
from pathlib import Path

import safetensors.torch

from tests.support.kept import KeptJob, assert_same


def shards_in(folder):
    """Returns all that a checkpoint holds of the weights and the optimizer's state."""
    files = [safetensors.torch.load_file(path) for path in sorted(folder.glob("shard-*"))]
    return [{key: value for key, value in file.items() if key != "tracked"} for file in files]


@functools.cache
def undisturbed_shards(steps):
    with tempfile.TemporaryDirectory() as folder:
        with KeptJob(folder, "--steps", steps, "--checkpoint-every", 100) as job:
            assert job.launch(2).finish() == [0], job.output
        return shards_in(*Path(folder).glob("ckpt/step-*"))


def assert_saved(output, steps):
    """The job has said where its state is, and that has the bits of an undisturbed job's."""
    said = re.search(r"after (\d+) steps is saved in (\S+)\. To resume, ", output)
    assert said, output
    assert int(said[1]) == steps
    assert_same(shards_in(Path(said[2])), undisturbed_shards(steps))
