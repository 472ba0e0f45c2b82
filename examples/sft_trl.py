"""Fine-tunes a language model with TRL: shardkeep run -n 2 examples/sft_trl.py TEXT

Each paragraph of the text is one sample. After a stop, add `--resume`.
"""

import argparse
from pathlib import Path

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

import shardkeep.hf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--resume", action="store_true")
options = parser.parse_args()

paragraphs = options.text.read_text(encoding="utf-8-sig").split("\n\n")
config = SFTConfig(
    "finetuned",
    max_steps=options.steps,
    max_length=64,
    per_device_train_batch_size=2,
    use_cpu=not torch.cuda.is_available(),
    bf16=torch.cuda.is_available(),
)
trainer = shardkeep.hf.sharded(SFTTrainer)(  # This is the one line that differs from plain TRL.
    options.model, config, train_dataset=Dataset.from_dict({"text": paragraphs})
)
trainer.train(resume_from_checkpoint=options.resume)
trainer.save_model()
