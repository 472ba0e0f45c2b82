"""Starts scripts as forks of one process that has imported PyTorch, which takes each many seconds.

A script opts in by importing `tests.support.warm` first. The process that was started then only
stands in for the fork: it passes signals on, ends as the fork does, and takes it along if killed.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import json
import os
import selectors
import signal
import socket
import sys
import tempfile
from pathlib import Path

VARIABLE = "TEST_ZYGOTE"
COLD_START = {VARIABLE: os.devnull}  # With this environment a script starts in the ordinary way.
NAMESPACES = "/proc/self/ns/net", "/proc/self/ns/mnt"
PR_SET_PDEATHSIG = 1


def address_in(folder):
    """A process in another user namespace finds nothing there, and starts in the ordinary way."""
    return Path(folder, os.readlink("/proc/self/ns/user"))


@contextlib.contextmanager
def zygote(*modules):
    """It also imports the given modules."""
    from unittest import mock

    from tests.support.processes import started  # Not for every script that starts.

    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address_in(folder)))
        listener.listen()
        code = f"from {__name__} import serve; serve({listener.fileno()}, {modules})"
        with started([sys.executable, "-u", "-c", code], pass_fds=[listener.fileno()]):
            listener.close()
            with mock.patch.dict(os.environ, {VARIABLE: folder}):
                yield


def stand_in():
    """Returns only if there is no zygote."""
    if VARIABLE not in os.environ or not (address := address_in(os.environ[VARIABLE])).exists():
        return
    passed_on = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGCONT}
    passed_on |= {signal.SIGUSR1, signal.SIGUSR2, signal.SIGRTMIN + 1}
    signal.pthread_sigmask(signal.SIG_BLOCK, passed_on)
    line = socket.socket(socket.AF_UNIX)
    line.connect(str(address))
    socket.send_fds(line, [b"\n"], [0, 1, 2, *(os.open(path, os.O_RDONLY) for path in NAMESPACES)])
    line.sendall(json.dumps([sys.argv, dict(os.environ), os.getcwd()]).encode() + b"\n")
    (fork,) = socket.recv_fds(line, 1, 1)[1]

    def pass_on(number, _):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(fork, number)

    for number in passed_on:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, passed_on)
    code = int(line.makefile().readline())
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def serve(descriptor, modules):
    _end_with_parent()
    gc.disable()
    preloaded = {}
    atexit.register(_leave_standing, preloaded)  # Registered first, it runs last.
    import numpy
    import torch._dynamo
    import torch.distributed.tensor.parallel

    for name in modules:
        importlib.import_module(name)
    libraries = "numpy", "sympy", "torch", "triton", *(name.partition(".")[0] for name in modules)
    preloaded |= {
        name: module for name, module in sys.modules.items() if name.startswith(libraries)
    }
    # This skips the static destructors of the libraries so far, and not those of later ones.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    gc.freeze()
    gc.enable()
    descriptors, (sys.argv, variables, directory) = _fork_on_request(
        socket.socket(fileno=descriptor)
    )
    _end_with_parent()
    for target, stream in enumerate(descriptors[:3]):
        os.dup2(stream, target)
    for path, namespace in zip(NAMESPACES, descriptors[3:], strict=True):
        if not os.path.samestat(os.stat(path), os.fstat(namespace)):
            assert ctypes.CDLL(None).setns(namespace, 0) == 0, f"cannot enter the caller's {path}"
    for received in descriptors:
        os.close(received)
    os.environ.clear()
    os.environ.update(variables)
    del os.environ[VARIABLE]  # What the script spawns imports it again.
    os.chdir(directory)
    torch.seed()  # Or all ranks would draw the same weights, which hides faults.
    numpy.random.seed()
    script = Path(sys.argv[0])
    sys.path[0] = str(script.parent)
    sys.modules["tests.support.warm"] = sys.modules[__name__]
    names = vars(sys.modules["__main__"])
    names["__file__"] = str(script)
    exec(compile(script.read_text(), script, "exec"), names)


def _leave_standing(modules):
    """Keeps Python from taking these modules apart at exit, which takes half a second."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))
    for name in modules:
        sys.modules.pop(name, None)


def _end_with_parent():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _fork_on_request(listener):
    """Returns in each fork, with its streams and namespaces, and what else it was asked for."""
    with listener, selectors.PollSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while True:
            # Ends come first: a script that has been killed must not meet its successor.
            if ended := [key.data for key, _ in selector.select() if key.data]:
                _reap(selector, *ended[0])
                continue
            line = listener.accept()[0]
            descriptors = socket.recv_fds(line, 1, 3 + len(NAMESPACES))[1]
            with line.makefile() as file:
                request = file.readline()
            if request and (pid := os.fork()) == 0:
                os.setpgid(0, 0)
                for other, fork, _ in {key.data for key in selector.get_map().values()} - {None}:
                    other.close()
                    os.close(fork)
                line.close()
                return descriptors, json.loads(request)
            for received in descriptors:
                os.close(received)
            if request:
                fork = os.pidfd_open(pid)
                for watched in (line, fork):
                    selector.register(watched, selectors.EVENT_READ, (line, fork, pid))
                with contextlib.suppress(OSError):
                    socket.send_fds(line, [b"\n"], [fork])


def _reap(selector, line, fork, pid):
    """After the end of a fork or of its stand-in."""
    os.kill(pid, signal.SIGKILL)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    selector.unregister(line)
    selector.unregister(fork)
    os.close(fork)
    with contextlib.suppress(OSError), line:
        line.sendall(f"{code}\n".encode())
