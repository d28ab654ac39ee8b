"""The Triton twin of `norm.py`: one kernel for value and tangent, and one for the backward pass.

A program owns BLOCK neighbouring channels of one sample, which are whole groups, over `span` of its pixels. It works
on tiles of ROWS pixels by LANES channels: first for the sums, and then to write. There are three ways to go about it:

    one tile      it stays in registers, so every value is read once
    a loop        the second walk over the tiles may find them in the cache
    in PARTS      for a grid that would leave the card idle: one launch leaves each part's sums, and a second writes

Channels are counted in VECTORs, from which the compiler learns how wide a load may be.
FULL tiles have no spare rows, and EXACT ones no spare lanes. An absent tensor is None.
"""

import triton
import triton.language as tl

from scm.tangent import dropout

SIZES = "pixels", "span", "own", "channels", "threshold"  # whose values need no kernels of their own
MULTIPLIERS = tl.constexpr(dropout.MULTIPLIERS)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _lanes(channels: tl.tensor, BLOCK: tl.constexpr, LANES: tl.constexpr, EXACT: tl.constexpr) -> tl.tuple:
    """This program's channels, and which of them exist."""
    lane = tl.arange(0, LANES)
    channel = tl.program_id(0) * BLOCK + lane
    return channel, tl.full((LANES,), 1, tl.int1) if EXACT else (lane < BLOCK) & (channel < channels)


@triton.jit
def _tile(first: tl.tensor, end: tl.tensor, real: tl.tensor, ROWS: tl.constexpr, FULL: tl.constexpr) -> tl.tuple:
    row = first + tl.arange(0, ROWS)
    return row, (tl.full((ROWS,), 1, tl.int1) if FULL else row < end)[:, None] & real[None, :]


@triton.jit
def _at(
    Image: tl.tensor, row: tl.tensor, channel: tl.tensor, pixels: tl.tensor, channels: tl.tensor
) -> tl.tensor:  # fmt: skip
    """The addresses of a tile in this program's sample of an N x pixels x channels."""
    return Image + tl.program_id(2).to(tl.int64) * pixels * channels + (row[:, None] * channels + channel[None, :])


@triton.jit
def _read(
    Image: tl.tensor, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, pixels: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    tile = tl.zeros(inside.shape, tl.float32)
    if Image is not None:
        tile = tl.load(_at(Image, row, channel, pixels, channels), inside, other=0).to(tl.float32)
    return tile


@triton.jit
def _write(
    Image: tl.tensor, tile: tl.tensor, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, pixels: tl.tensor,
    channels: tl.tensor,
) -> None:  # fmt: skip
    if Image is not None:
        tl.store(_at(Image, row, channel, pixels, channels), tile.to(Image.dtype.element_ty), inside)


@triton.jit
def _unpacked(held: tl.tensor, size: tl.tensor) -> tl.tensor:
    """In fp32, a tile that is held with two values to a register.

    The compiler would unpack it once for all uses, and spill. It cannot tell that `size >> 31` is 0, so each use
    that gives another `size` is unpacked anew.
    """
    if not INTERPRETED and held.dtype.primitive_bitwidth == 16 and held.numel > 2048:
        zeros = tl.zeros(held.shape, tl.int16) + (size >> 31).to(tl.int16)
        held = tl.inline_asm_elementwise("xor.b32 $0, $1, $2;", "=r,r,r", [held, zeros], held.dtype, False, 2)
    return held.to(tl.float32)


@triton.jit
def _plane(Plane: tl.tensor, stride: tl.tensor, channel: tl.tensor, real: tl.tensor) -> tl.tensor:
    """This sample's row of an N x C, whose stride is 0 if all samples share it."""
    numbers = tl.zeros(channel.shape, tl.float32)
    if Plane is not None:
        numbers = tl.load(Plane + tl.program_id(2) * stride + channel, real, other=0)
    return numbers


@triton.jit
def _slot(Table: tl.tensor, index: tl.constexpr, part: tl.tensor, parts: tl.tensor, channels: tl.tensor) -> tl.tensor:
    """Where this sample's channels begin in an index x N x parts x C."""
    return Table + ((index * tl.num_programs(2) + tl.program_id(2)) * parts + part) * channels


@triton.jit
def _parts(
    Table: tl.tensor, index: tl.constexpr, channel: tl.tensor, real: tl.tensor, channels: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    """What every part left in the table: PARTS x LANES."""
    part, parts = tl.arange(0, PARTS)[:, None], tl.num_programs(1)
    return tl.load(_slot(Table, index, part, parts, channels) + channel[None, :], (part < parts) & real[None, :], 0)


@triton.jit
def _group_mean(per_channel: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    group = tl.arange(0, per_channel.shape[0]) // WIDTH
    return tl.sum(tl.where(group[:, None] == group[None, :], per_channel[None, :], 0), 1) / WIDTH


@triton.jit
def _merged(
    X: tl.tensor, Branch: tl.tensor, Skip: tl.tensor, Merged: tl.tensor, shift: tl.tensor, gain: tl.tensor,
    row: tl.tensor, channel: tl.tensor, inside: tl.tensor, pixels: tl.tensor, own: tl.tensor, channels: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of concat((x + branch + shift) gain, skip), which goes to `Merged`. With no such, a tile of x alone."""
    left = inside if Skip is None else inside & (channel < own)[None, :]
    if X is None:
        x = tl.zeros(inside.shape, tl.float32)
    else:
        if SIDE:
            at = _at(X, row // (2 * SIDE) * (SIDE // 2) + row % SIDE // 2, channel, pixels // 4, own)
        else:
            at = _at(X, row, channel, pixels, own)
        if Skip is not None:  # one load serves both, which spares registers
            at = tl.where((channel < own)[None, :], at, _at(Skip, row, channel - own, pixels, channels - own))
            gain = tl.where(channel < own, gain, 1.0)[None, :]
        x = tl.load(at, inside, other=0).to(tl.float32)
    if Merged is not None:
        if Branch is not None:
            x += _read(Branch, row, channel, left, pixels, own)
        x = (x + shift[None, :]) * gain
        _write(Merged, x, row, channel, inside, pixels, channels)
    return x


@triton.jit
def _within(tile: tl.tensor, inside: tl.tensor, FULL: tl.constexpr) -> tl.tensor:
    """Zero in the rows past the end, for a sum over the rows."""
    return tile if FULL else tl.where(inside, tile, 0)


@triton.jit
def _hashed(numbers: tl.tensor) -> tl.tensor:
    for i in tl.static_range(3):
        numbers *= MULTIPLIERS[i]
        numbers ^= numbers >> 15
    return numbers | 1


@triton.jit
def _gate(
    h: tl.tensor, Seeds: tl.tensor, threshold: tl.tensor, boost: tl.tensor, row: tl.tensor, channel: tl.tensor,
    pixels: tl.tensor, SILU: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """y / h and dy / dh. `dropout.py` explains the mask."""
    factor = tl.sigmoid(h) if SILU else tl.full(h.shape, 1, tl.float32)
    derivative = 1 + h * (1 - factor)
    if Seeds is not None:
        seed = tl.load(Seeds + tl.program_id(2))
        by_pixel, by_channel = _hashed(seed ^ row[:, None]), _hashed(seed ^ (pixels + channel[None, :]))
        factor = tl.where(by_pixel * by_channel >= threshold, factor * boost, 0)
    return factor, factor * derivative if SILU else factor


@triton.jit(do_not_specialize=SIZES)
def forward_kernel(
    X: tl.tensor, Branch: tl.tensor, Skip: tl.tensor, Shift: tl.tensor, Scale: tl.tensor, Bias: tl.tensor,
    DX: tl.tensor, DBranch: tl.tensor, DSkip: tl.tensor, DShift: tl.tensor, DScale: tl.tensor, DBias: tl.tensor,
    Seeds: tl.tensor, Y: tl.tensor, DY: tl.tensor, Merged: tl.tensor, DMerged: tl.tensor, Kept: tl.tensor,
    Partial: tl.tensor, shift_stride: tl.tensor, scale_stride: tl.tensor, bias_stride: tl.tensor, pixels: tl.tensor,
    span: tl.tensor, own: tl.tensor, channels: tl.tensor, gain: tl.tensor, threshold: tl.tensor, boost: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr, SILU: tl.constexpr, VECTOR: tl.constexpr, BLOCK: tl.constexpr,
    LANES: tl.constexpr, ROWS: tl.constexpr, LOOP: tl.constexpr, PARTS: tl.constexpr, SUM: tl.constexpr,
    WRITE: tl.constexpr, FULL: tl.constexpr, EXACT: tl.constexpr, SIDE: tl.constexpr,
) -> None:  # fmt: skip
    """WIDTH is a group's channels, or 0 for no norm. SIDE is the image's width if `X` is to be upsampled, else 0.

    `Kept` gets what centres the input that the backward pass reads, and 1 / its spread.
    """
    own, channels = own * VECTOR, channels * VECTOR
    channel, real = _lanes(channels, BLOCK, LANES, EXACT)
    shift = _plane(Shift, shift_stride, channel, real & (channel < own))
    dshift = _plane(DShift, shift_stride, channel, real & (channel < own))
    start = tl.program_id(1) * span
    end = tl.minimum(start + span, pixels)

    if SUM:  # each channel's mean, variance, mean tangent, and covariance with the tangent
        row, inside = _tile(start, end, real, ROWS, FULL)
        x = _merged(X, Branch, Skip, Merged, shift, gain, row, channel, inside, pixels, own, channels, SIDE)
        dx = _merged(DX, DBranch, DSkip, DMerged, dshift, gain, row, channel, inside, pixels, own, channels, SIDE)
        held, dheld = x.to(Y.dtype.element_ty), dx.to(Y.dtype.element_ty)  # as the backward pass will find x
        origin = tl.sum(_within(held.to(tl.float32), inside, FULL), 0) / tl.minimum(ROWS, end - start)
        u = _within(_unpacked(held, span) - origin[None, :], inside, FULL)  # so that a large mean costs no precision
        dx = _within(_unpacked(dheld, span), inside, FULL)
        sum_u, sum_uu, sum_d, sum_ud = u, u * u, dx, u * dx
        if LOOP:
            for first in range(start + ROWS, end, ROWS):
                row, inside = _tile(first, end, real, ROWS, FULL)
                u = _merged(X, Branch, Skip, Merged, shift, gain, row, channel, inside, pixels, own, channels, SIDE)
                d = _merged(
                    DX, DBranch, DSkip, DMerged, dshift, gain, row, channel, inside, pixels, own, channels, SIDE
                )
                u, d = _within(u - origin[None, :], inside, FULL), _within(d, inside, FULL)
                sum_u, sum_uu, sum_d, sum_ud = sum_u + u, sum_uu + u * u, sum_d + d, sum_ud + u * d
            tl.debug_barrier()  # what was stored is read again below
        mean, variance = origin, tl.sum(sum_uu, 0) / (end - start)
        drift, covariance = tl.sum(sum_d, 0) / (end - start), tl.sum(sum_ud, 0) / (end - start)
        if LOOP:
            off = tl.sum(sum_u, 0) / (end - start)
            mean, variance, covariance = mean + off, variance - off * off, covariance - off * drift
        if not WRITE:
            part, parts = tl.program_id(1), tl.num_programs(1)
            tl.store(_slot(Partial, 0, part, parts, channels) + channel, mean, real)
            tl.store(_slot(Partial, 1, part, parts, channels) + channel, variance, real)
            tl.store(_slot(Partial, 2, part, parts, channels) + channel, drift, real)
            tl.store(_slot(Partial, 3, part, parts, channels) + channel, covariance, real)
    elif WIDTH:
        weight = tl.maximum(tl.minimum(span, pixels - tl.arange(0, PARTS)[:, None] * span), 0) / pixels
        means = _parts(Partial, 0, channel, real, channels, PARTS)
        drifts = _parts(Partial, 2, channel, real, channels, PARTS)
        mean, drift = tl.sum(weight * means, 0), tl.sum(weight * drifts, 0)
        means -= mean[None, :]
        variance = tl.sum(weight * (_parts(Partial, 1, channel, real, channels, PARTS) + means * means), 0)
        covariance = tl.sum(weight * (_parts(Partial, 3, channel, real, channels, PARTS) + means * drifts), 0)

    if WRITE:  # h = slope u + bias, and dh = slope dx + on_u u + constant, for u = x + offset
        slope, bias = _plane(Scale, scale_stride, channel, real), _plane(Bias, bias_stride, channel, real)
        on_u, constant = _plane(DScale, scale_stride, channel, real), _plane(DBias, bias_stride, channel, real)
        offset, doffset, rstd = shift, dshift, tl.zeros_like(slope) + 1
        if Merged is not None:  # which has the shift in it
            offset, doffset = tl.zeros_like(slope), tl.zeros_like(slope)
        if WIDTH:
            offset -= _group_mean(mean + offset, WIDTH)
            mean, drift = mean + offset, drift + doffset
            rstd = tl.rsqrt(tl.maximum(_group_mean(variance + mean * mean, WIDTH), 0) + eps)
            slope *= rstd
            on_u = rstd * (on_u - slope * rstd * _group_mean(covariance + mean * drift, WIDTH))
            doffset -= _group_mean(drift, WIDTH)
        bias, constant = bias + slope * offset, constant + slope * doffset + on_u * offset
        keeps = tl.where(tl.program_id(1) == 0, real, False)
        tl.store(_slot(Kept, 0, 0, 1, channels) + channel, offset, keeps)
        tl.store(_slot(Kept, 1, 0, 1, channels) + channel, rstd, keeps)
        for first in range(0, end - start, ROWS):  # a true loop even for one tile, so no work is moved out of it
            row, inside = _tile(start + first, end, real, ROWS, FULL)
            if LOOP or not SUM:
                if Merged is None:
                    x = _read(X, row, channel, inside, pixels, channels)
                    dx = _read(DX, row, channel, inside, pixels, channels)
                else:
                    x = _read(Merged, row, channel, inside, pixels, channels)
                    dx = _read(DMerged, row, channel, inside, pixels, channels)
            else:
                x = _unpacked(held, first + pixels)
            h = x * slope[None, :] + bias[None, :]
            factor, derivative = _gate(h, Seeds, threshold, boost, row, channel, pixels, SILU)
            _write(Y, h * factor, row, channel, inside, pixels, channels)
            if SUM and not LOOP:
                x, dx = _unpacked(held, first + end), _unpacked(dheld, first + end)
            dh = dx * slope[None, :] + x * on_u[None, :] + constant[None, :]
            _write(DY, dh * derivative, row, channel, inside, pixels, channels)


@triton.jit
def _pulled(
    G: tl.tensor, X: tl.tensor, Seeds: tl.tensor, slope: tl.tensor, bias: tl.tensor, threshold: tl.tensor,
    boost: tl.tensor, row: tl.tensor, channel: tl.tensor, inside: tl.tensor, pixels: tl.tensor, channels: tl.tensor,
    SILU: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A tile of x, and of the gradient of h = slope x + bias."""
    g = _read(G, row, channel, inside, pixels, channels)
    mask, _ = _gate(g, Seeds, threshold, boost, row, channel, pixels, False)
    g *= mask  # before x is read, which spares registers
    x = _read(X, row, channel, inside, pixels, channels)
    _, derivative = _gate(x * slope[None, :] + bias[None, :], None, threshold, boost, row, channel, pixels, SILU)
    return x, g * derivative


@triton.jit(do_not_specialize=SIZES)
def backward_kernel(
    G: tl.tensor, GMerged: tl.tensor, GOther: tl.tensor, X: tl.tensor, Scale: tl.tensor, Bias: tl.tensor,
    Seeds: tl.tensor, Kept: tl.tensor, GX: tl.tensor, GSkip: tl.tensor, Sums: tl.tensor, scale_stride: tl.tensor,
    bias_stride: tl.tensor, pixels: tl.tensor, span: tl.tensor, own: tl.tensor, channels: tl.tensor, gain: tl.tensor,
    threshold: tl.tensor, boost: tl.tensor, WIDTH: tl.constexpr, SILU: tl.constexpr, VECTOR: tl.constexpr,
    BLOCK: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr, LOOP: tl.constexpr, PARTS: tl.constexpr,
    SUM: tl.constexpr, WRITE: tl.constexpr, FULL: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """`GMerged` and `GOther` come from the merged x's two uses. `GX` is the gradient of both x and the branch.

    `Sums` gets each part's gradients of shift, scale and bias.
    """
    own, channels = own * VECTOR, channels * VECTOR
    channel, real = _lanes(channels, BLOCK, LANES, EXACT)
    offset = tl.load(_slot(Kept, 0, 0, 1, channels) + channel, real, other=0)
    rstd = tl.load(_slot(Kept, 1, 0, 1, channels) + channel, real, other=0)
    slope, bias = _plane(Scale, scale_stride, channel, real) * rstd, _plane(Bias, bias_stride, channel, real)
    bias += slope * offset
    part, parts = tl.program_id(1), tl.num_programs(1)
    start = part * span
    end = tl.minimum(start + span, pixels)

    if SUM:
        row, inside = _tile(start, end, real, ROWS, FULL)
        x, g = _pulled(G, X, Seeds, slope, bias, threshold, boost, row, channel, inside, pixels, channels, SILU)
        held, g_held = x.to(X.dtype.element_ty), g.to(X.dtype.element_ty)
        sum_g, sum_xg = g, g * x
        if LOOP:
            for first in range(start + ROWS, end, ROWS):
                row, inside = _tile(first, end, real, ROWS, FULL)
                x, g = _pulled(G, X, Seeds, slope, bias, threshold, boost, row, channel, inside, pixels, channels, SILU)
                sum_g, sum_xg = sum_g + g, sum_xg + g * x
        g_bias = tl.sum(sum_g, 0)
        g_scale = rstd * (tl.sum(sum_xg, 0) + offset * g_bias)
    elif WIDTH:
        g_scale = tl.sum(_parts(Sums, 1, channel, real, channels, PARTS), 0)
        g_bias = tl.sum(_parts(Sums, 2, channel, real, channels, PARTS), 0)

    if WRITE:  # gx = slope g + on_u u + constant, for u = x + offset
        on_u, constant = tl.zeros_like(slope), tl.zeros_like(slope)
        if WIDTH:
            on_u = -rstd * _group_mean(slope * g_scale, WIDTH) / pixels
            constant = on_u * offset - _group_mean(slope * g_bias, WIDTH) / pixels
        else:
            sum_g = tl.zeros((ROWS, LANES), tl.float32)
            sum_gu = tl.zeros_like(sum_g)
        sum_gx = tl.zeros((ROWS, LANES), tl.float32)
        for first in range(0, end - start if LOOP else 1, ROWS):
            row, inside = _tile(start + first, end, real, ROWS, FULL)
            if LOOP or not SUM:
                x, g = _pulled(G, X, Seeds, slope, bias, threshold, boost, row, channel, inside, pixels, channels, SILU)
            else:
                x, g = _unpacked(held, pixels), _unpacked(g_held, pixels)
            if not WIDTH:
                sum_g, sum_gu = sum_g + g, sum_gu + g * (x + offset[None, :])
            gx = g * slope[None, :] + x * on_u[None, :] + constant[None, :]
            if GMerged is not None:
                gx += _read(GMerged, row, channel, inside, pixels, channels)
            if GOther is not None:
                gx += _read(GOther, row, channel, inside, pixels, channels)
            _write(GSkip, gx, row, channel - own, inside & (channel >= own)[None, :], pixels, channels - own)
            left = inside if GSkip is None else inside & (channel < own)[None, :]
            _write(GX, gx * gain, row, channel, left, pixels, own)
            sum_gx += _within(gx, inside, FULL)
        tl.store(_slot(Sums, 0, part, parts, channels) + channel, gain * tl.sum(sum_gx, 0), real)
        if not WIDTH:
            g_scale, g_bias = tl.sum(sum_gu, 0), tl.sum(sum_g, 0)
    if SUM or not WIDTH:
        tl.store(_slot(Sums, 1, part, parts, channels) + channel, g_scale, real)
        tl.store(_slot(Sums, 2, part, parts, channels) + channel, g_bias, real)
