"""The trainers' side of the Paddle tests. Paddle stays out of pytest's own process."""

import importlib


def call(job, case, **arguments):
    import shardkeep.paddle as sk

    module, name = case.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)(sk.init(), **arguments)
