"""Class labels. The number of classes, one past the last label, means none."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from scm.conditions.bundle import LABELS, Bundle
from scm.conditions.kind import Kind
from scm.errors import require, unknown
from scm.runtime.randomness import generator

GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Labels(Kind):
    classes: tuple[str, ...]
    shares: tuple[float, ...] = ()  # of each class in the data; even if empty
    aliases: Mapping[str, int] = field(default_factory=dict, compare=False)  # the index of each further class name
    name = LABELS

    @classmethod
    def numbered(cls, count: int) -> "Labels":
        return cls(tuple(map(str, range(count))))

    def null(self) -> Tensor:
        return torch.tensor(len(self.classes), device="cpu")

    def blank(self) -> Tensor:
        return torch.tensor(0, device="cpu")

    def encoder(self, width: int) -> nn.Module:
        table = nn.Embedding(len(self.classes) + 1, width)
        nn.init.normal_(table.weight, std=0.2)  # as large as the part from time
        return table

    def one_hot(self, cond: Bundle) -> Tensor:
        """All zeros for a sample with no label."""
        labels = self.values(cond)
        return labels[:, None] == torch.arange(len(self.classes), device=labels.device)

    def chosen(self, given: Any, n: int, seed: int) -> Tensor:
        """A number means the class of that name, and is else an index. With none given, they are drawn."""
        if given is None:
            return self._drawn(n, seed)
        if isinstance(given, str | int):
            given = [given]
        elif not isinstance(given, list | tuple):
            given = torch.as_tensor(given).reshape(-1).tolist()
        require(len(given) in (1, n), f"{len(given)} labels do not fit {n} samples")
        numbered = {int(name): index for index, name in enumerate(self.classes) if name.isdecimal()}
        indices = {label: self._index(label, numbered) for label in set(given)}
        return torch.tensor([indices[label] for label in given]).expand(n)

    def _drawn(self, n: int, seed: int) -> Tensor:
        """In the data's shares. Steps of the golden ratio keep to those closely, however many labels are taken."""
        source = generator("labels", seed)
        if not self.shares:
            return torch.randint(len(self.classes), (n,), generator=source)
        start = torch.rand((), generator=source, dtype=torch.float64)
        places = (start + GOLDEN * torch.arange(n, dtype=torch.float64)).frac()
        ends = torch.tensor(self.shares, dtype=torch.float64).cumsum(0)
        return torch.searchsorted(ends / ends[-1], places, right=True)

    def _index(self, label: Any, numbered: dict[int, int]) -> int:
        names = self.classes
        if isinstance(label, str) and label in names:
            index = names.index(label)
        elif label in self.aliases:
            index = self.aliases[label]
        elif isinstance(label, str) and not label.removeprefix("-").isdecimal():
            raise unknown("label", label, self.aliases or names)
        else:
            require(isinstance(label, str) or label == int(label), f"the label {label} is no whole number")
            number = int(label)
            if len(numbered) == len(names):
                known = ", ".join(names) if len(names) <= 12 else f"{names[0]} to {names[-1]}"
                require(number in numbered, f"label {number} is out of range: this model's classes are {known}")
            index = numbered.get(number, number)
            require(0 <= index < len(names), f"label {number} is out of range: this model has 0 to {len(names) - 1}")
        require(not self.shares or self.shares[index], f"the class {names[index]} had no samples in training")
        return index
