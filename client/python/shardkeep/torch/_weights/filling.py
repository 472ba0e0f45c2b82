"""Fills a model that was built on the meta device, a few tensors at a time."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._weights.arena import Weights

InitFn = Callable[[nn.Module], Any]
_BLANK_BYTE = 0xA5


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path} as safetensors: {error}. Check weights=.") from None


def _files_at(path: Path) -> list[Path]:
    if path.is_dir():
        indices = list(path.glob("*.safetensors.index.json"))
        return _files_at(indices[0]) if len(indices) == 1 else sorted(path.glob("*.safetensors"))
    if path.suffix != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_text())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read the index {path}: {error!r}. Check weights=.") from None


def _listed(names: Iterable[str]) -> str:
    first, *others = names
    return f'"{first}"' + (f" and {len(others)} more" if others else "")


def _blank_like(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a tensor of sentinel values, which reveal the elements that are never filled."""
    blank = torch.empty_like(buffer, device=device)
    if blank.is_floating_point() or blank.is_complex():
        return blank.fill_(torch.nan)
    if blank.itemsize > 1:
        return blank.fill_(torch.iinfo(blank.dtype).max)
    blank.view(torch.uint8).fill_(_BLANK_BYTE)
    return blank


def _is_blank(buffer: torch.Tensor) -> bool:
    if buffer.is_meta or buffer.is_floating_point() or buffer.is_complex():
        return buffer.is_meta or bool(buffer.isnan().any())
    if buffer.itemsize > 1:
        return bool((buffer == torch.iinfo(buffer.dtype).max).any())
    blanks = buffer.view(torch.uint8) == _BLANK_BYTE
    return bool(blanks.any() and (buffer.dtype == torch.bool or blanks.all()))


@contextlib.contextmanager
def _blank_memory() -> Iterator[None]:
    """Makes `torch.empty`, and so `to_empty`, return sentinel values too."""
    enabled = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    _internals.set_deterministic(True, warn_only=only_warns or not enabled)
    try:
        yield
    finally:
        _internals.set_deterministic(enabled, warn_only=only_warns)


class Filling:
    """Fills a model from `init_fn` and `weights`. The constructor only checks them."""

    def __init__(
        self,
        model: nn.Module,
        manifest: Manifest,
        init_fn: InitFn | None,
        weights: str | os.PathLike[str] | None,
        prefix: str = "",
    ) -> None:
        """If the model is one of several in the manifest, its names there have this `prefix`."""
        if init_fn is not None and not callable(init_fn):
            raise UsageError(f"init_fn is {init_fn!r}. Pass a function that takes a module.")
        self._model = model
        self._manifest = manifest
        self._init_fn = init_fn
        self._names = manifest.names_under(prefix)
        self._meta_parameters = [i for i in self._names if manifest.parameters[i].is_meta]
        self._meta_buffers = [name for name, buffer in self._named_buffers() if buffer.is_meta]
        self._files: dict[str, Path] = {}  # It maps each tensor's name to its file.
        if weights is not None:
            self._index_files(Path(weights))
        lacking = [
            manifest.names[index]
            for index in self._meta_parameters
            if self._files.keys().isdisjoint(self._names[index])
        ] + [name for name in self._meta_buffers if name not in self._files]
        if lacking and init_fn is None:
            remedy = f"an init_fn for what {weights} lacks" if self._files else "init_fn or weights"
            raise UsageError(f"{_listed(lacking)} is on the meta device, unfilled. Pass {remedy}.")

    @property
    def indices(self) -> Iterable[int]:
        """Returns those of the model's parameters in the manifest."""
        return self._names.keys()

    @property
    def has_work(self) -> bool:
        return self._init_fn is not None or bool(self._files)

    def run(self, weights: Weights) -> None:
        """Call `check` afterwards, once all models have been filled."""
        blanks: dict[int, torch.Tensor] = {}  # This keeps tied buffers tied.
        for name, buffer in list(self._named_buffers()):
            if buffer.is_meta:
                blank = blanks.setdefault(id(buffer), _blank_like(buffer, weights.device))
                module, _, key = name.rpartition(".")
                setattr(self._model.get_submodule(module), key, blank)
        if self._init_fn is not None:
            before = [id(parameter) for parameter in self._model.parameters()]
            with _blank_memory():
                self._model.apply(self._init_fn)
            if before != [id(parameter) for parameter in self._model.parameters()]:
                raise UsageError("init_fn has replaced a parameter. It must fill them in place.")
            weights.adopt_replaced()
        for index, names in self._names.items():
            if stored := [name for name in names if name in self._files]:
                weights.fill(index, self._load(stored[0]))
        for name, buffer in self._named_buffers():
            if name in self._files:
                buffer.copy_(self._load(name))

    def _named_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._model.named_buffers(remove_duplicate=False)

    def _index_files(self, path: Path) -> None:
        shapes = {name: buffer.shape for name, buffer in self._named_buffers()}
        all_names = self._names.values()
        for index, names in self._names.items():
            shapes.update(dict.fromkeys(names, self._manifest.parameters[index].shape))
        unused = []
        for file in _files_at(path):
            with _open(file) as stored:
                for name in stored.keys():  # noqa: SIM118 - it is no dict.
                    shape = stored.get_slice(name).get_shape()
                    if name not in shapes:
                        unused.append(name)
                    elif list(shapes[name]) == shape:
                        self._files[name] = file
                    else:
                        raise UsageError(
                            f'"{name}" is {list(shapes[name])} in the model, but {shape} in '
                            f"{file}. Build the model that the weights are for."
                        )
        if not self._files:
            raise UsageError(f"{path} has none of the model's tensors. Check weights=.")
        absent = [names[0] for names in all_names if self._files.keys().isdisjoint(names)]
        if absent and unused:
            raise UsageError(
                f"{path} lacks {_listed(absent)}, and has {_listed(unused)}, which the model "
                "lacks. Give the tensors the model's names, or leave the others out of the file."
            )
        if absent:
            warnings.warn(f"{path} lacks {_listed(absent)}, which is not loaded.", stacklevel=4)
        if unused:
            warnings.warn(f"the model has no use for {_listed(unused)} in {path}.", stacklevel=4)

    def _load(self, name: str) -> Any:
        # The file is reopened for each tensor, since what was read stays in memory until it closes.
        with _open(self._files[name]) as stored:
            return stored.get_tensor(name)

    def check(self, weights: Weights) -> None:
        unfilled = [self._manifest.names[i] for i in weights.unfilled(self._meta_parameters)]
        unfilled += [name for name in self._meta_buffers if _is_blank(self._model.get_buffer(name))]
        if unfilled:
            raise UsageError(
                f"init_fn has not filled {_listed(unfilled)}, or has left NaN there. It is called "
                "on each module, and must fill its parameters and buffers."
            )
