"""What an objective declares, and what all share: the noisy sample, the direction of the ODE, the weighting."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from scm import timesteps, trigflow
from scm.conditions.bundle import Bundle, Cond, alike
from scm.conditions.guidance import Field, Guided, Scale
from scm.conditions.kind import Conditioning
from scm.conditions.own import declared
from scm.errors import require
from scm.nets.pipeline import PipelineNet
from scm.objectives.stable import stable_velocity
from scm.runtime.hardware import true_fp32
from scm.runtime.randomness import Draws
from scm.runtime.settings import Auto, in_steps, parse, setting
from scm.tangent.jvp import call
from scm.timesteps.distribution import Distribution, Own, Truncated


class Outcome(NamedTuple):
    loss: Tensor
    t: Tensor
    size: Tensor  # for each sample, the raw ||g||, or the norm of the residual where there is no g


@dataclass(frozen=True)
class ObjectiveSettings:
    """An objective's keys, as fields, and all else that a run must know before it builds the objective.

    A subclass may give any of these properties as a plain class attribute.
    """

    name: str = ""
    image_keys: ClassVar[tuple[str, ...]] = ()  # those that have no effect on vectors

    def fitted(self, takes_second_time: bool) -> Self:
        """With `auto` values chosen, given whether the network is known to take a second time."""
        return self

    @property
    def default_time(self) -> str:
        """The distribution of t, where the recipe has none."""
        return "lognormal:mean=-1,std=1.4"

    @property
    def sampler(self) -> str:
        """A key of `SAMPLERS`: the kind of model that it trains."""
        return "consistency"

    @property
    def other_samplers(self) -> tuple[str, ...]:
        """The kinds of model that it can also be sampled as, by naming one of their solvers."""
        return ()

    @property
    def second_time(self) -> bool:
        """Whether the network's `t` is N x 2: the time, and the gap to a time below it."""
        return False

    @property
    def distils(self) -> bool:
        """Whether it needs a teacher."""
        return False

    @property
    def scales(self) -> tuple[float, ...]:
        """The guidance to distil: nothing, one scale, or a range."""
        return ()

    @property
    def references(self) -> int:
        """How many further samples of a run's data `noised` takes for its estimate of dx/dt, without a teacher."""
        return 0

    @property
    def learns_null(self) -> bool:
        """Whether the network also learns to do without its condition, as guidance needs."""
        return False

    @property
    def subtracts_passes(self) -> bool:
        """Whether the target is a small difference of two passes, which half precision would drown."""
        return False

    @property
    def takes_turns(self) -> bool:
        """Whether some steps leave a part of it out of the loss."""
        return False

    @property
    def can_shard(self) -> bool:
        """Whether it keeps no copy of the network, and calls it equally often whatever the samples."""
        return False

    def idle(self) -> dict[str, str]:
        """The keys that have no effect, each with the one that makes it so."""
        return {}


@dataclass(frozen=True)
class Distilling(ObjectiveSettings):
    guidance: Auto | tuple[float, ...] | None = setting(
        "auto",
        "the teacher's guidance: a scale, or `[low, high]` to make it an input of the student; `auto` is a pipeline's "
        "usual scale, and else null",
        least=0,
    )
    distils = True

    def fitted(self, takes_second_time: bool) -> Self:
        return replace(super().fitted(takes_second_time), guidance=self.scales or None)

    @property
    def scales(self) -> tuple[float, ...]:
        scales = () if isinstance(self.guidance, str) else self.guidance or ()
        rising = len(scales) < 2 or (len(scales) == 2 and scales[0] < scales[1])
        require(rising, "objective.guidance must be one scale, or [low, high]")
        return scales


class Weighting(nn.Module):
    """The loss exp(w(t)) / D * error - w(t), which learns w so that every t counts alike."""

    def __init__(self, learned: bool, unit_error: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(32)) if learned else None
        self.unit_error = unit_error  # if so, w starts at ln D: from 0, the gradients sink to Adam's eps

    def forward(self, difference: Tensor, t: Tensor) -> Tensor:
        D = difference[0].numel()
        w = torch.full_like(t, math.log(D) if self.unit_error else 0.0)
        if self.weight is not None:
            angles = t.tan().log()[:, None] * torch.linspace(0, 1.5, 16, device=t.device)
            w = w + (torch.cat([angles.cos(), angles.sin()], dim=1) * self.weight).sum(1)
        return (w.exp() / D * difference.square().flatten(1).sum(1) - w).mean()


def sharpened(x: Tensor, detail: float) -> Tensor:
    """An image less `detail` times its blur. Below 1 that loses nothing, so a loss on it keeps its minimum."""
    if not detail or x.ndim != 4:
        return x
    return x - detail * functional.avg_pool2d(functional.avg_pool2d(x, 2, stride=1, padding=1), 2, stride=1)


def norms(x: Tensor) -> Tensor:
    return x.detach().flatten(1).norm(dim=1)


def latest_time(distribution: Distribution, teachers: float | None, sd: float) -> float:
    """Where a model starts sampling: no later than it is trained, or than its teacher was."""
    return min(trigflow.max_time(sd), distribution.high, teachers or math.inf)


class Objective(nn.Module):
    """A loss on `net`. Keywords beyond those named here are the keys of its `Settings`.

    `steps` is the length of the run, of which warm-ups and curricula are shares. Its parameters include the
    network's, so give `objective.parameters()` to the optimiser, and the objective itself to DDP.

    A subclass gives `Settings` and `loss` and, if it needs them, `setup`, `rates`, `pooled`, `after_update` and
    `phase`.
    """

    Settings: ClassVar[type[Any]] = ObjectiveSettings

    def __init__(
        self,
        net: nn.Module,
        settings: ObjectiveSettings | None = None,
        *,
        teacher: Field | None = None,
        times: Distribution | None = None,
        steps: int = 10_000,
        sigma_data: float = trigflow.SIGMA_DATA,
        classes: int = 0,
        null: Cond = None,
        conditioning: Conditioning | None = None,
        **keys: Any,
    ) -> None:
        super().__init__()
        require(not isinstance(teacher, nn.Module), "give the teacher as scm.load(...) or scm.wrap(...)")
        self.net = net
        self.teacher = teacher
        self.sd = sigma_data
        self.conditioning = conditioning or declared(classes, null)
        settings = settings or parse(self.settings_class(), keys, "objective.")
        self.settings: Any = in_steps(settings.fitted(takes_second_time=False), steps)
        self.given = set(keys)
        self.calls = 0
        self.references: Callable[[Draws], tuple[Tensor, Bundle]] | None = None  # a run gives it
        require(teacher or not self.settings.distils, f"{self.settings.name or type(self).__name__} needs a teacher")
        for key, cause in self.settings.idle().items():
            require(key not in keys, f"{key} has no effect with {cause}={getattr(self.settings, cause)}")

        distribution = times or timesteps.from_spec(self.settings.default_time, sigma_data=sigma_data)
        if not isinstance(distribution, Distribution):
            distribution = Own(distribution)
        self.t_max = latest_time(distribution, getattr(teacher, "t_max", None), sigma_data)
        if isinstance(net, PipelineNet):  # whose scheduler decides where sampling starts
            self.t_max = net.t_max
        self.teachers_t_min: float = getattr(teacher, "t_min", 0.0)
        self.distribution = self.within_reach(distribution)

        scales = self.settings.scales
        self.scale = Scale(*scales) if len(scales) == 2 else None  # a range is an input of the student
        self.teacher = _guide_teacher(teacher, scales)
        self.setup()
        if (parameter := next(net.parameters(), None)) is not None:
            self.to(parameter.device)

    def settings_class(self) -> type[ObjectiveSettings]:
        return self.Settings

    def setup(self) -> None:
        """Make the objective's own parts."""

    def loss(self, x0: Tensor, cond: Cond, draws: Draws) -> Outcome:
        raise NotImplementedError

    def rates(self, step: int) -> dict[str, float]:
        """The children that learn at a share of `lr`, by name, each with that share. The names never change.

        At a share of 0 a child rests, and its optimiser's state with it. That must hold for a whole `phase`.
        """
        return {}

    def pooled(self) -> list[Tensor]:
        """Sums over a step's samples, which are added up over the processes before `after_update`."""
        return []

    def after_update(self, draws: Draws, taken: Tensor) -> None:
        """Follow the optimiser's step. `taken` is 1, or 0 if that was skipped."""

    def phase(self, step: int) -> Hashable:
        """Equal for steps whose loss takes the same branches."""
        return None

    def within_reach(self, distribution: Distribution) -> Distribution:
        cut = self.t_max < distribution.high and self.t_max != trigflow.max_time(self.sd)
        return Truncated(distribution, 0, self.t_max) if cut else distribution

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.calls:
            destination[f"{prefix}calls"] = torch.tensor(self.calls)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        self.calls = int(state.pop(f"{prefix}calls", 0))
        super()._load_from_state_dict(state, prefix, *others)

    def forward(self, x0: Tensor, cond: Cond = None, *, step: int | None = None, draws: Draws | None = None) -> Outcome:
        """`draws`, if given, have their own step. With neither, each call that can train counts as one."""
        if step is None and draws is None:
            step = self.calls
            if self.training and torch.is_grad_enabled():
                self.calls += 1
        draws = draws or Draws(int(torch.randint(2**62, (), device="cpu")), step or 0, len(x0))
        if self.scale:
            cond = self.scale.added_to(cond, draws, x0)
        with true_fp32(self.settings.subtracts_passes):
            return self.loss(x0, cond, draws)

    def F(self, x_t: Tensor, t: Tensor, cond: Cond, net: nn.Module | None = None) -> Tensor:
        """F(x_t / sd, t) of the trained network, or of `net`."""
        return call(self.net if net is None else net, x_t / self.sd, t, cond)

    def draw_t(self, x0: Tensor, draws: Draws, distribution: Distribution | None = None, purpose: str = "t") -> Tensor:
        return draws.given(lambda now: (distribution or self.distribution).icdf(now.uniform(purpose)), x0)

    def noised(self, x0: Tensor, t: Tensor, cond: Cond, draws: Draws) -> tuple[Tensor, Tensor]:
        """x_t and dx/dt there: the teacher's if there is one, else an unbiased estimate."""
        x_t, v = trigflow.diffuse(x0, self.sd * draws.normal("z", x0), t)
        if self.teacher:
            return x_t, self.velocity(x_t, t, cond)
        if self.references:
            references, theirs = self.references(draws)
            v = stable_velocity(x0, x_t, v, t, self.sd, references, alike(cond, theirs, x0))
        return x_t, v

    @torch.no_grad()
    def velocity(self, x_t: Tensor, t: Tensor, cond: Cond) -> Tensor:
        assert self.teacher
        return self.sd * self.teacher(x_t / self.sd, t, cond)

    def draw_levels(self, draws: Draws, levels: int) -> tuple[Tensor, Tensor]:
        """A drawn time snapped up to the Karras grid, and the level below it: fp64, on the CPU."""
        top = trigflow.SIGMA_MAX if self.t_max == trigflow.max_time(self.sd) else self.sd * math.tan(self.t_max)
        position = trigflow.karras_position(self.sd * self.distribution.icdf(draws.uniform("t")).tan(), top)
        index = (position * (levels - 1)).ceil().clamp(1, levels - 1)
        t, below = (trigflow.karras_sigma(torch.stack([index, index - 1]) / (levels - 1), top) / self.sd).atan()
        return t, below


def _guide_teacher(teacher: Any, scales: tuple[float, ...]) -> Field | None:
    """A loaded or wrapped model is guided and clipped as it is when it samples."""
    is_model = hasattr(teacher, "info")
    guidable = is_model and teacher.info.null_label
    require(guidable or not scales, "guidance needs a teacher with a label that means none: see null_label in scm.wrap")
    if len(scales) == 2:
        return teacher.apply_clipping(Guided(teacher, teacher.conditioning))
    return teacher.guided(scales[0] if scales else None) if is_model else teacher
