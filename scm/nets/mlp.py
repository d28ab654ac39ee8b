"""A small residual network for vectors."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from scm.conditions.bundle import Bundle
from scm.nets.embedding import Embedding, Signature, TimeSettings, picture_layer, with_picture
from scm.nets.layers import linear
from scm.nets.skip import with_skip
from scm.runtime.settings import setting
from scm.tangent import pair
from scm.tangent.modules import PairNet
from scm.tangent.pair import Pair


@dataclass(frozen=True)
class MLPSettings(TimeSettings):
    name: str = "mlp"
    width: int = setting(128, "units a layer", least=1)
    blocks: int = setting(3, "hidden layers", least=1)

    def fitted(self, signature: Signature) -> Self:
        return self

    def build(self, signature: Signature) -> nn.Module:
        return MLP(self, signature)


class MLP(PairNet):
    outer_layers = ("embedding", "stem", "picture", "head")

    def __init__(self, settings: MLPSettings, signature: Signature) -> None:
        super().__init__()
        size = math.prod(signature.shape)
        width = settings.width
        self.k = settings.relative_skip(signature)
        self.embedding = Embedding(16, width, settings, signature)
        self.stem = nn.Linear(size, width)
        self.picture = picture_layer(width, signature.shape, signature)
        self.head = nn.Linear(width, size)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(settings.blocks))
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def pairs(self, x: Pair, t: Pair, cond: Bundle, dtype: torch.dtype) -> Pair:
        h = linear(self.stem, x.map(lambda x: x.flatten(1)).to(dtype)) + self.embedding(t, cond)
        h = with_picture(h, self.picture, cond)
        for layer in self.layers:  # without the norms, consistency training can blow up where data is rare
            h = h + linear(layer, pair.silu(pair.pnorm(h)).to(dtype))
        y = linear(self.head, pair.silu(pair.pnorm(h)).to(dtype))
        return with_skip(y.map(lambda y: y.reshape(x.value.shape)), x, t, self.k)
