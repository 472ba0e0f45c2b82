"""Models that an earlier release has pickled whole still open, and compute as they did.

Such a pickle refers to the hooks that wrapping adds by module and name, so those must not move.
Each fixture holds a model, wrapped at "p_g_os" with `sync_buffers`, an input and its output.
PyTorch's model also had `param_dtype`, and an output layer that is tied to its embedding.
"""

import zipfile

import pytest
import torch

from tests.support.processes import ROOT, run

pytestmark = pytest.mark.quick
FIXTURES = ROOT / "tests/fixtures"

PADDLE = """
import pickle, sys, numpy, paddle
with open(sys.argv[1], "rb") as file:
    model, inputs, expected = pickle.load(file)
outputs = model(paddle.to_tensor(inputs))
numpy.testing.assert_allclose(outputs.numpy(), expected, rtol=1e-4, atol=1e-5)
outputs.sum().backward()
assert model[0].weight.grad is not None
"""


def test_a_pytorch_model_opens_and_runs():
    path = FIXTURES / "pickled-model.pt"
    pickled = zipfile.ZipFile(path).read("pickled-model/data.pkl")
    for name in (b"_ModelHook", b"_CastInputs", b"_CastOutputs", b"_after_forward"):
        assert name in pickled
    model, inputs, expected = torch.load(path, weights_only=False)
    outputs = model(inputs)
    torch.testing.assert_close(outputs, expected, rtol=0.02, atol=0.02)  # It runs in bfloat16.
    outputs.sum().backward()
    assert model[0].weight.grad is not None


def test_a_paddle_model_opens_and_runs():
    path = FIXTURES / "pickled-model.paddle"
    assert b"Inert" in path.read_bytes()
    result = run("python", "-c", PADDLE, path)
    assert result.returncode == 0, result.stderr
