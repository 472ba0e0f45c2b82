"""A trainer that runs the functions that a test sends it, and answers with their outcomes."""

import tests.support.warm  # noqa: F401

# isort: split
import gc
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Client

import torch._dynamo  # noqa: F401 - any optimizer would import it, after the freeze below.

import shardkeep.torch as sk
from shardkeep.core.engine import ENGINES
from tests.support.cluster import Failure


def serve(address):
    job = sk.init()
    gc.freeze()  # Or each collection would spend half a second on PyTorch itself.
    frozen_modules = len(sys.modules)
    with Client(address) as test:
        test.send((job.rank, os.getpid()))
        while request := test.recv():
            function, arguments = request
            try:
                outcome = function(job, **arguments)
            except BaseException as error:
                outcome = Failure(type(error), str(error), traceback.format_exc())
            # By value: PyTorch has taught `send` to pass tensors through shared memory.
            test.send_bytes(pickle.dumps(outcome))
            del outcome
            gc.collect()
            # The same goes for what a test has imported. A frozen model could never be collected.
            if len(sys.modules) > frozen_modules and not ENGINES:
                gc.freeze()
                frozen_modules = len(sys.modules)


if __name__ == "__main__":
    serve(sys.argv[1])
