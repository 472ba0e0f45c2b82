"""What a worker's /metrics say about its stages."""

import os
import urllib.request
from dataclasses import dataclass

Scrape = dict[str, float]  # By the name of a sample, with its labels.
ADDRESS_VARIABLE = "BENCH_METRICS"


@dataclass(frozen=True)
class StageFigures:
    busy: float  # Seconds in a step.
    overlap: float


def scrape_own_worker() -> Scrape:
    """Empty unless the run has said where the worker serves."""
    if ADDRESS_VARIABLE not in os.environ:
        return {}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{os.environ[ADDRESS_VARIABLE]}/metrics", timeout=30) as page:
        lines = page.read().decode().splitlines()
    samples = (line.rsplit(" ", 1) for line in lines if line.startswith("shardkeep_stage_"))
    return {name.removeprefix("shardkeep_stage_"): float(value) for name, value in samples}


def figures_of(stage: str, scrapes: list[Scrape], steps: int) -> StageFigures:
    """From one scrape before that many steps, and one after."""
    first, last = scrapes
    samples = (f'{name}_seconds_total{{stage="{stage}"}}' for name in ("busy", "exposed"))
    busy, exposed = (last[sample] - first[sample] for sample in samples)
    # As stage_overlap_ratio, whose window would take in the steps that warm up.
    return StageFigures(busy / steps, 1 - exposed / busy)
