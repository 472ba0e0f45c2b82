"""Weights that leave through other libraries."""

import functools
import tempfile

import pytest
import safetensors.torch
import torch
import transformers

from tests.support.models import weights, wrapped
from tests.support.runs import assert_agrees, sample


def tiny_llama(run, reload):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model, optimizer = wrapped(run, transformers.LlamaForCausalLM(config))

    def loss_of(step, rank):
        tokens = sample(step, rank, shape=(2, 8, 32)).argmax(2)
        return model(tokens, labels=tokens).loss

    loaded = []
    for step in range(2):
        run.backward(functools.partial(loss_of, step))
        optimizer.step()
        optimizer.zero_grad()
        model.generate(
            torch.ones(1, 1).long(), min_new_tokens=3, max_new_tokens=3 + 7 * run.ranks[0]
        )
        with tempfile.TemporaryDirectory() as folder:
            loaded.append(weights(reload(model, folder)))
    return weights(model), loaded


def through_save_pretrained(model, folder):
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


def through_safetensors(model, folder):
    safetensors.torch.save_model(model, f"{folder}/file")
    with torch.random.fork_rng():
        plain = type(model)(model.config)
    safetensors.torch.load_model(plain, f"{folder}/file")
    return plain


@pytest.mark.parametrize("reload", [through_save_pretrained, through_safetensors])
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_plain_model_loads_what_was_saved(cluster_of, ranks, reload, level):
    assert_agrees(cluster_of(ranks), functools.partial(tiny_llama, reload=reload), level=level)
