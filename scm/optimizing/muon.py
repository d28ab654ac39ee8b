"""Muon (Jordan et al. 2024). PyTorch's own refuses convolutions, and cannot be replayed in a CUDA graph."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from scm.runtime.hardware import DTYPES, choose_precision
from scm.runtime.processes import local, local_part, whole

HALF_FROM = 2**15  # values; on a CPU, a smaller product in bf16 takes longer to start than all of one in fp32


def muon(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    means: Sequence[Tensor],
    *,
    lr: Tensor,
    momentum: float,
    weight_decay: float,
    taken: Tensor,
) -> None:
    """One step on weights of one shape, which go through each product as a batch. `taken` is 0 to change nothing."""
    gradient = _batch(gradients).nan_to_num_(0, 0, 0)
    mean = _batch(means).lerp_(gradient, taken * (1 - momentum))
    torch._foreach_copy_([local(x) for x in means], _parts(mean, means))
    ahead = gradient.lerp_(mean, momentum).view(*mean.shape[:2], -1)  # Nesterov's look ahead
    size = 0.2 * math.sqrt(max(ahead.shape[1:]))  # as large as a typical Adam update
    rate = taken * lr
    ahead.copy_(orthogonalised(ahead)).mul_(-size * rate)
    held = [local(x) for x in weights]
    if weight_decay:
        torch._foreach_mul_(held, 1 - rate * weight_decay)
    torch._foreach_add_(held, _parts(gradient, weights))


def _batch(tensors: Sequence[Tensor]) -> Tensor:
    """With input channels last, which is how our convolutions lie in memory."""
    return torch.stack([whole(x).movedim(1, -1) for x in tensors]).contiguous()


def _parts(batch: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    return [local_part(part, like) for part, like in zip(batch.movedim(-1, 2), likes)]


def orthogonalised(matrices: Tensor) -> Tensor:
    """Push the singular values of a batch of matrices towards 1, by five Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    half = (not x.is_cpu or x.numel() >= HALF_FROM) and choose_precision("auto", x.device) == "bf16"
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)).to(DTYPES["bf16" if half else "fp32"])
    for _ in range(5):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
