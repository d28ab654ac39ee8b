"""EDM2's layers, whose rows are used at unit length, and its sums, which keep magnitudes."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

from scm.tangent import pair
from scm.tangent.merge import Merge
from scm.tangent.modules import called, is_plain
from scm.tangent.pair import Pair

RMS_OFFSET = 1e-4  # added to an RMS before dividing by it


class UnitRows:
    weight: Tensor

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight)

    def root_fan_in(self) -> float:
        return math.sqrt(math.prod(self.weight.shape[1:]))

    def lengths(self) -> Tensor:
        rows = tuple(range(1, self.weight.ndim))
        return torch.linalg.vector_norm(self.weight, dim=rows, keepdim=True) + RMS_OFFSET * self.root_fan_in()

    @torch.no_grad()
    def constrain(self) -> None:
        """Forced weight normalisation: weights cannot grow, so the learning rate keeps its meaning."""
        self.weight.mul_(self.root_fan_in() / self.lengths())


class UnitLinear(UnitRows, nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight / self.lengths())


class UnitConv(UnitRows, nn.Conv2d):
    def __new__(cls, *args: Any, **options: Any) -> Any:
        """PEFT makes an adapter's convolutions of their base's class, with all options. Those must be ordinary."""
        return nn.Conv2d(*args, **options) if options else super().__new__(cls)

    def __init__(self, inputs: int, outputs: int, size: int, /) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(input, self.weight / self.lengths(), padding=self.padding)


def unit(layer: UnitLinear | UnitConv, x: Pair, gain: Tensor | float = 1.0, upsample: bool = False) -> Pair:
    """gain layer(x), as `nets/layers.py` applies a layer."""
    if is_plain(layer, UnitLinear):
        return pair.linear(x, layer.weight * (gain / layer.lengths()))
    if is_plain(layer, UnitConv):
        weight = layer.weight * (gain / layer.lengths())
        return pair.upsampled_conv(x, weight) if upsample else pair.conv(x, weight)
    y = called(layer, pair.upsample(x) if upsample else x)
    return y * (Pair(gain) if isinstance(gain, Tensor) else gain)


def offset_pnorm(x: Pair, dim: int) -> Pair:
    """x / (rms + RMS_OFFSET) along `dim`. It differs from `pair.pnorm` by RMS_OFFSET / rms."""
    dtype = torch.promote_types(x.value.dtype, torch.float32)
    rms = torch.linalg.vector_norm(x.value, dim=dim, keepdim=True, dtype=dtype) / math.sqrt(x.value.shape[dim])
    scale = 1 / (rms + RMS_OFFSET)

    def compute_tangent(value: Tensor, tangent: Tensor) -> Tensor:
        rms_tangent = (value.to(dtype) * tangent).mean(dim, keepdim=True) / rms.clamp(min=torch.finfo(dtype).tiny)
        return ((tangent - value * (scale * rms_tangent)) * scale).to(tangent.dtype)

    return x.chain((x.value * scale).to(x.value.dtype), compute_tangent)


def blend(a: Pair, b: Pair, share: float) -> Pair:
    """A weighted sum that keeps the magnitude of uncorrelated inputs."""
    norm = math.hypot(1 - share, share)
    return a * ((1 - share) / norm) + b * (share / norm)


@dataclass
class Join(Merge):
    """A concatenation of `x` and `skip` in which both count equally, whatever their widths."""

    def settled(self) -> Pair:
        assert self.skip is not None
        m, n = self.x.value.shape[1], self.skip.value.shape[1]
        return pair.concat([self.x * math.sqrt((m + n) / (2 * m)), self.skip * math.sqrt((m + n) / (2 * n))])


pytree.register_dataclass(Join)
