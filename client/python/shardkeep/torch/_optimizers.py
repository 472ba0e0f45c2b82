"""Translates PyTorch's optimizers into the workers' terms."""

import inspect
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from shardkeep import _native
from shardkeep.errors import UsageError

_SUPPORTED = "Use torch.optim.SGD, Adam or AdamW."
_SGD_OPTIONS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_ADAM_OPTIONS = ("lr", "eps", "weight_decay", "amsgrad", "maximize")


def check_optimizer(optimizer: Any) -> None:
    """Refuses an optimizer whose step the workers would not reproduce."""
    kind = type(optimizer)
    if not isinstance(optimizer, torch.optim.SGD | torch.optim.Adam):
        raise UsageError(f"the optimizer {kind.__name__} is not supported. {_SUPPORTED}")
    if isinstance(optimizer.state, ShardedState):
        raise UsageError("the optimizer is sharded already. Wrap a model and its optimizer once.")
    # A scheduler wraps the instance's step, only to note that it was called.
    stock = torch.optim.SGD if isinstance(optimizer, torch.optim.SGD) else torch.optim.Adam
    if inspect.unwrap(optimizer.step) is not inspect.unwrap(stock.step):
        raise UsageError(
            f"{kind.__name__} has a step() of its own, which the workers cannot run. {_SUPPORTED}"
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise UsageError("a differentiable optimizer is not supported. Leave that option out.")
    if any(optimizer.state.values()):
        raise UsageError(
            "the optimizer has state, which this release cannot take over. Wrap it before its "
            "first step, and load no state into it."
        )


def read_groups(
    optimizer: torch.optim.Optimizer, indices: Mapping[int, int]
) -> list[_native.ParameterGroup]:
    """Returns the groups with their options as they are now. `indices` is by `id` of parameter."""
    groups = []
    for group in optimizer.param_groups:
        if isinstance(optimizer, torch.optim.SGD):
            name = "sgd"
            options = {key: float(group[key]) for key in _SGD_OPTIONS}
        else:
            name = "adamw" if group["decoupled_weight_decay"] else "adam"
            options = {key: float(group[key]) for key in _ADAM_OPTIONS}
            options["beta1"], options["beta2"] = map(float, group["betas"])
        groups.append(_native.ParameterGroup(name, options, indices_of(group["params"], indices)))
    return groups


def indices_of(parameters: list[torch.Tensor], indices: Mapping[int, int]) -> list[int]:
    """Returns the parameters' places in the manifest."""
    try:
        return [indices[id(parameter)] for parameter in parameters]
    except KeyError:
        raise UsageError(
            "the optimizer has a parameter that the model lacked when it was wrapped. Create all "
            "parameters before wrapping; they may be frozen, and join the optimizer later."
        ) from None


def refuse_state_access(*_: Any) -> NoReturn:
    """Raises, in place of handing out or taking state that is not the real one."""
    raise UsageError(
        "the optimizer's state is in the workers, and this release cannot read, save or replace "
        "it. model.state_dict() gives the weights."
    )


class ShardedState(dict[Any, Any]):
    """`optimizer.state` of a sharded optimizer: it holds nothing, and says so when asked."""

    __contains__ = __delitem__ = __getitem__ = __iter__ = __len__ = refuse_state_access
    __reduce_ex__ = __setitem__ = clear = copy = get = items = keys = refuse_state_access
    pop = popitem = setdefault = values = refuse_state_access
    update = refuse_state_access  # type: ignore[assignment]
