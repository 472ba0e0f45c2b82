"""Implements what a wrapped model and optimizer do in any framework."""

import abc
import atexit
import contextlib
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from shardkeep import _native
from shardkeep.core.checkpoints import Checkpoints
from shardkeep.core.keeping import EngineHooks, Keeping
from shardkeep.core.link import Link
from shardkeep.core.options import Options
from shardkeep.core.steps import Steps
from shardkeep.core.tracked import Tracked
from shardkeep.errors import ShardkeepError, UsageError
from shardkeep.session import has_crashed, notify, session

_MOST_SKIPS_IN_A_ROW = 20
ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _synchronize_all() -> None:
    for engine in list(ENGINES):
        with contextlib.suppress(ShardkeepError):  # The next read of a weight raises it.
            engine.synchronize()


def _finish_all() -> None:
    for engine in list(ENGINES):
        # A step that a crash has cut short must not commit, and a recovery would be pointless.
        with contextlib.suppress(ShardkeepError, SystemExit):
            if not (engine.keeping.kept and (has_crashed() or engine.keeping.needs_repair())):
                engine.synchronize()


# Neither a forked child nor code that runs after the session has closed can wait for weights.
os.register_at_fork(before=_synchronize_all)


class Engine(EngineHooks):
    """Runs the steps of one wrapped model and optimizer. It lives as long as either of them."""

    def __init__(
        self, client: _native.Model, link: Link, tracked: Tracked, options: Options, lock: Any
    ) -> None:
        """An adapter calls this once the model has started. `lock` is held through each step."""
        self._native = link.model
        self._model, self._optimizer = options.model, options.optimizer
        self._lock = lock
        self._skips = 0
        self._stepped = False  # Each iteration of steps() resets it.
        self._resumable = False
        self.keeping = Keeping(client, link, self, tracked, options.replicas)
        self.checkpoints = Checkpoints(self.keeping)
        self.no_sync = NoSync(self, link.model)
        ENGINES.add(self)
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)  # Handlers run in reverse, so the session stays open.

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""

    @abc.abstractmethod
    def _step(self, deferrable: bool) -> None:
        """Sends the trainer's changes, calls `keeping.step`, and ends the step."""

    @abc.abstractmethod
    def _end_step(self) -> None:
        """Updates the trainer's copies of the workers' state."""

    def install(self, model: Any, optimizer: Any) -> None:
        """Changes the two objects in place. Their classes stay as they are."""
        optimizer.synchronize = self.synchronize
        optimizer.steps = Steps(self.keeping, self.checkpoints, self)
        vars(model)["no_sync"] = self.no_sync

    def step(self) -> None:
        keeping = self.keeping
        looping = keeping.iteration is not None
        with self._lock:
            if looping and self._stepped and not keeping.ignoring:
                raise UsageError(
                    "an iteration of steps() has one optimizer.step(). Take one in each."
                )
            self._stepped = True
            if keeping.catching_up:
                notify("a step before the loop is discarded, as the job is past it.")
                return
            self._step(deferrable=keeping.kept and looping)
            if self._resumable:
                self._resumable = False
                self._native.set_resumable(False)
                if not keeping.looping and self._native.all_resumable():
                    keeping.keep(None)
        self._check_skips()

    def committed_steps(self) -> int:
        """Returns the count. Reading it before the first step marks a plain loop as resumable."""
        keeping = self.keeping
        with self._lock:
            keeping.commit_deferred()
            if keeping.catching_up and not keeping.stored()["looping"]:
                keeping.catch_up()
            elif not keeping.kept and not self._stepped:
                self._resumable = True
                self._native.set_resumable(True)
        return self._native.committed_steps()

    def begin_iteration(self, step: int) -> None:
        self._stepped = False
        self.keeping.begin_iteration(step)

    def end_iteration(self) -> None:
        with self._lock:
            # An iteration without a step, such as one after an overflow, still commits.
            if not self._stepped:
                self.send_changes()
                self.keeping.step([], may_defer=True)
                self._end_step()
            self.keeping.end_iteration()
        self._check_skips()

    def count(self, updated: bool) -> None:
        self._skips = 0 if updated else self._skips + 1
        if not updated and self._skips < _MOST_SKIPS_IN_A_ROW:
            warnings.warn(
                f"step {self._native.committed_steps() - 1} was skipped on every rank, as its "
                "gradients are not finite.",
                RuntimeWarning,
                stacklevel=1,
            )

    def _check_skips(self) -> None:
        if self._skips >= _MOST_SKIPS_IN_A_ROW:
            raise ShardkeepError(
                f"the gradients have not been finite for {self._skips} steps in a row, all of "
                "which were skipped. Check the data and the loss, or lower the learning rate."
            )


@contextlib.contextmanager
def setting_up(native: _native.Model) -> Iterator[None]:
    """Gives the other ranks the cause, if this rank cannot set up a model that all have opened."""
    try:
        yield
    except Exception as error:
        cause = f"rank {session().rank} could not wrap the model: {error}"
        native.withdraw(cause[:1000], isinstance(error, UsageError))
        raise


def engine_of(model: Any) -> Engine:
    no_sync = getattr(model, "no_sync", None)
    if not isinstance(no_sync, NoSync):
        raise UsageError("the model is not sharded. Pass the one given to group_sharded_parallel.")
    return no_sync.engine


def engine_of_optimizer(optimizer: Any) -> Engine:
    engine = getattr(getattr(optimizer, "synchronize", None), "__self__", None)
    if not isinstance(engine, Engine):
        raise UsageError(
            "the optimizer is not sharded. Pass the one given to group_sharded_parallel."
        )
    return engine


class CommittedSteps:
    """Implements `optimizer.committed_steps` as a descriptor, so that reads are noticed."""

    def __get__(self, optimizer: Any, _: Any = None) -> int:
        engine = getattr(vars(optimizer or self).get("synchronize"), "__self__", None)
        if not isinstance(engine, Engine):
            raise AttributeError("only a sharded optimizer has committed_steps")
        return engine.committed_steps()


class OriginalOnly:
    """Wraps a hook or method of a model, so that it does nothing in a copy, which is unsharded."""

    def __init__(self, method: Callable[..., Any] | None = None) -> None:
        self._method = method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return None if self._method is None else self._method(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class NoSync:
    """Implements `model.no_sync`. In a copy of the model, which is unsharded, it does nothing."""

    def __init__(self, engine: Engine, native: _native.Model) -> None:
        self.engine = engine  # Through this, the model keeps its engine alive.
        self._native = native
        self._depth = 0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        """Within this, backward adds gradients up on this rank, and sends nothing."""
        self._enter(1)
        try:
            yield
        finally:
            self._enter(-1)

    def _enter(self, levels: int) -> None:
        self._depth += levels
        self._native.set_no_sync(self._depth > 0)

    def __reduce__(self) -> tuple[Any, ...]:
        # This uses only the standard library, so that a pickled model loads without Shardkeep.
        return functools.partial, (contextlib.nullcontext,)
