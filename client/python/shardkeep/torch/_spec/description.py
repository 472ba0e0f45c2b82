"""Turns wrapping's arguments into what the workers are told. Wrapping and estimating share it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep import _native
from shardkeep.core.engine import check_replicas_option
from shardkeep.core.selection import excluded_layers
from shardkeep.core.spec import model_spec
from shardkeep.job import whole_number
from shardkeep.torch._runtime.dtypes import check_dtype
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import Kind, count_moments, kind_of


@dataclass(frozen=True)
class Description:
    kind: Kind
    manifest: Manifest
    sharded: set[int]  # The parameters that no rank holds whole, by their index in the manifest.
    spec: _native.ModelSpec


def describe(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    level: str,
    *,
    offload: bool,
    buffer_max_size: int | None,
    segment_size: int,
    exclude_layer: Iterable[Any] | None,
    broadcast_groups: int,
    param_dtype: torch.dtype | None,
    reduce_dtype: torch.dtype | None,
    replicas: int | None,
    name: str | None,
) -> Description:
    """Checks these arguments of `group_sharded_parallel`. A model off a mesh needs no job."""
    _native.check_level(str(level))
    check_replicas_option(replicas)
    kind = kind_of(optimizer)
    check_dtype("param_dtype", param_dtype)
    manifest = Manifest(model, optimizer, param_dtype)
    excluded = excluded_parameters(model, exclude_layer)
    largest_whole = max(whole_number("segment_size", segment_size), 0)
    sharded = {
        index
        for index, parameter in enumerate(manifest.parameters)
        if level == "p_g_os"
        and manifest.pieces[index].numel() > largest_whole
        and id(parameter) not in excluded
    }
    spec = model_spec(
        model,
        manifest.specs(sharded),
        level,
        name=name,
        buffer_max_size=buffer_max_size,
        broadcast_groups=broadcast_groups,
        reduce_dtype=check_dtype("reduce_dtype", reduce_dtype),
        offload=offload,
        moments=count_moments(optimizer, kind),
    )
    return Description(kind, manifest, sharded, spec)


def excluded_parameters(model: torch.nn.Module, exclude_layer: Iterable[Any] | None) -> set[int]:
    """Returns, by `id`, the own parameters of the layers named, and of those under TorchScript."""
    modules = list(model.modules())
    layers = [module for module in modules if type(module).__module__.startswith("torch.jit.")]
    layers += excluded_layers(modules, exclude_layer, torch.nn.Module)
    return {id(parameter) for layer in layers for parameter in layer.parameters(recurse=False)}
