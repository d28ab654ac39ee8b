"""Questions about distributions over t: shares, equality, and where samplers step."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from scm.errors import require
from scm.timesteps.distribution import Distribution, angle, flow_time

AXES = {"t": "TrigFlow time t", "u": "flow time u", "logsnr": "log-SNR"}


def share_above(distribution: Distribution, u: float) -> float:
    return 1 - float(distribution.cdf(math.atan2(u, 1 - u)))


def same(a: Distribution, b: Distribution) -> bool:
    p = torch.linspace(0.001, 0.999, 999, dtype=torch.float64)
    return torch.allclose(a.icdf(p), b.icdf(p), rtol=0, atol=2e-5)


def shift_for_share(distribution: Distribution, u: float, share: float) -> float:
    """The further shift that puts `share` of the draws above `u`. A shift multiplies tan t."""
    require(0 < share < 1, f"the share must be a fraction between 0 and 1, not {share}")
    return u / (1 - u) / math.tan(distribution.icdf(1 - share))


def shifted(u: Tensor, shift: float) -> Tensor:
    return shift * u / (1 + (shift - 1) * u)


def euler_grid(steps: int, shift: float) -> Tensor:
    """The flow times of diffusers' flow-matching Euler scheduler, which shifts its lowest time twice."""
    lowest = shifted(torch.tensor(0.001, dtype=torch.float64), shift)
    return shifted(torch.linspace(1, lowest, steps, dtype=torch.float64), shift)


def dpm_grid(steps: int, shift: float) -> Tensor:
    """The flow times of Wan's DPM++ scheduler."""
    highest = shifted(torch.tensor(0.999, dtype=torch.float64), shift)
    return shifted(torch.linspace(highest, 0, steps + 1, dtype=torch.float64), shift)[:-1]


def on_axis(t: Tensor, axis: str) -> Tensor:
    if axis == "logsnr":
        return -2 * t.tan().log()
    return flow_time(t) if axis == "u" else t


def density_curves(named: Mapping[str, Distribution], axis: str) -> dict[str, list[tuple[float, float]]]:
    """For each name, points along an axis with the density over that axis."""
    grid = torch.linspace(0.001, 0.999, 500, dtype=torch.float64)
    t = {"t": grid * math.pi / 2, "u": angle(grid), "logsnr": (16 * grid - 8).exp().atan()}[axis]
    points = on_axis(t.requires_grad_(), axis)
    (slope,) = torch.autograd.grad(points.sum(), t)
    densities = {name: distribution.pdf(t.detach()) / slope.abs() for name, distribution in named.items()}
    return {name: list(zip(points.tolist(), density.tolist())) for name, density in densities.items()}
