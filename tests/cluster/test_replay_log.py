"""A restarted trainer gets the results of its script's earlier collectives, however large."""

from tests.support.processes import run

SCRIPT = """
import tests.support.warm
import os, signal, sys
from pathlib import Path
import torch
import shardkeep.torch as sk

job = sk.init()
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sk.group_sharded_parallel(model, optimizer, "os_g")
killed = Path(__file__).with_name("killed")
for number in range(6):
    # What a restarted trainer passes is ignored, since it gets the first answers.
    parts = job.all_gather(bytes([number + job.rank + 100 * killed.exists()]) * 7_000_000)
    assert parts == [bytes([number + rank]) * 7_000_000 for rank in range(2)]
for step in optimizer.steps(3):
    if step == 1 and job.rank == 1 and not killed.exists():
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_results_beyond_the_memory_are_replayed_from_a_file(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run("shardkeep", "run", "-n", 2, tmp_path / "train.py")
    assert result.returncode == 0, result.stderr
    assert "goes on at step 1" in result.stderr
