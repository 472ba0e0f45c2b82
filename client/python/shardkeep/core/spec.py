"""What the workers are told of a model, in any framework."""

from collections.abc import Sequence

from shardkeep import _native
from shardkeep.job import whole_number


def model_spec(
    model: object,
    tensors: Sequence[_native.TensorSpec],
    level: str,
    *,
    name: str | None,
    buffer_max_size: int | None,
    broadcast_groups: int,
    reduce_dtype: _native.DType,
    offload: bool,
    moments: int,
) -> _native.ModelSpec:
    """Checks and converts these arguments of wrapping. `moments` is the optimizer's, per weight."""
    return _native.ModelSpec(
        type(model).__name__ if name is None else str(name),
        tensors,
        level,
        None if buffer_max_size is None else whole_number("buffer_max_size", buffer_max_size),
        whole_number("broadcast_groups", broadcast_groups, bits=32),
        reduce_dtype,
        bool(offload),
        moments,
    )
