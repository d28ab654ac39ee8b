"""Attention on a GPU: PyTorch's kernels for the value and its gradient, and `triton_attention.py` for the tangent."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from scm.runtime.hardware import Card
from scm.tangent import triton_attention
from scm.tangent.attention import compute_value, like_output, unpacked
from scm.tangent.pair import Pair

MAX_VECTOR = 8  # half-precision values in 16 bytes: the widest load, and the alignment that a descriptor needs


class Tiling(NamedTuple):
    query_block: int
    key_block: int
    warp_count: int
    stage_count: int  # of the software pipeline
    uses_descriptors: int = 0  # 1 to load through the Tensor Memory Accelerator, which needs far fewer registers


# By padded head width. Each fits the shared memory, tensor memory and registers of the GPUs that use its table.
HOPPER_TILINGS = {
    64: [Tiling(128, 64, 8, 3, 1), Tiling(64, 64, 4, 3, 1)],
    128: [Tiling(128, 64, 8, 2, 1), Tiling(64, 32, 4, 2, 1)],
    256: [Tiling(128, 16, 8, 2, 1)],
}
PORTABLE_TILINGS = {
    64: [Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 2)],
    128: [Tiling(64, 16, 4, 3)],
    256: [Tiling(32, 16, 8, 2)],
}
PORTABLE_MASKED_TILINGS = PORTABLE_TILINGS | {64: [Tiling(128, 16, 8, 3)], 128: [Tiling(32, 32, 4, 2)]}


def list_tilings(card: Card, parts: list[Pair], scale: float, bias: Tensor | None, causal: bool) -> list[Tiling]:
    """The candidates for this head width, mask and GPU."""
    if card.capability < 80:  # Triton has no matrix instructions here, and 3.9 aborts the process on their emulation
        return []
    if scale <= 0:  # the kernel takes the maximum of the scores before it scales them
        return []
    width = parts[0].value.shape[-1]
    if card.capability == 90 and width % MAX_VECTOR == 0:
        tilings = HOPPER_TILINGS
    else:
        tilings = PORTABLE_MASKED_TILINGS if causal or bias is not None else PORTABLE_TILINGS
    return tilings.get(max(64, next_power_of_2(width)), [])


def _align_rows(x: Tensor, vector: int) -> Tensor:
    """`x`, or a copy if its rows are not contiguous, distinct, and aligned to `vector` elements."""
    *strides, last_stride = x.stride()
    is_aligned = last_stride == 1 and all(strides) and math.gcd(vector, x.storage_offset(), *strides) == vector
    return x if is_aligned else like_output(x).copy_(x)


@torch.library.custom_op("scm::attention_tangent", mutates_args=())
def _compute_tangent(
    y: Tensor, inputs: list[Tensor], bias: Tensor | None, scale: float, causal: bool, tiling: list[int]
) -> Tensor:
    """dy, from the output `y` and `inputs` = [q, k, v, dq, dk, dv]."""
    query_block, key_block, warp_count, stage_count, uses_descriptors = Tiling(*tiling)
    sample_count, head_count, query_count, width = y.shape
    key_count = inputs[1].shape[2]
    vector, padded_width = math.gcd(MAX_VECTOR, width), max(16, next_power_of_2(width))
    dy = like_output(y)
    if bias is not None:
        bias = bias.float().contiguous().expand(sample_count, head_count, query_count, -1)

    def make_argument(x: Tensor, row_count: int) -> Any:
        x = _align_rows(x, vector)
        if uses_descriptors:
            return TensorDescriptor.from_tensor(x, [1, 1, row_count, padded_width])
        return x, *(stride // vector for stride in x.stride()[:3])

    with torch.cuda.device_of(y):
        triton_attention.tangent_kernel[(sample_count * head_count * cdiv(query_count, query_block),)](
            *map(make_argument, (*inputs, y, dy), [query_block, key_block, key_block] * 2 + [query_block] * 2),
            None if bias is None else (bias, *bias.stride()[:3]),
            query_count,
            key_count,
            head_count,
            scale,
            CAUSAL=causal,
            WIDTH=width,
            PADDED_WIDTH=padded_width,
            VECTOR=vector,
            BLOCK_Q=query_block,
            BLOCK_K=key_block,
            HAS_MASKED_BLOCKS=causal or key_count % key_block != 0,
            num_warps=warp_count,
            num_stages=stage_count,
            enable_fp_fusion=True,
            maxnreg=255,  # or the compiler spills to raise the occupancy
        )
    return dy


_compute_tangent.register_fake(lambda y, *_: like_output(y))


def launch(tiling: list[int], parts: list[Pair], scale: float, bias: Tensor | None, causal: bool) -> list[Pair]:
    """The same results as `attention.twin`."""
    q, k, v = unpacked([x.value for x in parts])
    y = compute_value(q, k, v, scale, bias, causal)
    inputs = [q.detach(), k.detach(), v.detach(), *unpacked([x.dense() for x in parts])]
    return [Pair(y, _compute_tangent(y.detach(), inputs, bias, scale, causal, tiling))]
