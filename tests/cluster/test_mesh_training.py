"""Models on meshes, in pipelines and in several shard groups, against one process."""

import copy
import json

import pytest
import safetensors.torch
import torch
import two_meshes
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleavedZeroBubble
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep.torch as sk
from tests.support.cluster import assert_all_fail
from tests.support.loops import plain_adamw, several_passes, stock_clipping
from tests.support.models import WIDTH, adamw, mlp
from tests.support.processes import ROOT, run
from tests.support.runs import assert_identical, run_sharded, run_unsharded, sample

SIZES = {"buffer_max_size": 128, "segment_size": 0}
FIXTURE = ROOT / "tests/fixtures/checkpoint-v2"


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


def everywhere(tensor):
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    return sk.local(sk.reshard(tensor.detach(), sk.ProcessMesh([0, 1, 2, 3]), [sk.Replicate()]))


# ---- Two meshes


def train_two_weights(weights, optimizer, scores_of):
    results = []
    for step in range(4):
        scores = scores_of(sample(step, shape=(8, two_meshes.WIDTH)))
        scores.square().mean().backward()
        results += [scores.detach(), nn.utils.clip_grad_norm_(weights, 0.5)]
        optimizer.step()
        optimizer.zero_grad()
    return results + [everywhere(weight) for weight in weights]


def two_mesh_model(job, level):
    torch.manual_seed(0)
    model = two_meshes.TwoMeshes(sk.ProcessMesh([0, 1], ["x"]), sk.ProcessMesh([2, 3], ["x"]))
    plain = [nn.Parameter(everywhere(weight)) for weight in model.parameters()]
    all_four, x = sk.ProcessMesh([0, 1, 2, 3]), sample(9, shape=(8, two_meshes.WIDTH))
    model(x).square().sum().backward()
    (x @ plain[0] @ plain[1]).square().sum().backward()
    assert_close([everywhere(p.grad) for p in model.parameters()], [p.grad for p in plain])
    for parameter in (*plain, *model.parameters()):
        parameter.grad = None

    optimizer = adamw(model.parameters())
    sk.group_sharded_parallel(model, optimizer, level, **SIZES)
    actual = train_two_weights(
        list(model.parameters()),
        optimizer,
        lambda x: sk.local(sk.reshard(model(x), all_four, [sk.Replicate()])),
    )
    assert_close(actual, train_two_weights(plain, adamw(plain), lambda x: x @ plain[0] @ plain[1]))


def test_the_two_mesh_model_has_the_outputs_gradients_and_weights_of_one_process(
    mesh_cluster, level
):
    mesh_cluster.run(two_mesh_model, level=level)


def test_the_two_mesh_example_learns():
    result = run(
        "shardkeep", "run", "-n", 4, ROOT / "tests/support/example_script.py", "two_meshes"
    )
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[-1]) for line in result.stdout.splitlines()]
    assert losses[-1] < losses[0] / 2


def with_a_plain_stage(job):
    """Ranks 0 and 1 split the first layer. Ranks 2 and 3 each have all of the second."""
    torch.manual_seed(0)
    mesh = sk.ProcessMesh([[[0, 1]], [[2, 3]]], ["pp", "dp", "mp"])
    whole = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    stage, tensor_mesh = mesh.get_local_rank("pp"), mesh["mp"].device_mesh
    model = copy.deepcopy(whole)[stage : stage + 1]
    if stage == 0:
        parallelize_module(
            model, tensor_mesh, {"0": ColwiseParallel(output_layouts=sk.Replicate())}
        )
    sk.group_sharded_parallel(model, adamw(model.parameters()), "os_g", group=mesh["dp"])
    for layer in (model, *whole):
        layer(sample(0, shape=(4, WIDTH))).square().sum().backward()
    assert_close(*(nn.utils.clip_grad_norm_(own.parameters(), 1) for own in (model, whole)))


def test_a_replicated_stage_without_dtensors_counts_once_in_the_norm(mesh_cluster):
    mesh_cluster.run(with_a_plain_stage)


# ---- dp_group


def in_two_shard_groups(job, loop, level, crossed, **options):
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["a", "b"])
    group, dp_group = (mesh["a"], mesh["b"]) if crossed else (mesh["b"], mesh["a"])
    return run_sharded(job, loop, level, group=group, dp_group=dp_group, **options)


@pytest.mark.parametrize("loop", [stock_clipping, several_passes])
def test_shard_groups_train_as_one(mesh_cluster, level, loop):
    first, *others = mesh_cluster.run(
        in_two_shard_groups, loop=loop, level=level, crossed=loop is several_passes
    )
    assert_close(first, run_unsharded(loop, 4))
    assert_identical(others, [first] * 3)


def test_shard_groups_send_halves_within_each(mesh_cluster):
    options = {"level": "os_g", "crossed": False, "reduce_dtype": torch.float16}
    first, *others = mesh_cluster.run(in_two_shard_groups, loop=plain_adamw, **options)
    torch.testing.assert_close(first, run_unsharded(plain_adamw, 4), rtol=0, atol=1e-3)
    assert_identical(others, [first] * 3)


def wrap_with(job, **lists):
    model = mlp()
    options = {
        name: next((g for g in groups if job.rank in g), None) for name, groups in lists.items()
    }
    sk.group_sharded_parallel(model, adamw(model.parameters()), "os", **options)


@pytest.mark.parametrize(
    ("lists", "text"),
    [
        ({"dp_group": [[0, 1], [2, 3]]}, "dp_group needs a group"),
        ({"group": [[0, 1], [2, 3]], "dp_group": [[0, 3], [1, 2]]}, "not two axes of one grid"),
        ({"group": [[0, 1], [1, 2, 3]], "step_group": [range(4)]}, "disagrees with rank"),
    ],
)
def test_groups_that_do_not_fit_raise_on_all_ranks(mesh_cluster, lists, text):
    assert_all_fail(mesh_cluster.attempt(wrap_with, **lists), sk.UsageError, text)


# ---- Tensor parallelism


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 10), nn.Tanh(), nn.Linear(10, WIDTH), nn.LayerNorm(WIDTH))


def split_layers(model, **options):
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
    parallelize_module(
        model, mesh["mp"].device_mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    optimizer = adamw(model.parameters())
    sk.group_sharded_parallel(model, optimizer, **{"group": mesh["dp"], **SIZES} | options)
    return model, optimizer


def train_on_rows(model, optimizer, rows, steps=range(4)):
    """Two passes a step. Returns the norms of the first weight's gradient, and of all."""
    norms = []
    for step in steps:
        for inputs, targets in sample(step, shape=(2, 2, 8, WIDTH))[:, :, rows]:
            nn.functional.mse_loss(model(inputs), targets).backward()
        norms += [
            next(model.parameters()).grad.norm(),
            nn.utils.clip_grad_norm_(model.parameters(), 0.3),
        ]
        optimizer.step()
        optimizer.zero_grad()
    return norms


def own_rows(job):
    return job.batch_indices(0, 8, 8, shuffle=False)


def whole_state(model, optimizer):
    moments = [optimizer.state[parameter]["exp_avg"] for parameter in model.parameters()]
    tensors = [*model.parameters(), *moments]
    return [t.full_tensor() if isinstance(t, DTensor) else t.detach().clone() for t in tensors]


def plain_run(steps=range(4)):
    model = layers()
    optimizer = adamw(model.parameters())
    return model, optimizer, train_on_rows(model, optimizer, slice(None), steps)


def tensor_parallel(job, level):
    model, optimizer = split_layers(layers(), level=level)
    held = sk.local(model[0].bias.detach())
    norms = train_on_rows(model, optimizer, own_rows(job))
    *plain, expected = plain_run()
    assert_close(sk.local(model[2].weight), plain[0][2].weight.chunk(2, 1)[job.rank % 2])
    assert_close([norms, whole_state(model, optimizer)], [expected, whole_state(*plain)])
    assert_identical(held, sk.local(model[0].bias))
    assert type(copy.deepcopy(model)[0].weight) is DTensor

    # Its own state, which is of DTensors, and one process's, which is whole.
    for state in (optimizer.state_dict(), plain[1].state_dict()):
        other, others_optimizer = split_layers(layers(), level=level)
        other.load_state_dict(model.state_dict())
        others_optimizer.load_state_dict(state)
        train_on_rows(other, others_optimizer, own_rows(job), [4])
        assert_close(whole_state(other, others_optimizer), whole_state(*plain_run(range(5))[:2]))


def test_tensor_parallel_layers_follow_one_process(mesh_cluster, level):
    mesh_cluster.run(tensor_parallel, level=level)


def filled_and_cast(job, level, file):
    with torch.device("meta"):
        model = layers()
    model, optimizer = split_layers(model, level=level, weights=file, param_dtype=torch.bfloat16)
    assert model[0].weight.dtype == sk.local(model[0].weight).dtype == torch.bfloat16
    masters = optimizer.state_dict()["master_weights"]
    assert_identical(masters[2].full_tensor(), layers()[2].weight)
    *_, expected = plain_run()
    norms = train_on_rows(model, optimizer, own_rows(job))
    torch.testing.assert_close(norms, expected, rtol=0.05, atol=0, check_dtype=False)


def test_a_model_on_a_mesh_starts_from_the_meta_device_in_half_precision(
    mesh_cluster, level, tmp_path
):
    safetensors.torch.save_file(layers().state_dict(), tmp_path / "model.safetensors")
    mesh_cluster.run(filled_and_cast, level=level, file=tmp_path / "model.safetensors")


def on_one_mesh(job):
    """The data axis is an axis of the tensors' own mesh, so their gradients come as sums."""
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["dp", "mp"])
    plain = nn.ParameterList([sample(0, shape=(6, 5)), sample(1, shape=(5,))])
    model = nn.ParameterList(
        [
            sk.shard_tensor(plain[0], sk.DistAttr(mesh, [None, "mp"])),
            sk.shard_tensor(plain[1], sk.DistAttr(mesh, [None])),
        ]
    )
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
    sk.group_sharded_parallel(model, optimizers[1], "os_g")
    for step in range(3):
        x = sample(step, shape=(7, 6))
        inputs = x, sk.shard_tensor(x, sk.DistAttr(mesh, ["dp", None]))
        for (weight, bias), own, optimizer in zip((plain, model), inputs, optimizers, strict=True):
            (own @ weight + bias).tanh().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_close([everywhere(p) for p in model], [p.detach() for p in plain])


def test_a_data_axis_within_the_mesh_is_summed_and_not_averaged(mesh_cluster):
    mesh_cluster.run(on_one_mesh)


def split_wrongly(job, **options):
    split_layers(layers(), level="os", **options)


@pytest.mark.parametrize(
    ("options", "text"),
    [({"group": None}, "Pass those as group"), ({"group": range(4)}, "hold the same pieces")],
)
def test_pieces_are_never_averaged_with_other_pieces(mesh_cluster, options, text):
    assert_all_fail(mesh_cluster.attempt(split_wrongly, **options), sk.UsageError, text)


def overflow_on_one_rank(job):
    model, optimizer = split_layers(layers(), level="os_g")
    scaler, before = torch.amp.GradScaler(job.device.type, 4.0), sk.local(model[0].weight).clone()
    spoilt = model[3].bias.register_hook(lambda g: g * (torch.inf if job.rank == 3 else 1))
    for expected_scale in (2, 2):
        scaler.scale(model(sample(0, shape=(2, WIDTH))).sum(0)[0]).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        assert scaler.get_scale() == expected_scale
        assert torch.equal(before, sk.local(model[0].weight)) == (optimizer.committed_steps == 0)
        spoilt.remove()
    return optimizer.committed_steps


def test_an_overflow_in_one_part_halves_every_scale(mesh_cluster):
    assert mesh_cluster.run(overflow_on_one_rank) == [1] * 4


def differing_replicas(job):
    model = layers()
    nn.init.constant_(model[3].bias, job.rank)
    split_layers(model, level="os_g")


def test_replicas_that_start_apart_are_refused(mesh_cluster):
    assert_all_fail(mesh_cluster.attempt(differing_replicas), sk.UsageError, '"3.bias" is replic')


def plain_layer_before_a_mesh(job):
    first, layer = sk.ProcessMesh([0, 1]), nn.Linear(2, 2)
    sk.shard_tensor(torch.ones(2), first)
    with pytest.raises(sk.UsageError, match="conflict"):
        sk.shard_tensor(
            torch.ones(2), first, [sk.Replicate()], dist_attr=sk.DistAttr(first, [None])
        )
    if job.rank not in first:
        with pytest.raises(sk.UsageError, match="would get no gradient here"):
            sk.shard_tensor(layer(torch.ones(2)), first)


def test_a_plain_layer_is_not_left_without_its_gradient(mesh_cluster):
    mesh_cluster.run(plain_layer_before_a_mesh)


# ---- Pipelines


def with_a_frozen_stage(job):
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["pp", "dp"])
    model = nn.Linear(4, 1, bias=False).requires_grad_(job.rank >= 2)
    sk.group_sharded_parallel(model, adamw(model.parameters()), "os_g", group=mesh["dp"])
    model(torch.ones(4, requires_grad=True)).backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()


def test_a_frozen_stage_gets_the_joint_norm(mesh_cluster):
    assert mesh_cluster.run(with_a_frozen_stage) == [2.0] * 4


def stages_as_replicas(job):
    group, model = sk.ProcessMesh([0, 1, 2, 3]).get_group(), nn.Linear(4, 4)
    sk.group_sharded_parallel(model, adamw(model.parameters()), "os_g")
    with pytest.raises(sk.UsageError, match="different stages of a pipeline"):
        PipelineStage(model, job.rank, 4, job.device, group=group).backward_maybe_with_nosync(0, {})


def test_stages_are_not_averaged(mesh_cluster):
    mesh_cluster.run(stages_as_replicas)


def pipelined(job, level, kind=Schedule1F1B, folder=None):
    """The stages use the same names. Returns the bytes reduced in a step, for each of a weight."""
    mesh = sk.ProcessMesh([[0, 1], [2, 3]], ["pp", "dp"])
    count = 2 if kind is Schedule1F1B else 4
    torch.manual_seed(0)
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(count)))
    own = range(mesh.get_local_rank("pp"), count, 2)
    model = nn.ModuleList(copy.deepcopy(plain[index]) for index in own)
    optimizer, plain_optimizer = adamw(model.parameters()), adamw(plain.parameters())
    sk.group_sharded_parallel(model, optimizer, level, group=mesh.get_group("dp"), **SIZES)
    stages = [
        PipelineStage(part, i, count, job.device, group=mesh.get_group("pp"))
        for part, i in zip(model, own, strict=True)
    ]
    schedule = kind(stages if count > 2 else stages[0], 4, loss_fn=nn.functional.mse_loss)
    for step in range(3):
        inputs, targets = sample(step, shape=(2, 8, 32))
        nn.functional.mse_loss(plain(inputs), targets).backward()
        start, rows = job.stage_stats()["reduce"].bytes, own_rows(job)
        schedule.step(*[inputs[rows]] * (0 in own), target=targets[rows])
        assert_close(
            optimizer.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        )
        reduced = job.stage_stats()["reduce"].bytes - start
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    if folder:
        sk.save(folder, optimizer).result()
        nn.init.zeros_(model[0][0].weight)
        assert sk.load(folder, optimizer) == 3
    assert_close(model.state_dict(), nn.ModuleList(plain[index] for index in own).state_dict())
    return reduced / sum(parameter.nbytes for parameter in model.parameters())


def test_micro_batches_merge_into_one_reduction(mesh_cluster, level, tmp_path):
    assert all(1 <= n < 1.1 for n in mesh_cluster.run(pipelined, level=level, folder=tmp_path))
    (listed,) = json.loads(run("shardkeep", "checkpoint", "inspect", "--json", tmp_path).stdout)
    assert [t["name"] for t in listed["tensors"]][::2] == ["stage0.0.0.weight", "stage1.0.0.weight"]
    for rank in range(4):
        assert ("shardkeep_stage_bytes_total", "reduce", str(rank // 2)) in mesh_cluster.metrics(
            rank
        )


def test_an_interleaved_schedule_that_splits_backward_works_too(mesh_cluster):
    mesh_cluster.run(pipelined, level="os_g", kind=ScheduleInterleavedZeroBubble)


# ---- Checkpoints


def save_split(job, folder):
    model, optimizer = split_layers(layers(), level="os_g")
    train_on_rows(model, optimizer, own_rows(job), range(2))
    with pytest.raises(sk.UsageError, match="checkpoint export"):
        sk.save_group_sharded_model(model, folder)
    sk.save(folder, optimizer).result()


def load_whole(job, folder):
    model = layers()
    optimizer = adamw(model.parameters())
    sk.group_sharded_parallel(model, optimizer, "p_g_os", **SIZES)
    assert sk.load(folder, optimizer) == 2
    train_on_rows(model, optimizer, own_rows(job), range(2, 4))
    return whole_state(model, optimizer)


def test_pieces_are_saved_once_and_load_whole(mesh_cluster, cluster_of, tmp_path):
    mesh_cluster.run(save_split, folder=tmp_path)
    shards = [safetensors.torch.load_file(path) for path in tmp_path.glob("*/shard-*")]
    stored = sum(t.numel() for shard in shards for key, t in shard.items() if "weights" in key)
    assert stored == sum(parameter.numel() for parameter in layers().parameters())
    assert_close(cluster_of(2).run(load_whole, folder=tmp_path)[1], whole_state(*plain_run()[:2]))


@pytest.mark.quick
def test_the_fixture_of_version_2_opens_whole(cluster_of):
    expected = safetensors.torch.load_file(FIXTURE / "expected.safetensors")
    actual = cluster_of(2).run(load_whole, folder=FIXTURE)[0]
    assert_close(actual, [expected[str(index)] for index in range(len(expected))])
