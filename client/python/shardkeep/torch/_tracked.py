"""The trainer's own state, which commits with each step. docs/checkpoints.md gives its format."""

import array
import contextlib
import ctypes
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardkeep.containers import Container
from shardkeep.errors import UsageError
from shardkeep.packing import CODECS, Array, Codec, Named
from shardkeep.torch._manifest import Manifest
from shardkeep.torch._pieces import is_spread
from shardkeep.torch._stages import State as State
from shardkeep.torch._stages import merge_stages

_MEMBERSHIP = ("params", "param_names")


def _encode_tensor(value: Any) -> Array | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        return None
    if is_spread(value):
        raise UsageError("a DTensor cannot be tracked. Track its piece, sk.local(tensor).")
    host = value.detach().to("cpu").resolve_conj().resolve_neg().contiguous()
    data = ctypes.string_at(host.data_ptr(), host.nbytes) if host.numel() else b""
    return Array(str(host.dtype).removeprefix("torch."), tuple(host.shape), data, value.device.type)


def _decode_tensor(stored: Array) -> torch.Tensor:
    tensor = torch.empty(stored.shape, dtype=vars(torch)[stored.dtype], device="cpu")
    if tensor.nbytes != len(stored.data):
        raise ValueError("a tensor has another size than its shape")
    ctypes.memmove(tensor.data_ptr(), stored.data, tensor.nbytes)
    return tensor.cuda() if stored.note == "cuda" and torch.cuda.is_available() else tensor


CODECS["torch"] = Codec(_encode_tensor, _decode_tensor)


def _python_state(generator: Any) -> Any:
    version, words, gauss = generator.getstate()
    return version, array.array("I", words).tobytes(), gauss


def _set_python_state(generator: Any, state: Any) -> None:
    generator.setstate((state[0], tuple(array.array("I", state[1])), state[2]))


def _accessors(item: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    """A plain container has none."""
    if hasattr(item, "state_dict") and hasattr(item, "load_state_dict"):
        return item.state_dict, item.load_state_dict
    if isinstance(item, torch.Generator):
        return item.get_state, item.set_state
    if isinstance(item, random.Random):
        return lambda: _python_state(item), lambda state: _set_python_state(item, state)
    if hasattr(item, "bit_generator"):
        return lambda: item.bit_generator.state, lambda s: setattr(item.bit_generator, "state", s)
    if isinstance(item, dict | list | set):
        return None
    raise UsageError(
        f"a {type(item).__name__} cannot be tracked. Give it state_dict and load_state_dict, or "
        "track a dict, a list or a random generator."
    )


class Tracked:
    """Always the buffers, the random generators, the optimizer's groups and the scaler."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scaler: Any,
        manifest: Manifest,
        device: torch.device,
    ) -> None:
        self.objects: list[Any] = []
        self._containers: dict[int, Container] = {}  # By id, as each was when first tracked.
        self.parameters = manifest.parameters
        self._own = (id(model), id(optimizer), id(scaler))
        self._optimizer = optimizer
        self._scaler = scaler if hasattr(scaler, "state_dict") else None
        self._manifest = manifest
        self._device = device
        self._modules = [
            (f"{path}." if path else "", module._buffers, module._non_persistent_buffers_set)
            for path, module in model.named_modules(remove_duplicate=False)
            if module._buffers
        ]

    def choose(self, objects: Iterable[Any]) -> list[Any]:
        """Returns those that are not tracked anyway, checked."""
        if not isinstance(objects, list | tuple):
            raise UsageError(f"track is a {type(objects).__name__}. Pass a list of objects.")
        chosen = [item for item in objects if id(item) not in self._own]
        known = self._containers
        self._containers = {
            id(item): known.get(id(item)) or Container(item)
            for item in [*chosen, *self.objects]
            if _accessors(item) is None
        }
        return chosen

    def read(self) -> State:
        """What is returned may share memory with the objects."""
        numpy = sys.modules.get("numpy")
        generators = {"torch": torch.get_rng_state(), "python": _python_state(random)}
        if self._device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(self._device)
        if numpy is not None:
            generators["numpy"] = numpy.random.get_state(legacy=False)
        trainable = self._trainable()
        return {
            "optimizer": type(self._optimizer).__name__,
            "generators": generators,
            "buffers": {
                name: Named(f"buffers/{name}", buffers[key])
                for name, (buffers, key) in self._buffers().items()
                if buffers[key] is not None and buffers[key].layout == torch.strided
            },
            "trainable": bytes(trainable.values()),
            "frozen": "\n".join(name for name, trains in trainable.items() if not trains),
            **self.read_schedule(every_object=True),
        }

    def read_schedule(self, every_object: bool = False) -> State:
        """The part that is the same on all ranks."""
        names, indices = self._manifest.names, self._manifest.indices
        shared = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
        return {
            "groups": [
                {key: value for key, value in group.items() if key not in _MEMBERSHIP}
                | {
                    "params": "\n".join(
                        names[indices[id(p)]] for p in group["params"] if id(p) in indices
                    )
                }
                for group in self._optimizer.param_groups
            ],
            "scaler": self._scaler and self._scaler.state_dict(),
            "objects": [
                self._read_object(item) if every_object or isinstance(item, shared) else None
                for item in self.objects
            ],
        }

    def schedule_follows_values(self) -> bool:
        return any(isinstance(o, torch.optim.lr_scheduler.ReduceLROnPlateau) for o in self.objects)

    def _read_object(self, item: Any) -> tuple[Any, ...]:
        if accessors := _accessors(item):
            return type(item).__name__, accessors[0]()
        return type(item).__name__, item, *self._containers[id(item)].unmoved()

    def _trainable(self) -> dict[str, bool]:
        pairs = zip(self._manifest.names, self.parameters, strict=True)
        return {name: parameter.requires_grad for name, parameter in pairs}

    def merge(self, stages: list[State], source: str) -> State:
        """Returns what this rank would have tracked, of a model that was saved in other stages."""
        return merge_stages(stages, self._trainable(), self._buffers(), source)

    def check(self, state: Mapping[str, Any], source: str, regroup: bool) -> None:
        """Refuses state of another setup, before anything has changed."""
        kind = type(self._optimizer).__name__
        if state["optimizer"] != kind:
            raise UsageError(
                f"{source} is of {state['optimizer']}, not {kind}. Use that optimizer."
            )
        places = self._buffers()
        present = {name for name, (buffers, key) in places.items() if buffers[key] is not None}
        for name in sorted(
            (state["buffers"].keys() - places.keys()) | (present - state["buffers"].keys())
        ):
            buffer = places[name][0][places[name][1]] if name in places else None
            if buffer is None or buffer.layout == torch.strided:
                raise UsageError(
                    f'{source} is of another model: only one of the two has the buffer "{name}". '
                    "Build the model that it is of, or use another directory."
                )
        groups, own = len(state["groups"]), len(self._optimizer.param_groups)
        if groups < own or (groups > own and not regroup):
            raise UsageError(
                f"{source} has {groups} parameter group(s), and the optimizer {own}. "
                "Build the same."
            )

    def check_objects(self, state: Mapping[str, Any], source: str) -> None:
        kinds, own = (
            [entry[0] for entry in state["objects"]],
            [type(o).__name__ for o in self.objects],
        )
        if kinds != own:
            raise UsageError(
                f"{source} has tracked {kinds}, but track is {own}. Track the same objects, in "
                "the same order."
            )

    def restore_rank(self, state: Mapping[str, Any], with_generators: bool = True) -> None:
        """Restores the buffers, and the random generators."""
        places = self._buffers()
        for name, value in state["buffers"].items():
            buffers, key = places[name]
            old = buffers[key]
            if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
                old.data.copy_(value)
            else:
                buffers[key] = value.to(self._device if old is None else old.device)
        generators = state["generators"] if with_generators else {}
        if "torch" in generators:
            torch.set_rng_state(generators["torch"])
            _set_python_state(random, generators["python"])
        if "cuda" in generators and self._device.type == "cuda":
            torch.cuda.set_rng_state(generators["cuda"], self._device)
        if "numpy" in generators:
            with contextlib.suppress(ImportError):
                import numpy

                numpy.random.set_state(generators["numpy"])

    def restore_structure(self, state: Mapping[str, Any]) -> None:
        """Restores what a loop may have frozen, thawed or regrouped."""
        parameters = self._manifest.parameters
        for parameter, trainable in zip(parameters, state["trainable"], strict=True):
            parameter.requires_grad_(bool(trainable))
        by_name = dict(zip(self._manifest.names, parameters, strict=True))
        groups = self._optimizer.param_groups
        del groups[len(state["groups"]) :]
        groups.extend({} for _ in state["groups"][len(groups) :])
        for group, saved in zip(groups, state["groups"], strict=True):
            group["params"] = [by_name[name] for name in saved["params"].split("\n") if name]

    def restore_schedule(self, state: Mapping[str, Any]) -> None:
        self.restore_objects(state["objects"])
        if self._scaler and state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=True):
            for key in saved.keys() - _MEMBERSHIP:
                if torch.is_tensor(group.get(key)) and torch.is_tensor(saved[key]):
                    group[key].copy_(saved[key])
                else:
                    group[key] = saved[key]

    def restore_objects(self, states: Iterable[Any]) -> None:
        for item, state in zip(self.objects, states, strict=False):
            if state is not None and (accessors := _accessors(item)):
                accessors[1](state[1])
            elif state is not None:
                self._containers[id(item)].restore(state[1], unmoved=state[2:])

    def restore(self, state: Mapping[str, Any], with_generators: bool = True) -> None:
        self.restore_structure(state)
        self.restore_schedule(state)
        self.restore_rank(state, with_generators)

    def _buffers(self) -> dict[str, tuple[dict[str, Any], str]]:
        return {
            prefix + key: (buffers, key)
            for prefix, buffers, transient in self._modules
            for key in buffers
            if key not in transient
        }
