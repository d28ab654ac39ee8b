"""EDM2 (Karras et al. 2024), in which every layer keeps magnitudes, with the sCM paper's conditioning."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from scm.conditions.bundle import Bundle
from scm.conditions.labels import Labels
from scm.nets.embedding import (
    Signature,
    TimeFeatures,
    embedded_gap,
    gap_layer,
    picture_layer,
    time_and_gap,
    time_features,
    with_picture,
)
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
from scm.nets.unit_layers import Join, UnitConv, UnitLinear, blend, offset_pnorm, unit
from scm.runtime.settings import Auto, setting
from scm.tangent import pair
from scm.tangent.attention import self_attention
from scm.tangent.dropout import Dropout
from scm.tangent.merge import Merge
from scm.tangent.modules import PairBlock
from scm.tangent.norm import activate
from scm.tangent.pair import Pair

SILU_GAIN = 1 / 0.596  # undoes the RMS of silu on a unit normal
TIME_GAIN = math.sqrt(2)  # undoes the RMS of a cosine
RESIDUAL_SHARE = 0.3
CLIP = 256.0  # keeps activations inside fp16's range


@dataclass(frozen=True)
class EDM2Settings(LevelSettings):
    name: str = "edm2"
    width: int = setting(192, "base channels: 192, 256, 320, 384 and 448 are S, M, L, XL and XXL", least=2)
    multipliers: Auto | tuple[float, ...] = setting((1, 2, 3, 4), "as for `unet`", above=0)
    blocks: int = setting(3, "residual blocks a level", least=1)
    attention: tuple[int, ...] = setting((16, 8), "the sides that have attention, beside the middle")
    head_width: int | None = setting(64, "channels of an attention head; null is one head", least=1)
    layout: Literal["scm", "snapshot"] = setting(
        "scm", "`snapshot` is an EDM2 snapshot's: twice the time features, and pixel norm as x / (rms + 1e-4)"
    )

    def network(self, signature: Signature) -> nn.Module:
        return EDM2(self, signature)


class EDM2Block(PairBlock):
    outer_layers = ("condition",)

    def __init__(
        self,
        inputs: int,
        outputs: int,
        emb_width: int,
        settings: EDM2Settings,
        encoding: bool,
        attend: bool = False,
        resample: Resample = None,
    ) -> None:
        super().__init__()
        self.resample = resample
        self.encoding = encoding
        self.conditioning = settings.conditioning
        self.dropout = settings.dropout
        self.layout = settings.layout
        self.heads = settings.heads(outputs) if attend else 0
        self.skip = UnitConv(inputs, outputs, 1) if inputs != outputs else None
        self.conv0 = UnitConv(outputs if encoding else inputs, outputs, 3)
        self.conv1 = UnitConv(outputs, outputs, 3)
        self.condition = UnitLinear(emb_width, outputs * (2 if settings.conditioning == "double" else 1))
        if settings.conditioning != "double":
            self.gain = nn.Parameter(torch.zeros(()))
        if attend:
            self.qkv = UnitConv(outputs, 3 * outputs, 1)
            self.out = UnitConv(outputs, outputs, 1)

    def modulation(self, emb: Pair) -> list[Pair]:
        """The scale and bias after the first convolution. `adagn` is EDM2's own: a scale alone."""
        if self.conditioning == "double":
            return pair.pnorm(unit(self.condition, emb).map(lambda c: c.unflatten(1, (2, -1))), dim=2).unbind(1)
        c = unit(self.condition, emb, self.gain)
        zero = Pair(torch.zeros_like(c.value))
        return [c + 1, zero] if self.conditioning == "adagn" else [zero + 1, c]

    def normalize(self, x: Pair, dim: int) -> Pair:
        return offset_pnorm(x, dim) if self.layout == "snapshot" else pair.pnorm(x, dim)

    def forward(self, merge: Merge, emb: Pair, dropout: Dropout | None, tapped: bool) -> Result:
        x = merge.settled()
        if self.resample == "down":
            x = pair.downsample(x)
        if self.encoding:
            x = self.normalize(unit(self.skip, x) if self.skip else x, dim=1)
        scale, bias = self.modulation(emb)
        h = unit(self.conv0, pair.silu(x), SILU_GAIN, upsample=self.resample == "up")
        h = unit(self.conv1, activate(h, scale, bias, groups=0, dropout=dropout), SILU_GAIN)
        if self.resample == "up":
            x = pair.upsample(x)
        if self.skip and not self.encoding:
            x = unit(self.skip, x)
        x = blend(x, h, RESIDUAL_SHARE)
        if self.heads:  # cosine attention
            qkv = self.normalize(split_heads(unit(self.qkv, x), self.heads), dim=-1)
            x = blend(x, unit(self.out, merge_heads(self_attention(qkv), x.value.shape[2])), RESIDUAL_SHARE)
        return Merge(pair.clip(x, CLIP)), merge.x if tapped else None

    def extra_repr(self) -> str:
        return (
            f"resample={self.resample}, encoding={self.encoding}, conditioning={self.conditioning}, "
            f"heads={self.heads}, layout={self.layout}"
        )


class EDM2(LevelNet):
    def __init__(self, settings: EDM2Settings, signature: Signature) -> None:
        super().__init__()
        self.patch = int(settings.patch)
        self.k = settings.relative_skip(signature)
        self.conditioning = signature.conditioning
        self.outer_layers = ("time", "gap", "stem", "picture", "head", *(kind.name for kind in self.conditioning))
        levels = settings.levels(signature)
        pixels = signature.shape[0] * self.patch**2
        width = levels[0][0]
        emb = max(channels for channels, _ in levels)
        self.features = TimeFeatures(
            width * (2 if settings.layout == "snapshot" else 1), settings, signature.sigma_data
        )
        self.time = UnitLinear(self.features.feature_count, emb)
        for kind in self.conditioning:
            encoder = UnitLinear(len(kind.classes), emb) if isinstance(kind, Labels) else kind.encoder(emb)
            self.add_module(kind.name, encoder)
        self.gap = gap_layer(self.features.feature_count, emb, signature)
        self.stem = UnitConv(pixels + 1, width, 3)
        self.picture = picture_layer(width, (self.patch, self.patch), signature)
        self.encoder = nn.ModuleList()
        self.decoder = nn.ModuleList()
        skips = [width]
        for level, (channels, attend) in enumerate(levels):
            if level:
                self.encoder.append(EDM2Block(width, width, emb, settings, True, resample="down"))
                skips.append(width)
            for _ in range(settings.blocks):
                self.encoder.append(EDM2Block(width, channels, emb, settings, True, attend))
                width = channels
                skips.append(width)
        self.middle = nn.ModuleList(EDM2Block(width, width, emb, settings, False, on) for on in (True, False))
        for level, (channels, attend) in reversed(list(enumerate(levels))):
            for _ in range(settings.blocks + 1):
                self.decoder.append(EDM2Block(width + skips.pop(), channels, emb, settings, False, attend))
                width = channels
            if level:
                self.decoder.append(EDM2Block(width, width, emb, settings, False, resample="up"))
        self.head = UnitConv(width, pixels, 3)
        self.gain = nn.Parameter(torch.zeros(()))
        self.to(memory_format=torch.channels_last)

    def beside(self, h: Merge, skip: Pair) -> Merge:
        return Join(h.x, skip=skip)

    def embed(self, t: Pair, cond: Bundle) -> Pair:
        t, gap = time_and_gap(t, jumps=self.gap is not None)
        emb = unit(self.time, time_features(self.features, t), TIME_GAIN)
        for kind in self.conditioning.kinds:
            encoder = getattr(self, kind.name)
            if isinstance(kind, Labels):  # as published, they keep the magnitude
                one_hot = Pair(kind.one_hot(cond).to(emb.value.dtype))
                emb = blend(emb, unit(encoder, one_hot, math.sqrt(len(kind.classes))), 0.5)
            elif (part := kind.encoded(encoder, cond)) is not None:
                emb = emb + Pair(part)
        if gap is not None:
            emb = emb + embedded_gap(self.gap, self.features, gap)
        return pair.silu(emb.map(lambda x: x.expand_as(emb.value))) * SILU_GAIN

    def pairs(self, x: Pair, t: Pair, cond: Bundle, dtype: torch.dtype) -> Pair:
        emb = self.embed(t, cond)
        h = to_patches(x, self.patch, dtype)
        h = pair.concat([h, Pair(torch.ones_like(h.value[:, :1]))])  # a constant channel stands in for biases
        h = unit(self.stem, h.map(lambda h: h.contiguous(memory_format=torch.channels_last)))
        h = self.through_levels(Merge(with_picture(h, self.picture, cond)), emb).x
        output = from_patches(unit(self.head, h, self.gain).to(x.value.dtype), self.patch)
        return with_skip(output, x, t, self.k)
