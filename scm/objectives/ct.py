"""Consistency training and distillation (Song et al. 2023)."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from scm import trigflow
from scm.conditions.bundle import Cond
from scm.errors import explained, optional, require
from scm.objectives.objective import Distilling
from scm.objectives.paired import PairedLoss, PairedSettings
from scm.optimizing.averages import Average, twin
from scm.runtime.randomness import Draws
from scm.runtime.settings import Auto, Steps, setting

PUBLISHED_STEPS = 800_000


class Schedule(NamedTuple):
    levels: int
    decay: float  # of the target's weights


@dataclass(frozen=True)
class GridSettings(PairedSettings):
    distance: Literal["l2", "l1", "lpips"] = setting("l2", "between the two estimates")
    default_time = "karras"


@dataclass(frozen=True)
class CTSettings(GridSettings):
    name: str = "ct"
    s0: int = setting(2, "levels at the start", least=2)
    s1: int = setting(150, "levels at the end, less one", least=2)
    mu0: Auto | float = setting("auto", "the target's first decay; `auto` is 0.9 at 800k steps", least=0, below=1)
    curriculum: Steps = setting(1.0, "K, over which the levels grow", above=0)
    references: int = setting(128, "further samples of a run's data, from which CT estimates dx/dt", least=0)
    lags = True

    def schedule(self, step: int) -> Schedule:
        done = min(1, step / self.curriculum)
        levels = math.ceil(math.sqrt(done * ((self.s1 + 1) ** 2 - self.s0**2) + self.s0**2) - 1) + 1
        if isinstance(self.mu0, str):  # a shorter run needs a target that moves as much faster
            return Schedule(levels, 0.9 ** (PUBLISHED_STEPS / self.curriculum * self.s0 / levels))
        return Schedule(levels, self.mu0 ** (self.s0 / levels))


@dataclass(frozen=True)
class CDSettings(Distilling, GridSettings):
    name: str = "cd"
    levels: int = setting(18, "of the grid", least=2)
    solver: Literal["heun", "euler"] = setting("heun", "the teacher's step")
    mu: float = setting(0.0, "the target's decay; 0 is the current weights", least=0, below=1)

    @property
    def lags(self) -> bool:
        return self.mu > 0

    def schedule(self, step: int) -> Schedule:
        return Schedule(self.levels, self.mu)


class Perceptual:
    """LPIPS. It is no module, so its weights are neither trained nor checkpointed."""

    def __init__(self) -> None:
        with explained("cannot load the VGG16 weights of LPIPS"), torch.device("cpu"):
            lpips = optional("lpips", "lpips")
            self.net = lpips.LPIPS(net="vgg", pretrained=False, verbose=False).requires_grad_(False).eval()
            # The package's own file, in a format too old for `weights_only`, with which the package would read it.
            heads = torch.load(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth", "cpu", weights_only=False)
            self.net.load_state_dict(heads, strict=False)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.ndim == 4 and a.shape[1] in (1, 3), "objective.distance=lpips needs grey or RGB images")
        a, b = (functional.interpolate(x.expand(-1, 3, -1, -1), 224, mode="bilinear") for x in (a, b))
        return self.net.to(a.device)(a, b).flatten().float()


class GridLoss(PairedLoss):
    """Between neighbouring levels of a grid, against a target whose weights may lag behind."""

    settings: CTSettings | CDSettings

    def setup(self) -> None:
        self.lagging = twin(self.net).requires_grad_(False) if self.settings.lags else None
        self.lpips = Perceptual() if self.settings.distance == "lpips" else None

    def pair(self, draws: Draws) -> tuple[Tensor, Tensor]:
        return self.draw_levels(draws, self.settings.schedule(draws.step).levels)

    def target(self) -> nn.Module:
        return self.net if self.lagging is None else self.lagging

    def distance(self, a: Tensor, b: Tensor, gap: Tensor) -> Tensor:
        if self.lpips:
            return self.lpips(a, b)
        each = (a - b).square() if self.settings.distance == "l2" else (a - b).abs()
        return each.flatten(1).sum(1)

    def after_update(self, draws: Draws, taken: Tensor) -> None:
        if self.lagging is not None:
            share = draws.given(lambda now: 1 - self.settings.schedule(now.step).decay, taken)
            Average(self.lagging, self.net).update(taken * share)


class CTLoss(GridLoss):
    Settings = CTSettings


class CDLoss(GridLoss):
    Settings = CDSettings
    settings: CDSettings

    def step_back(self, x_t: Tensor, dx: Tensor, t: Tensor, h: Tensor, cond: Cond) -> Tensor:
        x_s = trigflow.step_back(x_t, dx, h)
        if self.settings.solver == "euler":
            return x_s
        # Heun's method over sigma averages the implied noise z = sin t x + cos t dx of both ends.
        cos_t, sin_t = trigflow.cos_sin(t, x_t)
        cos_s, sin_s = trigflow.cos_sin(t - h, x_t)
        change = sin_s * x_s + cos_s * self.velocity(x_s, t - h, cond) - sin_t * x_t - cos_t * dx
        return x_s - trigflow.per_sample(h.sin(), x_t) / cos_t * change / 2
