"""Builds the image with Podman, and runs a pod's containers on it as a kubelet would."""

import base64
import contextlib
import re
import shutil
import ssl
import subprocess
import sysconfig
from pathlib import Path

from tests.support.processes import DEADLINE, ROOT, started

PODMAN = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs", "--events-backend=none"]
RUN = [*PODMAN, "run", "--rm", "--pull=never", "--ulimit=nofile=4096", "--ulimit=nproc=4096"]
BASE = "localhost/shardkeep-test-base"
BUILD_DEADLINE = 3000
# What the editable install calls it. Under another name, a build would find nothing in ccache.
COMPILER = sysconfig.get_config_var("CXX").split()[0]


def output_of(*command, **options):
    options = {"stdout": subprocess.PIPE, "text": True, "timeout": BUILD_DEADLINE, **options}
    result = subprocess.run(list(map(str, command)), **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def import_image(name, *tar_arguments):
    with subprocess.Popen(["tar", "-c", *tar_arguments], stdout=subprocess.PIPE) as tar:
        output_of(*PODMAN, "import", f"--change=ENV CXX={COMPILER}", "-", name, stdin=tar.stdout)
    assert tar.returncode == 0


def make_base(folder):
    """From Debian's packages, so that no registry of images is needed."""
    if subprocess.run([*PODMAN, "image", "exists", BASE], timeout=DEADLINE).returncode == 0:
        return
    output_of("debootstrap", "--variant=minbase", "bookworm", folder)
    shutil.copy(ssl.get_default_verify_paths().cafile, folder / "etc/trusted.crt")
    (folder / "etc/pip.conf").write_text("[global]\ncert = /etc/trusted.crt\ntimeout = 180\n")
    import_image(BASE, "-C", folder, ".")


def build_image(name, **arguments):
    cache = output_of("ccache", "--get-config=cache_dir").strip()
    flags = ["--pull-never", "--network=host", "--layers", f"--volume={cache}:/root/.cache/ccache"]
    flags += ["--ulimit=nofile=4096", "--ulimit=nproc=4096"]
    flags += [f"--build-arg={key}={value}" for key, value in {"BASE": BASE, **arguments}.items()]
    output_of(*PODMAN, "build", *flags, "-f", ROOT / "deploy/Dockerfile", "-t", name, ROOT)
    return name


class Pod(contextlib.ExitStack):
    """Runs on `host`. Its claims are folders in `folder`, and `names` is its DNS."""

    def __init__(self, namespace, pod, host, folder, names):
        super().__init__()
        self._namespace, self._host, self._names = namespace, host, names
        self._spec, self._metadata = pod["spec"], pod["metadata"]
        self.name = self._metadata["name"]
        self._folder = folder / self.name
        self._folder.mkdir()
        self._volumes = {volume["name"]: self._make(volume) for volume in self._spec["volumes"]}

    def start(self):
        for container in self._spec.get("initContainers", []):
            output_of(*self._command(container))
        log = self.enter_context((self._folder / "log").open("w"))
        (container,) = self._spec["containers"]
        command = self._command(container)
        self.process = self.enter_context(started(command, stdout=log, stderr=log))
        self.callback(output_of, *PODMAN, "rm", "--force", "--ignore", "--time=0", self.name)
        return self

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def signal(self, name):
        output_of(*PODMAN, "kill", f"--signal={name}", self.name)

    def execute(self, *command):
        return output_of(*PODMAN, "exec", self.name, *command)

    def fetch(self, port_name, path):
        """Returns the page, or nothing if it fails."""
        assert self.process.poll() is None, self.log
        ports = {
            port["name"]: port["containerPort"] for port in self._spec["containers"][0]["ports"]
        }
        page = f"http://{self._host.address}:{ports[port_name]}{path}"
        command = [*self._host.prefix, "curl", "--noproxy", "*", "-sf", page]
        return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE).stdout

    def is_ready(self):
        probe = self._spec["containers"][0]["readinessProbe"]["httpGet"]
        return self.fetch(probe["port"], probe["path"])

    def _make(self, volume):
        claim = volume.get("persistentVolumeClaim")
        path = self._folder.parent / claim["claimName"] if claim else self._folder / volume["name"]
        path.mkdir(exist_ok=True)
        path.chmod(0o777)
        if secret := volume.get("secret"):
            for key, value in self._namespace.get("secret", secret["secretName"])["data"].items():
                (path / key).write_bytes(base64.b64decode(value))
                (path / key).chmod(secret["defaultMode"])
                shutil.chown(path / key, group=self._spec["securityContext"]["fsGroup"])
        return path

    def _value(self, variable):
        if "value" in variable:
            return variable["value"]
        field = variable["valueFrom"]["fieldRef"]["fieldPath"]
        if found := re.fullmatch(r"metadata\.(\w+)\['(.*)'\]", field):
            return self._metadata[found[1]][found[2]]
        return {"status.podIP": self._host.address, "spec.nodeName": self._host.prefix[-1]}[field]

    def _command(self, container):
        variables = {entry["name"]: self._value(entry) for entry in container.get("env", [])}
        user = self._spec["securityContext"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        flags = [f"--name={self.name}", f"--network=ns:{Path('/run/netns', self._host.prefix[-1])}"]
        flags += [f"--user={user['runAsUser']}:{user['runAsGroup']}", "--cap-drop=all"]
        flags += ["--read-only", "--read-only-tmpfs=false", f"--hostname={self.name}"]
        flags += [f"--workdir={container['workingDir']}"] if "workingDir" in container else []
        flags += [f"--add-host={name}:{address}" for name, address in self._names.items()]
        flags += [f"--env={name}={value}" for name, value in variables.items()]
        for mount in container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            flags.append(f"--volume={self._volumes[mount['name']]}:{mount['mountPath']}:{mode}")
        words = [*container["command"], *container.get("args", [])]
        expanded = [re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], w) for w in words]
        return [*RUN, *flags, container["image"], *expanded]
