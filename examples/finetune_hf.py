"""Fine-tunes a language model on a text: shardkeep run -n 2 examples/finetune_hf.py TEXT

It outlives a killed rank. After a stop, such as by SIGTERM, add `--resume`. With `--level stock` it
is the stock Trainer, to compare with.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers

import shardkeep.hf


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path)
    add("--model", default="distilbert/distilgpt2")
    add("--level", default="os_g", choices=["os", "os_g", "p_g_os", "stock"])
    add("--steps", type=int, default=20)
    add("--batch", type=int, default=8, help="sequences in a step, over all ranks")
    add("--length", type=int, default=64)
    add("--output", type=Path, default=Path("finetuned"))
    add("--resume", action="store_true", help="from where the last run in the output ended")
    return parser.parse_args()


def main(options: argparse.Namespace) -> None:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    for module in model.modules():  # Without dropout, runs on any number of ranks agree.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in tokens.split(options.length)[:-1]]

    arguments = transformers.TrainingArguments(
        str(options.output),
        max_steps=options.steps,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
    )
    arguments.per_device_train_batch_size = options.batch // arguments.world_size
    if options.level == "stock":
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    else:
        trainer = shardkeep.hf.Trainer(
            model, arguments, train_dataset=rows, sharding_level=options.level
        )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.output)
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        (options.output / "losses.json").write_text(json.dumps(losses))


if __name__ == "__main__":
    main(parse())
