"""Attention on pairs, in memory linear in the length. This file is the twin of `triton_attention.py`."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from scm.runtime.hardware import autocast
from scm.tangent import kernels
from scm.tangent.pair import Pair

# A CPU is quickest if it keeps the weights for the backward pass. It does so in our own networks up to this many keys,
# and in others if they take no more room than two of q, k and v.
SHORT = 256
# With a mask, cuDNN's backward pass can give NaN: https://github.com/pytorch/pytorch/issues/196678
BACKENDS_FOR_MASKS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
FUSED_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attention(
    q: Pair, k: Pair, v: Pair, scale: float | None = None, bias: Tensor | None = None, causal: bool = False
) -> Pair:
    """softmax(scale q k^T + bias) v, for N x heads x length x width. A query that may see no key gives 0.

    `bias` is a constant of N x heads x queries x keys, of which the first three may be 1. Instead, attention may be
    `causal`: a query then sees no key of a higher index.
    """
    return _chosen([q, k, v], q.value.shape[-1] ** -0.5 if scale is None else float(scale), bias, causal)


def self_attention(qkv: Pair) -> Pair:
    """The same for one N x length x 3 x heads x width, whose gradient a kernel then writes in one piece."""
    return _chosen([qkv], qkv.value.shape[-1] ** -0.5, None, False)


def unpacked(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """q, k and v, from those three or from one that holds them all."""
    return parts if len(parts) == 3 else [x.transpose(1, 2) for x in parts[0].unbind(2)]


def _chosen(parts: list[Pair], scale: float, bias: Tensor | None, causal: bool) -> Pair:
    args = parts, scale, bias, causal
    first = parts[0].value
    moving = any(x.tangent is not None for x in parts)
    if not (moving and kernels.serve(first) and first.element_size() == 2):
        return twin(*args)[0]
    from scm.tangent import choice, fused_attention

    return choice.run("attention", fused_attention.list_tilings, fused_attention.launch, twin, *args)[0]


def twin(parts: list[Pair], scale: float, bias: Tensor | None, causal: bool) -> list[Pair]:
    q, k, v = values = unpacked([x.value for x in parts])
    tangents = unpacked([x.dense() for x in parts]) if any(x.tangent is not None for x in parts) else None
    short = k.shape[2] <= (SHORT if len(parts) == 1 else 2 * k.shape[3])
    if q.is_cpu and q.requires_grad and short and bias is None and not causal:
        P = _weights(q, k, scale)
        if not tangents:
            return [Pair(P @ v)]
        queries, keys = _factors(values, tangents, scale)
        dP = _change(P.detach(), queries @ keys)
        return [Pair(P @ v, (dP @ v.detach()).add_(P.detach() @ tangents[2]))]
    if tangents and q.is_cpu and q.element_size() >= 4 and not short:
        y, dy, _ = _both(list(values), list(tangents), scale, bias, causal)
        return [Pair(y, dy.detach())]
    y = compute_value(q, k, v, scale, bias, causal)
    return [Pair(y, _in_blocks(values, tangents, scale, bias, causal) if tangents else None)]


def compute_value(q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None, causal: bool) -> Tensor:
    """By PyTorch's fused kernels, with their backward pass."""
    if bias is None:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
    with sdpa_kernel(BACKENDS_FOR_MASKS):
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)


def _weights(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """The scores are in fp32 at least, as in the fused attention that this stands in for."""
    wide = torch.promote_types(q.dtype, torch.float32)
    with autocast("fp32", q.device):
        return (q.to(wide) * scale @ k.to(wide).mT).softmax(-1).to(q.dtype)


def _factors(values: Sequence[Tensor], tangents: Sequence[Tensor], scale: float) -> tuple[Tensor, Tensor]:
    """[dq, q] and [k, dk], whose product is the tangent of the scores."""
    queries = torch.cat([tangents[0], values[0].detach()], dim=-1).mul_(scale)
    return queries, torch.cat([values[1].detach(), tangents[1]], dim=-1).mT


def _change(P: Tensor, dS: Tensor) -> Tensor:
    """dP, in the place of dS. Softmax has a symmetric Jacobian."""
    return torch._softmax_backward_data(dS, P, -1, P.dtype, grad_input=dS)


def _in_blocks(
    values: Sequence[Tensor],
    tangents: Sequence[Tensor],
    scale: float,
    bias: Tensor | None,
    causal: bool,
    y: Tensor | None = None,
    log_sum: Tensor | None = None,
) -> Tensor:
    """dy = dP V + P dV, for a block of queries at a time. The same P fills `y` and `log_sum`, if they are given."""
    queries, keys = _factors(values, tangents, scale)
    v = values[2].detach().contiguous()
    weighed = torch.cat([tangents[2]] if y is None else [tangents[2], v], dim=-1)
    n, heads, length, width = values[0].shape
    held = 2**21 if v.is_cpu else 2**28  # scores at once: on a CPU, what its cache takes
    rows = max(64, held // (heads * v.shape[2]))
    dy = like_output(values[0])
    for samples, block in product(_even_parts(n, max(1, rows // length)), _even_parts(length, rows)):
        here = samples, slice(None), block
        S = queries[here][..., width:] @ keys[samples, :, :width]
        if causal:
            S += S.new_full(S.shape[-2:], -torch.inf).triu_(block.start + 1)
        if bias is not None:
            S += bias.expand(n, -1, length, -1)[here]
        if log_sum is not None:
            log_sum[here] = S.amax(-1)
        P = torch._softmax(S, -1, False, out=S)
        if bias is not None:
            P.nan_to_num_()
        means = P @ weighed[samples]
        dy[here] = (_change(P, queries[here] @ keys[samples]) @ v[samples]).add_(means[..., :width])
        if y is not None and log_sum is not None:
            y[here] = means[..., width:]
            log_sum[here].sub_(P.amax(-1).log()).nan_to_num_()  # 0 for a query that sees no key
    return dy


def _even_parts(total: int, most: int) -> list[slice]:
    size = math.ceil(total / math.ceil(total / most))
    return [slice(start, start + size) for start in range(0, total, size)]


def like_output(x: Tensor) -> Tensor:
    """Empty, with a token's heads side by side, as the kernels have them and the next layer takes them."""
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


def _outputs(values: list[Tensor], *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    q = values[0]
    return like_output(q), like_output(q), like_output(q[..., :1])[..., 0]


@torch.library.custom_op("scm::cpu_attention", mutates_args=())
def _both(
    values: list[Tensor], tangents: list[Tensor], scale: float, bias: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The value, the tangent, and each query's log-sum-exp, from which PyTorch's fused attention gives the gradient."""
    y, _, log_sum = _outputs(values)
    with autocast("fp32", y.device):
        return y, _in_blocks(values, tangents, scale, bias, causal, y, log_sum), log_sum


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    values, _, ctx.scale, bias, ctx.causal = inputs
    ctx.save_for_backward(*values, output[0], output[2], bias)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, g: Tensor, *_: Any) -> tuple[Any, ...]:
    *values, y, log_sum, bias = ctx.saved_tensors
    values = [x if x.stride(-1) == 1 else x.contiguous() for x in values]
    gradients = FUSED_BACKWARD(g, *values, y, log_sum, 0.0, ctx.causal, attn_mask=bias, scale=ctx.scale)
    return list(gradients), [None] * 3, None, None, None


_both.register_fake(_outputs)
_both.register_autograd(_differentiate, setup_context=_remember)
