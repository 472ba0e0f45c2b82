"""Shares the tensors of an update out among the trainers."""

import heapq
from collections.abc import Mapping

_MOST_IMBALANCE = 0.05
_MOST_BUDGETS = 4


def share_out(sizes: Mapping[int, int], members: int, budget: int) -> list[dict[int, int]]:
    """Returns waves, each of which maps some tensors to the members that update them.

    A trainer holds its tensors of one wave at a time, and about `budget` elements, unless a single
    tensor is larger. The members wait for each other after every wave, so each must be balanced.
    Tensors go largest first to the member with the least work, which keeps equal shapes together.
    """
    waves: list[dict[int, int]] = []
    loads: list[tuple[int, int]] = []  # It is a heap of each member's elements and its number.
    heaviest = 0
    for tensor in sorted(sizes, key=lambda tensor: (-sizes[tensor], tensor)):
        lightest = loads[0][0] if loads else 0
        balanced = lightest >= (1 - _MOST_IMBALANCE) * heaviest
        if not waves or (balanced and lightest >= budget) or lightest >= _MOST_BUDGETS * budget:
            waves.append({})
            loads, heaviest = [(0, member) for member in range(members)], 0
        load, member = loads[0]
        waves[-1][tensor] = member
        heapq.heapreplace(loads, (load + sizes[tensor], member))
        heaviest = max(heaviest, load + sizes[tensor])
    return waves
