"""The DDPM++ U-Net (Song et al. 2021) with the sCM paper's conditioning, and the older DDPM layout."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.nn import functional

from scm.conditions.bundle import Bundle
from scm.nets.embedding import Embedding, Signature, picture_layer, time_and_gap, with_picture
from scm.nets.layers import conv, conv_and_bias, linear, modulated_norm, new_conv, norm
from scm.nets.levels import (
    LevelNet,
    LevelSettings,
    Resample,
    Result,
    from_patches,
    merge_heads,
    split_heads,
    to_patches,
)
from scm.nets.skip import with_skip
from scm.runtime.settings import setting
from scm.tangent import pair
from scm.tangent.attention import self_attention
from scm.tangent.dropout import Dropout
from scm.tangent.merge import Merge
from scm.tangent.modules import PairBlock
from scm.tangent.pair import Pair


@dataclass(frozen=True)
class UNetSettings(LevelSettings):
    name: str = "unet"
    layout: Literal["ddpm++", "ddpm"] = setting("ddpm++", "`ddpm` is the network that `scm convert` makes")
    groups: int | None = setting(None, "of each group norm; null is up to 32, of 4 channels or more", least=1)
    norm_eps: float = setting(1e-6, "added to each group's variance", above=0)
    label_layer: Literal["output", "hidden"] = setting(
        "output", "the layer of the time embedding to whose result labels are added; an EDM snapshot has `hidden`"
    )
    centred_down: bool = setting(False, "`ddpm` layout: pad a strided convolution on all sides")
    damping: float = setting(
        1.0,
        "`ddpm` layout: F = (eps - sin t x) / sqrt(cos^2 t + damping^2 sin^2 t)",
        above=0,
        most=1,
        in_weights=False,
        inherited="unless set",
    )

    def idle(self) -> dict[str, str]:
        others = ("skip",) if self.layout == "ddpm" else ("centred_down", "damping")
        return super().idle() | dict.fromkeys(others, "layout")

    def network(self, signature: Signature) -> nn.Module:
        return UNet(self, signature)

    def norm(self, channels: int, affine: bool = True) -> nn.GroupNorm:
        most = self.groups or max(1, min(32, channels // 4))
        groups = max(n for n in range(1, most + 1) if channels % n == 0)
        return nn.GroupNorm(groups, channels, self.norm_eps, affine)


class Attention(nn.Module):
    def __init__(self, channels: int, settings: UNetSettings) -> None:
        super().__init__()
        self.heads = settings.heads(channels)
        self.norm = settings.norm(channels)
        self.qkv = new_conv(channels, 3 * channels, 1)
        self.out = new_conv(channels, channels, 1, zero=True)

    def forward(self, merge: Merge, gain: float) -> Merge:
        h, x = norm(self.norm, merge, silu=False)
        y = self_attention(split_heads(conv(self.qkv, h), self.heads))
        y, bias = conv_and_bias(self.out, merge_heads(y, x.value.shape[2]))
        return Merge(x, y, bias, gain)

    def extra_repr(self) -> str:
        return f"heads={self.heads}"


class ResBlock(PairBlock):
    outer_layers = ("condition",)

    def __init__(
        self, inputs: int, outputs: int, settings: UNetSettings, attend: bool = False, resample: Resample = None
    ) -> None:
        super().__init__()
        self.resample = resample
        self.conditioning = settings.conditioning
        self.dropout = settings.dropout
        self.gain = math.sqrt(0.5) if settings.layout == "ddpm++" else 1.0  # of each residual sum
        self.norm0 = settings.norm(inputs)
        self.conv0 = new_conv(inputs, outputs, 3)
        self.condition = nn.Linear(4 * settings.width, outputs * (1 if settings.conditioning == "add" else 2))
        self.norm1 = settings.norm(outputs, affine=settings.conditioning != "double")
        self.conv1 = new_conv(outputs, outputs, 3, zero=True)
        self.skip = new_conv(inputs, outputs, 1) if inputs != outputs or resample else None
        self.attention = Attention(outputs, settings) if attend else None

    def modulation(self, emb: Pair) -> tuple[Pair | None, tuple[Pair, Pair] | None]:
        """A shift before the second norm, or else a scale and a bias after it."""
        c = linear(self.condition, emb)
        if self.conditioning == "add":
            return c, None
        c = c.map(lambda c: c.unflatten(1, (2, -1)))
        if self.conditioning == "double":
            scale, bias = pair.pnorm(c, dim=2).unbind(1)
            return None, (scale, bias)
        scale, bias = c.unbind(1)
        return None, (scale + 1, bias)

    def forward(self, merge: Merge, emb: Pair, dropout: Dropout | None, tapped: bool) -> Result:
        h, x, *tap = norm(self.norm0, merge, uses=2 if tapped else 1)
        if self.resample == "down":
            x = pair.downsample(x)
            h = pair.downsample(h)
        skip_bias = None
        if self.skip:  # a 1x1 convolution commutes with upsampling, which is left to the merge
            x, skip_bias = conv_and_bias(self.skip, x)
        h, conv_bias = conv_and_bias(self.conv0, h, upsample=self.resample == "up")
        shift, modulation = self.modulation(emb)
        h = modulated_norm(self.norm1, h, pair.total(shift, conv_bias), modulation, dropout)
        h, conv_bias = conv_and_bias(self.conv1, h)
        merge = Merge(x, h, pair.total(conv_bias, skip_bias), self.gain)
        if self.attention:
            merge = self.attention(merge, self.gain)
        return merge, tap[0] if tapped else None

    def extra_repr(self) -> str:
        return f"resample={self.resample}, conditioning={self.conditioning}, gain={self.gain:.3g}"


class ConvResample(nn.Module):
    """How the DDPM layout changes level."""

    dropout = 0.0

    def __init__(self, channels: int, settings: UNetSettings, resample: Resample) -> None:
        super().__init__()
        self.resample = resample
        self.pads_far_sides = resample == "down" and not settings.centred_down
        stride = 2 if resample == "down" else 1
        self.conv = new_conv(channels, channels, 3, stride=stride, padding=0 if self.pads_far_sides else 1)

    def forward(self, merge: Merge, emb: Pair, dropout: None, tapped: bool) -> Result:
        x = merge.settled()
        padded = x.map(lambda x: functional.pad(x, (0, 1, 0, 1))) if self.pads_far_sides else x
        y, bias = conv_and_bias(self.conv, padded, upsample=self.resample == "up")
        return Merge(y, shift=bias), x if tapped else None


class UNet(LevelNet):
    outer_layers = ("embedding", "stem", "picture", "head")

    def __init__(self, settings: UNetSettings, signature: Signature) -> None:
        super().__init__()
        self.settings = settings
        self.sd = signature.sigma_data
        self.k = settings.relative_skip(signature)
        self.patch = int(settings.patch)
        ddpm = settings.layout == "ddpm"
        levels = settings.levels(signature)
        pixels = signature.shape[0] * self.patch**2
        width = settings.width

        def resampler(width: int, resample: Resample) -> nn.Module:
            if ddpm:
                return ConvResample(width, settings, resample)
            return ResBlock(width, width, settings, resample=resample)

        self.embedding = Embedding(width, 4 * width, settings, signature, settings.label_layer == "hidden")
        self.stem = new_conv(pixels, width, 3)
        self.picture = picture_layer(width, (self.patch, self.patch), signature)
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()
        skips = [width]
        for level, (channels, attend) in enumerate(levels):
            if level:
                self.encoder.append(resampler(width, "down"))
                skips.append(width)
            for _ in range(settings.blocks):
                self.encoder.append(ResBlock(width, channels, settings, attend))
                width = channels
                skips.append(width)
        self.middle = nn.ModuleList(ResBlock(width, width, settings, attend) for attend in (True, False))
        for level, (channels, attend) in reversed(list(enumerate(levels))):
            for index in range(settings.blocks + 1):
                here = attend and (ddpm or index == settings.blocks)
                self.decoder.append(ResBlock(width + skips.pop(), channels, settings, here))
                width = channels
            if level:
                self.decoder.append(resampler(width, "up"))
        self.norm = settings.norm(width)
        self.head = new_conv(width, pixels, 3, zero=True)
        self.to(memory_format=torch.channels_last)

    def pairs(self, x: Pair, t: Pair, cond: Bundle, dtype: torch.dtype) -> Pair:
        emb = self.embedding(t, cond)
        if self.settings.layout == "ddpm++":
            return with_skip(self.output(x, emb, cond, dtype), x, t, self.k)
        # These weights began as a DDPM's, which sees a unit-variance process and predicts its noise.
        t, _ = time_and_gap(t)
        cos = pair.cos(t[:, None, None, None])
        sin = pair.sin(t[:, None, None, None])
        eps = self.output(x * (pair.rsqrt(cos * cos + sin * sin * self.sd**2) * self.sd), emb, cond, dtype)
        return (eps + sin * x * -1.0) * pair.rsqrt(cos * cos + sin * sin * self.settings.damping**2)

    def output(self, x: Pair, emb: Pair, cond: Bundle, dtype: torch.dtype) -> Pair:
        h, bias = conv_and_bias(self.stem, to_patches(x, self.patch, dtype))
        h = with_picture(h, self.picture, cond)
        h, _ = norm(self.norm, self.through_levels(Merge(h, shift=bias), emb))
        return from_patches(conv(self.head, h).to(x.value.dtype), self.patch)
