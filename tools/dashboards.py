"""Writes Grafana's dashboards. After a change here, run `python -m tools.dashboards`."""

import json
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).resolve().parents[1] / "deploy/helm/shardkeep/files/dashboards"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
ROW_HEIGHT = 8

Json = dict[str, Any]


class Panel(NamedTuple):
    title: str
    unit: str
    description: str
    queries: dict[str, str]  # By legend.


class Workers(NamedTuple):
    """Makes queries over the workers that `selector` chooses."""

    selector: str

    def value(self, series: str, by: str, how: str = "sum") -> str:
        info = f"shardkeep_worker_info{self.selector}"
        grouping = f" by ({by}) " if by else ""
        return f"{how}{grouping}({series} * on (job, instance) group_left (job_name, rank) {info})"

    def rate(self, counter: str, by: str = "", how: str = "sum") -> str:
        return self.value(f"rate(shardkeep_{counter}[$__rate_interval])", by, how)

    def goodput(self, by: str = "") -> str:
        """Covers the last hour, or as much of it as a worker has lived."""
        lost = "increase(shardkeep_recovery_seconds_total[1h]) + shardkeep_stall_seconds"
        share = f"({lost}) / increase(shardkeep_uptime_seconds_total[1h])"
        return f"clamp_min(1 - {self.value(share, by, 'max')}, 0)"


def job_rows() -> dict[str, list[Panel]]:
    job = Workers('{namespace=~"$namespace", job_name="$job", rank=~"$rank"}')
    bins = job.rate("step_duration_seconds_bucket", "le")
    busy, exposed = (
        job.rate(f"stage_{part}_seconds_total", "stage", "avg") for part in ("busy", "exposed")
    )
    waits = job.rate("stage_peer_wait_seconds_total", "rank")
    step_time = " / ".join(job.rate(f"step_duration_seconds_{part}") for part in ("sum", "count"))
    loss = job.value("shardkeep_loss", "rank")
    recoveries = job.value("increase(shardkeep_recoveries_total[1h])", "", "max")
    recorded = "What the script passes to job.record."
    return {
        "Throughput": [
            Panel("Tokens", "cps", recorded, {"tokens/s": job.rate("tokens_total")}),
            Panel("Samples", "cps", recorded, {"samples/s": job.rate("samples_total")}),
            Panel(
                "Step time",
                "s",
                "From one optimizer step to the next.",
                {"mean": step_time, "95th percentile": f"histogram_quantile(0.95, {bins})"},
            ),
            Panel("Loss", "none", recorded, {"rank {{rank}}": loss}),
        ],
        "Stages": [
            Panel("Busy", "percentunit", "The share of time in each stage.", {"{{stage}}": busy}),
            Panel(
                "Exposed",
                "percentunit",
                "The share of time in which a stage blocks the trainer. This is what it costs.",
                {"{{stage}}": exposed},
            ),
            Panel(
                "Overlap",
                "percentunit",
                "The share of a stage that is hidden behind the trainer's compute.",
                {"{{stage}}": job.value("shardkeep_stage_overlap_ratio", "stage", "avg")},
            ),
        ],
        "Bandwidth and memory": [
            Panel(
                "Bandwidth while busy",
                "Bps",
                "Bytes that a stage handles, over the time that it takes.",
                {"{{stage}}": f"{job.rate('stage_bytes_total', 'stage', 'avg')} / ({busy} > 0)"},
            ),
            Panel(
                "Memory by kind",
                "bytes",
                "The most that one worker holds of each kind.",
                {"{{kind}}": job.value("shardkeep_memory_bytes", "kind", "max")},
            ),
        ],
        "Stragglers": [
            Panel(
                "Lag",
                "percentunit",
                "How much less a rank waits than the one that waits most. The highest is slowest.",
                {"rank {{rank}}": f"topk(10, scalar(max({waits})) - {waits})"},
            ),
            Panel(
                "Waiting for peers",
                "percentunit",
                "The share of time that a worker waits for slower ranks.",
                {"rank {{rank}}": waits},
            ),
        ],
        "Faults": [
            Panel(
                "Goodput",
                "percentunit",
                "The share of the last hour that faults, resizes and a present stall "
                "have not cost.",
                {"goodput": job.goodput()},
            ),
            Panel(
                "Recoveries",
                "none",
                "Faults and resizes outlived in the last hour.",
                {"recoveries": f"round({recoveries})"},
            ),
            Panel(
                "Steps by outcome",
                "cps",
                "Skipped steps were not finite, and aborted ones were redone after a fault.",
                {"{{outcome}}": job.rate("steps_total", "outcome", "max")},
            ),
            Panel(
                "Trainers started",
                "none",
                "Since each worker started. A restart from a spare is the quicker one.",
                {"{{start}}": job.value("shardkeep_trainer_starts_total", "start")},
            ),
        ],
        "Checkpoints": [
            Panel(
                "Writing",
                "s",
                "How long the checkpoint under way has taken, to a disk or to an object store.",
                {"so far": job.value("shardkeep_checkpoint_writing_seconds", "", "max")},
            ),
            Panel(
                "Failed checkpoints",
                "none",
                "Since each worker started.",
                {"failures": job.value("shardkeep_checkpoint_failures_total", "", "max")},
            ),
            Panel(
                "Age of the last checkpoint",
                "s",
                "Empty until the job has written one.",
                {
                    "age": "time() - "
                    + job.value("shardkeep_checkpoint_timestamp_seconds", "", "max")
                },
            ),
        ],
        "Subscribers": [
            Panel(
                "Readers",
                "none",
                "Subscribers now, and those dropped as slow or silent since each worker started.",
                {
                    "now": job.value("shardkeep_readers", "", "max"),
                    "dropped": job.value("shardkeep_readers_dropped_total", "", "max"),
                },
            ),
            Panel("Sent", "Bps", "To all of them.", {"sent": job.rate("reader_sent_bytes_total")}),
            Panel(
                "Memory for readers",
                "bytes",
                "The most that one worker holds on its host.",
                {"memory": job.value("shardkeep_reader_memory_bytes", "", "max")},
            ),
        ],
    }


def cluster_rows() -> dict[str, list[Panel]]:
    jobs = Workers('{namespace=~"$namespace", job_name=~"$job"}')
    name, each = "{{namespace}} {{job_name}}", "namespace, job_name"
    steps = jobs.rate('steps_total{outcome="committed"}', each, "max")

    def of_jobs(metric: str) -> dict[str, str]:
        return {name: f"max by ({each}) (shardkeep_job_{metric}{jobs.selector})"}

    return {
        "Jobs": [
            Panel("Tokens", "cps", "By job.", {name: jobs.rate("tokens_total", each)}),
            Panel("Steps", "cps", "Committed steps, by job.", {name: steps}),
            Panel("Goodput", "percentunit", "Over the last hour.", {name: jobs.goodput(each)}),
        ],
        "Trouble": [
            Panel("Recovering", "none", "1 in a recovery or a resize.", of_jobs("recovering")),
            Panel("Stopping", "none", "1 while a job that ends early saves.", of_jobs("stopping")),
            Panel(
                "Waiting for one rank",
                "s",
                "How long the others have been waiting for a rank that may hang.",
                of_jobs("awaited_seconds"),
            ),
        ],
        "Coordinator": [
            Panel(
                "Members",
                "none",
                "By state, over all jobs chosen.",
                {"{{state}}": f"sum by (state) (shardkeep_job_members{jobs.selector})"},
            ),
            Panel(
                "Silence",
                "s",
                "How long some worker has not heard from the coordinator.",
                {name: jobs.value("shardkeep_coordinator_silence_seconds", each, "max")},
            ),
            Panel(
                "Unprotected shards",
                "none",
                "Shards without a twin on another host, in jobs that should have them.",
                of_jobs("unprotected_shards"),
            ),
            Panel(
                "Refused calls",
                "cps",
                "Calls with a wrong or missing credential.",
                {"calls": "sum(rate(shardkeep_coordinator_refused_calls_total[$__rate_interval]))"},
            ),
        ],
    }


def _variable(name: str, query: str, several: bool) -> Json:
    choice = {"current": {"text": "All", "value": "$__all"}, "allValue": ".*"} if several else {}
    return {
        "name": name,
        "type": "query",
        "datasource": SOURCE,
        "query": query,
        "refresh": 2,  # Whenever the time range changes.
        "sort": 3,  # Numerically.
        "multi": several,
        "includeAll": several,
        **choice,
    }


def _lay_out(rows: dict[str, list[Panel]]) -> list[Json]:
    placed: list[Json] = []
    for row, (title, panels) in enumerate(rows.items()):
        top = row * (ROW_HEIGHT + 1)
        heading = {"x": 0, "y": top, "w": GRID_WIDTH, "h": 1}
        placed.append({"type": "row", "title": title, "gridPos": heading})
        width = GRID_WIDTH // len(panels)
        for column, panel in enumerate(panels):
            floor = {} if panel.title == "Loss" else {"min": 0}
            placed.append(
                {
                    "type": "timeseries",
                    "title": panel.title,
                    "description": panel.description,
                    "gridPos": {"x": column * width, "y": top + 1, "w": width, "h": ROW_HEIGHT},
                    "datasource": SOURCE,
                    "fieldConfig": {"defaults": {"unit": panel.unit, **floor}, "overrides": []},
                    "targets": [
                        {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
                        for index, (legend, query) in enumerate(panel.queries.items())
                    ],
                }
            )
    return [{"id": index, **panel} for index, panel in enumerate(placed, 1)]


def _dashboard(name: str, variables: list[Json], rows: dict[str, list[Panel]]) -> str:
    source = {"name": "datasource", "type": "datasource", "query": "prometheus"}
    dashboard = {
        "uid": f"shardkeep-{name}",
        "title": f"Shardkeep {name}",
        "tags": ["shardkeep"],
        "schemaVersion": 39,
        "time": {"from": "now-30m", "to": "now"},
        "refresh": "10s",
        "graphTooltip": 1,  # One crosshair for all panels.
        "links": [{"type": "dashboards", "tags": ["shardkeep"], "keepTime": True}],
        "templating": {"list": [source, *variables]},
        "panels": _lay_out(rows),
    }
    return json.dumps(dashboard, indent=1) + "\n"


def dashboards() -> dict[Path, str]:
    info = "shardkeep_worker_info"
    # Outside Kubernetes there is no such label, and "All" matches that too.
    namespace = _variable("namespace", f"label_values({info}, namespace)", several=True)
    jobs = f'label_values({info}{{namespace=~"$namespace"}}, job_name)'
    ranks = _variable("rank", f'label_values({info}{{job_name="$job"}}, rank)', several=True)
    one_job = [namespace, _variable("job", jobs, several=False), ranks]
    all_jobs = [namespace, _variable("job", jobs, several=True)]
    return {
        FOLDER / "shardkeep-job.json": _dashboard("job", one_job, job_rows()),
        FOLDER / "shardkeep-cluster.json": _dashboard("cluster", all_jobs, cluster_rows()),
    }


if __name__ == "__main__":
    for path, text in dashboards().items():
        path.write_text(text)
