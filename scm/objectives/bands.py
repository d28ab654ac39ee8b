"""Band scaling: a divisor for g that depends on t, and not on the sample.

Dividing each sample by its own norm moves the loss's fixed point from E g = 0 to E g / ||g|| = 0. This leaves it where
it is, but for the rare sample that is far longer than usual.
"""

import torch
from torch import Tensor, nn

from scm.objectives.jumps import KINDS

REACH = 5.0  # of ln tan t, to either side
BANDS = 21
MEMORY = 0.95  # of the running mean, from one step to the next
LONGEST = 3.0  # that a sample may remain, in usual lengths
UNSEEN = 1e-8  # the weight of a sample's own length, which stands in where no other has been


class Bands(nn.Module):
    """The running mean of ||g|| near each ln tan t, for each kind of jump."""

    sums: Tensor  # of the lengths, and of their weights
    fresh: Tensor  # the same of the step under way, which counts only from the next one on

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(2, len(KINDS), BANDS))
        self.register_buffer("fresh", torch.zeros_like(self.sums), persistent=False)

    def forward(self, size: Tensor, t: Tensor, kinds: Tensor) -> Tensor:
        """max(m(t), size / 3) for each sample."""
        centres = torch.linspace(-REACH, REACH, BANDS, device=t.device)
        near = (-2 * (t.tan().log().clamp(-REACH, REACH)[:, None] - centres).square()).exp()
        alike = kinds[:, None] == torch.arange(len(KINDS), device=t.device)
        weights = alike[:, :, None] * near[:, None]
        if self.training and torch.is_grad_enabled():
            self.fresh.add_(torch.stack([weights * size[:, None, None], weights]).sum(1))
        total, count = (weights * self.sums[:, None]).sum((2, 3))
        return torch.maximum((total + UNSEEN * size) / (count + UNSEEN), size / LONGEST)

    def close_step(self, taken: Tensor | float = 1.0) -> None:
        counts = self.fresh.isfinite().all() & (taken > 0)
        self.sums.copy_(torch.where(counts, MEMORY * self.sums + self.fresh, self.sums))
        self.fresh.zero_()
