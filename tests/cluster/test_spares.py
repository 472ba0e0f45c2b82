"""`shardkeep run --spares`, with a library that says which process has imported it, and when."""

import json

import pytest

from tests.support.processes import run

LIBRARY = """
import os, pathlib
SETTING = os.environ.get(os.environ["READ"])
IS_SPARE = "SHARDKEEP_SPARE" in os.environ
if IS_SPARE:
    pathlib.Path(f"spare-{os.getpid()}").touch()
"""
SCRIPT = """
import json, os, pathlib, signal, sys, time
import library, helper
import shardkeep.torch as sk, torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sk.group_sharded_parallel(model, optimizer, "os")
job, killed = sk.init(), pathlib.Path("killed")
for step in optimizer.steps(4):
    if (step, job.rank) == (2, 1) and not killed.exists():
        while len(list(pathlib.Path().glob("spare-*"))) < int(os.environ["SPARES"]):
            time.sleep(0.02)
        killed.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    model(torch.ones(2)).backward()
    optimizer.step()
    optimizer.zero_grad()
is_right = library.SETTING == os.environ[os.environ["READ"]]
seen = __name__, sys.argv[1:], library.IS_SPARE, is_right, helper.IS_SPARE
pathlib.Path(f"seen-{job.rank}").write_text(json.dumps(seen))
"""


def seen_by_the_replacement(folder, variable, spares):
    (packages := folder / "site-packages").mkdir()
    (packages / "library.py").write_text(LIBRARY)
    (folder / "helper.py").write_text(LIBRARY)
    (folder / "train.py").write_text(SCRIPT)
    command = "shardkeep", "run", "-n", 2, "--spares", spares, "train.py", "an argument"
    variables = {"PYTHONPATH": packages, "READ": variable, "SPARES": str(spares)}
    result = run(*command, prefix=("env", "-C", folder), **variables)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "seen-1").read_text())


@pytest.mark.parametrize(("variable", "used"), [("WORLD_SIZE", True), ("MASTER_PORT", False)])
def test_a_spare_takes_over_unless_its_imports_would_differ(tmp_path, variable, used):
    seen = seen_by_the_replacement(tmp_path, variable, spares=1)
    assert seen == ["__main__", ["an argument"], used, True, False]


def test_each_rank_has_a_spare_of_its_own_if_there_are_enough(tmp_path):
    assert seen_by_the_replacement(tmp_path, "RANK", spares=2)[2:4] == [True, True]


def test_spares_need_a_python_script():
    result = run("shardkeep", "run", "--spares", 1, "/bin/true")
    assert result.returncode != 0
    assert "--spares" in result.stderr
