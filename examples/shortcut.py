"""A new objective: a shortcut model (Frans et al. 2024), which learns that one jump equals two of half the length.

scm train toy objective.name=examples.shortcut:Shortcut
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import scm


class Shortcut(scm.Objective):
    @dataclass(frozen=True)
    class Settings(scm.Objective.Settings):
        jumps: float = scm.setting(0.5, "the share of a batch that learns jumps", above=0, below=1)
        default_time = "uniform_angle"
        second_time = True
        sampler = "flow-map"

    def loss(self, x0: Tensor, cond: Any, draws: Any) -> scm.Outcome:
        t = self.draw_t(x0, draws)
        x_t, v = self.noised(x0, t, cond, draws)
        jumps = draws.given(lambda now: now.uniform("jumps") < self.settings.jumps, x0)
        h = jumps * t * draws.given(lambda now: (1.5 * now.uniform("gap")).clamp(max=1), x0)
        with torch.no_grad():
            first = self.F(x_t, torch.stack([t, h / 2], dim=1), cond)
            halfway = scm.trigflow.step_back(x_t, self.sd * first, h / 2)
            second = self.F(halfway, torch.stack([t - h / 2, h / 2], dim=1), cond)
        cos, sin = scm.trigflow.cos_sin(h / 2, x0)
        both = (cos * first + second - sin * x_t / self.sd) / (2 * cos)  # the F whose one jump ends where they do
        target = torch.where(scm.trigflow.per_sample(jumps, x0), both, v / self.sd)
        residual = (self.F(x_t, torch.stack([t, h], dim=1), cond) - target).flatten(1)
        return scm.Outcome(residual.square().mean(), t, residual.detach().norm(dim=1))
