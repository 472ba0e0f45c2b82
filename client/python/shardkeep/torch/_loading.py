"""Implements `sk.load`, which also takes the checkpoint of a run with FSDP2 or DDP."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shardkeep.core import saving
from shardkeep.core.checkpoints import directory_of
from shardkeep.errors import UsageError
from shardkeep.session import notify
from shardkeep.torch._engine import Engine
from shardkeep.torch._files.distributed import DistributedCheckpoint, is_distributed_checkpoint
from shardkeep.torch._runtime.names import plain_name

_BYTES_AT_A_TIME = 256 << 20  # This counts the weights, and not their optimizer state.


def load(
    directory: str | os.PathLike[str], optimizer: Any, track: Iterable[Any] | None = None
) -> int:
    """Loads a checkpoint, or the newest whole one in `directory`. All ranks call it.

    It may have been saved at any world size and level, or by `torch.distributed.checkpoint`.
    Returns its number of steps.

    Raises:
        NoCheckpoint: if there is none.
        UsageError: for one of another model, and ShardkeepError if none is whole. Nothing has
            changed then.
    """
    if not is_distributed_checkpoint(path := directory_of("directory", directory)):
        return saving.load(directory, optimizer, track)
    engine = saving.engine_for(optimizer)
    assert isinstance(engine, Engine)
    if engine.keeping.looping or engine.has_parts or len(engine.optimizers) != 1 or track:
        raise UsageError(
            f"{path} is of torch.distributed.checkpoint. Load it before any loop over steps(), "
            "without track, into a model that is on no mesh and has one optimizer."
        )
    if engine.keeping.catching_up:
        notify(f"{path} is not loaded, as the job is past that.")
    else:
        _Import(engine, path).run()
    return engine.keeping.native.committed_steps()


class _Import:
    """The constructor checks that the checkpoint fits, and changes nothing."""

    def __init__(self, engine: Engine, path: str) -> None:
        self._engine, self._path, self._stored = engine, path, DistributedCheckpoint(path)
        (self._optimizer,) = engine.optimizers
        self._tensors = engine.model.state_dict(keep_vars=True)
        self._check_model()
        named = engine.model.named_parameters()
        self._names = {id(parameter): plain_name(name) for name, parameter in named}
        self._options = self._match_groups()

    def _refusal(self, cause: str) -> UsageError:
        return UsageError(
            f"{self._path} is of another model or optimizer: {cause}. Build those that it is of."
        )

    def _check_model(self) -> None:
        own = {plain_name(name): value for name, value in self._tensors.items()}
        for name in sorted(own.keys() ^ self._stored.weights.keys()):
            raise self._refusal(f'only one of the two has "{name}"')
        for name, value in own.items():
            stored = self._stored.layout_of(self._stored.weights[name])
            if stored is not None and stored.shape != getattr(value, "shape", stored.shape):
                raise self._refusal(f'"{name}" has the shape {list(stored.shape)} there')

    def _match_groups(self) -> list[dict[str, Any]]:
        """Returns the saved options for each of the optimizer's groups."""
        values = self._stored.read(k for own in self._stored.groups.values() for k in own.values())
        saved = [{o: values[k] for o, k in own.items()} for own in self._stored.groups.values()]
        places = {plain_name(n): at for at, own in enumerate(saved) for n in own.pop("params")}
        options = []
        for number, group in enumerate(self._optimizer.param_groups):
            names = [self._names.get(id(p)) for p in group["params"] if p.requires_grad]
            if len(found := {places.get(name or "") for name in names}) > 1 or None in found:
                raise self._refusal(f"no group there has all parameters of group {number}")
            options.append(next((saved[at] for at in found if at is not None), {}))
            for name in sorted(
                self._optimizer.defaults.keys() - options[-1].keys() if found else ()
            ):
                raise self._refusal(f'its groups lack the option "{name}"')
        return options

    def _batches(self) -> Iterator[list[str]]:
        batch: list[str] = []
        size = 0
        for name in self._tensors:
            layout = self._stored.layout_of(self._stored.weights[plain_name(name)])
            batch.append(name)
            size += 0 if layout is None else layout.nbytes
            if size >= _BYTES_AT_A_TIME:
                yield batch
                batch, size = [], 0
        yield batch

    def run(self) -> None:
        for group, options in zip(self._optimizer.param_groups, self._options, strict=True):
            group.update({name: own for name, own in options.items() if name != "param_names"})
        trained = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        steps = 0
        for batch in filter(None, self._batches()):
            weights = {name: self._stored.weights[plain_name(name)] for name in batch}
            entries = {
                name: self._stored.entries[plain_name(name)]
                for name in batch
                if id(self._tensors[name]) in trained and plain_name(name) in self._stored.entries
            }
            steps = max(steps, self._load(weights, entries))
            self._engine.keeping.count_from(steps)
            self._engine.keeping.flush()  # Each rank then keeps only its share.

    def _load(self, weights: Mapping[str, str], entries: Mapping[str, Mapping[str, str]]) -> int:
        """Both have the checkpoint's keys. Returns the most steps that an entry has counted."""
        keys = [*weights.values(), *(key for entry in entries.values() for key in entry.values())]
        values = self._stored.read(keys)
        self._engine.model.load_state_dict({n: values[k] for n, k in weights.items()}, strict=False)
        for name, entry in entries.items():
            self._optimizer.state[self._tensors[name]] = {n: values[k] for n, k in entry.items()}
        return max(
            (int(values[own["step"]]) for own in entries.values() if "step" in own), default=0
        )
