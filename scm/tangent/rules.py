"""Our rules for the operations whose own forward rule is missing, slow, or broken in half precision.

Each takes the operation's arguments, as dual tensors, and gives a pair, or None to leave that case to PyTorch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from scm.runtime.hardware import autocast, compute_dtype
from scm.tangent.attention import BACKENDS_FOR_MASKS, attention
from scm.tangent.lean import LEAN
from scm.tangent.norm import activate
from scm.tangent.pair import Pair, pair_of, pnorm

LAYER_NORM_BACKWARD = torch.ops.aten.native_layer_norm_backward
ANY_ATTENTION = [SDPBackend.CUDNN_ATTENTION, *BACKENDS_FOR_MASKS]


def _any_moves(*tensors: Tensor | None) -> bool:
    return any(x is not None and pair_of(x).tangent is not None for x in tensors)


def _affine(x: Pair, weight: Tensor | None, bias: Tensor | None) -> Pair:
    x = x if weight is None else x * pair_of(weight)
    return x if bias is None else x + pair_of(bias).map(lambda bias: bias.expand_as(x.value))


def _weighted(operation: Callable[..., Tensor]) -> Callable[..., Pair | None]:
    """PyTorch's own rule also multiplies by the weight's tangent, though that is zero."""

    def rule(input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kw: Any) -> Pair | None:
        if _any_moves(weight, bias):
            return None
        x = pair_of(input)
        value = operation(x.value, weight, bias, *args, **kw)
        return x.chain(value, lambda _, dx: operation(dx, weight.detach(), None, *args, **kw))

    return rule


def _group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Pair:
    x = pair_of(input).map(lambda x: x if x.ndim == 4 else x.reshape(*x.shape[:2], -1, 1))
    ones = torch.ones(input.shape[1], device=input.device)
    scale = pair_of(ones if weight is None else weight)
    offset = pair_of(0 * ones if bias is None else bias)
    y = activate(x, scale, offset, num_groups, silu=False, eps=eps)
    return y.map(lambda y: y.reshape(input.shape))


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Pair:
    x = pair_of(input).map(lambda x: x.flatten(-len(normalized_shape)))
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return _affine(pnorm(x, -1, eps).map(lambda y: y.reshape(input.shape)), weight, None).to(input.dtype)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Pair:
    """Without its weight the norm has a symmetric Jacobian, so its backward rule gives the tangent."""
    if _any_moves(weight, bias):
        return _affine(_layer_norm(input, normalized_shape, eps=eps), weight, bias).to(input.dtype)
    x = pair_of(input)
    weight, bias = (p if p is None else p.to(input.dtype) for p in (weight, bias))
    with autocast("fp32", input.device):  # which leaves the types as they are; the statistics are in fp32 anyway
        y, *statistics = torch.native_layer_norm(x.value, normalized_shape, weight, bias, eps)

    def rule(x: Tensor, dx: Tensor) -> Tensor:
        only_input = [True, False, False]
        dy, _, _ = LAYER_NORM_BACKWARD(dx, x, normalized_shape, *statistics, None, None, only_input)
        return dy if weight is None else dy.mul_(weight.detach())

    return x.chain(y, rule)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Pair | None:
    if dropout_p or query.ndim != 4 or key.ndim != 4 or key.shape != value.shape:
        return None
    if attn_mask is not None and (is_causal or attn_mask.requires_grad or _any_moves(attn_mask)):
        return None
    dtype = compute_dtype(query)
    q, k, v = (pair_of(x).to(dtype) for x in (query, key, value))
    if enable_gqa:
        k, v = (x.map(lambda x: x.repeat_interleave(query.shape[1] // key.shape[1], dim=1)) for x in (k, v))
    if q.value.shape[:2] != k.value.shape[:2]:
        return None
    bias = None
    if attn_mask is not None:
        bias = torch.where(attn_mask, 0, -torch.inf) if attn_mask.dtype == torch.bool else attn_mask
        bias = bias.to(dtype)[(None,) * (4 - bias.ndim)].expand(-1, -1, -1, key.shape[2])
    with sdpa_kernel(ANY_ATTENTION):
        return attention(q, k, v, scale, bias, is_causal)


RULES: dict[Any, Any] = {
    **LEAN,
    functional.conv2d: _weighted(functional.conv2d),
    functional.linear: _weighted(functional.linear),
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
    functional.scaled_dot_product_attention: _attention,
}
