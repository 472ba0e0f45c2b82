"""The dashboards and alerts, against a real Prometheus that scrapes a real job."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import urllib.parse

import pytest

from tests.support.kept import KeptJob
from tests.support.processes import DEADLINE, ROOT, eventually, fetch, started
from tools.dashboards import FOLDER, dashboards

ALERTS = FOLDER.parent / "alerts.yml"
JOB = "watched"


def program(name):
    return shutil.which(name) or ROOT / "build/prometheus/usr/bin" / name


def promtool(*arguments, text=None):
    options = {"input": text, "capture_output": True, "text": True, "timeout": DEADLINE}
    result = subprocess.run([program("promtool"), *arguments], **options)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    options = ("--steps", 10**6, "--pace", 0.02, "--checkpoint-every", 50, "--level", "p_g_os")
    flags = ("--replicas", 1, "--job", JOB)
    with KeptJob(tmp_path_factory.mktemp("job"), *options, flags=flags) as job:
        job.launch(2).await_checkpoint(50)
        yield job


@pytest.fixture(scope="module")
def query(job, tmp_path_factory):
    """Starts Prometheus as Compose does, but quicker. Returns a function that asks it."""
    folder = tmp_path_factory.mktemp("prometheus")
    settings = (ROOT / "deploy/compose/prometheus.yml").read_text().replace("5s", "500ms")
    settings = settings.replace("coordinator:7471", job.status()["coordinator"]["metrics_address"])
    (folder / "settings").write_text(settings.replace("alerts.yml", str(ALERTS)))
    flags = [
        "--config.file=settings",
        "--storage.tsdb.path=data",
        "--web.listen-address=127.0.0.1:0",
    ]
    log = folder / "log"
    with log.open("w") as file, started([program("prometheus"), *flags], cwd=folder, stderr=file):
        eventually(lambda: "ready to receive" in log.read_text())
        address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]

        def ask(expression):
            page = f"{address}/api/v1/query?query={urllib.parse.quote(expression)}"
            return json.loads(fetch(page))["data"]["result"]

        yield ask


def values(query, expression):
    """Once there are any that are numbers."""

    def probe():
        found = [float(series["value"][1]) for series in query(expression)]
        return all(map(math.isfinite, found)) and found

    try:
        return eventually(probe)
    except AssertionError:
        pytest.fail(f"no data for {expression}")


def panels():
    """Returns their queries by dashboard and title, with the variables filled in."""
    found = {}
    for path in FOLDER.glob("*.json"):
        text = path.read_text().replace("$__rate_interval", "5s").replace("$job", JOB)
        for panel in json.loads(re.sub(r"\$(namespace|rank)", ".*", text))["panels"]:
            if panel["type"] != "row":
                queries = [target["expr"] for target in panel["targets"]]
                found[path.stem.removeprefix("shardkeep-"), panel["title"]] = queries
    return found


def test_the_dashboards_are_as_their_source_writes_them():
    assert {path: path.read_text() for path in FOLDER.iterdir()} == dashboards()


def test_every_query_returns_data(query):
    assert len(panels()) > 20
    for expressions in panels().values():
        for expression in expressions:
            values(query, expression)
    eventually(lambda: len(query("up == 1")) == 3)
    ranks = query(f'shardkeep_worker_info{{job_name="{JOB}"}}')
    assert {series["metric"]["rank"] for series in ranks} == {"0", "1"}


def test_the_panels_agree_with_each_other(query):
    tokens, samples = panels()["job", "Tokens"][0], panels()["job", "Samples"][0]
    assert values(query, f"{tokens} / {samples}") == [pytest.approx(12, rel=0.2)]
    assert values(query, panels()["job", "Step time"][0])[0] >= 0.02


def test_an_outage_of_the_coordinator_shows_in_the_workers(job, query):
    silence, coordinator = panels()["cluster", "Silence"][0], job.pid_of("coordinator")
    os.kill(coordinator, signal.SIGSTOP)
    try:
        values(query, f"{silence} > 3")
    finally:
        os.kill(coordinator, signal.SIGCONT)
    values(query, f"{silence} < 2")


def test_a_lost_worker_shows_and_its_replacement_is_discovered(job, query):
    goodput, recoveries = panels()["job", "Goodput"][0], panels()["job", "Recoveries"][0]
    before = job.status()["members"][1]["metrics_address"]
    values(query, f"{goodput} == 1")
    job.strike("trainer", 1, signal.SIGSTOP)
    values(query, f"{goodput} < 1 and {recoveries} == 0")  # The stall shows while it lasts.
    job.strike("worker", 1)
    values(query, f"{goodput} < 1 and {recoveries} >= 1")
    values(query, f'shardkeep_worker_info{{rank="1", instance!="{before}"}}')
    unprotected = panels()["cluster", "Unprotected shards"][0]
    values(query, f"{unprotected} == 0")
    job.await_step(job.latest_step() + 2)
    assert job.command("drain", 1).returncode == 0
    values(query, f"{unprotected} == 1")


def test_promtool_passes_the_metrics_and_the_alerts(job):
    status = job.status()
    for process in (status["coordinator"], status["members"][0]):
        promtool("check", "metrics", text=fetch(f"{process['metrics_address']}/metrics"))
    promtool("test", "rules", ROOT / "tests/fixtures/alerts-test.yml")


def test_the_alerts_use_only_series_that_exist(query):
    for name in set(re.findall(r"(?<!:)shardkeep_\w+", ALERTS.read_text())):
        values(query, name)
