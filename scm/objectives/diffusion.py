"""The TrigFlow diffusion loss, ||F - v / sd||^2."""

from dataclasses import dataclass

from torch import Tensor

from scm.conditions.bundle import Cond, unbundled
from scm.errors import require
from scm.objectives.objective import Objective, ObjectiveSettings, Outcome, Weighting, norms, sharpened
from scm.runtime.randomness import Draws
from scm.runtime.settings import setting


@dataclass(frozen=True)
class DiffusionSettings(ObjectiveSettings):
    name: str = "diffusion"
    weighting: bool = setting(True, "learn a weight for each t")
    label_dropout: float = setting(0.1, "the share of labels hidden, which guidance needs", least=0, below=1)
    detail: float = setting(0.0, "the share of its blur that is taken from an image's error", least=0, below=1)
    default_time = "lognormal:mean=-0.4,std=1.6"
    image_keys = ("detail",)
    sampler = "diffusion"
    can_shard = True

    @property
    def learns_null(self) -> bool:
        return self.label_dropout > 0


class DiffusionLoss(Objective):
    Settings = DiffusionSettings
    settings: DiffusionSettings

    def setup(self) -> None:
        require(not self.teacher, f"the {self.settings.name} loss has no use for a teacher")
        self.weighting = Weighting(self.settings.weighting, unit_error=False)

    def loss(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        share = self.settings.label_dropout
        if share and self.conditioning:
            hidden = draws.given(lambda now: now.uniform("label") < share, x0)
            cond = self.conditioning.dropped(cond, hidden)
        elif share and "label_dropout" in self.given:
            require(unbundled(cond) is None, "label_dropout needs classes= or null=, to know which value means none")
        t = self.draw_t(x0, draws)
        x_t, v = self.noised(x0, t, cond, draws)
        error = self.error(self.F(x_t, t, cond) - v / self.sd, t)
        return Outcome(self.weighting(sharpened(error, self.settings.detail), t), t, norms(error))

    def error(self, residual: Tensor, t: Tensor) -> Tensor:
        """What is squared, given F - v / sd."""
        return residual
