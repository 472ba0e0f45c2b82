"""Runs an example with a warm start: example_script.py MODULE ARGUMENTS.

With STRIKE="FOLDER RANK CALL VICTIM", that rank kills its trainer or worker at that call of
clip_grad_norm_, once.
"""

import tests.support.warm  # noqa: F401

# isort: split
import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

import torch

from tests.support.processes import status


def strike_once(folder, rank, call, victim):
    stock, calls, mark = torch.nn.utils.clip_grad_norm_, itertools.count(), Path(folder, "struck")

    def clip(*arguments):
        if (os.environ["RANK"], next(calls)) == (rank, int(call)) and not mark.exists():
            mark.touch()
            member = status(os.environ["SHARDKEEP_COORDINATOR"])["members"][int(rank)]
            os.kill(member[f"{victim}_pid"], signal.SIGKILL)
        return stock(*arguments)

    torch.nn.utils.clip_grad_norm_ = clip


if "STRIKE" in os.environ:
    strike_once(*os.environ["STRIKE"].split())
sys.argv = sys.argv[1:]
runpy.run_module(sys.argv[0], run_name="__main__")
