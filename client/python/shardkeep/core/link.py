"""Wraps the C++ client's model, so that the adapter does not see the faults of a kept model."""

from collections.abc import Callable
from typing import Any, Protocol, cast

from shardkeep import _native
from shardkeep.errors import StepAborted

# These methods need the last commit's values, and so wait for a recovery.
_READS = (
    "await_weights",
    "follow_weights",
    "read_weights",
    "synchronize",
    "histories",
    "read_state",
)
# These methods change the current step. After a fault, the function given here runs instead.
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
# These methods do not force a deferred step to commit. They run once it has.
_CLEARING = ("zero_gradients", "drop_gradients")


class FaultHandler(Protocol):
    """Lists what a `Link` needs from `Keeping`."""

    @property
    def ignoring(self) -> bool: ...

    def commit_deferred(self) -> None: ...
    def before_read(self, name: str) -> None: ...
    def postpone(self, call: Callable[[], None]) -> bool: ...
    def is_interrupted(self) -> bool: ...
    def note_fault(self) -> None: ...
    def recover(self) -> object: ...


class Link:
    """Has the methods of the client's model. Until `arm` wraps them, they add no overhead."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self.model = cast(_native.Model, self)
        for name in vars(_native.Model):
            if not name.startswith("_"):
                setattr(self, name, getattr(native, name))

    def arm(self, handler: FaultHandler) -> None:
        for name in _READS:
            setattr(self, name, self._reading(handler, name))
        for name in _CHANGES:
            setattr(self, name, self._changing(handler, name))

    def _reading(self, handler: FaultHandler, name: str) -> Callable[..., Any]:
        call = getattr(self._native, name)

        def read(*arguments: Any) -> Any:
            handler.before_read(name)
            while True:
                try:
                    return call(*arguments)
                except StepAborted:
                    if not handler.is_interrupted():
                        raise
                handler.recover()

        return read

    def _changing(self, handler: FaultHandler, name: str) -> Callable[..., Any]:
        call, default = getattr(self._native, name), _CHANGES[name]

        def change(*arguments: Any) -> Any:
            if name in _CLEARING and handler.postpone(lambda: change(*arguments)):
                return None
            handler.commit_deferred()
            try:
                return (default if handler.ignoring else call)(*arguments)
            except StepAborted:
                if not handler.is_interrupted():
                    raise
            handler.note_fault()
            return default(*arguments)

        return change
