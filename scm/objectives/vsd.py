"""Variational score distillation, alone or added to sCD: of one step as in the sCM paper, or of several as in rCM.

A diffusion model's f at t_max is the data's mean, and from that single point VSD can overshoot the data and never
return. So over `warmup`, sCD alone trains the generator.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from scm import timesteps, trigflow
from scm.conditions.bundle import Cond
from scm.objectives.continuous import ConsistencyLoss, SCDSettings
from scm.objectives.objective import Outcome, Weighting, norms
from scm.optimizing.averages import twin
from scm.runtime.randomness import Draws
from scm.runtime.settings import setting

LEAST_DIVISOR = 1e-5
BEFORE = "retuning", "warmup"  # the phases in which the generator has no loss of its own


@dataclass(frozen=True)
class VSDSettings(SCDSettings):
    name: str = "vsd"
    scd: bool = setting(False, "keep the sCD loss after `warmup`")
    scd_weight: float = setting(1.0, "of that loss", above=0)
    generator_time: str = setting("lognormal:mean=0.4,std=2", "of its loss; `time` is for the second network and sCD")
    generator_rate: float = setting(0.1, "its share of `lr`, so that the second network keeps up", above=0, most=1)
    generator_every: int = setting(1, "above 1, the two networks take turns, and it has one step in this many", least=1)
    rollout: int = setting(1, "the most steps of a sample, of which the last is trained", least=1, most=64)
    divisor: bool = setting(False, "divide a sample's push by its mean distance from the teacher's estimate")
    default_time = "lognormal:mean=-0.8,std=1.6"
    can_shard = False
    usual_anchor = 0.0

    @property
    def sampler(self) -> str:
        if self.scd:
            return super().sampler
        return "consistency" if self.rollout > 1 else "one-step"  # which trains f at t_max only

    @property
    def other_samplers(self) -> tuple[str, ...]:
        return super().other_samplers if self.scd else ()

    @property
    def takes_turns(self) -> bool:
        return self.generator_every > 1

    def idle(self) -> dict[str, str]:
        keys = "tangent", "c", "levels", "anchor", "between", "detail", "scd_weight"
        return super().idle() | ({} if self.scd or self.warmup else dict.fromkeys(keys, "warmup"))


class VSDLoss(ConsistencyLoss):
    Settings = VSDSettings
    settings: VSDSettings

    def setup(self) -> None:
        settings = self.settings
        sd = self.sd
        super().setup()
        self.fake = twin(self.net)  # F_fake, the diffusion model of the generator's own samples
        self.weighting = Weighting(settings.weighting and settings.scd, unit_error=True)
        self.generator_weighting = Weighting(settings.weighting, unit_error=settings.divisor)
        self.fake_weighting = Weighting(settings.weighting, unit_error=False)
        self.generator_distribution = self.within_reach(timesteps.from_spec(settings.generator_time, sigma_data=sd))

    def phase(self, step: int) -> Literal["retuning", "warmup", "both", "generator", "fake"]:
        """After the warm-up, whose turn it is."""
        if self.retunes(step):
            return "retuning"
        since = step - self.first_step - self.settings.warmup
        if since < 0:
            return "warmup"
        if not self.settings.takes_turns:
            return "both"
        return "fake" if since % self.settings.generator_every else "generator"

    def loss(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        phase = self.phase(draws.step)
        if phase == "fake":
            with torch.no_grad():
                sample = self.generated(x0, cond, draws)
            return Outcome(self.fake_loss(sample, cond, draws), x0.new_empty(0), x0.new_empty(0))
        sample = self.generated(x0, cond, draws)
        t = self.draw_t(x0, draws, self.generator_distribution, "generator t")
        push = self.push(sample.detach(), t, cond, draws)
        weight = 0 if phase in BEFORE else 1  # and not a branch, since DDP wants a gradient for every parameter
        loss = weight * self.generator_weighting(sample - sample.detach() + push, t)
        if phase != "generator":
            loss = loss + self.fake_loss(sample.detach(), cond, draws)
        if phase not in BEFORE and not self.settings.scd:
            return Outcome(loss, t, norms(push))
        consistency = super().loss(x0, cond, draws)
        return consistency._replace(loss=loss + self.settings.scd_weight * consistency.loss)

    def generated(self, like: Tensor, cond: Cond, draws: Draws) -> Tensor:
        """Each sample takes from 1 to `rollout` steps, at falling times. Only the last has a gradient."""
        rollout = self.settings.rollout
        t = like.new_full((len(like),), self.t_max)
        x_t = self.sd * draws.normal("generator", like)
        further = draws.given(lambda now: (now.uniform("rollout") * rollout).long(), like)
        for done in range(1, rollout):
            goes_on = further >= done
            s = torch.minimum(t, self.draw_t(like, draws, self.generator_distribution, f"rollout t {done}"))
            with torch.no_grad():
                x_s, _ = trigflow.diffuse(self.f(x_t, t, cond), self.sd * draws.normal(f"rollout z {done}", like), s)
            x_t = torch.where(trigflow.per_sample(goes_on, like), x_s, x_t)
            t = torch.where(goes_on, s, t)
        return self.f(x_t, t, cond)

    @torch.no_grad()
    def push(self, sample: Tensor, t: Tensor, cond: Cond, draws: Draws) -> Tensor:
        """The gradient of the divergence at each sample, but for a factor."""
        sd = self.sd
        x_t, _ = trigflow.diffuse(sample, sd * draws.normal("generator z", sample), t)
        teachers, fakes = self.velocity(x_t, t, cond) / sd, self.fake_F(x_t, t, cond)
        if not self.settings.divisor:
            return teachers - fakes
        real, fake = (trigflow.denoise(x_t, F, t, sd) for F in (teachers, fakes))
        distance = (sample - real).abs().flatten(1).mean(1).clamp(min=LEAST_DIVISOR)
        return (fake - real) / trigflow.per_sample(distance, sample) / sd  # the divisor is for data of unit spread

    def fake_loss(self, sample: Tensor, cond: Cond, draws: Draws) -> Tensor:
        s = self.draw_t(sample, draws, purpose="fake t")
        x_s, v = trigflow.diffuse(sample, self.sd * draws.normal("fake z", sample), s)
        return self.fake_weighting(self.fake_F(x_s, s, cond) - v / self.sd, s)

    def f(self, x_t: Tensor, t: Tensor, cond: Cond) -> Tensor:
        return trigflow.denoise(x_t, self.F(x_t, self.jumps.times(t, t), cond), t, self.sd)

    def fake_F(self, x_t: Tensor, t: Tensor, cond: Cond) -> Tensor:
        return self.F(x_t, self.jumps.times(t, torch.zeros_like(t)), cond, self.fake)

    def rates(self, step: int) -> dict[str, float]:
        phase = self.phase(step)
        rates = {"net": 1.0 if phase in BEFORE else self.settings.generator_rate}
        rates |= dict.fromkeys(("weighting", "generator_weighting", "fake", "fake_weighting"), 1.0)
        resting = {"fake": ("net", "weighting", "generator_weighting"), "generator": ("fake", "fake_weighting")}
        return rates | dict.fromkeys(resting.get(phase, ()), 0.0)
