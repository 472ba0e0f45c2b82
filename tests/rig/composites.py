"""The rig's rules for autocast, and for what PyTorch decides by the type of a device."""

import functools

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_AUTOCAST = "AutocastPrivateUse1"
_IN_HALF = ("addmm", "bmm", "conv2d", "linear", "matmul", "mm", "scaled_dot_product_attention")
_IN_FLOAT32 = ("cross_entropy_loss", "mse_loss")
_libraries = []  # A library's kernels last as long as it does.


def register():
    everything, operators = (
        torch.library.Library("_", "IMPL"),
        torch.library.Library("aten", "IMPL"),
    )
    _libraries.extend([everything, operators])
    everything.fallback(torch.library.fallthrough_kernel, _AUTOCAST)
    for name in (*_IN_HALF, *_IN_FLOAT32):
        operators.impl(name, functools.partial(_autocast, name), _AUTOCAST)
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        operators.impl("scaled_dot_product_attention", _attention, key)
        operators.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)


def _autocast(name, *args, **kwargs):
    dtype = torch.get_autocast_dtype("rig") if name in _IN_HALF else torch.float32

    def cast(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch.autocast("rig", enabled=False):
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return getattr(aten, name).default(*args, **kwargs)


def _can_swap_data(*tensors):
    """As between the CPU and CUDA. Otherwise `module.to` would untie parameters."""
    return all(t.layout == torch.strided and t.device.type in ("cpu", "rig") for t in tensors)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Takes the CPU's fused kernel where the CPU would, so that both round alike."""
    plain = attn_mask is None and dropout_p == 0 and not options.get("enable_gqa")
    if plain and query.ndim == 4 and query.shape == key.shape == value.shape:
        return aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=is_causal, scale=options.get("scale")
        )[0]
    return aten.scaled_dot_product_attention.default.decompose(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )
