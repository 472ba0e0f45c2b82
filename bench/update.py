"""Races the update kernel against a copy, and against PyTorch's clip and fused AdamW.

python -m bench.update PATH_OF_update_kernel DEVICE
"""

import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import torch

ELEMENTS = 2**21  # In a tensor. There are enough of them that no cache holds the whole.
TENSORS = {"cuda": 128, "cpu": 12}
ROUNDS = 3
# For each element: a copy reads and writes it; AdamW reads four values and writes three.
COPY_BYTES, UPDATE_BYTES = 8, 28


def time_pytorch(optimizer: torch.optim.Optimizer, device: str) -> float:
    seconds = []
    for _ in range(15):
        start = time.perf_counter()
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


class Figures(NamedTuple):
    """By round."""

    rates: list[float]  # Of a copy, in bytes a second.
    shares: list[float]  # Of that, which the update reaches.
    gains: list[float]  # Of norms and update over PyTorch's.


def measure(program: str, device: str, rounds: int) -> Figures:
    torch.set_num_threads(1)  # As many as a worker's update has.
    parameters = [torch.zeros(ELEMENTS, device=device) for _ in range(TENSORS[device])]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 0.01)
    optimizer = torch.optim.AdamW(parameters, fused=True)
    rates, shares, gains = [], [], []
    for _ in range(rounds):
        command = [program, device, str(len(parameters)), str(ELEMENTS)]
        copy, norms, update = map(float, subprocess.check_output(command, timeout=60).split())
        rates.append(len(parameters) * ELEMENTS * COPY_BYTES / copy)
        shares.append((UPDATE_BYTES / update) / (COPY_BYTES / copy))
        gains.append(time_pytorch(optimizer, device) / (norms + update))
    return Figures(rates, shares, gains)


def main(program: str, device: str) -> None:
    rates, shares, gains = measure(program, device, ROUNDS)
    name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"finding: a copy on {name} moves {statistics.median(rates) / 1e9:.0f} GB/s")
    print(f"finding: the update reaches {statistics.median(shares):.0%} of that (GPU goal: 90%)")
    print(
        f"finding: norms and update are {statistics.median(gains):.2f} times as fast as PyTorch's "
        "clip and fused AdamW (GPU goal: 1.3)"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
