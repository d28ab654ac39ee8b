"""Improved consistency training (Song & Dhariwal 2023)."""

import math
from dataclasses import dataclass

from torch import Tensor

from scm.objectives.paired import HuberSettings, PairedLoss
from scm.runtime.randomness import Draws
from scm.runtime.settings import Steps, setting


@dataclass(frozen=True)
class ICTSettings(HuberSettings):
    name: str = "ict"
    s0: int = setting(10, "intervals at the start", least=1)
    s1: int = setting(1280, "intervals at the end", least=1)
    curriculum: Steps = setting(1.0, "over which the intervals double, in equal stages", above=0)

    def levels(self, step: int) -> int:
        stages = max(0, math.ceil(math.log2(self.s1 / self.s0))) + 1
        return min(self.s0 * 2 ** int(stages * min(1, step / self.curriculum)), self.s1) + 1


class ICTLoss(PairedLoss):
    Settings = ICTSettings
    settings: ICTSettings

    def pair(self, draws: Draws) -> tuple[Tensor, Tensor]:
        return self.draw_levels(draws, self.settings.levels(draws.step))
