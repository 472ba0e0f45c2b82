"""Reads a running job's weights from another process, whatever the framework."""

import abc
import os
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from shardkeep import _native
from shardkeep.core.engine import is_sharded
from shardkeep.errors import ShardkeepError, StepAborted, UsageError
from shardkeep.job import whole_number
from shardkeep.session import timeout_seconds

Tensor = TypeVar("Tensor")
Self = TypeVar("Self")
# A pull receives this much before it writes, so that one which fails has usually changed nothing.
_STAGED_BYTES = 1 << 30


@dataclass(frozen=True)
class Update:
    """Has new values for one tensor: all of them, or those at row-major `indices` of int64."""

    tensor: _native.FeedTensor
    indices: bytearray | None
    values: bytearray


class Feed(abc.ABC, Generic[Tensor]):
    """Reads the weights of one model of a running job. docs/subscribers.md is the guide.

    Attributes:
        steps: the committed steps of the weights that were last read, or None.
    """

    _extra_state_suffixes: tuple[str, ...] = ()  # A model need not take the entries that end so.

    def __init__(
        self,
        coordinator: str | None = None,
        job: str | None = None,
        *,
        model: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Connects to a job, which may be up to 30 seconds away from starting.

        Args:
            coordinator: its HOST:PORT. By default `$SHARDKEEP_COORDINATOR`.
            job: its name. By default `$SHARDKEEP_JOB`, or else the only running one.
            model: the name under which the model was wrapped, if the job has several.
            token_file: a file with the job's token, or a read-only one.
            timeout: the seconds that a pull may wait for the job, by default 1800.
        """
        for name, text in {"coordinator": coordinator, "job": job, "model": model}.items():
            if not isinstance(text, str | None):
                raise UsageError(f"{name} is a {type(text).__name__}, but must be a string.")
        self._timeout = timeout_seconds() if timeout is None else timeout
        if not (isinstance(self._timeout, int | float) and self._timeout > 0):
            raise UsageError(f"timeout is {timeout!r}, but must be a positive number of seconds.")
        names = coordinator or "", job or "", model or "", os.fspath(token_file or "")
        self._native: _native.Feed | None = _native.Feed.subscribe(*names, self._timeout)
        self._lock = threading.Lock()
        self._pin = object()  # It stands for the latest pull.
        self._left: object = None  # This is the fingerprint of what the last pull has left.
        self.steps: int | None = None
        self.bytes_received = 0

    @abc.abstractmethod
    def _targets_in(self, model: Any) -> dict[str, Tensor]:
        """Returns the parameters and buffers of the state dict, by their names in a checkpoint."""

    @abc.abstractmethod
    def _fingerprint_of(self, target: Tensor) -> object:
        """Returns something that changes with the tensor's type and values."""

    @abc.abstractmethod
    def _tensor_of(self, update: Update) -> Tensor:
        """Returns the values of a whole update, on the CPU."""

    @abc.abstractmethod
    def _write(self, update: Update, target: Tensor) -> None:
        """Writes the values in place, cast to the target's type."""

    def pull(self, model: Any, *, min_steps: int = 0, strict: bool = True) -> int:
        """Gives an unsharded model the latest committed weights, and returns their steps.

        Args:
            model: it may have another dtype and device than the job's.
            min_steps: it waits for a commit with at least so many.
            strict: whether it is an error that only one of the two models has some tensor.

        Raises:
            JobEnded: if no more weights will come.
        """
        if is_sharded(model):
            raise UsageError("the model is sharded. Pull into a plain copy of it.")
        targets = self._targets_in(model)
        with self._lock:
            native, end = self._open(), time.monotonic() + self._timeout
            has_base = self._left == self._fingerprint(targets)
            written: list[bool] = []  # It gets an entry once the model is no longer as it was.
            try:
                while not self._try_pull(targets, min_steps, strict, has_base, written):
                    has_base = has_base and not written
                    if time.monotonic() > end:
                        raise ShardkeepError("faults have broken off every pull until the timeout.")
            except ShardkeepError as error:
                if not written:
                    raise
                raise type(error)(f"{error} The model now has a mix of steps.") from None
            finally:
                self.bytes_received = native.bytes_received
            self._left = self._fingerprint(targets)
            assert self.steps is not None
            return self.steps

    def _try_pull(
        self,
        targets: Mapping[str, Tensor],
        min_steps: int,
        strict: bool,
        has_base: bool,
        written: list[bool],
    ) -> bool:
        native, steps = self._open(), self._begin(min_steps)
        complete = False
        try:
            tensors = native.tensors()
            _check_fit(tensors, targets, strict, native.has_buffers, self._extra_state_suffixes)
            first = 0
            while first < len(tensors):
                staged = self._read(tensors, first, has_base, _STAGED_BYTES)
                first += len(staged)
                self._left = self.steps = None
                written.append(True)
                for update in (own for own in staged if own.values):
                    for name in (own for own in update.tensor.names if own in targets):
                        self._write(update, targets[name])
            self.steps, complete = steps, True
        except StepAborted:
            pass
        finally:
            native.unpin(keeps=complete)
        return complete

    def tensors(self, *, min_steps: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Yields the names and values of one commit, holding 64 MiB or one tensor at a time.

        The commit is chosen by this call, which sets `steps`. All values travel every time.

        Raises:
            StepAborted: if a fault, or a long pause, loses the commit meanwhile. Call this again.
        """
        with self._lock:
            self.steps = self._begin(min_steps)
            return self._stream(self._pin, self._open().tensors())

    def _stream(
        self, pin: object, tensors: list[_native.FeedTensor]
    ) -> Iterator[tuple[str, Tensor]]:
        try:
            first = 0
            while first < len(tensors):
                with self._lock:
                    if self._pin is not pin:
                        raise UsageError("the feed has begun another pull. Finish one at a time.")
                    updates = self._read(tensors, first, changes=False, at_least=1)
                    self.bytes_received = self._open().bytes_received
                first += len(updates)
                while updates:
                    tensor = self._tensor_of(update := updates.pop(0))
                    yield from ((name, tensor) for name in update.tensor.names)
        finally:
            # The collector may close this generator while its own thread holds the lock.
            if self._lock.acquire(blocking=False):
                if self._pin is pin and self._native is not None:
                    self._native.unpin(keeps=False)
                self._lock.release()

    def close(self) -> None:
        """Lets the workers free what they hold for this feed."""
        with self._lock:
            self._native = None

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> _native.Feed:
        if self._native is None:
            raise UsageError("the feed is closed. Subscribe again.")
        return self._native

    def _begin(self, min_steps: int) -> int:
        self._pin = object()
        return self._open().pin(whole_number("min_steps", min_steps, 63))

    def _read(
        self, tensors: list[_native.FeedTensor], first: int, changes: bool, at_least: int
    ) -> list[Update]:
        """Reads tensors from `first` on, until it has `at_least` so many bytes or all."""
        updates: list[Update] = []
        while at_least > 0 and first + len(updates) < len(tensors):
            for indices, values in self._open().read(first + len(updates), changes):
                updates.append(Update(tensors[first + len(updates)], indices, values))
                at_least -= len(values) + len(indices or b"")
        return updates

    def _fingerprint(self, targets: Mapping[str, Tensor]) -> object:
        return {name: self._fingerprint_of(target) for name, target in targets.items()}


def _check_fit(
    tensors: list[_native.FeedTensor],
    targets: Mapping[str, Any],
    strict: bool,
    has_buffers: bool,
    optional_suffixes: tuple[str, ...],
) -> None:
    shapes = {name: tensor.shape for tensor in tensors for name in tensor.names}
    remedy = "Build the model that the job trains, or pass strict=False to leave that out."
    if not shapes.keys() & targets.keys():
        raise UsageError(
            f'the job\'s model has tensors such as "{next(iter(shapes), "")}", and this one has '
            "none of them. Build the model that the job trains."
        )
    for name in sorted(shapes.keys() & targets.keys()):
        if shapes[name] != list(targets[name].shape):
            raise UsageError(
                f'"{name}" has the shape {shapes[name]} in the job, and '
                f"{list(targets[name].shape)} here. Build the model that the job trains."
            )
    sources: dict[int, tuple[str, _native.FeedTensor]] = {}
    for name, tensor in ((name, t) for t in tensors for name in t.names if name in targets):
        other, source = sources.setdefault(id(targets[name]), (name, tensor))
        if source is not tensor:
            raise UsageError(
                f'"{other}" and "{name}" are tied here, and are not in the job. Build the model '
                "that the job trains."
            )
    for name in sorted(shapes.keys() ^ targets.keys()) if strict else ():
        if name.endswith(optional_suffixes):
            continue
        if name in shapes:
            raise UsageError(f'the job\'s model has "{name}", and this one does not. {remedy}')
        if not has_buffers:
            remedy += (
                " A job publishes buffers only in a loop over steps(). If it has yet to reach its "
                "loop, pass min_steps=1."
            )
        raise UsageError(f'the job does not publish "{name}". {remedy}')
