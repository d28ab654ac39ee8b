"""The baseline: our networks in plain `torch.nn`, and sCT with a forward pass and a separate `torch.func.jvp`.

It shares no code with `scm`, and takes the same weights, so the tests use it as their reference too.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

SD = 0.5


def pnorm(x: Tensor, dim: int = 1) -> Tensor:
    return x * (x.float().square().mean(dim, keepdim=True) + 1e-8).rsqrt().to(x.dtype)


def attend(qkv: Tensor, heads: int, cosine: bool = False) -> Tensor:
    n, _, height, width = qkv.shape
    qkv = qkv.reshape(n, 3, heads, -1, height * width).mT.contiguous()
    y = functional.scaled_dot_product_attention(*(pnorm(qkv, -1) if cosine else qkv).unbind(1))
    return y.mT.reshape(n, -1, height, width)


def resampled(x: Tensor, how: str | None) -> Tensor:
    return functional.avg_pool2d(x, 2) if how == "down" else functional.interpolate(x, scale_factor=2) if how else x


def features(t: Tensor, width: int) -> Tensor:
    angles = t[:, None] * torch.logspace(0, -4, width // 2, device=t.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Norm(nn.GroupNorm):
    """In fp32 and NCHW while a tangent passes, as PyTorch's rule for it fails otherwise."""

    def __init__(self, channels: int, affine: bool = True) -> None:
        groups = max(n for n in range(1, max(1, min(32, channels // 4)) + 1) if channels % n == 0)
        super().__init__(groups, channels, 1e-6, affine)

    def forward(self, x: Tensor) -> Tensor:
        if torch.autograd.forward_ad._current_level < 0:
            return super().forward(x)
        return super().forward(x.float().contiguous()).to(x.dtype)


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, settings: Any, attends: bool, resample: str | None = None) -> None:
        super().__init__()
        self.resample, self.heads = resample, outputs // (settings.head_width or outputs)
        self.norm0, self.conv0 = Norm(inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm1, self.conv1 = Norm(outputs, affine=False), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.condition, self.dropout = nn.Linear(4 * settings.width, 2 * outputs), nn.Dropout(settings.dropout)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs or resample else nn.Identity()
        parts = {
            "norm": Norm(outputs),
            "qkv": nn.Conv2d(outputs, 3 * outputs, 1),
            "out": nn.Conv2d(outputs, outputs, 1),
        }
        self.attention = nn.ModuleDict(parts if attends else {})

    def forward(self, x: Tensor, emb: Tensor) -> Tensor:
        h = self.conv0(resampled(functional.silu(self.norm0(x)), self.resample))
        scale, bias = self.condition(emb)[:, :, None, None].chunk(2, dim=1)
        h = self.conv1(self.dropout(functional.silu(self.norm1(h) * pnorm(scale) + pnorm(bias))))
        x = (self.skip(resampled(x, self.resample)) + h) * math.sqrt(0.5)
        if parts := self.attention:
            x = (x + parts["out"](attend(parts["qkv"](parts["norm"](x)), self.heads))) * math.sqrt(0.5)
        return x


class Unit(nn.Module):
    def __init__(self, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, *kernel))

    def forward(self, x: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        rows = self.weight.flatten(1)
        weight = (rows * gain / (rows.norm(dim=1, keepdim=True) + 1e-4 * rows.shape[1] ** 0.5)).view_as(self.weight)
        return x @ weight.T if weight.ndim == 2 else functional.conv2d(x, weight, padding=weight.shape[-1] // 2)


class EDM2Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, settings: Any, attends: bool, resample: str | None = None) -> None:
        super().__init__()
        self.resample, self.heads = resample, attends * outputs // (settings.head_width or outputs)
        self.encoding, self.dropout = False, nn.Dropout(settings.dropout)
        self.skip = Unit(inputs, outputs, 1, 1) if inputs != outputs else nn.Identity()
        self.conv0, self.conv1 = Unit(inputs, outputs, 3, 3), Unit(outputs, outputs, 3, 3)
        self.condition = Unit(round(settings.width * max(settings.multipliers)), 2 * outputs)
        if attends:
            self.qkv, self.out = Unit(outputs, 3 * outputs, 1, 1), Unit(outputs, outputs, 1, 1)

    def forward(self, x: Tensor, emb: Tensor) -> Tensor:
        x = resampled(x, self.resample)
        x = pnorm(self.skip(x)) if self.encoding else x
        scale, bias = self.condition(emb)[:, :, None, None].chunk(2, dim=1)
        h = self.conv0(functional.silu(x) / 0.596) * pnorm(scale) + pnorm(bias)
        h = self.conv1(self.dropout(functional.silu(h) / 0.596))
        x = (x if self.encoding else self.skip(x)).lerp(h, 0.3) / math.hypot(0.7, 0.3)
        if self.heads:
            x = x.lerp(self.out(attend(self.qkv(x), self.heads, cosine=True)), 0.3) / math.hypot(0.7, 0.3)
        return x.clamp(-256, 256)


class Baseline(nn.Module):
    """DDPM++ or EDM2, unconditional and with double normalisation, from `scm`'s settings."""

    def __init__(self, settings: Any, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.edm2, self.patch, self.width = settings.name == "edm2", settings.patch, settings.width
        block, pixels, width = EDM2Block if self.edm2 else ResBlock, shape[0] * self.patch**2, settings.width
        levels = [
            (round(width * m), shape[1] // self.patch >> i in settings.attention)
            for i, m in enumerate(settings.multipliers)
        ]
        self.encoder, self.decoder, skips = nn.ModuleList(), nn.ModuleList(), [width]
        for level, (channels, attends) in enumerate(levels):
            if level:
                self.encoder.append(block(width, width, settings, False, "down"))
                skips.append(width)
            for _ in range(settings.blocks):
                self.encoder.append(block(width, channels, settings, attends))
                skips.append(width := channels)
        self.middle = nn.ModuleList(block(width, width, settings, attends) for attends in (True, False))
        for level, (channels, attends) in reversed(list(enumerate(levels))):
            for index in range(settings.blocks + 1):
                here = attends and (self.edm2 or index == settings.blocks)
                self.decoder.append(block(width + skips.pop(), channels, settings, here))
                width = channels
            if level:
                self.decoder.append(block(width, width, settings, False, "up"))
        if self.edm2:
            for part in self.encoder:
                part.encoding, part.conv0 = True, Unit(*part.conv1.weight.shape)
            self.time, self.stem = Unit(self.width, max(levels)[0]), Unit(pixels + 1, self.width, 3, 3)
            self.head, self.gain = Unit(width, pixels, 3, 3), nn.Parameter(torch.ones(()))
        else:
            wide = 4 * self.width
            self.embedding = nn.ModuleDict({"hidden": nn.Linear(self.width, wide), "out": nn.Linear(wide, wide)})
            self.stem, self.head = nn.Conv2d(pixels, self.width, 3, padding=1), nn.Conv2d(width, pixels, 3, padding=1)
            self.norm = Norm(width)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        h, emb = functional.pixel_unshuffle(x, self.patch), features(t, self.width)
        if self.edm2:
            h = torch.cat([h, torch.ones_like(h[:, :1])], dim=1)
            emb = functional.silu(self.time(emb, math.sqrt(2))) / 0.596
        else:
            emb = functional.silu(self.embedding["out"](functional.silu(self.embedding["hidden"](emb))))
        skips = [h := self.stem(h)]
        for block in self.encoder:
            skips.append(h := block(h, emb))
        for block in self.middle:
            h = block(h, emb)
        for block in self.decoder:
            if not block.resample:
                parts = [h, skips.pop()]
                total = h.shape[1] + parts[1].shape[1]
                h = torch.cat([p * math.sqrt(total / (2 * p.shape[1])) for p in parts] if self.edm2 else parts, dim=1)
            h = block(h, emb)
        h = self.head(h, self.gain) if self.edm2 else self.head(functional.silu(self.norm(h)))
        return functional.pixel_shuffle(h.to(x.dtype), self.patch)


def sct_loss(net: nn.Module, x0: Tensor, z: Tensor, t: Tensor, r: float = 1.0, forward: Any = None) -> Tensor:
    """With w(t) = ln D. `forward` is a compiled `net`: the pass inside `jvp` stays eager, as GroupNorm fails there."""
    cos, sin = t.cos()[:, None, None, None], t.sin()[:, None, None, None]
    x_t, v = cos * x0 + sin * z, cos * z - sin * x0
    with torch.no_grad(), torch.random.fork_rng([x0.device] if x0.is_cuda else []), sdpa_kernel(SDPBackend.MATH):
        _, J = torch.func.jvp(net, (x_t / SD, t), (cos * sin * v, t.cos() * t.sin() * SD))
    F = (net if forward is None else forward)(x_t / SD, t)
    g = -(cos**2) * (SD * F.detach() - v) - r * (cos * sin * x_t + J)
    g = g / (g.flatten(1).norm(dim=1)[:, None, None, None] + 0.1)
    return (F - F.detach() - g).square().flatten(1).sum(1).mean()
