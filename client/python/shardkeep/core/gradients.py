"""Records which gradients a commit had, since neither a fault nor a checkpoint preserves them."""

from collections.abc import Iterable, Sequence

from shardkeep.errors import UsageError


class GradientLedger:
    """Knows which gradients are zero, and which have lost their values.

    A zeroed gradient can be made again. Any other is made again as zero and counts as lost, which
    does no harm if the loop clears it before the next step.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.lost: set[int] = set()
        self._names = names
        self._zeroed = bytearray(len(names))

    def note_pass(self) -> None:
        """Takes note of a backward pass or a step, before which any rank may have added to any."""
        self._zeroed = bytearray(len(self._names))

    def note_cleared(self, index: int) -> None:
        self._zeroed[index] = True
        self.lost.discard(index)

    def record(self, present: bytes) -> bytes:
        """`present` says for each parameter whether it has a gradient."""
        return present + self._zeroed

    def restore(self, record: bytes, exact: bool) -> list[int]:
        """Returns the gradients to make again. If not `exact`, the loop had yet to clear them."""
        count = len(self._names)
        if len(record) != 2 * count:  # It is from an older release, or from other pipeline stages.
            record = bytes(2 * count)
        self._zeroed = bytearray(record[count:])
        present = [i for i in range(count) if record[i] and (exact or self._zeroed[i])]
        self.lost = {index for index in present if not self._zeroed[index]}
        return present

    def check(self, updated: Iterable[int]) -> None:
        """Raises if a step would use a gradient that is lost."""
        for index in sorted(self.lost.intersection(updated)):
            raise UsageError(
                f'this step needs the gradient of "{self._names[index]}" from before an earlier '
                "step or loop, which a fault or a resume has lost. Call optimizer.zero_grad() "
                "after each step, and end each loop with a step. To go on without that gradient, "
                "call it at the top of the first iteration."
            )
