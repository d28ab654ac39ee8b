"""The process, its denoiser, and the grid of noise levels that earlier methods use."""

import math

from torch import Tensor

SIGMA_DATA = 0.5
SIGMA_MIN = 0.002
SIGMA_MAX = 80.0
LATEST = 1.5708  # pi/2 as people write it, which is a little past it


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value a sample so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def cos_sin(t: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    t = per_sample(t, like)
    return t.cos(), t.sin()


def diffuse(x0: Tensor, z: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
    """x_t, and its velocity v along the path from `x0` to `z`."""
    cos, sin = cos_sin(t, x0)
    return cos * x0 + sin * z, cos * z - sin * x0


def step_back(x_t: Tensor, dx: Tensor, h: Tensor) -> Tensor:
    """Follow the arc with velocity `dx` from t to t - h: a DDIM step."""
    cos, sin = cos_sin(h, x_t)
    return cos * x_t - sin * dx


def denoise(x_t: Tensor, F: Tensor, t: Tensor, sd: float = SIGMA_DATA) -> Tensor:
    """f(x_t, t) = cos t x_t - sin t sd F: the denoiser, and the consistency function."""
    return step_back(x_t, sd * F, t)


def max_time(sd: float = SIGMA_DATA) -> float:
    return math.atan(SIGMA_MAX / sd)


def karras_sigma(position: Tensor, sigma_max: float = SIGMA_MAX) -> Tensor:
    """The noise level at a position in [0, 1] along the grid of Karras et al. (2022)."""
    low, high = SIGMA_MIN ** (1 / 7), sigma_max ** (1 / 7)
    return (low + position * (high - low)) ** 7


def karras_position(sigma: Tensor, sigma_max: float = SIGMA_MAX) -> Tensor:
    low, high = SIGMA_MIN ** (1 / 7), sigma_max ** (1 / 7)
    return (sigma ** (1 / 7) - low) / (high - low)
