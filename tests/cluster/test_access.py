"""Nobody gets into a job by accident, and nobody's connections keep its members out."""

import contextlib
import json
import os
import resource
import shutil
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest

from tests.support.processes import (
    BIN,
    DEADLINE,
    daemon,
    eventually,
    fetch,
    run,
    started,
    status,
    words,
)
from tests.support.rpc import DIRECT

ANY_PORT = ("--listen", "127.0.0.1:0")
WAITS = '#!/bin/sh\necho "$SHARDKEEP_COORDINATOR"\nexec sleep 600\n'


def program(path, text=WAITS):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def launcher(*arguments, prefix=(), **variables):
    command = [*prefix, *words("shardkeep", "run", "--grace", 0, *arguments)]
    with started(command, variables, stdout=subprocess.PIPE, text=True) as process:
        yield process


def first_line(process):
    return process.stdout.readline().strip()


def secret_files(address, base="/tmp", user=None):
    folder = Path(base, f"shardkeep-secrets-{user or os.geteuid()}")
    network = os.stat("/proc/self/ns/net").st_ino
    return list(folder.glob(f"{address.replace(':', '_')}_{network}_*"))


def code_without_a_token(address, method="Coordinator/GetStatus"):
    own_connection = ("grpc.use_local_subchannel_pool", 1)
    with grpc.insecure_channel(address, [*DIRECT, own_connection]) as channel:
        call = channel.unary_unary(f"/shardkeep.v1.{method}")
        return call.future(b"", timeout=DEADLINE).code()


@contextlib.contextmanager
def recording_coordinator(address="127.0.0.1:0"):
    """Yields its address, and the list of the tokens that it is shown."""
    shown = []

    def record(_, context):
        shown.append(dict(context.invocation_metadata()).get("authorization", " ").split(" ")[1])
        context.abort(grpc.StatusCode.NOT_FOUND, "no such job")

    methods = {"GetStatus": grpc.unary_unary_rpc_method_handler(record)}
    handler = grpc.method_handlers_generic_handler("shardkeep.v1.Coordinator", methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port(address)
    server.start()
    try:
        yield f"127.0.0.1:{port}", shown
    finally:
        server.stop(None).wait()


def test_a_run_makes_a_secret_that_its_users_commands_find(tmp_path):
    script = program(tmp_path / "train", f"#!/bin/sh\n{BIN}/shardkeep status --json\n{WAITS}")
    homeless = {"HOME": "/nowhere", "XDG_RUNTIME_DIR": "/nowhere"}
    with launcher(script, TMPDIR=str(tmp_path), **homeless) as job:
        lines = iter(job.stdout.readline, "")
        inside = ""
        while not (address := next(lines).strip()).startswith("127.0.0.1:"):
            inside += address
        report = status(address.replace("127.0.0.1", "localhost"))
        assert json.loads(inside)["coordinator"]["pid"] == report["coordinator"]["pid"]
        refused = grpc.StatusCode.UNAUTHENTICATED
        assert code_without_a_token(address) == refused
        assert code_without_a_token(report["members"][0]["peer_address"], "Peer/Inspect") == refused
        trace = run("shardkeep", "trace", "-o", tmp_path / "trace", "--coordinator", address)
        assert "token" not in trace.stderr
        (file,) = secret_files(address)
        assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
        job.terminate()
        job.wait(DEADLINE)
        assert not file.exists()


def test_insecure_makes_no_secret(tmp_path):
    with launcher("--insecure", program(tmp_path / "train")) as job:
        assert code_without_a_token(first_line(job)) == grpc.StatusCode.OK


def test_the_secret_of_a_killed_job_is_shown_to_nobody_and_is_removed(tmp_path):
    with launcher(program(tmp_path / "train")) as job:
        address = first_line(job)
        (file,) = secret_files(address)
        psutil.Process(job.pid).children()[0].kill()
        job.wait(DEADLINE)
    with recording_coordinator(address) as (_, shown):
        run("shardkeep", "status", "--coordinator", address)
    assert shown == [""]
    assert run("shardkeep", "run", "true").returncode == 0
    assert not file.exists()


def test_a_directory_that_is_not_private_is_passed_over(tmp_path):
    user = 2**30 + os.getpid()  # Its directories are this test's alone.
    prefix = ("unshare", f"--map-user={user}")
    if run("shardkeep", "--version", prefix=prefix).returncode != 0:
        pytest.skip("there are no user namespaces")
    public = Path(f"/tmp/shardkeep-secrets-{user}")
    public.mkdir()
    try:
        public.chmod(0o755)
        with launcher(program(tmp_path / "train"), prefix=prefix) as job:
            address = first_line(job)
            assert (secret_files(address, user=user), list(public.iterdir())) == ([], [])
            command = ("shardkeep", "status", "--coordinator", address)
            assert run(*command, prefix=prefix).returncode == 0
            assert "only to the user who started it" in run(*command).stderr
            job.terminate()
            job.wait(DEADLINE)
        assert not Path("/dev/shm", public.name).exists()
    finally:
        shutil.rmtree(public)


EMBEDDED = """
import tests.support.warm
import psutil, signal
import shardkeep.torch as sk
sk.init()
sockets = psutil.Process().net_connections("tcp")
print(*{f"127.0.0.1:{s.raddr.port}" for s in sockets if s.raddr and s.raddr.port in
        {s.laddr.port for s in sockets if s.status == "LISTEN"}}, flush=True)
signal.signal(signal.SIGTERM, lambda *_: exit())
print(flush=True)
signal.pause()
"""


def test_embedded_mode_makes_a_secret_too(tmp_path):
    command = words("python", program(tmp_path / "train.py", EMBEDDED))
    with started(command, {"SHARDKEEP_DEVICE": "cpu"}, stdout=subprocess.PIPE, text=True) as job:
        address, _ = first_line(job), first_line(job)
        assert code_without_a_token(address) == grpc.StatusCode.UNAUTHENTICATED
        assert status(address)["job"] == "embedded"
        assert secret_files(address)
        job.terminate()
        job.wait(DEADLINE)
        assert not secret_files(address)


def test_a_command_about_one_job_sends_only_that_jobs_token():
    secret = {"SHARDKEEP_TOKEN": run("shardkeep", "token").stdout.strip()}
    token = run("shardkeep", "token", "--job", "it", **secret).stdout.strip()
    with recording_coordinator() as (address, shown):
        for command in (["status"], ["top"], ["trace"], ["drain", 0]):
            run("shardkeep", *command, "--coordinator", address, "--job", "it", **secret)
    assert shown == [token] * 4


@pytest.mark.parametrize("interpreter", [(), ("sh",)])
def test_another_script_or_other_arguments_join_only_when_told(tmp_path, interpreter):
    script, copy = ((*interpreter, program(tmp_path / host / "train.sh")) for host in "ab")
    edited = (*interpreter, program(tmp_path / "c/train.sh", WAITS + "# Edited.\n"))
    with contextlib.ExitStack() as stack:
        served = daemon("shardkeep-coordinator", *ANY_PORT, "--state", tmp_path / "db")
        address = stack.enter_context(served).address
        flags = ("--nnodes", 4, "--job", "it", "--coordinator", address)
        nodes = [stack.enter_context(launcher(*flags, *script, "--lr", 1))]
        eventually(lambda: status(address)["jobs"])
        for command, cause in [
            ((*script, "--lr", 2), "different arguments"),
            ((*script, "--lr1"), "different arguments"),
            ((*script, "--lr", 1, ""), "different arguments"),
            ((*edited, "--lr", 1), "a different script"),
        ]:
            refusal = run("shardkeep", "run", *flags, *command)
            assert refusal.returncode == 1
            assert all(text in refusal.stderr for text in (cause, "--job", "--join"))
        nodes.append(stack.enter_context(launcher(*flags, *copy, "--lr", 1)))
        nodes.append(stack.enter_context(launcher(*flags, "--join", *edited, "--lr", 2)))
        nodes.append(stack.enter_context(launcher(*flags, "--node-rank", 3, *script, "--lr", 3)))
        assert [first_line(node) for node in nodes] == [address] * 4


@pytest.fixture
def cramped(tmp_path):
    """Yields a coordinator and a worker with 256 descriptors each, and their four addresses."""
    few = ("prlimit", "--nofile=256:256")
    flags = (*ANY_PORT, "--state", tmp_path / "db", "--metrics-port", 0)
    with daemon("shardkeep-coordinator", *flags, prefix=few) as coordinator:
        place = ("--job", "it", "--rank", 0, "--world-size", 1, "--socket", tmp_path / "socket")
        flags = ("--coordinator", coordinator.address, *place)
        with daemon("shardkeep-worker", *flags, prefix=few) as worker:
            report = status(coordinator.address)
            member = report["members"][0]
            coordinator.ports = coordinator.address, report["coordinator"]["metrics_address"]
            worker.ports = member["peer_address"], member["metrics_address"]
            yield coordinator, worker


def connection_to(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), DEADLINE)


def assert_answers(coordinator, worker):
    assert status(coordinator.address)["members"][0]["state"] == "ready"
    assert code_without_a_token(worker.ports[0], "Peer/Inspect") != grpc.StatusCode.UNAVAILABLE
    assert fetch(f"{coordinator.ports[1]}/ready?from=test") == "ready\n"
    assert "shardkeep_" in fetch(f"{worker.ports[1]}/metrics")


@pytest.fixture
def admitted(cramped):
    """Yields a function that lists this process's connections, which have each made a call."""
    targets = {"Coordinator/GetStatus": cramped[0].ports[0], "Peer/Inspect": cramped[1].ports[0]}
    ports = {int(address.rsplit(":", 1)[1]) for address in targets.values()}

    def connections():
        sockets = psutil.Process().net_connections("tcp")
        return {s.laddr for s in sockets if s.status == "ESTABLISHED" and s.raddr.port in ports}

    with contextlib.ExitStack() as stack:
        for method, address in targets.items():
            channel = stack.enter_context(grpc.insecure_channel(address, DIRECT))
            channel.unary_unary(f"/shardkeep.v1.{method}").future(b"", timeout=DEADLINE).code()
        yield connections


def test_idle_connections_keep_nobody_out(cramped, admitted):
    before = admitted()
    http2 = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
    for process in cramped:
        for openings in [(b"", b""), (http2, b"GET /ready HTTP/1.1\r\n")]:
            with contextlib.ExitStack() as held:
                for address, opening in zip(process.ports, openings, strict=True):
                    for _ in range(300):
                        held.enter_context(connection_to(address)).sendall(opening)
                assert_answers(*cramped)
                assert psutil.Process(process.pid).num_fds() < 200
    assert len(before) == 2
    assert admitted() >= before


def test_a_daemon_answers_again_after_its_descriptors_have_run_out(cramped):
    coordinator, worker = cramped
    with contextlib.ExitStack() as held:
        for process in cramped:
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (8, 256))
        callers = [held.enter_context(connection_to(a)) for p in cramped for a in p.ports]
        trainer = held.enter_context(socket.socket(socket.AF_UNIX))
        trainer.connect(worker.address.removeprefix("unix:"))
        trainer.settimeout(0.2)
        with pytest.raises(TimeoutError):
            trainer.recv(1)
        for process in cramped:
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (256, 256))
        trainer.settimeout(DEADLINE)
        assert all(caller.recv(1) for caller in (trainer, *callers[::2]))  # gRPC speaks first.
    assert_answers(coordinator, worker)


def test_a_suspended_coordinator_costs_no_lease_and_leaves_no_connection(tmp_path):
    flags = (*ANY_PORT, "--state", tmp_path / "db", "--lease", 3)
    with daemon("shardkeep-coordinator", *flags) as coordinator:
        place = ("--job", "it", "--rank", 0, "--world-size", 1, "--socket", tmp_path / "socket")
        command = words("shardkeep-worker", "--coordinator", coordinator.address, *place)
        with started(command, stderr=subprocess.PIPE, text=True) as worker:
            assert any("serving at" in line for line in worker.stderr)
            psutil.Process(coordinator.pid).suspend()
            # This takes longer than the lease.
            assert run("shardkeep", "status", "--coordinator", coordinator.address).returncode == 1
            psutil.Process(coordinator.pid).resume()
            assert any("in touch with the coordinator again" in line for line in worker.stderr)
            report = run("shardkeep", "status", "--coordinator", coordinator.address).stdout
            assert ("ready" in report, "lease" in report) == (True, False)
            sockets = psutil.Process(worker.pid).net_connections
            eventually(lambda: [s.status for s in sockets("tcp")].count("ESTABLISHED") == 1)


def test_members_find_a_coordinator_whose_host_has_vanished_at_its_new_address(hosts, tmp_path):
    names, old, new = tmp_path / "hosts", "192.0.2.11", "192.0.2.12"
    mount = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', names)

    def change(verb, address):
        command = ("ip", "address", verb, f"{address}/24", "dev", "wire")
        subprocess.run([*hosts[0].prefix, *command], check=True, timeout=DEADLINE)

    @contextlib.contextmanager
    def coordinator_at(address):
        flags = ("--listen", f"{address}:7470", "--state", tmp_path / "db", "--lease", 4)
        change("add", address)
        with daemon("shardkeep-coordinator", *flags, prefix=hosts[0].prefix) as process:
            try:
                names.write_text(f"{address} coordinator\n")
                yield process
            finally:
                change("delete", address)  # Before its end, which then resets no connection.

    go = tmp_path / "go"
    os.mkfifo(go)
    script = program(tmp_path / "train", f"#!/bin/sh\necho started\ncat {go}\n")
    flags = ("--job", "it", "--coordinator", "coordinator:7470")
    with contextlib.ExitStack() as stack:
        with coordinator_at(old):
            command = [*hosts[1].prefix, *mount, *words("shardkeep", "run", *flags, script)]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            job = stack.enter_context(started(command, {"SHARDKEEP_LOG_LEVEL": "info"}, **output))
            assert "started\n" in job.stdout
        address = stack.enter_context(coordinator_at(new)).address
        assert any("in touch with the coordinator again" in line for line in job.stdout)
        go.write_text("")
        assert job.wait(DEADLINE) == 0
        report = run("shardkeep", "status", "--coordinator", address, prefix=hosts[0].prefix)
        assert "exited with code 0" in report.stdout
        assert "lease" not in report.stdout
