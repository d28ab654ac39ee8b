"""How far each sample of a flow map jumps: the gap h, from t down to t - h.

At h = t the loss is sCM's, at h = 0 it is the diffusion loss, and between them it is MeanFlow's.
"""

import math

import torch
from torch import Tensor, nn

from scm.conditions.bundle import Cond, rows_of
from scm.runtime.randomness import Draws, seed_of
from scm.tangent.jvp import call
from scm.tangent.proof import jvp

KINDS = WHOLE, BETWEEN, ANCHORED = range(3)
REPAYS_A_PASS = {"cpu": 2e10, "cuda": 2e13}  # weights times values of the samples whose tangent that pass saves


class Jumps:
    """`anchor` is the share of samples with h = 0, and `between` the share of the others with h drawn below t."""

    def __init__(self, net: nn.Module, anchor: float, between: float) -> None:
        self.anchor = anchor
        self.between = between
        self.weights = sum(parameter.numel() for parameter in net.parameters())

    def kinds(self, draws: Draws) -> Tensor:
        """Anchors are evenly spaced over the batch, so that every part of it has its share of them."""
        offset = seed_of(*draws.key, "anchor") / 2**63
        passed = (torch.arange(draws.first, draws.last + 1, dtype=torch.float64) * self.anchor + offset).floor()
        others = torch.where(draws.uniform("between") < self.between, BETWEEN, WHOLE)
        return torch.where(passed.diff() > 0, ANCHORED, others)

    def gap(self, t: Tensor, draws: Draws) -> Tensor:
        def share(now: Draws) -> Tensor:
            kinds = self.kinds(now)
            return torch.where(kinds == BETWEEN, now.uniform("gap"), kinds == WHOLE)

        return t * draws.given(share, t) if self.anchor or self.between else t

    def times(self, t: Tensor, h: Tensor) -> Tensor:
        """As the network takes them."""
        return torch.stack([t, h], dim=1) if self.anchor or self.between else t

    def jvp(
        self, net: nn.Module, x: Tensor, t: Tensor, h: Tensor, dx: Tensor, dt: Tensor, cond: Cond, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """F and J. The end of a jump stays where it is, so the gap moves as t does.

        An anchored sample's J is zero. Where a second pass costs less than their tangents, they take one without.
        """
        t, dt = self.times(t, h), self.times(dt, dt)
        spared = math.floor(self.anchor * len(x))
        if self.weights * spared * x[0].numel() < REPAYS_A_PASS.get(x.device.type, math.inf):
            return jvp(net, x, t, dx, dt, cond)
        order = draws.given(lambda now: self.kinds(now).argsort(stable=True), x)
        moving, still = order[:-spared], order[-spared:]
        F, J = jvp(net, x[moving], t[moving], dx[moving], dt[moving], rows_of(cond, moving))
        velocity = call(net, x[still], t[still], rows_of(cond, still))
        back = order.argsort()
        return torch.cat([F, velocity]).index_select(0, back), torch.cat([J, torch.zeros_like(velocity)])[back]
