"""Avoids a third copy of a tied embedding's gradient, which would set a step's peak memory.

Autograd holds the output layer's gradient until the embedding's comes, and adds the two into fresh
memory, because the first is a transposed view. A plain alias of it can be added to in place.
"""

from typing import Any

import torch
from torch import nn

from shardkeep.torch._spec.manifest import Manifest
from shardkeep.torch._stage3.parameter import Sharded


def _without_base(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    (gradient,) = gradients
    plain = type(gradient) is torch.Tensor and not gradient.requires_grad
    return (gradient.data,) if plain else None


def _after_forward(module: nn.Module, args: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not isinstance(module.weight, Sharded):
        return
    node = output.grad_fn
    for _ in range(3):  # Skip a reshape, and the product whose last input is the weight.
        node = node.next_functions[-1][0] if node is not None and node.next_functions else None
        if node is not None and node.name() == "TBackward0":
            node.register_hook(_without_base)
            return


def add_tied_gradients_in_place(model: nn.Module, manifest: Manifest) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and isinstance(module.weight, Sharded):
            index = manifest.indices.get(id(module.weight))
            if index is not None and len(manifest.all_names[index]) > 1:
                module.register_forward_hook(_after_forward, prepend=True)
