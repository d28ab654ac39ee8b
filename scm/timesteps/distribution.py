"""Distributions over TrigFlow's t: what each one offers, and truncations and mixtures of them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from scm.errors import require
from scm.runtime.randomness import stratified
from scm.trigflow import LATEST

EDGE = 1e-6  # draws keep this far from 0 and pi/2, also in fp32


def flow_time(t: Tensor) -> Tensor:
    """The flow time u with the same signal-to-noise ratio: tan t = u / (1 - u)."""
    return t.sin() / (t.sin() + t.cos())


def angle(u: Tensor) -> Tensor:
    return torch.atan2(u, 1 - u)


class Distribution:
    """A subclass gives `quantile`, and `below` where that has a closed form. Both work in fp64."""

    high = math.pi / 2  # the latest time that it gives

    def quantile(self, p: Tensor) -> Tensor:
        raise NotImplementedError

    def below(self, t: Tensor) -> Tensor:
        low = torch.zeros_like(t)
        width = 1.0
        for _ in range(52):
            width /= 2
            low = torch.where(self.quantile(low + width) <= t, low + width, low)
        return low

    def density(self, t: Tensor) -> Tensor:
        with torch.enable_grad():
            t = t.detach().requires_grad_()
            p = self.below(t)
            if p.requires_grad:
                return torch.autograd.grad(p.sum(), t)[0]
        step = (torch.minimum(p, 1 - p) * 1e-4).clamp(min=1e-13)
        low, high = self.quantile((p - step).clamp(min=0)), self.quantile((p + step).clamp(max=1))
        return torch.where((p > 1e-12) & (p < 1 - 1e-12), 2 * step / (high - low), 0)

    def icdf(self, p: Any) -> Tensor:
        p, dtype = _wide(p)
        return self.quantile(p).clamp(EDGE, math.pi / 2 - EDGE).to(dtype)

    def cdf(self, t: Any) -> Tensor:
        t, dtype = _wide(t)
        return self.below(t.clamp(0, math.pi / 2)).to(dtype)

    def pdf(self, t: Any) -> Tensor:
        t, dtype = _wide(t)
        return torch.where((t > 0) & (t < math.pi / 2), self.density(t), 0).to(dtype)

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """`n` times in random order, one from each of `n` equally likely strata."""
        return self.icdf(stratified(n, generator)).float()


def _wide(values: Any) -> tuple[Tensor, torch.dtype]:
    dtype = values.dtype if isinstance(values, Tensor) and values.is_floating_point() else torch.float64
    return torch.as_tensor(values, dtype=torch.float64), dtype


class Own(Distribution):
    """The user's object, which needs only `icdf(p) -> t`."""

    def __init__(self, source: Any) -> None:
        name = type(source).__name__
        require(hasattr(source, "icdf"), f"{name} needs a method icdf(p) that returns t")
        self.source = source
        t = self.quantile(torch.linspace(0.001, 0.999, 999, dtype=torch.float64))
        valid = t.shape == (999,) and t[0] >= 0 and t[-1] <= LATEST and (t.diff() >= 0).all()
        require(valid, f"{name}.icdf must rise, and stay within [0, pi/2]")

    def quantile(self, p: Tensor) -> Tensor:
        return torch.as_tensor(self.source.icdf(p), dtype=torch.float64)


class Truncated(Distribution):
    def __init__(self, whole: Distribution, low: float, high: float) -> None:
        self.whole = whole
        self.low = low
        self.high = min(high, whole.high)
        self.start = float(whole.cdf(low))
        self.mass = float(whole.cdf(high)) - self.start

    def quantile(self, p: Tensor) -> Tensor:
        return self.whole.quantile(self.start + p * self.mass).clamp(self.low, self.high)

    def below(self, t: Tensor) -> Tensor:
        return ((self.whole.below(t) - self.start) / self.mass).clamp(0, 1)

    def density(self, t: Tensor) -> Tensor:
        return torch.where((t >= self.low) & (t <= self.high), self.whole.density(t) / self.mass, 0)


class Mixture(Distribution):
    def __init__(self, parts: Sequence[Distribution], weights: Sequence[float]) -> None:
        self.parts = [(weight / sum(weights), part) for weight, part in zip(weights, parts)]
        self.high = max(part.high for part in parts)

    def below(self, t: Tensor) -> Tensor:
        return torch.stack([weight * part.below(t) for weight, part in self.parts]).sum(0)

    def density(self, t: Tensor) -> Tensor:
        return torch.stack([weight * part.density(t) for weight, part in self.parts]).sum(0)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        # The knots are the parts' own quantiles, so they are dense wherever one has a peak, a tail or an edge.
        levels = torch.special.ndtr(torch.linspace(-7, 7, 8192, dtype=torch.float64))
        t = torch.cat([part.quantile(levels) for _, part in self.parts]).unique()
        return self.below(t), t

    def quantile(self, p: Tensor) -> Tensor:
        levels, t = (column.to(p.device) for column in self._table)
        cell = (torch.searchsorted(levels, p.contiguous()) - 1).clamp_(0, len(t) - 2)
        within = (p - levels[cell]) / levels.diff().clamp(min=1e-300)[cell]
        return t[cell] + within.clamp_(0, 1) * t.diff()[cell]
