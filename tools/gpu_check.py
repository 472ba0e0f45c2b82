"""Checks the CUDA path on a real GPU, within five minutes. docs/gpu.md describes it."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
BUDGET_SECONDS = 255  # The bundle first builds its extension.


@dataclass(frozen=True)
class Check:
    name: str
    command: list[str | Path]
    proof: str  # What the output must match, so that running nothing does not pass.


def checks_of_results(programs: Path, device: str) -> list[Check]:
    platform = "real_gpu" if device == "cuda" else "mixed_in_processes"
    script: list[str | Path] = [sys.executable, ROOT / "tests/support/loops_script.py"]
    launch: list[str | Path] = [programs / "shardkeep", "run", f"--device={device}"]
    checks = [
        Check(
            f"{suite} contract",
            [programs / "shardkeep_tests", f"--gtest_filter=Contract/{suite}Test.*/{platform}"],
            r"PASSED  \] [1-9]",
        )
        for suite in ("Device", "Communicator")
    ]
    checks.append(Check("one rank under plain python", script, f"of 1 agrees on {device}"))
    checks += [
        Check(f"two ranks, {mode}", [*launch, "-n2", f"--mode={mode}", *script], "1 of 2 agrees")
        for mode in ("daemon", "embedded")
    ]
    return checks


def measurements(programs: Path, device: str) -> list[Check]:
    update: list[str | Path] = [sys.executable, "-m", "bench.update", programs / "update_kernel"]
    benchmark = Check("update benchmark", [*update, device], "times as fast")
    # Last, since it leaves a stream stuck on purpose.
    probes = Check("open questions", [programs / "gpu_probes"], "dead process's event")
    return [benchmark, probes] if device == "cuda" else [benchmark]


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


def run(check: Check, device: str, end: float) -> bool:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            check.command, env=environment(device), stdout=log, stderr=log, start_new_session=True
        )
        try:
            verdict = "ok" if process.wait(max(end - start, 1)) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()
    if verdict == "ok" and not re.search(check.proof, output):
        verdict = "FAILED"
    shown = re.findall("finding: (.*)", output) if verdict == "ok" else output.splitlines()[-60:]
    headline = f"{verdict:<10}{check.name} ({time.monotonic() - start:.0f} s)"
    print("\n          ".join([headline, *shown]), flush=True)
    return verdict == "ok"


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check", description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the built programs' folder")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses")
    arguments = parser.parse_args()
    programs, device = arguments.programs.resolve(), arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here. To rehearse the check without one, add --device cpu.")

    start = time.monotonic()
    # Most of their time is spent starting up. A check that hangs must leave the others theirs.
    with ThreadPoolExecutor(5) as pool:
        checks = checks_of_results(programs, device)
        passed = list(pool.map(lambda c: run(c, device, start + 0.7 * BUDGET_SECONDS), checks))
    passed += [run(c, device, start + BUDGET_SECONDS) for c in measurements(programs, device)]
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU, which is no GPU run"
    print(f"{sum(passed)} of {len(passed)} passed in {time.monotonic() - start:.0f} s on {where}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
