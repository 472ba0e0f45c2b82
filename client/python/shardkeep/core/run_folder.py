"""Manages the folder in which a job saves when it stops within a framework's own loop."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError
from shardkeep.packing import pack, unpack

# Hugging Face uploads nothing whose name begins with an underscore.
NAME = "_shardkeep"
_CHECKPOINT = re.compile(r"step-(\d+)-\d+")
_NOTES = "notes.safetensors"


@dataclass(frozen=True, order=True)
class Stop:
    """Describes a checkpoint that the workers have written. The greater of two is the later."""

    time: float
    steps: int
    path: str

    @property
    def start(self) -> str:
        """Names the start of the job that has saved it."""
        return Path(self.path).parent.name.rpartition("-")[0]

    @property
    def call(self) -> int:
        """Counts the script's calls to train, up to the one in which it was saved."""
        number = Path(self.path).parent.name.rpartition("-")[2]
        return int(number) if number.isdecimal() else 0

    @staticmethod
    def at(path: str | os.PathLike[str]) -> "Stop | None":
        folder = Path(_native.whole_path(os.fspath(path)))
        name, manifest = _CHECKPOINT.fullmatch(folder.name), folder / "manifest.json"
        if name is None or not manifest.is_file():
            return None
        return Stop(manifest.stat().st_mtime, int(name[1]), str(folder))


def stops_in(root: Path) -> list[Stop]:
    return sorted(filter(None, map(Stop.at, root.glob("*/step-*"))))


def read_notes(folder: Path) -> dict[str, Any]:
    # A host that has crashed may have left them empty. They only keep work from being repeated.
    with contextlib.suppress(OSError, UsageError):
        return dict(unpack((folder / _NOTES).read_bytes()))
    return {}


def write_notes(folder: Path, notes: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        (part := folder / f".{_NOTES}").write_bytes(pack(notes))
        part.replace(folder / _NOTES)


def make_durable(path: str) -> None:
    """Flushes a file, or a folder's files, to the disk."""
    for file in [Path(path), *Path(path).rglob("*")]:
        descriptor = os.open(file, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_stop(path: str) -> None:
    """Removes the files that the workers have written, and their folder if it holds no others."""
    folder = Path(path)
    for file in [folder / "manifest.json", *folder.glob("shard-*.safetensors")]:
        file.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def remove_if_unused(folder: Path) -> None:
    """Removes the folder of a run that has ended, unless it holds a checkpoint."""
    if any(folder.glob("step-*")):
        return
    with contextlib.suppress(OSError):
        for file in [folder / _NOTES, *folder.glob(".shardkeep-lock-*")]:
            file.unlink(missing_ok=True)
        folder.rmdir()
        folder.parent.rmdir()
