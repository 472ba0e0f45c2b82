"""What /metrics says. Injected delays give lower bounds, which hold on a machine of any speed."""

import pytest
import torch

from tests.support.cluster import Cluster
from tests.support.models import adamw, error_of, mlp, train, wrapped
from tests.support.processes import eventually
from tests.support.runs import Sharded

STAGES = ("reduce", "vote", "update", "broadcast")
DELAY = 0.2
STEPS = 3
kept = []


def stage_figures(cluster, name):
    samples = cluster.metrics(0)
    return {stage: samples[f"shardkeep_stage_{name}", stage] for stage in STAGES}


def train_and_wait(job):
    run = Sharded(job.rank, {"level": "os_g"})
    model, optimizer = wrapped(run, mlp(), adamw)
    train(run, model, optimizer, range(STEPS))
    optimizer.synchronize()
    job.record(samples=4, tokens=40, loss=torch.tensor(1.5))
    kept.append(model)
    return job.stage_stats()


def train_and_compute_meanwhile(job, stage):
    """After backward and after the step, does something else until the stage's work is done."""
    run = Sharded(job.rank, {"level": "os_g"})
    model, optimizer = wrapped(run, mlp())
    for step in range(STEPS):
        before = job.stage_stats()[stage].bytes
        error_of(model, step, job.rank).backward()
        if stage != "reduce":
            optimizer.step()
        eventually(lambda before=before: job.stage_stats()[stage].bytes > before)
        if stage == "reduce":
            optimizer.step()


@pytest.mark.parametrize("slow", STAGES)
def test_a_delay_shows_in_its_own_stage(slow):
    with Cluster(2, variables={"SHARDKEEP_INJECT_DELAY": f"{slow}={DELAY}s"}) as cluster:
        cluster.run(train_and_wait)
        busy = stage_figures(cluster, "busy_seconds_total")
        exposed = stage_figures(cluster, "exposed_seconds_total")
        assert busy.pop(slow) >= STEPS * DELAY
        assert sum(busy.values()) < STEPS * DELAY / 2
        assert exposed[slow] > STEPS * DELAY / 2
        waiting = stage_figures(cluster, "overlap_ratio")[slow]
        assert waiting < 0.5
        if slow == "vote":
            return  # Nothing overlaps it.

        cluster.run(train_and_compute_meanwhile, stage=slow)
        assert stage_figures(cluster, "busy_seconds_total")[slow] >= 2 * STEPS * DELAY
        assert stage_figures(cluster, "exposed_seconds_total")[slow] < exposed[slow] + DELAY
        assert stage_figures(cluster, "overlap_ratio")[slow] > waiting + 0.15


def test_counters_and_memory():
    with Cluster(2, "--job", 'a "name"') as cluster:
        stats = cluster.run(train_and_wait)[1]
        samples = cluster.metrics(1)
    padded = 4 * 1280  # 1163 parameters in one bucket.
    expected = {
        ("shardkeep_steps_total", "committed"): STEPS,
        ("shardkeep_steps_total", "skipped"): 0,
        "shardkeep_step_duration_seconds_count": STEPS,
        "shardkeep_samples_total": 4,
        "shardkeep_tokens_total": 40,
        "shardkeep_loss": 1.5,
        ("shardkeep_stage_bytes_total", "reduce"): STEPS * padded,
        ("shardkeep_stage_bytes_total", "broadcast"): STEPS * padded,
        ("shardkeep_memory_bytes", "gradient_shard"): padded / 2,
        ("shardkeep_memory_bytes", "optimizer_state"): 2 * padded / 2,
        ("shardkeep_stage_busy_seconds_total", "update"): stats["update"].busy_seconds,
    }
    assert {key: samples[key] for key in expected} == pytest.approx(expected)
    assert any(key[:3] == ("shardkeep_worker_info", 'a "name"', "1") for key in samples)
