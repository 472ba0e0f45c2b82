"""Checks the CUDA path on a real GPU, within nine minutes. docs/gpu.md describes it."""

import argparse
import os
import re
import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import torch

from tools.gpu_part import GRACE_SECONDS, Outcome, Part, run_part

ROOT = Path(__file__).resolve().parent.parent
BUDGET_SECONDS = 520  # That leaves some of the nine minutes for starting this program.


@dataclass(frozen=True)
class Phase:
    """Parts that run side by side."""

    weight: int  # Its claim, against the later phases, on the time that is left.
    parts: Sequence[Part]


def checks_of_results(programs: Path, device: str) -> list[Part]:
    platform = "real_gpu" if device == "cuda" else "mixed_in_processes"
    script: list[str | Path] = [sys.executable, ROOT / "tests/support/loops_script.py"]
    launch: list[str | Path] = [programs / "shardkeep", "run", f"--device={device}"]
    kill: list[str | Path] = [sys.executable, "-m", "tests.gpu.kill_check", programs, device]
    parts = [
        Part(
            f"{suite} contract",
            [programs / "shardkeep_tests", f"--gtest_filter=Contract/{suite}Test.*/{platform}"],
            r"PASSED  \] [1-9]",
        )
        for suite in ("Device", "Communicator")
    ]
    parts.append(Part("one rank under plain python", script, f"of 1 agrees on {device}"))
    parts += [
        Part(f"two ranks, {mode}", [*launch, "-n2", f"--mode={mode}", *script], "1 of 2 agrees")
        for mode in ("daemon", "embedded")
    ]
    parts += [
        Part(f"a killed rank at {level}", [*kill, level], "undisturbed")
        for level in ("os_g", "p_g_os")
    ]
    return parts


def phases_of(programs: Path, device: str) -> list[Phase]:
    """A measurement has the card to itself. The probes are last, since they break things."""

    def module(name: str, program: Path) -> list[str | Path]:
        return [sys.executable, "-m", name, program, device]

    update = module("bench.update", programs / "update_kernel")
    race = module("bench.gpu_race", programs)
    mps = module("tests.gpu.mps_probe", programs / "mps_client")
    probes = Part("open questions", [programs / "gpu_probes"], "dead process's event")
    return [
        Phase(30, checks_of_results(programs, device)),
        Phase(8, [Part("update benchmark", update, "times as fast")]),
        Phase(42, [Part("race against DDP and FSDP2", race, "of FSDP2")]),
        *([Phase(8, [probes])] if device == "cuda" else []),
        Phase(12, [Part("faults under MPS", mps, "a new client")]),
    ]


def environment(device: str) -> dict[str, str]:
    variables = {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]),
        "SHARDKEEP_DEVICE": device,
        "SHARDKEEP_SHARE_GPU": "1",
        "SHARDKEEP_TIMEOUT": "60",
    }
    if device == "cuda":
        variables |= {"SHARDKEEP_TEST_GPU": "1", "NCCL_DEBUG": "WARN"}
    # The other programs use the NCCL that PyTorch has loaded here.
    if loaded := re.search(r"/.*/libnccl\.so\S*", Path("/proc/self/maps").read_text()):
        variables["SHARDKEEP_NCCL"] = loaded[0]
    return variables | dict(os.environ) | {"PYTHONPATH": variables["PYTHONPATH"]}


def run_phases(
    phases: Sequence[Phase],
    variables: Mapping[str, str],
    seconds: float,
    on_outcome: Callable[[Outcome], None],
) -> list[Outcome]:
    """A phase that hangs uses up only its share, and one that is quick leaves more to the rest."""
    end = time.monotonic() + seconds
    outcomes = []
    for index, phase in enumerate(phases):
        share = phase.weight / sum(later.weight for later in phases[index:])
        limit = max(share * (end - time.monotonic()) - 2 * GRACE_SECONDS, 1)
        with ThreadPoolExecutor(len(phase.parts)) as pool:
            running = [pool.submit(run_part, part, variables, limit) for part in phase.parts]
            for finished in as_completed(running):
                on_outcome(finished.result())
        outcomes += [finished.result() for finished in running]
    return outcomes


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    add = parser.add_argument
    add("--programs", type=Path, required=True, help="the built programs' folder")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    add("--only", metavar="TEXT", default="", help="run the parts that have this in their names")
    add("--log", type=Path, help="the file for all output; by default beside the programs' folder")
    add("--spent", type=float, default=0, help="the seconds that the bundle's build has taken")
    return parser.parse_args()


def choose(phases: Sequence[Phase], text: str) -> list[Phase]:
    chosen = [Phase(p.weight, [part for part in p.parts if text in part.name]) for p in phases]
    if not any(phase.parts for phase in chosen):
        names = "; ".join(part.name for phase in phases for part in phase.parts)
        sys.exit(f'no part has "{text}" in its name. The parts are: {names}.')
    return [phase for phase in chosen if phase.parts]


def main() -> None:
    start = time.monotonic()
    arguments = parse_arguments()
    programs, device = arguments.programs.resolve(), arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here. To rehearse the check without one, add --device cpu.")
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, which is no GPU run"
    phases = choose(phases_of(programs, device), arguments.only)
    log = (arguments.log or programs.parent / "gpu-check.log").resolve()
    try:
        log.write_text(f"PyTorch {torch.__version__} on {where}\n")
    except OSError as error:
        sys.exit(f"cannot write the log: {error}. Choose another file with --log.")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Dumping a part's memory would take minutes.

    def report(outcome: Outcome) -> None:
        print(outcome.headline() if outcome.passed else outcome.details(), flush=True)
        with log.open("a") as file:
            file.write(f"\n==== {outcome.headline()}\n{outcome.output}")

    left = BUDGET_SECONDS - arguments.spent - (time.monotonic() - start)
    outcomes = run_phases(phases, environment(device), left, report)
    print("\nSummary", *(outcome.summary() for outcome in outcomes), sep="\n")
    passed, seconds = sum(outcome.passed for outcome in outcomes), time.monotonic() - start
    print(f"{passed} of {len(outcomes)} passed in {seconds:.0f} s on {where}. All output: {log}")
    sys.exit(0 if passed == len(outcomes) else 1)


if __name__ == "__main__":
    main()
