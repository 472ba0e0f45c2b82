"""Streams for loops that also run on the CPU, as their own reference. There these do nothing."""

import contextlib

import torch

from tests.rig import controls


def on_device():
    return torch.get_default_device().type != "cpu"


def used_here(tensor):
    """Tells the allocator that the current stream uses a tensor that another has made."""
    if on_device():
        tensor.record_stream(torch.accelerator.current_stream())
    return tensor


class Side:
    """A second stream. The one that is current when it is made is called home."""

    def __init__(self):
        self.home = torch.accelerator.current_stream() if on_device() else None
        self.stream = torch.Stream() if on_device() else None

    def fork(self):
        if on_device():
            self.stream.wait_stream(self.home)

    def join(self):
        if on_device():
            self.home.wait_stream(self.stream)

    def current(self):
        return self.stream if on_device() else contextlib.nullcontext()

    @contextlib.contextmanager
    def between_fork_and_join(self):
        self.fork()
        with self.current():
            yield
        self.join()

    @contextlib.contextmanager
    def ahead_of_home(self):
        """The block runs on this stream, which gets as far as it can before home goes on."""
        self.fork()
        with controls.held(self.home) if on_device() else contextlib.nullcontext():
            with self.current():
                yield
            if on_device():
                controls.run_ahead(self.stream)
        self.join()

    def let_home_run_ahead(self):
        if on_device():
            controls.run_ahead(self.home)


def paused_at_the_update(first=None):
    return controls.paused_at_the_update(first) if on_device() else contextlib.nullcontext()
