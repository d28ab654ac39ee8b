"""A network of another diffusion process as a TrigFlow one, by a change of variables."""

import math

from torch import Tensor, nn

from scm.conditions.bundle import Cond
from scm.tangent.jvp import call
from scm.trigflow import Conversion


class Foreign(nn.Module):
    """F(x_t / sd, t). `module` gets its own process's time, times `time_scale`."""

    edge = 1e-5  # that t keeps from 0 and pi/2

    def __init__(self, module: nn.Module, conversion: Conversion, time_scale: float) -> None:
        super().__init__()
        self.module = module
        self.conversion = conversion
        self.time_scale = time_scale

    def forward(self, x: Tensor, t: Tensor, cond: Cond = None) -> Tensor:
        x_t = self.conversion.sd * x
        t = t.clamp(self.edge, math.pi / 2 - self.edge)
        theirs, time = self.conversion.from_trigflow(x_t, t)
        output = self.predicted(theirs, time * self.time_scale, cond)
        return self.conversion.to_F(output[:, : x.shape[1]], x_t, t)  # further channels are a learned variance

    def predicted(self, x: Tensor, time: Tensor, cond: Cond) -> Tensor:
        return call(self.module, x, time, cond)
