"""A condition is a bundle of named tensors, each with one row a sample."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scm.runtime.randomness import send

Bundle = dict[str, Tensor]
Cond = Mapping[str, Tensor] | Tensor | None  # as users write it: labels alone need no name, and nothing is None
LABELS = "labels"


def bundled(cond: Cond) -> Bundle:
    if cond is None:
        return {}
    return dict(cond) if isinstance(cond, Mapping) else {LABELS: cond}


def unbundled(cond: Any) -> Any:
    """The inverse of `bundled`, and what a network gets as its `cond`."""
    if isinstance(cond, dict) and cond.keys() <= {LABELS}:
        return cond.get(LABELS)
    return cond


def rows_of(cond: Cond, rows: Tensor) -> Cond:
    """In the form that `cond` has."""
    if isinstance(cond, Mapping):
        return {name: values[rows] for name, values in cond.items()}
    return None if cond is None else cond[rows]


def alike(cond: Cond, others: Bundle, like: Tensor) -> Tensor:
    """For each row of `cond` and each of `others`, whether they agree in all that `others` hold."""
    same = like.new_ones(1, 1, dtype=torch.bool)
    for name, theirs in others.items():
        ours = bundled(cond)[name]
        same = same & (ours.reshape(len(ours), 1, -1) == theirs.reshape(1, len(theirs), -1)).all(2)
    return same


def part_of(cond: Bundle, rows: range, device: torch.device) -> Bundle:
    return {name: send(values[rows.start : rows.stop].contiguous(), device) for name, values in cond.items()}
