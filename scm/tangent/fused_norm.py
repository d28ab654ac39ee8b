"""Launching the kernels of `triton_norm.py`: the ways to tile a shape, and the operation with its backward pass."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv, next_power_of_2

from scm.runtime.hardware import Card
from scm.tangent import triton_norm
from scm.tangent.dropout import Dropout, threshold
from scm.tangent.merge import Merge
from scm.tangent.pair import Pair, summed_squares

MOST_LANES = 64  # channels that a program holds: 128 bytes in half precision
LOOP_TILE = 2048  # a tile is the values of each tensor that are in registers at once
LOOP_WARPS = 8
SMALLEST_TILE, LARGEST_TILE = 4096, 16384  # of one that holds all pixels
VALUES_A_THREAD = 32  # in a single tile: with fewer, adding up across threads costs more than the rest
MOST_PARTS = 32
PROGRAMS_A_PROCESSOR = 4  # with fewer, a multiprocessor idles while it waits for memory


class Tiling(NamedTuple):
    block: int  # channels of a program
    rows: int  # pixels of a tile
    parts: int  # programs that share the pixels of a sample
    warps: int


def tilings(card: Card, merge: Merge, scale: Pair, bias: Pair, dropout: Any, groups: int, *_: Any) -> list[Tiling]:
    """The candidates for this shape, the likeliest first."""
    n, own = merge.x.value.shape[:2]
    pixels = math.prod(merge.sides())
    channels = scale.value.shape[-1]
    width = channels // groups if groups else 1

    def blocks(lanes: int, least_vector: int) -> list[int]:
        """The most channels that are whole groups and whole vectors, for the widest vectors first."""
        units = [math.lcm(width, size) for size in (8, 4, 2, 1) if least_vector <= size <= _vector(own, channels)]
        return [min(channels, lanes // unit * unit) for unit in units if unit <= lanes]

    # The largest tile fills the registers. These spill with it; Blackwell's cache is large enough for a second walk.
    spills = not 80 <= card.capability < 100 or (dropout is not None and (width < 8 or merge.x.tangent is None))
    largest = LARGEST_TILE // 2 if spills or merge.x.value.dtype == torch.float32 else LARGEST_TILE
    found = []
    rows = next_power_of_2(pixels)
    for lanes in (16, 32, MOST_LANES):  # 16 channels fill a sector of memory
        worthwhile = rows * lanes >= SMALLEST_TILE or lanes == MOST_LANES
        if groups and worthwhile and rows * lanes <= largest and (fitting := blocks(lanes, 4)):
            size = rows * next_power_of_2(fitting[0])
            found.append(Tiling(fitting[0], rows, 1, max(1, size // (32 * VALUES_A_THREAD))))
            break
    for block in blocks(MOST_LANES, 1)[:1]:
        rows = LOOP_TILE // next_power_of_2(block)
        if pixels > 2 * rows or not found:
            found.append(Tiling(block, rows, 1, LOOP_WARPS))
            wanted = PROGRAMS_A_PROCESSOR * card.processors // (n * cdiv(channels, block))
            if (parts := min(wanted, MOST_PARTS, pixels // (2 * rows))) > 1:
                found.insert(0, Tiling(block, rows, parts, LOOP_WARPS))
    return found


def _vector(*channels: int) -> int:
    return math.gcd(8, *channels)


def _layout(x: Tensor, own: int, groups: int, silu: bool, tiling: Tiling) -> tuple[Any, Any, list[dict[str, Any]]]:
    """The grid, the sizes, and the constants of each launch, for an `x` that is merged already."""
    n, channels, height, side = x.shape
    pixels = height * side
    vector = _vector(own, channels, tiling.block)
    span = cdiv(cdiv(pixels, tiling.parts), tiling.rows) * tiling.rows
    grid = cdiv(channels, tiling.block), cdiv(pixels, span), n
    constants = {"WIDTH": channels // groups if groups else 0, "SILU": silu, "VECTOR": vector, "BLOCK": tiling.block}
    constants |= {"LANES": next_power_of_2(tiling.block), "ROWS": tiling.rows, "LOOP": span > tiling.rows}
    constants |= {"PARTS": MOST_PARTS if grid[1] > 1 else 1, "num_warps": tiling.warps, "enable_fp_fusion": True}
    constants["FULL"] = pixels % tiling.rows == 0
    constants["EXACT"] = channels % tiling.block == 0 and tiling.block == constants["LANES"]
    # Left to choose, the compiler spills a little here and there, to fit one more program on a multiprocessor.
    looping = tiling.warps == LOOP_WARPS and tiling.rows * constants["LANES"] == LOOP_TILE
    constants["maxnreg"] = 128 if looping or tiling.warps == 16 else 255
    if groups and grid[1] > 1:  # several programs share a sample, so all sums must be done before any writes
        launches = [constants | {"SUM": True, "WRITE": False}, constants | {"SUM": False, "WRITE": True}]
    else:
        launches = [constants | {"SUM": bool(groups), "WRITE": True}]
    return grid, (pixels, span, own // vector, channels // vector), launches


def _packed(x: Tensor | None) -> Any:
    if x is None:
        return None
    return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.float().contiguous()


def _stride(plane: Tensor | None) -> int:
    return 0 if plane is None or plane.ndim == 1 or len(plane) == 1 else plane.shape[1]


def _image(like: Tensor, channels: int) -> Tensor:
    shape = len(like), channels, *like.shape[2:]
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _outputs(
    values: Any, tangents: Any, seeds: Any, gain: float, rate: float, groups: int, silu: bool, eps: float,
    with_x: bool, tiling: list[int],
) -> list[Tensor]:  # fmt: skip
    """What the backward pass needs, then y and x, and then their tangents."""
    x = values[0] if values[1] is None else values[1]
    channels = values[4].shape[-1]
    images = (1 + with_x) * (1 + any(tangent is not None for tangent in tangents))
    return [x.new_empty((2, len(x), channels), dtype=torch.float32), *(_image(x, channels) for _ in range(images))]


@torch.library.custom_op("scm::norm", mutates_args=())
def _forward(
    values: list[Tensor | None], tangents: list[Tensor | None], seeds: Tensor | None, gain: float, rate: float,
    groups: int, silu: bool, eps: float, with_x: bool, tiling: list[int],
) -> list[Tensor]:  # fmt: skip
    """`values` are x, branch, skip, shift, scale and bias."""
    inputs = [_packed(x) for x in (*values, *tangents)]
    kept, *images = _outputs(values, tangents, seeds, gain, rate, groups, silu, eps, with_x, tiling)
    padded = [*images, None, None, None]
    y, x, dy, dx = padded[:4] if with_x else (padded[0], None, padded[1], None)
    grid, sizes, launches = _layout(images[0], inputs[0].shape[1], groups, silu, Tiling(*tiling))
    partial = kept.new_empty(4, grid[2], grid[1], kept.shape[2]) if len(launches) > 1 else None
    side = 0 if inputs[0].shape[2:] == images[0].shape[2:] else images[0].shape[3]
    strides = [_stride(plane) for plane in inputs[3:6]]
    numbers = *strides, *sizes, gain, threshold(rate), 1 / (1 - rate), eps
    with torch.cuda.device_of(kept):
        for constants in launches:
            triton_norm.forward_kernel[grid](
                *inputs, seeds, y, dy, x, dx, kept, partial, *numbers, SIDE=side, **constants
            )
    return [kept, *images]


def _gradients(gradients: Any, saved: Any, own: int, *_: Any) -> list[Tensor]:
    """Of shift, scale and bias; of x; and of the skip, if there is one."""
    g = gradients[0]
    n, channels = g.shape[:2]
    sums = g.new_empty((3, n, channels), dtype=torch.float32)
    return [sums, *(_image(g, count) for count in (own, channels - own) if count)]


@torch.library.custom_op("scm::norm_backward", mutates_args=())
def _backward(
    gradients: list[Tensor | None], saved: list[Tensor | None], own: int, gain: float, rate: float, groups: int,
    silu: bool, tiling: list[int],
) -> list[Tensor]:  # fmt: skip
    """`gradients` are of y and of x's two uses. `saved` are x, scale, bias, the seeds and what the kernel kept."""
    g = _packed(gradients[0])
    sums, gx, *g_skip = _gradients(gradients, saved, own)
    grid, sizes, launches = _layout(g, own, groups, silu, Tiling(*tiling))
    parts = sums if grid[1] == 1 else sums.new_empty(3, grid[2], grid[1], sums.shape[2])
    tensors = g, *map(_packed, (*gradients[1:], *saved[:3])), *saved[3:], gx, next(iter(g_skip), None), parts
    numbers = _stride(saved[1]), _stride(saved[2]), *sizes, gain, threshold(rate), 1 / (1 - rate)
    with torch.cuda.device_of(g):
        for constants in launches:
            triton_norm.backward_kernel[grid](*tensors, *numbers, **constants)
    return [sums if grid[1] == 1 else parts.sum(2), gx, *g_skip]


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)


class _Fused(torch.autograd.Function):
    """Its outputs are y, x for each use, and then the tangents of y and x."""

    @staticmethod
    def forward(
        ctx: Any, tangents: Any, seeds: Any, options: Any, x: Tensor, branch: Any, skip: Any, shift: Any, scale: Tensor,
        bias: Tensor,
    ) -> tuple[Tensor, ...]:  # fmt: skip
        gain, rate, groups, silu, eps, uses, tiling = options
        inputs = [x, branch, skip, shift, scale, bias]
        kept, y, *others = _forward(inputs, tangents, seeds, gain, rate, groups, silu, eps, uses > 0, tiling)
        merged, moving = ([others[0]], others[1:]) if uses else ([], others)
        if uses == 2:
            merged.append(others[0].detach())
        ctx.save_for_backward(others[0] if uses else x, scale, bias, seeds, kept)
        ctx.options = x.shape[1], gain, rate, groups, silu, tiling
        ctx.has = uses, x.shape[2] != y.shape[2], branch is not None, skip is not None, shift is not None
        ctx.mark_non_differentiable(*moving)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return y, *merged, *moving

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        uses, upsampled, branch, skip, shift = ctx.has
        sums, gx, *g_skip = _backward([*gradients[: 1 + uses], None, None][:3], list(ctx.saved_tensors), *ctx.options)
        g_shift = sums[0, :, : gx.shape[1]] if shift else None
        images = summed_squares(gx) if upsampled else gx, gx if branch else None, g_skip[0] if skip else None
        return None, None, None, *images, g_shift, sums[1], sums[2]


def launch(
    tiling: list[int], merge: Merge, scale: Pair, bias: Pair, dropout: Dropout | None, groups: int, silu: bool,
    eps: float, uses: int,
) -> list[Pair]:  # fmt: skip
    """As `norm.twin`. A merge of more than x and a shift must have a use, and a norm."""
    pairs: list[Pair | None] = [merge.x, merge.branch, merge.skip, merge.shift, scale, bias]
    values = [None if x is None else x.value for x in pairs]
    if any(x is not None and x.tangent is not None for x in pairs):  # one load serves x and the skip
        pairs[0], pairs[2] = (None if x is None else Pair(x.value, x.dense()) for x in (merge.x, merge.skip))
    tangents = [None if x is None or x.tangent is None else x.tangent.expand_as(x.value) for x in pairs]
    seeds, rate = (None, 0.0) if dropout is None else (dropout.seeds, dropout.rate)
    y, *others = _Fused.apply(tangents, seeds, (float(merge.gain), rate, groups, silu, eps, uses, tiling), *values)
    dy, dx = [*others[uses:], None, None][:2]
    return [Pair(y, dy), *(Pair(x, dx) for x in others[:uses])]
