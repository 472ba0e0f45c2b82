"""Shows what the adapter expects of each of PyTorch's private names."""

import tests.support.warm  # noqa: F401

# isort: split
import datetime
import functools
import inspect
import io
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardkeep.core.private import find
from shardkeep.torch import _internals as private
from tests.support.internals import run_cases

aten = torch.ops.aten


def leaf():
    return torch.ones(2, requires_grad=True)


def within_backward(function):
    results, tensor = [], leaf()
    tensor.register_hook(lambda _: results.append(function()))
    tensor.sum().backward()
    return results[0]


class Recorder(torch.Tensor):
    """Has no memory, and raises the operator that reaches it."""

    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise LookupError(func)


def operator_of(function, kind=Recorder):
    with pytest.raises(LookupError) as raised:
        function(private.make_without_memory(kind, (2,), dtype=torch.float32, device="cpu"))
    return raised.value.args[0]


def with_gradient(gradient):
    parameter = leaf()
    parameter.grad = gradient
    return parameter


class Overriding(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "overridden"


@functools.cache
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return dist.device_mesh.DeviceMesh("cpu", [0])


def dtensor(dtype=torch.float32):
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(torch.ones(2, dtype=dtype), mesh(), [Shard(0)])


# ---- Autograd


def backward_pass_id():
    first, second = (within_backward(private.backward_pass_id) for _ in range(2))
    assert private.backward_pass_id() == -1
    assert len({first, second, -1}) == 3


def current_node():
    nodes, weight = [], leaf()

    def note():
        nodes.append(private.current_node())

    weight.register_hook(lambda _: private.at_end_of_backward(note))
    weight.sum().backward()
    checkpoint(lambda x: x * weight, leaf(), use_reentrant=True).sum().backward()
    assert [node is None for node in nodes] == [True, False]


def GRADIENT_ALIAS():
    weight = leaf()
    setattr(weight, private.GRADIENT_ALIAS, gradient := torch.ones_like(weight))
    assert weight.grad is gradient is getattr(weight, private.GRADIENT_ALIAS)


def top_saved_tensor_hooks():
    assert private.top_saved_tensor_hooks(False) is None
    with torch.autograd.graph.save_on_cpu():
        assert private.top_saved_tensor_hooks(False) is not None


def at_end_of_backward():
    calls = []
    assert (
        within_backward(lambda: private.at_end_of_backward(lambda: calls.append(1)) or [*calls])
        == []
    )
    assert calls == [1]


def is_forward_ad_enabled():
    seen = []
    checkpoint(
        lambda x: seen.append(private.is_forward_ad_enabled()) or x * 2, leaf(), use_reentrant=True
    )
    with torch.no_grad():
        assert (seen, private.is_forward_ad_enabled()) == ([False], True)


def version_of():
    assert (private.version_of(torch.ones(2)), private.version_of(torch.ones(2).mul_(2))) == (0, 1)


def uncoalesced():
    return torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)


def raw_indices():
    assert private.raw_indices(uncoalesced()).tolist() == [[1, 1]]


def raw_values():
    assert private.raw_values(uncoalesced()).tolist() == [2, 3]


def base_of():
    tensor = torch.ones(2)
    assert private.base_of(tensor) is None
    assert private.base_of(tensor[1:]) is tensor


def hooks_can_move(attribute, register):
    first, second, hook = leaf(), leaf(), mock.Mock(return_value=None)
    assert not getattr(first, attribute)
    register(first, hook)
    assert list(getattr(first, attribute).values()) == [hook]
    setattr(second, attribute, getattr(first, attribute))
    second.sum().backward()
    hook.assert_called_once()


def GRADIENT_HOOKS():
    hooks_can_move(private.GRADIENT_HOOKS, torch.Tensor.register_hook)


def ACCUMULATE_HOOKS():
    hooks_can_move(private.ACCUMULATE_HOOKS, torch.Tensor.register_post_accumulate_grad_hook)


# ---- Tensors and their memory


def tensor_use_count():
    tensor = leaf()
    assert private.tensor_use_count(tensor) == 1
    _accumulator = torch.autograd.graph.get_gradient_edge(tensor).node
    assert private.tensor_use_count(tensor) == 2


def SWAP_MEMORY():
    if torch.__version__ < "2.12":  # The adapter then refuses to resize a job.
        return
    first, second = torch.zeros(2), torch.ones(2)
    alias = first[1:]
    getattr(first.untyped_storage(), private.SWAP_MEMORY)(second.untyped_storage())
    assert (alias.tolist(), second.tolist()) == ([1], [0, 0])


def swap_tensors():
    first, second = nn.Parameter(torch.zeros(2)), torch.ones(3, dtype=torch.int8)
    private.swap_tensors(first, second)
    assert (type(first), first.dtype, first.tolist()) == (nn.Parameter, torch.int8, [1, 1, 1])


def is_alias_of():
    tensor = torch.ones(2)
    assert private.is_alias_of(tensor[1:], tensor)
    assert not private.is_alias_of(tensor.clone(), tensor)


def set_deterministic():
    private.set_deterministic(True, warn_only=True)
    try:
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.empty(2).isnan().all()
    finally:
        private.set_deterministic(False, warn_only=False)


def storage_use_count():
    tensor = torch.ones(2)
    assert private.storage_use_count(tensor.untyped_storage()) == 2
    _alias = tensor.detach()
    assert private.storage_use_count(tensor.untyped_storage()) == 3


def forbid_access():
    tensor = torch.ones(2)
    private.forbid_access(tensor.untyped_storage(), "our message")
    with pytest.raises(RuntimeError, match="our message"):
        tensor.sum()


def reduce_as_host_tensor():
    values = torch.arange(6.0).view(2, 3)

    class Storage(torch.UntypedStorage):
        def cpu(self):
            return values.untyped_storage()

    class Lazy:
        def __reduce__(self):
            return private.reduce_as_host_tensor(Storage(values.nbytes, device="meta"), values)

    torch.save(Lazy(), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).equal(values)


# ---- Tensor subclasses and the dispatcher


def make_subclass():
    values = torch.ones(2)
    made = private.make_subclass(nn.Parameter, values, True)
    assert (type(made), made.requires_grad) == (nn.Parameter, True)
    assert made.data_ptr() == values.data_ptr()


def make_without_memory():
    made = private.make_without_memory(Recorder, (2, 3), (1, 2), 4, dtype=torch.half, device="cpu")
    assert (made.shape, made.stride(), made.storage_offset()) == ((2, 3), (1, 2), 4)
    assert operator_of(torch.neg) is aten.neg.default


def no_torch_function():
    kind = type("OptedOut", (Overriding,), {"__torch_function__": private.no_torch_function})
    assert type(torch.neg(torch.ones(2).as_subclass(kind))) is torch.Tensor
    assert nn.Parameter.__torch_function__ is private.no_torch_function


def without_torch_function():
    tensor = torch.ones(2).as_subclass(Overriding)
    with private.without_torch_function():
        assert torch.neg(tensor).tolist() == [-1, -1]
    assert torch.neg(tensor) == "overridden"


def has_kernel():
    assert private.has_kernel(aten.reshape.default.name(), private.composite_key)
    assert not private.has_kernel(aten.mm.default.name(), private.composite_key)


def composite_key():
    assert private.composite_key.name == "CompositeImplicitAutograd"


def kernel_caller():
    reshape = private.kernel_caller(aten.reshape.default)
    assert reshape(private.composite_key, torch.ones(2), [1, 2]).shape == (1, 2)


def schema_of():
    target, other, _ = private.schema_of(aten.add_.Tensor).arguments
    assert (target.name, target.alias_info.is_write, other.alias_info) == ("self", True, None)


def to_copy():
    assert operator_of(lambda tensor: tensor.to(torch.half)) is private.to_copy


def conjugate_view():
    assert private.conjugate_view.is_view
    assert private.conjugate_view(torch.ones(2, dtype=torch.complex64)).is_conj()


def tree_leaves():
    assert private.tree_leaves([1, {"a": (2, 3)}]) == [1, 2, 3]


def tree_map_only():
    assert private.tree_map_only(int, str, {"a": (1, 2.0)}) == {"a": ("1", 2.0)}


# ---- Clipping, scaling and optimizers


def FOREACH():
    operator = operator_of(lambda tensor: private.foreach_multiply([tensor], 2.0))
    assert operator.overloadpacket.__name__ == f"{private.FOREACH}mul_"


def foreach_norm():
    (norm,) = private.foreach_norm([torch.tensor([3.0, 4.0])], 2, dtype=torch.float64)
    assert (norm.item(), norm.dtype) == (5, torch.float64)


def foreach_multiply():
    private.foreach_multiply([tensor := torch.ones(2)], 3.0)
    assert tensor.tolist() == [3, 3]


def foreach_types():
    private.foreach_types.append(kind := type("Listed", (Recorder,), {}))
    operator = operator_of(lambda g: nn.utils.clip_grad_norm_([with_gradient(g)], 1), kind)
    assert operator.overloadpacket.__name__ == f"{private.FOREACH}norm"


def TOTAL_NORM():
    parameter = with_gradient(torch.ones(2))
    with mock.patch(private.TOTAL_NORM.replace(":", "."), return_value=torch.tensor(7.0)) as norm:
        assert nn.utils.clip_grad_norm_([parameter], 1) == 7
        assert nn.utils.get_total_norm([torch.ones(1)]) == 1
    assert norm.call_args.args[:2] == ([parameter.grad], 2)


def scaler():
    made = torch.amp.GradScaler("cpu", init_scale=4)
    made.scale(torch.ones(1))
    return made


def UNSCALE():
    operator = operator_of(lambda g: scaler().unscale_(torch.optim.SGD([with_gradient(g)])))
    assert operator.overloadpacket.__name__ == private.UNSCALE


def STEP_UNSCALES():
    optimizer = torch.optim.Adam([parameter := with_gradient(torch.ones(2))], fused=True)
    assert getattr(optimizer, private.STEP_UNSCALES)
    setattr(optimizer, private.STEP_UNSCALES, False)
    optimizer.step = lambda: parameter.grad.tolist()
    assert scaler().step(optimizer) == [0.25, 0.25]


def STEP_WAS_CALLED():
    scheduler = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([leaf()]), 1)
    setattr(scheduler.optimizer, private.STEP_WAS_CALLED, True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


def STEP_SETS_FLAG():
    optimizer = torch.optim.SGD([leaf()])
    optimizer.step = step = lambda: None
    setattr(step, private.STEP_SETS_FLAG, True)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizer.step is step


def STEP_RUNS_HOOKS():
    optimizer, calls = torch.optim.NAdam([leaf()]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(True))
    assert getattr(torch.optim.NAdam.step, private.STEP_RUNS_HOOKS)
    torch.optim.NAdam.step.__wrapped__(optimizer)
    assert not calls


def members_of():
    module = nn.Sequential(layer := nn.Linear(1, 1, bias=False))
    assert private.members_of(module) == ({}, {"0": layer})
    assert private.members_of(layer)[0]["weight"] is layer.weight


def schedulers_in():
    optimizer, kinds = torch.optim.SGD([leaf()]), torch.optim.lr_scheduler
    parts = [kinds.ConstantLR(optimizer), kinds.ExponentialLR(optimizer, 0.5)]
    for whole in (kinds.SequentialLR(optimizer, parts, [1]), kinds.ChainedScheduler(parts)):
        assert list(private.schedulers_in(whole)) == parts


# ---- Data loaders


def NEXT_BATCH():
    for workers in (0, 1):
        iterator = iter(torch.utils.data.DataLoader(range(2), num_workers=workers))
        assert type(iterator).__next__ is find(private.NEXT_BATCH)


def NEXT_INDICES():
    stock, asked = find(private.NEXT_INDICES), []

    def noting(iterator):
        asked.append(stock(iterator))
        return asked[-1]

    for workers in (0, 1):
        with mock.patch(private.NEXT_INDICES.replace(":", "."), noting):
            list(torch.utils.data.DataLoader(range(4), 2, num_workers=workers))
    assert asked == [[0, 1], [2, 3]] * 2


def LOADER_ITERATOR():
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
    assert vars(loader)[private.LOADER_ITERATOR] is None
    assert iter(loader) is vars(loader)[private.LOADER_ITERATOR]


def progress_of():
    loader = torch.utils.data.DataLoader(range(6), 2, num_workers=1, persistent_workers=True)
    for _ in range(2):
        next(iterator := iter(loader))
        assert private.progress_of(iterator) == (range(6), loader.batch_sampler, 1, 1)


# ---- Modules and the compiler


def EXTRA_STATE():
    module = type("Extra", (nn.Module,), {"get_extra_state": lambda _: 1})()
    assert module.state_dict() == {private.EXTRA_STATE: 1}


def buffers_of():
    module = nn.Module()
    module.register_buffer("unset", None)
    assert private.buffers_of(module) == {"unset": None}
    private.buffers_of(module)["unset"] = tensor = torch.ones(2)
    assert module.unset is tensor


def unsaved_buffers_of():
    module = nn.BatchNorm1d(2)
    module.register_buffer("cache", torch.ones(2), persistent=False)
    assert private.unsaved_buffers_of(module) == {"cache"}


def NormBase():
    norms = nn.BatchNorm2d, nn.InstanceNorm1d, nn.LayerNorm
    assert [issubclass(norm, private.NormBase) for norm in norms] == [True, True, False]


def CompiledModule():
    compiled = torch.compile(nn.Linear(2, 2), backend="eager")
    assert isinstance(compiled, private.CompiledModule)
    assert "forward" in vars(compiled)


def SET_UP_COMPILED():
    module = torch.compile(nn.Identity(), backend="eager")
    del module.forward
    find(private.SET_UP_COMPILED)(module)
    assert "forward" in vars(module)


def backend_of_full_graph():
    for whole, expected in ((True, "aot_eager"), (False, None)):
        module = torch.compile(nn.Identity(), backend="aot_eager", fullgraph=whole)
        assert private.backend_of_full_graph(module.forward) == expected
    assert private.backend_of_full_graph(torch.compile(torch.sin, fullgraph=True)) == "inductor"


def compiler_stance():
    assert private.compiler_stance() == "default"
    with torch.compiler.set_stance("force_eager"):
        assert private.compiler_stance() == "force_eager"


def COMPILED_CALL():
    module = nn.Identity()
    module.compile(backend="eager")
    assert callable(vars(module)[private.COMPILED_CALL])
    vars(module)[private.COMPILED_CALL] = lambda: "replaced"
    assert module() == "replaced"


def USED_BY_COMPILER():
    module = nn.Linear(2, 2)
    assert private.USED_BY_COMPILER not in vars(module.weight)
    torch.compile(module, backend="eager")(torch.ones(2))
    assert private.USED_BY_COMPILER in vars(module.weight)


# ---- Distributed


def DDP_IGNORE_LIST():
    mesh()
    setattr(module := nn.Linear(2, 2), private.DDP_IGNORE_LIST, ["bias"])
    assert nn.parallel.DistributedDataParallel(module).parameters_to_ignore == {"bias"}


def default_store():
    mesh()
    private.default_store().set("key", "value")
    assert private.default_store().get("key") == b"value"


def set_group_timeout():
    mesh()
    private.set_group_timeout(timeout := datetime.timedelta(seconds=77))
    assert dist.group.WORLD._get_backend(torch.device("cpu")).options._timeout == timeout


def STAGE_BACKWARD():
    from torch.distributed.pipelining import PipelineStage

    method = find(private.STAGE_BACKWARD)
    assert getattr(PipelineStage, method.__name__) is method
    names = ["self", "backward_type", "bwd_kwargs", "last_backward"]
    assert list(inspect.signature(method).parameters) == names
    assert method.__name__ in inspect.getsource(PipelineStage.backward_one_chunk)


def LOCAL_TENSOR():
    setattr(tensor := dtensor(), private.LOCAL_TENSOR, torch.zeros(2))
    assert tensor.to_local().tolist() == [0, 0]


def DTENSOR_SPEC():
    tensor = dtensor(torch.half)
    spec = getattr(tensor, private.DTENSOR_SPEC)
    assert (spec.mesh, spec.placements) == (tensor.device_mesh, tensor.placements)
    assert spec.tensor_meta.dtype == torch.half


def make_dtensor():
    local = torch.ones(2)
    made = private.make_dtensor(local, mesh(), dtensor().placements, local.shape, local.stride())
    assert getattr(made, private.LOCAL_TENSOR) is local
    assert (made * 2).full_tensor().tolist() == [2, 2]


if __name__ == "__main__":
    run_cases(globals(), sys.argv[1:])
