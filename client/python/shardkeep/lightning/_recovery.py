"""Commits the progress of `fit` at each step, and takes its loops back there after a restart."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import fsspec
import lightning.pytorch as pl
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch.loops.fit_loop import RestartStage

from shardkeep.core.boundary import StepBoundary
from shardkeep.core.run_folder import Stop
from shardkeep.errors import UsageError
from shardkeep.lightning._progress import Progress, Stage
from shardkeep.torch._frameworks.passes import Place, Resumable, keeping_generators

_HOW_TO_RESUME = 'start the job again, with fit(ckpt_path="last").'
Stock = Callable[..., Any]


def local_path(path: Any) -> str | None:
    """Returns None for a URL of other storage."""
    system, found = fsspec.core.url_to_fs(str(path))
    return str(found) if isinstance(system, LocalFileSystem) else None


def _output_dir(trainer: Any) -> str:
    """Returns a folder that the next run finds again, which a logger's numbered one is not."""
    named = (getattr(own, "dirpath", None) for own in trainer.checkpoint_callbacks)
    folders = [*filter(None, named), trainer.default_root_dir, os.getcwd()]
    return next(filter(None, map(local_path, folders)))


def _check_callbacks(callbacks: list[pl.Callback]) -> None:
    """These rebuild the schedule or the model in mid-training, which no restart could repeat."""
    remedies = {
        pl.callbacks.StochasticWeightAveraging: "Use the callback WeightAveraging instead.",
        pl.callbacks.ModelPruning: "Prune the model before fit, with torch.nn.utils.prune.",
    }
    for kind, remedy in remedies.items():
        if any(isinstance(callback, kind) for callback in callbacks):
            raise UsageError(f"a fit with {kind.__name__} could not go on after a fault. {remedy}")


class Recovery:
    """Serves one call to `fit`. Lightning has no hooks for this, so it wraps its loops."""

    def __init__(self, trainer: Any, wanted: Any) -> None:
        """`wanted` is the `ckpt_path` that `fit` was given."""
        self._trainer, self._wanted = trainer, wanted
        self.boundary = StepBoundary(_output_dir(trainer), _HOW_TO_RESUME)
        self._stop: str | None = None
        self._fixed_savers = [
            c for c in trainer.checkpoint_callbacks if getattr(c, "dirpath", None)
        ]
        self._places: list[Place] = []
        self._loaders = itertools.count()
        self._progress: Progress
        self._has_loaded = self._is_opened = False
        self._is_seeking = False  # The loops have not come back to the batch of the last commit.
        self._committed_step = self._committed_batch = 0
        self._is_settled = True  # No gradients have added up since the last commit.
        self._saved: str | None = None
        self._written: set[str] = set()  # This process has saved these.
        self._wrappers = contextlib.ExitStack()

    def _load(self, stock: Stock, found: Any = None, *args: Any, **kwargs: Any) -> None:
        is_first, self._has_loaded = not self._has_loaded, True  # A tuner loads its own later.
        stock(self._choose_checkpoint(found) if is_first else found, *args, **kwargs)

    def _choose_checkpoint(self, found: Any) -> Any:
        """Takes the checkpoint that Lightning has chosen, and returns the one for it to load."""
        if self.boundary.is_restart or self.boundary.fallback:
            return self.boundary.fallback
        if self._wanted in ("last", "hpc"):
            self._stop = self.boundary.stop_after(found and local_path(found))
        elif self._wanted and (stop := Stop.at(self._wanted)):
            self._stop = stop.path
        return None if self._stop else found

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        trainer, boundary = self._trainer, self.boundary
        _check_callbacks(trainer.callbacks)
        with self._wrappers:
            self._wrap(trainer._checkpoint_connector, "resume_start", self._load)
            self._wrap(trainer.fit_loop, "setup_data", self._set_up_data)
            self._wrap(trainer, "_run_stage", self._run)
            if boundary.is_restart or boundary.fallback or (self._wanted and boundary.stops):
                self._keep_logs()
            yield

    def _wrap(self, owner: Any, name: str, wrapper: Stock) -> None:
        setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
        self._wrappers.callback(delattr, owner, name)

    def _keep_logs(self) -> None:
        """A CSVLogger that was given its version would delete what it had written before."""
        for logger in self._trainer.loggers if self._trainer.is_global_zero else ():
            path = (
                Path(logger.log_dir, "metrics.csv")
                if isinstance(logger, pl.loggers.CSVLogger)
                else None
            )
            if path is not None and path.is_file():
                earlier = (path.with_stem(f"metrics-{number}") for number in itertools.count(1))
                path.rename(next(own for own in earlier if not own.exists()))

    # ---- Data

    def _set_up_data(self, stock: Stock) -> None:
        self._loaders = itertools.count()
        stock()

    def follow(self, loader: Any) -> Any:
        if not self._trainer.training or isinstance(loader, Resumable):
            return loader
        if (index := next(self._loaders)) == len(self._places):
            self._places.append(Place())
        return Resumable(loader, self._places[index])

    # ---- The loops

    def _run(self, stock: Stock) -> None:
        """Runs the training itself, after any trial runs of a tuner."""
        fit = self._trainer.fit_loop
        if self.boundary.is_restart:
            self._wrap(self._trainer, "_run_sanity_check", lambda _: None)
        self._wrap(fit, "run", self._run_epochs)
        self._wrap(fit, "on_advance_start", self._begin_epoch)
        self._wrap(fit, "on_advance_end", self._end_epoch)
        self._wrap(fit, "on_run_end", self._end_training)
        self._wrap(fit.epoch_loop, "reset", self._reset_epoch)
        self._wrap(fit.epoch_loop, "on_run_start", self._begin_batches)
        self._wrap(fit.epoch_loop, "on_advance_end", self._end_batch)
        stock()

    def _run_epochs(self, stock: Stock) -> None:
        trainer = self._trainer
        self._progress = Progress(trainer, self._places)
        for logger in trainer.loggers:
            self._wrap(logger, "log_metrics", self._log)
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, pl.callbacks.ModelCheckpoint):
                self._wrap(callback, "file_exists", self._is_taken)
        with self.boundary.closing():
            stock()
            if not self._is_opened:
                self._open()

    def _end_training(self, stock: Stock) -> None:
        if self.boundary.is_open or not self._is_opened:  # Otherwise the job is past these hooks.
            stock()

    def _open(self) -> bool:
        trainer, self._is_opened = self._trainer, True
        steps = trainer.fit_loop.epoch_loop._batches_that_stepped
        is_live = self.boundary.open(trainer.lightning_module, [self._progress], steps, self._stop)
        self._note_commit()
        return is_live

    def _begin_epoch(self, stock: Stock) -> None:
        fit = self._trainer.fit_loop
        if self._is_opened or not (self.boundary.is_restart or self._stop):
            stock()
            return
        if not self._open() or (self._progress.stage == Stage.EPOCH and fit.done):
            raise StopIteration  # The stock loop ends on this.
        if self._progress.stage == Stage.EPOCH:
            stock()
            return
        self._is_seeking = True
        fit._restart_stage = RestartStage.RESTARTED_MID_EPOCH  # That skips the epoch's hooks.
        stock()
        fit.reset_restart_stage()
        if (bar := self._trainer.progress_bar_callback) is not None:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
        self.boundary.restore()  # The loaders may have been built anew.

    def _reset_epoch(self, stock: Stock) -> None:
        if not self._is_seeking:
            stock()

    def _begin_batches(self, stock: Stock, fetcher: Any) -> None:
        if self._is_seeking:
            self._seek(stock, fetcher)
            return
        stock(fetcher)
        if not self._is_opened:
            self._open()

    def _seek(self, stock: Stock, fetcher: Any) -> None:
        trainer, progress, self._is_seeking = self._trainer, self._progress, False
        batches = trainer.fit_loop.epoch_loop.batch_progress
        if progress.world_size != trainer.world_size:
            self._share_out_anew(batches)
        for place in self._places:
            place.resume(progress.unused)
        with keeping_generators():
            if trainer.current_epoch == 0:  # Otherwise the stock method does this.
                iter(fetcher)
            stock(fetcher)
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length
        if progress.stage == Stage.BATCH:
            trainer.fit_loop.epoch_loop.on_advance_end(fetcher)

    def _share_out_anew(self, batches: Any) -> None:
        """Goes on at the same share of the epoch, in a job that now has another size."""
        trainer, earlier = self._trainer, self._progress.world_size
        done = batches.current.ready * earlier // trainer.world_size
        done = min(done - done % trainer.accumulate_grad_batches, trainer.num_training_batches)
        done = trainer.num_training_batches if batches.is_last_batch else done
        batches.current.increment_by(int(done) - batches.current.ready)
        for place in self._places:
            place.count = place.count * earlier // trainer.world_size

    def _end_batch(self, stock: Stock, fetcher: Any) -> None:
        trainer = self._trainer
        validations = trainer.fit_loop.epoch_loop.val_loop.batch_progress.total
        if trainer.global_step != self._committed_step:
            self._commit(Stage.BATCH, stepped=True)
        elif self._has_taken_a_batch():
            self._is_settled = False
        before = validations.ready
        stock(fetcher)
        if validations.ready != before and self._is_settled:
            self._commit(Stage.BATCH_AND_VALIDATION)

    def _has_taken_a_batch(self) -> bool:
        return bool(self._trainer.fit_loop.epoch_loop.total_batch_idx != self._committed_batch)

    def _end_epoch(self, stock: Stock) -> None:
        stock()
        if self._is_settled:
            self._commit(Stage.EPOCH)

    def _commit(self, stage: Stage, stepped: bool = False) -> None:
        self._progress.stage = stage
        self.boundary.commit(stepped)
        self._note_commit()
        if self._saved is not None:
            self.boundary.note_checkpoint(self._saved, self._saved in self._last_checkpoints())
        self._saved = None

    def _last_checkpoints(self) -> list[str | None]:
        """Returns those that `ckpt_path="last"` finds in a later run, with another log."""
        paths = (getattr(own, "last_model_path", "") for own in self._fixed_savers)
        return [local_path(path) for path in paths if path]

    def _note_commit(self) -> None:
        self._committed_step, self._is_settled = self._trainer.global_step, True
        self._committed_batch = self._trainer.fit_loop.epoch_loop.total_batch_idx

    # ---- Logs and checkpoints

    def _log(self, stock: Stock, *args: Any, **kwargs: Any) -> None:
        if self._trainer.is_global_zero:  # Some scripts log on that rank alone.
            self.boundary.once(lambda: stock(*args, **kwargs))
        else:
            stock(*args, **kwargs)

    def before_save(self, path: str, is_whole: bool) -> None:
        self.boundary.note(path)
        self._written.add(path)
        self._saved = path if is_whole else self._saved

    def _is_taken(self, stock: Stock, path: Any, trainer: Any) -> bool:
        """A file from before a fault is written again, and does not get a second version."""
        exists: bool = stock(path, trainer)
        own = local_path(path) or ""
        return exists and (own in self._written or not self.boundary.has_note(own))
