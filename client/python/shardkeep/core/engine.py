"""Implements what a wrapped model and optimizer do in any framework."""

import abc
import array
import atexit
import contextlib
import functools
import os
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shardkeep import _native, epochs
from shardkeep.batches import POSITION
from shardkeep.core.checkpoints import Checkpoints
from shardkeep.core.copies import ModelCopies
from shardkeep.core.keeping import EngineHooks, Keeping
from shardkeep.core.options import Options
from shardkeep.core.replay import Replay
from shardkeep.core.script import Place
from shardkeep.core.steps import Steps
from shardkeep.core.tracking.tracked import Tracked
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
        self, native: _native.Model, tracked: Tracked, options: Options, lock: Any
    ) -> None:
        """An adapter calls this once the model has started. `lock` is held through each step."""
        self._native = native
        self._model, self._optimizer = options.model, options.optimizer
        self._lock = lock
        self._skips = 0
        self._stepped = False  # Each iteration of steps() resets it.
        self._resumable = False
        self.latest_state_dict: weakref.ref[Any] | None = (
            None  # It is the latest outside the loops.
        )
        self.keeping = Keeping(native, self, tracked, options.replicas)
        self._model_copies = ModelCopies(self.keeping, options.model, self)
        self.replay = Replay(self.keeping, self, self._model_copies)
        self.checkpoints = Checkpoints(self.keeping, self.replay)
        self.no_sync = NoSync(self, native, options.model)
        epochs.follow(self.replay)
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

    @abc.abstractmethod
    def digest(self, tensors: Iterable[Any]) -> int:
        """Returns a checksum of the tensors' bits."""

    @abc.abstractmethod
    def owns(self, module: Any) -> bool:
        """Returns whether the module has one of this model's parameters."""

    def digest_weights(self) -> int:
        return self._model_copies.digest_of_model()

    def install(self, model: Any, optimizer: Any) -> None:
        """Changes the two objects in place. Their classes stay as they are."""
        optimizer.synchronize = self.synchronize
        optimizer.steps = Steps(
            self.keeping, self.replay, self._model_copies, self.checkpoints, self
        )
        vars(model)["no_sync"] = self.no_sync

    def before_state_dict(self, module: Any | None = None) -> None:
        """Takes note that the script asks for the state of a module, or else of the optimizer."""
        if self.keeping.script.place is Place.STRETCH and POSITION.step is None:
            with self._lock, self.keeping.script.inside():
                self._model_copies.take_state_dict(module, self.replay.past())

    def note_copy(self, module: Any | None = None) -> None:
        """Takes note of a module that gets the model's weights, or else of a pickled model."""
        if module is None:
            self.before_state_dict(self._model)
        elif self.keeping.script.place is not Place.INSIDE:
            self._model_copies.note_copy(module)

    def note_shard_read(self) -> None:
        """Takes note that a restarted trainer reads sharded weights that it has no values for."""
        if self.keeping.catching_up and self.keeping.script.place is Place.PREAMBLE:
            notify(
                f"rank {session().rank} reads sharded weights before its loop, and gets the "
                "running job's and not the initial values. Track what is made from them."
            )

    def step(self) -> None:
        keeping = self.keeping
        looping = keeping.iteration is not None
        with self._lock:
            keeping.tracked.before_step()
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
            with keeping.script.inside():
                self.replay.reach_plain_loop()
            if not keeping.kept and not self._stepped:
                self._resumable = True
                self._native.set_resumable(True)
        return keeping.next_step if keeping.repeating else self._native.committed_steps()

    def begin_iteration(self, step: int) -> None:
        self._stepped = False
        self.keeping.begin_iteration(step)

    def end_iteration(self, last: bool) -> None:
        with self._lock:
            if not self._stepped:
                self.send_changes()
                self.keeping.skip_step(last)
                self._end_step()
            self.keeping.end_iteration()
        self._check_skips()

    def leave_iteration(self, total: int, by_break: bool) -> None:
        with self._lock:
            self.keeping.leave_iteration(total, by_break)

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


def combine(sums: Iterable[int]) -> int:
    """Returns the digest of a list of tensors, given a sum of the bits of each."""
    return zlib.crc32(array.array("q", sums))


def _between_loops(module: Any) -> list[Engine]:
    engines = (e for e in list(ENGINES) if e.keeping.script.place is not Place.INSIDE)
    return [engine for engine in engines if engine.owns(module)]


def watch_state_dict(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the `state_dict` method of a framework's modules."""
    if POSITION.step is not None:  # Tracked modules come here at every step.
        return stock(module, *args, **kwargs)
    engines = _between_loops(module)
    with contextlib.ExitStack() as nested:  # The method calls itself for each submodule.
        for engine in engines:
            engine.before_state_dict(module)
            nested.enter_context(engine.keeping.script.inside())
        result = stock(module, *args, **kwargs)
    for engine in engines:
        with contextlib.suppress(TypeError):  # A plain dict cannot be referred to weakly.
            engine.latest_state_dict = weakref.ref(result)
    return result


def watch_load_state_dict(stock: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of the method that loads a state dict, to see copies of a sharded model."""
    given = args[0] if args else kwargs.get("state_dict")
    for engine in list(ENGINES):
        latest = engine.latest_state_dict
        if latest is not None and latest() is given and not engine.owns(module):
            engine.note_copy(module)
    return stock(module, *args, **kwargs)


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

    def __init__(self, engine: Engine, native: _native.Model, model: Any) -> None:
        self.engine = engine  # Through this, the model keeps its engine alive.
        self._native = native
        self._model_id = id(model)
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

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (copy := memo.get(self._model_id)) is not None:
            self.engine.note_copy(copy)
        return functools.partial(contextlib.nullcontext)

    def __reduce__(self) -> tuple[Any, ...]:
        self.engine.note_copy()
        # This uses only the standard library, so that a pickled model loads without Shardkeep.
        return functools.partial, (contextlib.nullcontext,)
