"""The runtime for Kubeflow's TrainJob."""

import contextlib
import json

import yaml
from kubeflow_trainer_api.models import TrainerV1alpha1ClusterTrainingRuntime

from tests.support.processes import BIN, DEADLINE, ROOT, daemon, started

RUNTIME = yaml.safe_load((ROOT / "deploy/kubeflow/runtime.yaml").read_text())
JOBS = {
    job["name"]: job["template"] for job in RUNTIME["spec"]["template"]["spec"]["replicatedJobs"]
}


def test_it_fits_kubeflows_schema():
    # The models drop a field that the schema lacks, and refuse a value of another type.
    assert TrainerV1alpha1ClusterTrainingRuntime.from_dict(RUNTIME).to_dict() == RUNTIME


def test_kubernetes_accepts_its_jobs(control_plane):
    for name, template in JOBS.items():
        spec = template["spec"] | {"completionMode": "Indexed", "completions": 2}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}
        control_plane.kubectl("create", "--dry-run=server", "-f-", text=json.dumps(job))


def test_its_command_trains_on_two_nodes(tmp_path):
    (container,) = JOBS["node"]["spec"]["template"]["spec"]["containers"]
    command = [*container["command"], str(ROOT / "tests/support/kept_script.py"), str(tmp_path)]
    flags = "--listen", "127.0.0.1:0", "--state", tmp_path / "db"
    with daemon("shardkeep-coordinator", *flags) as coordinator, contextlib.ExitStack() as stack:
        shared = {"SHARDKEEP_COORDINATOR": coordinator.address, "TRAIN_JOB": "it"}
        shared |= {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PATH": f"{BIN}:/usr/bin:/bin"}
        nodes = [
            stack.enter_context(started(command, shared | {"PET_NODE_RANK": rank})) for rank in "01"
        ]
        assert [node.wait(DEADLINE) for node in nodes] == [0, 0]
    assert len(list(tmp_path.glob("final-*"))) == 2
