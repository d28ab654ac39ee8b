"""The (value, tangent) pair, and the rules of the simple operations.

A tangent is made from detached tensors only, so autograd never sees it and it stores nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils import _pytree as pytree


@dataclass
class Pair:
    """A tensor and its derivative along some direction. A tangent of None is zero, and costs nothing."""

    value: Tensor
    tangent: Tensor | None = None

    def map(self, linear: Callable[[Tensor], Tensor]) -> "Pair":
        """Apply a linear operation that has no parameters."""
        return Pair(linear(self.value), None if self.tangent is None else linear(self.tangent))

    def chain(self, value: Tensor, rule: Callable[[Tensor, Tensor], Tensor]) -> "Pair":
        """Pair `value`, a function of this pair, with the tangent `rule(x, dx)`."""
        return Pair(value, None if self.tangent is None else rule(self.value.detach(), self.tangent))

    def dense(self) -> Tensor:
        """The tangent, with zeros written out."""
        return torch.zeros_like(self.value) if self.tangent is None else self.tangent

    def to(self, dtype: torch.dtype) -> "Pair":
        return self.map(lambda x: convert_dtype(x, dtype))

    def __getitem__(self, index: Any) -> "Pair":
        return self.map(lambda x: x[index])

    def unbind(self, dim: int) -> list["Pair"]:
        values = self.value.unbind(dim)
        tangents = [None] * len(values) if self.tangent is None else self.tangent.unbind(dim)
        return [Pair(value, tangent) for value, tangent in zip(values, tangents)]

    # A constant tensor comes as a pair too: the compiler cannot trace an operator between a pair and a tensor.
    def __add__(self, other: "Pair | float") -> "Pair":
        if not isinstance(other, Pair):
            return Pair(self.value + other, self.tangent)
        return Pair(self.value + other.value, total(self.tangent, other.tangent))

    def __mul__(self, other: "Pair | float") -> "Pair":
        if not isinstance(other, Pair):
            return self.map(lambda x: x * other)
        left = None if self.tangent is None else self.tangent * other.value.detach()
        right = None if other.tangent is None else self.value.detach() * other.tangent
        return Pair(self.value * other.value, total(left, right))


pytree.register_dataclass(Pair)  # so that PyTorch, as in FSDP's hooks, finds the two tensors


def pair_of(x: Tensor) -> Pair:
    """From a tensor of PyTorch's forward mode, or a plain one."""
    value, tangent = forward_ad.unpack_dual(x)
    return Pair(value, None if tangent is None else tangent.detach())


def dual_of(x: Pair) -> Tensor:
    return x.value if x.tangent is None else forward_ad.make_dual(x.value, x.tangent.to(x.value.dtype))


def is_pair(x: Any) -> bool:
    return isinstance(x, Pair)


def as_pairs(tree: Any) -> Any:
    """Nested arguments or results, with a pair for each tensor of floats."""

    def paired(x: Any) -> Any:
        return pair_of(x) if isinstance(x, Tensor) and x.is_floating_point() else x

    return pytree.tree_map(paired, tree, is_leaf=is_pair)


def as_duals(tree: Any) -> Any:
    return pytree.tree_map_only(Pair, dual_of, tree, is_leaf=is_pair)


def total[Term: (Tensor, Pair)](a: Term | None, b: Term | None) -> Term | None:
    """The sum, where None is zero."""
    if a is None:
        return b
    return a if b is None else a + b


def convert_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, without the cost of a dispatch where the type already matches."""
    return x if x.dtype == dtype else x.to(dtype)


def linear(x: Pair, weight: Tensor, bias: Tensor | None = None) -> Pair:
    value = functional.linear(x.value, weight, bias)
    return x.chain(value, lambda _, dx: functional.linear(dx, weight.detach()))


def widened(x: Tensor) -> Tensor:
    """`x` in the type to compute in. Small factors vanish in fp16, and fp32 is free in a fused kernel.

    Only bf16 on a CPU stays, when it runs one operation at a time: it has the range, and a copy costs a pass.
    """
    stays = x.dtype == torch.bfloat16 and x.is_cpu and not torch.compiler.is_compiling()
    return x if stays or x.element_size() >= 4 else x.float()


def narrowed(y: Tensor, dtype: torch.dtype) -> Tensor:
    """The result of an `autograd.Function`, in `dtype`.

    The compiler of torch 2.11 loses its gradient if an earlier line gave the same tensor. A copy costs it nothing.
    """
    return y.to(dtype, copy=True) if torch.compiler.is_compiling() else convert_dtype(y, dtype)


def conv(x: Pair, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int | None = None) -> Pair:
    """Convolve in the precision of `x`. A 1 x 1 convolution is a matrix product, which is quicker to start."""
    weight = convert_dtype(weight, x.value.dtype)
    bias = None if bias is None else convert_dtype(bias, x.value.dtype)
    if weight.shape[-1] == 1 and stride == 1 and not padding:
        y = linear(x.map(lambda x: x.permute(0, 2, 3, 1)), weight.flatten(1), bias)
        return y.map(lambda y: y.permute(0, 3, 1, 2))
    padding = weight.shape[-1] // 2 if padding is None else padding
    value = functional.conv2d(x.value, weight, bias, stride, padding)
    return x.chain(value, lambda _, dx: functional.conv2d(dx, weight.detach(), None, stride, padding))


def upsampled_conv(x: Pair, weight: Tensor, bias: Tensor | None = None) -> Pair:
    """A 3 x 3 convolution of `upsample(x)`.

    An output pixel sees only 2 x 2 pixels of `x`, so a transposed convolution with summed taps does it in 4/9 of
    the arithmetic. On a small image, summing the taps would cost more than that saves.
    """
    _, channels, height, width = x.value.shape
    if height * width < channels:
        return conv(upsample(x), weight, bias)
    padded = functional.pad(weight, (1, 1, 1, 1))  # the pool's own padding gets a wrong gradient on CUDA in torch 2.11
    taps = functional.avg_pool2d(padded, 2, stride=1, divisor_override=1).to(x.value.dtype)
    taps = taps.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    value = functional.conv_transpose2d(x.value, taps, None if bias is None else bias.to(taps.dtype), 2, 1)
    return x.chain(value, lambda _, dx: functional.conv_transpose2d(dx, taps.detach(), None, 2, 1))


def concat(pairs: Sequence[Pair]) -> Pair:
    value = torch.cat([pair.value for pair in pairs], dim=1)
    if all(pair.tangent is None for pair in pairs):
        return Pair(value)
    return Pair(value, torch.cat([pair.dense() for pair in pairs], dim=1))


def downsample(x: Pair) -> Pair:
    return x.map(lambda x: functional.avg_pool2d(x, 2))


def upsample(x: Pair) -> Pair:
    return x.map(lambda x: _Repeat.apply(x) if x.requires_grad else _repeated(x))


def _repeated(x: Tensor) -> Tensor:
    """Each pixel four times. On a CPU, `interpolate` is many times slower in half precision."""
    _, channels, height, width = x.shape
    pixels = x.permute(0, 2, 3, 1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return pixels.reshape(-1, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


def summed_squares(x: Tensor) -> Tensor:
    """The sum of each 2 x 2 pixels: the gradient of `upsample`."""
    return functional.avg_pool2d(x, 2, divisor_override=1)


class _Repeat(torch.autograd.Function):
    """Autograd's own sum over the repeats takes a CPU twenty times as long as pooling does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _repeated(x)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor:
        return summed_squares(g)


def silu(x: Pair) -> Pair:
    # The backward rule of an elementwise function is its forward rule too.
    return x.chain(functional.silu(x.value), lambda x, dx: torch.ops.aten.silu_backward(dx, x))


def sin(x: Pair) -> Pair:
    return x.chain(x.value.sin(), lambda x, dx: x.cos() * dx)


def cos(x: Pair) -> Pair:
    return x.chain(x.value.cos(), lambda x, dx: -x.sin() * dx)


def rsqrt(x: Pair) -> Pair:
    return x.chain(x.value.rsqrt(), lambda x, dx: -0.5 * x.rsqrt() ** 3 * dx)


def clip(x: Pair, bound: float) -> Pair:
    value = functional.hardtanh(x.value, -bound, bound)
    return x.chain(value, lambda x, dx: torch.ops.aten.hardtanh_backward(dx, x, -bound, bound))


def pnorm(x: Pair, dim: int = 1, eps: float = 1e-8) -> Pair:
    """Pixel norm: x / sqrt(mean(x^2) + eps) along `dim`, with the statistic in fp32 at least."""
    y, scale = (_PixelNorm.apply if torch.is_grad_enabled() else _compute_pixel_norm)(x.value, dim, eps)
    return x.chain(y, lambda _, dx: _projected(dx, y.detach(), scale, dim))


def _projected(change: Tensor, y: Tensor, scale: Tensor, dim: int) -> Tensor:
    """Pixel norm's Jacobian is symmetric, so this is its rule in both directions."""
    wide = widened(change)
    unit = widened(y)
    return torch.addcmul(wide, unit, (unit * wide).mean(dim, keepdim=True), value=-1).mul_(scale).to(change.dtype)


def _compute_pixel_norm(x: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    """The normalized `x`, and the factor that normalizes it."""
    wide = widened(x)
    length = torch.linalg.vector_norm(x, dim=dim, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
    scale = convert_dtype((length.square() / x.shape[dim] + eps).rsqrt(), wide.dtype)
    return narrowed(wide * scale, x.dtype), scale


class _PixelNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
        y, scale = _compute_pixel_norm(x, dim, eps)
        ctx.save_for_backward(y, scale)
        ctx.mark_non_differentiable(scale)
        ctx.dim = dim
        return y, scale

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, g: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        y, scale = ctx.saved_tensors
        return _projected(g, y, scale, ctx.dim), None, None
