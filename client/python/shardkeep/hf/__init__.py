"""Runs Hugging Face's Trainers and Accelerate on Shardkeep. docs/huggingface.md is the guide."""

from shardkeep.hf._accelerator import Accelerator
from shardkeep.hf._trainer import Trainer, sharded

__all__ = ["Accelerator", "Trainer", "sharded"]
