"""Holds every private name of Paddle that the adapter uses. No other module may use one.

A constant in capitals is the name of an attribute or a function. Each entry has a case in
tests/cluster/test_internals.py, which shows what the adapter expects of it.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import paddle

from shardkeep.core.private import find

# ---- Tensors and autograd

Parameter = find("paddle.base.framework:EagerParamBase")  # All parameters are of this class.
has_memory = find("paddle:Tensor._is_initialized")
free_memory = find("paddle.base.core:DenseTensor._clear")  # It takes `tensor.get_tensor()`.
share_memory = find("paddle:Tensor._share_buffer_to")  # The second tensor becomes an alias.
take_contents = find("paddle:Tensor._set_impl")  # The first tensor becomes the second, in place.
local_piece = find("paddle:Tensor._local_value")  # It returns this rank's piece.
GRADIENT, GRADIENT_VALUE = "_grad_ivar", "_grad_value"  # Paddle reads `.grad` by these methods.
gradient_of = find(f"paddle:Tensor.{GRADIENT}")
ADD_GRADIENT_HOOK = "_register_backward_hook"  # Its hook runs once a parameter's `.grad` is set.
at_end_of_backward = find("paddle.base.core:eager._add_backward_final_hook")
GeneratorState = find("paddle.base.core:GeneratorState")  # `get_rng_state` returns a list of these.
cpu_generator = find("paddle.base.core:default_cpu_generator")
global_store = find("paddle.base.core:create_or_get_global_tcp_store")

# ---- Layers

PARAMETERS = "_parameters"  # `layer.weight` is looked up in this dict.
parameters_of = attrgetter(PARAMETERS)
sublayers_of = attrgetter("_sub_layers")
buffers_of = attrgetter("_buffers")
unsaved_buffers_of = attrgetter("_non_persistable_buffer_names_set")
has_sparse_gradients = attrgetter("_sparse")  # It takes an Embedding.
RNN_WEIGHTS = "_all_weights"  # A recurrent layer reads its parameters from this list.
# A norm keeps its running statistics in these parameters. The values are PyTorch's names.
STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}

# ---- Data loaders

# Every batch comes by one of these two methods.
NEXT_BATCH = (
    "paddle.io.dataloader.dataloader_iter:_DataLoaderIterSingleProcess.__next__",
    "paddle.io.dataloader.dataloader_iter:_DataLoaderIterMultiProcess.__next__",
)
PERSISTENT_WORKERS = "_persistent_workers"  # A loader keeps that argument here.

# ---- Optimizers and GradScaler

STEP_METHODS = "step", "_apply_optimize", "_append_optimize_op"  # They define the update rule.
# The step of every optimizer goes through one of these.
UPDATES = f"paddle.optimizer:Optimizer.{STEP_METHODS[1]}", "paddle.optimizer:LBFGS.step"
parameter_groups_of = attrgetter("_param_groups")  # The list holds dicts, or else parameters.
learning_rate_of = attrgetter("_learning_rate")  # It is a number or a scheduler.
coefficient_of = attrgetter("_coeff")  # It takes an L2Decay.
UNSCALE = "paddle.amp.grad_scaler:AmpScaler._unscale"  # Every use of a GradScaler goes through it.


def option_of(optimizer: Any, name: str) -> Any:
    """Returns an argument of the optimizer's constructor, or None if it has no such argument."""
    return getattr(optimizer, f"_{name}", None)


def has_overflowed(optimizer: Any) -> bool:
    """Returns whether a GradScaler has told the optimizer to skip this step."""
    return bool(optimizer._get_auxiliary_var("found_inf"))


def drop_state(optimizer: Any) -> None:
    """Frees the moments and the master weights that the optimizer holds itself."""
    optimizer._accumulators.clear()
    optimizer._accumulators_holder, optimizer._master_weights = {}, {}


def unscale_with(unscale: Callable[[float], bool], scaler: Any, optimizer: Any) -> bool:
    """Calls `unscale(factor)` in the scaler's place. Returns False if no unscaling is due."""
    stages = paddle.amp.grad_scaler.OptimizerState
    state = scaler._optimizer_states[id(optimizer)] if scaler._enable else {}
    if due := state.get("state") is stages.INIT:
        scaler._found_inf = paddle.to_tensor([unscale(1 / scaler._scale.item())])
        state["state"] = stages.UNSCALED
    return due
