# client/session.h and client/model.h describe these.

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

__version__: str
MASTER_WEIGHTS: int

def check_level(level: str, /) -> None: ...

class DType(enum.Enum):
    FLOAT32 = 1
    BFLOAT16 = 2
    FLOAT16 = 3
    BYTE = 4

class TensorSpec:
    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        dtype: DType,
        trainable: bool,
        strides: Sequence[int],
        aliases: Sequence[str],
        whole: bool,
        /,
    ) -> None: ...

class ModelSpec:
    def __init__(
        self,
        name: str,
        tensors: Sequence[TensorSpec],
        level: str,
        bucket_cap: int,
        broadcast_groups: int,
        reduce_dtype: DType,
        offload: bool,
        /,
    ) -> None: ...

class Purpose(enum.Enum):
    FORWARD = 0
    BACKWARD = 1
    OTHER = 2

class TensorHistory:
    optimizer: str
    updates: int
    moments: int
    def __init__(self, optimizer: str, updates: int, moments: int, /) -> None: ...

class ParameterGroup:
    def __init__(
        self, optimizer: str, options: Mapping[str, float], tensors: Sequence[int], /
    ) -> None: ...

class StageStats:
    name: str
    busy_seconds: float
    exposed_seconds: float
    peer_wait_seconds: float
    bytes: int

class Model:
    def weights(self, tensor: int, /) -> Any:
        """The tensor's bytes in the arena, for DLPack."""
    def buckets(self, tensor: int, /) -> tuple[int, int]: ...
    def await_weights(self, tensor: int, /) -> None: ...
    def follow_weights(self, tensor: int, /) -> None:
        """On a GPU, makes the model's stream wait in place of the host."""
    def read_weights(self, tensor: int, address: int, purpose: Purpose, /) -> None: ...
    def write_weights(self, tensor: int, address: int, /) -> None: ...
    def set_initial_masters(self, tensor: int, address: int, /) -> None: ...
    def set_prefetch(self, prefetch: bool, /) -> None: ...
    def share_bytes(self) -> None: ...
    def histories(self) -> list[TensorHistory]: ...
    def reset_state(self, tensor: int, history: TensorHistory, on_all: bool, /) -> None: ...
    def read_state(self, tensor: int, array: int, address: int, count: int, /) -> None: ...
    def write_state(self, tensor: int, array: int, address: int, count: int, /) -> None: ...
    def start(self) -> None: ...
    def synchronize(self) -> None: ...
    def add_gradient(self, tensor: int, address: int, dtype: DType, owner: object, /) -> None: ...
    def end_backward(self) -> None: ...
    def set_no_sync(self, no_sync: bool, /) -> None: ...
    def set_trainable(self, tensor: int, trainable: bool, /) -> None: ...
    def set_overlap(self, reduce: bool, broadcast: bool, /) -> None: ...
    def gradient_norms(self, tensors: Sequence[int], /) -> list[float]: ...
    def tensors_with_gradients(self) -> list[int]: ...
    def clip_gradient_norm(self, tensors: Sequence[int], max_norm: float, /) -> float: ...
    def scale_gradients(self, tensors: Sequence[int], factor: float, /) -> None: ...
    def clamp_gradients(self, tensors: Sequence[int], low: float, high: float, /) -> None: ...
    def zero_gradients(self, tensors: Sequence[int], /) -> None: ...
    def drop_gradients(self, tensors: Sequence[int], /) -> None: ...
    def step(self, groups: Sequence[ParameterGroup], /) -> bool:
        """False if the step was skipped."""
    def committed_steps(self) -> int: ...

class Session:
    job: str
    device: str
    device_index: int
    rank: int
    world_size: int
    @staticmethod
    def connect() -> Session: ...
    @staticmethod
    def embed(
        rank: int,
        world_size: int,
        job: str,
        device: str,
        gpu: int,
        coordinator: str,
        first_host: str,
        share: Callable[[str], str],
        /,
    ) -> Session: ...
    def open(self, spec: ModelSpec, group: Sequence[int], stream: int, /) -> Model: ...
    def record(self, samples: int, tokens: int, loss: float | None) -> None: ...
    def stats(self) -> list[StageStats]: ...
    def close(self) -> None: ...
