"""Who gets an answer on a TCP port. Each case runs with tokens and with mutual TLS."""

import contextlib
import json
import os
import stat
import types
from pathlib import Path

import grpc
import pytest
from google.protobuf import message_factory

from tests.support.certificates import Authority
from tests.support.cluster import Cluster
from tests.support.loops import stock_clipping
from tests.support.processes import DEADLINE, ROOT, daemon, eventually, fetch, run, status
from tests.support.rpc import DIRECT, Client
from tests.support.runs import assert_agrees

ANY_PORT = ("--listen", "127.0.0.1:0")
EXAMPLE = ROOT / "build/python/bin/linear_regression"
BUILT_IN = (
    "grpc.health.v1.Health/Check",
    "grpc.health.v1.Health/Watch",
    "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
)


def token(*flags, **variables):
    return {"SHARDKEEP_TOKEN": run("shardkeep", "token", *flags, **variables).stdout.strip()}


def prefix_of(variables):
    return ("env", *(f"{name}={value}" for name, value in variables.items()))


def worker_flags(coordinator, job, folder):
    place = ("--job", job, "--rank", 0, "--world-size", 1, "--socket", folder / f"{job}.sock")
    return ("--coordinator", coordinator, *place)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """The protocol, from a coordinator and a worker that tell it to anyone."""
    folder = tmp_path_factory.mktemp("open")
    with (
        daemon("shardkeep-coordinator", *ANY_PORT, "--state", folder / "db") as coordinator,
        daemon("shardkeep-worker", *worker_flags(coordinator.address, "open", folder)),
    ):
        peer = status(coordinator.address)["members"][0]["peer_address"]
        return Client(coordinator.address, "Coordinator").service, Client(peer, "Peer").service


@pytest.fixture(scope="module", params=["token", "tls"])
def guarded(request, tmp_path_factory):
    """A coordinator with jobs a and b, and the variables of those who may call."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "token":
        admin, foreign = token(), token()
        jobs = {job: token("--job", job, **admin) for job in "abc"}
        strangers = [{}, foreign, token("--job", "a", **foreign)]
    else:
        authority, foreign = Authority(folder / "ours"), Authority(folder / "theirs")
        admin = authority.issue("coordinator.shardkeep", "admin.shardkeep")
        jobs = {job: authority.issue(f"{job}.job.shardkeep") for job in "abc"}
        trusting = {"SHARDKEEP_TLS_CA": str(authority.certificate)}
        forged = foreign.issue("admin.shardkeep") | trusting
        strangers = [{}, trusting, forged, authority.issue("elsewhere.example")]
    with contextlib.ExitStack() as stack:
        flags = (*ANY_PORT, "--state", folder / "db", "--metrics-port", 0)
        served = daemon("shardkeep-coordinator", *flags, prefix=prefix_of(admin))
        address = stack.enter_context(served).address
        for job in "ab":
            flags = worker_flags(address, job, folder)
            stack.enter_context(daemon("shardkeep-worker", *flags, prefix=prefix_of(jobs[job])))
        yield types.SimpleNamespace(
            address=address, admin=admin, jobs=jobs, strangers=strangers, folder=folder
        )


def seen_by(guarded, variables):
    result = run("shardkeep", "status", "--json", "--coordinator", guarded.address, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def call(address, server, variables, method, request):
    """Returns the responses and the status code."""
    files = [variables.get(f"SHARDKEEP_TLS_{kind}") for kind in ("CA", "KEY", "CERT")]
    if any(files):
        tls = grpc.ssl_channel_credentials(*(file and Path(file).read_bytes() for file in files))
        options = [*DIRECT, ("grpc.ssl_target_name_override", server)]
        channel = grpc.secure_channel(address, tls, options)
    else:
        channel = grpc.insecure_channel(address, DIRECT)
    shown = [("authorization", f"Bearer {v}") for k, v in variables.items() if k.endswith("TOKEN")]
    responses = []
    with channel:
        stream = channel.unary_stream(f"/{method}")(request, timeout=DEADLINE, metadata=shown)
        with contextlib.suppress(grpc.RpcError):
            responses.extend(stream)
        return responses, stream.code()


def requests_about(job, service):
    for method in service.methods:
        named = (
            {"job": job} if "job" in method.input_type.fields_by_name else {"caller": {"job": job}}
        )
        request = message_factory.GetMessageClass(method.input_type)(**named)
        yield f"{service.full_name}/{method.name}", request.SerializeToString()


def ports_of_job_a(guarded, services):
    member = seen_by(guarded, guarded.jobs["a"])["members"][0]
    return [
        (guarded.address, "coordinator.shardkeep", services[0]),
        (member["peer_address"], "a.job.shardkeep", services[1]),
    ]


def test_a_wrong_or_missing_credential_gets_nothing_from_any_method(guarded, services):
    before = seen_by(guarded, guarded.admin)
    refusals = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNAVAILABLE)
    for address, server, service in ports_of_job_a(guarded, services):
        for method, request in requests_about("a", service):
            for variables in [*guarded.strangers, guarded.jobs["b"]]:
                responses, code = call(address, server, variables, method, request)
                assert (responses, code in refusals) == ([], True), (method, variables, code)
            assert call(address, server, guarded.jobs["a"], method, request)[1] not in refusals
        for method in BUILT_IN:
            for variables in guarded.strangers:
                assert call(address, server, variables, method, b"")[0] == []
        assert call(address, server, guarded.jobs["a"], BUILT_IN[0], b"")[0] != []
    assert seen_by(guarded, guarded.admin) == before
    metrics = fetch(f"{before['coordinator']['metrics_address']}/metrics")
    assert "shardkeep_coordinator_refused_calls_total 0" not in metrics


def test_a_job_sees_itself_alone(guarded):
    assert {job["job"] for job in seen_by(guarded, guarded.admin)["jobs"]} >= {"a", "b"}
    view = seen_by(guarded, guarded.jobs["b"])
    assert [job["job"] for job in view["jobs"]] == ["b"]
    for command in (["status"], ["top"], ["trace"], ["drain", 0]):
        target = ("--coordinator", guarded.address, "--job", "a")
        result = run("shardkeep", *command, *target, **guarded.jobs["b"])
        assert (result.returncode, result.stdout) == (1, "")
        assert "not for that job" in result.stderr


def test_a_job_trains_with_its_own_credential_and_not_with_anothers(guarded):
    command = ("shardkeep", "run", "-n", 3, "--coordinator", guarded.address, "--job", "c")
    result = run(*command, EXAMPLE, **guarded.jobs["c"])
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1]) < 1e-6
    result = run(*command, EXAMPLE, **guarded.jobs["b"])
    assert (result.returncode, result.stdout) == (1, "")
    assert "job" in result.stderr


def test_a_stranger_is_told_the_remedy(guarded):
    result = run("shardkeep", "status", "--coordinator", guarded.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert ("--token-file" if "SHARDKEEP_TOKEN" in guarded.admin else "TLS") in result.stderr


def test_sockets_and_state_are_private(guarded):
    files = [*guarded.folder.glob("db*"), *guarded.folder.glob("*.sock")]
    assert len(files) >= 3
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def own_token(job):

    return os.environ["SHARDKEEP_TOKEN"], os.environ["SHARDKEEP_TOKEN_FILE"]


def test_a_launcher_gives_its_trainers_the_jobs_token_and_not_the_secret(tmp_path):
    file = tmp_path / "secret"
    assert run("shardkeep", "token", "--output", file).returncode == 0
    secret = file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert "exists" in run("shardkeep", "token", "--output", file).stderr
    assert file.read_text() == secret
    for wrong, text in [(("--job", "mine", "-o", tmp_path), "--output"), (("--job", ""), "--job")]:
        refusal = run("shardkeep", "token", "--token-file", file, *wrong)
        assert (refusal.returncode, refusal.stdout, text in refusal.stderr) == (1, "", True)
    expected = token("--job", "mine", "--token-file", file)["SHARDKEEP_TOKEN"]
    with Cluster(2, "--job", "mine", "--token-file", file, "--mode", "embedded") as cluster:
        assert cluster.run(own_token) == [(expected, "")] * 2
        assert_agrees(cluster, stock_clipping, level="p_g_os")


def test_no_daemon_listens_beyond_loopback_unguarded(hosts, tmp_path):
    prefix = hosts[0].without_token
    state = ("--state", tmp_path / "db")
    for host in (hosts[0].address, "0.0.0.0"):
        result = run("shardkeep-coordinator", "--listen", f"{host}:0", *state, prefix=prefix)
        assert (result.returncode, "--insecure" in result.stderr) == (1, True)
    assert not list(tmp_path.iterdir())
    listen = ("--listen", f"{hosts[0].address}:0", "--insecure")
    with daemon("shardkeep-coordinator", *listen, *state, prefix=prefix) as coordinator:
        worker = ("shardkeep-worker", *worker_flags(coordinator.address, "a", tmp_path))
        launcher = ("shardkeep", "run", "-n", 2, "--coordinator", coordinator.address)
        for command in (worker, (*launcher, EXAMPLE)):
            result = run(*command, prefix=prefix)
            assert (result.returncode, "--insecure" in result.stderr) == (1, True)
        assert run(*launcher, "--insecure", EXAMPLE, prefix=prefix).returncode == 0


def test_bad_credentials_are_named_before_anything_starts(tmp_path):
    authority = Authority(tmp_path / "tls")
    first, second = authority.issue("first"), authority.issue("second")
    (tmp_path / "empty").touch()
    for variables, text in [
        ({"SHARDKEEP_TOKEN": "short"}, "16 to 1024"),
        ({"SHARDKEEP_TOKEN_FILE": str(tmp_path / "empty")}, "16 to 1024"),
        ({"SHARDKEEP_TOKEN_FILE": str(tmp_path / "absent")}, "Check --token-file"),
        (first | {"SHARDKEEP_TLS_KEY": ""}, "all of --tls-ca"),
        (first | {"SHARDKEEP_TLS_KEY": second["SHARDKEEP_TLS_KEY"]}, "the key of --tls-cert"),
        (first | {"SHARDKEEP_TLS_CA": str(tmp_path / "empty")}, "--tls-ca must be"),
    ]:
        result = run("shardkeep-coordinator", *ANY_PORT, "--state", tmp_path / "db", **variables)
        assert (result.returncode, text in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(("encoding", "end"), [("ascii", ""), ("utf-8-sig", " \r\n\r\n")])
def test_a_token_file_may_come_from_any_editor(tmp_path, encoding, end):
    secret = token()
    (tmp_path / "file").write_bytes((secret["SHARDKEEP_TOKEN"] + end).encode(encoding))
    assert token("--job", "a", "--token-file", tmp_path / "file") == token("--job", "a", **secret)


def test_a_coordinator_reads_renewed_certificates(tmp_path):
    names = "coordinator.shardkeep", "admin.shardkeep"
    old, new = (Authority(tmp_path / name).issue(*names) for name in ("old", "new"))
    link = tmp_path / "present"
    link.symlink_to("old")  # Kubernetes renews a Secret's files by replacing such a link.
    mounted = {name: str(link / Path(path).name) for name, path in old.items()}
    flags = (*ANY_PORT, "--state", tmp_path / "db")
    with daemon("shardkeep-coordinator", *flags, prefix=prefix_of(mounted)) as coordinator:

        def admits(variables):
            method = "grpc.health.v1.Health/Check"
            return bool(call(coordinator.address, names[0], variables, method, b"")[0])

        assert (admits(old), admits(new)) == (True, False)
        (tmp_path / "next").symlink_to("new")
        (tmp_path / "next").replace(link)
        eventually(lambda: admits(new))
        assert not admits(old)


def test_a_users_token_runs_that_users_jobs_alone(tmp_path):
    secret = token()
    own = token("--user", "ann", **secret)
    flags = (*ANY_PORT, "--state", tmp_path / "db")
    with daemon("shardkeep-coordinator", *flags, prefix=prefix_of(secret)) as coordinator:
        place = "--coordinator", coordinator.address

        def start(job, variables):
            return run("shardkeep", "run", "-n", 2, *place, "--job", job, EXAMPLE, **variables)

        assert [start("1@ann", own).returncode, start("2@bo", secret).returncode] == [0, 0]
        assert "a name that ends in @ann" in start("2@bo", own).stderr
        seen = json.loads(run("shardkeep", "status", "--json", *place, **own).stdout)
        assert [job["job"] for job in seen["jobs"]] == ["1@ann"]
