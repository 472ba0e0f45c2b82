"""Fits a checkpoint's tracked state to a script that names or orders the same things otherwise."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep.core.tracking.settings import Path, map_record
from shardkeep.core.tracking.stages import State, lines_of
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack

OPTIMIZER = "of_optimizer"  # With several optimizers, this key says whose a saved group is.
_BY_NAME = "buffers", "changed", "attributes", "extra", "late_parameters"
_LISTS = "late", "unset", "renamed"


def fit(state: State, own_name: Callable[[str], str], groups: Sequence[State]) -> State:
    """Gives the state the model's own names, and puts its groups in the order of these."""
    _rename(state, own_name)
    _reorder(state, groups)
    if state.get("loop_end"):
        state["loop_end"] = pack(fit(unpack(state["loop_end"]), own_name, groups))
    return state


def _rename(state: State, own_name: Callable[[str], str]) -> None:
    def keys(values: Any) -> dict[str, Any]:
        return {own_name(name): value for name, value in values.items()}

    def lines(text: str) -> str:
        return "\n".join(map(own_name, lines_of(text)))

    def setting(path: Path, value: Any) -> tuple[Path, Any]:
        return (path[0], own_name(path[1])) if path[0] in ("member", "trains") else path, value

    state |= {key: keys(state[key]) for key in _BY_NAME if key in state}
    state |= {key: [*map(own_name, state[key])] for key in _LISTS if key in state}
    for group in state["groups"]:
        group["params"] = lines(group["params"])
    if "frozen" in state:
        state["frozen"] = lines(state["frozen"])
    if "counters" in state:
        state["counters"] = [*map(keys, state["counters"])]
    if "constants" in state:
        state["constants"] = pack(keys(unpack(state["constants"][0]))), *state["constants"][1:]
    if "script" in state:
        state["script"] = map_record(state["script"], setting)


def _reorder(state: State, groups: Sequence[State]) -> None:
    """A group stands for the saved one that had most of its parameters."""
    saved = state["groups"]
    places = {name: at for at, group in enumerate(saved) for name in lines_of(group["params"])}
    order = []
    for at, group in enumerate(groups):
        counts = Counter(places[name] for name in lines_of(group["params"]) if name in places)
        order.append(counts.most_common(1)[0][0] if counts else at)
    if order == sorted(order) or sorted(order) != [*range(len(saved))]:
        return
    if any(
        saved[at].get(OPTIMIZER) != own.get(OPTIMIZER)
        for at, own in zip(order, groups, strict=True)
    ):
        raise UsageError(
            "the checkpoint's optimizers have each other's parameters here. Pass the optimizers in "
            "the order in which they were saved."
        )

    def setting(path: Path, value: Any) -> tuple[Path, Any]:
        if path[0] == "group":
            return ("group", order.index(path[1]), *path[2:]), value
        return path, order.index(value) if path[0] == "member" and value is not None else value

    state["groups"] = [saved[at] for at in order]
    if "script" in state:
        state["script"] = map_record(state["script"], setting)
