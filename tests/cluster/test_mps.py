"""`shardkeep run` has MPS end a process's GPU work before it kills it. MPS is a stand-in here."""

import os
import sys

import pytest

from tests.support.processes import BIN, run

# Lists the processes that have left a file in `clients`, and notes what it is asked to terminate.
CONTROL = """
import os, signal, sys
from pathlib import Path

folder = Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"])
command, *arguments = sys.stdin.read().split()
if command == "ps":
    own = os.stat("/proc/self/ns/pid").st_ino
    print("PID    ID   SERVER   DEVICE    NAMESPACE   COMMAND")
    print(1, 0, 77, "GPU-cb12", own, "somebody else's")
    for client in (folder / "clients").iterdir():
        if Path("/proc", client.name).exists():
            print(client.name, 0, 77, "GPU-cb12", os.environ.get("NAMESPACE", own), "python")
    sys.exit()
state = Path("/proc", arguments[1], "stat").read_text().rpartition(")")[2].split()[0]
with open(folder / "asked", "a") as asked:
    print(command, *arguments, "dead" if state == "Z" else "alive", file=asked)
(folder / "clients" / arguments[1]).unlink()
if os.environ.get("ANSWER") == "none":
    signal.pause()
print(os.environ.get("ANSWER", 0))
"""

PRELUDE = """
import os, signal, subprocess, sys
from pathlib import Path

def become_client(pid):
    Path(os.environ["CUDA_MPS_PIPE_DIRECTORY"], "clients", str(pid)).touch()
    print(pid, flush=True)

"""

# Rank 1 fails once rank 0 is a client, and so the launcher ends rank 0.
SURVIVOR = """
fifo = Path(sys.argv[0]).with_name("fifo")
if os.environ["RANK"] == "1":
    sys.exit(int(fifo.read_text()))
become_client(os.getpid())
fifo.write_text("7")
signal.pause()
"""

ORPHAN = """
if os.environ["RANK"] == "0":
    become_client(subprocess.Popen(["sleep", "600"]).pid)
"""

# Rank 1 freezes its worker in the second step, and the launcher kills and replaces that.
FROZEN_WORKER = """
import tests.support.warm
import json, torch
import shardkeep.torch as sk

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sk.group_sharded_parallel(model, optimizer, "os_g", replicas=1)
mark = Path(sys.argv[0]).with_name("frozen")
for step in optimizer.steps(3):
    if step == 1 and sk.init().rank == 1 and not mark.exists():
        mark.touch()
        report = subprocess.check_output(["shardkeep", "status", "--json"], timeout=60)
        worker = json.loads(report)["members"][1]["worker_pid"]
        become_client(worker)
        os.kill(worker, signal.SIGSTOP)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def launch(tmp_path):
    """Returns a function that runs a script, and gives the result and what MPS was asked."""
    control = tmp_path / "nvidia-cuda-mps-control"
    control.write_text(f"#!{sys.executable} -S{CONTROL}")
    control.chmod(0o755)
    (tmp_path / "clients").mkdir()
    (tmp_path / "control").touch()
    (tmp_path / "asked").touch()
    os.mkfifo(tmp_path / "fifo")

    def launch(source, *flags, **variables):
        script = tmp_path / "script.py"
        script.write_text(PRELUDE + source)
        variables |= {
            "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path),
            "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}",
        }
        result = run("shardkeep", "run", "-n", 2, "--grace", 0, *flags, script, **variables)
        return result, (tmp_path / "asked").read_text().splitlines()

    return launch


@pytest.mark.parametrize(("source", "code"), [(SURVIVOR, 7), (ORPHAN, 0)], ids=["trainer", "child"])
def test_a_client_is_terminated_before_it_is_killed_at_the_end(launch, source, code):
    result, asked = launch(source)
    assert result.returncode == code, result.stderr
    assert asked == [f"terminate_client 77 {int(result.stdout)} alive"]
    assert "MPS" not in result.stderr


def test_a_frozen_worker_is_terminated_before_it_is_replaced(launch):
    result, asked = launch(FROZEN_WORKER, "--lease", 4)
    assert result.returncode == 0, result.stderr
    assert asked == [f"terminate_client 77 {int(result.stdout)} alive"]


def test_nothing_is_asked_where_mps_is_off(launch, tmp_path):
    (tmp_path / "control").unlink()
    result, asked = launch(SURVIVOR)
    assert (result.returncode, asked) == (7, [])


def test_a_client_of_the_same_number_in_another_container_is_left_alone(launch):
    result, asked = launch(SURVIVOR, NAMESPACE="12345")
    assert (result.returncode, asked) == (7, [])


@pytest.mark.parametrize(("answer", "text"), [("201", 'answered "201"'), ("none", "no answer")])
def test_the_job_ends_and_says_so_if_mps_fails(launch, answer, text):
    result, _ = launch(SURVIVOR, ANSWER=answer)
    assert result.returncode == 7
    assert text in result.stderr
    assert "restart MPS" in result.stderr
