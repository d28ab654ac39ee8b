"""The optimiser's settings, and the learning rate as a plain function of the step."""

import math
from dataclasses import dataclass
from typing import Literal

from scm.runtime.settings import Steps, setting


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adam", "radam", "muon"] = setting("adam", "`muon` takes the hidden weights, and Adam the rest")
    betas: tuple[float, float] = setting((0.9, 0.99), "Adam's", least=0, below=1)
    eps: float = setting(1e-8, "Adam's", above=0)
    momentum: float = setting(0.95, "Muon's", least=0, below=1)
    warmup: Steps = setting(0.02, "over which the learning rate rises from zero", least=0)
    decay_from: Steps = setting(0.5, "from where it falls to zero at the last step", least=0)
    decay: Literal["linear", "cosine", "sqrt", "none"] = setting("linear", "`sqrt` divides by sqrt(step / decay_from)")
    weight_decay: float = setting(0.0, "decoupled, as in AdamW, of all weights but biases and gains", least=0)
    clip: float | None = setting(None, "scale a gradient down to this norm, if it is longer", above=0)

    def idle(self) -> dict[str, str]:
        idle = {}
        if self.name != "muon":
            idle["momentum"] = "name"
        if self.decay == "none":
            idle["decay_from"] = "decay"
        return idle

    def rate(self, step: int, steps: int) -> float:
        """The share of `lr` at a step, counted from 0."""
        rate = min(1, (step + 1) / self.warmup) if self.warmup else 1
        if self.decay in ("linear", "cosine") and step > self.decay_from:
            left = (steps - step) / (steps - self.decay_from)
            rate *= left if self.decay == "linear" else (1 - math.cos(math.pi * left)) / 2
        elif self.decay == "sqrt":
            rate /= math.sqrt(max(step / max(1, self.decay_from), 1))
        return rate * rectifier(step + 1, self.betas[1]) if self.name == "radam" else rate


def rectifier(count: int, beta: float) -> float:
    """RAdam is Adam at this share of the rate. It rests in the first steps, where the variance is undefined."""
    limit = 2 / (1 - beta) - 1
    rho = limit - 2 * count * beta**count / (1 - beta**count)
    return math.sqrt((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) if rho > 5 else 0.0
