"""The trainers' side of the tests of Hugging Face's Trainer."""

import copy
import sys

import accelerate
import peft
import pytest
import torch
import transformers

import shardkeep.hf
import shardkeep.torch as sk

STEPS, LENGTH = 6, 16
ROWS = [
    {"input_ids": row, "labels": row, "attention_mask": (torch.arange(LENGTH) < 14).long()}
    for row in torch.randint(64, (64, LENGTH), generator=torch.Generator().manual_seed(0))
]
VARIANTS = {
    "plain": {},
    "accumulating": {"gradient_accumulation_steps": 2, "gradient_checkpointing": True},
    "bf16": {"bf16": True},
    "lora": {"gradient_checkpointing": True},
}


def llama(lora=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")) if lora else model


def trainer_for(folder, variant="plain", level=None, model=None, **options):
    """Without a level it is the stock Trainer."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        learning_rate=0.01,
        adam_epsilon=1e-4,
        weight_decay=0.1,
        max_grad_norm=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=3,
        save_steps=3,
        use_cpu=True,
        disable_tqdm=True,
        **VARIANTS[variant],
    )
    arguments.per_device_train_batch_size = 8 // arguments.world_size
    if level:
        options |= {"sharding_level": level, "sharding_options": {"segment_size": 100}}
    kind = shardkeep.hf.Trainer if level else transformers.Trainer
    model = model or llama(variant == "lora")
    return kind(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:16], **options)


def history(trainer):
    keys = "loss", "grad_norm", "eval_loss"
    return torch.tensor(
        [log[key] for log in trainer.state.log_history for key in keys if key in log]
    )


def logits(model):
    with torch.no_grad():
        return model(ROWS[0]["input_ids"][None]).logits


def train_unsharded(folder):
    for variant in VARIANTS:
        trainer = trainer_for(f"{folder}/{variant}", variant)
        trainer.train()
        torch.save((history(trainer), logits(trainer.model)), f"{folder}/{variant}.pt")


def follows_the_stock_trainer(job, reference, folder, variant, level):
    expected_history, expected_logits = torch.load(reference / f"{variant}.pt")
    close = {"rtol": 0, "atol": 3e-2 if variant == "bf16" else 1e-4}
    trainer = trainer_for(folder, variant, level)
    trainer.train()
    trainer.save_model(folder / "final")
    job.barrier()
    torch.testing.assert_close(history(trainer), expected_history, **close)
    assert trainer.model_wrapped is trainer.model
    assert hasattr(trainer.model, "_original_forward") == (variant == "bf16")
    if variant == "lora":
        loaded = peft.PeftModel.from_pretrained(llama(), folder / "final")
        trained = [p for p in trainer.model.parameters() if p.requires_grad]
        assert len(trainer.optimizer.state) == len(trained) == 8
    else:
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "final")
    torch.testing.assert_close(logits(loaded), expected_logits, **close)

    # From its own checkpoint, and from the stock Trainer's.
    for source in (folder, reference / variant)[: 2 if variant == "plain" else 1]:
        resumed = trainer_for(folder / "resumed", variant, level)
        resumed.train(str(source / "checkpoint-3"))
        torch.testing.assert_close(history(resumed), expected_history, **close)


def trains_once(job, folder):
    trainer = trainer_for(folder, "accumulating", "os_g")
    trainer.train()
    return [log["loss"] for log in trainer.state.log_history if "loss" in log][-1]


def stock_tools_say_what_to_use(job, folder):
    model = llama()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plain = copy.deepcopy(model)
    sk.group_sharded_parallel(model, optimizer, "os_g")
    with pytest.raises(sk.UsageError, match=r"shardkeep\.hf\.Trainer"):
        trainer_for(folder, model=model, optimizers=(optimizer, None)).train()
    torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))

    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(sk.UsageError, match=r"shardkeep\.hf\.Accelerator"):
        accelerator.prepare(model)
    model = accelerator.prepare_model(model, evaluation_mode=True)
    optimizer = accelerator.prepare(optimizer)
    optimizer.param_groups[0]["lr"] = 0.1
    rows = torch.stack([row["input_ids"] for row in ROWS[:2]])
    accelerator.backward(model(rows[job.rank][None], labels=rows[job.rank][None]).loss)
    optimizer.step()
    plain(rows, labels=rows).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(logits(model), logits(plain))


if __name__ == "__main__":
    train_unsharded(sys.argv[1])
