"""Runs one part of the GPU check, which may fail, hang or crash without harming the others."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# A part that is out of time gets this long to print its stacks, and as long again to die.
GRACE_SECONDS = 1
SHOWN_LINES = 60


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str | Path]
    proof: str  # What the output must match, so that running nothing does not pass.


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str
    seconds: float
    output: str

    @property
    def passed(self) -> bool:
        return self.verdict == "ok"

    def headline(self) -> str:
        return f"{self.verdict:<10}{self.name} ({self.seconds:.0f} s)"

    def summary(self) -> str:
        """The verdict, and the lines that the part has marked as findings."""
        return _indent([self.headline(), *re.findall("finding: (.*)", self.output)])

    def details(self) -> str:
        """The verdict and the output. A long one keeps its start, where the cause often is."""
        lines, half = self.output.splitlines(), SHOWN_LINES // 2
        if len(lines) > SHOWN_LINES:
            lines[half:-half] = [f"({len(lines) - SHOWN_LINES} lines are only in the log)"]
        return _indent([self.headline(), *lines])


def _indent(lines: Sequence[str]) -> str:
    return "\n          ".join(lines)


def _signal_all(process: subprocess.Popen[bytes], signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal_number)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)


def _await_verdict(process: subprocess.Popen[bytes], seconds: float) -> str:
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        _signal_all(process, signal.SIGABRT)  # On which Python prints where each thread is.
        return "TIMED OUT"
    finally:
        _signal_all(process, signal.SIGKILL)
    return "ok" if code == 0 else "FAILED" if code > 0 else "CRASHED"


def run_part(part: Part, variables: Mapping[str, str], seconds: float) -> Outcome:
    """Ends the part's process group after `seconds`, which it finds in $GPU_CHECK_SECONDS."""
    start = time.monotonic()
    own = {"GPU_CHECK_SECONDS": str(seconds), "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                part.command,
                env={**variables, **own},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return Outcome(part.name, "FAILED", 0, f"It cannot be started: {error}")
        verdict = _await_verdict(process, seconds)
        log.seek(0)
        output = log.read()
    if verdict == "ok" and not re.search(part.proof, output):
        verdict, output = "FAILED", f'{output}\nIts output lacks "{part.proof}".'
    return Outcome(part.name, verdict, time.monotonic() - start, output)
