"""Turns the arguments of `group_sharded_parallel` into the workers' description of the model."""

from collections.abc import Mapping
from typing import Any

import torch

from shardkeep.core.options import Options
from shardkeep.torch._runtime.dtypes import check_dtype
from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._spec.optimizers import count_moments, kind_of


class Description:
    """Checks the arguments, which are given by name. Only a model on a mesh needs a job for it."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.options = options = Options.from_call(arguments)
        self.kind = kind_of(options.optimizer)
        check_dtype("param_dtype", arguments["param_dtype"])
        manifest = Manifest(options.model, options.optimizer, arguments["param_dtype"])
        self.manifest = manifest
        modules = list(options.model.modules())
        whole = [module for module in modules if type(module).__module__.startswith("torch.jit.")]
        whole += options.excluded_layers(modules, torch.nn.Module)
        # These are the indices of the parameters that no rank holds whole.
        self.sharded = options.choose_sharded(piece.numel() for piece in manifest.pieces)
        self.sharded -= {manifest.indices.get(id(p)) for m in whole for p in m.parameters(False)}
        dtype = check_dtype("reduce_dtype", arguments["reduce_dtype"])
        moments = count_moments(options.optimizer, self.kind)
        self.spec = options.spec(manifest.specs(self.sharded), dtype, moments)
