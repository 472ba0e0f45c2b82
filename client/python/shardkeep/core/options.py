"""Checks the arguments of `group_sharded_parallel` that both adapters take."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.job import whole_number


@dataclass(frozen=True)
class Options:
    """Holds those arguments. `shardkeep.torch.group_sharded_parallel` documents each."""

    model: Any
    optimizer: Any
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
    replicas: int | None
    name: str | None

    @staticmethod
    def from_call(arguments: Mapping[str, Any]) -> "Options":
        """Picks the options out of all the arguments of a call, which are given by name."""
        _native.check_level(str(arguments["level"]))
        if (replicas := arguments["replicas"]) not in (None, 0, 1):
            raise UsageError(
                f"replicas is {replicas!r}. Use 0, 1, or None for the job's --replicas."
            )
        return Options(*(arguments[field.name] for field in fields(Options)))

    def excluded_layers(self, layers: Sequence[Any], layer_class: type) -> list[Any]:
        """Returns the layers that `exclude_layer` names."""
        single = isinstance(self.exclude_layer, str | type | int | layer_class)
        found = []
        for entry in [self.exclude_layer] if single else self.exclude_layer or ():
            if not (matching := [layer for layer in layers if _matches(layer, entry)]):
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
