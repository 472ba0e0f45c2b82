"""`shardkeep run` and `shardkeep status`."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.support.processes import DEADLINE, eventually, run, started, status, taken_port, words


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "a script.py"
        path.write_text(f"import json, os, signal, subprocess, sys\n{source}\n")
        return path

    return write


def test_trainers_get_their_variables_and_their_very_arguments(script):
    path = script("os.write(1, json.dumps([sys.argv[1:], dict(os.environ)]).encode() + b'\\n')")
    arguments = ["-n", "7", "--help", "[1,2]", "", "a b", "--", "status", "--job=x", "--version"]
    result = run("shardkeep", "run", "-n", 2, "--job", "named", path, *arguments)
    assert result.returncode == 0, result.stderr
    seen = sorted(map(json.loads, result.stdout.splitlines()), key=lambda pair: pair[1]["RANK"])
    assert len(seen) == 2
    for rank, (got, variables) in enumerate(seen):
        assert got == arguments
        for name in ("RANK", "LOCAL_RANK", "PADDLE_TRAINER_ID"):
            assert variables[name] == str(rank)
        for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "PADDLE_TRAINERS_NUM"):
            assert variables[name] == "2"
        assert variables["SHARDKEEP_JOB"] == "named"
        assert variables["MASTER_PORT"] == seen[0][1]["MASTER_PORT"]


def test_the_master_port_stays_reserved_for_a_server(script):
    path = script("""
import errno, socket
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
try:
    socket.socket().bind(master)
except OSError as error:
    print(errno.errorcode[error.errno])
with socket.create_server(master), socket.create_connection(master, 60):
    print("served")
""")
    result = run("shardkeep", "run", "-n", 1, path)
    assert result.stdout.split() == ["EADDRINUSE", "served"], result.stderr


@pytest.mark.parametrize(
    ("action", "code", "text"),
    [
        ("sys.exit(7)", 7, "rank 1's trainer"),
        ("1 / 0", 1, "ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1's trainer"),
    ],
)
def test_a_trainers_failure_reaches_the_user_and_ends_the_others(script, action, code, text):
    path = script(f"{action} if os.environ['RANK'] == '1' else signal.pause()")
    result = run("shardkeep", "run", "-n", 2, "--grace", 0, path)
    assert result.returncode == code
    assert text in result.stderr


STUBBORN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "600"], start_new_session=True)
os.write(1, f"{os.environ['SHARDKEEP_COORDINATOR']} {os.environ['SHARDKEEP_WORKER']}\\n".encode())
signal.pause()
"""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("target", "signal_number"),
    [
        ("launcher", signal.SIGTERM),
        ("launcher", signal.SIGKILL),
        ("group", signal.SIGKILL),
        ("supervisor", signal.SIGKILL),
    ],
)
def test_nothing_is_left_behind(script, target, signal_number):
    command = words("shardkeep", "run", "-n", 2, "--grace", 0, script(STUBBORN))
    with started(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as launcher:
        for _ in range(2):
            coordinator, worker = launcher.stdout.readline().split()
        family = psutil.Process(launcher.pid).children(recursive=True)
        report = status(coordinator)
        daemons = {report["coordinator"]["pid"], *(m["worker_pid"] for m in report["members"])}
        assert daemons < {process.pid for process in family}
        assert len(family) == 8

        pids = {"launcher": launcher.pid, "group": -launcher.pid, "supervisor": family[0].pid}
        os.kill(pids[target], signal_number)
        assert launcher.wait(DEADLINE) != 0
        eventually(lambda: all(map(is_gone, family)))
        assert not os.path.exists(os.path.dirname(worker.removeprefix("unix:")))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["-n", "0", "true"], "--nproc"),
        (["--nprocs", "2", "true"], "not expected: --nprocs"),
        ([], "SCRIPT ARGS... is required"),
        (["--lease", "nan", "true"], "must be a number"),
        (["missing.py"], "there is no such file"),
        (["--transport", "pigeon", "true"], "--transport"),
        (["--nnodes", "2", "true"], "the same --coordinator and --job"),
        (["--coordinator", "nowhere", "true"], "HOST:PORT"),
    ],
)
def test_a_wrong_command_line_is_explained(arguments, text):
    result = run("shardkeep", "run", *arguments)
    assert result.returncode in (1, 2)
    assert text in result.stderr


@pytest.mark.parametrize("command", [["status"], ["run", "true"]])
def test_an_unreachable_coordinator_is_named(command):
    with taken_port(listening=False) as address:
        result = run("shardkeep", *command, SHARDKEEP_COORDINATOR=address)
    assert result.returncode == 1
    assert f"cannot reach the coordinator at {address}" in result.stderr
