"""All that lies between two convolutions, as one operation on a pair, with its own backward pass.

    x = concat((x + branch + shift) gain, skip);   h = groupnorm(x) scale + bias;   y = dropout(silu(h))

Statistics are summed per channel and then per group, so a channels-last tensor is never reshaped, and
all the rest folds into a few numbers per sample and channel. This file is the twin of `triton_norm.py`.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from scm.tangent import kernels
from scm.tangent.dropout import Dropout
from scm.tangent.merge import Merge
from scm.tangent.pair import Pair, narrowed, widened

NATIVE_FROM = 1024  # pixels; below that, PyTorch's own channels-last norm is slow on a CPU
LATENCY_BOUND_UP_TO = 2**13  # values; up to here, PyTorch's norm wins by starting fewer operations


def activate(
    x: Pair,
    scale: Pair,
    bias: Pair,
    groups: int,
    *,
    shift: Pair | None = None,
    dropout: Dropout | None = None,
    silu: bool = True,
    eps: float = 1e-6,
) -> Pair:
    """y. `x` is N x C x H x W, and `scale`, `bias` and `shift` are C or N x C. With 0 groups there is no norm."""
    return _chosen(Merge(x, shift=shift), scale, bias, dropout, groups, silu, eps, 0)[0]


def merge_and_activate(
    merge: Merge, scale: Pair, bias: Pair, groups: int, *, uses: int = 1, silu: bool = True, eps: float = 1e-6
) -> list[Pair]:
    """y, and then the merged x once for each of its one or two uses, so that a kernel can add up their gradients."""
    return _chosen(merge, scale, bias, None, groups, silu, eps, uses)


def _chosen(merge: Merge, *others: Any) -> list[Pair]:
    if not kernels.serve(merge.x.value):
        return twin(merge, *others)
    from scm.tangent import choice, fused_norm

    return choice.run("norm", fused_norm.tilings, fused_norm.launch, twin, merge, *others)


def twin(
    merge: Merge, scale: Pair, bias: Pair, dropout: Dropout | None, groups: int, silu: bool, eps: float, uses: int
) -> list[Pair]:
    """y, and x for each of its uses."""
    x = merge.settled()
    moving = x.tangent is not None or scale.tangent is not None or bias.tangent is not None
    if not moving and dropout is None and _native_is_better(x.value):
        h = _native(x.value, scale.value, bias.value, groups, eps)
        y = Pair(functional.silu(h) if silu else h)
    else:
        tangents = x.dense() if moving else None, scale.tangent, bias.tangent
        seeds, rate = (None, 0.0) if dropout is None else (dropout.seeds, dropout.rate)
        y = Pair(*_Activate.apply(x.value, scale.value, bias.value, *tangents, seeds, rate, groups, silu, eps))
    return [y, *[x] * uses]


def _native_is_better(x: Tensor) -> bool:
    if torch.compiler.is_exporting():  # in operations that ONNX has, for a graph a fifth the size
        return True
    if not x.is_cpu or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    # In half precision the two norms round differently, so a sample would depend on the size of its batch.
    is_latency_bound = x.dtype == torch.float32 and x.numel() <= LATENCY_BOUND_UP_TO
    return is_latency_bound or x.shape[2] * x.shape[3] >= NATIVE_FROM


def _native(x: Tensor, scale: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    if groups and scale.ndim == bias.ndim == 1:
        return torch.group_norm(x, groups, scale, bias, eps)
    if groups and x.dtype == torch.float32 and not torch.compiler.is_exporting() and len(scale) == len(bias) == 1:
        return torch.group_norm(x, groups, scale.flatten(), bias.flatten(), eps)  # all samples share one modulation
    unit = functional.group_norm(x, groups, eps=eps) if groups else x
    return torch.addcmul(bias.to(x.dtype)[..., None, None], unit, scale.to(x.dtype)[..., None, None])


# From here on, a number for each sample and channel is held as N x groups x channels of a group.


def _channel_sum(x: Tensor, groups: int) -> Tensor:
    """A CPU adds up bf16 in fp32 and rounds once. Widening first would cost more than the sum."""
    sums = x.sum((2, 3)).view(x.shape[0], groups, -1)
    return sums.float() if x.dtype == torch.bfloat16 else sums


def _group_sum(x: Tensor, groups: int) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return x.sum((2, 3)).view(x.shape[0], groups, -1).sum(2, keepdim=True, dtype=wide)


def _over(x: Tensor, numbers: Tensor) -> Tensor:
    """Numbers of each channel or group, made to broadcast over `x`.

    `as_strided` makes the compiler store them. After a `view`, it would work them out again for every pixel.
    """
    (n, groups, width) = numbers.shape
    channels = x.shape[1]
    if groups * width < channels:
        numbers = numbers.expand(n, groups, channels // groups)
    return numbers.to(x.dtype).contiguous().as_strided((n, channels, 1, 1), (channels, 1, 1, 1))


def _grouped(per_channel: Tensor, groups: int) -> Tensor:
    return per_channel.reshape(-1, groups, per_channel.shape[-1] // groups)


def _plus_product(start: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a * b if start is None else torch.addcmul(start, a, b)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        bias: Tensor,
        dx: Tensor | None,
        dscale: Tensor | None,
        dbias: Tensor | None,
        seeds: Tensor | None,
        rate: float,
        groups: int,
        silu: bool,
        eps: float,
    ) -> tuple[Tensor, Tensor | None]:
        u = widened(x)
        rstd = None
        G = max(1, groups)
        share = G / x.shape[1:].numel()  # of one value in its group
        slope = _grouped(scale, G)
        if groups:
            centre = _over(u, _group_sum(u, G).mul_(-share))
            u = torch.addcmul(u, centre, torch.ones_like(centre))  # on a CPU, `+` takes twice as long at some widths
            rstd = _group_sum(u * u, G).mul_(share).add_(eps).rsqrt_()
            slope = slope * rstd
        on_x = _over(u, slope)
        offset = _over(u, _grouped(bias, G))
        h = torch.addcmul(offset, u, on_x)
        dy = None
        if dx is not None:  # dh = slope dx + on_u u + constant
            dx = widened(dx)
            on_u = None if dscale is None else _grouped(dscale, G)
            constant = None if dbias is None else _grouped(dbias, G)
            if rstd is not None:
                weight = slope * -share
                on_u = _plus_product(on_u, weight, _group_sum(u * dx, G).mul_(rstd)).mul_(rstd)
                constant = _plus_product(constant, weight, _group_sum(dx, G))
            on_u, constant = (torch.zeros_like(slope) if part is None else part for part in (on_u, constant))
            dh = torch.addcmul(_over(u, constant), u, _over(u, on_u)).addcmul_(dx, on_x)
            dy = torch.ops.aten.silu_backward(dh, h) if silu else dh
        y = functional.silu(h, inplace=True) if silu else h
        if seeds is not None:
            factors = Dropout(seeds, rate).factors(u)
            y = y.mul_(factors)
            dy = None if dy is None else dy.mul_(factors)
        ctx.save_for_backward(u.to(x.dtype), rstd, slope, on_x, offset, seeds)
        ctx.options = rate, G, silu
        if dy is not None:
            dy = dy.to(x.dtype)
            ctx.mark_non_differentiable(dy)
            if not torch.compiler.is_compiling():
                ctx.set_materialize_grads(False)
        return narrowed(y, x.dtype), dy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gy: Tensor, _: None) -> tuple[Tensor | None, ...]:
        u, rstd, slope, on_x, offset, seeds = ctx.saved_tensors
        rate, G, silu = ctx.options
        u = widened(u)
        g = widened(gy)
        if seeds is not None:
            g = Dropout(seeds, rate).factors(u).mul_(g)
        if silu:
            g = torch.ops.aten.silu_backward(g, torch.addcmul(offset, u, on_x))
        g_bias = _channel_sum(g, G)
        g_scale = _channel_sum(g * u, G)
        if rstd is None:
            gx = g * on_x
        else:  # gx = slope g + on_u u + constant
            g_scale = g_scale * rstd
            weight = slope * (-G / u.shape[1:].numel())
            on_u = (weight * g_scale).sum(2, keepdim=True).mul_(rstd)
            constant = (weight * g_bias).sum(2, keepdim=True)
            gx = torch.addcmul(_over(u, constant), u, _over(u, on_u)).addcmul_(g, on_x)
        return gx.to(gy.dtype), g_scale.flatten(1), g_bias.flatten(1), *[None] * 8
