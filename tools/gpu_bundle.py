"""Packs the GPU check for a machine without a network or our libraries.

python -m tools.gpu_bundle BUILD_DIRECTORY ARCHIVE
"""

import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import nanobind  # type: ignore[import-untyped]
import safetensors

from tools.build_record import ROOT, inputs_by_source, output_of

LIMIT_BYTES = 50 * 2**20
PROGRAMS = (
    "gpu_probes", "mps_client", "shardkeep", "shardkeep-coordinator", "shardkeep-worker",
    "shardkeep_tests", "update_kernel",
)  # fmt: skip
SCRIPTS = (
    "LICENSE", "bench/gpu_*.py", "bench/llama.py", "bench/report.py", "bench/update.py",
    "tests/gpu/*.py", "tests/support/*.py", "tools/gpu_check.py", "tools/gpu_part.py",
)  # fmt: skip
# The other machine's own must be used, since its Python has loaded them.
SYSTEM_LIBRARY = re.compile(r"(ld-linux|lib(c|m|dl|pthread|rt|resolv|stdc\+\+|gcc_s)\.so)")


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(source, target))


def add_programs(build: Path, bundle: Path) -> None:
    """With the shared libraries that they and the extension need."""
    for name in PROGRAMS:
        program = copy(build / "bin" / name, bundle / "bin" / name)
        for library in map(Path, re.findall(r"=> (/\S+)", output_of("ldd", program))):
            if not SYSTEM_LIBRARY.match(library.name):
                copy(library, bundle / "lib" / library.name)
        output_of("strip", program)
        output_of("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", program)


def add_extension_parts(build: Path, bundle: Path) -> None:
    link = output_of("ninja", "-C", build, "-t", "commands", "_native").splitlines()[-1]
    archives = {build / word for word in link.split() if word.endswith(".a")}
    if not any(archive.name == "libshardkeep_kernels.a" for archive in archives):
        sys.exit("this build has no CUDA kernels. Put nvcc on PATH, remove build/, and try again.")
    for archive in archives:
        if re.match("lib(shardkeep|cudart|gloo)", archive.name):
            copy(archive, bundle / "native/lib" / archive.name)

    extension = {
        path.resolve()
        for inputs in inputs_by_source(build).values()
        if any(path.match("client/python/*.cc") for path in inputs)
        for path in inputs
    }
    for header in extension:
        if header.is_relative_to(ROOT) and not header.is_relative_to(sys.prefix):
            copy(header, bundle / "native/include" / header.relative_to(ROOT))
        elif header.match("absl/base/config.h"):
            shutil.copytree(header.parents[1], bundle / "native/include/absl")
    shutil.copytree(Path(nanobind.cmake_dir()).parent, bundle / "native/nanobind")


def newest_version(bundle: Path, prefix: str) -> str:
    """Of the system's symbols that the bundle needs."""
    text = output_of("objdump", "-p", *bundle.glob("bin/*"), *bundle.glob("lib/*"))
    found: list[str] = re.findall(rf"{prefix}_([\d.]+)", text)
    return max(found, key=lambda version: list(map(int, version.split("."))))


def main(build: Path, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as directory:
        bundle = Path(directory, "shardkeep-gpu")
        shutil.copytree(ROOT / "tools/gpu_bundle_files", bundle)
        shutil.copytree(ROOT / "client/python/shardkeep", bundle / "shardkeep")
        # Its extension suits any Python. The second folder has its licence.
        for folder in Path(safetensors.__file__).parents[1].glob("safetensors*"):
            shutil.copytree(folder, bundle / folder.name)
        for script in (path for pattern in SCRIPTS for path in ROOT.glob(pattern)):
            copy(script, bundle / script.relative_to(ROOT))
        for name in ("bench", "tests", "tools"):  # Or an installed package of that name wins.
            (bundle / name / "__init__.py").touch()
        add_extension_parts(build, bundle)
        add_programs(build, bundle)
        with tarfile.open(archive, "w:gz") as tar:
            tar.add(bundle, bundle.name, filter=lambda m: None if "__pycache__" in m.name else m)
        needs = [f"{prefix}_{newest_version(bundle, prefix)}" for prefix in ("GLIBC", "GLIBCXX")]
    size = archive.stat().st_size
    print(f"{archive}: {size / 2**20:.0f} MiB, for a system with {' and '.join(needs)}.")
    print(f"There: tar xf {archive.name} && shardkeep-gpu/check")
    if size > LIMIT_BYTES:
        sys.exit(f"the bundle is larger than {LIMIT_BYTES // 2**20} MiB.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
