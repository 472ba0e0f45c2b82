"""Implements the public functions that save and load."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shardkeep.core.checkpoints import SaveFuture, directory_of, path_of
from shardkeep.core.engine import Engine, engine_of_optimizer, joint_engine
from shardkeep.core.steps import count_of
from shardkeep.errors import UsageError


def engine_for(optimizer: Any) -> Engine:
    """It takes any one of a model's optimizers, or a list. Those of several models join them."""
    listed = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
    engine, *others = dict.fromkeys(map(engine_of_optimizer, listed))
    engine = joint_engine() if others else engine
    engine.follow_changes()
    return engine


def save(
    directory: str | os.PathLike[str],
    optimizer: Any,
    track: Iterable[Any] | None = None,
    keep_last: int | None = None,
) -> SaveFuture:
    """Starts writing a sharded checkpoint into a new folder in `directory`. All ranks call it.

    It holds the state as it is now, and training goes on meanwhile. `track` is as for
    `optimizer.steps()`, and by default what that was last given.
    """
    engine, path = engine_for(optimizer), directory_of("directory", directory)
    keep = count_of("keep_last", keep_last)
    engine.checkpoints.retrack(track, also=engine.left_out.values())
    return engine.checkpoints.save(path, keep)


def load(
    directory: str | os.PathLike[str],
    optimizer: Any,
    track: Iterable[Any] | None = None,
) -> int:
    """Loads one of Shardkeep's own checkpoints, and returns its number of steps."""
    checkpoints, path = engine_for(optimizer).checkpoints, directory_of("directory", directory)
    checkpoints.retrack(track)
    return checkpoints.load_now(path)


def output_folder(output: str | os.PathLike[str], engine: Engine) -> Path | None:
    """Makes the folder for a whole model, or returns None in code that the job is past."""
    folder = Path(path_of("output", output))
    if engine.keeping.catching_up or engine.replay.past() is not None:
        return None
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Give a folder to save the model in.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def save_whole(write: Callable[[Any, str], object], content: Any, path: Path) -> None:
    """Replaces the file atomically, so that a crash or another rank never leaves half of it."""
    descriptor, part = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb"):
            write(content, part)
            os.fchmod(descriptor, path.parent.stat().st_mode & 0o666)
            os.fsync(descriptor)
        os.replace(part, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(part)


def state_of(optimizer: Any) -> Any:
    """Returns an optimizer's state dict, or a list of them for a list of optimizers."""
    if isinstance(optimizer, list | tuple):
        return [own.state_dict() for own in optimizer]
    return optimizer.state_dict()
