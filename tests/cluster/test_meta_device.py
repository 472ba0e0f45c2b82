"""Models that no process ever holds whole."""

import functools
import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.models import WIDTH, adamw, mlp, train, weights
from tests.support.runs import Sharded, assert_agrees, run_sharded


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.body = mlp()
        self.last = nn.Linear(WIDTH, WIDTH)
        self.last.weight = self.first.weight
        self.register_buffer("gain", torch.linspace(1, 2, WIDTH))

    def reset_parameters(self):
        self.body[4].weight.data.mul_(0.5)  # A parent may go over its children.
        self.gain.copy_(torch.linspace(1, 2, WIDTH))

    def forward(self, x):
        return self.last(self.body(self.first(x))) * self.gain


def reset(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


def reset_after_emptying(module):
    module.to_empty(device="cpu", recurse=False)
    reset(module)


def from_init_fn(run, init_fn=reset):
    with torch.device("meta" if isinstance(run, Sharded) else "cpu"):
        model = Net()
    optimizer = adamw(model.parameters())
    torch.manual_seed(run.ranks[0])
    if isinstance(run, Sharded):
        run.wrap(model, optimizer, init_fn=init_fn)
    else:
        model.apply(init_fn)
    train(run, model, optimizer)
    return weights(model)


@pytest.mark.parametrize("init_fn", [reset, reset_after_emptying])
@pytest.mark.parametrize("ranks", [2, 3])
def test_init_fn_gives_what_the_first_rank_would_have_built(cluster_of, ranks, init_fn, level):
    assert_agrees(cluster_of(ranks), functools.partial(from_init_fn, init_fn=init_fn), level=level)


def stored():
    torch.manual_seed(7)
    return {name: value for name, value in Net().state_dict().items() if name != "first.weight"}


def from_files(run, path):
    with torch.device("meta" if isinstance(run, Sharded) else "cpu"):
        model = Net()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)
    if isinstance(run, Sharded):
        run.wrap(model, optimizer, weights=path)
    else:
        model.load_state_dict(stored(), strict=False)
    train(run, model, optimizer)
    return weights(model)


@pytest.mark.parametrize("form", ["all.safetensors", "parts", "parts/m.safetensors.index.json"])
def test_weights_stream_from_safetensors(cluster_of, tmp_path, form, level):
    tensors = stored()
    save_file(tensors, tmp_path / "all.safetensors")
    (tmp_path / "parts").mkdir()
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"parts/{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (tmp_path / "parts/m.safetensors.index.json").write_text(json.dumps(index))
    assert_agrees(cluster_of(3), functools.partial(from_files, path=tmp_path / form), level=level)


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda tensors: tensors.pop("gain"), '"gain" is on the meta device'),
        (
            lambda tensors: tensors.update(gain=torch.ones(3)),
            '"gain" is [12] in the model, but [3]',
        ),
        (lambda tensors: tensors.update(other=tensors.pop("last.bias")), 'lacks "last.bias", and'),
        (None, "cannot read"),
    ],
)
def test_files_that_do_not_fit_are_refused(cluster_of, tmp_path, change, text):
    path, tensors = tmp_path / "model.safetensors", stored()
    if change:
        change(tensors)
        save_file(tensors, path)
    loop = functools.partial(from_files, path=path)
    outcomes = cluster_of(2).attempt(run_sharded, loop=loop, level="p_g_os")
    assert_all_fail(outcomes, sk.UsageError, text)


def only_weights(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight)


def only_emptied(module):
    module.to_empty(device="cpu", recurse=False)


def only_layers(module):
    if isinstance(module, nn.Linear):
        module.reset_parameters()


@pytest.mark.parametrize(
    ("init_fn", "text"),
    [
        (None, "Pass init_fn or weights"),
        (only_weights, 'init_fn has not filled "first.bias"'),
        (only_emptied, 'init_fn has not filled "first.weight"'),
        (only_layers, 'init_fn has not filled "gain"'),
    ],
)
def test_what_is_left_unfilled_is_named(cluster_of, init_fn, text, level):
    loop = functools.partial(from_init_fn, init_fn=init_fn)
    assert_all_fail(cluster_of(2).attempt(run_sharded, loop=loop, level=level), sk.UsageError, text)


def only_layers_on_the_first_rank(module):
    (reset if sk.init().rank else only_layers)(module)


def test_a_rank_that_cannot_wrap_tells_the_others_why(cluster_of, level):
    loop = functools.partial(from_init_fn, init_fn=only_layers_on_the_first_rank)
    outcomes = cluster_of(2).attempt(run_sharded, loop=loop, level=level)
    assert_all_fail(outcomes, sk.UsageError, 'init_fn has not filled "gain"')


def with_a_buffer(run, dtype):
    with torch.device("meta"):
        model = mlp()
        model.register_buffer("mask", torch.ones(3, dtype=dtype))
    run.wrap(model, adamw(model.parameters()), init_fn=reset)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_an_unfilled_buffer_of_any_type_is_named(cluster_of, dtype):
    loop = functools.partial(with_a_buffer, dtype=dtype)
    outcomes = cluster_of(2).attempt(run_sharded, loop=loop, level="p_g_os")
    assert_all_fail(outcomes, sk.UsageError, 'init_fn has not filled "mask"')


def with_a_new_head(run, path):
    model = Net()
    with pytest.warns(UserWarning, match='lacks "last.bias"'):
        run.wrap(model, adamw(model.parameters()), weights=path)
    return model.first.bias.detach().clone()


def test_a_parameter_that_the_files_lack_draws_a_warning(cluster_of, tmp_path):
    tensors = stored()
    del tensors["last.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    loop = functools.partial(with_a_new_head, path=tmp_path)
    results = cluster_of(2).run(run_sharded, loop=loop, level="p_g_os")
    torch.testing.assert_close(results, [tensors["first.bias"]] * 2)
