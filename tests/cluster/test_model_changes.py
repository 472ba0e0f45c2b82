"""Models that change after they were wrapped, and optimizers that come later."""

import copy
import functools

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.models import WIDTH, adamw, error_of, mlp, sgd, train, weights, wrapped
from tests.support.optimizers import Counting
from tests.support.processes import run as run_program
from tests.support.runs import assert_agrees, run_sharded, sample


def new_head(run):
    """Each rank draws other values for it, as a script that seeds by rank does."""
    torch.manual_seed(run.ranks[0])
    return nn.Linear(17, WIDTH)


def head_joins_the_optimizer(run, model, optimizer):
    model[4] = new_head(run)
    optimizer.add_param_group({"params": model[4].parameters()})


def head_with_its_own_optimizer(run, model, optimizer):
    model[4] = new_head(run)
    return [optimizer, sgd(model[4].parameters())]


def lora(run, model, optimizer):
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(r=3, target_modules=["0", "2"]), model)
    return [adamw([p for p in model.parameters() if p.requires_grad])]


def assigned_weights(run, model, optimizer):
    model.load_state_dict({k: v * 0.5 for k, v in model.state_dict().items()}, assign=True)
    return [sgd(model.parameters())]


def second_phase(run, model, optimizer):
    return [adamw(model.parameters())]


def second_phase_by_a_second_call(run, model, optimizer):
    later = Counting(model.parameters(), 0.02)
    run.wrap(model, later)
    return [later]


def layer_behind_the_hooks(run, model, optimizer):
    model.insert(1, nn.PReLU())  # This writes to the module's dict directly.
    optimizer.param_groups[0]["params"].append(model[1].weight)


def updated_by_hand(run, model, optimizer):
    model.append(nn.LayerNorm(WIDTH))

    class ByHand:
        zero_grad = model[5].zero_grad

        @torch.no_grad()
        def step(self):
            for parameter in model[5].parameters():
                parameter -= 0.1 * parameter.grad

    return [ByHand(), optimizer]


def changed_after_backward(run, model, optimizer):
    run.backward(lambda rank: error_of(model, 9, rank))  # These gradients must stay.
    head_joins_the_optimizer(run, model, optimizer)


def frozen_layer(run, model, optimizer):
    model[4] = new_head(run).requires_grad_(False)


def thawed(run, model, optimizer):
    model[0].bias.requires_grad_(True)


def with_a_change(run, change, make_optimizer=adamw):
    model = mlp()
    model[0].bias.requires_grad_(False)
    model, optimizer = wrapped(run, model, make_optimizer)
    alias = model[0].weight.detach()
    train(run, model, optimizer, range(2))
    optimizers = change(run, model, optimizer) or [optimizer]
    for step in range(2, 5):
        run.backward(lambda rank, step=step: error_of(model, step, rank))
        if change is not layer_behind_the_hooks:  # That one is found only at the step.
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        for own in optimizers:
            own.step()
            own.zero_grad()
    return weights(model), alias.clone(), optimizers[-1].state_dict()["state"]


CHANGES = [
    head_joins_the_optimizer,
    head_with_its_own_optimizer,
    lora,
    assigned_weights,
    second_phase,
    second_phase_by_a_second_call,
    layer_behind_the_hooks,
    updated_by_hand,
    changed_after_backward,
    frozen_layer,
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_agrees_with_one_process(cluster_of, change, level):
    loop = functools.partial(with_a_change, change=change)
    assert_agrees(cluster_of(2), loop, atol=1e-5, level=level)


@pytest.mark.parametrize("change", [head_joins_the_optimizer, thawed])
def test_state_from_the_trainers_stays_too(cluster_of, change):
    make = functools.partial(Counting, lr=0.02)
    loop = functools.partial(with_a_change, change=change, make_optimizer=make)
    assert_agrees(cluster_of(3), loop, atol=1e-5, level="p_g_os")


def with_resized_embeddings(run, tied):
    import transformers

    sizes = {"vocab_size": 20, "n_positions": 8, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=tied
    )
    model, optimizer = wrapped(run, transformers.GPT2LMHeadModel(config).eval(), sgd)

    def loss_of(rank, step):
        tokens = sample(step, rank, shape=(2, 6)).mul(99).long() % model.config.vocab_size
        return model(tokens, labels=tokens).loss

    for step in range(4):
        if step == 2:
            model.resize_token_embeddings(24, mean_resizing=False)
            for embedding in (model.get_input_embeddings(), model.get_output_embeddings()):
                optimizer.state.pop(embedding.weight, None)
        run.backward(functools.partial(loss_of, step=step))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@pytest.mark.parametrize("tied", [True, False])
def test_embeddings_can_be_resized(cluster_of, tied, level):
    assert_agrees(cluster_of(2), functools.partial(with_resized_embeddings, tied=tied), level=level)


def with_one_left_out(run):
    model = mlp()
    first, other = adamw(model[:3].parameters()), sgd(model[4].parameters())
    run.wrap(model, first)
    for step in range(3):
        other.zero_grad()
        train(run, model, first, [step])
        other.step()
    return weights(model)


def with_frozen_types(run):
    model = nn.ModuleList([mlp(), nn.ParameterList()])
    for dtype in (
        torch.int8,
        torch.uint8,
        torch.int64,
        torch.bool,
        torch.float64,
        torch.float8_e5m2,
    ):
        values = sample(run.ranks[0], shape=(WIDTH, 5)).abs().mul(2).to(dtype).T
        model[1].append(nn.Parameter(values, requires_grad=False))
    model, optimizer = wrapped(run, model)
    train(run, lambda x: model[0](x + sum(p.float().mean(0) for p in model[1]) / 9), optimizer)
    return {name: value.double() for name, value in weights(model).items()}


@pytest.mark.parametrize("loop", [with_one_left_out, with_frozen_types])
def test_what_the_optimizer_lacks_is_carried_along(cluster_of, loop, level):
    assert_agrees(cluster_of(2), loop, level=level)


def going_back_to_the_first(run):
    model, first = wrapped(run, mlp(), adamw)
    for optimizer in (first, sgd(model.parameters()), first):
        train(run, model, optimizer, [0])


def thawing_a_double(run):
    model = mlp()
    model.scale = nn.Parameter(torch.ones((), dtype=torch.float64), requires_grad=False)
    model, optimizer = wrapped(run, model)
    model.scale.requires_grad_()
    train(run, lambda x: model(x) * model.scale, optimizer)


def changing_on_one_rank(run):
    model, optimizer = wrapped(run, mlp())
    if run.ranks == [0]:
        model[0].spare = copy.deepcopy(model[0].bias)
    train(run, model, optimizer)


@pytest.mark.parametrize(
    ("loop", "text"),
    [
        (going_back_to_the_first, "this AdamW has lost its state, since a new SGD"),
        (thawing_a_double, '"scale" is a Parameter of torch.float64'),
        (changing_on_one_rank, "change the model alike on every rank"),
    ],
)
def test_what_cannot_be_followed_names_its_cause(cluster_of, loop, text):
    assert_all_fail(
        cluster_of(2).attempt(run_sharded, loop=loop, level="os_g"), sk.UsageError, text
    )


SCRIPT = """
import sys, torch.nn.utils.prune, shardkeep.torch as sk
model = torch.nn.Sequential(torch.nn.Linear(3, 3))
optimizer = torch.optim.AdamW(model.parameters())
sk.group_sharded_parallel(model, optimizer, "os_g")
def grow():
    model.append(torch.nn.Linear(3, 3))
    optimizer.add_param_group({"params": model[-1].parameters()})
grow()
for step in optimizer.steps(6, checkpoint_dir=sys.argv[1]):
    print("step", step)
    if step == int(sys.argv[2]):
        grow()
    if step == 0 and "frozen" in sys.argv:
        model.scale = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    if step == 0 and "pruned" in sys.argv:
        torch.nn.utils.prune.l1_unstructured(model[0], "weight", 0.5)
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_model_may_change_before_steps_but_not_within(tmp_path):
    (tmp_path / "script.py").write_text("import tests.support.warm\n" + SCRIPT)
    command = "shardkeep", "run", "-n", 2, tmp_path / "script.py", tmp_path / "saved"
    refused = run_program(*command, 3)
    assert refused.returncode != 0
    assert '"2.weight" is a new parameter, but a model and its optimizers cannot' in refused.stderr
    resumed = run_program(*command, 9)
    assert resumed.returncode == 0, resumed.stderr
    assert "resuming at step 3" in resumed.stderr


@pytest.mark.parametrize(
    ("change", "text"),
    [("frozen", 'added the parameter "scale"'), ("pruned", 'moved a parameter to "0.weight_orig"')],
)
def test_a_resume_names_what_the_loop_had_done_to_the_model(tmp_path, change, text):
    (tmp_path / "script.py").write_text("import tests.support.warm\n" + SCRIPT)
    command = "shardkeep", "run", "-n", 2, tmp_path / "script.py", tmp_path / "saved", 9, change
    assert run_program(*command).returncode == 0
    assert text in run_program(*command).stderr
