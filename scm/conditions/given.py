"""What comes with each sample of the data as its `cond`: a vector, or a picture of the sample's size.

A network gets it scaled, with a last value or channel of 1. All zeros mean none.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from scm.conditions.bundle import Bundle
from scm.conditions.kind import Kind

COND = "cond"


@dataclass(frozen=True)
class Given(Kind):
    shape: tuple[int, ...]  # as the network gets it
    name = COND

    def null(self) -> Tensor:
        return torch.zeros(self.shape, device="cpu")

    def null_like(self, values: Tensor) -> Tensor:
        return torch.zeros_like(values)


class Vector(Given):
    def encoder(self, width: int) -> nn.Module:
        """It ends in zeros, so a model that had no condition starts as it was."""
        last = nn.Linear(width, width, bias=False)
        nn.init.zeros_(last.weight)
        return nn.Sequential(nn.Linear(self.shape[0], width), nn.SiLU(), last)


class Picture(Given):
    """It joins the sample at the network's first layer, and adds nothing to the embedding."""

    def encoder(self, width: int) -> nn.Module:
        return nn.Identity()

    def encoded(self, encoder: nn.Module, cond: Bundle) -> None:
        return None
