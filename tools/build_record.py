"""What a Ninja build knows about itself."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def inputs_by_source(build: Path) -> dict[Path, list[Path]]:
    """Returns what the compiler read for each source, as Ninja has recorded it."""
    inputs = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        paths = [build / line.strip() for line in record.splitlines() if line.startswith(" ")]
        if paths:
            inputs[paths[0].resolve()] = paths
    return inputs
