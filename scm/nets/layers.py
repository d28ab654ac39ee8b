"""The layers of our networks, which are PyTorch's own, and how each is applied to a pair.

A layer is called like any module, so its hooks fire and an adapter in its place takes effect. Only where nothing could
tell the difference does a rule stand in for the call, to cast the weights once and to fuse what lies between layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from scm.tangent import pair
from scm.tangent.dropout import Dropout
from scm.tangent.merge import Merge
from scm.tangent.modules import called, is_plain
from scm.tangent.norm import activate, merge_and_activate
from scm.tangent.pair import Pair


def new_conv(
    inputs: int, outputs: int, size: int, *, stride: int = 1, padding: int | None = None, zero: bool = False
) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2 if padding is None else padding)
    assert layer.bias is not None
    nn.init.xavier_uniform_(layer.weight, gain=0 if zero else 1)
    nn.init.zeros_(layer.bias)
    return layer


def _is_plain_conv(layer: nn.Conv2d) -> bool:
    """Whether it is one that `new_conv` could have made."""
    if not is_plain(layer, nn.Conv2d) or layer.bias is None or isinstance(layer.padding, str):
        return False
    down, across = zip(layer.kernel_size, layer.stride, layer.padding)
    return down == across and layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"


def _convolved(layer: nn.Conv2d, x: Pair, bias: Tensor | None, upsample: bool = False) -> Pair:
    if upsample and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1)):
        return pair.upsampled_conv(x, layer.weight, bias)
    return pair.conv(pair.upsample(x) if upsample else x, layer.weight, bias, layer.stride[0], int(layer.padding[0]))


def linear(layer: Any, x: Pair) -> Pair:
    if not is_plain(layer, nn.Linear):
        return called(layer, x)
    weight, bias = layer.weight, layer.bias
    if weight.dtype != x.value.dtype:
        weight = weight.to(x.value.dtype)
        bias = None if bias is None else bias.to(x.value.dtype)
    return pair.linear(x, weight, bias)


def conv(layer: nn.Conv2d, x: Pair) -> Pair:
    if not _is_plain_conv(layer):
        return called(layer, x)
    return _convolved(layer, x, layer.bias)


def conv_and_bias(layer: nn.Conv2d, x: Pair, upsample: bool = False) -> tuple[Pair, Pair | None]:
    """The convolution, and its bias if that is still to be added.

    A CPU adds it for nothing. On a GPU it would cost a pass, so the next norm adds it.
    """
    if not _is_plain_conv(layer):
        return called(layer, pair.upsample(x) if upsample else x), None
    assert layer.bias is not None
    now, later = (layer.bias, None) if x.value.is_cpu else (None, Pair(layer.bias))
    return _convolved(layer, x, now, upsample), later


def norm(layer: nn.GroupNorm, merge: Merge, uses: int = 1, silu: bool = True) -> list[Pair]:
    """silu(layer(x)), and then the merged x once for each of its uses."""
    if is_plain(layer, nn.GroupNorm):
        scale, bias = Pair(layer.weight), Pair(layer.bias)
        return merge_and_activate(merge, scale, bias, layer.num_groups, uses=uses, silu=silu, eps=layer.eps)
    x = merge.settled()
    y = called(layer, x)
    return [pair.silu(y) if silu else y, *[x] * uses]


def modulated_norm(
    layer: nn.GroupNorm, x: Pair, shift: Pair | None, modulation: tuple[Pair, Pair] | None, dropout: Dropout | None
) -> Pair:
    """dropout(silu(layer(x + shift) scale + bias)), where the `modulation` is a scale and a bias for each sample."""
    if not is_plain(layer, nn.GroupNorm):
        y = called(layer, Merge(x, shift=shift).settled())
        ones = torch.ones(y.value.shape[1], device=y.value.device)
        scale, bias = modulation or (Pair(ones), Pair(0 * ones))
        return activate(y, scale, bias, groups=0, dropout=dropout)
    if modulation is None:
        scale, bias = Pair(layer.weight), Pair(layer.bias)
    else:
        scale, bias = modulation
        if layer.affine:
            scale, bias = scale * Pair(layer.weight), scale * Pair(layer.bias) + bias
    return activate(x, scale, bias, layer.num_groups, shift=shift, dropout=dropout, eps=layer.eps)
