"""The tutorial's own code and commands, and what the manual quotes from the source."""

import contextlib
import json
import re
import signal
import subprocess

import safetensors.torch

from tests.support.processes import BIN, DEADLINE, ROOT, environment, eventually, run, started
from tools import reference

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


class Terminals(contextlib.ExitStack):
    """Types the tutorial's commands in their order, with `values` in place of its capitals."""

    def __init__(self, folder):
        super().__init__()
        self.values = {}
        self.commands = re.findall(r"```sh\n(.*?)\n```", TUTORIAL, re.S)
        self._folder = folder
        self._variables = {"PATH": f"{BIN}:/usr/bin:/bin"}

    def _next(self):
        return re.sub(r"\b(ADDRESS|PID)\b", lambda word: self.values[word[1]], self.commands.pop(0))

    def run(self):
        options = {"cwd": self._folder, "env": environment(**self._variables), "timeout": DEADLINE}
        return subprocess.check_output(["bash", "-ec", self._next()], text=True, **options)

    def start(self, **variables):
        """Returns the process, and a function that returns its output."""
        log = self._folder / f"output-{len(self.commands)}"
        output = self.enter_context(log.open("w"))
        options = {"cwd": self._folder, "stdout": output, "stderr": output}
        command = started(
            ["bash", "-c", f"exec {self._next()}"], self._variables | variables, **options
        )
        return self.enter_context(command), log.read_text


def test_the_tutorial(tmp_path):
    for name, code in re.findall(r"Save this as `(.*?)`:\n\n```python\n(.*?)```", TUTORIAL, re.S):
        (tmp_path / name).write_text(code)
    with Terminals(tmp_path) as terminals:
        first, output = terminals.start()
        eventually(lambda: "step 20 on 2 ranks" in output())
        terminals.values["ADDRESS"] = address = re.search(r"--coordinator (\S+)", output())[1]
        status = json.loads(run("shardkeep", "status", "--json", "--coordinator", address).stdout)
        terminals.values["PID"] = str(status["members"][1]["worker_pid"])
        assert terminals.values["PID"] in terminals.run()
        terminals.run()
        lines = output().count("on 2 ranks")
        eventually(lambda: output().count("on 2 ranks") >= lines + 2)
        assert not list(tmp_path.glob("ckpt/step-*"))

        second, _ = terminals.start(SHARDKEEP_COORDINATOR=address)
        eventually(lambda: "on 3 ranks" in output())
        initial = float(re.search(r"step 0 on 2 ranks: loss (\S+)", output())[1])
        assert float(terminals.run().split()[-1]) < initial / 2

        first.send_signal(signal.SIGINT)
        assert first.wait(DEADLINE) == 130
        second.wait(DEADLINE)
        steps = re.search(r"Its state after (\d+) steps is saved", output())[1]
        third, output = terminals.start()
        eventually(lambda: "on 1 ranks" in output())
        assert f"resuming at step {steps} " in output()
        third.send_signal(signal.SIGINT)
        assert third.wait(DEADLINE) == 130
        terminals.run()
        assert terminals.commands == []
    assert len(safetensors.torch.load_file(tmp_path / "ckpt/model.safetensors")) == 4


def test_the_metrics_page_is_as_the_source_writes_it():
    assert reference.METRICS.read_text() == reference.metrics()


def test_troubleshooting_quotes_messages_that_exist():
    folders = ("client", "common", "server", "worker")
    paths = [p for name in folders for p in (ROOT / name).rglob("*") if p.suffix in (".cc", ".py")]
    # A long message is written as several strings in a row.
    source = re.sub(r'",?\s+f?"', "", "".join(path.read_text() for path in paths))
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    assert len(quoted) > 10
    assert [words for words in quoted if words not in source] == []
