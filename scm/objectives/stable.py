"""Stable targets (Xu, Tong & Jaakkola 2023): dx/dt from many samples that could have led to x_t, and not from one.

Given x_t and a set that holds its own sample, this is the mean of the usual estimate. So it has the same mean, and less
variance: far less at high noise, where any sample could have been the one.
"""

import torch
from torch import Tensor
from torch.nn import functional

from scm.runtime.hardware import autocast


@torch.no_grad()
def stable_velocity(
    x0: Tensor, x_t: Tensor, v: Tensor, t: Tensor, sd: float, references: Tensor, alike: Tensor
) -> Tensor:
    """`v` is the usual estimate, from `x0` alone. `alike` tells, for each row, which references have its condition."""
    cos, sin = t.cos()[:, None], t.sin()[:, None].clamp(min=1e-6)
    x, own, others = x_t.flatten(1), x0.flatten(1), references.flatten(1)
    with autocast("fp32", x.device):
        # -||x_t - cos t x0||^2 / 2, but for a factor cos t and a term that all candidates share
        near_own = (own * (x - cos / 2 * own)).sum(1, keepdim=True)
        near = x @ others.T - cos / 2 * others.square().sum(1)
        odds = ((near - near_own) * cos / (sd * sin) ** 2).masked_fill(~alike, -torch.inf)
        weights = functional.pad(odds, (1, 0)).softmax(1)[:, 1:]
        moved = weights @ others - weights.sum(1, keepdim=True) * own
    return v - (moved / sin).view_as(v)
