"""Packs PyTorch's tensors, both dense and sparse."""

import ctypes
from typing import Any

import torch

from shardkeep.errors import UsageError
from shardkeep.packing import CODECS, Array, Codec, bytes_at, pack, unpack
from shardkeep.torch import _internals
from shardkeep.torch._meshes.dtensors import is_dtensor
from shardkeep.torch._runtime.job import accelerator_type

_BY_ROW = torch.Tensor.crow_indices, torch.Tensor.col_indices, torch.Tensor.values
_BY_COLUMN = torch.Tensor.ccol_indices, torch.Tensor.row_indices, torch.Tensor.values
# For each layout, these functions return the dense tensors that make it up.
SPARSE_LAYOUTS: dict[torch.layout, Any] = {
    torch.sparse_coo: (_internals.raw_indices, _internals.raw_values),
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


def _encode_sparse(tensor: torch.Tensor) -> Array:
    parts = [part_of(tensor.detach()) for part_of in SPARSE_LAYOUTS[tensor.layout]]
    coalesced = tensor.layout == torch.sparse_coo and tensor.is_coalesced()
    data = pack((parts, list(tensor.shape), coalesced))
    return Array("uint8", (len(data),), data, str(tensor.layout).removeprefix("torch."))


def _decode_sparse(stored: Array) -> torch.Tensor:
    layout = vars(torch)[stored.note]
    parts, shape, coalesced = unpack(bytes(stored.data))
    options = {"size": shape, "device": parts[-1].device, "check_invariants": True}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


def _encode(value: Any) -> Array | None:
    if not isinstance(value, torch.Tensor) or value.is_meta:
        return None
    if is_dtensor(value):
        raise UsageError("a DTensor cannot be tracked. Track its piece, sk.local(tensor).")
    if value.layout != torch.strided:
        return _encode_sparse(value) if value.layout in SPARSE_LAYOUTS else None
    host = value.detach().to("cpu").resolve_conj().resolve_neg().contiguous()
    data = bytes_at(host.data_ptr(), host.nbytes, host) if host.numel() else b""
    return Array(str(host.dtype).removeprefix("torch."), tuple(host.shape), data, value.device.type)


def _decode(stored: Array) -> torch.Tensor:
    if stored.note.startswith("sparse_"):
        return _decode_sparse(stored)
    tensor = torch.empty(stored.shape, dtype=vars(torch)[stored.dtype], device="cpu")
    if tensor.nbytes != len(stored.data):
        raise ValueError("a tensor has another size than its shape")
    ctypes.memmove(tensor.data_ptr(), bytes(stored.data), tensor.nbytes)
    on_gpu = stored.note == accelerator_type() and torch.accelerator.is_available()
    return tensor.to(stored.note) if on_gpu else tensor


CODECS["torch"] = Codec(_encode, _decode)
CODECS["torch.dtype"] = Codec(
    lambda value: Array("uint8", (0,), b"", str(value)) if isinstance(value, torch.dtype) else None,
    lambda stored: vars(torch)[stored.note.removeprefix("torch.")],
)
