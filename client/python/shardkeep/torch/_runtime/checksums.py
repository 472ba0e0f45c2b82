"""Compares tensors bit for bit, on one rank or between ranks."""

import torch

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ROW = 1 << 10
_BLOCK = 1 << 22  # This bounds the memory that a checksum takes.


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the elements as a row of integers. It copies them only if they are not in order."""
    return tensor.detach().reshape(-1).contiguous().view(_BITS[min(tensor.itemsize, 4)])


def checksum(tensor: torch.Tensor) -> int:
    """Returns a number of at most 63 bits that depends on every element, and on its place."""
    device, total = tensor.device, 0
    for block in bits_of(tensor).split(_BLOCK):
        rows = block.new_zeros(-(-len(block) // _ROW) * _ROW, dtype=torch.int64)
        rows[: len(block)] = block
        # The weights are odd, so that no change of a single element is lost.
        rows = rows.view(-1, _ROW).mul_(torch.arange(1, 2 * _ROW, 2, device=device)).sum(1)
        rows.mul_(torch.arange(len(rows), device=device) * 2 + 1)
        total = (total * 1_000_003 + int(rows.sum())) % 2**63
    return total
