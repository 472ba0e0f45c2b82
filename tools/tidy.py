"""Runs clang-tidy on the sources of a build, but not on those that have passed as they are now.

    python -m tools.tidy BUILD_DIRECTORY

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

from tools.build_record import ROOT, inputs_by_source, output_of

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardkeep-tidy"
VENV = ROOT / ".venv"
# The commands are GCC's, with options that Clang does not know.
TIDY = [
    str(VENV / "bin/clang-tidy"),
    "--quiet",
    f"--config-file={ROOT / '.clang-tidy'}",
    "--extra-arg=-Wno-unknown-warning-option",
    "--extra-arg=-Wno-ignored-optimization-argument",
    "--extra-arg=-Wno-deprecated-declarations",  # GCC checks ours, and Clang faults libstdc++.
    "--extra-arg=-Wthread-safety",
]


@functools.cache
def digest_of(path: Path) -> str:
    # Without the checkout's path, so that all checkouts share the cache.
    return hashlib.sha256(path.read_bytes().replace(bytes(ROOT), b"")).hexdigest()


def is_own_source(build: Path, path: Path) -> bool:
    return path.suffix == ".cc" and not any(map(path.resolve().is_relative_to, (build, VENV)))


def check(build: Path, source: Path, conditions: str, inputs: list[Path]) -> bool:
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
    # Clang cannot read nvcc's commands. The kernels' own code is in a header, which the tests use.
    sources = [s for s in commands if any(is_own_source(build, i) for i in inputs.get(s, ()))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(
            pool.map(lambda path: check(build, path, tool + commands[path], inputs[path]), sources)
        )
    print(f"clang-tidy: {sum(results)} of {len(results)} batches of sources are clean")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
