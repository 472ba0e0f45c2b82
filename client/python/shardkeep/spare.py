"""Runs a script for `shardkeep run --spares`, either at once or after waiting as a spare.

A trainer notes which modules it imports. A spare imports the installed ones among them, waits for
the launcher to send it a trainer's variables, and then runs the script. If an import has read a
variable that now has another value, the spare starts Python anew instead.
"""

import contextlib
import importlib
import json
import os
import select
import signal
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_STOP_SIGNALS = signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2
_SECONDS_BETWEEN_LOOKS = 0.2
_Environ: Any = type(os.environ)
# An event is a module's name, or else a variable that the script has set, with its value.
Event = str | tuple[str, str]


def is_installed(path: str | None) -> bool:
    """The script's own modules may do anything as they are imported, so a spare leaves them."""
    folders = [sysconfig.get_path("stdlib"), os.path.dirname(__file__)]
    folders += [
        folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))
    ]
    return path is not None and path.startswith(tuple(os.path.join(own, "") for own in folders))


def _is_importing() -> bool:
    """Returns whether the innermost module that is being run is an installed one."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and is_installed(frame.f_code.co_filename)


class _Record:
    """Notes a trainer's events in their order. It sees imports as a finder that finds none."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def find_spec(self, name: str, *_: Any) -> None:
        self.events.append(name)

    def start(self, earlier: list[Event]) -> None:
        events = self.events = earlier
        known = dict(os.environ)  # Some libraries clear all variables, and set them again.

        class Recording(_Environ):  # type: ignore[misc]
            def __setitem__(self, name: str, value: str) -> None:
                super().__setitem__(name, value)
                is_new = known.get(name) != value and not name.startswith("SHARDKEEP_")
                if is_new and not _is_importing():
                    events.append((name, value))
                known[name] = value

        os.environ.__class__ = Recording
        sys.meta_path.insert(0, self)

    def publish(self) -> None:
        os.environ.__class__ = _Environ
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        files = {name: vars(module).get("__file__") for name, module in _modules()}
        events = [e for e in self.events if not isinstance(e, str) or is_installed(files.get(e))]
        while events and not isinstance(events[-1], str):
            events.pop()  # No import has seen this variable.
        path = _path_of(os.getpid())
        with contextlib.suppress(OSError):  # The spares then do no imports, which only costs time.
            path.with_suffix(".part").write_text(json.dumps(events))
            path.with_suffix(".part").replace(path)


_records: list[_Record] = []


def publish_imports() -> None:
    """Tells the spares what to import. A loop calls this after each iteration."""
    while _records:
        _records.pop().publish()


def _modules() -> list[tuple[str, types.ModuleType]]:
    return [(n, m) for n, m in list(sys.modules.items()) if isinstance(m, types.ModuleType)]


def _path_of(trainer: int) -> Path:
    return Path(os.environ["SHARDKEEP_IMPORTS"], f"imports-{trainer}.json")


class _Listed(str):
    """Is a variable's name that comes from a copy of the whole environment."""


@contextlib.contextmanager
def _noting_reads() -> Iterator[set[str]]:
    """Yields the names of the variables that are read one by one."""
    names: set[str] = set()

    class Noting(_Environ):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            if not isinstance(name, _Listed):
                names.add(name)
            value: str = super().__getitem__(name)
            return value

        def __iter__(self) -> Iterator[str]:
            return map(_Listed, super().__iter__())

    os.environ.__class__ = Noting
    try:
        yield names
    finally:
        os.environ.__class__ = _Environ


def _is_called(orders: int, seconds: float = 0) -> bool:
    return bool(select.select([orders], [], [], seconds)[0])


def _replay(orders: int, trainer: int) -> list[Event]:
    """Repeats a trainer's events until this spare is called, and returns those that it has."""
    path = _path_of(trainer)
    while not path.exists():
        if _is_called(orders, _SECONDS_BETWEEN_LOOKS):
            return []
    done: list[Event] = []
    for event in json.loads(path.read_text()):
        if _is_called(orders):
            break
        if isinstance(event, str):
            with contextlib.suppress(Exception):  # The script will meet that error itself.
                importlib.import_module(event)
        else:
            os.environ[event[0]] = event[1]
        done.append(event)
    return done


def _wait_as_spare(orders: int, trainer: int) -> list[Event]:
    """Returns once this process is a trainer, with the imports that it has done."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _STOP_SIGNALS}
    first = dict(os.environ)
    with _noting_reads() as read:
        events = _replay(orders, trainer)
    with open(orders, "rb") as pipe:
        entries = os.fsdecode(pipe.read()).split("\0")[:-1]
    if not entries:
        os._exit(0)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    given = dict(entry.split("=", 1) for entry in entries)
    changed = {name for name, value in given.items() if first.get(name) != value}
    # The script sets these again, and may have made them from its rank.
    scripts = {event[0] for event in events if not isinstance(event, str)}
    if changed & read or (scripts and "LOCAL_RANK" in changed):
        del first["SHARDKEEP_SPARE"]
        os.execve(sys.executable, sys.orig_argv, first | given)
    for name in {*scripts, "SHARDKEEP_SPARE"}:
        del os.environ[name]
    os.environ.update({name: first[name] for name in scripts & first.keys()} | given)
    os.environ["SHARDKEEP_WAS_SPARE"] = "1"
    return events


def main() -> None:
    del sys.argv[0]
    script = os.path.abspath(sys.argv[0])
    sys.path[0] = os.path.dirname(os.path.realpath(script))
    spare = os.environ.get("SHARDKEEP_SPARE")
    earlier = _wait_as_spare(*map(int, spare.split())) if spare else []
    _records.append(_Record())
    _records[0].start(earlier)
    # The module must outlive this call, as a script's variables outlive its last line.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = script
    exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))


if __name__ == "__main__":
    importlib.import_module("shardkeep.spare").main()  # Loops call that copy of this module.
