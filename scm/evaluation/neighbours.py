"""The training samples that are nearest to others, by their thumbnails, and the share of those that are copies."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scm.data import holdout
from scm.data.dataset import Dataset
from scm.data.form import LEAST_SPREAD, Form
from scm.runtime.console import progress
from scm.runtime.hardware import true_fp32, with_fp64
from scm.runtime.randomness import in_seeded_order

SIDE = 16  # of a thumbnail, at most
NEIGHBOURS = 6
BY_CHANCE = 0.05  # the share of unseen real samples that count as copies
CONTRAST = 0.7
FEWEST_HELD = 20
AT_ONCE = 2048  # rows of the data
VALUES_AT_ONCE = 2**22
FEW_VALUES = 64  # of a sample, up to which neighbours lie too close for fp32


class Neighbours(NamedTuple):
    """A row for each sample, with the nearest first."""

    distances: Tensor
    rows: Tensor

    def closeness(self) -> Tensor:
        """The nearest's distance over that of the next. A blur is near to many pictures, and a copy to one."""
        return self.distances[:, 0] / self.distances[:, 1:].mean(1)


def thumbnails(samples: Tensor, form: Form) -> Tensor:
    """Floats are scaled as in training, and a constant channel is ignored."""
    x = samples.cpu()
    if not form.pictures:
        offset, spread = form.statistics(x.device, torch.float64)
        x = torch.where(spread == LEAST_SPREAD / form.sigma_data, 0, (form.channels_first(x) - offset) / spread)
    if form.planar and max(x.shape[-2:]) > SIDE:
        x = functional.adaptive_avg_pool2d(x.flatten(1, -3), (min(SIDE, x.shape[-2]), min(SIDE, x.shape[-1])))
    return x.double() if x[0].numel() <= FEW_VALUES else x.float()


def nearest(queries: Tensor, data: Dataset, rows: np.ndarray, form: Form, k: int, device: torch.device) -> Neighbours:
    """The `k` of `rows` that are nearest to each thumbnail or its mirror image. The data passes by in small parts."""
    device = with_fp64(device)
    ways = torch.stack([queries, queries.flip(-1)] if form.planar else [queries]).flatten(2).to(device)
    best = ways.new_empty(len(queries), 0)
    found = torch.empty(len(queries), 0, dtype=torch.long, device=device)
    at_once = min(AT_ONCE, max(1, VALUES_AT_ONCE // math.prod(form.shape)))
    with true_fp32(), progress("Looking for copies", len(rows)) as advance:
        for first in range(0, len(rows), at_once):
            part = rows[first : first + at_once]
            y = thumbnails(data.samples(part), form).flatten(1).to(device)
            products = (ways @ y.T).amax(0)
            squares, places = products.mul_(-2).add_(y.square().sum(1)).topk(min(k, len(part)), largest=False)
            best = torch.cat([best, squares], dim=1)
            best, kept = best.topk(min(k, best.shape[1]), largest=False)
            found = torch.cat([found, torch.from_numpy(part).to(device)[places]], dim=1).gather(1, kept)
            advance(len(part))
    return Neighbours((best + ways[0].square().sum(1, keepdim=True)).clamp(min=0).sqrt().cpu(), found.cpu())


def copies(
    made: list[Tensor], data: Dataset, form: Form, device: torch.device
) -> list[tuple[float | None, Neighbours]]:
    """For each set of thumbnails, its neighbours and the share that lies closer to them than unseen samples do.

    Those are the held-out ones. Where there are too few, training samples stand in, each without itself.
    """
    rows = holdout.different(data)
    stand_in = len(data.held) < FEWEST_HELD
    pool = rows if stand_in else data.held
    probes = in_seeded_order(pool, min(len(pool), max(64, len(made[0]))), 0)
    real = [thumbnails(data.samples(part), form) for part in np.array_split(probes, math.ceil(len(probes) / 16))]
    distances, places = nearest(torch.cat([*made, *real]), data, rows, form, NEIGHBOURS + 1, device)
    sizes = [*map(len, made), len(probes)]
    *ours, theirs = map(Neighbours, distances.split(sizes), places.split(sizes))
    ours = [Neighbours(*(x[:, :NEIGHBOURS] for x in one)) for one in ours]
    if len(rows) <= NEIGHBOURS:
        return [(None, one) for one in ours]
    others = slice(1, None) if stand_in else slice(NEIGHBOURS)
    bound = Neighbours(*(x[:, others] for x in theirs)).closeness().nanquantile(BY_CHANCE)
    if bound.isnan():  # all the thumbnails are equal
        return [(None, one) for one in ours]
    copied = [(one.closeness() < bound) & (one.distances[:, 0] < _contrast(x, form)) for x, one in zip(made, ours)]
    return [(float(some.double().mean()), one) for some, one in zip(copied, ours)]


def _contrast(x: Tensor, form: Form) -> Tensor | float:
    """How far a copy may lie from its original. A blank picture copies nothing, even if the data has one."""
    return CONTRAST * (x - x.mean((-2, -1), keepdim=True)).flatten(1).norm(dim=1) if form.planar else math.inf
