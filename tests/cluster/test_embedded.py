"""Scripts that start no daemon, and machines without a GPU."""

import contextlib
import subprocess

import pytest
import torch

from tests.support.processes import DEADLINE, ROOT, run, started, taken_port, words
from tests.support.zygote import COLD_START

LOOPS = ROOT / "tests/support/loops_script.py"
CPU = {"SHARDKEEP_DEVICE": "cpu"}
ON_LOOPBACK = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
LAUNCHERS = {
    "torchrun": ("torchrun", "--nproc-per-node=2", *ON_LOOPBACK),
    "run": ("shardkeep", "run", "-n", 2, "--mode", "embedded", "--grace", 60),
}


def agreeing(ranks):
    return [f"rank {rank} of {ranks} agrees on cpu" for rank in range(ranks)]


@pytest.mark.parametrize(
    ("command", "ranks"), [(("python",), 1), (LAUNCHERS["torchrun"], 2), (LAUNCHERS["run"], 2)]
)
def test_the_basic_loops_agree(command, ranks, tmp_path):
    start = {} if command[0] == "shardkeep" else COLD_START  # The demo's test has that one's.
    result = run(*command, LOOPS, TMPDIR=str(tmp_path), **CPU, **start)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == agreeing(ranks)
    assert not list(tmp_path.glob("shardkeep-*"))


def test_two_nodes_of_torchrun_on_two_hosts(hosts):
    with contextlib.ExitStack() as stack:
        nodes = []
        for index, host in enumerate(hosts):
            rendezvous = (f"--master-addr={hosts[0].address}", "--master-port=29500")
            flags = ("--nnodes=2", f"--node-rank={index}", "--nproc-per-node=2", *rendezvous)
            command = [*host.without_token, *words("torchrun", *flags, LOOPS)]
            nodes.append(stack.enter_context(started(command, CPU, stdout=subprocess.PIPE)))
        output = "".join(node.communicate(timeout=DEADLINE)[0].decode() for node in nodes)
        assert [node.returncode for node in nodes] == [0, 0]
    assert sorted(output.splitlines()) == agreeing(4)


@pytest.fixture
def script(tmp_path):
    def write(source):
        path = tmp_path / "script.py"
        path.write_text(f"{PRELUDE}\n{source}\n")
        return path

    return write


PRELUDE = """
import tests.support.warm
import os, sys, torch
import shardkeep.torch as sk
rank = int(os.environ.get("RANK", 0))
model = torch.nn.Linear(1, 1, bias=False)
model.weight.data.zero_()
optimizer = torch.optim.SGD(model.parameters(), 1)

def step():
    model(torch.ones(1) * (1 + 2 * rank)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_process_group_and_a_forked_loader_work_beside_the_worker(script):
    path = script("""
torch.distributed.init_process_group("gloo")
sk.group_sharded_parallel(model, optimizer, "os")
for _ in torch.utils.data.DataLoader(range(3), num_workers=1):
    step()
    torch.distributed.barrier()
assert model.weight.item() == -6
torch.distributed.destroy_process_group()
""")
    result = run(*LAUNCHERS["torchrun"], path)
    assert result.returncode == 0, result.stderr


def test_a_rank_may_exit_right_after_its_last_step(script):
    path = script("""
sk.group_sharded_parallel(model, optimizer, "os_g")
step()
assert rank == 0 or model.weight.item() == -2
""")
    result = run(*LAUNCHERS["torchrun"], path, SHARDKEEP_INJECT_DELAY="update=1s")
    assert result.returncode == 0, result.stderr


def test_a_rank_that_has_ended_stays_for_those_that_read_and_holds_up_no_collective(script):
    path = script("""
torch.distributed.init_process_group("gloo")
sk.group_sharded_parallel(model, optimizer, "p_g_os", segment_size=0)
step()
if rank == 1:
    try:
        torch.distributed.barrier()  # It fails once rank 0 has waited for a lease.
    except RuntimeError:
        print(model.weight.item())
""")
    result = run(*LAUNCHERS["torchrun"], path, SHARDKEEP_LEASE="3", SHARDKEEP_TRANSPORT="gloo")
    assert (result.returncode, result.stdout) == (0, "-2.0\n"), result.stderr


def test_spawned_ranks_take_their_place_from_the_process_group(script, tmp_path):
    path = script(f"""
def main(own):
    global rank
    rank = own
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", rank=own, world_size=2)
    sk.group_sharded_parallel(model, optimizer, "os")
    step()
    assert model.weight.item() == -2

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
""")
    result = run("python", path, **CPU)
    assert result.returncode == 0, result.stderr


def test_a_spawned_loader_may_import_a_script_that_joins_the_job(script):
    path = script("""
job = sk.init()

def name_of_job(_):
    return job.name

if __name__ == "__main__":
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": name_of_job}
    assert list(torch.utils.data.DataLoader([0], **options)) == [job.name]
""")
    result = run("shardkeep", "run", "-n", 1, "--mode", "embedded", path)
    assert result.returncode == 0, result.stderr


def test_ranks_that_torchrun_restarts_find_the_new_coordinator(script):
    path = script("""
sk.group_sharded_parallel(model, optimizer, "os")
step()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
assert model.weight.item() == -2
""")
    result = run(*LAUNCHERS["torchrun"], "--max-restarts=1", path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("action", "code"), [("sys.exit(3)", 3), ("os.kill(os.getpid(), 9)", 137)])
def test_a_rank_that_ends_early_is_named(script, action, code):
    path = script(f"""
sk.group_sharded_parallel(model, optimizer, "os_g")
step()
{action} if rank == 1 else step()
""")
    result = run(*LAUNCHERS["run"], path)
    assert result.returncode == code
    assert "StepAborted: rank 1's" in result.stderr


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2 and WORLD_SIZE is 2"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "Start them with torchrun"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "each process would train alone"),
        ({"SHARDKEEP_TRANSPORT": "nccl", **CPU}, "Use nccl on cuda"),
        ({"SHARDKEEP_LEASE": "soon"}, "Check the SHARDKEEP_ variable"),
    ],
)
def test_wrong_settings_are_explained(script, variables, text):
    result = run("python", script("sk.init()"), **variables)
    assert "UsageError" in result.stderr
    assert text in result.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_asking_for_a_gpu_that_is_not_there_is_explained(script, tmp_path):
    with taken_port(listening=False) as address:
        worker = ("--job=j", "--rank=0", "--world-size=1", f"--socket={tmp_path}/s")
        results = [
            run("shardkeep", "run", "--device", "cuda", "true"),
            run("shardkeep-worker", "--device=cuda", f"--coordinator={address}", *worker),
            run("python", script("sk.init()"), SHARDKEEP_DEVICE="cuda"),
        ]
    for result in results:
        assert result.returncode == 1
        assert "GPU" in result.stderr
        assert "--device cpu" in result.stderr
