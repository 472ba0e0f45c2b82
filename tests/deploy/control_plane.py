"""Kubernetes' etcd, API server and controllers, on loopback. Its pods stay pending."""

import contextlib
import json
import secrets
import subprocess

from tests.support.certificates import Authority
from tests.support.processes import DEADLINE, ROOT, eventually, started, taken_port

CHART = ROOT / "deploy/helm/shardkeep"
FOREIGN_KINDS = [
    ("PodMonitor", "monitoring.coreos.com", "v1"),
    ("PrometheusRule", "monitoring.coreos.com", "v1"),
    ("PodGroup", "scheduling.volcano.sh", "v1beta1"),
]


def free_port():
    with taken_port(listening=False) as address:
        return address.split(":")[1]


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self._processes = []
        self._config = folder / "kubeconfig"

    def start(self):
        store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
        token = secrets.token_hex()
        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        tls = Authority(self.folder / "tls").issue("localhost")
        authority, certificate, key = tls.values()
        server = {"server": f"https://localhost:{port}", "certificate-authority": authority}
        config = {
            "clusters": [{"name": "it", "cluster": server}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        self._config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        self._config.chmod(0o600)
        self._start(
            f"etcd --listen-client-urls={store} --advertise-client-urls={store} "
            f"--listen-peer-urls=http://127.0.0.1:{peer} --unsafe-no-fsync"
        )
        self._start(
            f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --secure-port={port} "
            f"--tls-cert-file={certificate} --tls-private-key-file={key} --token-auth-file=tokens "
            f"--service-account-key-file={certificate} --service-account-signing-key-file={key} "
            "--service-account-issuer=test --endpoint-reconciler-type=none "
            "--advertise-address=192.0.2.9 --service-cluster-ip-range=198.51.100.0/24"
        )
        eventually(self._is_ready)
        self._start(
            "kube-controller-manager --kubeconfig=kubeconfig --leader-elect=0 --secure-port=0"
        )
        for kind in FOREIGN_KINDS:
            self.kubectl("apply", "-f-", text=json.dumps(definition_of(*kind)))
        self.kubectl("wait", "--for=condition=established", "crd", "--all")
        return self

    def _start(self, command):
        log = self.enter_context((self.folder / f"{command.split()[0]}.log").open("w"))
        process = started(command.split(), cwd=self.folder, stderr=log)
        self._processes.append(self.enter_context(process))

    def _is_ready(self):
        assert all(process.poll() is None for process in self._processes), f"see {self.folder}"
        return self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0

    def attempt(self, program, *arguments, text=None):
        command = [program, f"--kubeconfig={self._config}", *map(str, arguments)]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=DEADLINE)

    def kubectl(self, *arguments, text=None):
        result = self.attempt("kubectl", *arguments, text=text)
        assert result.returncode == 0, result.stderr
        return result.stdout


def definition_of(kind, group, version):
    """It has no schema."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Namespace:
    """A new one, which admits only pods that meet the strictest Pod Security Standard."""

    def __init__(self, plane):
        self._plane = plane
        self.name = f"test-{secrets.token_hex(4)}"
        plane.kubectl("create", "namespace", self.name)
        plane.kubectl("label", "ns", self.name, "pod-security.kubernetes.io/enforce=restricted")

    def kubectl(self, *arguments):
        return self._plane.kubectl("-n", self.name, *arguments)

    def get(self, *what):
        return json.loads(self.kubectl("get", "-ojson", *what))

    def try_install(self, release, values):
        arguments = ("upgrade", "--install", release, CHART, "-n", self.name, "-f-")
        return self._plane.attempt("helm", *arguments, text=json.dumps(values))

    def install(self, release, values):
        result = self.try_install(release, values)
        assert (result.returncode, result.stderr) == (0, "")

    def pods(self, component, count):
        """Waits until the controllers have made so many. A job's come by index."""

        def probe():
            pods = self.get("pods", f"-lapp.kubernetes.io/component={component}")["items"]
            pods = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
            return len(pods) == count and pods

        return eventually(probe)
