"""examples/gpt_hybrid.py on eight ranks, against one plain process."""

import functools
import re

import gpt_hybrid as example
import pytest
import safetensors.torch
import torch
from gpt import read_text
from gpt_model import GPT, next_token_loss

from shardkeep.batches import samples_at
from tests.support.processes import ROOT, run


@functools.cache
def one_process(steps):
    """Returns the weights, and each step's loss and norm."""
    windows = torch.tensor(list(read_text(None, example.CONTEXT).encode())).unfold(
        0, example.CONTEXT + 1, 1
    )
    torch.manual_seed(0)
    model = GPT(example.BYTES, example.CONTEXT, example.LAYERS, example.WIDTH, tied=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    course = {}
    for step in range(steps):
        batch = samples_at(step * example.BATCH, range(example.BATCH), len(windows), seed=0)
        loss = next_token_loss(model, windows[batch])
        loss.backward()
        course[step] = [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert min(norm for _, norm in course.values()) > 1
    return model.state_dict(), course


def train(folder, steps, ranks, pp, mp, *flags, level="os_g", **variables):
    """Checks the run, and returns its steps and what it has said."""
    script = (ROOT / "tests/support/example_script.py", "gpt_hybrid", "--level", level)
    options = ("--pp", pp, "--mp", mp, "--steps", steps, "--checkpoint-dir", folder)
    result = run("shardkeep", "run", "-n", ranks, *flags, *script, *options, **variables)
    assert result.returncode == 0, result.stderr
    assert "drift apart" not in result.stderr
    lines = re.findall(r"step (\d+): loss (\S+), gradient norm (\S+)", result.stdout)
    course = {int(step): [float(loss), float(norm)] for step, loss, norm in lines}
    weights, expected = one_process(steps)
    torch.testing.assert_close(course, {step: expected[step] for step in course}, rtol=1e-4, atol=0)
    assert run("shardkeep", "checkpoint", "export", folder).returncode == 0
    exported = safetensors.torch.load_file(folder / "model.safetensors")
    torch.testing.assert_close(exported, dict(weights), rtol=0, atol=1e-4)
    return [int(step) for step, _, _ in lines], result.stderr


def test_three_kinds_of_parallelism_outlive_a_trainer_and_resume_as_one_kind(tmp_path):
    steps, said = train(tmp_path, 6, 8, 2, 2, STRIKE=f"{tmp_path} 5 3 trainer")
    assert sorted(set(steps)) == list(range(6))
    assert steps == sorted(steps)
    assert said.count("goes on at step 3, from the job's live state") == 8

    assert train(tmp_path, 9, 2, 1, 1)[0] == [6, 7, 8]
    assert train(tmp_path, 11, 4, 1, 4, level="p_g_os")[0] == [9, 10]


@pytest.mark.parametrize(("pp", "mp", "level"), [(2, 1, "os"), (1, 2, "p_g_os")])
def test_a_worker_is_replaced_from_the_twin_in_its_shard_group(tmp_path, pp, mp, level):
    flags = ("--replicas", 1, "--transport", "gloo")
    _, said = train(tmp_path, 4, 4, pp, mp, *flags, level=level, STRIKE=f"{tmp_path} 3 2 worker")
    assert said.count("goes on at step 2, from the job's live state") == 4
