"""Turns the arguments of `group_sharded_parallel` into the workers' description of the model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from shardkeep.core.options import Options
from shardkeep.torch._optimizers.probing import state_sizes
from shardkeep.torch._runtime.dtypes import DTYPES, check_dtype
from shardkeep.torch._spec.joint import name_of
from shardkeep.torch._spec.manifest import Manifest, check_modules, parameters_to_cast
from shardkeep.torch._spec.optimizers import (
    Kind,
    Method,
    check_optimizer,
    choose_methods,
    count_moments,
    parameters_of,
)


@dataclass(frozen=True)
class Earlier:
    """Holds what is known of a model that has changed, or of the models that are being joined."""

    manifests: Sequence[Manifest]
    methods: Sequence[Method]  # These are the optimizers'.


class Description:
    """Checks the arguments. Only a model on a mesh needs a job for that."""

    def __init__(
        self,
        options: Options,
        device: Callable[[Manifest], torch.device],
        earlier: Earlier | None = None,
    ) -> None:
        """Optimizers are tried on `device`."""
        self.options = options
        optimizers, members = options.optimizers, options.members or [options]
        manifests = earlier.manifests if earlier else ()
        for optimizer in () if earlier else optimizers:
            check_optimizer(optimizer)
        check_dtype("param_dtype", options.param_dtype)
        check_modules(options.model)
        cast = {key for own in members for key in parameters_to_cast(own.model, own.param_dtype)}
        self.manifest = manifest = Manifest(
            options.model, optimizers, options.param_dtype, cast, manifests
        )
        self.methods = list(
            earlier.methods if earlier else choose_methods(optimizers, lambda: device(manifest))
        )
        moments = 0
        for optimizer, method in zip(optimizers, self.methods, strict=True):
            if isinstance(method, Kind):
                moments = max(moments, count_moments(optimizer, method))
            else:
                manifest.add_states(optimizer, state_sizes(method, device(manifest)), manifests)
        # These are the indices of the parameters that no rank holds whole.
        self.sharded = {i for own in members for i in self._sharded_by(own, strict=not earlier)}
        dtype = check_dtype("reduce_dtype", options.reduce_dtype)
        named = replace(options, name=name_of(options))
        self.spec = named.spec(manifest.specs(self.sharded), dtype, moments)

    def _sharded_by(self, options: Options, strict: bool) -> set[int]:
        manifest, modules = self.manifest, list(options.model.modules())
        whole = [module for module in modules if type(module).__module__.startswith("torch.jit.")]
        whole += options.excluded_layers(modules, torch.nn.Module, strict)
        optimized = [p for optimizer in options.optimizers for p in parameters_of(optimizer)]
        own = {manifest.indices.get(id(p)) for p in [*options.model.parameters(), *optimized]}
        own -= {manifest.indices.get(id(p)) for module in whole for p in module.parameters(False)}
        large = options.choose_sharded(piece.numel() for piece in manifest.pieces)
        return {i for i in large if i in own and not _needs_its_memory(manifest.parameters[i])}


def _needs_its_memory(parameter: torch.Tensor) -> bool:
    """A quantised parameter with a class of its own is read by kernels that do."""
    kind = getattr(parameter, "_plain", type(parameter))
    return parameter.dtype not in DTYPES and kind is not torch.nn.Parameter
