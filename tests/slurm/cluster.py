"""A real Slurm, with a controller on `head` and two nodes. `./dev slurm-check` gives it a place."""

import contextlib
import os
import subprocess
import time

from tests.support.processes import BIN, DEADLINE, ROOT, environment, started

ADDRESSES = {"head": "192.0.2.1", "node1": "192.0.2.2", "node2": "192.0.2.3"}
NODES = ("node1", "node2")
PATIENCE = 300  # Slurm looks at its nodes and its time limits only twice a minute.


def patiently(probe):
    end = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < end, f"Slurm has not got there within {PATIENCE} seconds"
        time.sleep(0.5)
    return found


class Slurm(contextlib.ExitStack):
    """Changes the mounts, the name and the network of its host, which must be a private one."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        path = f"{BIN}:{os.environ['PATH']}:/usr/sbin"
        self.variables = environment(SLURM_CONF=str(folder / "slurm.conf"), USER="root", PATH=path)

    def run(self, *command, **variables):
        options = {"capture_output": True, "text": True, "timeout": DEADLINE, "cwd": self.folder}
        result = subprocess.run(list(map(str, command)), env=self.variables | variables, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def start(self):
        is_private = os.getppid() == 1 and self.run("ip", "-o", "link", "show", "up") == ""
        assert is_private, "run this with ./dev slurm-check"
        # The daemons look for their helpers and plugins under /usr.
        self.run(
            "mount", "-t", "overlay", "-o", f"lowerdir={ROOT}/build/slurm/usr:/usr", "-", "/usr"
        )
        self.run("mount", "-t", "tmpfs", "-o", "mode=0755", "-", "/run")
        self._make_network()
        self._write_settings()
        os.mkdir("/run/munge")
        key = "/run/munge/key"
        self.run("mungekey", "--create", f"--keyfile={key}")
        self._serve("munge", "munged", "-F", f"--key-file={key}", "--seed-file=/run/munge/seed")
        patiently(lambda: os.path.exists("/run/munge/munge.socket.2"))
        self._serve("head", "slurmctld-wlm", "-D")
        for node in NODES:
            script = f"hostname {node}; exec slurmd-wlm -D -d /usr/sbin/slurmstepd-wlm"
            self._serve(
                node, "nsenter", f"-n/run/netns/{node}", "unshare", "-u", "sh", "-c", script
            )
        patiently(lambda: self.state_of_nodes() == ["idle", "idle"])
        return self

    def state_of_nodes(self):
        return self.run("sinfo", "--noheader", "--Node", "--format=%t").split()

    def job(self, number):
        fields = self.run("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)

    def set_link(self, node, state):
        self.run("ip", "link", "set", node, state)

    def _make_network(self):
        lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        (self.folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))
        self.run("mount", "--bind", self.folder / "hosts", "/etc/hosts")
        self.run("hostname", "head")
        commands = ["link set lo up", "link add switch up type bridge"]
        commands.append(f"address add {ADDRESSES['head']}/24 dev switch")
        for node in NODES:
            commands += [
                f"netns add {node}",
                f"link add {node} up master switch type veth peer eth0 netns {node}",
                f"-n {node} address add {ADDRESSES[node]}/24 dev eth0",
                f"-n {node} link set eth0 up",
                f"-n {node} link set lo up",
            ]
        for command in commands:
            self.run("ip", *command.split())

    def _write_settings(self):
        settings = {
            "ClusterName": "check",
            "SlurmctldHost": "head",
            "SlurmUser": "root",
            "StateSaveLocation": self.folder,
            "SlurmdSpoolDir": self.folder / "%n",
            "SlurmdPidFile": "/run/%n.pid",
            "MailProg": "/bin/true",
            "ProctrackType": "proctrack/linuxproc",  # It leaves the host's control groups alone.
            "TaskPlugin": "task/affinity",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SlurmdParameters": "config_overrides",
            "SlurmdTimeout": 15,
            "ReturnToService": 2,
            "AuthInfo": "cred_expire=5",  # A requeued job waits so long.
            "NodeName": f"{','.join(NODES)} CPUs={os.cpu_count()}",
            "PartitionName": "all Nodes=ALL Default=YES",
        }
        lines = (f"{name}={value}\n" for name, value in settings.items())
        (self.folder / "slurm.conf").write_text("".join(lines))

    def _serve(self, name, *command):
        log = self.enter_context((self.folder / f"{name}.log").open("w"))
        self.enter_context(started(command, self.variables, stdout=log, stderr=log))
