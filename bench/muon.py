"""Races Muon on `sync` against DDP with the same optimizers."""

import torch

import shardkeep.torch as sk
from bench.engines import WITH_MUON, muon_optimizers
from bench.one_host import race
from bench.report import Goal
from bench.workloads import RANKS, WORKLOADS


def _share_of_the_state() -> float:
    """Returns what a rank holds of the state that one process has after a step."""
    model = WORKLOADS["muon"].model()
    optimizers = muon_optimizers(model)
    own = sk.estimate(model, optimizers, "os_g", world_size=RANKS, device="cpu", steps=False)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizers[0].param_groups[0]["ns_steps"] = 0  # That changes no size.
    for optimizer in optimizers:
        optimizer.step()
    entries = [entry for optimizer in optimizers for entry in optimizer.state.values()]
    whole: int = sum(tensor.nbytes for entry in entries for tensor in entry.values())
    return own.device_bytes["optimizer_state"] / whole


def measure(count: int) -> list[Goal]:
    rounds = race("muon", list(WITH_MUON), count, "shm", memory=False)
    return [
        Goal("`sync` with Muon, against DDP", rounds.ratios(*WITH_MUON), 0.65),
        Goal("A rank's share of those optimizers' state", [_share_of_the_state()], 0.55),
    ]
