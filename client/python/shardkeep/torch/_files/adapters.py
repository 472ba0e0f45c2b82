"""Initialises peft's adapters, which a model's own `init_fn` would take for ordinary layers."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from shardkeep.errors import UsageError


def adapter_parameters(model: nn.Module) -> Iterator[tuple[Any, str, nn.Parameter]]:
    """Yields each parameter of an adapter, with its layer and the adapter's name."""
    library = sys.modules.get("peft.tuners.tuners_utils")
    for layer in model.modules() if library else ():
        if library is not None and isinstance(layer, library.BaseTunerLayer):
            own: Any = layer
            for name, parameter in own.named_parameters():
                kind, adapter = f"{name}.".split(".")[:2]
                if kind in own.adapter_layer_names:
                    yield layer, adapter, parameter


def initialiser_of(model: nn.Module, layer: Any, adapter: str) -> Callable[[], object]:
    configs = (vars(module).get("peft_config", {}) for module in model.modules())
    config = next((own[adapter] for own in configs if adapter in own), None)
    how = getattr(config, "init_lora_weights", None)
    if how not in (True, "gaussian") or getattr(config, "use_dora", False):
        raise UsageError(
            f'the adapter "{adapter}" is on the meta device, where only plain LoRA can start. '
            "Load the base model, and add the adapter, before wrapping."
        )
    return lambda: layer.reset_lora_parameters(adapter, how)
