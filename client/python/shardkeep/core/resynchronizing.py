"""Makes the ranks agree again after a fault that has followed an early commit."""

from collections.abc import Callable

from shardkeep.core.tracking.early_commit import (
    Account,
    Path,
    digests,
    name_of,
    piece_of,
    plan_repair,
)
from shardkeep.core.tracking.stages import State
from shardkeep.core.tracking.tracked import Tracked
from shardkeep.packing import pack, unpack
from shardkeep.session import BYTES_OF_A_COLLECTIVE, notify, session


class _InterruptedError(Exception):
    """Says that another fault has come."""


class Resynchronizer:
    def __init__(
        self,
        tracked: Tracked,
        gather: Callable[[bytes], list[bytes] | None],
        digest_weights: Callable[[], int],
    ) -> None:
        """`gather` returns None after a fault."""
        self._tracked = tracked
        self._try_gather = gather
        self._digest_weights = digest_weights
        self._guessed: list[Path] = []

    def note_guesses(self, before: State) -> None:
        """Finds what has changed since a collective guessed its result. `before` is from then."""
        tracked = self._tracked
        follows = tracked.schedule_follows_values()
        objects = range(len(tracked.objects)) if follows else tracked.own_objects()
        state = unpack(pack(tracked.read()))
        then, now = digests(before, objects), digests(state, objects)
        self._guessed += [path for path in then if then[path] != now[path]]
        if follows and pack(before["found"]) != pack(state["found"]):
            self._guessed.append(("found",))

    def run(self, stored: State, steps: int, restarted: bool, has_read: bool) -> bool:
        """Returns False after another fault. `stored` is what this rank had tracked at the commit.

        `has_read` says that this trainer has itself read the weights behind that step.
        """
        try:
            self._run(stored, steps, restarted, has_read)
        except _InterruptedError:
            return False
        return True

    def _run(self, stored: State, steps: int, restarted: bool, has_read: bool) -> None:
        tracked, objects = self._tracked, self._tracked.own_objects()
        own = Account(
            behind=restarted and not stored.get("ended") and stored["step"] == steps,
            witness=has_read and not restarted,
            weights=self._digest_weights(),
            at_commit=digests(stored, objects),
            at_end=digests(tracked.read(), objects),
            guessed=self._guessed,
        )
        accounts = [Account(**unpack(part)) for part in self._gather(pack(vars(own)))]
        source, paths = plan_repair(accounts, steps - 1)
        if not any(account.behind for account in accounts):
            return
        offer = b""
        if session().rank == source:
            state = tracked.read()
            offer = pack((tracked.read_schedule(), [piece_of(state, path) for path in paths]))
        schedule, pieces = unpack(self._broadcast(offer, source))
        if not own.behind:
            return
        for path, piece in zip(paths, pieces, strict=True):
            piece_of(stored, path[:-1])[path[-1]] = piece
        if paths:
            tracked.restore(stored)
            notify(
                f"rank {session().rank} has missed the end of iteration {steps - 1}, and takes "
                f"{', '.join(map(name_of, paths))} from rank {source}, which had the same."
            )
        tracked.restore_schedule(schedule)

    def _gather(self, value: bytes) -> list[bytes]:
        if (parts := self._try_gather(value)) is None:
            raise _InterruptedError
        return parts

    def _broadcast(self, value: bytes, source: int) -> bytes:
        size = BYTES_OF_A_COLLECTIVE // session().world_size
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == size:
            start = len(chunks) * size
            chunks.append(self._gather(value[start : start + size])[source])
        return b"".join(chunks)
