"""Runs clang-tidy on the sources of a build, but not on those that have passed as they are now.

    python tools/tidy.py BUILD_DIRECTORY

A pass is remembered under the digest of all that it depends on: the tool, its settings, the compile
command, and every file that the compiler read for the source.
"""

import functools
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardkeep-tidy"
# The commands are GCC's, with options that Clang does not know.
TIDY = [
    "clang-tidy",
    "--quiet",
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-ignored-optimization-argument",
    "--extra-arg=-Wthread-safety",
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@functools.cache
def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def inputs_by_source(build: Path) -> dict[Path, list[Path]]:
    """Returns what the compiler read for each source, as Ninja has recorded it."""
    inputs = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        paths = [build / line.strip() for line in record.splitlines() if line.startswith(" ")]
        if paths:
            inputs[paths[0].resolve()] = paths
    return inputs


def check(build: Path, source: Path, conditions: str, inputs: list[Path]) -> bool:
    # Without the checkout's path, so that all checkouts share the cache.
    key = " ".join([conditions.replace(str(ROOT), ""), *map(digest_of, inputs)])
    passed = CACHE / hashlib.sha256(key.encode()).hexdigest()
    if passed.exists():
        return True
    result = subprocess.run([*TIDY, "-p", build, source], capture_output=True, text=True)
    if result.returncode == 0:
        passed.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    CACHE.mkdir(parents=True, exist_ok=True)
    inputs = inputs_by_source(build)
    tool = " ".join([*TIDY, output_of(TIDY[0], "--version"), digest_of(ROOT / ".clang-tidy")])
    commands = {
        Path(entry["file"]).resolve(): entry["command"]
        for entry in json.loads((build / "compile_commands.json").read_text())
    }
    foreign = (build, ROOT / ".venv")
    sources = [path for path in commands if not any(map(path.is_relative_to, foreign))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(
            pool.map(lambda path: check(build, path, tool + commands[path], inputs[path]), sources)
        )
    print(f"clang-tidy: {sum(results)} of {len(results)} sources are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
