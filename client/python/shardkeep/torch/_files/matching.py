"""Matches the tensors in a model's files with the model's own."""

import collections
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardkeep.errors import UsageError
from shardkeep.torch._files.renaming import Recipe, find_host, recipes_for, without_peft
from shardkeep.torch._files.stored import Stored
from shardkeep.torch._runtime.names import plain_name


def listed(names: Iterable[str]) -> str:
    first, *others = names
    return f'"{first}"' + (f" and {len(others)} more" if others else "")


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.dtype != second.dtype or first.itemsize == 1:
        first, second = first.float(), second.float()
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


class Matching:
    """Finds each tensor's values. The constructor checks all that needs no reading of them."""

    def __init__(
        self, model: nn.Module, tensors: Mapping[str, torch.Tensor], files: Stored
    ) -> None:
        """`tensors` has the model's by their plain names. One that is tied has several."""
        self._tensors, self._files = tensors, files
        self._host: Any = None
        # Each recipe comes with the model's names for each of its targets.
        self._recipes: list[tuple[Recipe, Mapping[str, Sequence[str]]]] = []
        self._match(model)
        self.names = {n for r, own in self._recipes for t in r.targets for n in own.get(t, ())}
        used = {source for recipe, _ in self._recipes for source in recipe.sources}
        self._unused = [name for name in files.entries if name not in used]
        if not self.names:
            raise UsageError(f"{files} has none of the model's tensors. Check weights=.")
        for recipe, own in self._recipes:
            if recipe.converter is None:
                self._check_shape(own[recipe.targets[0]][0], files.entries[recipe.sources[0]].shape)

    def _match(self, model: nn.Module) -> None:
        stored = [*self._files.entries]
        if (found := find_host(model)) is not None:
            prefix, self._host = found
            names = collections.defaultdict(list)
            for name in (name for name in self._tensors if name.startswith(prefix)):
                names[without_peft(name.removeprefix(prefix))].append(name)
            # The file may also have been saved from this very model, with all its wrappers.
            exact = {name for name in stored if plain_name(name) in self._tensors}
            others = [name for name in stored if name not in exact or plain_name(name) in names]
            recipes = recipes_for(self._host, names, others, self._files.read)
            self._recipes = [(recipe, names) for recipe in recipes]
            used = {source for recipe in recipes for source in recipe.sources}
            stored = [name for name in stored if name not in used]
        for source in stored:
            if (name := plain_name(source)) in self._tensors:
                self._recipes.append((Recipe([source], [name]), {name: [name]}))

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        if (own := list(self._tensors[name].shape)) != list(shape):
            self._check_not_quantised()
            raise UsageError(
                f'"{name}" is {own} in the model, but {list(shape)} in {self._files}. Build the '
                "model that the weights are for."
            )

    def _check_not_quantised(self) -> None:
        if self._files.config.get("quantization_config") and self._unused:
            raise self._quantised(f"its config.json says so, and it has {listed(self._unused)}")

    def _quantised(self, sign: str) -> UsageError:
        return UsageError(
            f"{self._files} is quantised ({sign}), and weights= applies no scales. Pass weights "
            "that are not quantised, or load them with from_pretrained before wrapping."
        )

    def report(self, absent: Sequence[str]) -> None:
        """Takes the parameters that the files lack. A new head is fine, and a wrong name is not."""
        files, unused = self._files, self._unused
        self._check_not_quantised()
        # A file's names may lack any prefix of the model's.
        paths = [_module_of(without_peft(name)).split(".") for name in absent]
        endings = {".".join(path[first:]) for path in paths for first in range(len(path))}
        beside = [name for name in unused if self._host is None or _module_of(name) in endings]
        if absent and beside:
            raise UsageError(
                f"{files} lacks {listed(absent)}, and has {listed(beside)}, which the model "
                "lacks. Give the tensors the model's names, or leave the others out of the file."
            )
        if absent:
            warnings.warn(f"{files} lacks {listed(absent)}, which is not loaded.", stacklevel=5)
        if unused:
            warnings.warn(f"the model has no use for {listed(unused)} in {files}.", stacklevel=5)

    def values(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields a name and the values of each tensor that the files have, once."""
        first: dict[int, tuple[str, Recipe]] = {}  # The keys are the ids of tensors.
        for recipe, own in self._recipes:
            for target, values in recipe.make(self._host, self._files.read).items():
                for name in own.get(target, ()):
                    self._check_values(name, values)
                    earlier = first.setdefault(id(self._tensors[name]), (name, recipe))
                    if earlier == (name, recipe):
                        yield name, values
                    elif earlier[1] is not recipe:
                        self._check_tied(*earlier, name, values)
        self._files.close()

    def _check_values(self, name: str, values: torch.Tensor) -> None:
        self._check_shape(name, values.shape)
        own = self._tensors[name].dtype
        if values.dtype == own or not own.is_floating_point:
            return
        # Plain 8-bit floats can be widened, unless the file has more, which may be their scales.
        is_scaled = values.itemsize == 1 and self._unused
        if is_scaled or (
            isinstance(self._tensors[name], nn.Parameter) and not values.is_floating_point()
        ):
            raise self._quantised(f'"{name}" is {values.dtype} there')

    def _check_tied(self, first: str, recipe: Recipe, name: str, values: torch.Tensor) -> None:
        if recipe.converter is None and _same_values(self._files.read(recipe.sources[0]), values):
            return
        raise UsageError(
            f'"{first}" and "{name}" are one tensor in the model, but have different values in '
            f"{self._files}. Build the model without tying them, as by tie_word_embeddings=False."
        )
