"""Reads and restores the trainer's state that commits with each step (docs/tracking.md)."""

import abc
import array
import contextlib
import enum
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shardkeep.containers import Container
from shardkeep.core.options import Options
from shardkeep.core.tracking.buffers import Buffers
from shardkeep.core.tracking.fitting import fit
from shardkeep.core.tracking.loaders import Loaders
from shardkeep.core.tracking.opaque import lost_types, refill, sift
from shardkeep.core.tracking.schedules import Schedules, state_of
from shardkeep.core.tracking.settings import Saved, Script, Settings, merge_records, settings_of
from shardkeep.core.tracking.stages import State, by_share, merge_stages
from shardkeep.errors import UsageError
from shardkeep.packing import ANOTHER_FRAMEWORK, unpack

Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def python_state(generator: Any) -> Any:
    version, words, gauss = generator.getstate()
    return version, array.array("I", words).tobytes(), gauss


def set_python_state(generator: Any, state: Any) -> None:
    generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))


def generator_accessors(item: Any) -> Accessors:
    """It takes one of Python's generators, or of NumPy's."""
    if isinstance(item, random.Random):
        return lambda: python_state(item), lambda state: set_python_state(item, state)
    bits = item.bit_generator
    return lambda: bits.state, lambda state: setattr(bits, "state", state)


def _found_in(state: Mapping[str, Any]) -> dict[str, State]:
    """Returns the states of the schedulers and scalers by name, wherever each is stored."""

    def resolve(entry: Any) -> Any:
        if isinstance(entry, int):
            return state["objects"][entry][1]
        return state["scaler"] if entry == "scaler" else entry

    return {name: resolve(entry) for name, entry in state.get("found", {}).items()}


class _Phase(enum.Enum):
    BUILDING = enum.auto()  # The script has not yet begun a loop, loaded, or stepped.
    RUNNING = enum.auto()
    LOADING = enum.auto()  # The script has called `load`, and the state is not yet restored.


class Tracked(abc.ABC):
    """Tracks all that the loop changes beside the sharded state.

    That is what it finds by itself, such as buffers, generators, schedulers and the places of
    loaders, and the objects that the user has named. What it finds never fails an undisturbed run.
    If it cannot be restored, it is the restoring that raises.
    """

    framework: str  # The framework's tensors and its generator are stored under this name.
    scaler_class: type

    def __init__(self, options: Options, buffers: Buffers) -> None:
        model, optimizers, scaler = options.model, options.optimizers, options.scaler
        self.objects: list[Any] = []
        self._containers: dict[int, Container] = {}  # The keys are ids.
        self._own = (id(model), id(scaler), *(id(own.model) for own in options.members))
        self._optimizers = optimizers
        self._scaler = scaler if hasattr(scaler, "state_dict") else None
        self._buffers = buffers
        self._found = Schedules(optimizers, self._scaler, self.scaler_class, self._parts_of)
        self._loaders = Loaders()
        self._loaders.activate()
        self._stateful: dict[str, Any] = {}  # These modules have extra state.
        self._checkpoint: str | None = None  # This is the latest one that this process has loaded.
        self.begin_anew()

    def begin_anew(self) -> None:
        """Takes the model and its optimizers, as they are now, for those that were wrapped."""
        wrapped = settings_of(self._groups(), {}, {}).items()
        self._wrapped = {path: value for path, value in wrapped if path[0] == "group"}
        self._script: Script | None = None
        self._phase = _Phase.BUILDING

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
    def _seed(self) -> int:
        """Returns the seed that the framework's global generator was last given."""

    def _namer(self) -> Callable[[str], str]:
        """Returns a function that gives a saved tensor or module the name that it has here."""
        return str

    def _parts_of(self, scheduler: Any) -> Iterable[Any]:
        """Returns the schedulers whose states are within this one's."""
        return ()

    def _counters(self) -> list[State]:
        """Returns what each optimizer's step changes beside its groups and its tensors' state."""
        return []

    def _set_counters(self, counters: Sequence[State]) -> None:  # noqa: B027 - most have none.
        pass

    def _modules_with_extra_state(self) -> dict[str, Any]:
        """Returns them by the key that their extra state has in the state dict."""
        return {}

    def _late_parameters(self) -> dict[str, Any]:
        """Returns the frozen parameters that the workers do not hold, by name."""
        return {}

    def _renamed_parameters(self) -> list[str]:
        """Returns the names of parameters that had others when the model was wrapped."""
        return []

    def _set_late_parameters(self, values: Mapping[str, Any]) -> None:  # noqa: B027 - as above.
        pass

    def _read_extra_state(self, key: str, module: Any) -> Any:
        return sift(module.get_extra_state())

    def _accessors(self, item: Any) -> Accessors | None:
        """Returns the getter and the setter of an object's state, or None for a container."""
        for setter in ("load_state_dict", "set_state_dict"):
            if hasattr(item, "state_dict") and hasattr(item, setter):
                return item.state_dict, getattr(item, setter)
        if isinstance(item, random.Random) or hasattr(item, "bit_generator"):
            return generator_accessors(item)
        if isinstance(item, dict | list | set):
            return None
        raise UsageError(
            f"a {type(item).__name__} cannot be tracked. Give it state_dict and load_state_dict, "
            "or track a dict, a list or a random generator."
        )

    # ---- Finding

    def _survey(self) -> Script:
        """Looks at what the script has built so far."""
        self._buffers.find_modules()
        self._stateful = self._modules_with_extra_state()
        self._found.search()
        if self._script is None or self._phase is _Phase.BUILDING:
            self._buffers.note_originals(self._seed())
            self._script = Script(self._wrapped, self._settings, self._found.has_plain_options)
        return self._script

    def _begin(self) -> Script:
        """Takes what the script has set by now as the start of its run, unless it has one."""
        if self._script is not None and self._phase is not _Phase.BUILDING:
            return self._script
        script, self._phase = self._survey(), _Phase.RUNNING
        return script

    def _begin_or_survey(self) -> Script:
        return self._begin() if self._phase is _Phase.BUILDING else self._survey()

    def _settings(self) -> Settings:
        states = {name: state_of(item) for name, item in self._found.by_name().items()}
        return settings_of(self._groups(), self._trainable(), states)

    def note_start(self) -> None:
        """Precedes the load of a framework's own checkpoint, whose options are no edits."""
        self._begin()

    def before_step(self) -> None:
        """Must be called ahead of each step of the optimizer. Further calls do no harm."""
        self._begin().before_step()
        self._loaders.before_step()

    # ---- Reading

    def choose(self, objects: Iterable[Any]) -> list[Any]:
        """Checks the user's objects, and returns those that are not tracked by default."""
        if not isinstance(objects, list | tuple):
            raise UsageError(f"track is a {type(objects).__name__}. Pass a list of objects.")
        own = {*self._own, *map(id, self._optimizers)}
        chosen = [item for item in objects if id(item) not in own]
        known = self._containers
        self._containers = {
            id(item): known.get(id(item)) or Container(item)
            for item in [*chosen, *self.objects]
            if self._accessors(item) is None
        }
        self._begin_or_survey().before_loop()
        self._loaders.activate()
        return chosen

    def read_loaders(self) -> State:
        return self._loaders.read()

    def restore_loaders(self, state: State, borrowed: bool) -> None:
        self._loaders.restore(state, borrowed)

    def read(self) -> State:
        """Returns the whole state, which may share memory with the tracked objects."""
        script = self._script or self._survey()
        generators = self._generators() | {"python": python_state(random)}
        if (numpy := sys.modules.get("numpy")) is not None:
            generators["numpy"] = numpy.random.get_state(legacy=False)
        trainable = self._trainable()
        return {
            "optimizer": self._optimizer_names(),
            "generators": generators,
            **self._buffers.read(),
            "extra": {key: self._read_extra_state(key, m) for key, m in self._stateful.items()},
            "late_parameters": self._late_parameters(),
            "renamed": self._renamed_parameters(),
            "trainable": bytes(trainable.values()),
            "frozen": "\n".join(name for name, trains in trainable.items() if not trains),
            **self._read_schedule(),
            "made_in_loop": self._found.made_in_loop(),
            "script": script.record(),
            "loaders": self._loaders.read(),
        }

    def _read_schedule(self) -> State:
        found = self._found.by_name()
        objects = [self._read_object(item) for item in self.objects]
        # For an object that is stored anyway, "found" only says where.
        stored: dict[int, Any] = {id(item): index for index, item in enumerate(self.objects)}
        stored[id(self._scaler)] = "scaler"
        return {
            "groups": self._groups(),
            "counters": self._counters(),
            "scaler": self._scaler and self._scaler.state_dict(),
            "objects": objects,
            "found": {
                name: stored[id(item)] if id(item) in stored else state_of(item)
                for name, item in found.items()
            },
        }

    def _read_object(self, item: Any) -> tuple[Any, ...]:
        if accessors := self._accessors(item):
            return type(item).__name__, accessors[0]()
        return type(item).__name__, item, *self._containers[id(item)].unmoved()

    # ---- Restoring

    def fit(self, state: State) -> State:
        """Returns a checkpoint's state with this script's names, and its order of groups."""
        return fit(state, self._namer(), self._groups())

    def merge(self, stages: list[State], source: str) -> State:
        """Returns this rank's state from a checkpoint whose stages were cut differently."""
        trainable = self._trainable()
        state = merge_stages(stages, trainable, self._buffers.exported(), source)
        if "script" in state:
            state["script"] = merge_records([own["script"] for own in by_share(stages, trainable)])
        return state

    def check(self, state: State, source: str, regroup: bool) -> None:
        """Raises if a checkpoint's state does not fit this script, before anything has changed.

        It also writes the options that the user has changed into `state`. `regroup` is set for a
        resume, and not for a load that the script has asked for.
        """
        script = self._begin_or_survey()
        self._check_model(state, source, regroup)
        if regroup and self.objects and state["objects"]:
            self.check_objects(state, source)
        self._fit_to_script(state, source, regroup)
        self._checkpoint, self._phase = source, _Phase.RUNNING if regroup else _Phase.LOADING
        if "script" in state and not script.has_new_schedules(state):
            return
        stored = {*_found_in(state), *(entry[0] for entry in state["objects"])}
        for name, item in self._found.by_name().items():
            if name not in stored and not isinstance(item, self.scaler_class):
                script.say(f"{source} has no state of {name}, which so starts from its beginning.")

    def _fit_to_script(self, state: State, source: str, resuming: bool) -> None:
        """Writes the user's changes into the state of an earlier run, or raises."""
        script, edited = self._begin(), self._buffers.keep_edited(state)
        if state.get("made_in_loop") and (not resuming or script.has_new_schedules(state)):
            state["made_in_loop"] = []  # The script has taken care of it.
        obstacles = list(self._obstacles(state))
        if resuming and obstacles:
            raise UsageError(f"cannot resume from {source}, since {obstacles[0]}")
        saved = Saved(state, list(self._trainable()), _found_in(state))
        (script.resume if resuming else script.load)(saved, source)
        for obstacle in obstacles:
            script.say(f"{source} is not loaded exactly, since {obstacle}")
        if edited:
            script.say(f"the script now builds the buffers {edited} differently, and keeps them.")

    def _obstacles(self, state: Mapping[str, Any]) -> Iterator[str]:
        """Yields what keeps this state from being restored exactly, each with its remedy."""
        for made in state.get("made_in_loop", ()):
            yield (
                f"the loop has made a scheduler or scaler ({made}), which a restarted script would "
                "not make again. Build it before the loop. SequentialLR changes from one scheduler "
                "to the next at a given step."
            )
        for name in sorted(
            state.get("late_parameters", {}).keys() - self._late_parameters().keys()
        ):
            yield (
                f'the loop has added the parameter "{name}", which a restarted script would not '
                "add again. Create it before wrapping."
            )
        for name in sorted({*state.get("renamed", ())} - {*self._renamed_parameters()}):
            yield (
                f'the loop has moved a parameter to "{name}", as pruning does, which a restarted '
                "script would not do again. Prune or parametrize the model before wrapping."
            )
        yield from self._buffers.obstacles(state)
        yield from self._found.obstacles(_found_in(state))
        for key, module in self._stateful.items():
            for kind in lost_types(state.get("extra", {}).get(key), module.get_extra_state()):
                yield (
                    f'"{key}" holds a {kind} that has changed, and that cannot be stored. Make '
                    "get_extra_state() return plain data, tensors or arrays."
                )

    def _check_model(self, state: Mapping[str, Any], source: str, regroup: bool) -> None:
        if self.framework not in state["generators"]:
            raise UsageError(f"cannot load {source}: {ANOTHER_FRAMEWORK}")
        self._check_optimizer(state, source)
        self._buffers.check(state, source)
        groups, own = len(state["groups"]), len(self._groups())
        if groups < own or (groups > own and not regroup):
            raise UsageError(
                f"{source} has {groups} parameter group(s), and the optimizer {own}. "
                "Build the same."
            )

    def _optimizer_names(self) -> str:
        return " and ".join(type(optimizer).__name__ for optimizer in self._optimizers)

    def _check_optimizer(self, state: Mapping[str, Any], source: str, alike: str = "") -> None:
        kind = self._optimizer_names()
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
            momentum = self._optimizer_names() == "Momentum"
            self._check_optimizer(state, source, alike="SGD" if momentum else "")
            saved |= state["buffers"]
        exported = self._buffers.exported().items()
        buffers = {
            name: buffer for name, buffer in exported if buffer is not None and name in names
        }
        for name, buffer in buffers.items():
            if getattr(saved.get(names[name]), "shape", None) != buffer.shape:
                raise UsageError(
                    f'{source} has no buffer "{names[name]}" of shape {list(buffer.shape)}. Give '
                    f'the name that "{name}" has there.'
                )
        self._buffers.set_exported({name: saved[names[name]] for name in buffers})

    def restore_rank(self, state: Mapping[str, Any], with_generators: bool = True) -> None:
        """Restores the buffers, the extra state, the loaders' places and the generators."""
        script = self._script or self._survey()
        self._buffers.restore(state)
        self._set_late_parameters(state.get("late_parameters", {}))
        for key, saved in state.get("extra", {}).items():
            if (module := self._stateful.get(key)) is not None:
                module.set_extra_state(refill(saved, module.get_extra_state()))
        self._loaders.restore(state.get("loaders"), borrowed=not with_generators)
        if self._phase is _Phase.LOADING:
            self._phase = _Phase.RUNNING
            script.note_loaded()
        generators = state["generators"] if with_generators else {}
        if self.framework in generators:
            self._set_generators(generators)
            set_python_state(random, generators["python"])
        if "numpy" in generators:
            with contextlib.suppress(ImportError):
                import numpy

                numpy.random.set_state(generators["numpy"])

    def restore_schedule(self, state: Mapping[str, Any]) -> None:
        self._found.restore(_found_in(state))
        self.restore_objects(state["objects"])
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._set_groups(state["groups"])
        self._set_counters(state.get("counters", ()))

    def restore_objects(self, states: Iterable[Any]) -> None:
        for item, state in zip(self.objects, states, strict=False):
            if state is not None and (accessors := self._accessors(item)):
                accessors[1](state[1])
            elif state is not None:
                self._containers[id(item)].restore(state[1], unmoved=state[2:])

    def restore(self, state: State, with_generators: bool = True) -> None:
        """Goes back to an earlier snapshot, and raises if the run would then differ."""
        script = self._begin()
        if self._checkpoint is None:
            script.adopt(state["script"])
        elif not script.has_written(state["script"]):  # The snapshot came with the checkpoint.
            self._fit_to_script(state, self._checkpoint, resuming=True)
        obstacles = [*self._loaders.obstacles(), *self._obstacles(state)]
        self._loaders.note_fault()
        self.restore_structure(state)
        self.restore_schedule(state)
        self.restore_rank(state, with_generators)
        self._buffers.drop_newer(state)
        if obstacles:
            raise UsageError(f"the run cannot go on as it would have, since {obstacles[0]}")
