"""Frechet distance, KID, Inception score, precision and recall between two sets of features, with their errors."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from scm.runtime.hardware import with_fp64
from scm.runtime.randomness import send

METRICS = {
    "fd": "Frechet distance",
    "kid": "KID",
    "is": "Inception score",
    "precision": "precision",
    "recall": "recall",
}
MOST_NEIGHBOURS = 10_000  # on each side, for precision and recall, whose cost is quadratic
Side = Mapping[str, Tensor]  # `mu` and `sigma`, and what a metric needs of `features` and `logits`


def compare(ours: Side, count: int, theirs: Side, metrics: Sequence[str]) -> dict[str, float]:
    """`ours` are `count` samples."""
    values = _frechet(ours, count, theirs)
    if set(metrics) <= {"fd"}:
        return values
    from torch_fidelity import metric_isc, metric_kid, metric_prc

    if "kid" in metrics:
        real = theirs["features"]
        size = min(1000, count, len(real))
        kid = metric_kid.kid_features_to_metric(ours["features"], real, kid_subset_size=size, verbose=False)
        values |= zip(("kid", "kid_std"), kid.values())
    if "is" in metrics:
        values |= zip(("is", "is_std"), metric_isc.isc_features_to_metric(ours["logits"], min(10, count)).values())
    if "pr" in metrics:
        size = min(MOST_NEIGHBOURS, count, len(theirs["features"]))
        made = ours["features"][:size].double()
        real = theirs["features"][:size].double()
        both = metric_prc.prc_features_to_metric(made, real, save_cpu_ram=True, prc_batch_size=2000, verbose=False)
        for name in ("precision", "recall"):
            values |= {name: both[name], f"{name}_error": share_error(both[name], size)}
    return values


def share_error(share: float, count: int) -> float:
    return math.sqrt(share * (1 - share) / count)


def _frechet(ours: Side, count: int, theirs: Side) -> dict[str, float]:
    """The distance, and its standard error over draws of the samples by the delta method for normal features.

    With the mean's offset d, the covariance S, the data's R and M = (S^.5 R S^.5)^.5, the distance is
    d'd + tr(S + R - 2 M), and its variance (4 d'Sd + 2 ||S - M||^2) / n.
    """
    d = ours["mu"] - theirs["mu"]
    S = ours["sigma"]
    variances, axes = torch.linalg.eigh(S)
    root = axes * variances.clamp(min=0).sqrt()  # in the frame of S's axes, the norm is the same
    inner, turn = torch.linalg.eigh(root.T @ theirs["sigma"] @ root)
    M = (turn * inner.clamp(min=0).sqrt()) @ turn.T
    distance = d @ d + S.trace() + theirs["sigma"].trace() - 2 * M.trace()
    variance = (4 * d @ S @ d + 2 * (variances.diag() - M).square().sum()) / count
    return {"fd": float(distance.clamp(min=0)), "fd_error": float(variance.clamp(min=0).sqrt())}


def statistics(features: Tensor, device: torch.device) -> dict[str, Tensor]:
    moments = Moments(device)
    for part in features.split(4096):
        moments.add(part)
    return moments.statistics()


class Moments:
    """A running mean and covariance in fp64, so that memory does not grow with the number of samples."""

    def __init__(self, device: torch.device) -> None:
        self.device = with_fp64(device)
        self.count = 0

    def add(self, features: Tensor) -> None:
        x = send(features, self.device).double()
        if not self.count:
            self.origin = x.mean(0)
            self.total = torch.zeros_like(self.origin)
            self.products = x.new_zeros(x.shape[1], x.shape[1])
        x = x - self.origin
        self.count += len(x)
        self.total += x.sum(0)
        self.products.addmm_(x.T, x)

    def statistics(self) -> dict[str, Tensor]:
        mean = self.total / self.count
        covariance = (self.products - self.total.outer(mean)) / (self.count - 1)
        return {"mu": (self.origin + mean).cpu(), "sigma": covariance.cpu()}
