"""Holds all that ties a model's present parameters to the workers."""

import threading
from collections.abc import Sequence

import torch

from shardkeep import _native
from shardkeep.core.groups import Groups
from shardkeep.errors import UsageError
from shardkeep.session import session
from shardkeep.torch._gradients.hooks import Gradients
from shardkeep.torch._runtime.checksums import checksum
from shardkeep.torch._runtime.stream import ModelStream
from shardkeep.torch._spec.description import Description
from shardkeep.torch._spec.joint import prefix_of
from shardkeep.torch._stage3.binding import bind_compiled_modules
from shardkeep.torch._stage3.copies import Copies
from shardkeep.torch._weights.arena import Weights
from shardkeep.torch._weights.buffers import Buffers
from shardkeep.torch._weights.compiled import compiled_parameters, wrap_compiled_modules
from shardkeep.torch._weights.filling import Filling
from shardkeep.torch._weights.forks import ForkCopies
from shardkeep.torch._weights.guards import Guards


class Sharding:
    """Starts a model that has been opened. When the model changes, a new one takes over."""

    def __init__(
        self,
        native: _native.Model,
        described: Description,
        fillings: Sequence[Filling],
        stream: ModelStream,
        groups: Groups,
        earlier: Sequence["Sharding"] = (),
    ) -> None:
        """`earlier` has that of a model that has changed, or those of the models now joined."""
        options, manifest = described.options, described.manifest
        self.native, self.described, self.manifest = native, described, manifest
        self.stream, self.groups = stream, groups
        native.set_overlap(bool(options.reduce_overlap), bool(options.broadcast_overlap))
        native.set_prefetch(not options.sync_comm)
        layouts = {index: manifest.layouts[index] for index in described.sharded}
        lock = earlier[0].copies.lock if earlier else threading.RLock()
        self.copies: Copies = Copies(native, layouts, stream, lock)
        for own in earlier:
            native.succeed(own.native)
            own.gradients.retire()
            indices = own.manifest.indices.items()
            own.weights.let_go([index for key, index in indices if key not in manifest.indices])
        used = {
            i: checksum(p) for i, p in enumerate(manifest.pieces) if earlier and p.grad is not None
        }
        with torch.no_grad():
            held = [own.weights for own in earlier]
            self.weights: Weights = Weights(native, manifest, self.copies, held)
            for filling in fillings:
                filling.run(self.weights)
            for filling in fillings:
                filling.check(self.weights)
            buffers = Buffers(native, options.model, manifest, stream)
            known = earlier[0].manifest.buffers if len(earlier) == 1 else manifest.buffers
            buffers.share(native.start, but=known if earlier else ())
            for weights in held:
                self.weights.take_aliases(weights)
        self._check_unchanged(used)
        self.weights.record_holders()
        synced = tuple(
            prefix_of(options, own.model)
            for own in options.members or [options]
            if own.sync_buffers
        )
        self._unsynced = {name for name in manifest.buffers if not name.startswith(synced)}
        self.buffers = buffers if len(self._unsynced) < len(manifest.buffers) else None
        self.gradients: Gradients = Gradients(native, manifest, stream, groups.averaged())
        self.guards = Guards(native, manifest, self.weights, stream)
        self.fork_copies = ForkCopies(manifest, self.weights)
        if layouts:
            bind_compiled_modules(options.model)

    def share_buffers(self) -> None:
        if self.buffers:
            self.buffers.share(self.native.share_bytes, but=self._unsynced)

    def open_like(self, described: Description) -> _native.Model:
        """Opens another model on the same ranks."""
        return session().open(described.spec, self.groups.arrangement(), self.stream.handle)

    def take_state(self, earlier: "Sharding", reshaped: Sequence[int]) -> None:
        """Copies the state and the gradients of the parameters that stay as they were."""
        old, new = earlier.manifest, self.manifest
        staying = {
            key: (index, new.indices[key])
            for key, index in old.indices.items()
            if key in new.indices and index not in reshaped
        }
        states = [
            (tensor.place, new.states[key].place)
            for key, tensor in old.states.items()
            if key in new.states and key[1] in staying
        ]
        self.native.take_state(earlier.native, [*staying.values(), *states])
        with_gradients = set(earlier.native.tensors_with_gradients())
        for before, index in staying.values():
            if before in with_gradients:
                self.gradients.set(index, earlier.gradients.averages.read(before, torch.float32))
        self.gradients.averages.let_go()

    def unguardable(self, modules: Sequence[torch.nn.Module]) -> list[int]:
        """Returns the parameters that may be read unseen by a guard, given the model's modules."""
        if not self.weights.traps:
            return []
        if not self.guards.on_gpu:
            compiled = (
                compiled_parameters(modules, self.manifest.indices) & self.weights.traps.keys()
            )
            return sorted(compiled.union(self.weights.unguardable(())))
        return self.weights.unguardable(
            wrap_compiled_modules(modules, self.manifest.indices, self.guards)
        )

    def _check_unchanged(self, used: dict[int, int]) -> None:
        for index, before in used.items():
            if index not in self.manifest.cast and checksum(self.manifest.pieces[index]) != before:
                raise UsageError(
                    f'"{self.manifest.names[index]}" is new, and has been used with other values '
                    "than the first rank's. Seed all ranks alike before creating it, or assign it "
                    "to its module as an attribute."
                )
