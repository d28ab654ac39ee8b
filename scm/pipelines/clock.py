"""How a pipeline's network takes its time: in fp32, and with a tangent that training cannot blow up.

Its features of time turn up to 160 times between noise and data. With their exact tangent, each update moves any ripple
along t and makes it higher. A backward difference leaves the slope of what is smooth, and damps a ripple.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

from scm.errors import optional
from scm.runtime.hardware import autocast


def embedders(net: nn.Module, ending: str) -> list[nn.Module]:
    return [module for name, module in net.named_modules() if f".{name}".endswith(f".{ending}")]


def steady(net: nn.Module, ending: str, stride: float) -> None:
    """`stride` is that of the difference, on the network's own clock. No value changes, nor the name of any weight."""
    for module in embedders(net, ending):
        _mix_in(module, InFP32)
    features = optional("diffusers.models.embeddings", "diffusers").Timesteps
    for module in net.modules():
        if isinstance(module, features):
            _mix_in(module, Differenced)
            module.stride = stride


class InFP32(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if "hidden_dtype" in kwargs:
            kwargs["hidden_dtype"] = torch.float32
        with autocast("fp32", args[0].device):
            return super().forward(*tree_map_only(Tensor, _widened, args), **kwargs)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


class Differenced(nn.Module):
    stride: float

    def forward(self, time: Tensor) -> Tensor:
        if not self.stride or forward_ad.unpack_dual(time).tangent is None:
            return super().forward(time)
        now = time.detach()
        gap = now.clamp(1e-3 * self.stride, self.stride)
        features = super().forward(now)
        return features + ((time - now) / gap)[:, None] * (features - super().forward(now - gap))


def _mix_in(module: Any, mixin: Any) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _mixed(mixin, module.__class__)


@cache
def _mixed(mixin: Any, cls: Any) -> type:
    return type(cls.__name__, (mixin, cls), {})
