"""Tracks the progress of Lightning's `fit`, which commits with each step."""

import enum
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import torch
import torchmetrics

from shardkeep.core.tracking.opaque import refill, sift
from shardkeep.torch._frameworks.attributes import Attributes, Modes, by_class
from shardkeep.torch._frameworks.passes import Place

# A ModelCheckpoint's state dict leaves these out. It ignores a state that has another `dirpath`.
_OF_CHECKPOINTS = (
    "dirpath", "_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation",
)  # fmt: skip
# The last two tell `self.log` whether an epoch has just begun, so that it starts its sums anew.
_OF_THE_CONNECTOR = (
    "_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter",
    "_current_fx",
)  # fmt: skip
_LOG_OPTIONS = (
    "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx",
    "metric_attribute",
)  # fmt: skip


class Stage(enum.IntEnum):
    """Says what has been done at a commit."""

    BATCH = 0  # Any validation that follows it is yet to come.
    BATCH_AND_VALIDATION = 1
    EPOCH = 2


class _StateDict:
    """Tracks an object by its own state dict, and by some attributes that this leaves out."""

    def __init__(self, owner: Any, names: tuple[str, ...] = ()) -> None:
        self._owner, self._names = owner, names

    def state_dict(self) -> Any:
        return sift(self._owner.state_dict()), sift([getattr(self._owner, n) for n in self._names])

    def load_state_dict(self, state: Any) -> None:
        own = [getattr(self._owner, name) for name in self._names]
        vars(self._owner).update(zip(self._names, refill(state[1], own), strict=True))
        if state[0]:
            self._owner.load_state_dict(refill(state[0], self._owner.state_dict()))


def _trackers_of(name: str, item: Any, base: type[Any]) -> dict[str, Any]:
    """What a hook such as `on_save_checkpoint` stores is in the object's attributes."""
    trackers: dict[str, Any] = {}
    if type(item).state_dict is not base.state_dict:
        is_saver = isinstance(item, pl.callbacks.ModelCheckpoint)
        trackers[name] = _StateDict(item, _OF_CHECKPOINTS if is_saver else ())
    # Most of Lightning's own hold nothing else but what belongs to their process.
    saves = getattr(type(item), "on_save_checkpoint", None) is not getattr(
        base, "on_save_checkpoint", None
    )
    if saves or not type(item).__module__.startswith("lightning."):
        trackers[f"attributes of {name}"] = Attributes(item, vars(base()))
    return trackers


class _Metrics:
    """Tracks what `self.log` has added up in this epoch, and the module's TorchMetrics."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        modules = trainer.lightning_module.named_modules()
        self._metrics = {name: m for name, m in modules if isinstance(m, torchmetrics.Metric)}

    def state_dict(self) -> dict[str, Any]:
        connector, results = (
            self._trainer._logger_connector,
            self._trainer.fit_loop.epoch_loop._results,
        )
        return {
            "latest": [sift(getattr(connector, name)) for name in _OF_THE_CONNECTOR],
            "logged": [self._read(result) for result in results.values() if result.meta.on_epoch],
            "metrics": {
                name: (sift(metric.metric_state), metric.update_count)
                for name, metric in self._metrics.items()
            },
        }

    def _read(self, result: Any) -> dict[str, Any]:
        meta = result.meta
        options = {name: getattr(meta, name) for name in _LOG_OPTIONS}
        options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
        sums = result.metric_state if result.is_tensor else None
        reduction = meta.reduce_fx.__name__
        return {"options": options, "reduce": reduction, "sums": sums, "reset": result.has_reset}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        connector = self._trainer._logger_connector
        for name, values in zip(_OF_THE_CONNECTOR, state["latest"], strict=True):
            setattr(connector, name, refill(values, getattr(connector, name)))
        for name, (values, count) in state["metrics"].items():
            metric = self._metrics[name]
            vars(metric).update(
                refill(values, metric.metric_state), _update_count=count, _computed=None
            )
        self._trainer.fit_loop.epoch_loop._results.clear()
        for logged in state["logged"]:
            self._log_again(logged)

    def _log_again(self, logged: Mapping[str, Any]) -> None:
        results, options = self._trainer.fit_loop.epoch_loop._results, logged["options"]
        sums, reduce = logged["sums"], self._trainer.strategy.reduce
        value = self._metrics[options["metric_attribute"]] if sums is None else sums["value"]
        results.dataloader_idx = None
        results.log(
            value=value,
            reduce_fx=getattr(torch, logged["reduce"]),
            sync_dist_fn=reduce,
            batch_size=1,
            **options,
        )
        result = results[f"{options['fx']}.{options['name']}"]
        vars(result).update(sums or {}, has_reset=logged["reset"])


class Progress:
    """Tracks all of `fit` but the model's tensors, the optimizers, schedulers and scaler."""

    def __init__(self, trainer: Any, places: list[Place]) -> None:
        self.stage = Stage.BATCH_AND_VALIDATION
        self.unused = 0  # Lightning has fetched so many batches ahead.
        self.world_size: int = trainer.world_size
        self._trainer, self._places = trainer, places
        module, datamodule = trainer.lightning_module, trainer.datamodule
        self._parts: dict[str, Any] = {
            "module": Attributes(module, vars(pl.LightningModule())),
            "metrics": _Metrics(trainer),
            "modes": Modes(module),
        }
        for name, callback in by_class(trainer.callbacks).items():
            self._parts |= _trackers_of(name, callback, pl.Callback)
        if datamodule is not None:
            self._parts |= _trackers_of("data", datamodule, pl.LightningDataModule)

    def state_dict(self) -> dict[str, Any]:
        trainer, loop = self._trainer, self._trainer.fit_loop
        return {
            "stage": self.stage.value,
            "unused": len(getattr(loop._data_fetcher, "batches", ())),
            "world size": trainer.world_size,
            # The places stand for the state of the loaders.
            "loops": loop.state_dict() | {"state_dict": {}},
            "places": [place.state_dict() for place in self._places],
            "trainer": (trainer.should_stop, trainer.accumulate_grad_batches),
            "parts": {name: part.state_dict() for name, part in self._parts.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        self.stage, self.unused = Stage(state["stage"]), state["unused"]
        self.world_size = state["world size"]
        trainer.fit_loop.load_state_dict(state["loops"])
        _forget_the_restart(trainer.fit_loop)
        for place, saved in zip(self._places, state["places"], strict=False):
            place.load_state_dict(saved)
        trainer.should_stop, trainer.accumulate_grad_batches = state["trainer"]
        for name in sorted(self._parts.keys() & state["parts"].keys()):
            self._parts[name].load_state_dict(state["parts"][name])


def _forget_the_restart(loop: Any) -> None:
    """Lightning's own way of resuming guesses where it is, and skips some of what is due."""
    loop.on_iteration_done()
    for inner in vars(loop).values():
        if hasattr(inner, "on_iteration_done"):
            _forget_the_restart(inner)
