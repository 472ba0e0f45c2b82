"""Counts the models that this process has wrapped, by which a restarted one finds its place."""

from dataclasses import dataclass

from shardkeep.session import session


@dataclass
class _Wraps:
    count: int = 0

    def awaited(self) -> int:
        """Returns how many more a restarted script must wrap to have the job's kept model."""
        return max(session().kept_models - self.count, 0)


WRAPS = _Wraps()
