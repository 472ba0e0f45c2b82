"""Fills a model that was built on the meta device, a few tensors at a time."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._files.adapters import adapter_parameters, initialiser_of
from shardkeep.torch._files.matching import Matching, listed
from shardkeep.torch._files.stored import Stored
from shardkeep.torch._runtime.names import plain_name
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._weights.arena import Weights

InitFn = Callable[[nn.Module], Any]
_BLANK_BYTE = 0xA5


def _blank_like(buffer: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns a tensor of sentinel values, which reveal the elements that are never filled."""
    blank = torch.empty_like(buffer, device=device)
    if blank.is_floating_point() or blank.is_complex():
        return blank.fill_(torch.nan)
    if blank.itemsize > 1:
        return blank.fill_(torch.iinfo(blank.dtype).max)
    blank.view(torch.uint8).fill_(_BLANK_BYTE)
    return blank


def _is_blank(buffer: torch.Tensor) -> bool:
    if buffer.is_meta or buffer.is_floating_point() or buffer.is_complex():
        return buffer.is_meta or bool(buffer.isnan().any())
    if buffer.itemsize > 1:
        return bool((buffer == torch.iinfo(buffer.dtype).max).any())
    blanks = buffer.view(torch.uint8) == _BLANK_BYTE
    return bool(blanks.any() and (buffer.dtype == torch.bool or blanks.all()))


@contextlib.contextmanager
def _blank_memory() -> Iterator[None]:
    """Makes `torch.empty`, and so `to_empty`, return sentinel values too."""
    enabled = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    _internals.set_deterministic(True, warn_only=only_warns or not enabled)
    try:
        yield
    finally:
        _internals.set_deterministic(enabled, warn_only=only_warns)


class Filling:
    """Fills a model from `init_fn` and `weights`. The constructor only checks them."""

    def __init__(
        self,
        model: nn.Module,
        manifest: Manifest,
        init_fn: InitFn | None,
        weights: str | os.PathLike[str] | None,
        prefix: str = "",
    ) -> None:
        """If the model is one of several in the manifest, its names there have this `prefix`."""
        if init_fn is not None and not callable(init_fn):
            raise UsageError(f"init_fn is {init_fn!r}. Pass a function that takes a module.")
        self._model = model
        self._manifest = manifest
        self._init_fn = init_fn
        self._names = manifest.names_under(prefix)
        self._meta_parameters = [i for i in self._names if manifest.parameters[i].is_meta]
        self._meta_buffers = [name for name, buffer in self._named_buffers() if buffer.is_meta]
        self._indices = {plain_name(n): i for i, own in self._names.items() for n in own}
        self._files = None if weights is None else Matching(model, self._tensors(), Stored(weights))
        loaded = self._files.names if self._files else set()
        absent = {
            i: own[0] for i, own in self._names.items() if loaded.isdisjoint(map(plain_name, own))
        }
        self._new_adapters: dict[tuple[int, str], Callable[[], object]] = {}
        for layer, adapter, parameter in adapter_parameters(model) if self._files else ():
            is_new = absent.pop(manifest.indices.get(id(parameter), -1), None) is not None
            if is_new and parameter.is_meta:
                self._new_adapters[id(layer), adapter] = initialiser_of(model, layer, adapter)
        if self._files is not None:
            self._files.report([*absent.values()])
        lacking = [absent[index] for index in self._meta_parameters if index in absent]
        lacking += [name for name in self._meta_buffers if plain_name(name) not in loaded]
        if lacking and init_fn is None:
            remedy = f"an init_fn for what {weights} lacks" if self._files else "init_fn or weights"
            raise UsageError(f"{listed(lacking)} is on the meta device, unfilled. Pass {remedy}.")

    @property
    def indices(self) -> Iterable[int]:
        """Returns those of the model's parameters in the manifest."""
        return self._names.keys()

    @property
    def has_work(self) -> bool:
        return self._init_fn is not None or self._files is not None

    def run(self, weights: Weights) -> None:
        """Call `check` afterwards, once all models have been filled."""
        blanks: dict[int, torch.Tensor] = {}  # This keeps tied buffers tied.
        for name, buffer in list(self._named_buffers()):
            if buffer.is_meta:
                blank = blanks.setdefault(id(buffer), _blank_like(buffer, weights.device))
                module, _, key = name.rpartition(".")
                setattr(self._model.get_submodule(module), key, blank)
        if self._init_fn is not None:
            before = [id(parameter) for parameter in self._model.parameters()]
            with _blank_memory():
                self._model.apply(self._init_fn)
            if before != [id(parameter) for parameter in self._model.parameters()]:
                raise UsageError("init_fn has replaced a parameter. It must fill them in place.")
            weights.adopt_replaced()
        for initialise in self._new_adapters.values():
            initialise()
        buffers = {plain_name(name): buffer for name, buffer in self._named_buffers()}
        for name, values in self._files.values() if self._files else ():
            if name in self._indices:
                weights.fill(self._indices[name], values)
            else:
                buffers[name].copy_(values)

    def _named_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        return self._model.named_buffers(remove_duplicate=False)

    def _tensors(self) -> dict[str, torch.Tensor]:
        parameters = {name: self._manifest.parameters[i] for name, i in self._indices.items()}
        return {plain_name(name): buffer for name, buffer in self._named_buffers()} | parameters

    def check(self, weights: Weights) -> None:
        unfilled = [self._manifest.names[i] for i in weights.unfilled(self._meta_parameters)]
        unfilled += [name for name in self._meta_buffers if _is_blank(self._model.get_buffer(name))]
        if unfilled:
            raise UsageError(
                f"init_fn has not filled {listed(unfilled)}, or has left NaN there. It is called "
                "on each module, and must fill its parameters and buffers."
            )
