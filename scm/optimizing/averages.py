"""Moving averages of a network's weights, and how fast the saved model forgets old ones."""

import copy
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from scm.optimizing.profiles import exponent
from scm.runtime.processes import local
from scm.runtime.settings import setting

SNAPSHOTS_FROM = 100  # steps of a run
SECOND_EVERY = 8  # steps between updates of the second average, which is then nearly free


@dataclass(frozen=True)
class EMASettings:
    name: Literal["power", "half_life", "none"] = setting("power", "`power` (Karras et al. 2024) grows with the run")
    sigma_rel: float = setting(0.05, "`power`: the average's width, as a share of the steps so far", above=0, most=0.28)
    half_life: float = setting(500_000.0, "`half_life`: in images", above=0)
    rampup: float | None = setting(0.05, "`half_life`: at most this share of the images so far", above=0)
    snapshots: int = setting(
        16, "`power`: the most that a run keeps, from which `scm tune` makes other widths", least=0, free=True
    )

    @property
    def exponent(self) -> float:
        return exponent(self.sigma_rel)

    @property
    def second_exponent(self) -> float:
        """Of the other average that a snapshot holds."""
        return exponent(2 * self.sigma_rel if self.sigma_rel <= 0.1 else self.sigma_rel / 2)

    def keeps_snapshots(self, steps: int) -> bool:
        return self.name == "power" and self.snapshots > 0 and steps >= SNAPSHOTS_FROM

    def idle(self) -> dict[str, str]:
        used = {"power": ("sigma_rel", "snapshots"), "half_life": ("half_life", "rampup"), "none": ()}[self.name]
        return {key: "name" for key in ("sigma_rel", "snapshots", "half_life", "rampup") if key not in used}

    def decay(self, done: int, batch: int) -> float:
        """The old average's share, after `done` steps."""
        if self.name == "half_life":
            ramp = self.rampup * done * batch if self.rampup else self.half_life
            return 0.5 ** (batch / min(self.half_life, ramp))
        return (1 - 1 / done) ** (self.exponent + 1) if self.name == "power" else 0.0


def twin(net: nn.Module) -> nn.Module:
    """A copy with weights of its own, but for the frozen ones, which it shares."""
    return copy.deepcopy(net, {id(p): p for p in net.parameters() if not p.requires_grad})


class Average:
    """Keeps the weights of `kept`, a twin of `net`, as a moving average of those that `net` trains."""

    def __init__(self, kept: nn.Module, net: nn.Module) -> None:
        trained = {name: p for name, p in net.named_parameters() if p.requires_grad}
        self.current: list[Tensor] = list(trained.values())
        self.weights: dict[str, Tensor] = {name: kept.get_parameter(name) for name in trained}

    @torch.no_grad()
    def update(self, share: Tensor) -> None:
        """`share` is that of the current weights."""
        weights, current = (list(map(local, tensors)) for tensors in (self.weights.values(), self.current))
        if share.is_cpu:
            torch._foreach_lerp_(weights, current, float(share))
        else:  # with a share that is a tensor, lerp would launch a kernel for each parameter
            changes = torch._foreach_sub(current, weights)
            torch._foreach_mul_(changes, share)
            torch._foreach_add_(weights, changes)
