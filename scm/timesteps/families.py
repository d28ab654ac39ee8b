"""The named distributions. Below, n ~ N(0, 1), U ~ Uniform(0, 1), and ln tan t = logit u."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from scm import trigflow
from scm.errors import UserError
from scm.runtime.settings import setting
from scm.timesteps.distribution import Distribution, Mixture, angle, flow_time


class NormalLogit(Distribution):
    """logit u = mean + std n, of which most families are a spelling."""

    def moments(self) -> tuple[float, float]:
        raise NotImplementedError

    def quantile(self, p: Tensor) -> Tensor:
        mean, std = self.moments()
        return (mean + std * ndtri(p)).exp().atan()

    def below(self, t: Tensor) -> Tensor:
        mean, std = self.moments()
        return ndtr((t.tan().log() - mean) / std)


@dataclass(frozen=True)
class LogNormal(NormalLogit):
    """ln(sd tan t) = mean + std n: the paper's."""

    mean: float = setting(-1.0, "P_mean")
    std: float = setting(1.4, "P_std", above=0)
    sigma_data: float = setting(trigflow.SIGMA_DATA, "sd; in training, the data's", above=0)

    def moments(self) -> tuple[float, float]:
        return self.mean - math.log(self.sigma_data), self.std


@dataclass(frozen=True)
class Uniform(Distribution):
    """u = U."""

    def quantile(self, p: Tensor) -> Tensor:
        return angle(p)

    def below(self, t: Tensor) -> Tensor:
        return flow_time(t)


@dataclass(frozen=True)
class UniformAngle(Distribution):
    """t = U pi/2. In u, this is Stable Diffusion 3's CosMap."""

    def quantile(self, p: Tensor) -> Tensor:
        return p * (math.pi / 2)

    def below(self, t: Tensor) -> Tensor:
        return t / (math.pi / 2)


@dataclass(frozen=True)
class Karras(Distribution):
    """Uniform over the grid of Karras et al. (2022), as `ct` and `cd` draw."""

    sigma_data: float = setting(trigflow.SIGMA_DATA, "sd; in training, the data's", above=0)

    def quantile(self, p: Tensor) -> Tensor:
        return (trigflow.karras_sigma(p) / self.sigma_data).atan()

    def below(self, t: Tensor) -> Tensor:
        return trigflow.karras_position(self.sigma_data * t.tan()).clamp(0, 1)


@dataclass(frozen=True)
class Sigmoid(NormalLogit):
    """logit u = scale n."""

    scale: float = setting(1.0, "the spread of logit u", above=0)

    def moments(self) -> tuple[float, float]:
        return 0, self.scale


@dataclass(frozen=True)
class Shift(Sigmoid):
    """logit u = scale n + ln shift."""

    shift: float = setting(1.0, "above 1, towards noise", above=0)

    def moments(self) -> tuple[float, float]:
        return math.log(self.shift), self.scale


@dataclass(frozen=True)
class LogitNormal(NormalLogit):
    """logit u = mean + std n."""

    mean: float = setting(0.0, "the normal's mean")
    std: float = setting(1.0, "its spread", above=0)

    def moments(self) -> tuple[float, float]:
        return self.mean, self.std


@dataclass(frozen=True)
class LogSNR(LogitNormal):
    """u = sigmoid(-lambda / 2), with the log-SNR lambda = mean + std n."""

    def moments(self) -> tuple[float, float]:
        return -self.mean / 2, self.std / 2


@dataclass(frozen=True)
class LogSNRErf(LogSNR):
    """As `logsnr`, with (1 + erf(x sqrt(1.5) / pi)) / 2 in the sigmoid's place."""

    def quantile(self, p: Tensor) -> Tensor:
        mean, std = self.moments()
        return angle(ndtr((mean + std * ndtri(p)) * (math.sqrt(3) / math.pi)))

    def below(self, t: Tensor) -> Tensor:
        mean, std = self.moments()
        return ndtr((ndtri(flow_time(t)) * (math.pi / math.sqrt(3)) - mean) / std)


@dataclass(frozen=True)
class Mode(Distribution):
    """u = 1 - U - scale (cos^2(pi U / 2) - 1 + U), then the shift."""

    scale: float = setting(1.29, "bounded so that u is monotone in U", least=-1, most=2 / (math.pi - 2))
    shift: float = setting(1.0, "above 1, towards noise", above=0)

    def quantile(self, p: Tensor) -> Tensor:
        u = p - self.scale * ((p * (math.pi / 2)).sin() ** 2 - p)
        return torch.atan2(self.shift * u, 1 - u)


@dataclass(frozen=True)
class FluxShift(Sigmoid):
    """`shift` with ln shift linear in the token count, through (256, 0.5) and (4096, 1.15)."""

    tokens: int | None = setting(None, "(h // 2) (w // 2); in training, the data's", least=1)
    far: ClassVar = (4096, 1.15)

    def moments(self) -> tuple[float, float]:
        if self.tokens is None:
            raise UserError("this distribution depends on the resolution: give it tokens=")
        return 0.5 + (self.tokens - 256) * (self.far[1] - 0.5) / (self.far[0] - 256), self.scale


@dataclass(frozen=True)
class QwenShift(FluxShift):
    """The same through (256, 0.5) and (8192, 0.9)."""

    far: ClassVar = (8192, 0.9)


@dataclass(frozen=True)
class Qinglong(Distribution):
    """A mixture of `flux_shift` or `qwen_shift`, `logsnr(-6, 2)` and `logsnr(5.36, 1)`."""

    base: Literal["flux", "qwen"] = setting("flux", "the first part")
    tokens: int | None = setting(None, "(h // 2) (w // 2); in training, the data's", least=1)
    weights: tuple[float, float, float] = setting((0.8, 0.075, 0.125), "of the three parts", least=0)

    @cached_property
    def mixture(self) -> Mixture:
        if not sum(self.weights):
            raise UserError("weights must not all be zero")
        first = (FluxShift if self.base == "flux" else QwenShift)(tokens=self.tokens)
        return Mixture([first, LogSNR(-6, 2), LogSNR(5.36, 1)], self.weights)

    def quantile(self, p: Tensor) -> Tensor:
        return self.mixture.quantile(p)

    def below(self, t: Tensor) -> Tensor:
        return self.mixture.below(t)


@dataclass(frozen=True)
class QinglongFlux(Qinglong):
    """`qinglong` as musubi-tuner 0.3.4 mixes it for Flux."""

    weights: tuple[float, float, float] = setting((0.79, 0.11, 0.10), "of the three parts", least=0)


@dataclass(frozen=True)
class QinglongQwen(Qinglong):
    """`qinglong` as musubi-tuner 0.3.4 mixes it for Qwen."""

    base: Literal["flux", "qwen"] = setting("qwen", "the first part")
    weights: tuple[float, float, float] = setting((0.95, 0.0, 0.05), "of the three parts", least=0)


FAMILIES: dict[str, type[Distribution]] = {
    "lognormal": LogNormal,
    "uniform": Uniform,
    "uniform_angle": UniformAngle,
    "karras": Karras,
    "sigmoid": Sigmoid,
    "shift": Shift,
    "logit_normal": LogitNormal,
    "logsnr": LogSNR,
    "logsnr_erf": LogSNRErf,
    "mode": Mode,
    "flux_shift": FluxShift,
    "qwen_shift": QwenShift,
    "qinglong": Qinglong,
    "qinglong_flux": QinglongFlux,
    "qinglong_qwen": QinglongQwen,
}
