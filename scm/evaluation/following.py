"""How well samples follow their condition, as a share, beside the share that chance gives."""

import torch
from torch import Tensor

from scm.evaluation.metrics import statistics

SHRINKAGE = 1e-3  # of each feature's variance


class Classifier:
    """A linear discriminant, fitted to real samples. A quarter of them, up to 512, is left to show what it can tell."""

    def __init__(self, features: Tensor, labels: Tensor, device: torch.device) -> None:
        left = min(512, len(features) // 4)
        x = features[left:]
        self.classes, index, counts = labels[left:].unique(return_inverse=True, return_counts=True)
        means = x.new_zeros(len(counts), x.shape[1]).index_add_(0, index, x) / counts[:, None]
        within = statistics(x - means[index], device)["sigma"]
        variances = x.var(0).double()
        within += (SHRINKAGE * variances + 1e-6 * variances.mean() + 1e-30).diag()
        self.weights = torch.linalg.solve(within, means.double().T)
        self.biases = counts.log() - (means.double().T * self.weights).sum(0) / 2
        self.real = self.share(features[:left], labels[:left])
        self.chance = float((counts / counts.sum()).square().sum())

    def share(self, features: Tensor, labels: Tensor) -> float:
        """Of the samples, in which it finds their label."""
        found = self.classes[(features.double() @ self.weights + self.biases).argmax(1)]
        return float((found == labels).double().mean())


def matching(made: Tensor, partners: Tensor, conditions: Tensor) -> float | None:
    """How often a sample is nearer to the real one of its own condition than to that of another. By chance, half."""
    distances = torch.cdist(made.flatten(1).double(), partners.flatten(1).double())
    gains = distances - distances.diagonal()[:, None]
    other = conditions[:, None] != conditions
    return float((gains[other].sign().mean() + 1) / 2) if other.any() else None
