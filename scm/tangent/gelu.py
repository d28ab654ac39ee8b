"""GELU's tanh form on a CPU, where PyTorch would take the slow tanh anew for value, tangent and gradient."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from scm.tangent.pair import Pair, narrowed

LINEAR = 2 * math.sqrt(2 / math.pi)
CUBIC = 0.044715 * LINEAR


def tanh_gelu(x: Pair) -> Pair:
    y, slope = _Sloped.apply(x.value)
    return x.chain(y, lambda _, dx: slope * dx)


class _Sloped(torch.autograd.Function):
    """y = x s, with s = sigmoid(z) and z = LINEAR x + CUBIC x^3. Its slope is s + (1 - s) y z'."""

    @staticmethod
    def forward(ctx: Any, given: Tensor) -> tuple[Tensor, Tensor]:
        x = given.to(torch.promote_types(given.dtype, torch.float32))
        linear = x.new_full((), LINEAR)
        s = torch.addcmul(linear, x, x, value=CUBIC).mul_(x).sigmoid_()
        y = x * s
        slope = torch.addcmul(linear, x, x, value=3 * CUBIC).mul_(y)
        slope = slope.addcmul_(slope, s, value=-1).add_(s).to(given.dtype)
        ctx.save_for_backward(slope)
        ctx.mark_non_differentiable(slope)
        ctx.set_materialize_grads(False)
        return narrowed(y, given.dtype), slope

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor, _: None) -> Tensor:
        return g * ctx.saved_tensors[0]
