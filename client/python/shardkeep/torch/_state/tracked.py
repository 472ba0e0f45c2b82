"""Reads and restores the parts of the tracked state that are specific to PyTorch."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardkeep.core import tracked as neutral
from shardkeep.core.options import Options
from shardkeep.core.stages import State
from shardkeep.errors import UsageError
from shardkeep.packing import CODECS, Array, Codec
from shardkeep.torch import _internals
from shardkeep.torch._meshes.dtensors import is_dtensor
from shardkeep.torch._runtime.job import accelerator_type
from shardkeep.torch._spec.manifest import Manifest

_MEMBERSHIP = ("params", "param_names")


def _encode_tensor(value: Any) -> Array | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        return None
    if is_dtensor(value):
        raise UsageError("a DTensor cannot be tracked. Track its piece, sk.local(tensor).")
    host = value.detach().to("cpu").resolve_conj().resolve_neg().contiguous()
    data = ctypes.string_at(host.data_ptr(), host.nbytes) if host.numel() else b""
    return Array(str(host.dtype).removeprefix("torch."), tuple(host.shape), data, value.device.type)


def _decode_tensor(stored: Array) -> torch.Tensor:
    tensor = torch.empty(stored.shape, dtype=vars(torch)[stored.dtype], device="cpu")
    if tensor.nbytes != len(stored.data):
        raise ValueError("a tensor has another size than its shape")
    ctypes.memmove(tensor.data_ptr(), stored.data, tensor.nbytes)
    on_gpu = stored.note == accelerator_type() and torch.accelerator.is_available()
    return tensor.to(stored.note) if on_gpu else tensor


CODECS["torch"] = Codec(_encode_tensor, _decode_tensor)


class Tracked(neutral.Tracked):
    framework = "torch"
    schedules = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)
    plateaus = (torch.optim.lr_scheduler.ReduceLROnPlateau,)

    def __init__(self, options: Options, manifest: Manifest, device: torch.device) -> None:
        super().__init__(options)
        self._manifest = manifest
        self._device = device
        self._modules = [
            (f"{path}." if path else "", buffers, _internals.unsaved_buffers_of(module))
            for path, module in options.model.named_modules(remove_duplicate=False)
            if (buffers := _internals.buffers_of(module))
        ]

    def weights_have_changed(self) -> None:
        torch.autograd.graph.increment_version(self._manifest.parameters)

    def restore_structure(self, state: Mapping[str, Any]) -> None:
        parameters = self._manifest.parameters
        for parameter, trainable in zip(parameters, state["trainable"], strict=True):
            parameter.requires_grad_(bool(trainable))
        by_name = dict(zip(self._manifest.names, parameters, strict=True))
        groups = self._optimizer.param_groups
        del groups[len(state["groups"]) :]
        groups.extend({} for _ in state["groups"][len(groups) :])
        for group, saved in zip(groups, state["groups"], strict=True):
            group["params"] = [by_name[name] for name in saved["params"].split("\n") if name]

    def _accessors(self, item: Any) -> neutral.Accessors | None:
        if isinstance(item, torch.Generator):
            return item.get_state, item.set_state
        return super()._accessors(item)

    def _trainable(self) -> dict[str, bool]:
        pairs = zip(self._manifest.names, self._manifest.parameters, strict=True)
        return {name: parameter.requires_grad for name, parameter in pairs}

    def _groups(self) -> list[State]:
        names, indices = self._manifest.names, self._manifest.indices
        groups = []
        for group in self._optimizer.param_groups:
            members = [names[indices[id(p)]] for p in group["params"] if id(p) in indices]
            options = {key: value for key, value in group.items() if key not in _MEMBERSHIP}
            groups.append(options | {"params": "\n".join(members)})
        return groups

    def _set_groups(self, groups: Sequence[State]) -> None:
        for group, saved in zip(self._optimizer.param_groups, groups, strict=True):
            for key in saved.keys() - _MEMBERSHIP:
                if torch.is_tensor(group.get(key)) and torch.is_tensor(saved[key]):
                    group[key].copy_(saved[key])
                else:
                    group[key] = saved[key]

    def _generators(self) -> State:
        generators = {"torch": torch.get_rng_state()}
        if (device := self._device).type != "cpu":
            generators[device.type] = torch.get_device_module(device).get_rng_state(device)
        return generators

    def _set_generators(self, generators: State) -> None:
        torch.set_rng_state(generators["torch"])
        if (device := self._device).type in generators:
            torch.get_device_module(device).set_rng_state(generators[device.type], device)

    def _named_buffers(self) -> dict[str, Any]:
        return {
            name: buffers[key]
            for name, (buffers, key) in self._places().items()
            if buffers[key] is None or buffers[key].layout == torch.strided
        }

    def _set_buffers(self, values: State) -> None:
        places = self._places()
        for name, value in values.items():
            buffers, key = places[name]
            old = buffers[key]
            if old is not None and (old.shape, old.dtype) == (value.shape, value.dtype):
                old.data.copy_(value)
            else:
                buffers[key] = value.to(self._device if old is None else old.device)

    def _places(self) -> dict[str, tuple[dict[str, Any], str]]:
        return {
            prefix + key: (buffers, key)
            for prefix, buffers, transient in self._modules
            for key in buffers
            if key not in transient
        }
