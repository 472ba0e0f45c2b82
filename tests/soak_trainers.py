"""Strikes the stock trainers at random moments, and checks that each ends as if undisturbed."""

import collections
import functools
import random
import tempfile
from pathlib import Path

from tests.support import trainers
from tests.support.runs import LEVELS
from tests.support.trainer_cases import STEPS

CASES = list(trainers.CALLS)
FAULTS_IN_A_JOB = 3
TIMEOUT = 8


def draw_faults(draw, case, mode):
    """They lie so far apart that each has struck before the next is due."""
    weights = {"kill": 8, "raise": 1, "stop": 3, "hang": 1, "worker": 3 * (mode == "daemon")}
    kinds = draw.choices(list(weights), list(weights.values()), k=FAULTS_IN_A_JOB)
    steps = sorted(draw.sample(range(STEPS - 2 * FAULTS_IN_A_JOB), FAULTS_IN_A_JOB))
    return [
        (kind, step + 2 * number, draw.randrange(2), draw.randrange(trainers.CALLS[case]))
        for number, (kind, step) in enumerate(zip(kinds, steps, strict=True))
    ]


def soak_one(seed, reference_of):
    draw, case = random.Random(seed), CASES[seed % len(CASES)]
    level, mode = draw.choice(LEVELS), draw.choice(["daemon", "embedded"])
    options = {"level": level, "workers": draw.choice([0, 0, 1])}
    faults = draw_faults(draw, case, mode)
    flags = "--mode", mode, "--replicas", 1, "--timeout", TIMEOUT, "--grace", 1
    summary = f"seed {seed}, {case}, {mode}, {options}: {faults}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            trainers.finish_through_stops(folder, case, *flags, faults=faults, **options)
            trainers.assert_undisturbed(folder, reference_of(case, **options), case, len(faults))
        except BaseException:
            print(f"{Path(folder, 'errors').read_text()}\nThis has failed: {summary}")
            raise
    print(summary, flush=True)
    return [fault[0] for fault in faults]


def soak(faults, first_seed):
    """Returns how many faults of each kind it has caused."""
    done = collections.Counter()
    with trainers.warm_starts(), tempfile.TemporaryDirectory() as references:

        @functools.cache
        def reference_of(case, **options):
            folder = tempfile.mkdtemp(dir=references)
            trainers.finish(folder, case, **options)
            return folder

        for number in range(-(-faults // FAULTS_IN_A_JOB)):
            done.update(soak_one(first_seed + number, reference_of))
    return done
