"""`sk.estimate`, against a running job and against the goals for a large model."""

import copy
import functools
import json

import pytest
import torch
from torch import nn

import shardkeep.torch as sk
from tests.support.cluster import Cluster
from tests.support.processes import ROOT, run
from tests.support.runs import LEVELS

WIDTH = 400
LLAMA = ROOT / "examples/llama-3-8b.json"
ADAMW = torch.optim.AdamW
# The optimizer, how many layers are frozen, whether the loop is over steps(), and the options.
CASES = {
    "plain": (ADAMW, 0, False, {}),
    "cast": (functools.partial(ADAMW, amsgrad=True), 0, True, {"replicas": 0}),
    "frozen": (torch.optim.SGD, 3, False, {"buffer_max_size": 50_000}),
    "twin": (functools.partial(torch.optim.RMSprop, momentum=0.5), 1, True, {"replicas": 1}),
}
kept = []


def build(case):
    make_optimizer, frozen, steps, options = CASES[case]
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)), nn.BatchNorm1d(WIDTH))
    model[:frozen].requires_grad_(False)
    optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
    return model, optimizer, steps, options | {"param_dtype": torch.bfloat16 if steps else None}


def train(job, case, level):
    model, optimizer, steps, options = build(case)
    sk.group_sharded_parallel(model, optimizer, level, **options)
    for _ in optimizer.steps(3) if steps else range(3):
        model(torch.randn(4, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    optimizer.synchronize()
    kept.append(model)


@pytest.mark.parametrize(
    ("case", "level"),
    [("plain", "os"), ("cast", "os_g"), ("frozen", "p_g_os"), *(("twin", own) for own in LEVELS)],
)
def test_it_is_within_five_percent_of_a_running_job(case, level):
    with torch.device("meta"):
        model, optimizer, steps, options = build(case)
    estimate = sk.estimate(
        model, optimizer, level, world_size=2, device="cpu", steps=steps, **options
    )
    with Cluster(2) as cluster:
        cluster.run(train, case=case, level=level)
        for rank in range(2):
            samples = cluster.metrics(rank)
            held = {kind: samples["shardkeep_memory_bytes", kind] for kind in estimate.device_bytes}
            assert estimate.bytes_per_rank == pytest.approx(sum(held.values()), rel=0.05)
            assert estimate.device_bytes == pytest.approx(held, rel=0.05)
    assert estimate.host_bytes_per_rank == 0


def llama_3_8b():
    """Only the sizes of its parameters, in the order of the real model's."""
    width, keys, hidden, vocabulary = 4096, 1024, 14336, 128256
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    block = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    shapes = [(vocabulary, width), *block * 32, (width,), (vocabulary, width)]
    model = nn.ParameterList(torch.empty(s, dtype=torch.bfloat16, device="meta") for s in shapes)
    assert sum(p.numel() for p in model.parameters()) == 8_030_261_248
    return model, ADAMW(model.parameters())


def test_llama_3_8b_takes_few_collectives_on_eight_gpus():
    stage_2, stage_3 = (sk.estimate(*llama_3_8b(), level, world_size=8) for level in LEVELS[1:])
    assert 0 < stage_2.collectives_per_step <= 130
    assert 0 < stage_3.collectives_per_step <= 200
    assert 4 * 8_030_261_248 <= stage_2.bytes_moved_per_step <= 33e9
    assert stage_3.bytes_per_rank < stage_2.bytes_per_rank


def test_twins_and_offload_take_the_hosts_memory():
    of = functools.partial(sk.estimate, *llama_3_8b(), "os_g", world_size=8)
    default, alone, offloaded = of(), of(replicas=0), of(replicas=0, offload=True)
    assert default.bytes_per_rank == alone.bytes_per_rank >= of(steps=False).bytes_per_rank
    assert default.host_bytes["twin"] > 0 == alone.host_bytes_per_rank
    assert offloaded.host_bytes["optimizer_state"] == alone.device_bytes["optimizer_state"]
    assert offloaded.device_bytes["optimizer_state"] == 0


def test_groups_decide_how_many_ranks_share_the_model():
    of = functools.partial(sk.estimate, *llama_3_8b(), "p_g_os")
    eight, hybrid = of(world_size=8), of(world_size=64, group=range(8), dp_group=8)
    assert of(world_size=64, group=8) == eight
    assert hybrid.device_bytes["optimizer_state"] == eight.device_bytes["optimizer_state"]
    assert hybrid.collectives_per_step > eight.collectives_per_step


@pytest.mark.parametrize("group", [[0, 0, 1], [0, 8], True])
def test_an_impossible_group_is_refused(group):
    model, optimizer, _, _ = build("cast")
    with pytest.raises(sk.UsageError, match="group is"):
        sk.estimate(model, optimizer, "os_g", world_size=8, group=group)


def test_it_changes_neither_model_nor_optimizer():
    model, optimizer, _, options = build("cast")
    before, attributes = copy.deepcopy(model.state_dict()), set(vars(optimizer))
    estimate = sk.estimate(model, optimizer, "p_g_os", world_size=3, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert set(vars(optimizer)) == attributes
    model(torch.randn(4, WIDTH)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before["0.weight"])
    with torch.device("meta"):
        assert sk.estimate(*build("cast")[:2], "p_g_os", world_size=3, **options) == estimate


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"world_size": 0}, "at least one rank"),
        ({"world_size": 2.5}, "whole number"),
        ({"device": "tpu"}, 'Use "cuda" or "cpu"'),
        ({"level": "all"}, "p_g_os"),
        ({"buffer_max_size": -1}, "bucket size"),
        ({"replicas": 2}, "replicas is 2"),
        ({"group": 4, "dp_group": 2}, "world_size is 4"),
        ({"dp_group": 2}, "needs a group"),
        ({"group": "all"}, "number of ranks"),
        ({"ofload": True}, "ofload"),
    ],
)
def test_a_wrong_argument_is_explained(options, text):
    with torch.device("meta"), pytest.raises(sk.UsageError, match=text):
        sk.estimate(*build("plain")[:2], **{"level": "os_g", "world_size": 4} | options)


def test_the_example_prints_the_table_for_a_models_folder(tmp_path):
    fields = json.loads(LLAMA.read_text()) | {"attn_implementation": "flash_attention_2"}
    (tmp_path / "config.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    result = run("python", ROOT / "examples/estimate_hf.py", tmp_path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stderr
    for level in LEVELS:
        assert str(sk.estimate(*llama_3_8b(), level, world_size=8)) in result.stdout
