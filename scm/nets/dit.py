"""A diffusion transformer (Peebles & Xie 2023), with QK-norm and the sCM paper's adaptive double normalisation.

Its blocks are plain `torch.nn`, and get their tangent as any user's module does.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn import functional

from scm.conditions.bundle import Cond, bundled
from scm.errors import require
from scm.nets.embedding import Embedding, Signature, TimeSettings, picture_in, picture_layer
from scm.nets.levels import head_count
from scm.nets.skip import with_skip
from scm.runtime.hardware import autocast
from scm.runtime.settings import Auto, setting
from scm.tangent.blocks import blockwise
from scm.tangent.forward_mode import suspended
from scm.tangent.gradient_guard import guard_tangents
from scm.tangent.pair import dual_of, pair_of

SIZES = {"XS": (96, 4, 32), "S": (384, 12, 64), "B": (768, 12, 64), "L": (1024, 24, 64), "XL": (1152, 28, 72)}
SMALL = 1024  # values of a sample, up to which `auto` is XS
MOST_TOKENS = 256  # that `auto` aims at
TIME_FEATURES = 256
EPS = 1e-6


@dataclass(frozen=True)
class DiTSettings(TimeSettings):
    name: str = "dit"
    size: Auto | Literal["XS", "S", "B", "L", "XL"] = setting(
        "auto", "the three values below, where they are `auto`; itself XS up to 1,024 values a sample, and else S"
    )
    width: Auto | int = setting("auto", "channels of a token", least=4)
    blocks: Auto | int = setting("auto", "each of attention and a feed-forward layer", least=1)
    head_width: Auto | int = setting("auto", "channels of an attention head", least=1)
    patch: Auto | int = setting(
        "auto", "a token's side, or its steps of a sequence; `auto` aims at 256 tokens at most", least=1
    )
    dropout: float = setting(
        0.0, "inside each feed-forward layer", least=0, below=1, in_weights=False, inherited="off unless set"
    )
    checkpointing: bool = setting(
        False, "recompute each block in the backward pass, to save memory", free=True, in_weights=False
    )

    def fitted(self, signature: Signature) -> Self:
        shape = signature.shape
        require(len(shape) == 3, "net.name=dit needs images or sequences; for vectors use net.name=mlp")
        size = ("XS" if math.prod(shape) <= SMALL else "S") if self.size == "auto" else self.size
        asked = self.width, self.blocks, self.head_width
        width, blocks, head_width = (usual if x == "auto" else x for x, usual in zip(asked, SIZES[size]))
        patch = _usual_patch(signature, int(width)) if self.patch == "auto" else self.patch
        down, across = _sides(patch, signature)
        whole = shape[1] % down == 0 and shape[2] % across == 0
        require(whole, f"net.patch={patch} does not divide samples of {shape[1]} x {shape[2]}")
        narrow = f"net.width={width} cannot carry the noise of the {shape[0] * down * across} values of a token"
        require(shape[0] * down * across <= int(width), f"{narrow}: raise it, or lower net.patch")
        return replace(self, size=size, width=width, blocks=blocks, head_width=head_width, patch=patch)

    def build(self, signature: Signature) -> nn.Module:
        net = DiT(self.fitted(signature), signature)
        return blockwise(net, recompute=True) if self.checkpointing else net


def _sides(patch: int, signature: Signature) -> tuple[int, int]:
    """A sequence's token holds all dimensions of its steps."""
    return patch, signature.shape[2] if signature.sequences else patch


def _usual_patch(signature: Signature, width: int) -> int:
    """The least that gives few enough tokens, or else the largest that fits.

    For an image it is 2 at least. A sequence has up to 4 steps in a token, as far as they fill a third of its width.
    """
    channels, height, length = signature.shape
    roomy = (steps for steps in (4, 3, 2) if height % steps == 0 and 3 * steps * length <= width)
    fitting = 1
    for patch in range(next(roomy, 1) if signature.sequences else 2, height + 1):
        down, across = _sides(patch, signature)
        if height % down == 0 and length % across == 0 and channels * down * across <= width:
            fitting = patch
            if height * length <= MOST_TOKENS * down * across:
                break
    return fitting


class Modulation(nn.Linear):
    """`count` vectors from the embedding. Each has unit length, so that none can come to change quickly with t."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__(width, count * width)

    def forward(self, input: Tensor) -> Tensor:
        vectors = super().forward(input).unflatten(1, (-1, 1, self.in_features))
        return functional.rms_norm(vectors, [self.in_features], eps=EPS)


def _modulated(h: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return functional.layer_norm(h, h.shape[-1:], eps=EPS) * scale + shift


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Block(nn.Module):
    outer_layers = ("modulation",)

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = Modulation(width, 6)
        self.qkv = nn.Linear(width, 3 * width)
        self.sharpness = nn.Parameter(torch.ones(width // heads))
        self.out = _zero_linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Dropout(dropout), _zero_linear(4 * width, width)
        )

    def attention(self, h: Tensor) -> Tensor:
        q, k, v = self.qkv(h).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        q, k = (functional.rms_norm(x, x.shape[-1:], eps=EPS) for x in (q, k))
        y = functional.scaled_dot_product_attention(q * self.sharpness.to(q.dtype), k, v)
        return self.out(y.transpose(1, 2).flatten(2))

    def forward(self, h: Tensor, emb: Tensor) -> Tensor:
        scale0, shift0, gate0, scale1, shift1, gate1 = self.modulation(emb).unbind(1)
        h = h + gate0 * self.attention(_modulated(h, scale0, shift0))
        return h + gate1 * self.feed_forward(_modulated(h, scale1, shift1))


class DiT(nn.Module):
    outer_layers = ("embedding", "stem", "picture", "positions", "modulation", "head")

    def __init__(self, settings: DiTSettings, signature: Signature) -> None:
        super().__init__()
        width = int(settings.width)
        channels, height, length = signature.shape
        down, across = self.sides = _sides(int(settings.patch), signature)
        self.k = settings.relative_skip(signature)
        self.embedding = Embedding(min(width, TIME_FEATURES), width, settings, signature)
        self.stem = nn.Linear(channels * down * across, width)
        self.picture = picture_layer(width, self.sides, signature)
        self.positions = nn.Parameter(_positions(height // down, length // across, width))
        heads = head_count(width, int(settings.head_width))
        self.blocks = nn.ModuleList(Block(width, heads, settings.dropout) for _ in range(int(settings.blocks)))
        self.modulation = Modulation(width, 2)
        self.head = _zero_linear(width, channels * down * across)

    def forward(self, x: Tensor, t: Tensor, cond: Cond = None) -> Tensor:
        cond = bundled(cond)
        with suspended(), autocast("fp32", x.device):
            emb = dual_of(self.embedding(pair_of(t), cond))
        sides = {"p": self.sides[0], "q": self.sides[1], "h": x.shape[2] // self.sides[0]}
        h = self.stem(rearrange(x, "n c (h p) (w q) -> n (h w) (c p q)", **sides)) + self.positions
        if self.picture:
            h = h + self.picture(picture_in(cond)).flatten(2).mT
        for block in self.blocks:
            h = block(h, emb)
        y = self.head(_modulated(h, *self.modulation(emb).unbind(1))).to(x.dtype)
        y = rearrange(y, "n (h w) (c p q) -> n c (h p) (w q)", **sides)
        with suspended():
            output = with_skip(pair_of(y), pair_of(x), pair_of(t), self.k)
        return dual_of(guard_tangents(output, (x, t)))


def _positions(rows: int, columns: int, width: int) -> Tensor:
    """Where they start: waves along each axis, from a few tokens long to several times the sample."""
    count = math.ceil(width / 4)
    frequencies = torch.logspace(0, -math.log10(max(rows, columns)), count)
    places = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).view(-1, 2, 1)
    angles = (places * frequencies).mT
    return torch.cat([angles.cos(), angles.sin()], dim=2).flatten(1)[:, :width].contiguous()
