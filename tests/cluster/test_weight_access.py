"""Loops that read or write weights right after `step()`, while the new ones are on their way."""

import concurrent.futures
import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import Cluster, assert_all_fail
from tests.support.models import WIDTH, error_of, mlp, train, weights, wrapped
from tests.support.runs import Sharded, assert_agrees, run_sharded, sample


@pytest.fixture(scope="module", params=[2, 3])
def slow_cluster(request):
    """Its updates come so late that any read which does not wait for them is stale."""
    with Cluster(request.param, variables={"SHARDKEEP_INJECT_DELAY": "update=15ms"}) as cluster:
        yield cluster


def after_each_step(run, action, prepare=lambda model: model):
    model, optimizer = wrapped(run, mlp())
    prepared = prepare(model)
    seen = []
    for step in range(3):
        train(run, model, optimizer, [step])
        with torch.no_grad():
            seen.append(action(prepared))
    return weights(model), seen


def moving_average(run):
    def prepare(model):
        return model, torch.optim.swa_utils.AveragedModel(model)

    def update(pair):
        pair[1].update_parameters(pair[0])
        return weights(pair[1])

    return after_each_step(run, update, prepare)


def clamped(run):
    def clamp(model):
        model[4].weight.clamp_(-0.1, 0.1)
        model[2].weight.data.clamp_(-0.1, 0.1)

    return after_each_step(run, clamp)


def data_replaced(run):
    return after_each_step(run, lambda m: setattr(m[4].weight, "data", m[4].weight.data * 0.5))


def state_loaded(run):
    def load(model):
        model.load_state_dict({k: sample(1, shape=v.shape) for k, v in mlp().state_dict().items()})

    return after_each_step(run, load)


def swapped_for_an_average_and_back(run):
    def evaluate(model):
        own = [parameter.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5
        output = model(torch.ones(WIDTH))
        for parameter, values in zip(model.parameters(), own, strict=True):
            parameter.data = values
        return output

    return after_each_step(run, evaluate)


def written_through_numpy_and_the_state_dict(run):
    def write(model):
        model[0].weight.detach().numpy()[0] = 0.25
        model.state_dict()["2.weight"].mul_(0.5)
        model[4].weight /= model[4].weight.norm()

    return after_each_step(run, write)


def exchanged(run):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model, optimizer = wrapped(run, model)
    model[0].weight.data, model[1].weight.data = model[1].weight.data, model[0].weight.data
    train(run, model, optimizer, range(2))
    return weights(model)


def from_several_threads(run):
    def evaluate(model):
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return list(pool.map(torch.no_grad()(model), [torch.ones(WIDTH)] * 24))

    return after_each_step(run, evaluate)


def formatted_and_rebuilt(run):
    def rebuild(model):
        bias = model[4].bias
        return type(bias)(torch.ones(2)) + float(f"{bias[0]:.9f}")

    return after_each_step(run, rebuild)


def all_detached(run):
    def collect(model):
        return [alias.clone() for alias in [p.detach() for p in model.parameters()]]

    return after_each_step(run, collect)


def under_inference_mode(run):
    def infer(model):
        with torch.inference_mode():
            model[2].bias.type_as(torch.ones(1)).add_(0.1)
            return [model(torch.ones(WIDTH)).tolist(), model[0].weight.T.reshape(-1).tolist()]

    return after_each_step(run, infer)


def flattened(run):
    return after_each_step(run, lambda model: nn.utils.parameters_to_vector(model.parameters()))


def as_numbers(run):
    return after_each_step(run, lambda model: model[4].bias.tolist())


def copied(run):
    return after_each_step(run, lambda model: weights(copy.deepcopy(model)))


def pickled(run):
    return after_each_step(run, lambda model: weights(pickle.loads(pickle.dumps(model))))


def saved(run):
    def save(model):
        torch.save(model.state_dict(), file := io.BytesIO())
        assert file.tell() < 10_000
        return torch.load(io.BytesIO(file.getvalue()))

    return after_each_step(run, save)


def through_an_earlier_alias(run):
    return after_each_step(run, torch.clone, lambda model: model[4].weight.detach()[-1])


def through_torchscript(run):
    scripted = torch.jit._script.script  # Older releases have it as torch.jit.script.
    return after_each_step(run, lambda script: script(torch.ones(WIDTH)), scripted)


def through_compiled_code(run):
    def compiled(model):
        torch.compiler.reset()  # Code that is reused from another model does not mark this one.
        function = torch.compile(model, backend="aot_eager", fullgraph=True)
        function(torch.ones(WIDTH))
        return function

    return after_each_step(run, lambda function: function(torch.ones(WIDTH)), compiled)


def compiled_after_a_step(run):
    return after_each_step(run, lambda m: torch.compile(m, backend="aot_eager")(torch.ones(WIDTH)))


def evaluated_unevenly(run):
    def evaluate(model):
        for _ in range(3 * run.ranks[0]):
            model(torch.ones(WIDTH))

    return after_each_step(run, evaluate)


def beside_a_forked_loader(run):
    return after_each_step(run, lambda _: list(torch.utils.data.DataLoader([1, 2], num_workers=1)))


def in_a_forked_loader(run):
    def load(model):
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=lambda _: model[4].bias.tolist()
        )
        return list(loader)

    return after_each_step(run, load)


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "loop",
    [
        moving_average,
        clamped,
        data_replaced,
        state_loaded,
        swapped_for_an_average_and_back,
        written_through_numpy_and_the_state_dict,
        exchanged,
        from_several_threads,
        formatted_and_rebuilt,
        all_detached,
        under_inference_mode,
        flattened,
        as_numbers,
        copied,
        pickled,
        saved,
        through_an_earlier_alias,
        through_torchscript,
        compiled_after_a_step,
        evaluated_unevenly,
        beside_a_forked_loader,
    ],
)
def test_agrees_with_one_process(slow_cluster, loop, level):
    assert_agrees(slow_cluster, loop, level=level)


def tied_through_data(run):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model, optimizer = wrapped(run, model)
    model[1].weight.data = model[0].weight.data
    train(run, model, optimizer)


def test_tying_after_wrapping_raises(slow_cluster, level):
    outcomes = slow_cluster.attempt(run_sharded, loop=tied_through_data, level=level)
    assert_all_fail(outcomes, sk.UsageError, "have been given the same memory")


def test_one_graph_takes_weights_that_are_whole(slow_cluster, level):
    assert_agrees(slow_cluster, through_compiled_code, level=level, exclude_layer=["Linear"])


def test_a_forked_process_reads_whole_weights(slow_cluster):
    assert_agrees(slow_cluster, in_a_forked_loader, level="os_g")


def read_past_the_guard(run, expression):
    return after_each_step(run, lambda m: eval(expression, {"p": m[4].bias, "torch": torch}))


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "expression",
    [
        "torch.tensor(p)",
        "torch.as_tensor(p, dtype=torch.float64)",
        "torch.func.grad(lambda x: x.square().sum())(p)",
        "torch.vmap(torch.sin)(p)",
    ],
)
def test_a_read_that_cannot_wait_raises_and_its_remedy_works(slow_cluster, expression):
    loop = functools.partial(read_past_the_guard, expression=expression)
    outcomes = slow_cluster.attempt(run_sharded, loop=loop, level="os_g")
    assert_all_fail(outcomes, RuntimeError, "broadcast_overlap=False")
    assert_agrees(slow_cluster, loop, level="os_g", broadcast_overlap=False)
    assert_agrees(slow_cluster, loop, level="p_g_os")


def count_guarded(job):
    run = Sharded(job.rank, {"level": "os_g"})
    model, optimizer = wrapped(run, mlp())
    loss = error_of(model, job.rank)
    loss.backward()
    optimizer.step()
    return sum(type(parameter) is not nn.Parameter for parameter in model.parameters())


def test_an_ordinary_step_returns_before_any_weight_is_awaited(slow_cluster):
    assert slow_cluster.run(count_guarded) == [6] * slow_cluster.ranks
