"""Chooses a model's files as `from_pretrained` does, and reads their tensors one at a time."""

import functools
import json
import os
import pickle
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from shardkeep.errors import UsageError

# A folder's weights are in the first of these that it has.
_USUAL_FILES = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_PICKLES = ".bin", ".pt", ".pth"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# What has been read of a file stays in memory until it is closed.
_MOST_OPEN_BYTES = 64 << 20
Finder = Callable[[str], Path | None]


@dataclass(frozen=True)
class Entry:
    file: Path
    shape: list[int]


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self._file: Any = safetensors.safe_open(path, "pt")

    def shapes(self) -> dict[str, list[int]]:
        return {name: self._file.get_slice(name).get_shape() for name in self._file.keys()}  # noqa: SIM118

    def read(self, name: str) -> Any:
        return self._file.get_tensor(name)


class _Pickled:
    def __init__(self, path: Path) -> None:
        self._tensors = dict(torch.load(path, "cpu", weights_only=True, mmap=True))

    def shapes(self) -> dict[str, list[int]]:
        return {name: list(t.shape) for name, t in self._tensors.items() if torch.is_tensor(t)}

    def read(self, name: str) -> Any:
        return self._tensors[name]


def _open(path: Path) -> _Safetensors | _Pickled:
    try:
        return _Pickled(path) if path.suffix in _PICKLES else _Safetensors(path)
    except (
        OSError, RuntimeError, TypeError, ValueError, pickle.PickleError,
        safetensors.SafetensorError,
    ) as error:  # fmt: skip
        raise UsageError(f"cannot read tensors from {path}: {error}. Check weights=.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {error}. Check weights=.") from None


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if os.path.lexists(folder / name) else None


def _on_hub(model: str, name: str) -> Path | None:
    try:
        import huggingface_hub.errors
    except ImportError:
        raise UsageError(
            f"there is no file or folder {model}. For a model on the hub, install huggingface_hub."
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except huggingface_hub.errors.EntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"{model} is no file or folder, and the hub says: {error}") from None


class Stored:
    """Lists the tensors of a file, an index, a folder, or a model on the hub.

    Attributes:
        config: the `config.json` beside them, or an empty dict.
    """

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self._source, path = source, Path(source)
        is_file = path.suffix in (".safetensors", ".json", *_PICKLES) and not path.is_dir()
        is_named = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not path.exists()
        is_file = is_file or not (is_named or path.is_dir())
        folder = path.parent if is_file else path
        self._find: Finder = functools.partial(_in_folder, folder)
        if is_named and not is_file:
            self._find = functools.partial(_on_hub, str(source))
        config = self._find("config.json")
        self.config = _read_json(config) if config else {}
        self.entries: dict[str, Entry] = {}
        self._open: dict[Path, _Safetensors | _Pickled] = {}
        self._open_bytes = 0
        files = [path] if is_file else self._choose(folder)
        if files[0].suffix == ".json":
            self._add_indexed(files[0])
        else:
            self._add(files, {})

    def __str__(self) -> str:
        return str(self._source)

    def read(self, name: str) -> torch.Tensor:
        if self._open_bytes > _MOST_OPEN_BYTES:
            self.close()
        if (path := self.entries[name].file) not in self._open:
            self._open[path] = _open(path)
        tensor: torch.Tensor = self._open[path].read(name)
        self._open_bytes += tensor.nbytes
        return tensor

    def close(self) -> None:
        self._open, self._open_bytes = {}, 0

    def _choose(self, folder: Path) -> list[Path]:
        if self._find("adapter_config.json"):
            raise UsageError(
                f"{self} has a peft adapter, which weights= would leave out. Pass the base model's "
                "file, and load the adapter after wrapping."
            )
        named = self.config.get("transformers_weights")
        if usual := next(filter(None, map(self._find, [named] if named else _USUAL_FILES)), None):
            return [usual]
        indices = sorted(folder.glob("*.safetensors.index.json"))
        if len(indices) > 1:
            raise UsageError(f"{self} has several indices. Pass one, such as {indices[0]}.")
        if named or not (files := indices or sorted(folder.glob("*.safetensors"))):
            raise UsageError(f"found no {named or _USUAL_FILES[0]} in {self}. Check weights=.")
        return files

    def _add_indexed(self, index: Path) -> None:
        names = _read_json(index).get("weight_map")
        if not (isinstance(names, dict) and all(isinstance(own, str) for own in names.values())):
            raise UsageError(f"{index} is no index of tensors, with a weight_map. Check weights=.")
        files = {own: self._find(own) or index.parent / own for own in sorted({*names.values()})}
        self._add(files.values(), {name: files[own] for name, own in names.items()})
        for name in sorted(names.keys() - self.entries.keys()):
            raise UsageError(
                f'{index} says that "{name}" is in {names[name]}, which lacks it. Save or download '
                "the model again."
            )

    def _add(self, files: Iterable[Path], places: dict[str, Path]) -> None:
        """A tensor that has a place is taken only from there."""
        for file in files:
            for name, shape in _open(file).shapes().items():
                if places.get(name, file) != file:
                    continue
                if name in self.entries:
                    raise UsageError(
                        f'"{name}" is both in {self.entries[name].file} and in {file}. Pass the '
                        "file or the index that you mean."
                    )
                self.entries[name] = Entry(file, shape)
