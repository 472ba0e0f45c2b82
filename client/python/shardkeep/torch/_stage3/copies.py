"""Gathers whole copies of sharded parameters when they are used, and releases them soon after.

A copy is an ordinary tensor. One that has been changed is kept until the next step, since the
other ranks may still be reading the owners' values. One that somebody holds an alias of is kept
for as long as that lives, and is refreshed after each step.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch

from shardkeep import _native
from shardkeep._native import Purpose
from shardkeep.core.keeping import IGNORING
from shardkeep.errors import UsageError
from shardkeep.torch import _internals
from shardkeep.torch._runtime.checksums import checksum
from shardkeep.torch._runtime.stream import ModelStream
from shardkeep.torch._stage3.pool import Pool
from shardkeep.torch._stage3.slots import Slots

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_OWN_USERS = 2  # The copy and the storage's Python object always use the storage.
_MOST_IDLE_BYTES = 2**28


@dataclass
class _Copy:
    values: torch.Tensor
    purpose: Purpose = Purpose.OTHER
    exposed: bool = False  # It may have been changed through an alias.
    changed: bool = False
    sent: bool = False  # The workers hold a write of it, from a step that was refused.

    @property
    def held(self) -> bool:
        storage = self.values.untyped_storage()
        in_other_process = self.values.is_cpu and storage.is_shared()
        return _internals.storage_use_count(storage) > _OWN_USERS or in_other_process


def blank(values: torch.Tensor) -> torch.Tensor:
    """Fills a tensor with NaN, which shows where it is never set, or else with zeros."""
    return values.fill_(torch.nan if values.is_floating_point() else 0)


def laid_out(values: torch.Tensor, layout: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns the values with the dtype and strides of `layout`. It copies only if it must."""
    if (values.dtype, values.stride(), values.device) == (layout.dtype, layout.stride(), device):
        return values.resolve_neg()
    return torch.empty_like(layout, device=device).copy_(values)


class Copies:
    """Manages one model's copies. `layouts` has a meta tensor for each sharded parameter."""

    def __init__(
        self,
        native: _native.Model,
        layouts: Mapping[int, torch.Tensor],
        stream: ModelStream,
        lock: "threading.RLock",
    ) -> None:
        self.layouts = layouts
        self.device = stream.device
        self.lock = lock  # It is held around any use, and through a whole step.
        self.warned_of_autocast = False
        self.on_next_read: Callable[[], None] | None = None
        self.on_reshape: Callable[[], None] = lambda: None
        # Until the model has started, these parameters lack some or all of their values.
        self.unfilled = set(layouts)
        self._unwritten = set(layouts)
        self.slots = Slots(native, layouts)
        self.reads = 0  # Each read ends the loan of whatever `lend` has returned.
        self._native = native
        self._stream = stream
        self._pid = os.getpid()
        self._started = False
        self._may_have_excess = False  # A copy has been used since the last loan.
        self._idle: collections.OrderedDict[int, _Copy] = collections.OrderedDict()  # It is an LRU.
        self._kept: collections.OrderedDict[int, _Copy] = collections.OrderedDict()
        self.sizes = {index: layout.nbytes for index, layout in layouts.items()}
        self.total_size = sum(self.sizes.values())
        # Idle copies may take this much, so that a small layer in a loop is gathered only once.
        self._budget = min(self.total_size // 64, _MOST_IDLE_BYTES)
        self._memory = Pool(self.sizes.values()) if self.device.type == "cpu" else stream

    def use(self, index: int, purpose: Purpose, changing: bool = False) -> torch.Tensor:
        """Returns the values, for one operation."""
        copy = self._find(index, purpose)
        copy.changed |= changing
        return self._hand_out(copy.values)

    def lend(self, indices: list[int], purpose: Purpose) -> list[torch.Tensor]:
        """Returns the values for one operation that only reads them, if that needs no copy."""
        has_copy = self._kept and not self._kept.keys().isdisjoint(indices)
        if has_copy or (self._idle and not self._idle.keys().isdisjoint(indices)):
            return []
        if not (self._started and self._stream.is_current()):
            return []
        if self._may_have_excess:
            self._may_have_excess = False
            self.make_room(())
        self._before_read()
        return self.slots.lend(indices, purpose)

    def borrow(self, index: int, purpose: Purpose) -> torch.Tensor:
        """Returns values that the caller only reads. It releases no copy, and leaves none."""
        copy = self._kept.get(index) or self._idle.get(index)
        return self._hand_out(self._gather(index, purpose) if copy is None else copy.values)

    def _hand_out(self, values: torch.Tensor) -> torch.Tensor:
        self._stream.share_with_current(values)
        return values

    def expose(self, index: int, lasting: bool = False) -> torch.Tensor:
        """Returns an alias. With `lasting`, its memory stays until the step even without one."""
        self.make_room([index])
        copy = self._find(index, Purpose.OTHER)
        copy.exposed = True
        copy.changed |= lasting
        self._stream.share_with_current(copy.values)
        return copy.values.detach()

    def note_changed(self, index: int) -> None:
        """Says that the caller has written the values that it holds from `use`."""
        (self._kept.get(index) or self._idle[index]).changed = True

    def replace(self, index: int, values: torch.Tensor) -> None:
        """Makes `values` the parameter's memory. Earlier aliases keep the old."""
        values = laid_out(values.detach(), self.layouts[index], self.device)
        earlier = self._idle.pop(index, None) or self._kept.get(index)
        values = values.clone() if values.storage_offset() else values
        self._kept[index] = _Copy(values, changed=True, sent=earlier is not None and earlier.sent)

    def note_reshaped(self, index: int) -> None:
        """Forgets a parameter that has been given values of another shape."""
        self._idle.pop(index, None)
        self._kept.pop(index, None)
        self.on_reshape()

    def kept(self, index: int) -> torch.Tensor | None:
        """Returns the values of a copy that is changed or held, after `begin_step`."""
        return copy.values if (copy := self._kept.get(index)) else None

    def gather(self, index: int) -> torch.Tensor:
        """Returns the values, in memory that belongs to the caller."""
        self.make_room([index])
        return self.use(index, Purpose.OTHER).clone()

    def make_room(self, wanted: Collection[int]) -> None:
        """Releases copies, other than those wanted."""
        # Only a few are checked in each call, since checking all would take quadratic time.
        for _ in range(min(len(self._kept), 2)):
            index, copy = self._kept.popitem(last=False)
            (self._kept if self._must_keep(copy) else self._idle)[index] = copy
        excess = sum(map(self.sizes.__getitem__, {*self._idle, *wanted})) - self._budget
        for index in [index for index in self._idle if index not in wanted]:
            if excess <= 0:
                break
            excess -= self.sizes[index]
            self._release(index)

    def seed(self, index: int, values: torch.Tensor) -> None:
        """Gives the owners the first rank's initial values. All ranks call this together."""
        self._idle.pop(index, None)
        self._kept.pop(index, None)
        self._write(index, laid_out(values, self.layouts[index], self.device))
        self.unfilled.discard(index)

    def start(self) -> None:
        """Gives the owners all that has been written so far."""
        for index, copy in sorted((self._idle | self._kept).items()):
            self._write_initial(index, copy)
        self._idle.clear()
        self._kept.clear()
        self._started = True

    def addresses(self) -> dict[int, int]:
        """Returns the address of each copy, by the parameter's index."""
        copies = self._idle | self._kept
        return {index: copy.values.data_ptr() for index, copy in copies.items()}

    def begin_step(self) -> dict[int, int]:
        """Sends the changes, which take effect at the commit. Returns a checksum of each."""
        for index, copy in self._idle.items():
            if copy.changed or copy.exposed or copy.held:
                self._kept[index] = copy
        self._idle.clear()
        checksums = {}
        discarding = self._native.state() in IGNORING
        for index, copy in () if discarding else sorted(self._kept.items()):
            self._await(copy.values)
            if self._differs(index, copy):
                checksums[index] = checksum(copy.values)
            if index in checksums or copy.sent:
                self._write(index, copy.values)
                copy.sent = True
        return checksums

    @property
    def keeps_any(self) -> bool:
        return bool(self._kept)

    def end_step(self) -> None:
        """Refreshes the copies that somebody still holds, and releases all others."""
        self.slots.end_pass()
        self._kept.update(self._idle)
        self._idle.clear()
        held = {index: copy.values for index, copy in self._kept.items() if copy.held}
        self._kept.clear()
        for index, values in held.items():
            self._read(index, Purpose.OTHER, values)
            self._stream.share_with_current(values)
            self._kept[index] = _Copy(values, exposed=True)

    def _differs(self, index: int, copy: _Copy) -> bool:
        current = self._gather(index, Purpose.OTHER)
        bits = _BITS[current.element_size()]
        return not self._stream.equal(copy.values.view(bits), current.view(bits))

    def _must_keep(self, copy: _Copy) -> bool:
        return (copy.changed and self._started) or copy.held

    def _find(self, index: int, purpose: Purpose) -> _Copy:
        if index in self._kept:
            return self._kept[index]
        copy = self._idle.pop(index, None)
        # What NCCL has gathered for training is checked only by the next vote.
        if copy and purpose is Purpose.OTHER is not copy.purpose and self.device.type != "cpu":
            copy = copy if copy.changed or copy.exposed else None
        self._may_have_excess = True
        self._idle[index] = copy = copy or _Copy(self._gather(index, purpose), purpose)
        return copy

    def _release(self, index: int) -> None:
        copy = self._idle[index]
        if not self._started:
            self._write_initial(index, copy)
        elif copy.exposed and not self._must_keep(copy):
            copy.changed = self._differs(index, copy)
        if self._must_keep(copy):
            copy.exposed = True
            self._kept[index] = copy
        del self._idle[index]

    def _gather(self, index: int, purpose: Purpose) -> torch.Tensor:
        # The copy may still be in use after inference mode has ended.
        inferring = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if inferring else contextlib.nullcontext():
            values = self._memory.empty_like(self.layouts[index])
        if index in self._unwritten:
            return blank(values)
        self._read(index, purpose, values)
        return values

    def _read(self, index: int, purpose: Purpose, values: torch.Tensor) -> None:
        self._before_read()
        self._native.read_weights(index, values.data_ptr(), purpose)

    def _before_read(self) -> None:
        self.reads += 1
        if os.getpid() != self._pid:
            raise UsageError(
                "a forked process cannot gather its parent's sharded weights. Give it a "
                "copy.deepcopy of the model."
            )
        if self.on_next_read is not None:
            self.on_next_read()
            self.on_next_read = None

    def _await(self, values: torch.Tensor) -> None:
        """Lets the model's stream use values that the script may have just changed."""
        self._stream.wait_for_current(values)

    def _write(self, index: int, values: torch.Tensor) -> None:
        self._await(values)
        self._native.write_weights(index, values.data_ptr())
        self._unwritten.discard(index)

    def _write_initial(self, index: int, copy: _Copy) -> None:
        if copy.changed or copy.exposed:
            (self.unfilled.add if copy.values.isnan().any() else self.unfilled.discard)(index)
            self._write(index, copy.values)
