"""Runs cases of trainer_cases.py: trainer_script.py FOLDER CASES OPTIONS, the last in JSON."""

import tests.support.warm  # noqa: F401

# isort: split
import json
import os
import sys
from pathlib import Path

import torch

from shardkeep.torch._state.optimizer import State
from tests.support import trainer_cases

del State.export  # No framework may gather an optimizer's whole state.

for case in sys.argv[2].split(","):
    (folder := Path(sys.argv[1], case)).mkdir(exist_ok=True)
    model, numbers = getattr(trainer_cases, case)(
        trainer_cases.Run(folder, **json.loads(sys.argv[3]))
    )
    weights = {name: p.detach().clone() for name, p in model.named_parameters()}
    buffers = dict(model.named_buffers()) if os.environ["RANK"] == "0" else {}
    torch.save([weights, buffers, numbers], folder / f"final-{os.environ['RANK']}.pt")
