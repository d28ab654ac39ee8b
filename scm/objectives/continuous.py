"""sCT and sCD (Lu & Song 2024, Algorithm 1). They differ in dx/dt alone: the estimate v, or a teacher's.

The paper's model jumps from t to 0. With an `anchor` or `between`, it is a flow map, which jumps by any gap h.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor

from scm import trigflow
from scm.conditions.bundle import Cond
from scm.errors import require
from scm.objectives.bands import Bands
from scm.objectives.jumps import ANCHORED, Jumps
from scm.objectives.objective import Distilling, Objective, ObjectiveSettings, Outcome, Weighting, norms, sharpened
from scm.runtime.randomness import Draws, forked
from scm.runtime.settings import Auto, Steps, setting

USUAL_BETWEEN = 0.3


@dataclass(frozen=True)
class SCTSettings(ObjectiveSettings):
    name: str = "sct"
    tangent: Literal["normalize", "band", "clip", "none"] = setting(
        "band", "the paper's g / (|g| + c); the same with the usual |g| at this t; or g within [-1, 1]"
    )
    c: float = setting(0.1, "the constant of `normalize` and `band`", above=0)
    weighting: bool = setting(False, "learn a weight for each t, as the paper does")
    warmup: Steps = setting(0.1, "H, over which the tangent's unstable part comes in; 0 is none", least=0)
    retune: Auto | Steps = setting(
        "auto",
        "first steps that learn only the velocity, in which a pipeline that predicts eps comes to predict v; `auto` is "
        "0.1 for such a one, and else 0",
        least=0,
    )
    lead: Auto | float = setting(
        "auto",
        "in sCD, x_t is a teacher's step down from a t that is up to this much higher, since guidance leads away from "
        "the noised data; `auto` is 0.5 for a pipeline that is a guided flow, and else 0",
        least=0,
    )
    levels: int | None = setting(None, "train in discrete time, on this many levels", least=2)
    anchor: Auto | float = setting(
        "auto",
        "the share of a batch that learns the velocity; `auto` is 0.5, but 0 with `levels`, `vsd`, a pipeline or your "
        "own network",
        least=0,
        below=1,
    )
    between: Auto | float = setting(
        "auto", "the share of the rest that jumps to a drawn time; `auto` is 0.3 with an anchor", least=0, most=1
    )
    detail: float = setting(0.45, "the share of its blur that is taken from an image's error", least=0, below=1)
    references: int = setting(128, "further samples of a run's data, from which sCT estimates dx/dt", least=0)
    usual_anchor: ClassVar[float] = 0.5
    image_keys = ("detail",)
    can_shard = True

    def __post_init__(self) -> None:
        require(not (self.levels and self.second_time), "objective.levels needs objective.anchor=0 and between=0")

    def fitted(self, takes_second_time: bool) -> Self:
        anchor, between = self.anchor, self.between
        if anchor == "auto":
            anchor = self.usual_anchor if takes_second_time and not self.levels else 0.0
        if between == "auto":
            between = USUAL_BETWEEN if anchor else 0.0
        retune, lead = (0 if value == "auto" else value for value in (self.retune, self.lead))
        return replace(self, anchor=anchor, between=between, retune=retune, lead=float(lead))  # type: ignore[arg-type]

    @property
    def default_time(self) -> str:
        """Without an anchor, only draws of t near 0 tie f to the data, and too few of them leave grain."""
        return super().default_time if self.anchor in ("auto", 0) else "lognormal:mean=-0.3,std=1.3"

    @property
    def second_time(self) -> bool:
        return any(share not in ("auto", 0) for share in (self.anchor, self.between))

    @property
    def sampler(self) -> str:
        return "flow-map" if self.between == 1 else "consistency"

    @property
    def other_samplers(self) -> tuple[str, ...]:
        if self.between not in ("auto", 0):
            return "flow-map", "diffusion"
        return ("diffusion",) if self.second_time else ()

    @property
    def subtracts_passes(self) -> bool:
        return self.levels is not None

    def idle(self) -> dict[str, str]:
        idle = {"references": "name"} if self.distils else {"lead": "name"}
        return idle if self.tangent in ("normalize", "band") else idle | {"c": "tangent"}


@dataclass(frozen=True)
class SCDSettings(Distilling, SCTSettings):
    name: str = "scd"


class ConsistencyLoss(Objective):
    """sCT, or sCD if given a `teacher`."""

    Settings: ClassVar[type[SCTSettings]] = SCTSettings
    settings: SCTSettings

    def settings_class(self) -> type[ObjectiveSettings]:
        return SCDSettings if self.teacher and self.Settings is SCTSettings else self.Settings

    def setup(self) -> None:
        self.weighting = Weighting(self.settings.weighting, unit_error=True)
        self.first_step = int(self.settings.retune)
        self.jumps = Jumps(self.net, float(self.settings.anchor), float(self.settings.between))
        self.bands = Bands() if self.settings.tangent == "band" else None

    def loss(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        if self.retunes(draws.step):
            return self.retuning(x0, cond, draws)
        H = self.settings.warmup
        r = draws.given(lambda now: min(1, (now.step - self.first_step) / H) if H else 1, x0)
        tangent_of = self.discrete if self.settings.levels else self.continuous
        t, F, g = tangent_of(x0, cond, r, draws)
        size = norms(g)
        if self.settings.tangent == "normalize":
            g = g / trigflow.per_sample(size + self.settings.c, g)
        elif self.bands:
            kinds = draws.given(self.jumps.kinds, x0)
            usual = self.bands(self.lengths(size, F, x0, t, kinds, draws), t, kinds)
            g = g / trigflow.per_sample(usual + self.settings.c, g)
        elif self.settings.tangent == "clip":
            g = g.clamp(-1, 1)
        # The target is sg(F) of the current weights, never the EMA.
        return Outcome(self.weighting(sharpened(F - F.detach() - g, self.settings.detail), t), t, size)

    def continuous(self, x0: Tensor, cond: Cond, r: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """t, F and g. At r = 1, g = cos h df/dt: the prior weight 1 / (sd tan t) is already in it."""
        sd = self.sd
        t = self.draw_t(x0, draws)
        h = self.jumps.gap(t, draws)  # in the paper, t itself
        x_t, dx = self.noised(x0, t, cond, draws)
        cos, sin = trigflow.cos_sin(h, x0)
        F, J = self.jumps.jvp(self.net, x_t / sd, t, h, cos * sin * dx, h.cos() * h.sin() * sd, cond, draws)
        return t, F, -(cos**2) * (sd * F.detach() - dx) - r * (cos * sin * x_t + J)

    def discrete(self, x0: Tensor, cond: Cond, r: Tensor, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """The same with a difference quotient, between t and the level s = t - h below it."""

        def levels(now: Draws) -> Tensor:
            t, s = self.draw_levels(now, self.settings.levels or 0)
            return torch.stack([t, s, t - s])

        sd = self.sd
        t, s, h = draws.given(levels, x0)
        x_t, dx = self.noised(x0, t, cond, draws)
        with torch.no_grad(), forked(x0.device):  # so that both passes draw the same dropout masks
            F_s = self.F(trigflow.step_back(x_t, dx, h), s, cond)
        F = self.F(x_t, t, cond)
        cos_t, _ = trigflow.cos_sin(t, x0)
        cos_s, sin_s = trigflow.cos_sin(s, x0)
        cos_h, sin_h = trigflow.cos_sin(h, x0)
        slope = x_t + sd * (cos_h * F.detach() - F_s) / sin_h
        return t, F, cos_t * (-cos_s * (sd * F.detach() - dx) - r * sin_s * slope)

    def noised(self, x0: Tensor, t: Tensor, cond: Cond, draws: Draws) -> tuple[Tensor, Tensor]:
        lead = float(self.settings.lead)
        if not lead:
            return super().noised(x0, t, cond, draws)
        above = (t + draws.given(lambda now: lead * now.uniform("lead"), x0)).clamp(max=self.t_max).maximum(t)
        x_t = trigflow.step_back(*super().noised(x0, above, cond, draws), above - t)
        return x_t, self.velocity(x_t, t, cond)

    def lengths(self, size: Tensor, F: Tensor, x0: Tensor, t: Tensor, kinds: Tensor, draws: Draws) -> Tensor:
        """Those that the bands go by. With a teacher, an anchor's is the one that it would have without.

        A teacher's velocity has no noise, so its anchors' g is short. Scaled up, it would hold the student to it.
        """
        if not (self.teacher and self.settings.anchor):
            return size
        _, v = trigflow.diffuse(x0, self.sd * draws.normal("z", x0), t)
        return torch.where(kinds == ANCHORED, norms(v - self.sd * F), size)

    def retuning(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        """The diffusion loss, on the teacher's velocity if there is one."""
        t = self.draw_t(x0, draws)
        x_t, dx = self.noised(x0, t, cond, draws)
        error = self.F(x_t, self.jumps.times(t, 0 * t), cond) - dx / self.sd
        return Outcome(self.weighting(error / math.sqrt(error[0].numel()), t), t, norms(error))

    def retunes(self, step: int) -> bool:
        return step < self.first_step

    def phase(self, step: int) -> Hashable:
        return self.retunes(step)

    def pooled(self) -> list[Tensor]:
        return [self.bands.fresh] if self.bands else []

    def after_update(self, draws: Draws, taken: Tensor) -> None:
        if self.bands:
            self.bands.close_step(taken)

    def forward(self, x0: Tensor, cond: Cond = None, *, step: int | None = None, draws: Draws | None = None) -> Outcome:
        outcome = super().forward(x0, cond, step=step, draws=draws)
        if self.bands and draws is None and self.training and torch.is_grad_enabled():
            self.bands.close_step()  # a user's own loop does not tell of its updates
        return outcome


class DistillationLoss(ConsistencyLoss):
    Settings: ClassVar[type[SCTSettings]] = SCDSettings
