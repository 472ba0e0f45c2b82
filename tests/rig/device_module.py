"""`torch.rig`: what PyTorch asks of a device's module, as it does of `torch.cuda`."""

import contextlib

import torch

_initialized = True


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def device(_):
    return contextlib.nullcontext()


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def _generator():
    return torch._C._accelerator_getDefaultGenerator(0)


def manual_seed_all(seed):
    _generator().manual_seed(seed)


def get_rng_state(device="rig"):
    return _generator().get_state()


def set_rng_state(state, device="rig"):
    _generator().set_state(state)
