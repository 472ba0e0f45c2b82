"""Gives tensors the names that they have without PyTorch's wrappers."""

import re
from collections.abc import Callable

from torch import nn

# torch.compile and activation checkpointing put these into names. C++ has `PlainName`.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def plain_name(name: str) -> str:
    return _WRAPPERS.sub("", name)


def namer_for(model: nn.Module) -> Callable[[str], str]:
    """Returns a function that turns a name, saved under any wrappers, into this model's."""
    paths = (f"{path}." if path else "" for path, _ in model.named_modules(remove_duplicate=False))
    prefixes = {plain_name(path): path for path in paths}  # The innermost comes last.

    def own_name(name: str) -> str:
        prefix, dot, key = name.rpartition(".")
        return prefixes.get(plain_name(prefix + dot), prefix + dot) + key

    return own_name


def class_name_of(model: nn.Module) -> str:
    inner = [child for name, child in model.named_children() if not plain_name(f"{name}.")]
    return class_name_of(inner[0]) if inner else type(model).__name__
