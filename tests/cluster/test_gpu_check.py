"""How the GPU check reports its parts and its race. `./dev gpu-check --device cpu` runs them."""

import os
import sys

from bench.gpu_launch import Run, RunError
from bench.gpu_race import TITLES, comparisons, disagreements, race
from tests.support.processes import DEADLINE
from tools.gpu_check import Phase, run_phases
from tools.gpu_part import Part


def python(name, source):
    return Part(name, [sys.executable, "-S", "-c", f"import os, signal; {source}"], "proven")


def test_every_part_is_reported_with_its_output_whatever_the_others_do(tmp_path):
    no_core = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
    hanging = python("hangs", f"{no_core} print('stuck here'); signal.pause()")
    others = [
        python("fails", "print('finding: half of it'); exit_code = 1 / 0"),
        python("crashes", "print('last words'); os.kill(os.getpid(), signal.SIGKILL)"),
        python("does nothing", "pass"),
        Part("is missing", [tmp_path / "missing"], ""),
        python("passes", "print('noise'); print('finding: proven')"),
    ]
    reported = []
    # The first phase gets three seconds of the time, and the second all the rest.
    phases = [Phase(5, [hanging]), Phase(DEADLINE - 5, others)]
    outcomes = run_phases(phases, os.environ, DEADLINE, reported.append)

    assert set(reported) == set(outcomes)
    verdicts = [outcome.verdict for outcome in outcomes]
    assert verdicts == ["TIMED OUT", "FAILED", "CRASHED", "FAILED", "FAILED", "ok"]
    texts = ["stuck here", "ZeroDivisionError", "last words", 'lacks "proven"', "cannot be started"]
    for outcome, text in zip(outcomes, texts, strict=False):
        assert text in outcome.details()
    assert "half of it" in outcomes[1].summary()
    assert outcomes[-1].summary().split()[-1] == "proven"
    assert "noise" not in outcomes[-1].summary()


def test_the_race_takes_turns_and_goes_on_without_an_engine_that_fails():
    order = []

    def run(engine, seconds):
        order.append(engine)
        if engine == "ddp":
            raise RunError("out of memory")
        return Run(1, [1], 1)

    runs, errors = race(run, 3, DEADLINE)
    assert errors == {"ddp": "out of memory"}
    assert {e: len(runs[e]) for e in TITLES} == {e: 0 if e == "ddp" else 3 for e in TITLES}
    assert order[: len(TITLES)] == list(TITLES)
    assert order[len(TITLES)] != order[0]


def test_the_race_judges_goals_and_losses():
    runs = {engine: [] for engine in TITLES} | {
        "fsdp2": [Run(2.0, [9.0, 8.0], 100)],
        "os_g": [Run(1.5, [9.0, 8.01], 110)],
        "p_g_os": [Run(1.0, [9.0, float("nan")], 50)],
        "ddp": [Run(3.0, [9.0, 9.0], 200)],
    }
    step, memory, against_ddp = comparisons(runs)
    assert "0.750 of FSDP2's step (GPU goal: at most 0.97, met)" in step
    assert "1.100 of FSDP2's memory (GPU goal: at most 1.00, MISSED)" in memory
    assert "0.500 of the step of DDP" in against_ddp
    assert set(disagreements(runs)) == {"p_g_os", "ddp"}
