"""Numbers a model's tensors. The trainer and the workers refer to a tensor by this index."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from shardkeep import _native
from shardkeep.errors import UsageError


class Manifest:
    """Lists a model's parameters, then any others that its optimizers have. Buffers come next."""

    def __init__(
        self, named: Iterable[tuple[str, Any]], optimized: Sequence[Any], skip: Container[int] = ()
    ) -> None:
        """`skip` has the ids of tensors that do not count as parameters."""
        found: dict[int, tuple[Any, list[str]]] = {}
        for name, parameter in named:
            if id(parameter) not in skip:
                found.setdefault(id(parameter), (parameter, []))[1].append(name)
        self.in_model = len(found)  # The parameters after these belong only to an optimizer.
        for position, parameter in enumerate(optimized):
            if id(parameter) not in skip:
                found.setdefault(id(parameter), (parameter, [f"<optimizer parameter {position}>"]))
        self.parameters = [parameter for parameter, _ in found.values()]
        self.all_names = [names for _, names in found.values()]  # A tied parameter has several.
        self.names = [names[0] for names in self.all_names]
        self.indices = {key: index for index, key in enumerate(found)}  # The keys are ids.
        self._skip = skip

    def names_under(self, prefix: str) -> dict[int, list[str]]:
        """Returns the names that begin with the prefix, without it, by their parameter's index."""
        found = (
            [n.removeprefix(prefix) for n in own if n.startswith(prefix)] for own in self.all_names
        )
        return {index: names for index, names in enumerate(found) if names}

    def check_optimized(self, optimized: Iterable[Any]) -> None:
        """Raises unless some of the optimizers' parameters are the model's."""
        if all(index >= self.in_model for index in self.indices_of(optimized)):
            raise UsageError(
                "the optimizer has none of the model's parameters. Build it from this model, after "
                "any change that replaces them."
            )

    def indices_of(self, parameters: Iterable[Any]) -> list[int]:
        try:
            return [self.indices[key] for key in map(id, parameters) if key not in self._skip]
        except KeyError:
            raise UsageError(
                "the optimizer has a parameter that the model lacked when it was wrapped. Create "
                "all parameters before wrapping; they may stay frozen until they are needed."
            ) from None


def buffer_spec(name: str, *shape: int) -> _native.TensorSpec:
    """Describes a buffer as raw bytes, so the last number of `shape` is the element's size."""
    return _native.TensorSpec(name, shape, _native.DType.BYTE, False, (), (), True)
