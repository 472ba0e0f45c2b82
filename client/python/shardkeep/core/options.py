"""Checks the arguments of `group_sharded_parallel` that both adapters take."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import whole_number


@dataclass(frozen=True)
class Options:
    """Holds those arguments. `shardkeep.torch.group_sharded_parallel` documents each."""

    model: Any
    optimizers: list[Any]  # Later ones are added to this very list.
    level: str
    scaler: Any
    offload: bool
    sync_buffers: bool
    buffer_max_size: int | None
    segment_size: int
    exclude_layer: Any
    reduce_overlap: bool
    broadcast_overlap: bool
    broadcast_groups: int
    sync_comm: bool
    replicas: int | None
    name: str | None
    reduce_dtype: Any
    param_dtype: Any = None
    # If several models have been joined, `model` holds them all, and these are their own options.
    members: Sequence["Options"] = ()

    @staticmethod
    def from_call(arguments: Mapping[str, Any]) -> "Options":
        """Picks the options out of all the arguments of a call, which are given by name."""
        _native.check_level(str(arguments["level"]))
        if (replicas := arguments["replicas"]) not in (None, 0, 1):
            raise UsageError(
                f"replicas is {replicas!r}. Use 0, 1, or None for the job's --replicas."
            )
        given = arguments["optimizer"]
        optimizers = (
            list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
        )
        if len({*map(id, optimizers)}) < len(optimizers):
            raise UsageError("an optimizer is listed twice. List each one once.")
        named: dict[str, Any] = {
            "param_dtype": None,
            **arguments,
            "optimizers": optimizers,
            "members": (),
        }
        if isinstance(named["exclude_layer"], Iterator):  # It is read again if the model changes.
            named["exclude_layer"] = list(named["exclude_layer"])
        return Options(*(named[field.name] for field in fields(Options)))

    def excluded_layers(
        self, layers: Sequence[Any], layer_class: type, strict: bool = True
    ) -> list[Any]:
        """Returns the layers that `exclude_layer` names. If `strict`, each entry must name some."""
        single = isinstance(self.exclude_layer, str | type | int | layer_class)
        found = []
        for entry in [self.exclude_layer] if single else self.exclude_layer or ():
            matching = [layer for layer in layers if _matches(layer, entry)]
            if strict and not matching:
                raise UsageError(
                    f"{entry!r} in exclude_layer matches no layer of the model. Give a class, its "
                    "name, a module or its id."
                )
            found += matching
        return found

    def choose_sharded(self, sizes: Iterable[int]) -> set[int]:
        """Returns the indices of the parameters that are large enough to shard at this level."""
        largest = max(whole_number("segment_size", self.segment_size), 0)
        return {i for i, size in enumerate(sizes) if self.level == "p_g_os" and size > largest}

    def spec(
        self, tensors: Sequence[_native.TensorSpec], reduce_dtype: _native.DType, moments: int
    ) -> _native.ModelSpec:
        """Describes the model to the workers. The optimizer keeps `moments` arrays per weight."""
        size = self.buffer_max_size
        return _native.ModelSpec(
            type(self.model).__name__ if self.name is None else str(self.name),
            tensors,
            self.level,
            None if size is None else whole_number("buffer_max_size", size),
            whole_number("broadcast_groups", self.broadcast_groups, bits=32),
            reduce_dtype,
            bool(self.offload),
            moments,
        )


def _matches(layer: Any, entry: Any) -> bool:
    if isinstance(entry, str):
        return type(layer).__name__ == entry
    if isinstance(entry, type):
        return isinstance(layer, entry)
    return entry == id(layer) if isinstance(entry, int) else entry is layer
