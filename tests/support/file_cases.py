"""The trainers' side of test_model_files.py."""

import json
import shutil
import warnings
from unittest import mock

import huggingface_hub
import peft
import pytest
import safetensors
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardkeep.torch as sk
from tests.support.processes import run
from tests.support.runs import assert_identical

SIZES = {
    "vocab_size": 24, "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1,
}  # fmt: skip
TOKENS = torch.arange(3, 9)[None]


def llama(seed=0, kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(seed)
    return kind(transformers.LlamaConfig(**SIZES, **options))


def own_folder(job, folder):
    (own := folder / str(job.rank)).mkdir()
    return own


def loaded(build, weights, level):
    with torch.device("meta"):
        model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"init_fn": getattr(model, "_init_weights", None), "segment_size": 0}
    with warnings.catch_warnings(action="ignore"):
        sk.group_sharded_parallel(model, optimizer, level, weights=weights, **options)
    return model


def tensors(model):
    return {
        name: t.detach().clone()
        for name, t in (model.state_dict() | dict(model.named_buffers())).items()
    }


def assert_as_from_pretrained(kind, folder, level, weights=None):
    model = loaded(
        lambda: kind(kind.config_class.from_pretrained(folder)), weights or folder, level
    )
    assert_identical(tensors(model), tensors(kind.from_pretrained(folder)))


def old_names(job, folder, level):
    """The file is that of a model with two heads, and has the names of the first BERT."""
    torch.manual_seed(0)
    saved, folder = (
        transformers.BertForPreTraining(transformers.BertConfig(**SIZES)),
        own_folder(job, folder),
    )
    saved.config.save_pretrained(folder)
    stored = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): p + 0.5
        for name, p in saved.requires_grad_(False).named_parameters()
    }
    save_file(stored, folder / "model.safetensors")
    for kind in (transformers.BertForMaskedLM, transformers.BertModel):
        assert_as_from_pretrained(kind, folder, level)


def split_experts(job, folder, level):
    torch.manual_seed(0)
    kind, folder = transformers.MixtralForCausalLM, own_folder(job, folder)
    kind(transformers.MixtralConfig(**SIZES, num_local_experts=11)).save_pretrained(folder)
    assert any("experts.10." in name for name in load_file(folder / "model.safetensors"))
    assert_as_from_pretrained(kind, folder, level)


def new_head(job, folder, level):
    (saved := llama()).save_pretrained(folder := own_folder(job, folder))
    model = loaded(lambda: llama(1, transformers.LlamaForTokenClassification), folder, level)
    assert_identical(tensors(model.model), tensors(saved.model))
    assert 0 < model.score.weight.std() < 0.05


def lora(job, folder, level):
    (saved := llama()).save_pretrained(folder := own_folder(job, folder))
    config = peft.LoraConfig(r=2, modules_to_save=["lm_head"])
    model = loaded(lambda: peft.get_peft_model(llama(1), config), folder, level)
    assert_identical(model(TOKENS).logits, saved(TOKENS).logits)
    assert all(p.abs().sum() > 0 for name, p in model.named_parameters() if "lora_A" in name)


def under_wrappers(job, folder, level):
    def build():
        model = llama(1, use_cache=False)
        model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
        return torch.compile(model, backend="eager")

    (saved := llama()).save_pretrained(folder := own_folder(job, folder))
    model = loaded(build, folder, level)
    assert_identical(*([p.detach().clone() for p in own.parameters()] for own in (model, saved)))


def pickled(job, folder, level):
    (saved := llama(tie_word_embeddings=True)).config.save_pretrained(
        folder := own_folder(job, folder)
    )
    torch.save(saved.state_dict(), folder / "pytorch_model.bin")
    assert_as_from_pretrained(type(saved), folder, level)


def beside_older_files(job, folder, level):
    llama(1).save_pretrained(folder := own_folder(job, folder), max_shard_size="2KB")
    save_file(llama(2).state_dict(), folder / "model.safetensors")
    save_file(llama(3).state_dict(), folder / "other.safetensors")
    assert_as_from_pretrained(transformers.LlamaForCausalLM, folder, level)


def with_an_index(job, folder, level):
    folder, files = own_folder(job, folder), {"weight": "a.safetensors", "bias": "b.safetensors"}
    for value, file in enumerate(files.values()):
        save_file(
            {"weight": torch.full((2, 2), value + 0.0), "bias": torch.full((2,), value + 0.0)},
            folder / file,
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    model = loaded(lambda: nn.Linear(2, 2), folder, level)
    assert (model.weight.sum(), model.bias.sum()) == (0, 2)


def on_the_hub(job, folder, level):
    model, commit = own_folder(job, folder) / "models--someone--tiny", "0" * 40
    llama().save_pretrained(snapshot := model / "snapshots" / commit)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    offline = {"HF_HUB_CACHE": str(model.parent), "HF_HUB_OFFLINE": True}
    with mock.patch.multiple(huggingface_hub.constants, **offline):
        assert_as_from_pretrained(transformers.LlamaForCausalLM, snapshot, level, "someone/tiny")
        with pytest.raises(sk.UsageError, match=r"found no model\.safetensors in someone/other"):
            loaded(llama, "someone/other", level)


def refusals(job, folder, level):
    folder, name = own_folder(job, folder), "model.layers.0.mlp.up_proj.weight"
    plain = llama().state_dict()

    def assert_refused(text, files, build=llama):
        shutil.rmtree(folder)
        folder.mkdir()
        for file, content in files.items():
            if file.endswith(".json"):
                (folder / file).write_text(json.dumps(content))
            else:
                save_file(content, folder / file)
        with pytest.raises((sk.UsageError, sk.StepAborted), match=text):
            loaded(build, folder, level)

    tied, usual = lambda: llama(tie_word_embeddings=True), "model.safetensors"
    assert_refused("are one tensor in the model, but have different values", {usual: plain}, tied)
    narrow = {name: plain[name].to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.ones(1)}
    assert_refused("is quantised", {usual: plain | narrow})
    assert_refused("is quantised", {usual: plain | {name: plain[name].char()}})
    packed = {key.replace("up_proj.weight", "up_proj.qweight"): own for key, own in plain.items()}
    assert_refused(f'lacks "{name}" and 1 more, and has', {usual: packed})
    quantised = {"quantization_config": {"quant_method": "gptq"}}
    assert_refused("is quantised", {usual: packed, "config.json": quantised})
    assert_refused("is both in", {"a.safetensors": plain, "b.safetensors": plain})
    assert_refused("has a peft adapter", {usual: plain, "adapter_config.json": {}})
    index = {"weight_map": {"absent": "a.safetensors"}}
    assert_refused("which lacks it", {"a.safetensors": plain, f"{usual}.index.json": index})


def many_tensors(job, folder, level):
    def build():
        return nn.ParameterList(torch.full((2,), float(number)) for number in range(200))

    save_file(build().state_dict(), file := own_folder(job, folder) / "all.safetensors")
    with mock.patch.object(safetensors, "safe_open", wraps=safetensors.safe_open) as opening:
        model = loaded(build, file, level)
    assert opening.call_count == 2
    assert_identical(tensors(model), tensors(build()))


def exported(job, folder, level):
    model = llama(tie_word_embeddings=True)
    expected = {name: value.bfloat16() for name, value in model.state_dict().items()}
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sk.group_sharded_parallel(torch.compile(model, backend="eager"), optimizer, level)
    sk.save(folder / "ckpt", optimizer).result()
    model.config.save_pretrained(output := own_folder(job, folder))
    command = "shardkeep", "checkpoint", "export", folder / "ckpt", output
    sharding = "--dtype", "bfloat16", "--shard-gb", 2e-6
    assert run(*command, *sharding).returncode == 0
    files = [load_file(path) for path in output.glob("model-*.safetensors")]
    assert len(files) > 2
    assert max(sum(tensor.nbytes for tensor in file.values()) for file in files) <= 2000
    assert_identical(type(model).from_pretrained(output, dtype="bfloat16").state_dict(), expected)
    assert run(*command).returncode == 0
    assert "would be loaded in place of the new files" in run(*command, *sharding).stderr
