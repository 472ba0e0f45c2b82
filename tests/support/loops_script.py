"""An ordinary script, for any launcher and device: runs the basic loops against one process."""

import tests.support.warm  # noqa: F401

# isort: split
import os

import torch

import shardkeep.torch as sk
from tests.support.loops import LOOPS, two_models
from tests.support.runs import LEVELS, run_sharded, run_unsharded

job = sk.init()
torch.set_default_device(job.device)
cases = [(loop, level) for loop in LOOPS for level in LEVELS] + [(two_models, "os_g")]
for index, (loop, level) in enumerate(cases):
    options = {"broadcast_groups": 1 + (index % 4 == 1), "offload": index % 5 == 1}
    torch.testing.assert_close(
        run_sharded(job, loop, level, **options),
        run_unsharded(loop, job.world_size),
        rtol=1e-4,
        atol=1e-6,
        msg=lambda text, case=(loop.__name__, level): f"{case}: {text}",
    )
os.write(1, f"rank {job.rank} of {job.world_size} agrees on {job.device.type}\n".encode())
