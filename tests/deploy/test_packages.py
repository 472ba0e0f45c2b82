"""The packages, used outside the checkout."""

import re
import shutil
import sys

import pytest

from tests.deploy.containers import COMPILER, output_of
from tests.support.processes import ROOT, environment


@pytest.fixture
def outside(tmp_path):
    """Returns a function that runs a command beside a copy of the examples."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    # Within the source tree, a build finds the other builds' objects in ccache.
    variables = environment(PYTHONPATH="", SKBUILD_BUILD_DIR="build/from-git", CXX=COMPILER)
    return lambda *command: output_of(*command, cwd=tmp_path, env=variables)


def assert_trains(outside, requirement):
    outside(sys.executable, "-m", "venv", "--upgrade-deps", "new")  # Older pip refuses git+file.
    outside("new/bin/pip", "install", "-q", requirement, "tqdm")
    script = ("examples/gpt.py", "--steps", 100, "--width", 64)
    for launcher in (("new/bin/shardkeep", "run", "-n", 2), ("new/bin/python",)):
        first, last = re.search(r"from (\S+) to (\S+)\. ", outside(*launcher, *script)).groups()
        assert float(last) < 0.7 * float(first)


def test_the_wheel_trains_and_needs_no_library_of_debians(outside, tmp_path):
    outside(ROOT / "dev", "wheel", tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").iterdir()
    assert_trains(outside, f"{wheel}[torch]")
    (native,) = tmp_path.glob("new/lib/*/site-packages/shardkeep/_native*.so")
    system = set(re.findall(r"=> /(?:usr/)?lib\S*/lib([\w+]+)", outside("ldd", native)))
    assert system <= {"c", "m", "stdc++", "gcc_s", "z", "dl", "pthread", "rt", "resolv"}
    shutil.rmtree(tmp_path / "new")


def test_the_last_commit_installs_from_git_and_trains(outside, tmp_path):
    assert_trains(outside, f"shardkeep[torch] @ git+file://{ROOT}")
    shutil.rmtree(tmp_path / "new")


def test_another_cmake_project_builds_the_example(outside, tmp_path):
    build = ROOT / "build/package"
    outside("cmake", "-GNinja", "-S", ROOT, "-B", build, "-DSHARDKEEP_TESTS=OFF")
    outside("cmake", "--build", build)
    outside("cmake", "--install", build, "--prefix", "installed")
    outside("cmake", "-S", "examples", "-B", "theirs", f"-DCMAKE_PREFIX_PATH={tmp_path}/installed")
    outside("cmake", "--build", "theirs")
    output = outside("installed/bin/shardkeep", "run", "-n", 2, "theirs/linear_regression")
    assert float(output.split()[-1]) < 1e-6
