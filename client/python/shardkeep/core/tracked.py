"""Reads and restores the trainer's state that commits with each step (docs/checkpoints.md)."""

import abc
import array
import contextlib
import random
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from shardkeep.containers import Container
from shardkeep.core.options import Options
from shardkeep.core.stages import State, merge_stages
from shardkeep.errors import UsageError
from shardkeep.packing import ANOTHER_FRAMEWORK, Named, unpack

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def _python_state(generator: Any) -> Any:
    version, words, gauss = generator.getstate()
    return version, array.array("I", words).tobytes(), gauss


def _set_python_state(generator: Any, state: Any) -> None:
    generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))


class Tracked(abc.ABC):
    """Tracks buffers, random generators, optimizer groups, the scaler and the user's objects."""

    framework: str  # The framework's tensors and its generator are stored under this name.
    schedules: tuple[type, ...]  # Tracked objects of these classes are the same on all ranks.
    plateaus: tuple[type, ...]  # Schedulers of these classes depend on a metric.

    def __init__(self, options: Options) -> None:
        model, optimizer, scaler = options.model, options.optimizer, options.scaler
        self.objects: list[Any] = []
        self._containers: dict[int, Container] = {}  # The keys are ids.
        self._own = (id(model), id(optimizer), id(scaler))
        self._optimizer = optimizer
        self._scaler = scaler if hasattr(scaler, "state_dict") else None

    # ---- What an adapter supplies

    @abc.abstractmethod
    def weights_have_changed(self) -> None: ...

    @abc.abstractmethod
    def restore_structure(self, state: Mapping[str, Any]) -> None:
        """Restores which parameters are trainable, and which group each is in."""

    @abc.abstractmethod
    def _trainable(self) -> dict[str, bool]: ...

    @abc.abstractmethod
    def _groups(self) -> list[State]:
        """Returns each group's options. "params" has a line for each parameter's name."""

    @abc.abstractmethod
    def _set_groups(self, groups: Sequence[State]) -> None: ...

    @abc.abstractmethod
    def _generators(self) -> State: ...

    @abc.abstractmethod
    def _set_generators(self, generators: State) -> None: ...

    @abc.abstractmethod
    def _named_buffers(self) -> dict[str, Any]:
        """Returns the dense buffers by name, with None for one that is unset."""

    @abc.abstractmethod
    def _set_buffers(self, values: State) -> None: ...

    def _accessors(self, item: Any) -> Accessors | None:
        """Returns the getter and the setter of an object's state, or None for a container."""
        for setter in ("load_state_dict", "set_state_dict"):
            if hasattr(item, "state_dict") and hasattr(item, setter):
                return item.state_dict, getattr(item, setter)
        if isinstance(item, random.Random):
            return lambda: _python_state(item), lambda state: _set_python_state(item, state)
        if hasattr(item, "bit_generator"):
            bits = item.bit_generator
            return lambda: bits.state, lambda state: setattr(bits, "state", state)
        if isinstance(item, dict | list | set):
            return None
        raise UsageError(
            f"a {type(item).__name__} cannot be tracked. Give it state_dict and load_state_dict, "
            "or track a dict, a list or a random generator."
        )

    # ---- Reading

    def choose(self, objects: Iterable[Any]) -> list[Any]:
        """Checks the user's objects, and returns those that are not tracked by default."""
        if not isinstance(objects, list | tuple):
            raise UsageError(f"track is a {type(objects).__name__}. Pass a list of objects.")
        chosen = [item for item in objects if id(item) not in self._own]
        known = self._containers
        self._containers = {
            id(item): known.get(id(item)) or Container(item)
            for item in [*chosen, *self.objects]
            if self._accessors(item) is None
        }
        return chosen

    def read(self) -> State:
        """Returns the whole state, which may share memory with the tracked objects."""
        generators = self._generators() | {"python": _python_state(random)}
        if (numpy := sys.modules.get("numpy")) is not None:
            generators["numpy"] = numpy.random.get_state(legacy=False)
        trainable, buffers = self._trainable(), self._present_buffers()
        return {
            "optimizer": type(self._optimizer).__name__,
            "generators": generators,
            "buffers": {name: Named(f"buffers/{name}", buffer) for name, buffer in buffers.items()},
            "trainable": bytes(trainable.values()),
            "frozen": "\n".join(name for name, trains in trainable.items() if not trains),
            **self.read_schedule(every_object=True),
        }

    def read_schedule(self, every_object: bool = False) -> State:
        """Returns the part of the state that is the same on all ranks."""
        objects = [
            self._read_object(item) if every_object or isinstance(item, self.schedules) else None
            for item in self.objects
        ]
        scaler = self._scaler and self._scaler.state_dict()
        return {"groups": self._groups(), "scaler": scaler, "objects": objects}

    def schedule_follows_values(self) -> bool:
        return any(isinstance(item, self.plateaus) for item in self.objects)

    def _present_buffers(self) -> dict[str, Any]:
        return {name: value for name, value in self._named_buffers().items() if value is not None}

    def _read_object(self, item: Any) -> tuple[Any, ...]:
        if accessors := self._accessors(item):
            return type(item).__name__, accessors[0]()
        return type(item).__name__, item, *self._containers[id(item)].unmoved()

    # ---- Restoring

    def merge(self, stages: list[State], source: str) -> State:
        """Returns this rank's state from a checkpoint whose stages were cut differently."""
        return merge_stages(stages, self._trainable(), self._named_buffers(), source)

    def check(self, state: Mapping[str, Any], source: str, regroup: bool) -> None:
        """Raises if the state is of another model or optimizer, before anything has changed."""
        if self.framework not in state["generators"]:
            raise UsageError(f"cannot load {source}: {ANOTHER_FRAMEWORK}")
        self._check_optimizer(state, source)
        saved, known = state["buffers"].keys(), self._named_buffers().keys()
        for name in sorted((saved - known) | (self._present_buffers().keys() - saved)):
            raise UsageError(
                f'{source} is of another model: only one of the two has the buffer "{name}". '
                "Build the model that it is of, or use another directory."
            )
        groups, own = len(state["groups"]), len(self._groups())
        if groups < own or (groups > own and not regroup):
            raise UsageError(
                f"{source} has {groups} parameter group(s), and the optimizer {own}. "
                "Build the same."
            )

    def _check_optimizer(self, state: Mapping[str, Any], source: str, alike: str = "") -> None:
        kind = type(self._optimizer).__name__
        if state["optimizer"] not in (kind, alike):
            raise UsageError(
                f"{source} is of {state['optimizer']}, not {kind}. Use that optimizer."
            )

    def check_objects(self, state: Mapping[str, Any], source: str) -> None:
        kinds = [entry[0] for entry in state["objects"]]
        own = [type(item).__name__ for item in self.objects]
        if kinds != own:
            raise UsageError(
                f"{source} has tracked {kinds}, but track is {own}. Track the same objects, in "
                "the same order."
            )

    def restore_foreign(
        self, stages: Sequence[bytes], names: Mapping[str, str], source: str
    ) -> None:
        """Restores the buffers, which are all that applies of another framework's state."""
        saved: State = {}
        for state in (unpack(stage, self.framework) for stage in stages):
            momentum = type(self._optimizer).__name__ == "Momentum"
            self._check_optimizer(state, source, alike="SGD" if momentum else "")
            saved |= state["buffers"]
        buffers = self._present_buffers()
        for name, buffer in buffers.items():
            if getattr(saved.get(names[name]), "shape", None) != buffer.shape:
                raise UsageError(
                    f'{source} has no buffer "{names[name]}" of shape {list(buffer.shape)}. Give '
                    f'the name that "{name}" has there.'
                )
        self._set_buffers({name: saved[names[name]] for name in buffers})

    def restore_rank(self, state: Mapping[str, Any], with_generators: bool = True) -> None:
        """Restores the buffers, and the random generators."""
        self._set_buffers(state["buffers"])
        generators = state["generators"] if with_generators else {}
        if self.framework in generators:
            self._set_generators(generators)
            _set_python_state(random, generators["python"])
        if "numpy" in generators:
            with contextlib.suppress(ImportError):
                import numpy

                numpy.random.set_state(generators["numpy"])

    def restore_schedule(self, state: Mapping[str, Any]) -> None:
        self.restore_objects(state["objects"])
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._set_groups(state["groups"])

    def restore_objects(self, states: Iterable[Any]) -> None:
        for item, state in zip(self.objects, states, strict=False):
            if state is not None and (accessors := self._accessors(item)):
                accessors[1](state[1])
            elif state is not None:
                self._containers[id(item)].restore(state[1], unmoved=state[2:])

    def restore(self, state: Mapping[str, Any], with_generators: bool = True) -> None:
        self.restore_structure(state)
        self.restore_schedule(state)
        self.restore_rank(state, with_generators)
