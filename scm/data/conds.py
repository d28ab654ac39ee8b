"""The `cond` of some samples, and its way from the user's values to a network. `form` is that of the samples."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scm.conditions.bundle import LABELS, Bundle
from scm.conditions.given import COND, Given, Picture, Vector
from scm.data.form import LEAST_SPREAD, Form
from scm.runtime.randomness import in_seeded_order, send


def fold(form: Form) -> int:
    """The pixels of a picture along the side of one of the sample's, which may be a latent. 0 for a vector."""
    assert form.cond
    if not len(form.cond.shape) == len(form.shape) == 3:
        return 0
    times = form.cond.shape[1] // form.shape[1] if form.vae else 1
    return times if form.cond.shape[1:] == (times * form.shape[1], times * form.shape[2]) else 0


def kind_of(form: Form) -> Given:
    assert form.cond
    if times := fold(form):
        return Picture((form.cond.shape[0] * times**2 + 1, *form.shape[1:]))
    return Vector((math.prod(form.cond.shape) + 1,))


def prepared(x: Tensor, form: Form) -> Tensor:
    """From pixels in [-1, 1] or floats on their own scale, with their channels first. A constant column is ignored."""
    assert form.cond
    if not form.cond.pictures:
        offset, spread = form.cond.statistics(x.device, x.dtype)
        x = torch.where(spread > 2 * LEAST_SPREAD, (x - offset) / spread, 0).float()
    times = fold(form)
    x = functional.pixel_unshuffle(x, times) if times else x.flatten(1)
    return torch.cat([x, torch.ones_like(x[:, :1])], dim=1)


@dataclass(frozen=True)
class Conds:
    table: np.ndarray  # bytes or floats, with their channels first; often a memory map
    index: np.ndarray  # of each sample's row
    form: Form
    labels: np.ndarray | None = None  # of each row

    def own(self, samples: Any) -> Tensor:
        """As `prepared` takes them."""
        assert self.form.cond
        return self.form.cond.floats(self.table[self.index[samples]])

    def rows(self, samples: Any, flipped: Tensor | None = None) -> Tensor:
        """A picture is mirrored where its sample is."""
        x = self.own(samples)
        if flipped is not None and fold(self.form):
            x = torch.where(flipped[:, None, None, None], x.flip(-1), x)
        return prepared(x, self.form)

    def bundle(self, samples: range, device: torch.device) -> Bundle:
        some = slice(samples.start, samples.stop)
        labels = {} if self.labels is None else {LABELS: torch.from_numpy(self.labels[self.index[some]])}
        return {name: send(x, device) for name, x in ({COND: self.rows(some)} | labels).items()}

    def drawn(self, n: int, seed: int) -> Self:
        return replace(self, index=in_seeded_order(self.index, n, seed))
