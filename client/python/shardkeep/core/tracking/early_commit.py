"""Judges a fault that has come between an early commit and the end of its iteration.

The rest of that iteration cannot be repeated, since the weights before its step are gone. Ranks
that have outlived the fault have run it, though, and so show what it does.
"""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from shardkeep.core.tracking.stages import State
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack

Path = tuple[Any, ...]  # These are the keys that lead to one piece of the tracked state.

_NAMES: dict[Path, str] = {
    ("generators",): "the global random generators",
    ("buffers",): "the model's buffers",
    ("changed",): "the model's non-persistent buffers",
    ("extra",): "the model's extra state",
    ("trainable",): "requires_grad",
    ("loaders", "places"): "the place of a followed loader",
}


def name_of(path: Path) -> str:
    return f"track[{path[1]}]" if path[0] == "objects" else _NAMES.get(path, "a scheduler")


def piece_of(state: State, path: Path) -> Any:
    piece: Any = state
    for key in path:
        piece = piece[key]
    return piece


def digests(state: State, objects: Collection[int]) -> dict[Path, int]:
    """Returns a checksum of each piece. Of the user's objects it covers those at these indices."""
    paths = [*_NAMES, *(("objects", index) for index in objects)]
    return {path: zlib.crc32(pack(unpack(pack(piece_of(state, path))))) for path in paths}


@dataclass
class Account:
    """Says what one rank has of the iteration."""

    # It has been restarted from a state that it had tracked before the iteration's end.
    behind: bool = False
    # It has read the weights itself, and has then run the iteration to its end.
    witness: bool = False
    weights: int = 0  # This is a checksum.
    at_commit: dict[Path, int] = field(default_factory=dict)
    at_end: dict[Path, int] = field(default_factory=dict)
    # These pieces have changed after a collective whose result the fault has made it guess.
    guessed: list[Path] = field(default_factory=list)


def plan_repair(accounts: Sequence[Account], step: int) -> tuple[int, list[Path]]:
    """Returns a rank, and the pieces that those who are behind must take from it.

    Raises if the run cannot go on as an undisturbed one would.
    """

    def refuse(cause: str) -> UsageError:
        return UsageError(
            f"a fault has broken off iteration {step} after the loop had read a weight behind "
            f"optimizer.step(), and {cause}. A resume goes on without the rest of that iteration. "
            "To avoid this, read weights at the start of the next iteration."
        )

    for rank, account in enumerate(accounts):
        for path in account.guessed:
            raise refuse(f"on rank {rank}, {name_of(path)} would lack the result of a collective")
    behind = [account for account in accounts if account.behind]
    witnesses = [account for account in accounts if account.witness]
    if not behind:
        return 0, []
    if not witnesses:
        raise refuse("no rank that has run the rest of it is left")
    if len({account.weights for account in accounts}) > 1:
        raise refuse("the restarted rank has not made the writes to weights that followed")
    paths = []
    for path in witnesses[0].at_commit:
        changed = any(own.at_commit[path] != own.at_end[path] for own in witnesses)
        before = {own.at_commit[path] for own in behind + witnesses}
        alike = len(before) == len({own.at_end[path] for own in witnesses}) == 1
        # An object that only one rank updates looks unchanged on the others.
        if not alike and (changed or path not in _NAMES):
            raise refuse(f"{name_of(path)} differs between the ranks, so none can replace it")
        if changed:
            paths.append(path)
    return accounts.index(witnesses[0]), paths
