"""`top`, `trace`, `status`, logs and help. Injected delays far outweigh the tiny model's work."""

import collections
import contextlib
import itertools
import json
import re

import pytest

from tests.support.kept import KeptJob
from tests.support.processes import ROOT, eventually, run

ENDLESS = ("--steps", 10**6)
NAME = '../a "b" $(c) {{d}} %s\\ é'


@contextlib.contextmanager
def running(folder, *options, flags=(), prefix=()):
    with KeptJob(folder, *ENDLESS, *options, flags=flags) as job:
        job.launch(2, prefix=prefix).await_step(3)
        yield job


@pytest.fixture(scope="module")
def slow_update(tmp_path_factory):
    flags = ("--replicas", 1, "--job", NAME, "--log-format", "json")
    prefix = ("env", "SHARDKEEP_INJECT_DELAY=update=100ms", "SHARDKEEP_LOG_LEVEL=info")
    with running(tmp_path_factory.mktemp("job"), flags=flags, prefix=prefix) as job:
        yield job


def top(job):
    result = job.command("top", "--interval", 2)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_top_names_a_slow_stage(slow_update):
    text = top(slow_update)
    assert text.startswith(f"job {NAME}: ")
    assert "limited by update" in text
    assert re.findall(r"^(\d) +training", text, re.MULTILINE) == ["0", "1"]


def test_top_names_a_slow_rank(tmp_path):
    with running(tmp_path, "--pace", 0.3, "--pace-rank", 1) as job:
        assert "limited by rank 1," in top(job)


def test_a_trace_has_every_ranks_stages_on_one_clock(slow_update, tmp_path):
    result = slow_update.command("trace", "--output", tmp_path / "trace.json")
    assert result.returncode == 0, result.stderr
    tracks = collections.defaultdict(list)
    votes = collections.defaultdict(list)
    for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
        if event["name"] == "vote":
            votes[event["pid"]].append(event["ts"] + event["dur"])
    for pid in (1, 2):
        events = [event for (owner, _), track in tracks.items() if owner == pid for event in track]
        assert {"reduce", "vote", "update", "replicate", "blocked"} <= {e["name"] for e in events}
        assert max(event["dur"] for event in events if event["name"] == "update") >= 100_000
    for track in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(track))
    # A vote ends on both ranks at once, and the next comes at least a delay later.
    assert min(abs(first - second) for first in votes[1] for second in votes[2]) < 50_000


def test_status_shows_shards_and_events(slow_update):
    status = slow_update.status()
    assert status["job"] == NAME
    assert status["groups"][0]["models"][0]["shards"] == [
        {"slice": 0, "owner": 0, "twin": 1},
        {"slice": 1, "owner": 1, "twin": 0},
    ]
    assert any("with twins" in event["text"] for event in status["events"])
    text = slow_update.command("status").stdout
    assert "rank 1 owns slice 1 of each bucket, with a twin on rank 0" in text
    assert "runs on ranks 0, 1, with twins" in text


def test_logs_are_json_with_the_name_as_text(slow_update):
    lines = [json.loads(line) for line in slow_update.output.splitlines()]
    assert {line["process"] for line in lines} == {"launcher", "coordinator", "worker"}
    workers = {(line["job"], line["rank"]) for line in lines if line["process"] == "worker"}
    assert workers == {(NAME, 0), (NAME, 1)}
    assert NAME in {line.get("job") for line in lines if line["process"] == "coordinator"}


def test_a_name_stays_text_in_the_path_of_a_rescue(tmp_path):
    (folder := tmp_path / "inner").mkdir()
    flags = ("--max-restarts", 0, "--job", NAME)
    with KeptJob(folder, "--crash", 1, 2, "raise", flags=flags) as job:
        assert job.launch(2).finish() == [1]
    (manifest,) = eventually(lambda: list(tmp_path.rglob("manifest.json")))
    assert manifest.parents[2] == folder


def test_a_name_with_control_characters_is_refused():
    result = run("shardkeep", "run", "--job", "a\n\x1b[2J", ROOT / "examples/gpt.py")
    assert (result.returncode, result.stderr.count("\n"), "\x1b" in result.stderr) == (2, 1, False)


SUBCOMMANDS = ["run", "status", "top", "trace", "drain", "token"]
SUBCOMMANDS += [f"checkpoint {name}" for name in ("inspect", "verify", "export")]


@pytest.mark.parametrize(
    "command",
    ["shardkeep-coordinator", "shardkeep-worker", *(f"shardkeep {s}" for s in SUBCOMMANDS)],
)
def test_every_flag_has_help_and_a_variable(command):
    text = run(*command.split(), "--help").stdout.partition("Options:")[2]
    flags = re.split(r"\n  (?=-)", text)[1:]
    assert flags[0].startswith("-h,--help")
    for flag in flags[1:]:
        assert flag.startswith("--version") or re.search(r"\(Env:\w+\)\s+\S+ \S+", flag), flag


def test_a_variable_stands_for_its_flag(slow_update):
    variables = {"SHARDKEEP_COORDINATOR": slow_update.coordinator, "SHARDKEEP_STATUS_JSON": "1"}
    assert json.loads(run("shardkeep", "status", **variables).stdout)["job"] == NAME
