"""Stands between the adapter and the C++ client, and hides a kept model's faults from the first."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from shardkeep import _native
from shardkeep.errors import StepAborted

# They need the last commit's values, and so wait for a recovery.
_READS = (
    "await_weights",
    "follow_weights",
    "read_weights",
    "synchronize",
    "histories",
    "read_state",
)
# They belong to the step under way. Once that is void they do nothing, and return this.
_CHANGES: dict[str, Callable[..., Any]] = {
    "gradient_norms": lambda tensors: [0.0] * len(tensors),
    "tensors_with_gradients": list,
    "clip_gradient_norm": lambda *_: 0.0,
    "joint_gradient_norm": lambda _: 0.0,
    "has_overflowed": lambda: False,
}
_CHANGES |= dict.fromkeys(
    (
        "add_gradient", "end_backward", "scale_gradients", "clamp_gradients", "zero_gradients",
        "drop_gradients", "share_bytes", "write_weights", "reset_state", "write_state",
    ),
    lambda *_: None,
)  # fmt: skip
# They need not wait for a deferred step, and follow it.
_CLEARING = ("zero_gradients", "drop_gradients")


class Keeper(Protocol):
    """What a link turns to."""

    @property
    def ignoring(self) -> bool: ...

    def settle(self) -> None: ...
    def before_read(self, name: str) -> None: ...
    def put_off(self, call: Callable[[], None]) -> bool: ...
    def is_interrupted(self) -> bool: ...
    def disturb(self) -> None: ...
    def recover(self) -> object: ...


class Link:
    """Has the client's methods. Until it is armed they are the very same, and cost nothing."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self.model = cast(_native.Model, self)
        for name in vars(_native.Model):
            if not name.startswith("_"):
                setattr(self, name, getattr(native, name))

    def arm(self, keeper: Keeper) -> None:
        for name in _READS:
            setattr(self, name, self._reading(keeper, name))
        for name in _CHANGES:
            setattr(self, name, self._changing(keeper, name))

    def _reading(self, keeper: Keeper, name: str) -> Callable[..., Any]:
        call = getattr(self._native, name)

        def read(*arguments: Any) -> Any:
            keeper.before_read(name)
            while True:
                try:
                    return call(*arguments)
                except StepAborted:
                    if not keeper.is_interrupted():
                        raise
                keeper.recover()

        return read

    def _changing(self, keeper: Keeper, name: str) -> Callable[..., Any]:
        call, default = getattr(self._native, name), _CHANGES[name]

        def change(*arguments: Any) -> Any:
            if name in _CLEARING and keeper.put_off(lambda: change(*arguments)):
                return None
            keeper.settle()
            try:
                return (default if keeper.ignoring else call)(*arguments)
            except StepAborted:
                if not keeper.is_interrupted():
                    raise
            keeper.disturb()
            return default(*arguments)

        return change
