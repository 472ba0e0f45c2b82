"""Serves a framework's calls between two trainings, which a restarted script makes again."""

from collections.abc import Callable
from typing import Any

from shardkeep.core.engine import ENGINES
from shardkeep.core.replay import Destination
from shardkeep.core.tracking.opaque import sift
from shardkeep.core.wraps import WRAPS
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack

# `remembered` has returned these. A `StepBoundary` commits them, under this key of the dict that is
# its first tracked object.
RESULTS: list[bytes] = []
KEY_OF_RESULTS = "results"


def is_catching_up() -> bool:
    """Returns whether this is a restarted trainer that has not come to the job's place."""
    return WRAPS.awaited() > 0 or any(engine.keeping.catching_up for engine in ENGINES)


def _later_place() -> Destination | None:
    """Returns where the job is, if that is past this code."""
    replays = (engine.replay for engine in ENGINES)
    return next((replay.destination for replay in replays if replay.past() is not None), None)


def is_past() -> bool:
    """Returns whether the job is past this code, and the model has the weights of a later time."""
    return _later_place() is not None


def remembered(compute: Callable[[], Any]) -> Any:
    """Returns a plain result of code between two loops. If that is past, it is the first result."""
    if (place := _later_place()) is None:
        RESULTS.append(pack(sift(result := compute())))
        return result
    objects = place.state["objects"]
    first = objects[0][1] if objects else None
    earlier = first.get(KEY_OF_RESULTS, ()) if isinstance(first, dict) else ()
    if len(earlier) <= len(RESULTS):
        raise UsageError(
            "the script now evaluates in code that the job is already past, and would get the "
            "result of later weights. Resume with the script that was stopped."
        )
    RESULTS.append(earlier[len(RESULTS)])
    return unpack(RESULTS[-1])


def check_not_past(what: str) -> None:
    if is_past():
        raise UsageError(
            f"the script calls {what} between two trainings, and the job is already in the later "
            "one, so it would use the later weights. Leave that call out, and resume."
        )
