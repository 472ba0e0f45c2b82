"""Runs a script on one rank of the rig: python -m tests.rig SCRIPT [ARGUMENTS]."""

import runpy
import sys
from pathlib import Path

from tests.rig.loading import load

sys.stderr.write("rig: the device is an imitation on the CPU. This is no GPU run.\n")
del sys.argv[0]
sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
load()
runpy.run_path(sys.argv[0], run_name="__main__")
