"""Builds a rank's tracked state from a checkpoint whose pipeline stages were cut differently."""

from collections.abc import Collection, Sequence
from typing import Any

from shardkeep.errors import UsageError
from shardkeep.session import notify

State = dict[str, Any]


def lines_of(text: str) -> list[str]:
    return [name for name in text.split("\n") if name]


def by_share(stages: Sequence[State], parameters: Collection[str]) -> list[State]:
    """Sorts the stages so that the one that had most of these parameters comes first."""

    def share(stage: State) -> int:
        return sum(n in parameters for group in stage["groups"] for n in lines_of(group["params"]))

    return sorted(stages, key=share, reverse=True)


def merge_stages(
    stages: Sequence[State], trainable: dict[str, bool], buffers: Collection[str], source: str
) -> State:
    """Merges the stages' states. `trainable` has this rank's parameters, by name.

    The groups' options and the tracked objects come from the stage that had most of these
    parameters.
    """

    def members(stage: State) -> list[list[str]]:
        return [[n for n in lines_of(g["params"]) if n in trainable] for g in stage["groups"]]

    stages = by_share(stages, trainable)
    first = stages[0]
    groups: list[list[str]] = [[] for _ in first["groups"]]
    for stage in stages:
        if len(stage["groups"]) != len(groups) and any(members(stage)):
            raise UsageError(
                f"the stages of {source} have different numbers of parameter groups, which cannot "
                "be merged. Load it into the same stages."
            )
        for index, names in enumerate(members(stage)[: len(groups)]):
            groups[index] += names
            rates = first["groups"][index].get("lr"), stage["groups"][index].get("lr")
            if names and rates[0] != rates[1]:
                notify(
                    f"the stages of {source} have the learning rates {rates[0]} and {rates[1]} in "
                    f"group {index}, which now has the first for all."
                )
    if all("frozen" in stage for stage in stages):
        frozen = {name for stage in stages for name in lines_of(stage["frozen"])}
        trainable = {name: name not in frozen for name in trainable}
    # These entries are by the name of a buffer or a module, and a rank passes over unknown names.
    by_name: State = {
        key: {name: value for stage in reversed(stages) for name, value in stage[key].items()}
        for key in ("changed", "attributes", "extra")
        if key in first
    }
    if "late" in first:
        by_name["late"] = {name: None for stage in stages for name in stage["late"]}
    return (
        first
        | by_name
        | {
            "groups": [
                saved | {"params": "\n".join(names)}
                for saved, names in zip(first["groups"], groups, strict=True)
            ],
            "buffers": {
                name: value
                for stage in reversed(stages)
                for name, value in stage["buffers"].items()
                if name in buffers or name in stage.get("late", ())
            },
            "trainable": bytes(trainable.values()),
        }
    )
