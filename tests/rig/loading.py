"""Gives this process the rig: PyTorch's device "rig", and a worker on the same imitated GPU."""

import ctypes
import importlib.util
import os
import sys

import torch

from tests.rig import composites, device_module
from tests.rig.controls import BUILD, NATIVE

# The fields of DLPack's DLManagedTensor start with a pointer, and then the device's type.
_DEVICE_TYPE_OFFSET = ctypes.sizeof(ctypes.c_void_p)
_EXTENSION_DEVICE = 12  # kDLExtDev, which PyTorch takes for its PrivateUse1.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def load():
    """Call it before anything imports Shardkeep."""
    assert "shardkeep" not in sys.modules, "Shardkeep was imported before the rig"
    os.environ["SHARDKEEP_DEVICE"] = "cuda"
    _replace_extension()
    torch.utils.rename_privateuse1_backend("rig")
    torch._register_device_module("rig", device_module)
    ctypes.CDLL(BUILD / "librig_backend.so").RigRegister()
    composites.register()


def _replace_extension():
    spec = importlib.util.spec_from_file_location("shardkeep._native", NATIVE)
    native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    weights, arena_at = native.Model.weights, native.Model.arena_at
    native.Model.weights = lambda model, index: _as_rig_memory(weights(model, index))
    native.Model.arena_at = lambda model, at, count: _as_rig_memory(arena_at(model, at, count))


def _as_rig_memory(exported):
    """The extension says that the arena is CUDA's."""
    capsule = exported.__dlpack__() if hasattr(exported, "__dlpack__") else exported
    address = _capsule_pointer(capsule, b"dltensor") + _DEVICE_TYPE_OFFSET
    ctypes.c_int32.from_address(address).value = _EXTENSION_DEVICE
    return capsule
