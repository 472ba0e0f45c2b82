"""Lets the compiled modules of a model start before a GPU has all the new weights.

A guard within compiled code would break the graph. So each compiled module gets a wrapper, which
makes the stream wait for the module's parameters, and removes their guards during the call.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardkeep.torch._stage3.binding import name_of_compiled
from shardkeep.torch._weights.guards import Guards


class _Wrapper:
    """Takes the place of a module's compiled callable. A copy of the module has neither."""

    def __init__(self, compiled: Callable[..., Any], indices: list[int], guards: Guards) -> None:
        self.indices = indices
        self.called = False
        self.compiled = compiled
        self.guards = guards

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The module is part of a larger compiled region.
            return self.compiled(*args, **kwargs)
        self.called = True
        return self.guards.run_unguarded(self.indices, lambda: self.compiled(*args, **kwargs))


def compiled_parameters(modules: Iterable[nn.Module], indices: Mapping[int, int]) -> set[int]:
    """Returns those of the compiled modules. The compiler marks only the first of equal modules."""
    modules = filter(name_of_compiled, modules)
    return {indices[id(p)] for module in modules for p in module.parameters() if id(p) in indices}


def wrap_compiled_modules(
    modules: Iterable[nn.Module], indices: Mapping[int, int], guards: Guards
) -> set[int]:
    """Wraps the compiled modules that are new. `indices` maps parameters' ids to their indices.

    Returns the parameters of the modules whose wrappers have run since the last call.
    """
    covered: set[int] = set()
    for module in modules:
        if (name := name_of_compiled(module)) is None:
            continue
        wrapper = vars(module)[name]
        if isinstance(wrapper, _Wrapper) and wrapper.guards is not guards:  # The model has changed.
            wrapper = wrapper.compiled
        if not isinstance(wrapper, _Wrapper):
            own = [indices[id(p)] for p in module.parameters() if id(p) in indices]
            vars(module)[name] = _Wrapper(wrapper, own, guards)
        elif wrapper.called:
            wrapper.called = False
            covered.update(wrapper.indices)
    return covered
