"""The loss of the earlier methods: a distance between f at two points of one trajectory."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from scm import trigflow
from scm.conditions.bundle import Cond
from scm.objectives.objective import Objective, ObjectiveSettings, Outcome, norms
from scm.runtime.randomness import Draws, forked
from scm.runtime.settings import Auto, setting


@dataclass(frozen=True)
class PairedSettings(ObjectiveSettings):
    subtracts_passes = True


@dataclass(frozen=True)
class HuberSettings(PairedSettings):
    huber: Auto | float = setting("auto", "the constant c; `auto` is 0.00054 sqrt(D), and 0.03 at least", above=0)
    default_time = "lognormal:mean=-1.1,std=2"


class PairedLoss(Objective):
    """weight d(f(x_t, t), sg f_target(x_s, s)), for s < t. As it stands, in the form that iCT and ECT share."""

    def pair(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """t and s: fp64, on the CPU."""
        raise NotImplementedError

    def target(self) -> nn.Module:
        return self.net

    def step_back(self, x_t: Tensor, dx: Tensor, t: Tensor, h: Tensor, cond: Cond) -> Tensor:
        return trigflow.step_back(x_t, dx, h)

    def distance(self, a: Tensor, b: Tensor, gap: Tensor) -> Tensor:
        """The weighted distance of each sample, where `gap` is the difference of the two noise levels."""
        c = self.settings.huber
        if c == "auto":  # in few dimensions, a smaller c learns a median, and so the wrong share for each mode
            c = max(0.03, 0.00054 * math.sqrt(a[0].numel()))
        return (((a - b).square().flatten(1).sum(1) + c**2).sqrt() - c) / gap

    def loss(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        def f(net: nn.Module, x: Tensor, time: Tensor) -> Tensor:
            return trigflow.denoise(x, self.F(x, time, cond, net), time, self.sd)

        def levels(now: Draws) -> Tensor:
            t, s = self.pair(now)
            return torch.stack([t, s, t - s, self.sd * (t.tan() - s.tan())])

        t, s, h, gap = draws.given(levels, x0)
        x_t, dx = self.noised(x0, t, cond, draws)
        with torch.no_grad(), forked(x0.device):  # so that both passes draw the same dropout masks
            target = f(self.target(), self.step_back(x_t, dx, t, h, cond), s)
        estimate = f(self.net, x_t, t)
        size = norms(estimate - target) * t.cos() / h.sin()  # tends to ||g|| as h shrinks
        return Outcome(self.distance(estimate, target, gap).mean(), t, size)
