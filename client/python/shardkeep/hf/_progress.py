"""Tracks a Trainer's progress, which commits with each step."""

import dataclasses
import enum
import json
import time
from collections.abc import Mapping
from typing import Any

from transformers.trainer_callback import ExportableState

from shardkeep.core.tracking.opaque import refill, sift
from shardkeep.hf._metrics import MetricsCallback
from shardkeep.torch._frameworks.attributes import Attributes, Modes, by_class
from shardkeep.torch._frameworks.passes import Place

# These fields of a TrainerState belong to the process or to its arguments.
_OF_THE_PROCESS = {
    "is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs",
    "logging_steps", "eval_steps", "save_steps", "train_batch_size", "log_history",
}  # fmt: skip
_UNTRACKED = {"train_dataset", "eval_dataset", "is_in_train", "_is_evaluating", "_recovery"}


class Stage(enum.IntEnum):
    """Says what has been done at a commit."""

    NOTHING = 0
    STEP = 1  # Its logging, evaluation and saving are yet to come.
    STEP_AND_REPORTS = 2
    EPOCH = 3
    ALL = 4


@dataclasses.dataclass
class Position:
    stage: int = Stage.NOTHING.value
    epoch: int = 0
    batches: int = 0  # So many of the epoch's batches are done.
    skipped: int = 0  # The stock Trainer had left so many of them out, as it resumed.
    steps_in_epoch: int = 0
    max_steps: int = 0
    checkpoint: str | None = None  # The stock Trainer's resume from this has not got to a step.
    grad_norm: Any = None
    learning_rate: float | None = None
    result: tuple[Any, ...] | None = None


class Callbacks:
    """Tracks what a callback may change: its attributes, the control and the Trainer's state."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        own = (item for item in trainer.callback_handler.callbacks if _has_own_state(item))
        self._callbacks = {name: Attributes(item) for name, item in by_class(own).items()}

    def state_dict(self) -> dict[str, Any]:
        state = vars(self._trainer.state)
        return {name: own.state_dict() for name, own in self._callbacks.items()} | {
            "control": vars(self._trainer.control),
            "state": sift({name: state[name] for name in sorted(state.keys() - _OF_THE_PROCESS)}),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self._trainer.control).update(state["control"])
        vars(self._trainer.state).update(refill(state["state"], vars(self._trainer.state)))
        for name in self._callbacks.keys() & state.keys():
            self._callbacks[name].load_state_dict(state[name])


def _has_own_state(callback: Any) -> bool:
    """The stock loggers hold only what belongs to their process."""
    is_stock = type(callback).__module__.startswith("transformers.")
    return isinstance(callback, ExportableState) or not (
        is_stock or isinstance(callback, MetricsCallback)
    )


class Progress:
    """Tracks all of a Trainer but its model, optimizer, scheduler and scaler."""

    def __init__(self, trainer: Any) -> None:
        self.position = Position()
        self.place = Place()
        self.callbacks = Callbacks(trainer)
        self.start_time = time.time()  # It is moved back by the time that earlier trainers took.
        self._trainer = trainer
        self._attributes = Attributes(trainer, _UNTRACKED)
        self._modes = Modes(trainer.model)
        # The history grows for the whole run, so each entry is encoded only once.
        self._history = bytearray()
        self._encoded = 0

    def state_dict(self) -> dict[str, Any]:
        history = self._trainer.state.log_history
        if len(history) < self._encoded:
            self._history, self._encoded = bytearray(), 0
        for entry in history[self._encoded :]:
            self._history += json.dumps(entry, default=str).encode() + b"\n"
        self._encoded = len(history)
        return {
            "position": vars(self.position),
            "place": self.place.state_dict(),
            "seconds": time.time() - self.start_time,
            "callbacks": self.callbacks.state_dict(),
            "attributes": self._attributes.state_dict(),
            "modes": self._modes.state_dict(),
            "history": bytes(self._history),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.position = Position(**state["position"])
        self.place.load_state_dict(state["place"])
        self.start_time = time.time() - state["seconds"]
        self.callbacks.load_state_dict(state["callbacks"])
        self._attributes.load_state_dict(state["attributes"])
        self._modes.load_state_dict(state["modes"])
        history = self._trainer.state.log_history
        history[:] = map(json.loads, state["history"].splitlines())
        self._history, self._encoded = bytearray(state["history"]), len(history)
