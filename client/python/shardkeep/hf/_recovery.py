"""Commits a Trainer's progress at each step, and takes its loop back there after a restart."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import TrainOutput

from shardkeep.core.boundary import StepBoundary
from shardkeep.core.run_folder import Stop
from shardkeep.hf._progress import Progress, Stage
from shardkeep.session import notify, session
from shardkeep.torch._frameworks.passes import Resumable, keeping_generators
from shardkeep.torch._frameworks.process_group import apply_timeout

_HOW_TO_RESUME = "start the job again, with train(resume_from_checkpoint=True)."
# Callbacks answer these events with effects outside the job.
_REPORTS = "on_log", "on_evaluate", "on_save"
# The stock loop takes this for a checkpoint, and then skips to the place that it is given.
LAST_COMMIT = "<the last commit>"


@contextlib.contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    earlier = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, earlier)


def _newest_checkpoint(folder: str) -> str | None:
    """Passes over one that was broken off. The Trainer's state is the last file to be written."""
    paths = [path.parent for path in Path(folder).glob(f"checkpoint-*/{TRAINER_STATE_NAME}")]
    numbered = [(number, path) for path in paths if (number := path.name[11:]).isdecimal()]
    return max(((int(number), str(path)) for number, path in numbered), default=(-1, None))[1]


class Recovery:
    """Serves one call to `train`. The Trainer calls it around the methods of its stock loop."""

    def __init__(self, trainer: Any, resume_from: Any) -> None:
        self._trainer = trainer
        self.boundary = StepBoundary(trainer.args.output_dir, _HOW_TO_RESUME)
        # The stock Trainer loads the first, and the workers the second.
        self.checkpoint, self._stop = self._choose(resume_from)
        self.is_seeking = False  # The stock loop has not come to the place of the last commit.
        self._progress: Progress
        self._committed_step = 0
        self._batches = 0  # So many of the epoch's batches have been taken.
        self._is_ending_epoch = False
        self._saved: str | None = None

    def _choose(self, wanted: Any) -> tuple[Any, str | None]:
        if self.boundary.is_restart or self.boundary.fallback:
            return self.boundary.fallback, None
        if wanted is True:
            newest = _newest_checkpoint(self._trainer.args.output_dir)
            if stop := self.boundary.stop_after(newest and f"{newest}/{TRAINER_STATE_NAME}"):
                return None, stop
            # The stock Trainer would raise, but a scheduler repeats one command for every start.
            if newest is None and session().rank == 0:
                notify(
                    f"{self._trainer.args.output_dir} has no checkpoint, so training begins anew."
                )
            return newest, None
        named = Stop.at(wanted) if wanted else None
        return (None, named.path) if named else (wanted, None)

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        handler = self._trainer.callback_handler
        apply_timeout()
        handler.call_event = functools.partial(self._call_event, handler.call_event)
        try:
            with self.boundary.closing():
                yield
        finally:
            del handler.call_event

    def _call_event(self, stock: Callable[..., Any], event: str, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        self._is_ending_epoch = self._is_ending_epoch or event == "on_epoch_end"
        if self.is_seeking and (event != "on_train_begin" or not self.boundary.is_open):
            return trainer.control
        if event not in _REPORTS or not self.boundary.is_open:
            return stock(event, *args, **kwargs)

        def report() -> None:
            trainer.control = stock(event, *args, **kwargs)

        self.boundary.once(report, self._progress.callbacks)
        return trainer.control

    def open(self, model: Any, max_steps: int) -> None:
        trainer = self._trainer
        self._progress = Progress(trainer)
        self._progress.position.max_steps = max_steps
        self._progress.position.checkpoint = self.checkpoint and os.fspath(self.checkpoint)
        is_live = self.boundary.open(model, [self._progress], trainer.state.global_step, self._stop)
        self.is_seeking = not is_live or self._progress.position.stage != Stage.NOTHING
        self._committed_step = trainer.state.global_step
        trainer.control.should_training_stop = False  # It is restored again at its place.

    def _arrive(self) -> None:
        self.boundary.restore()
        self.is_seeking = False
        position, state = self._progress.position, self._trainer.state
        if position.max_steps != state.max_steps:  # This run has other arguments.
            self._trainer.control.should_training_stop = state.global_step >= state.max_steps
            position.max_steps, position.stage = state.max_steps, min(position.stage, Stage.EPOCH)

    def _commit(self, stage: Stage, stepped: bool = False) -> None:
        self._progress.position.stage = stage.value
        self.boundary.commit(stepped)
        if self._saved is not None:
            self.boundary.note_checkpoint(self._saved)
        self._saved = None

    # ---- Epochs

    def run_epoch(self, stock: Callable[..., None], epoch: dict[str, Any]) -> None:
        """`epoch` has the arguments of the stock method, which this may change."""
        position, args = self._progress.position, self._trainer.args
        resized = position.steps_in_epoch not in (0, epoch["steps_in_epoch"])
        if self.boundary.resumed and (resized or position.stage == Stage.NOTHING):
            self._resume_as_stock(epoch)
        elif self.is_seeking:
            epoch["epochs_trained"] = position.epoch
        if not self.boundary.is_open or epoch["epoch"] < epoch["epochs_trained"]:
            return
        resumes = self.is_seeking and not resized
        if self.is_seeking:
            self._arrive()
        if not resumes:
            self._begin_epoch(epoch)
            stock(**epoch)
        elif self._progress.position.stage < Stage.EPOCH:
            self._go_on_in(epoch)
            with setting(args, "ignore_data_skip", False):
                stock(**epoch)
        else:
            return
        self._is_ending_epoch = False
        self._commit(Stage.EPOCH)

    def _resume_as_stock(self, epoch: dict[str, Any]) -> None:
        """Without a place in this loader, the step says where to go on."""
        trainer, position = self._trainer, self._progress.position
        epochs, steps = divmod(trainer.state.global_step, epoch["num_update_steps_per_epoch"])
        epoch["epochs_trained"] = epochs
        epoch["steps_trained_in_current_epoch"] = steps * trainer.args.gradient_accumulation_steps
        epoch["resume_from_checkpoint"] = position.checkpoint or (
            LAST_COMMIT if trainer.state.global_step else None
        )

    def _begin_epoch(self, epoch: dict[str, Any]) -> None:
        position = self._progress.position
        resumes = epoch["resume_from_checkpoint"] and epoch["epoch"] == epoch["epochs_trained"]
        skips = resumes and not self._trainer.args.ignore_data_skip
        position.skipped = self._batches = epoch["steps_trained_in_current_epoch"] if skips else 0
        position.epoch, position.steps_in_epoch = epoch["epoch"], epoch["steps_in_epoch"]
        epoch["train_dataloader"] = Resumable(epoch["train_dataloader"], self._progress.place)

    def _go_on_in(self, epoch: dict[str, Any]) -> None:
        trainer, position = self._trainer, self._progress.position
        self._batches = position.batches
        epoch["resume_from_checkpoint"] = LAST_COMMIT
        epoch["steps_trained_in_current_epoch"] = position.batches
        epoch["train_dataloader"] = Resumable(epoch["train_dataloader"], self._progress.place)
        if position.stage == Stage.STEP:
            names = "model", "trial", "epoch", "ignore_keys_for_eval", "start_time"
            trainer._maybe_log_save_evaluate(
                trainer._tr_loss,
                position.grad_norm,
                *(epoch[name] for name in names),
                learning_rate=position.learning_rate,
            )
        if trainer.control.should_epoch_stop or trainer.control.should_training_stop:
            epoch["num_update_steps_per_epoch"] = 0
        self._progress.place.resume()

    def skip_batches(self, stock: Callable[[Any, int], Any], loader: Resumable) -> Any:
        """Returns the loader for the rest of an epoch."""
        skipped, place = self._progress.position.skipped, self._progress.place
        rest = Resumable(stock(loader.loader, skipped), place) if skipped else loader
        return rest if place.resume_at is None else _Reopened(rest.loader, place)

    # ---- Steps

    def note_batch(self) -> None:
        self._batches += 1

    def report(self, stock: Callable[..., None], grad_norm: Any, rate: float | None) -> None:
        """Surrounds the logging, evaluation and saving that follow a step or an epoch."""
        trainer, position = self._trainer, self._progress.position
        follows_step = trainer.state.global_step != self._committed_step
        if follows_step:
            self._committed_step, position.checkpoint = trainer.state.global_step, None
            position.batches, position.grad_norm, position.learning_rate = (
                self._batches,
                grad_norm,
                rate,
            )
            self._commit(Stage.STEP, stepped=True)
        takes_long = trainer.control.should_evaluate or trainer.control.should_save
        stock()
        if takes_long and not self._is_ending_epoch:
            self._commit(Stage.STEP_AND_REPORTS)

    def note_saved(self, folder: str) -> None:
        self._saved = folder

    def finish(self, stock: Callable[[float], TrainOutput]) -> TrainOutput:
        """`stock` takes the time at which training began."""
        if self.is_seeking and self.boundary.is_open:
            self._arrive()
        position = self._progress.position
        if self.boundary.is_open and position.stage != Stage.ALL:
            result = stock(self._progress.start_time)
            position.stage, position.result = Stage.ALL.value, tuple(result)
            return result
        self._trainer.is_in_train = False
        if self._trainer.neftune_noise_alpha is not None:
            self._trainer.neftune_hook_handle.remove()
        return TrainOutput(*(position.result or (0, 0.0, {})))


class _Reopened(Resumable):
    def __iter__(self) -> Iterator[Any]:
        with keeping_generators():
            return Resumable.__iter__(self)
