"""A central difference of the whole network, for one that has an operation with no forward rule."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from scm.errors import require
from scm.runtime.console import say
from scm.runtime.hardware import autocast, true_fp32
from scm.runtime.randomness import forked
from scm.tangent.pair import Pair

SHORTEST = 0.1  # that a direction counts as; near t = 0 it shrinks with t, and the difference must not cross 0


def is_full_precision(net: nn.Module, x: Tensor) -> bool:
    return all(p.element_size() >= 4 for p in (x, *net.parameters()) if p.is_floating_point())


def admit(net: nn.Module, x: Tensor, reason: str) -> None:
    limit = "A central difference can stand in, but only if the weights and inputs are in fp32"
    require(is_full_precision(net, x), f"{reason}. {limit}")
    _announce(reason)


@cache
def _announce(reason: str) -> None:
    say(f"{reason}. Its tangent is a central difference, which takes two more passes in fp32.")


def central(F: Callable[[Tensor, Tensor], Tensor], x: Pair, t: Pair) -> Tensor:
    """Both passes draw what the next one will. The width balances rounding against curvature."""
    dx, dt = x.dense(), t.dense()
    length = torch.maximum(dx.square().mean().sqrt(), dt.abs().max()).clamp(min=SHORTEST)
    h = torch.finfo(x.value.dtype).eps ** (1 / 3) / 5 / length

    def at(s: Tensor) -> Tensor:
        with torch.no_grad(), forked(dx.device), autocast("fp32", dx.device), true_fp32():
            return F(x.value + s * dx, t.value + s * dt)

    return (at(h) - at(-h)) / (2 * h)
