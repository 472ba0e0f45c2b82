"""The chart's pods, as the controllers make them, run on the image."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.deploy.containers import BASE, PODMAN, RUN, Pod, build_image, import_image, output_of
from tests.support.certificates import Authority
from tests.support.processes import DEADLINE, eventually

SCRIPT = ["/opt/shardkeep/examples/gpt.py", "--resilient", "--steps", 400, "--width", 64]
INDEX = "batch.kubernetes.io/job-completion-index"


class Release(contextlib.ExitStack):
    """A job of two pods on two hosts, with the coordinator on the first."""

    def __init__(self, namespace, hosts, folder):
        super().__init__()
        self._namespace, self._hosts, self._folder = namespace, hosts, folder

    def install(self, image, security=None, **job):
        repository, tag = image.split(":")
        job |= {
            "command": [*SCRIPT, "--losses", "/data/losses"],
            "env": [{"name": "SHARDKEEP_INJECT_DELAY", "value": "vote=100ms"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
            "volumeMounts": [{"name": "data", "mountPath": "/data"}],
        }
        values = {"image": {"repository": repository, "tag": tag}, "job": job}
        self._namespace.install("it", {**values, "security": security or {}})
        self.coordinator = self._run(self._namespace.pods("coordinator", 1)[0], 0)
        self.members = [self.start_member(index) for index in range(2)]
        for pod in (self.coordinator, *self.members):
            eventually(pod.is_ready)

    def start_member(self, index):
        pods = self._namespace.pods("job", 2)
        return self._run(
            next(p for p in pods if p["metadata"]["labels"][INDEX] == str(index)), index
        )

    def _run(self, pod, host):
        names = {f"it-coordinator.{self._namespace.name}.svc": self._hosts[0].address}
        pod = Pod(self._namespace, pod, self._hosts[host], self._folder, names)
        return self.enter_context(pod).start()

    def steps(self):
        text = self.members[0].fetch("metrics-0", "/metrics")
        return float(re.search(r'steps_total\{outcome="committed"\} (\S+)', text)[1])

    def await_steps(self, more):
        goal = self.steps() + more
        eventually(lambda: self.steps() >= goal)

    def replace_second(self):
        self._namespace.kubectl("delete", "pod", self.members[1].name)
        self.members[1] = self.start_member(1)
        names = {pod["metadata"]["name"] for pod in self._namespace.pods("job", 2)}
        assert names == {member.name for member in self.members}

    def finish(self):
        for member in self.members:
            assert member.process.wait(DEADLINE) == 0, member.log


@pytest.fixture
def release(namespace, hosts, tmp_path):
    with Release(namespace, hosts, tmp_path) as made:
        yield made


def test_a_lost_pod_is_replaced_alone_and_costs_no_step(release, image, tmp_path):
    release.install(image)
    release.await_steps(20)
    assert "tokens/s" in release.members[0].execute("shardkeep", "top")
    release.members[1].signal("KILL")
    release.replace_second()
    release.finish()
    (calm := tmp_path / "calm").mkdir(0o777)
    calm.chmod(0o777)
    alone = ("--network=none", f"--volume={calm}:/calm", "--env=OMP_NUM_THREADS=1", image)
    output_of(*RUN, *alone, "shardkeep", "run", "-n", 2, *SCRIPT, "--losses", "/calm/losses")
    for name in ("losses.0", "losses.1"):
        assert (tmp_path / "data" / name).read_text() == (calm / name).read_text()


def test_under_tls_an_evicted_pod_hands_over_and_the_job_grows_back(
    release, image, namespace, tmp_path
):
    authority = Authority(tmp_path / "tls")
    for secret, names in [
        ("coordinator", ("coordinator.shardkeep", "admin.shardkeep")),
        ("job", ("it.job.shardkeep",)),
    ]:
        files = zip(("ca.crt", "tls.crt", "tls.key"), authority.issue(*names).values(), strict=True)
        namespace.kubectl(
            "create", "secret", "generic", secret, *(f"--from-file={k}={v}" for k, v in files)
        )
    tls = {"enabled": True, "coordinatorSecret": "coordinator", "jobSecret": "job"}
    release.install(image, {"token": {"enabled": False}, "tls": tls}, minMembers=1, replicas=0)
    release.await_steps(10)
    release.members[1].signal("TERM")
    assert release.members[1].process.wait(DEADLINE) == 143
    assert "has left the job" in release.members[1].log
    release.await_steps(5)
    release.replace_second()
    eventually(release.members[1].is_ready)
    status = json.loads(release.coordinator.execute("shardkeep", "status", "--json"))
    assert [member["rank"] for member in status["former_members"]] == [1]
    release.finish()
    losses = [float(line) for line in (tmp_path / "data/losses.0").read_text().split()]
    assert (len(losses), losses[-1] < 0.7 * losses[0]) == (400, True)


def test_the_image_does_not_run_as_root(image):
    assert output_of(*RUN, "--network=none", image, "id", "-u") == "10001\n"


@pytest.mark.usefixtures("image")
def test_the_cuda_image_has_the_kernels(tmp_path):
    toolkit = Path(shutil.which("nvcc") or pytest.skip("no CUDA toolkit")).resolve().parents[1]
    unused = [
        f"--exclude=lib{name}*" for name in ("cublas", "cufft", "curand", "cus", "npp", "nvrtc")
    ]
    moved = ("--transform=s,^\\.,usr/local/cuda,S", "-C", toolkit, ".")
    import_image("localhost/shardkeep-test-cuda", *unused, *moved)
    recipe = f"FROM {BASE}\nCOPY --from=localhost/shardkeep-test-cuda /usr/local /usr/local\n"
    (tmp_path / "Dockerfile").write_text(recipe)
    output_of(*PODMAN, "build", "--pull-never", "-t", "localhost/shardkeep-test-toolkit", tmp_path)
    image = build_image("localhost/shardkeep-cuda:test", TOOLKIT="localhost/shardkeep-test-toolkit")
    script = "shardkeep run --device cuda true 2>&1; true"
    assert "driver" in output_of(*RUN, "--network=none", image, "sh", "-c", script)
