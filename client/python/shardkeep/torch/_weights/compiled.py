"""Lets the compiled modules of a model start before a GPU has all the new weights.

A guard within compiled code would break the graph. So each such module gets an entry outside that
code, which makes the stream wait for the module's parameters and takes their guards off meanwhile.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardkeep.torch._weights.guards import Guards


class _Entry:
    """Takes the place of a module's compiled callable. A copy of the module has neither."""

    def __init__(self, compiled: Callable[..., Any], indices: list[int], guards: Guards) -> None:
        self.indices = indices
        self.entered = False
        self._compiled = compiled
        self._guards = guards

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The module is part of a larger compiled region.
            return self._compiled(*args, **kwargs)
        self.entered = True
        return self._guards.run_unguarded(self.indices, lambda: self._compiled(*args, **kwargs))


def _name_of_compiled(module: nn.Module) -> str | None:
    """Returns the attribute that `torch.compile(module)` or `module.compile()` has set."""
    if isinstance(module, torch._dynamo.OptimizedModule):
        return "forward"
    return "_compiled_call_impl" if vars(module).get("_compiled_call_impl") else None


def covered_by_entries(model: nn.Module, indices: Mapping[int, int], guards: Guards) -> set[int]:
    """Gives new compiled modules their entries. `indices` has the parameters', by `id`.

    Returns the parameters of the modules that have gone through theirs since the last call.
    """
    covered: set[int] = set()
    for module in model.modules():
        if (name := _name_of_compiled(module)) is None:
            continue
        entry = vars(module)[name]
        if not isinstance(entry, _Entry):
            own = [indices[id(p)] for p in module.parameters() if id(p) in indices]
            vars(module)[name] = _Entry(entry, own, guards)
        elif entry.entered:
            entry.entered = False
            covered.update(entry.indices)
    return covered
