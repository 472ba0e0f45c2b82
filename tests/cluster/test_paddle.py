"""The Paddle adapter, against plain Paddle in one process."""

import numpy
import pytest

from tests.support.cluster import Cluster
from tests.support.paddle_cases import call
from tests.support.processes import ROOT, run, taken_port

SCRIPT = ROOT / "tests/support/paddle_script.py"
SEVERAL = ROOT / "tests/support/paddle_cases/two_optimizers.py"


@pytest.fixture(scope="module")
def case():
    """Returns a function that runs a case on two trainers, which have imported PyTorch first."""
    clusters = []

    def run_case(name, /, **arguments):
        if clusters and not clusters[0].healthy:
            clusters.pop().close()
        clusters[:] = clusters or [Cluster(2, "--timeout", 60)]
        clusters[0].run(call, case=name, **arguments)

    yield run_case
    with clusters[0] as cluster:
        assert not cluster.healthy or cluster.finish() == [0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_subscriber_gets_the_weights(case, dtype):
    case("subscribers.pulling", dtype=dtype)


def test_optimizers_have_paddles_arithmetic(case, level):
    case("loops.optimizers", level=level)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "loop",
    [
        "scheduled",
        "accumulating_without_clearing",
        "idle_and_thawed",
        "writing_weights",
        "swapping_with_a_teacher",
        "listed_and_set_in_forward",
        "unusual",
        "scaled",
        "state_before_and_after_wrapping",
    ],
)
def test_a_loop_stays_as_it_is(case, loop, level, overlap):
    case("loops.loop", name=loop, level=level, broadcast_overlap=overlap)


@pytest.mark.parametrize(
    "loop",
    ["reading", "reading_on_one_rank", "used_on_one_rank", "editing", "assigning", "clipping"],
)
def test_gradients_are_those_of_one_process(case, loop, level):
    case("gradients.loop", name=loop, level=level)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_gradient_has_its_parameters_dtype(case, dtype):
    case("gradients.halves", dtype=dtype)


def test_a_gradient_that_would_differ_is_refused(case):
    case("gradients.refusals")


@pytest.mark.parametrize("overlap", [False, True])
def test_several_optimizers_follow_one_process(case, level, overlap):
    case("several.loops", kept=False, level=level, broadcast_overlap=overlap)


@pytest.mark.parametrize(("stage", "overlap"), [("os_g", True), ("p_g_os", False)])
def test_updates_that_commit_together_follow_one_process(stage, overlap):
    with Cluster(2, "--timeout", 60) as cluster:
        cluster.run(call, case="several.loops", kept=True, level=stage, broadcast_overlap=overlap)
        assert cluster.finish() == [0]


def test_several_optimizers_are_saved_and_loaded(case, tmp_path):
    case("several.saved_and_loaded", folder=tmp_path)


def test_each_parameter_has_one_optimizer(case):
    case("several.refusals")


def test_a_frozen_model_needs_no_optimizer(case, level):
    case("several.frozen", level=level)


def test_a_late_parameter_is_refused(case):
    case("changes.late_parameters")


def test_writes_that_differ_between_ranks_are_refused(case, level):
    case("changes.different_writes", level=level)


def test_a_forked_child_has_weights_of_its_own(case, level):
    case("changes.forked_child", level=level)


def test_a_weight_is_never_read_stale(case, level):
    case("loops.no_stale_read", level=level)


def test_on_a_gpu_a_save_waits_for_the_confirmation_and_training_does_not(case):
    case("loops.forward_only_follows")


def test_stage_three_holds_one_layer_at_a_time(case):
    case("loops.copies_are_released")


def test_buffers_can_follow_the_first_rank(case):
    case("loops.buffers_are_the_first_ranks")


def test_loaders_buffers_and_options_are_tracked(case, tmp_path):
    case("tracking.resumes", folder=tmp_path)


def test_what_cannot_be_done_is_refused(case):
    case("loops.refusals")


def test_the_examples_follow_one_process(case, tmp_path):
    case("scenarios.example", name="paddle_stage2", output=str(tmp_path))
    case("scenarios.example", name="paddle_overlap")
    case("scenarios.example", name="paddle_stage3")


@pytest.mark.parametrize("same_data", [True, False])
def test_paddles_scenarios_in_float32(case, same_data):
    case("scenarios.float32", same_data=same_data)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_paddles_scenarios_in_half_precision(case, dtype):
    case("scenarios.halves", dtype=dtype)


def test_paddles_scenario_with_shared_and_excluded_layers(case):
    case("scenarios.shared_and_excluded")


def test_pytorchs_checkpoint_resumes(case, level, tmp_path):
    case("crossing.resume_from_torch", level=level, folder=tmp_path)


def test_meshes(tmp_path):
    with Cluster(4, "--timeout", 60) as cluster:
        cluster.run(call, case="meshes.every_pair")
        cluster.run(call, case="meshes.two_meshes")
        for layout, level in (("two meshes", "os"), ("one mesh", "os_g"), ("replicas", "os_g")):
            arguments = {"layout": layout, "level": level, "folder": tmp_path / layout}
            cluster.run(call, case="meshes.sharded_on_meshes", **arguments)
        cluster.run(call, case="meshes.plain_inputs_that_differ")
        cluster.run(call, case="meshes.refusals")
        assert cluster.finish() == [0]


def train(folder, *arguments, script=SCRIPT):
    result = run("shardkeep", "run", "-n", 2, script, folder, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stderr


def weights_in(folder):
    return [dict(numpy.load(folder / f"{rank}.npz")) for rank in range(2)]


def test_a_kill_and_a_resume_change_no_bit(tmp_path):
    calm, struck = tmp_path / "calm", tmp_path / "struck"
    calm.mkdir()
    with taken_port(listening=False) as master:
        pass
    launch = ("-m", "paddle.distributed.launch", "--nproc_per_node=2", f"--master={master}")
    embedded = run("python", *launch, f"--log_dir={calm}", SCRIPT, calm, "os_g", 9)
    assert embedded.returncode == 0, embedded.stdout

    struck.mkdir()
    assert "goes on at step 2" in train(struck, "os_g", 5, 2)
    (struck / "killed").unlink()
    said = train(struck, "p_g_os", 9, 7)
    assert "resuming at step 5" in said
    assert "goes on at step 7" in said
    numpy.testing.assert_equal(weights_in(struck), weights_in(calm))


def test_a_kill_between_two_optimizers_changes_no_bit(case, tmp_path):
    case("two_optimizers.train", folder=tmp_path / "calm")
    assert "goes on at step 3" in train(tmp_path / "struck", 3, script=SEVERAL)
    numpy.testing.assert_equal(weights_in(tmp_path / "struck"), weights_in(tmp_path / "calm"))


def test_pytorch_can_be_imported_after_paddle():
    code = "import shardkeep.paddle as a, shardkeep.torch as b; print(a.init().rank, b.init().rank)"
    result = run("python", "-c", code)
    assert (result.returncode, result.stdout) == (0, "0 0\n"), result.stderr
