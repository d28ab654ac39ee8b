"""Classifier-free guidance: two calls of a teacher, or one input of its student."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from scm.conditions.bundle import Bundle, Cond, bundled
from scm.conditions.kind import Conditioning, Kind
from scm.runtime.randomness import Draws
from scm.trigflow import cos_sin, per_sample

Field = Callable[[Tensor, Tensor, Cond], Tensor]  # F(x_t / sd, t, cond)
SCALE = "guidance"


@dataclass(frozen=True)
class Guided:
    """A diffusion model's F, pushed away from its F with no condition. With no `scale`, the bundle has one a sample."""

    model: Field
    conditioning: Conditioning
    scale: float | None = None

    def __call__(self, x: Tensor, t: Tensor, cond: Cond) -> Tensor:
        cond = bundled(cond)
        scale = per_sample(cond.pop(SCALE), x) if self.scale is None else self.scale
        free = self.model(x, t, self.conditioning.null(cond))
        return free + scale * (self.model(x, t, cond) - free)


@dataclass(frozen=True)
class EmbeddedGuidance:
    """F of a network that takes the guidance `scale` as an input."""

    model: Field
    scale: float

    def __call__(self, x: Tensor, t: Tensor, cond: Cond) -> Tensor:
        return self.model(x, t, bundled(cond) | {SCALE: t.new_full((len(x),), self.scale)})


@dataclass(frozen=True)
class Clipped:
    """The F whose estimate of x0 is `clip` of the estimate of `model`."""

    model: Field
    clip: Callable[[Tensor], Tensor]
    sd: float

    def __call__(self, x: Tensor, t: Tensor, cond: Cond) -> Tensor:
        F = self.model(x, t, cond)
        cos, sin = cos_sin(t, x)
        x0 = self.sd * (cos * x - sin * F)
        return F + (x0 - self.clip(x0)) / (self.sd * sin.clamp(min=1e-6))


@dataclass(frozen=True)
class Scale(Kind):
    """The guidance scale as an input of a student that was distilled from `low` to `high`."""

    low: float
    high: float
    name = SCALE

    def null(self) -> Tensor:
        return torch.tensor(self.low, dtype=torch.float32, device="cpu")

    def chosen(self, given: Any, n: int, seed: int) -> Tensor:
        return super().chosen(self.low if given is None else given, n, seed)

    def added_to(self, cond: Cond, draws: Draws, like: Tensor) -> Bundle:
        """`cond`, with a scale drawn for each sample."""
        scale = draws.given(lambda now: self.low + (self.high - self.low) * now.uniform("guidance"), like)
        return bundled(cond) | {SCALE: scale}

    def encoder(self, width: int) -> nn.Module:
        return ScaleEncoder(width)

    def encoded(self, encoder: nn.Module, cond: Bundle) -> Tensor | None:
        return encoder(cond[SCALE]) if SCALE in cond else None


class ScaleEncoder(nn.Module):
    """It starts at zero, so a student starts as its teacher."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width, 16))

    def forward(self, scale: Tensor) -> Tensor:
        angles = scale[:, None] * torch.logspace(0.5, -1, 8, device=scale.device, dtype=self.weight.dtype)
        return torch.cat([angles.cos(), angles.sin()], dim=1) @ self.weight.T
