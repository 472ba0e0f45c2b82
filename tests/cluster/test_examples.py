"""The examples, run as their users would."""

import re
from subprocess import PIPE

import pytest
import torch
from gpt import read_text

from tests.support.processes import DEADLINE, ROOT, run, started, words

GPT = ROOT / "examples/gpt.py"
WARM_GPT = ROOT / "tests/support/example_script.py", "gpt"


def losses_in(path):
    return torch.tensor([float(line) for line in path.read_text().split()])


def test_the_demo_follows_one_process(tmp_path):
    steps = ("--steps", 100, "--layers", 2, "--width", 64, "--losses")
    sharded = run("shardkeep", "run", "-n", 2, GPT, *steps, tmp_path / "sharded")
    assert sharded.returncode == 0, sharded.stderr
    plain = run("python", *WARM_GPT, "--engine", "plain", *steps, tmp_path / "plain")
    assert plain.returncode == 0, plain.stderr

    expected = losses_in(tmp_path / "plain.0")
    actual = (losses_in(tmp_path / "sharded.0") + losses_in(tmp_path / "sharded.1")) / 2
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    assert actual[-1] < 0.7 * actual[0]
    assert "tokens/s" in sharded.stderr
    table = [line.split()[0] for line in sharded.stdout.splitlines()[-5:]]
    assert table == ["stage", "reduce", "vote", "update", "broadcast"]


def test_another_process_writes_with_the_demos_live_weights(tmp_path):
    job = words("shardkeep", "run", "-n", 2, *WARM_GPT, "--width", 64, "--steps", 10**6)
    with started(job, stderr=PIPE, text=True) as launcher:
        address = next(
            m[1] for m in map(re.compile(r".*--coordinator ([\d.:]+)").match, launcher.stderr) if m
        )
        options = "--coordinator", address, "--width", 64, "--every", 20
        with started(words("python", WARM_GPT[0], "gpt_watch", *options), stdout=PIPE) as watcher:
            first, second = (int(watcher.stdout.readline().split()[1][:-1]) for _ in range(2))
            assert second >= first + 20
            launcher.terminate()
            assert watcher.wait(DEADLINE) == 0


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_demo_reads_utf_8_with_or_without_a_mark(tmp_path, encoding):
    (tmp_path / "text").write_bytes("Grüße\r\n你好\n".encode(encoding))
    assert read_text(tmp_path / "text", context=2) == "Grüße\n你好\n"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32", "latin-1"])
def test_the_demo_refuses_other_encodings(tmp_path, encoding):
    (tmp_path / "text").write_bytes(
        ("Grüße" if encoding == "latin-1" else "Hello").encode(encoding)
    )
    with pytest.raises(SystemExit, match=r"is not UTF-8 text .* Save it as UTF-8"):
        read_text(tmp_path / "text", context=2)


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_cpp_example_learns(ranks):
    result = run("shardkeep", "run", "-n", ranks, ROOT / "build/python/bin/linear_regression")
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses[0] > 1
    assert losses[-1] < 1e-6


def test_the_demo_follows_one_process_with_muon(tmp_path):
    script = (*WARM_GPT, "--optimizer", "muon", "--steps", 40, "--width", 64, "--losses")
    sharded = run("shardkeep", "run", "-n", 2, *script, tmp_path / "sharded")
    plain = run("python", *script, tmp_path / "plain", "--engine", "plain")
    assert (sharded.returncode, plain.returncode) == (0, 0), sharded.stderr + plain.stderr
    actual = (losses_in(tmp_path / "sharded.0") + losses_in(tmp_path / "sharded.1")) / 2
    torch.testing.assert_close(actual, losses_in(tmp_path / "plain.0"), rtol=0, atol=1e-3)
    assert actual[-1] < 0.8 * actual[0]


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_demo_outlives_its_chaos_with_the_same_losses(tmp_path, optimizer):
    script = (*WARM_GPT, "--optimizer", optimizer, "--steps", 12, "--width", 64, "--losses")
    calm = run("shardkeep", "run", "-n", 2, *script, tmp_path / "calm")
    wild = run("shardkeep", "run", "-n", 2, "--replicas", 1, *script, tmp_path / "wild", "--chaos")
    assert (calm.returncode, wild.returncode) == (0, 0), wild.stderr
    assert "rank 1's worker" in wild.stderr
    assert "No step was lost" in wild.stdout
    for rank in range(2):
        assert (tmp_path / f"wild.{rank}").read_text() == (tmp_path / f"calm.{rank}").read_text()
