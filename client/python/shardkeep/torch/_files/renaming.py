"""Has Transformers turn a file's tensors into those of one of its models."""

import copy
import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardkeep.errors import UsageError
from shardkeep.torch._runtime.names import plain_name

# peft puts these into the names of the layers that it wraps or copies.
_OF_PEFT = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")
Reader = Callable[[str], torch.Tensor]


@dataclass
class Recipe:
    """Says how some of the model's tensors are made from those in the files."""

    sources: list[str]
    targets: list[str]
    converter: Any = None  # Without one, the only source is the only target's value.

    def make(self, host: Any, read: Reader) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.targets[0]: read(self.sources[0])}
        try:
            made = self.converter.convert(self.targets[0], model=host, config=host.config)
        except (RuntimeError, ValueError) as error:
            raise UsageError(
                f'cannot make "{self.targets[0]}" from "{self.sources[0]}" and its like: {error} '
                "Build the model that the weights are for."
            ) from None
        return {name: own[0] if isinstance(own, list) else own for name, own in made.items()}


def find_host(model: nn.Module) -> tuple[str, Any] | None:
    """Returns the one model of Transformers that this is or holds, with its names' prefix."""
    library = sys.modules.get("transformers.modeling_utils")

    def outermost(prefix: str, module: nn.Module) -> Iterator[tuple[str, Any]]:
        if library is not None and isinstance(module, library.PreTrainedModel):
            yield plain_name(prefix), module
            return
        for name, child in module.named_children():
            yield from outermost(f"{prefix}{name}.", child)

    found = list(outermost("", model)) if library else []
    return found[0] if len(found) == 1 else None


def without_peft(name: str) -> str:
    return _OF_PEFT.sub("", name)


def recipes_for(host: Any, own: Iterable[str], stored: Iterable[str], read: Reader) -> list[Recipe]:
    """`own` has the names of the host's tensors, as they are without peft."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping = get_model_conversion_mapping(host)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    names, prefix = dict.fromkeys(own, True), host.base_model_prefix
    copied: list[Recipe] = []
    converted: dict[str, Recipe] = {}
    for source in sorted(stored, key=loading.dot_natural_key):
        plain = plain_name(source)
        target, pattern = loading.rename_source_key(plain, renamings, converters, prefix, names)
        if target not in names and plain in names:
            target, pattern = plain, None
        if target not in names:
            continue
        if pattern is None:
            copied.append(Recipe([source], [target]))
            continue
        if target not in converted:
            first, *others = (converter := copy.deepcopy(by_pattern[pattern])).target_patterns
            targets = [target, *(target.replace(first, other) for other in others)]
            converted[target] = Recipe([], targets, converter)
        converted[target].sources.append(source)
        later: Any = functools.partial(read, source)
        converted[target].converter.add_tensor(target, source, pattern, later)
    return [*copied, *converted.values()]
