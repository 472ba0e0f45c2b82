"""Trains a small GPT with Lightning: shardkeep run -n 2 examples/gpt_lightning.py TEXT

After a stop, the same command goes on where it was.
"""

import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from gpt_model import GPT, next_token_loss
from torch.utils.data import DataLoader, TensorDataset

from shardkeep.lightning import ShardkeepStrategy

CONTEXT = 32


class ByteModel(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.gpt = GPT(vocabulary=256, context=CONTEXT, layers=2, width=64)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = next_token_loss(self.gpt, batch[0])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


pl.seed_everything(0)
rows = torch.tensor(list(Path(sys.argv[1]).read_bytes())).unfold(0, CONTEXT + 1, CONTEXT)
trainer = pl.Trainer(
    strategy=ShardkeepStrategy("os_g"),  # This is the one line that differs from plain Lightning.
    max_steps=200,
    callbacks=[pl.callbacks.ModelCheckpoint("checkpoints", save_last=True)],
)
trainer.fit(ByteModel(), DataLoader(TensorDataset(rows), 8, shuffle=True), ckpt_path="last")
