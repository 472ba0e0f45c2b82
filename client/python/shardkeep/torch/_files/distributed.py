"""Reads a folder that `torch.distributed.checkpoint` has written, a few tensors at a time."""

import collections
import pickle
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.torch._runtime.names import plain_name

_METADATA = ".metadata"
_OPTIMIZER_KEYS = "optimizer", "optim"  # PyTorch's tutorials use both.


def is_distributed_checkpoint(path: str) -> bool:
    return Path(path, _METADATA).is_file()


class DistributedCheckpoint:
    """Has the checkpoint's keys, by the plain names of the model's tensors.

    Attributes:
        weights: each tensor's key.
        entries: the keys of each parameter's optimizer state, by their names in its entry.
        groups: the keys of each parameter group, by the names of its options.
    """

    def __init__(self, path: str) -> None:
        from torch.distributed import checkpoint  # It takes a while to import.

        self._library: Any = checkpoint
        self._path, self._reader = path, self._library.FileSystemReader(path)
        try:
            metadata = self._reader.read_metadata()
        except (OSError, EOFError, pickle.PickleError) as error:
            raise UsageError(f"cannot read {path}/{_METADATA}: {error}. Restore it.") from None
        self._stored = metadata.state_dict_metadata
        self.weights: dict[str, str] = {}
        self.entries: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.groups: dict[int, dict[str, str]] = collections.defaultdict(dict)
        for key, place in (metadata.planner_data or {}).items():
            match place:
                case (*_, "model", str(name)):
                    self.weights[plain_name(name)] = key
                case (*_, owner, "state", str(name), str(part)) if owner in _OPTIMIZER_KEYS:
                    self.entries[plain_name(name)][part] = key
                case (*_, owner, "param_groups", int(at), str(option)) if owner in _OPTIMIZER_KEYS:
                    self.groups[at][option] = key
        if not (self.weights and self.groups):
            raise UsageError(
                f'{path} lacks a "model" or an "optimizer" as get_state_dict returns them. Save '
                "both under those keys."
            )

    def layout_of(self, key: str) -> torch.Tensor | None:
        """Returns a meta tensor, or None if the value is no tensor."""
        stored = self._stored[key]
        if not hasattr(stored, "properties"):
            return None
        return torch.empty(stored.size, dtype=stored.properties.dtype, device="meta")

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        layouts = {key: self.layout_of(key) for key in keys}
        values = {
            key: None if own is None else torch.empty_like(own, device="cpu")
            for key, own in layouts.items()
        }
        try:
            with warnings.catch_warnings(action="ignore"):  # Each rank reads alone on purpose.
                self._library.load(values, storage_reader=self._reader, no_dist=True)
        except self._library.CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise UsageError(f"cannot read {self._path}: {cause}. Restore its files.") from None
        return values
