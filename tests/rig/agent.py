"""The trainer of tests/support/agent.py, on the rig."""

import tests.support.warm  # noqa: F401

# isort: split
import sys

from tests.rig.loading import load

load()

from tests.support.agent import serve  # noqa: E402

serve(sys.argv[1])
