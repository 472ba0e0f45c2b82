"""The packages, used outside the checkout."""

import os
import re
import shutil
import sys
from unittest import mock

import pytest

from tests.deploy.containers import COMPILER, output_of
from tests.support.processes import BIN, ROOT, environment
from tests.support.s3 import S3

RUN = "new/bin/shardkeep", "run", "-n", 2
TRAINER = """
import torch, transformers
import shardkeep.hf

config = transformers.GPT2Config(vocab_size=16, n_embd=32, n_layer=1, n_head=2)
rows = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 64
arguments = transformers.TrainingArguments(
    "out", max_steps=30, learning_rate=0.01, logging_steps=1, use_cpu=True
)
trainer = shardkeep.hf.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)
trainer.train()
if trainer.is_world_process_zero():
    print("losses", *(trainer.state.log_history[step]["loss"] for step in (0, 29)), "")
"""


@pytest.fixture
def outside(tmp_path):
    """Returns a function that runs a command beside a copy of the examples."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    variables = environment(PYTHONPATH="", CXX=COMPILER)
    return lambda *command: output_of(*command, cwd=tmp_path, env=variables)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of(ROOT / "dev", "wheel", folder, env=environment(PYTHONPATH="", CXX=COMPILER))
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel_from_git(tmp_path_factory):
    """It is what `pip install` builds from the URL of the last commit, and then installs."""
    folder = tmp_path_factory.mktemp("git")
    output_of(sys.executable, "-m", "venv", "--upgrade-deps", folder)  # Older pip refuses git+file.
    # Within the source tree, a build finds the other builds' objects in ccache.
    variables = environment(PYTHONPATH="", SKBUILD_BUILD_DIR="build/from-git", CXX=COMPILER)
    source = f"shardkeep @ git+file://{ROOT}"
    output_of(folder / "bin/pip", "wheel", "-q", "--no-deps", "-w", folder, source, env=variables)
    (built,) = folder.glob("*.whl")
    return built


def install(outside, requirement):
    """uv links PyTorch from its cache, where pip would unpack it for minutes."""
    outside(sys.executable, "-m", "venv", "--without-pip", "new")
    outside(BIN / "uv", "pip", "install", "-q", "--python=new/bin/python", requirement, "tqdm")


def trains_with_torch(outside, _):
    script = ("examples/gpt.py", "--steps", 100, "--width", 64)
    for launcher in (RUN, ("new/bin/python",)):
        first, last = re.search(r"from (\S+) to (\S+)\. ", outside(*launcher, *script)).groups()
        assert float(last) < 0.7 * float(first)


def trains_with_hf(outside, folder):
    (folder / "script.py").write_text(TRAINER)
    first, last = re.search(r"losses (\S+) (\S+)", outside(*RUN, "script.py")).groups()
    assert float(last) < 0.7 * float(first)


def trains_with_lightning(outside, folder):
    outside(*RUN, "examples/gpt_lightning.py", ROOT / "LICENSE")
    assert (folder / "checkpoints/last.ckpt").exists()


def trains_with_paddle(outside, folder):
    outside(*RUN, "examples/paddle_stage2.py")
    assert (folder / "output/model.pdopt").exists()


def trains_into_s3(outside, _):
    with S3() as server, mock.patch.dict(os.environ, server.variables):
        server.make_bucket("bucket")
        variables = (f"{name}={value}" for name, value in server.variables.items())
        script = "examples/gpt.py", "--steps", 10, "--width", 64, "--checkpoint-dir=s3://bucket/run"
        outside("env", *variables, *RUN, *script)
        assert server.steps() == [10]


EXTRAS = {
    "torch": trains_with_torch,
    "hf": trains_with_hf,
    "lightning": trains_with_lightning,
    "paddle": trains_with_paddle,
    "torch,s3": trains_into_s3,
}


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("source", ["wheel", "wheel_from_git"])
def test_it_trains_with_each_extra(request, outside, tmp_path, source, extra):
    install(outside, f"{request.getfixturevalue(source)}[{extra}]")
    EXTRAS[extra](outside, tmp_path)
    shutil.rmtree(tmp_path / "new")


def test_the_wheel_needs_no_library_of_debians(outside, tmp_path, wheel):
    install(outside, wheel)
    (native,) = tmp_path.glob("new/lib/*/site-packages/shardkeep/_native*.so")
    system = set(re.findall(r"=> /(?:usr/)?lib\S*/lib([\w+]+)", outside("ldd", native)))
    assert system <= {"c", "m", "stdc++", "gcc_s", "z", "dl", "pthread", "rt", "resolv"}


def test_another_cmake_project_builds_the_example(outside, tmp_path):
    build = ROOT / "build/package"
    outside("cmake", "-GNinja", "-S", ROOT, "-B", build, "-DSHARDKEEP_TESTS=OFF")
    outside("cmake", "--build", build)
    outside("cmake", "--install", build, "--prefix", "installed")
    outside("cmake", "-S", "examples", "-B", "theirs", f"-DCMAKE_PREFIX_PATH={tmp_path}/installed")
    outside("cmake", "--build", "theirs")
    output = outside("installed/bin/shardkeep", "run", "-n", 2, "theirs/linear_regression")
    assert float(output.split()[-1]) < 1e-6
