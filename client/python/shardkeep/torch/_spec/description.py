"""Turns the arguments of `group_sharded_parallel` into the workers' description of the model."""

from collections.abc import Callable, Sequence

import torch

from shardkeep.core.options import Options
from shardkeep.torch._optimizers.probing import state_sizes
from shardkeep.torch._runtime.dtypes import DTYPES, check_dtype
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import (
    Kind,
    Method,
    check_optimizer,
    choose_methods,
    count_moments,
)


class Description:
    """Checks the arguments. Only a model on a mesh needs a job for that."""

    def __init__(
        self,
        options: Options,
        dtypes: tuple[torch.dtype | None, torch.dtype | None],
        device: Callable[[Manifest], torch.device],
        earlier: tuple[Manifest, Sequence[Method]] | None = None,
    ) -> None:
        """`dtypes` are `param_dtype` and `reduce_dtype`. Optimizers are tried on `device`.

        For a model that has changed, `earlier` has its last manifest and its optimizers' methods.
        """
        self.options, self.dtypes = options, dtypes
        optimizers = options.optimizers
        for optimizer in () if earlier else optimizers:
            check_optimizer(optimizer)
        check_dtype("param_dtype", dtypes[0])
        self.manifest = manifest = Manifest(
            options.model, optimizers, dtypes[0], earlier and earlier[0]
        )
        self.methods = (
            list(earlier[1]) if earlier else choose_methods(optimizers, lambda: device(manifest))
        )
        moments = 0
        for optimizer, method in zip(optimizers, self.methods, strict=True):
            if isinstance(method, Kind):
                moments = max(moments, count_moments(optimizer, method))
            else:
                manifest.add_states(
                    optimizer, state_sizes(method, device(manifest)), earlier and earlier[0]
                )

        modules = list(options.model.modules())
        whole = [module for module in modules if type(module).__module__.startswith("torch.jit.")]
        whole += options.excluded_layers(modules, torch.nn.Module, strict=earlier is None)
        # These are the indices of the parameters that no rank holds whole.
        self.sharded = options.choose_sharded(piece.numel() for piece in manifest.pieces)
        self.sharded -= {manifest.indices.get(id(p)) for m in whole for p in m.parameters(False)}
        # A quantised parameter with a class of its own is read by kernels that need its memory.
        self.sharded -= {
            index
            for index, p in enumerate(manifest.parameters)
            if p.dtype not in DTYPES and getattr(p, "_plain", type(p)) is not torch.nn.Parameter
        }
        dtype = check_dtype("reduce_dtype", dtypes[1])
        self.spec = options.spec(manifest.specs(self.sharded), dtype, moments)
