"""A pipeline's own loss: the mean squared error of what its network predicts, be that eps, v or a flow's velocity."""

from dataclasses import dataclass

from torch import Tensor

from scm.nets.foreign import Foreign
from scm.objectives.diffusion import DiffusionLoss, DiffusionSettings
from scm.runtime.settings import setting


@dataclass(frozen=True)
class NativeSettings(DiffusionSettings):
    name: str = "native"
    weighting: bool = setting(False, "learn a weight for each t, which undoes the pipeline's own")
    default_time = "logit_normal"


class NativeLoss(DiffusionLoss):
    Settings = NativeSettings

    def error(self, residual: Tensor, t: Tensor) -> Tensor:
        """Any other network predicts F itself."""
        return self.net.conversion.error(residual, t) if isinstance(self.net, Foreign) else residual
