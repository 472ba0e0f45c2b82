"""Wraps a model. A restarted trainer waits until it has all models that the job has joined."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardkeep.core.engine import setting_up
from shardkeep.core.initial import share_initial_values
from shardkeep.core.options import Options
from shardkeep.core.wraps import WRAPS
from shardkeep.session import session
from shardkeep.torch._engine import Engine
from shardkeep.torch._runtime.job import join
from shardkeep.torch._runtime.stream import ModelStream
from shardkeep.torch._sharding import Sharding
from shardkeep.torch._spec.description import Description
from shardkeep.torch._spec.groups import arrange, check_replicas
from shardkeep.torch._spec.joint import joint_options, prefix_of, trainable_as
from shardkeep.torch._spec.optimizers import parameters_of
from shardkeep.torch._weights.filling import Filling


@dataclass
class Wrapping:
    """Holds the arguments of one call to `group_sharded_parallel`."""

    options: Options
    init_fn: Callable[[torch.nn.Module], None] | None
    weights: str | os.PathLike[str] | None
    groups: tuple[Any, Any, Any]  # These are `group`, `dp_group` and `step_group`.


@dataclass
class Postponed:
    """Serves as `no_sync` of a model that is not wrapped yet, and notes the copies made of it."""

    wrapping: Wrapping
    trainable: list[tuple[Any, bool]]
    copies: list[torch.nn.Module] = field(default_factory=list)

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (copy := memo.get(id(self.wrapping.options.model))) is not None:
            self.copies.append(copy)
        return functools.partial(contextlib.nullcontext)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (contextlib.nullcontext,)


_postponed: list[Postponed] = []


def wrap(wrapping: Wrapping) -> None:
    options = wrapping.options
    described = Description(options, lambda manifest: join(manifest.device()).device)
    filling = Filling(options.model, described.manifest, wrapping.init_fn, wrapping.weights)
    device = join(described.manifest.device()).device
    if WRAPS.awaited() > 1 or _postponed:
        _postpone(wrapping)
    else:
        _start(described, [filling], device, wrapping.groups)


def _postpone(wrapping: Wrapping) -> None:
    """The workers hold only the joint model, so its parts stay plain until the last has come."""
    model = wrapping.options.model
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    with torch.no_grad():
        for name, values in share_initial_values(True, {}, {}, tensors.get).items():
            if name in tensors and not tensors[name].is_meta:
                tensors[name].copy_(values)
    optimized = [p for optimizer in wrapping.options.optimizers for p in parameters_of(optimizer)]
    flags = [(p, p.requires_grad) for p in [*model.parameters(), *optimized]]
    _postponed.append(Postponed(wrapping, flags))
    vars(model)["no_sync"] = _postponed[-1]
    WRAPS.count += 1
    if WRAPS.awaited() == 0:
        members, _postponed[:] = list(_postponed), []
        _start_joint(members)


def _start_joint(members: Sequence[Postponed]) -> None:
    wrappings, device = [own.wrapping for own in members], join().device
    options = joint_options([wrapping.options for wrapping in wrappings])
    with trainable_as([flag for own in members for flag in own.trainable]):
        described = Description(options, lambda _: device)
        fillings = [
            Filling(
                own.options.model,
                described.manifest,
                own.init_fn,
                own.weights,
                prefix_of(options, own.options.model),
            )
            for own in wrappings
        ]
        engine = _start(described, fillings, device, (None, None, None))
    for copy in (copy for own in members for copy in own.copies):
        engine.note_copy(copy)


def _start(
    described: Description,
    fillings: Sequence[Filling],
    device: torch.device,
    chosen_groups: tuple[Any, Any, Any],
) -> Engine:
    options, manifest = described.options, described.manifest
    manifest.check_device(device)
    stream = ModelStream(device)
    groups = arrange(manifest, *chosen_groups)
    native = session().open(described.spec, groups.arrangement(), stream.handle)
    everyone = len(groups.step_group) in (0, session().world_size)
    if native.parts() > 1 and everyone and not native.inherited():
        check_replicas(manifest, groups)
    # A restarted trainer keeps the sharded weights that it has built, until it has caught up.
    unfilled = [own for own in fillings if not own.has_work] if native.inherited() else []
    keeps = described.sharded.intersection(i for own in unfilled for i in own.indices)
    WRAPS.count += not options.members
    with setting_up(native):
        built = {index: manifest.pieces[index].detach() for index in keeps}
        sharding = Sharding(native, described, fillings, stream, groups)
        engine = Engine(sharding)
        if engine.spans_the_job:
            initial = {} if options.members else _share_initial_values(sharding)
            _start_as_the_first(engine, sharding, initial, built)
    engine.install()
    for own in options.members or [options]:
        engine.install_on_model(own)
    return engine


def _share_initial_values(sharding: Sharding) -> dict[str, Any]:
    manifest, model = sharding.manifest, sharding.described.options.model
    weights = dict(zip(manifest.names, manifest.pieces, strict=True))
    buffers = {name: model.get_buffer(name) for name in manifest.buffers}
    sizes = [
        {name: t.numel() * t.itemsize for name, t in own.items()} for own in (weights, buffers)
    ]
    tensors, restarted = weights | buffers, sharding.native.inherited()
    with torch.no_grad():
        return share_initial_values(
            restarted, sizes[0], sizes[1], lambda name: tensors[name].clone()
        )


@torch.no_grad()
def _start_as_the_first(
    engine: Engine, sharding: Sharding, initial: Mapping[str, Any], built: dict[int, torch.Tensor]
) -> None:
    """Gives a restarted trainer the values that wrapping gave the one that it replaces."""
    manifest, copies = sharding.manifest, sharding.copies
    for name in manifest.buffers.keys() & initial.keys():
        engine.model.get_buffer(name).copy_(initial[name])
    for index, name in enumerate(manifest.names if sharding.native.inherited() else ()):
        values = initial.get(name, built.get(index))
        if values is None and index in copies.layouts:
            copies.on_next_read = engine.note_shard_read
        elif values is not None and index in copies.layouts:
            copies.replace(index, values)
        elif values is not None:
            manifest.pieces[index].copy_(values)
    sharding.weights.note_versions()
