"""Post-hoc averages (Karras et al. 2024): any power average is close to a weighted sum of stored ones."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np


class Profile(NamedTuple):
    """An average that gives step s, up to `end`, the weight (exponent + 1) s^exponent / end^(exponent + 1)."""

    end: int
    exponent: float


@cache
def exponent(sigma_rel: float) -> float:
    """The gamma for which sigma_rel^2 = (gamma + 1) / ((gamma + 2)^2 (gamma + 3))."""
    inverse = sigma_rel**-2
    return float(np.roots([1, 7, 16 - inverse, 12 - inverse]).real.max())


def shares(stored: Sequence[Profile], wanted: Profile) -> list[float]:
    """Of each stored average in the wanted one: the least-squares fit of its profile, scaled to add up to 1."""
    overlaps = [[_overlap(a, b) for b in stored] for a in stored]
    fit, *_ = np.linalg.lstsq(overlaps, [_overlap(a, wanted) for a in stored], rcond=1e-9)
    return (fit / fit.sum()).tolist()


def _overlap(a: Profile, b: Profile) -> float:
    """The integral of their product."""
    early, late = sorted((a, b))
    reach = (early.end / late.end) ** late.exponent / late.end
    return reach * (a.exponent + 1) * (b.exponent + 1) / (a.exponent + b.exponent + 1)
