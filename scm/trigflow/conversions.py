"""The changes of variables between TrigFlow and other diffusion processes."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from scm.errors import unknown
from scm.trigflow.process import SIGMA_DATA, cos_sin, per_sample

Prediction = Literal["eps", "v", "x0", "flow"]


class Process(Protocol):
    """x' = a x0 + s eps with unit eps, known by its noise-to-signal ratio sigma = s / a = sd tan t."""

    def signal(self, sigma: Tensor) -> Tensor:
        """The factor a."""

    def time(self, sigma: Tensor) -> Tensor:
        """What the process's own networks take as time."""

    def sigma(self, time: Tensor) -> Tensor:
        """The inverse of `time`."""


class EDM:
    """x' = x0 + sigma eps."""

    def signal(self, sigma: Tensor) -> Tensor:
        return torch.ones_like(sigma)

    def time(self, sigma: Tensor) -> Tensor:
        return sigma

    def sigma(self, time: Tensor) -> Tensor:
        return time


class RectifiedFlow:
    """x' = (1 - u) x0 + u eps."""

    def signal(self, sigma: Tensor) -> Tensor:
        return 1 / (1 + sigma)

    def time(self, sigma: Tensor) -> Tensor:
        return sigma / (1 + sigma)

    def sigma(self, time: Tensor) -> Tensor:
        return time / (1 - time)


class DDPM:
    """a^2 + s^2 = 1. Time is the index into `alphas_cumprod`, interpolated in log sigma."""

    def __init__(self, alphas_cumprod: Tensor) -> None:
        signal = alphas_cumprod.double().clamp(min=2**-24)  # a zero terminal SNR has no logarithm
        self.log_sigmas = (((1 - signal) / signal).log() / 2).float()

    def signal(self, sigma: Tensor) -> Tensor:
        return (1 + sigma**2).rsqrt()

    def time(self, sigma: Tensor) -> Tensor:
        self.log_sigmas = knots = self.log_sigmas.to(sigma.device)
        index = (torch.searchsorted(knots, sigma.log()) - 1).clamp(0, len(knots) - 2)
        return index + ((sigma.log() - knots[index]) / (knots[index + 1] - knots[index])).clamp(0, 1)

    def sigma(self, time: Tensor) -> Tensor:
        knots = self.log_sigmas.to(time.device)
        index = time.long().clamp(0, len(knots) - 2)
        return (knots[index] + (time - index) * (knots[index + 1] - knots[index])).exp()


@dataclass(frozen=True)
class Conversion:
    """The change of variables between TrigFlow and a process whose network predicts `prediction`."""

    process: Process
    prediction: Prediction
    sd: float = SIGMA_DATA

    def __post_init__(self) -> None:
        if self.prediction not in ("eps", "v", "x0", "flow"):
            raise unknown("prediction", self.prediction, ["eps", "v", "x0", "flow"])

    def from_trigflow(self, x_t: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """The same point as the process's x' and time."""
        sigma = self.sd * t.tan()
        return x_t * per_sample(self.process.signal(sigma) / t.cos(), x_t), self.process.time(sigma)

    def to_trigflow(self, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        sigma = self.process.sigma(time)
        t = (sigma / self.sd).atan()
        return x * per_sample(t.cos() / self.process.signal(sigma), x), t

    def to_F(self, output: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        on_x, on_F = self._coefficients(x_t, t)
        return (output - on_x * x_t / self.sd) / on_F

    def from_F(self, F: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
        on_x, on_F = self._coefficients(x_t, t)
        return on_x * x_t / self.sd + on_F * F

    def error(self, residual: Tensor, t: Tensor) -> Tensor:
        """From an error of F to that of the prediction."""
        return self._coefficients(residual, t)[1] * residual

    def _coefficients(self, x_t: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        # Each prediction is alpha eps + beta x0, where eps = sin t x + cos t F and x0 = sd (cos t x - sin t F)
        # with x = x_t / sd. Going through these, and not through x0, leaves no 0/0 at t = 0.
        cos, sin = cos_sin(t, x_t)
        sigma = self.sd * sin / cos
        a = self.process.signal(sigma)
        weights: dict[str, tuple[Tensor | int, Tensor | int]]
        weights = {"eps": (1, 0), "x0": (0, 1), "v": (a, -a * sigma), "flow": (1, -1)}
        alpha, beta = weights[self.prediction]
        return alpha * sin + beta * self.sd * cos, alpha * cos - beta * self.sd * sin
