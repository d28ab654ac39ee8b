"""What every network is told: the data's signature, the time, and the condition."""

import math
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from scm.conditions.bundle import LABELS, Bundle
from scm.conditions.given import COND, Picture
from scm.conditions.kind import Conditioning
from scm.errors import require
from scm.nets.layers import linear
from scm.pipelines.base import Lineage
from scm.runtime.settings import setting
from scm.tangent import pair
from scm.tangent.modules import called, is_plain
from scm.tangent.pair import Pair, dual_of, pair_of
from scm.trigflow import SIGMA_DATA

HARMONIC_COUNT = 256  # the `harmonic` embedding has the angular frequencies 0, 1, ..., HARMONIC_COUNT - 1
HARMONIC_MAX_DERIVATIVE = 16.0  # of each of its features, with respect to c_noise
HARMONIC_MAX_AMPLITUDE = 2.0  # lets weight rows of unit norm, as in EDM2, fit a large constant term


@dataclass(frozen=True)
class Signature:
    """The inputs of a network. With a `second_time`, its `t` is N x 2: the time, and the gap to a time below it."""

    shape: tuple[int, ...]
    conditioning: Conditioning = field(default_factory=Conditioning)
    sigma_data: float = SIGMA_DATA
    second_time: bool = False
    lineage: Lineage | None = None  # of a pipeline's network
    sequences: bool = False  # whether the shape is 1 x T x D

    def blank(self, n: int, device: torch.device) -> tuple[Tensor, Tensor, Bundle]:
        """An `x`, a `t` and a `cond` to try a network with."""
        t = torch.ones((n, 2) if self.second_time else n, device=device)
        return torch.zeros(n, *self.shape, device=device), t, self.conditioning.blank(n, device)


@dataclass(frozen=True)
class TimeSettings:
    name: str = ""
    embedding: Literal["positional", "fourier", "harmonic"] = setting(
        "positional", "the features of time; a converted EDM or EDM2 snapshot has `harmonic`"
    )
    fourier_scale: float = setting(16.0, "the spread of Fourier frequencies; 16 is unstable", above=0)
    c_noise: Literal["t", "edm"] = setting("t", "what is embedded: `t`, or EDM's `ln(sd tan t)`")
    skip: float | None = setting(None, "the data's spread that the skip connection assumes; null is sd", above=0)

    def relative_skip(self, signature: Signature) -> float:
        return self.skip / signature.sigma_data if self.skip else 1.0

    def idle(self) -> dict[str, str]:
        return {} if self.embedding == "fourier" else {"fourier_scale": "embedding"}


class TimeFeatures(nn.Module):
    """Cosines and sines of c_noise(t): `feature_count` values.

    `harmonic` features are a Fourier basis whose amplitudes fall as 1 / frequency. A linear layer on them can fit a
    steep function of t, while no feature's derivative exceeds HARMONIC_MAX_DERIVATIVE.
    """

    frequencies: Tensor
    amplitudes: Tensor | None

    def __init__(self, width: int, settings: TimeSettings, sd: float) -> None:
        super().__init__()
        self.edm = settings.c_noise == "edm"
        self.sd = sd
        amplitudes = None
        if settings.embedding == "harmonic":
            frequencies = torch.arange(float(HARMONIC_COUNT))
            amplitudes = (HARMONIC_MAX_DERIVATIVE / frequencies).clamp(max=HARMONIC_MAX_AMPLITUDE).repeat(2)
        elif settings.embedding == "fourier":
            frequencies = 2 * math.pi * settings.fourier_scale * torch.randn(width // 2)
        else:
            frequencies = torch.logspace(0, -4, width // 2)
        self.feature_count = 2 * len(frequencies)
        self.register_buffer("frequencies", frequencies)
        self.register_buffer("amplitudes", amplitudes)

    def pairs(self, t: Pair) -> Pair:
        if self.edm:
            inside = Pair(t.value.clamp(1e-6, math.pi / 2 - 1e-6), t.tangent)
            t = inside.chain((self.sd * inside.value.tan()).log(), lambda t, dt: dt / (t.sin() * t.cos()))
        angles = t.map(lambda t: t[:, None] * self.frequencies)
        features = pair.concat([pair.cos(angles), pair.sin(angles)])
        return features if self.amplitudes is None else features * Pair(self.amplitudes)

    def forward(self, t: Tensor) -> Tensor:
        return dual_of(self.pairs(pair_of(t)))


def time_features(layer: TimeFeatures, t: Pair) -> Pair:
    return layer.pairs(t) if is_plain(layer, TimeFeatures) else called(layer, t)


def time_and_gap(t: Pair, jumps: bool = False) -> tuple[Pair, Pair | None]:
    """Each as one value a sample, or one for all. Given no gap, a network that `jumps` goes all the way to 0."""
    if t.value.ndim == 2 and t.value.shape[1] == 2:
        return t[:, 0], t[:, 1]
    t = t.map(lambda t: t.reshape(-1))
    return t, t if jumps else None


def gap_layer(features: int, width: int, signature: Signature) -> nn.Linear | None:
    """It starts at zero, so a student with a second time starts as its teacher with one."""
    if not signature.second_time:
        return None
    layer = nn.Linear(features, width, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def embedded_gap(layer: nn.Linear | None, features: TimeFeatures, gap: Pair) -> Pair:
    """W (features(h) - features(0)), which leaves the velocity, at h = 0, as it was."""
    require(layer, "this network takes one time a sample, and was given two")
    assert layer
    at_zero = time_features(features, Pair(gap.value.new_zeros(1)))
    return linear(layer, time_features(features, gap) + at_zero * -1.0)


def picture_layer(width: int, patch: tuple[int, ...], signature: Signature) -> nn.Conv2d | None:
    """For a picture that comes with each sample. It starts at zero, so a model that had none starts as it was."""
    kind = next((kind for kind in signature.conditioning if isinstance(kind, Picture)), None)
    if not kind:
        return None
    layer = nn.Conv2d(kind.shape[0], width, (patch[-2], patch[-1]), (patch[-2], patch[-1]), bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def picture_in(cond: Bundle) -> Tensor:
    require(COND in cond, f"this network is conditional: give it {COND} in its `cond`")
    return cond[COND]


def with_picture(h: Pair, layer: nn.Conv2d | None, cond: Bundle) -> Pair:
    """`h` is what a network's first layer gives, with its channels second."""
    if layer is None:
        return h
    part = layer(picture_in(cond)).to(h.value.dtype).contiguous(memory_format=torch.channels_last)
    return h + Pair(part if h.value.ndim == 4 else part.flatten(1))


class Embedding(nn.Module):
    """The vector that conditions every block of a network. Each kind of condition adds its own part.

    A part is added to the output layer's result. With `hidden_labels`, that of the labels is added to the hidden one's.
    """

    def __init__(
        self, features: int, width: int, settings: TimeSettings, signature: Signature, hidden_labels: bool = False
    ) -> None:
        super().__init__()
        self.features = TimeFeatures(features, settings, signature.sigma_data)
        self.hidden_kinds = (LABELS,) if hidden_labels else ()
        self.hidden = nn.Linear(self.features.feature_count, width)
        self.out = nn.Linear(width, width)
        self.conditioning = signature.conditioning
        for kind in self.conditioning:
            self.add_module(kind.name, kind.encoder(width))
        self.gap = gap_layer(self.features.feature_count, width, signature)

    def forward(self, t: Pair, cond: Bundle) -> Pair:
        t, gap = time_and_gap(t, jumps=self.gap is not None)
        h = self.add_conditions(linear(self.hidden, time_features(self.features, t)), cond, hidden=True)
        h = self.add_conditions(linear(self.out, pair.silu(h)), cond, hidden=False)
        if gap is not None:
            h = h + embedded_gap(self.gap, self.features, gap)
        return pair.silu(h.map(lambda x: x.expand_as(h.value)))

    def add_conditions(self, h: Pair, cond: Bundle, hidden: bool) -> Pair:
        for kind in self.conditioning.kinds:
            applies = (kind.name in self.hidden_kinds) == hidden
            if applies and (part := kind.encoded(getattr(self, kind.name), cond)) is not None:
                h = h + Pair(part)
        return h
