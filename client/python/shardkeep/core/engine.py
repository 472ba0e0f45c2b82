"""Implements what a wrapped model and optimizer do in any framework."""

import abc
import array
import atexit
import contextlib
import functools
import gc
import itertools
import os
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardkeep import _native, epochs, job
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
_numbers = itertools.count()


def _before_fork() -> None:
    for engine in list(ENGINES):
        with contextlib.suppress(ShardkeepError):  # The next read of a weight raises it.
            engine.synchronize()
            engine.before_fork()


def _after_fork() -> None:
    for engine in list(ENGINES):
        engine.after_fork()


def _finish_all() -> None:
    for engine in list(ENGINES):
        # A step that a crash has cut short must not commit, and a recovery would be pointless.
        with contextlib.suppress(ShardkeepError, SystemExit):
            if not (engine.keeping.kept and (has_crashed() or engine.keeping.needs_repair())):
                engine.synchronize()


# Neither a forked child nor code that runs after the session has closed can wait for weights.
os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class Engine(EngineHooks):
    """Runs the steps of one wrapped model and its optimizers. It lives as long as any of them."""

    def __init__(
        self, native: _native.Model, tracked: Tracked, options: Options, lock: Any
    ) -> None:
        """An adapter calls this once the model has started. `lock` is held through each step."""
        self._native = native
        self.model, self.optimizers = options.model, options.optimizers
        self.options = options
        self.number = next(_numbers)  # It orders the engines alike on all ranks.
        # These optimizers have updated the model without being sharded. The keys are ids.
        self.left_out: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._lock = lock
        self._no_sync_depth = 0
        self._skips = 0
        # These are the ids of the optimizers that have had a part in the present step.
        self._stepped: set[int] = set()
        self._stepped_before: set[int] = set()  # These had one in the step before.
        self._held: list[_native.ParameterGroup] = []  # Their groups, until they are committed.
        self._is_counted = False  # Some of the step's updates have been committed.
        self._continues = False  # The commit under way adds to those.
        self._resumable = False
        self.latest_state_dict: weakref.ref[Any] | None = (
            None  # It is the latest outside the loops.
        )
        self.keeping = Keeping(native, self, tracked, options)
        self.model_copies = ModelCopies(self.keeping, options.model, self)
        self.replay = Replay(self.keeping, self, self.model_copies)
        self.checkpoints = Checkpoints(self.keeping, self.replay)
        self.steps = Steps(self)
        job.follow(joint_engine)
        epochs.follow(self.replay)
        ENGINES.add(self)
        atexit.unregister(_finish_all)
        atexit.register(_finish_all)  # Handlers run in reverse, so the session stays open.

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits until all the new weights have arrived."""

    @abc.abstractmethod
    def _prepare_update(self, optimizer: Any) -> list[_native.ParameterGroup]:
        """Does an optimizer's own part of a step, and returns what the workers are to commit."""

    @abc.abstractmethod
    def _hold_update(self, optimizer: Any) -> bool:
        """Keeps its gradients until the commit. Returns False if a read might go unnoticed."""

    @abc.abstractmethod
    def _commit(self, groups: Sequence[_native.ParameterGroup], deferrable: bool) -> None:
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

    def follow_changes(self) -> None:
        """Shards the parameters that are new since the model was wrapped. All ranks call this."""

    @abc.abstractmethod
    def join(self, others: Sequence["Engine"]) -> "Engine":
        """Returns an engine that runs this model and the others as one. All ranks call this."""

    def before_fork(self) -> None:
        """Copies the weights that a child would otherwise share with this process."""

    def after_fork(self) -> None:
        """Puts those copies in the place of the weights, in the child."""

    def note_writes(self, written: Sequence[int] = (), others: str = "") -> None:
        """Tells the next commit what this trainer has written. `send_changes` must call it."""
        # A plain loop does not show where a step ends, so it is expected to be like the last.
        expected = self._stepped_before or {*map(id, self.optimizers)}
        is_partial = self.keeping.iteration is None and self._stepped and expected - self._stepped
        self._native.set_step_notes(self._continues, written, others, bool(is_partial))

    def install(self) -> None:
        """Changes the model and its optimizers in place. Their classes stay as they are."""
        for model in self._models():
            vars(model)["no_sync"] = NoSync(self, model)
        for optimizer in self.optimizers:
            self._install_on(optimizer)

    def _models(self) -> list[Any]:
        """Returns the model, and those that it holds if the script uses them one by one."""
        return [self.model]

    def succeed(self, earlier: "Engine") -> None:
        """Takes the place of the engine of a model that has been joined into this one."""
        self.replay.succeed(earlier.replay)
        self.model_copies.succeed(earlier.model_copies)
        self.left_out.update(earlier.left_out)
        earlier._native.close()
        ENGINES.discard(earlier)

    def _install_on(self, optimizer: Any) -> None:
        optimizer.synchronize = self.synchronize
        optimizer.steps = self.steps

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self._no_sync_depth += 1
        self.tell_no_sync()
        try:
            yield
        finally:
            self._no_sync_depth -= 1
            self.tell_no_sync()

    def tell_no_sync(self) -> None:
        self._native.set_no_sync(self._no_sync_depth > 0)

    def before_state_dict(self, module: Any | None = None) -> None:
        """Takes note that the script asks for the state of a module, or else of the optimizer."""
        if self.keeping.script.place is Place.STRETCH and POSITION.step is None:
            with self._lock, self.keeping.script.inside():
                self.model_copies.take_state_dict(module, self.replay.past())

    def note_copy(self, module: Any | None = None) -> None:
        """Takes note of a module that gets the model's weights, or else of a pickled model."""
        if module is None:
            self.before_state_dict(self.model)
        elif self.keeping.script.place is not Place.INSIDE:
            self.model_copies.note_copy(module)

    def note_shard_read(self) -> None:
        """Takes note that a restarted trainer reads sharded weights that it has no values for."""
        if self.keeping.catching_up and self.keeping.script.place is Place.PREAMBLE:
            notify(
                f"rank {session().rank} reads sharded weights before its loop, and gets the "
                "running job's and not the initial values. Track what is made from them."
            )

    def step(self, optimizer: Any) -> None:
        """Takes one optimizer's part of a step.

        Under `steps()`, the parts commit together unless the loop uses a weight in between.
        Elsewhere each commits at once. Only the first counts as a step.
        """
        keeping = self.keeping
        looping = keeping.iteration is not None
        with self._lock:
            keeping.tracked.before_step()
            if id(optimizer) in self._stepped:
                self.commit_held()
                if not looping:
                    self._begin_step()
            if keeping.catching_up:
                self._stepped.add(id(optimizer))
                notify("a step before the loop is discarded, as the job is past it.")
                return
            self._native.holds_update = False
            try:
                self._held += self._prepare_update(optimizer)
                self._stepped.add(id(optimizer))
                may_hold = keeping.kept and looping and self.is_mid_step()
                holds = may_hold and self._hold_update(optimizer)
            finally:
                self._native.holds_update = keeping.kept and bool(self._held)
            if not holds:
                self._commit_updates()
            if self._resumable:
                self._resumable = False
                self._native.set_resumable(False)
                if not keeping.looping and self._native.all_resumable():
                    keeping.keep(None)
        self._check_skips()

    def is_mid_step(self) -> bool:
        return 0 < len(self._stepped) < len(self.optimizers)

    def commit_held(self) -> None:
        if self._native.holds_update:
            with self._lock:
                self._commit_updates()

    def _begin_step(self) -> None:
        self._stepped_before, self._stepped = self._stepped, set()
        self._is_counted = False

    def _commit_updates(self) -> None:
        groups, self._held, self._native.holds_update = self._held, [], False
        self._continues = self._is_counted
        try:
            self._commit(groups, self.keeping.kept and self.keeping.iteration is not None)
            self._is_counted = True
        finally:
            self._continues = False

    def committed_steps(self) -> int:
        """Returns the count. Reading it before the first step marks a plain loop as resumable."""
        keeping = self.keeping
        with self._lock:
            keeping.commit_deferred()
            with keeping.script.inside():
                self.replay.reach_plain_loop()
            # A plain loop does not show where a step of several optimizers ends.
            if not keeping.kept and not self._stepped and len(self.optimizers) == 1:
                self._resumable = True
                self._native.set_resumable(True)
        return keeping.next_step if keeping.repeating else self._native.committed_steps()

    def begin_iteration(self, step: int) -> None:
        self._begin_step()
        self.keeping.begin_iteration(step)

    def end_iteration(self, last: bool, counts: bool) -> None:
        with self._lock:
            self.commit_held()
            if not self._stepped and not counts:
                self.keeping.end_without_step()
                return
            if not self._stepped:
                self.send_changes()
                self.keeping.skip_step(last)
                self._end_step()
            self.keeping.end_iteration()
        self._check_skips()

    def leave_iteration(self, total: int, by_break: bool) -> None:
        with self._lock:
            self.commit_held()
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


def joint_engine() -> Engine:
    """Returns the engine of all wrapped models, and joins them first if there are several."""
    if len(ENGINES) > 1:
        gc.collect()  # Whether a model that was dropped takes part must not depend on chance.
    if not (engines := sorted(ENGINES, key=lambda engine: engine.number)):
        raise UsageError("job.steps() runs the sharded models. Wrap them before calling it.")
    return engines[0].join(engines[1:]) if engines[1:] else engines[0]


def is_sharded(model: Any) -> bool:
    return isinstance(getattr(model, "no_sync", None), NoSync)


def is_sharded_optimizer(optimizer: Any) -> bool:
    return "synchronize" in vars(optimizer)


def engine_of(model: Any) -> Engine:
    no_sync = getattr(model, "no_sync", None)
    if not isinstance(no_sync, NoSync):
        raise UsageError("the model is not sharded. Pass the one given to group_sharded_parallel.")
    return no_sync.engine


def engine_of_optimizer(optimizer: Any) -> Engine:
    inner = getattr(optimizer, "optimizer", None)  # Accelerate puts a wrapper around it.
    own = getattr(optimizer, "synchronize", None) or getattr(inner, "synchronize", None)
    engine = getattr(own, "__self__", None)
    if not isinstance(engine, Engine):
        raise UsageError(
            "the optimizer is not sharded. Pass one that was given to group_sharded_parallel. In "
            "PyTorch, a second call of that with the same model adds a later optimizer."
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

    def __init__(self, engine: Engine, model: Any) -> None:
        self.engine = engine  # Through this, the model keeps its engine alive.
        self._model_id = id(model)

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        """Within this, backward adds gradients up on this rank, and sends nothing."""
        return self.engine.no_sync()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (copy := memo.get(self._model_id)) is not None:
            self.engine.note_copy(copy)
        return functools.partial(contextlib.nullcontext)

    def __reduce__(self) -> tuple[Any, ...]:
        self.engine.note_copy()
        # This uses only the standard library, so that a pickled model loads without Shardkeep.
        return functools.partial, (contextlib.nullcontext,)
