"""Nested arguments or results as a flat list, and the way back."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils import _pytree as pytree


@dataclass
class Outline:
    """What is left of a nest once its parts of one kind are taken out."""

    structure: pytree.TreeSpec
    others: dict[int, Any]  # by their place

    def filled(self, parts: Iterable[Any]) -> Any:
        given = iter(parts)
        places = range(self.structure.num_leaves)
        return self.structure.unflatten([self.others[at] if at in self.others else next(given) for at in places])


def taken_apart[T](nest: Any, kind: type[T]) -> tuple[list[T], Outline]:
    leaves, structure = pytree.tree_flatten(nest, is_leaf=lambda x: isinstance(x, kind))
    others = {place: leaf for place, leaf in enumerate(leaves) if not isinstance(leaf, kind)}
    return [leaf for leaf in leaves if isinstance(leaf, kind)], Outline(structure, others)
