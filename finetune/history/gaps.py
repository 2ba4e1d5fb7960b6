"""A first guess of the values that frames lack."""

import torch
from torch import Tensor

from data_gen import gaps

SMOOTHNESS = 1
"""The spline of least curvature, which converges also where most values are missing, and amplifies noise least."""


def filled(frames: Tensor) -> Tensor:
    """Replace each NaN, and keep every other value.

    A gap gets the smoothest field through the rest of its frame. A field that a frame lacks altogether is copied from
    the nearest frame that has it, and is 0 if none has.

    Args:
        frames: (time, field, *shape), with NaN in the gaps.
    """
    if not frames.isnan().any():
        return frames
    result = torch.zeros_like(frames)
    for field, values in enumerate(frames.detach().cpu().unbind(1)):
        present = values.isnan().flatten(1).all(1).logical_not().nonzero()[:, 0]
        if len(present):
            nearest = (torch.arange(len(values))[:, None] - present).abs().argmin(1)
            result[:, field] = gaps.filled(values[present], frames.ndim - 2, SMOOTHNESS)[nearest]
    return result
