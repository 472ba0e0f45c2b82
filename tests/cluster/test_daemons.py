"""The daemons on their own."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from tests.support.processes import DEADLINE, ROOT, daemon, run, status, taken_port
from tests.support.rpc import Client


@pytest.fixture
def coordinator(tmp_path):
    flags = ("--listen", "127.0.0.1:0", "--state", tmp_path / "state.db")
    with daemon("shardkeep-coordinator", *flags) as process:
        yield process


def worker_flags(address, tmp_path, rank=0):
    job = ("--job", "job", "--rank", rank, "--world-size", 2)
    return ("--coordinator", address, *job, "--socket", tmp_path / f"{rank}.sock")


@pytest.fixture
def worker(coordinator, tmp_path):
    with daemon("shardkeep-worker", *worker_flags(coordinator.address, tmp_path)) as process:
        yield process


@pytest.fixture
def clients(coordinator, worker):
    peer = status(coordinator.address)["members"][0]["peer_address"]
    addresses = {"Coordinator": coordinator.address, "Worker": worker.address, "Peer": peer}
    made = {service: Client(address, service) for service, address in addresses.items()}
    yield made
    for client in made.values():
        assert client.is_serving()
        client.channel.close()


def test_a_worker_listens_on_loopback_only_and_both_stop_cleanly(coordinator, worker):
    sockets = psutil.Process(worker.pid).net_connections("tcp")
    hosts = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}
    sockets = psutil.Process(coordinator.pid).net_connections("tcp")
    assert [s.status for s in sockets].count("LISTEN") == 1
    assert "127.0.0.1:7470" in run("shardkeep-coordinator", "--help").stdout
    for process in (worker, coordinator):
        process.terminate()
        assert process.wait(DEADLINE) == 0


def test_garbage_and_oversized_requests_are_refused(clients):
    draw = random.Random(0)
    for client in clients.values():
        for method in client.service.methods_by_name:
            for size in (0, 1, 5, 50, 500):
                client.call(method, draw.randbytes(size))
            if method != "Attach":
                code, text = client.call(method, bytes(33 << 20))
                assert code == grpc.StatusCode.RESOURCE_EXHAUSTED
                assert str(32 << 20) in text


CALLER = {"job": "other", "rank": 0, "incarnation": 1}
PROTOCOL = int(re.search(r"kProtocol = (\d+)", (ROOT / "common/version.h").read_text())[1])
JOINS = {
    "Register": {"caller": CALLER, "world_size": 1},
    "JoinNode": {"job": "other", "nodes": 1, "members_per_node": 1, "launcher": 1},
}


@pytest.mark.parametrize(
    ("method", "fields", "text"),
    [
        ("Register", {"caller": CALLER, "world_size": 10**6}, "4096"),
        ("Register", {"caller": {**CALLER, "rank": -1}, "world_size": 1}, "the rank"),
        ("Register", {"caller": {**CALLER, "job": "x" * 1000}, "world_size": 1}, "128"),
        ("Register", {"caller": {**CALLER, "job": "job"}, "world_size": 2}, "is held by process"),
        ("Register", {"caller": {**CALLER, "job": "job"}, "world_size": 3}, "has 2 members"),
        ("Heartbeat", {"caller": CALLER}, 'no job "other"'),
        ("OfferModel", {"caller": {**CALLER, "job": "job"}}, "register first"),
        ("JoinNode", {"job": "other", "nodes": -1, "members_per_node": -1}, "number of nodes"),
    ],
)
def test_the_coordinator_explains_a_wrong_request(coordinator, clients, method, fields, text):
    client = clients["Coordinator"]
    if method in JOINS:
        fields = {**fields, "release": {"protocol": PROTOCOL}}
    assert text in client.call(method, client.encode(method, **fields))[1]
    assert [job["job"] for job in status(coordinator.address)["jobs"]] == ["job"]


@pytest.mark.parametrize("method", JOINS)
@pytest.mark.parametrize(
    ("release", "name"),
    [(None, "an earlier release"), ({"protocol": PROTOCOL + 1, "version": "99.0"}, "99.0")],
)
def test_the_coordinator_refuses_another_release(coordinator, clients, method, release, name):
    client = clients["Coordinator"]
    code, text = client.call(method, client.encode(method, **JOINS[method], release=release))
    assert code == grpc.StatusCode.FAILED_PRECONDITION
    for part in (name, f"(protocol {PROTOCOL})", "Install the same release"):
        assert part in text
    assert [job["job"] for job in status(coordinator.address)["jobs"]] == ["job"]


def test_a_worker_refuses_a_coordinator_that_names_no_release(tmp_path):
    answer = {"Register": grpc.unary_unary_rpc_method_handler(lambda *_: b"")}
    handler = grpc.method_handlers_generic_handler("shardkeep.v1.Coordinator", answer)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        result = run("shardkeep-worker", *worker_flags(f"127.0.0.1:{port}", tmp_path))
    finally:
        server.stop(None).wait()
    assert result.returncode != 0
    assert "the coordinator runs an earlier release" in result.stderr


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([{"step": {}}], "first message must be Hello"),
        ([{"hello": {}}, {"handle": 9, "step": {}}], "no open model"),
        ([{"hello": {}}, {"record": {"tokens": -1}}], "tokens"),
    ],
)
def test_a_worker_explains_a_wrong_message_and_takes_the_next_trainer(clients, messages, text):
    client = clients["Worker"]
    assert text in client.call("Attach", *(client.encode("Attach", **m) for m in messages))[1]
    assert client.call("Attach", client.encode("Attach", hello={}))[0] == grpc.StatusCode.OK


def test_a_busy_port_is_named(coordinator, tmp_path):
    with taken_port(listening=True) as address:
        port = address.split(":")[1]
        flags = worker_flags(coordinator.address, tmp_path)
        results = [
            run("shardkeep-coordinator", "--listen", address, "--state", tmp_path / "other.db"),
            run("shardkeep-worker", *flags, "--metrics-port", port),
            run("shardkeep-worker", *flags, "--peer-port", port),
        ]
    for result in results:
        assert result.returncode == 1
        assert address in result.stderr
        assert "in use" in result.stderr


def test_a_worker_gives_up_on_an_unreachable_coordinator(tmp_path):
    with taken_port(listening=False) as address:
        result = run("shardkeep-worker", *worker_flags(address, tmp_path), "--connect-timeout", 1)
    assert result.returncode == 1
    assert f"cannot reach the coordinator at {address}" in result.stderr
