"""Rectified flow (Liu et al. 2022) and its reflow, on TrigFlow.

The flow's point at u = sin t / (cos t + sin t) is x_t / (sd (cos t + sin t)). Its velocity is linear in x_t and F, and
its error is (cos t + sin t) times that of F. So its loss is the diffusion loss with that weight. Its Euler step
is DDIM.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from scm import trigflow
from scm.conditions.bundle import Cond
from scm.objectives.diffusion import DiffusionLoss, DiffusionSettings
from scm.objectives.objective import Distilling, Objective, Outcome, norms
from scm.runtime.randomness import Draws
from scm.runtime.settings import setting
from scm.sampling import procedures


def flow_error(residual: Tensor, t: Tensor) -> Tensor:
    """From the error of F to that of the flow's velocity."""
    cos, sin = trigflow.cos_sin(t, residual)
    return (cos + sin) * residual


@dataclass(frozen=True)
class FlowSettings(DiffusionSettings):
    name: str = "flow"
    weighting: bool = setting(False, "learn a weight for each t, which undoes the flow's own")
    default_time = "logit_normal"


class FlowLoss(DiffusionLoss):
    Settings = FlowSettings

    def error(self, residual: Tensor, t: Tensor) -> Tensor:
        return flow_error(residual, t)


@dataclass(frozen=True)
class ReflowSettings(Distilling):
    name: str = "reflow"
    teacher_steps: int = setting(16, "of the solver that makes each pair", least=1)
    default_time = "uniform"
    sampler = "diffusion"


class ReflowLoss(Objective):
    """The flow's loss on pairs of noise and the teacher's sample from it. The data gives only the conditions."""

    Settings = ReflowSettings
    settings: ReflowSettings

    def loss(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        z = self.sd * draws.normal("z", x0)
        t = self.draw_t(x0, draws)
        x_t, v = trigflow.diffuse(self.teachers_sample(z, cond), z, t)
        error = flow_error(self.F(x_t, t, cond) - v / self.sd, t)
        return Outcome(error.square().mean(), t, norms(error))

    @torch.no_grad()
    def teachers_sample(self, z: Tensor, cond: Cond) -> Tensor:
        teacher = self.teacher
        assert teacher
        times = procedures.solver_times(self.settings.teacher_steps, self.t_max, self.sd, self.teachers_t_min)
        return procedures.solve(lambda x, t: teacher(x, t.expand(len(x)), cond), z, times, self.sd)
