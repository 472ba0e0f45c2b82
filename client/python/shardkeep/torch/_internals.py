"""Holds every private name of PyTorch that the adapter uses. No other module may use one.

A constant in capitals is the name of an attribute or a function. Each entry has a case in
tests/cluster/test_internals.py, which shows what the adapter expects of it.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from shardkeep.core.private import find

# ---- Autograd

backward_pass_id: Callable[[], int] = find("torch._C:_current_graph_task_id")  # It is -1 outside.
current_node = find("torch._C:_current_autograd_node")  # It is None as the outermost pass ends.
at_end_of_backward = find("torch.autograd:Variable._execution_engine.queue_callback")
is_forward_ad_enabled = find("torch._C:_is_fwd_grad_enabled")  # A Function's forward turns it off.
GRADIENT_ALIAS = "_grad"  # This is another name for `.grad`.
top_saved_tensor_hooks = find("torch._C:_autograd._top_saved_tensors_default_hooks")
version_of = attrgetter("_version")  # The version counts a tensor's changes in place.
raw_indices = find("torch:Tensor._indices")  # These two read a sparse tensor without coalescing it.
raw_values = find("torch:Tensor._values")
base_of = attrgetter("_base")  # Only a view has a base.
GRADIENT_HOOKS = "_backward_hooks"  # `Tensor.register_hook` adds to this dict.
ACCUMULATE_HOOKS = "_post_accumulate_grad_hooks"  # These hooks run once `.grad` is set.

# ---- Tensors and their memory

tensor_use_count = find("torch:Tensor._use_count")  # It counts C++ references, such as a graph's.
SWAP_MEMORY = "_swap_data_ptr_"  # This method exchanges two storages' memory. 2.11 lacks it.
swap_tensors = find("torch._C:_swap_tensor_impl")  # It exchanges all but the Python objects.
is_alias_of: Callable[[Any, Any], bool] = find("torch._C:_is_alias_of")
# The public function also imports the compiler's backend, which takes seconds.
set_deterministic = find("torch._C:_set_deterministic_algorithms")
_handle_of = attrgetter("_cdata")
_count_users: Callable[[int], int] = find("torch._C:_storage_Use_Count")
_set_access_error = find("torch._C:_set_storage_data_ptr_access_error_msg")


def storage_use_count(storage: Any) -> int:
    return _count_users(_handle_of(storage))


def forbid_access(storage: Any, message: str) -> None:
    """Makes every access to the storage's memory raise an error with this message."""
    _set_access_error(_handle_of(storage), message)


_rebuild_tensor = find("torch._utils:_rebuild_tensor_v2")


def reduce_as_host_tensor(storage: Any, layout: Any) -> tuple[Any, ...]:
    """Pickles a meta storage as a tensor on the host. `torch.save` writes `storage.cpu()`."""
    typed: Any = find("torch:TypedStorage")(
        wrap_storage=storage, dtype=layout.dtype, _internal=True
    )
    typed._fake_device = "cpu"
    return _rebuild_tensor, (typed, 0, tuple(layout.shape), layout.stride(), False, OrderedDict())


# ---- Tensor subclasses and the dispatcher

make_subclass = find("torch:Tensor._make_subclass")  # It returns an alias of another class.
make_without_memory = find("torch:Tensor._make_wrapper_subclass")
no_torch_function = find("torch._C:_disabled_torch_function_impl")  # It opts a class out.
without_torch_function = find("torch._C:DisableTorchFunctionSubclass")  # It opts a block out.
# Operators that are written in terms of other operators have a kernel for this dispatch key.
composite_key = find("torch._C:DispatchKey.CompositeImplicitAutograd")
has_kernel = find("torch._C:_dispatch_has_kernel_for_dispatch_key")
kernel_caller = attrgetter("_op_dk")  # The caller runs an operator's kernel for a given key.
schema_of = attrgetter("_schema")  # The schema says which arguments an operator writes to.
to_copy = find("torch:ops.aten._to_copy.default")  # `Tensor.to` dispatches to this operator.
conjugate_view = find("torch:ops.aten._conj.default")
tree_leaves = find("torch.utils._pytree:tree_leaves")
tree_map_only = find("torch.utils._pytree:tree_map_only")

# ---- Clipping, scaling and optimizers

FOREACH = "_foreach_"  # The operators that take lists of tensors have this prefix.
foreach_norm = find("torch:_foreach_norm")
foreach_multiply = find("torch:_foreach_mul_")
# Clipping uses those operators only for gradients of the classes in this list.
foreach_types = find("torch.utils._foreach_utils:_foreach_supported_types")
TOTAL_NORM = "torch.nn.utils.clip_grad:_get_total_norm"  # `clip_grad_norm_` gets its norm here.
UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"  # `GradScaler.unscale_` runs this operator.
STEP_UNSCALES = "_step_supports_amp_scaling"  # If it is set, GradScaler leaves unscaling to `step`.
STEP_RUNS_HOOKS = "hooked"  # It marks a class's `step` as a wrapper that runs the hooks.
STEP_WAS_CALLED = "_opt_called"  # A scheduler warns if its optimizer lacks this flag.
STEP_SETS_FLAG = "_wrapped_by_lr_sched"  # This tells schedulers that `step` sets that flag.
schedulers_in = attrgetter("_schedulers")  # It takes a SequentialLR or a ChainedScheduler.

# ---- Data loaders

_ITERATOR_CLASS = "torch.utils.data.dataloader:_BaseDataLoaderIter"
NEXT_BATCH = f"{_ITERATOR_CLASS}.__next__"  # Every batch comes by it.
NEXT_INDICES = f"{_ITERATOR_CLASS}._next_index"  # An iterator reads its sampler only by this.
LOADER_ITERATOR = "_iterator"  # A loader with persistent workers keeps its iterator here.
# It takes a loader's iterator. The last value counts the batches of the present pass.
progress_of = attrgetter("_dataset", "_index_sampler", "_num_workers", "_num_yielded")

# ---- Modules and the compiler

members_of = attrgetter("_parameters", "_modules")  # These dicts hold a module's direct members.
buffers_of = attrgetter("_buffers")  # This dict has None for a buffer that is unset.
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")  # The state dict leaves these out.
EXTRA_STATE = "_extra_state"  # The state dict has the result of `get_extra_state` under this key.
NormBase = find("torch.nn.modules.batchnorm:_NormBase")  # BatchNorm and InstanceNorm extend it.
CompiledModule = find("torch._dynamo:OptimizedModule")  # `torch.compile(module)` returns one.
SET_UP_COMPILED = "torch._dynamo:OptimizedModule._initialize"  # It sets that module's `forward`.
COMPILED_CALL = "_compiled_call_impl"  # `module.compile()` puts the compiled callable here.
USED_BY_COMPILER = "_dynamo_static_input_type"  # The compiler sets it on the parameters it reads.
_innermost_backend = find("torch._dynamo.eval_frame:innermost_backend")
_frames = find("torch._dynamo:eval_frame")


def backend_of_full_graph(compiled: Any) -> str | None:
    """Returns the backend's name, if `torch.compile` has made the function with `fullgraph`."""
    closure = inspect.getclosurevars(compiled).nonlocals if inspect.isfunction(compiled) else {}
    if not getattr(context := closure.get("self"), "fullgraph", False):
        return None
    return getattr(_innermost_backend(context.callback), "compiler_name", None)  # type: ignore[union-attr]


def compiler_stance() -> str:
    """Returns what `torch.compiler.set_stance` was last given."""
    return str(_frames._stance.stance)


# ---- Distributed

DDP_IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"  # DDP reads this attribute of a model.
default_store = find("torch.distributed.distributed_c10d:_get_default_store")
# This sets the default group's timeout. 2.11 has only the private name.
_TIMEOUT_SETTERS = (
    "torch.distributed:set_timeout",
    "torch.distributed.distributed_c10d:_set_pg_timeout",
)
set_group_timeout = find(*_TIMEOUT_SETTERS)
# A pipeline stage runs each micro-batch's backward pass through this method.
STAGE_BACKWARD = "torch.distributed.pipelining.stage:_PipelineStageBase.backward_maybe_with_nosync"
LOCAL_TENSOR = "_local_tensor"  # A DTensor keeps this rank's piece here.
DTENSOR_SPEC = "_spec"  # A DTensor keeps its mesh, placements, shape and dtype here.


def make_dtensor(local: Any, mesh: Any, placements: Any, shape: Any, strides: Any) -> Any:
    """Wraps `local` itself, whereas `DTensor.from_local` would wrap a view of it."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, tuple(placements), TensorMeta(shape, strides, local.dtype))
    return DTensor(local, spec, requires_grad=False)
