"""Tells what a parameter is being used for.

On a GPU, a collective that a fault has aborted looks complete. Training may still compute with its
result, since the next vote then drops the step. Any other use must wait for confirmation.
"""

import inspect

import torch
from torch import nn

from shardkeep._native import Purpose
from shardkeep.torch import _internals

_MODULE_CALL = nn.Module.__call__.__code__


def purpose() -> Purpose:
    """Infers the purpose from autograd's state on this thread."""
    if _internals.backward_pass_id() != -1:
        return Purpose.BACKWARD
    # An autograd.Function, such as a reentrant checkpoint, runs its forward with both modes off.
    in_function = not (_internals.is_forward_ad_enabled() or torch.is_inference_mode_enabled())
    return Purpose.FORWARD if torch.is_grad_enabled() or in_function else Purpose.OTHER


def serves_training() -> bool:
    """Returns whether this thread is in backward, or in a forward that backward can follow.

    Gradients are also enabled around most code that saves weights, so that alone does not tell.
    """
    if (found := purpose()) is not Purpose.FORWARD:
        return found is Purpose.BACKWARD
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    # Within an autograd.Function, only the module knows whether this is an evaluation.
    return frame is not None and (torch.is_grad_enabled() or frame.f_locals["self"].training)
