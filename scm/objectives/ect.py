"""Easy consistency tuning (Geng et al. 2024)."""

from dataclasses import dataclass

from torch import Tensor

from scm.objectives.paired import HuberSettings, PairedLoss
from scm.runtime.randomness import Draws
from scm.runtime.settings import Steps, setting


@dataclass(frozen=True)
class ECTSettings(HuberSettings):
    name: str = "ect"
    q: float = setting(2.0, "each stage divides the gap between the two noise levels by this", above=1)
    stages: int = setting(8, "of equal length", least=1)
    curriculum: Steps = setting(1.0, "over which the stages pass", above=0)


class ECTLoss(PairedLoss):
    Settings = ECTSettings
    settings: ECTSettings

    def pair(self, draws: Draws) -> tuple[Tensor, Tensor]:
        stage = min(self.settings.stages, 1 + int(self.settings.stages * draws.step / self.settings.curriculum))
        t = self.distribution.icdf(draws.uniform("t"))
        ratio = (1 - (1 + 8 * (-self.sd * t.tan()).sigmoid()) / self.settings.q**stage).clamp(min=0)
        return t, (ratio * t.tan()).atan()
