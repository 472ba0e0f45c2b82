"""The long set: the cluster tests' loops on one rank of the rig, under both orders of streams."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from tests.cluster import test_gradient_access as gradients
from tests.cluster import test_precision as precision
from tests.cluster import test_state as state
from tests.cluster import test_unusual_models as unusual
from tests.cluster import test_weight_access as access
from tests.rig.loops import DEVICE_LOOPS
from tests.rig.streams import on_device, paused_at_the_update
from tests.rig.trainer import Rig, assert_follows_the_cpu, run_on_device, shared_rig
from tests.support.loops import LOOPS, OPTIMIZERS, with_optimizer
from tests.support.models import WIDTH, mlp, train, weights, wrapped

# These need the CPU's own memory, another process, or an operator that only real GPUs have.
NOT_FOR_THE_RIG = [
    access.written_through_numpy_and_the_state_dict,
    access.beside_a_forked_loader,
    unusual.fused_modules,
]


def cases_of(test, name):
    marks = (mark for mark in test.pytestmark if mark.name == "parametrize")
    return next(mark.args[1] for mark in marks if mark.args[0] == name)


@pytest.fixture(scope="module", params=[{}, {"RIG_SEED": "1"}], ids=["late", "random"])
def rig(request):
    with shared_rig(**request.param) as get:
        yield get


BORROWED = [
    loop
    for module in (access, gradients, unusual)
    for loop in cases_of(module.test_agrees_with_one_process, "loop")
    if loop not in NOT_FOR_THE_RIG
]


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("loop", LOOPS + DEVICE_LOOPS + BORROWED)
def test_a_loop(rig, loop, level):
    assert_follows_the_cpu(rig(), loop, level=level)
    assert_follows_the_cpu(rig(), loop, level=level, slow_to_confirm=True, segment_size=100)


@pytest.mark.parametrize(
    "options",
    [
        {"offload": True},
        {"reduce_overlap": False, "broadcast_overlap": False},
        {"broadcast_groups": 3, "sync_comm": True},
        {"buffer_max_size": 0},
        {"buffer_max_size": 2**23, "segment_size": 100},
    ],
    ids=str,
)
@pytest.mark.parametrize("loop", LOOPS + DEVICE_LOOPS)
def test_the_options_of_wrapping(rig, loop, options, level):
    assert_follows_the_cpu(rig(), loop, level=level, **options)


@pytest.mark.parametrize("index", range(len(OPTIMIZERS)))
def test_an_optimizer_and_its_state(rig, index, level):
    kind, options = OPTIMIZERS[index]
    loop = functools.partial(with_optimizer, kind=kind, lr=0.03, **options)
    assert_follows_the_cpu(rig(), loop, level=level)
    loop = functools.partial(state.moved_in_and_out, index=index, load_first=level == "os_g")
    assert_follows_the_cpu(rig(), loop, level=level)


@pytest.mark.parametrize(
    "statement", cases_of(state.test_state_behaves_as_in_one_process, "statement")
)
def test_reading_and_changing_the_state(rig, statement, level):
    loop = functools.partial(state.between_steps, statement=statement)
    assert_follows_the_cpu(rig(), loop, level=level)


@pytest.mark.parametrize(
    "loop", [precision.clamped_in_bfloat16, precision.adapters_and_batch_norm, unusual.mixed_types]
)
def test_half_precision(rig, loop, level):
    assert_follows_the_cpu(rig(), loop, rtol=2**-6, atol=3e-3, level=level)


@pytest.mark.parametrize("dtype", precision.HALVES)
def test_param_dtype(rig, dtype, level):
    options = {"loop": precision.in_float32_terms, "level": level, "param_dtype": dtype}
    ((actual, _),) = rig().run(run_on_device, **options)
    expected = precision.with_masters(1, dtype)
    torch.testing.assert_close(actual, expected, rtol=torch.finfo(dtype).eps, atol=1e-5)


def on_a_mesh(run):
    model, batch = mlp(), torch.ones(2, WIDTH)
    if on_device():
        dist.init_process_group("cpu:gloo,rig:gloo", store=dist.HashStore(), rank=0, world_size=1)
        with torch.device("cpu"):
            mesh = init_device_mesh("rig", (1,))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh, plan, src_data_rank=None)
    model, optimizer = wrapped(run, model)
    train(run, model, optimizer, range(3))
    model(batch).sum().backward()
    with paused_at_the_update():
        optimizer.step()
        model(batch).sum().backward()
    optimizer.step()
    return [getattr(value, "to_local", value.detach)() for value in weights(model).values()]


def test_dtensors_wait_for_the_device_only_at_the_vote():
    with Rig() as own:
        assert_follows_the_cpu(own, on_a_mesh, level="os_g", buffer_max_size=2**23)
