"""Translates Paddle's optimizers into the workers' terms."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.regularizer import L2Decay

from shardkeep.core.engine import is_sharded_optimizer
from shardkeep.errors import UsageError
from shardkeep.paddle import _internals

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Kind:
    """Describes an optimizer that the workers implement."""

    name: str
    options: Mapping[str, str]  # It maps the workers' names to Paddle's.
    moments: tuple[str, ...] = ()  # These accumulators are in the workers' order.
    powers: tuple[str, ...] = ()  # Paddle counts updates by the powers of these options.


_BETAS = {"beta1": "beta1", "beta2": "beta2", "eps": "epsilon"}
_ADAM = _BETAS | {"amsgrad": "amsgrad"}, ("moment1", "moment2", "moment2_max"), ("beta1", "beta2")
_KINDS = {
    paddle.optimizer.SGD: Kind("sgd", {}),
    paddle.optimizer.Momentum: Kind(
        "sgd", {"momentum": "momentum", "nesterov": "use_nesterov"}, ("velocity",)
    ),
    paddle.optimizer.Adam: Kind("adam", *_ADAM),
    paddle.optimizer.AdamW: Kind("adamw", *_ADAM),
    paddle.optimizer.Adamax: Kind("adamax", _BETAS, ("moment", "inf_norm"), ("beta1",)),
}
_CLIPS = paddle.nn.ClipGradByGlobalNorm, paddle.nn.ClipGradByNorm, paddle.nn.ClipGradByValue


def kind_of(optimizer: Any) -> Kind:
    """Returns the optimizer's kind, or raises if the workers would not reproduce its step."""
    stock = next((stock for stock in _KINDS if isinstance(optimizer, stock)), None)
    methods = _internals.STEP_METHODS
    if stock is None or any(getattr(type(optimizer), m) is not getattr(stock, m) for m in methods):
        raise UsageError(
            f"the optimizer {type(optimizer).__name__} is not supported. Use paddle.optimizer.SGD, "
            "Momentum, Adam, AdamW or Adamax, without fleet.distributed_optimizer."
        )
    if is_sharded_optimizer(optimizer):
        raise UsageError("the optimizer is sharded already. Wrap a model and its optimizer once.")
    for group in groups_of(optimizer):
        clip_of(group)
        options_of(optimizer, _KINDS[stock], group, group["params"])
    return _KINDS[stock]


def groups_of(optimizer: Any) -> list[Group]:
    groups: list[Any] = _internals.parameter_groups_of(optimizer)
    if groups and isinstance(groups[0], dict):
        return groups
    return [{"params": groups, "grad_clip": _internals.option_of(optimizer, "grad_clip")}]


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in groups_of(optimizer) for parameter in group["params"]]


def clip_of(group: Group) -> Any:
    clip = group["grad_clip"]
    if clip is not None and type(clip) not in _CLIPS:
        raise UsageError(
            f"grad_clip is a {type(clip).__name__}, which the workers cannot run. Use "
            "ClipGradByGlobalNorm, ClipGradByNorm or ClipGradByValue."
        )
    return clip


def option_of(optimizer: Any, group: Group, key: str) -> Any:
    return group.get(key, _internals.option_of(optimizer, key))


def count_moments(optimizer: Any, kind: Kind) -> int:
    """Returns the most arrays that a group keeps for each weight, with its present options."""
    optional = {"velocity": "momentum", "moment2_max": "amsgrad"}
    needs = [optional.get(key) for key in kind.moments]
    return max(
        sum(option is None or bool(option_of(optimizer, group, option)) for option in needs)
        for group in groups_of(optimizer)
    )


def options_of(
    optimizer: Any, kind: Kind, group: Group, parameters: Iterable[Any]
) -> list[dict[str, float]]:
    """Returns the options of each of these parameters of a group, as they are now."""
    if option_of(optimizer, group, "rescale_grad") not in (None, 1):
        raise UsageError("rescale_grad is not supported. Scale the loss.")
    common = {ours: float(option_of(optimizer, group, key)) for ours, key in kind.options.items()}
    if kind.name == "adamax":
        common["eps_on_peak"] = 1
    return [common | _own_options(optimizer, kind, group, parameter) for parameter in parameters]


def _own_options(optimizer: Any, kind: Kind, group: Group, parameter: Any) -> dict[str, float]:
    ratio = float((getattr(parameter, "optimize_attr", None) or {}).get("learning_rate", 1))
    regularizer = getattr(parameter, "regularizer", None) or optimizer.regularization
    if regularizer is not None and (type(regularizer) is not L2Decay or kind.name == "adamw"):
        raise UsageError(
            f"{parameter.name} has a regularizer {type(regularizer).__name__}, which the workers "
            f"cannot add to {type(optimizer).__name__}. Add it to the loss."
        )
    decay = option_of(optimizer, group, "regularization_coeff")
    if regularizer:
        decay = _internals.coefficient_of(regularizer)
    if kind.name == "adamw":
        applies_to = _internals.option_of(optimizer, "apply_decay_param_fun")
        decays = applies_to is None or applies_to(parameter.name)
        decay = option_of(optimizer, group, "weight_decay") if decays else 0
        ratio_of = _internals.option_of(optimizer, "lr_ratio")
        ratio *= 1 if ratio_of is None else float(ratio_of(parameter))
    return {"lr": float(optimizer.get_lr()) * ratio, "weight_decay": float(decay or 0)}
