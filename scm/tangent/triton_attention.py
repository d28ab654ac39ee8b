"""The Triton kernel for the tangent of attention. PyTorch computes the value y and its gradient.

With S = scale q K^T + bias, dS = scale (dq K^T + q dK^T), and p = exp(S - m) under a running maximum m,
each block of keys adds

    l += sum p;   mu += sum(p dS);   g += (p dS) V + p dV

and the result is dy = (g - mu y) / l.

Each N x heads x length x WIDTH tensor is a tensor descriptor, or else a tuple (pointer, sample stride, head
stride, row stride). These strides are in units of VECTOR elements, from which the compiler derives the width of a load.
`bias` is None, or such a tuple for an fp32 N x heads x queries x keys, with strides in elements.
"""

import triton
import triton.language as tl

FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)  # the initial m; with -inf, a fully masked row would give NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _address_tile(
    tensor: tl.tuple, corner: tl.tuple, column_count: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The pointers and the mask of a tile. `corner` is (sample, head, first row, row count of the tensor)."""
    pointer, sample_stride, head_stride, row_stride = tensor
    sample, head, first_row, row_count = corner
    offset = sample.to(tl.int64) * sample_stride + head.to(tl.int64) * head_stride
    pointer += (offset + tl.cast(first_row, tl.int64) * row_stride) * VECTOR
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return pointer + (row * row_stride * VECTOR + column), (row < row_count - first_row) & (column < column_count)


@triton.jit
def _load_tile(
    tensor: tl.tuple, corner: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """ROWS x PADDED_WIDTH values, zero beyond the tensor's shape."""
    if isinstance(tensor, tl.tensor_descriptor):
        tile = tensor.load([corner[0], corner[1], corner[2], 0]).reshape(ROWS, PADDED_WIDTH)
    else:
        pointers, mask = _address_tile(tensor, corner, WIDTH, ROWS, PADDED_WIDTH, VECTOR)
        tile = tl.load(pointers, mask, other=0)
    return tile


@triton.jit
def _accumulate_key_block(
    state: tl.tuple, q: tl.tensor, dq: tl.tensor, key_tensors: tl.tuple, bias: tl.tuple, query_corner: tl.tuple,
    first_key: tl.tensor, key_count: tl.tensor, scale: tl.tensor, CAUSAL: tl.constexpr, WIDTH: tl.constexpr,
    VECTOR: tl.constexpr, BLOCK_K: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Update `state` = (m, l, mu, g) with BLOCK_K keys. Unless MASKED, every query must see all of them."""
    m, l, mu, g = state
    K, V, DK, DV = key_tensors
    sample, head, first_query, _ = query_corner
    corner = sample, head, first_key, key_count
    k = tl.trans(_load_tile(K, corner, BLOCK_K, WIDTH, q.shape[1], VECTOR))
    S = tl.dot(q, k)
    dS = tl.dot(q, tl.trans(_load_tile(DK, corner, BLOCK_K, WIDTH, q.shape[1], VECTOR)), tl.dot(dq, k))
    if bias is not None:
        pointers, mask = _address_tile(bias, query_corner, key_count - first_key, q.shape[0], BLOCK_K, 1)
        S = S * scale + tl.load(pointers + first_key, mask, other=0)
    if MASKED:
        query, key = first_query + tl.arange(0, q.shape[0])[:, None], first_key + tl.arange(0, BLOCK_K)[None, :]
        S = tl.where((key < key_count) & (key <= query) if CAUSAL else key < key_count, S, float("-inf"))
    if bias is None:  # the scale is folded into the exponent, which is then one fused multiply-add
        maximum = tl.maximum(m, tl.max(S, 1) * (scale * LOG2_E))
        decay, p = tl.exp2(m - maximum), tl.exp2(S * (scale * LOG2_E) - maximum[:, None])
    else:  # a bias near FLOAT32_MIN would overflow if it were multiplied by LOG2_E
        maximum = tl.maximum(m, tl.max(S, 1))
        decay, p = tl.exp(m - maximum), tl.exp(S - maximum[:, None])
    p_dS = (p * dS * scale).to(q.dtype)
    l = decay * l + tl.sum(p, 1)
    mu = decay * mu + tl.sum(p_dS.to(tl.float32), 1)  # from the rounded values, so that their error cancels in dy
    g = tl.dot(p.to(q.dtype), _load_tile(DV, corner, BLOCK_K, WIDTH, q.shape[1], VECTOR), decay[:, None] * g)
    return maximum, l, mu, tl.dot(p_dS, _load_tile(V, corner, BLOCK_K, WIDTH, q.shape[1], VECTOR), g)


@triton.jit(do_not_specialize=["query_count", "key_count", "head_count"])
def tangent_kernel(
    Q: tl.tuple, K: tl.tuple, V: tl.tuple, DQ: tl.tuple, DK: tl.tuple, DV: tl.tuple, Y: tl.tuple, DY: tl.tuple,
    bias: tl.tuple, query_count: tl.tensor, key_count: tl.tensor, head_count: tl.tensor, scale: tl.tensor,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr, VECTOR: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr, HAS_MASKED_BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """One program writes BLOCK_Q rows of dy. Consecutive programs share a head, so its keys stay in the L2 cache."""
    block_count = tl.cdiv(query_count, BLOCK_Q)
    head_index, first_query = tl.program_id(0) // block_count, tl.program_id(0) % block_count * BLOCK_Q
    corner = head_index // head_count, head_index % head_count, first_query, query_count
    q = _load_tile(Q, corner, BLOCK_Q, WIDTH, PADDED_WIDTH, VECTOR)
    dq = _load_tile(DQ, corner, BLOCK_Q, WIDTH, PADDED_WIDTH, VECTOR)
    zeros = tl.zeros((BLOCK_Q,), tl.float32)
    state = zeros + FLOAT32_MIN, zeros, zeros, tl.zeros(q.shape, tl.float32)
    unmasked_end = (tl.minimum(key_count, first_query) if CAUSAL else key_count) // BLOCK_K * BLOCK_K
    for first_key in range(0, unmasked_end, BLOCK_K):
        state = _accumulate_key_block(
            state, q, dq, (K, V, DK, DV), bias, corner, first_key, key_count, scale, CAUSAL, WIDTH, VECTOR, BLOCK_K,
            False,
        )  # fmt: skip
    if HAS_MASKED_BLOCKS:
        end = tl.minimum(key_count, first_query + BLOCK_Q) if CAUSAL else key_count
        for first_key in tl.range(unmasked_end, end, BLOCK_K, num_stages=1):
            state = _accumulate_key_block(
                state, q, dq, (K, V, DK, DV), bias, corner, first_key, key_count, scale, CAUSAL, WIDTH, VECTOR, BLOCK_K,
                True,
            )  # fmt: skip
    _, l, mu, g = state
    y = _load_tile(Y, corner, BLOCK_Q, WIDTH, PADDED_WIDTH, VECTOR)
    dy = (g - mu[:, None] * y) * (1 / tl.where(l == 0, 1, l))[:, None]  # l is 0 for a query that sees no key
    if isinstance(DY, tl.tensor_descriptor):
        DY.store([corner[0], corner[1], first_query, 0], dy.to(q.dtype)[None, None, :, :])
    else:
        pointers, mask = _address_tile(DY, corner, WIDTH, BLOCK_Q, PADDED_WIDTH, VECTOR)
        tl.store(pointers, dy.to(q.dtype), mask)
