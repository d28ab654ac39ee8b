"""The conditions of a user's own network: vectors, an image, or text embeddings with their mask."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scm.conditions.bundle import LABELS, Cond, bundled
from scm.conditions.kind import Conditioning, Kind
from scm.conditions.labels import Labels
from scm.errors import require


@dataclass(frozen=True, eq=False)
class Own(Kind):
    """A tensor that the network encodes for itself, known by the value that means none."""

    name: str
    none: Tensor

    def null(self) -> Tensor:
        return self.none


def declared(classes: int, null: Cond) -> Conditioning:
    """From the keywords of `scm.wrap` and of the losses."""
    kinds: list[Kind] = [Own(name, torch.as_tensor(none).detach().cpu()) for name, none in bundled(null).items()]
    if classes:
        require(LABELS not in bundled(null), "beside classes=, null= must be a dictionary of the other tensors")
        kinds.append(Labels.numbered(classes))
    return Conditioning(tuple(kinds))
