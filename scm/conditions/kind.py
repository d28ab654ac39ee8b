"""What a kind of condition declares, and all the kinds of one model together."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from scm.conditions.bundle import LABELS, Bundle, Cond, bundled
from scm.errors import UserError, require, unknown
from scm.runtime.randomness import send
from scm.trigflow import per_sample


class Kind:
    """One tensor of a bundle: how it is encoded, which value means none, and how a user asks for it."""

    name: str

    def null(self) -> Tensor:
        """The value of one sample that has no condition."""
        raise NotImplementedError

    def null_like(self, values: Tensor) -> Tensor:
        null = self.null()
        if not null.ndim:  # filled on the device, since a CUDA graph cannot hold a copy from the host
            return torch.full_like(values, null.item())
        fits = null.shape == values.shape[1:]
        require(fits, f"'{self.name}' is {tuple(values.shape[1:])} a sample, and its null value is {tuple(null.shape)}")
        return send(null, values.device).to(values.dtype).expand_as(values)

    def blank(self) -> Tensor:
        """Any valid value of one sample, to try a network with."""
        return self.null()

    def chosen(self, given: Any, n: int, seed: int) -> Tensor:
        """The values of `n` samples. `given` is what the user asked for: one value, `n` of them, or None."""
        require(given is not None, f"this model needs '{self.name}' in its cond")
        null = self.null()
        values = torch.as_tensor(given, dtype=null.dtype, device="cpu")
        fits = values.shape in (null.shape, (1, *null.shape), (n, *null.shape))
        require(fits, f"'{self.name}' must be {tuple(null.shape)}, or {n} of those, and is {tuple(values.shape)}")
        return values.expand(n, *null.shape)

    def encoder(self, width: int) -> nn.Module:
        """From the values to N x `width`, which a built-in network adds to its embedding of time."""
        raise UserError(f"the built-in networks cannot encode '{self.name}'")

    def encoded(self, encoder: nn.Module, cond: Bundle) -> Tensor | None:
        return encoder(self.values(cond))

    def values(self, cond: Bundle) -> Tensor:
        require(self.name in cond, f"this network is conditional: give it {self.name} as `cond`")
        return cond[self.name]


@dataclass(frozen=True)
class Conditioning:
    kinds: tuple[Kind, ...] = ()

    def __iter__(self) -> Iterator[Kind]:
        return iter(self.kinds)

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def blank(self, n: int, device: torch.device) -> Bundle:
        return {kind.name: torch.stack([kind.blank()] * n).to(device) for kind in self.kinds}

    def null(self, cond: Cond) -> Bundle:
        """`cond`, with no sample told anything."""
        cond = bundled(cond)
        return cond | {kind.name: kind.null_like(kind.values(cond)) for kind in self.kinds}

    def dropped(self, cond: Cond, hidden: Tensor) -> Bundle:
        """`cond`, with the `hidden` samples told nothing."""
        cond = bundled(cond)
        null = self.null(cond)
        return {name: torch.where(per_sample(hidden, values), null[name], values) for name, values in cond.items()}

    def chosen(self, given: Mapping[str, Any], n: int, seed: int) -> Bundle:
        """The condition of `n` samples, on the CPU, from what a user asked for by name."""
        names = [kind.name for kind in self.kinds]
        for name in given.keys() - names:
            require(name != LABELS, "this model has no classes, so it takes no label")
            raise unknown("condition", name, names)
        return {kind.name: kind.chosen(given.get(kind.name), n, seed) for kind in self.kinds}
