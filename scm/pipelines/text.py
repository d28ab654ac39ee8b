"""Prompts as a pipeline encodes them. Its text encoders are in memory only while they work."""

import gc
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from scm.conditions.bundle import Bundle
from scm.conditions.kind import Kind
from scm.errors import require
from scm.pipelines.base import TEXT_COMPONENTS, Base
from scm.pipelines.family import Family, Shape
from scm.runtime.hardware import release_memory
from scm.runtime.randomness import in_seeded_order, send

NEEDS_PROMPT = "this model needs a prompt: give --prompt (prompt=)"
AT_ONCE = 8  # prompts


def split(rows: Tensor, shapes: Mapping[str, Shape]) -> Bundle:
    """Each prompt's tensors are stored as one row."""
    parts = rows.split([math.prod(shape) for shape in shapes.values()], dim=1)
    return {name: part.reshape(-1, *shape).contiguous() for (name, shape), part in zip(shapes.items(), parts)}


@dataclass(frozen=True)
class Prompts:
    """The prompts of some samples, with each text encoded once."""

    texts: Sequence[str]
    table: np.ndarray  # a row for each text; often a memory map
    index: np.ndarray  # of each sample's text
    shapes: Mapping[str, Shape]

    def rows(self, samples: Any) -> Tensor:
        return torch.from_numpy(self.table[self.index[samples]].astype(np.float32))

    def bundle(self, samples: range, device: torch.device) -> Bundle:
        return split(send(self.rows(slice(samples.start, samples.stop)), device), self.shapes)

    def drawn(self, n: int, seed: int) -> Self:
        return replace(self, index=in_seeded_order(self.index, n, seed))

    def written(self) -> list[str]:
        return [self.texts[row] for row in self.index]


@dataclass(frozen=True)
class Encoder:
    base: Base
    family: Family

    def kinds(self) -> tuple[Kind, ...]:
        return tuple(Text(name, self) for name in self.family.text())

    @contextmanager
    def loaded(self, device: torch.device, precision: str) -> Iterator[Callable[[Sequence[str]], Iterator[np.ndarray]]]:
        """What gives a row for each text, in half precision unless the encoders work in fp32."""
        names = [name for name in self.base.parts if name.startswith((*TEXT_COMPONENTS, "scheduler"))]
        pipe = self.base.load_pipeline(names, precision, **{self.family.part: self.base.skeleton()})
        for name in self.base.parts:
            if name.startswith("text_encoder"):
                getattr(pipe, name).to(device)
        if (on_cpu := self._place(torch.device("cpu"))) not in self.base.nulls:
            self.base.nulls[on_cpu] = self._encoded(pipe, [""], True, device)

        def rows(texts: Sequence[str]) -> Iterator[np.ndarray]:
            for some in batched(texts, AT_ONCE):
                found = self._encoded(pipe, list(some), False, device)
                yield from (found if precision == "fp32" else found.half()).numpy()

        yield rows
        pipe = None
        gc.collect()
        release_memory()

    @torch.no_grad()
    def _encoded(self, pipe: Any, texts: list[str], null: bool, device: torch.device) -> Tensor:
        parts = self.family.encode(pipe, texts, null, device)
        found = [tuple(part.shape[1:]) for part in parts]
        expected = list(self.family.text().values())
        require(found == expected, f"{self.base.source} encodes a prompt as {found}, and its network takes {expected}")
        return torch.cat([part.flatten(1).float() for part in parts], dim=1).cpu()

    def _place(self, device: torch.device) -> tuple[int, torch.device]:
        return self.family.tokens, device

    def null(self, device: torch.device, precision: str = "fp32") -> Bundle:
        """Of one sample. It stays on the device, since a CUDA graph cannot hold a copy from the host."""
        nulls = self.base.nulls
        on_cpu = self._place(torch.device("cpu"))
        if on_cpu not in nulls:
            with self.loaded(device, precision):  # which encodes it
                pass
        if self._place(device) not in nulls:
            nulls[self._place(device)] = nulls[on_cpu].to(device)
        return split(nulls[self._place(device)], self.family.text())

    def prompts(self, given: Any, n: int, device: torch.device, precision: str) -> Prompts:
        """For `n` samples, which take the `given` texts in turn."""
        given = [given] if isinstance(given, str) else given
        valid = isinstance(given, list | tuple) and given and all(isinstance(text, str) for text in given)
        require(valid, "prompt must be a text, or a list of them")
        require(len(given) <= n, f"{len(given)} prompts need as many samples at least, not {n}")
        texts, index = distinct(given)
        with self.loaded(device, precision) as rows:
            return Prompts(texts, np.stack(list(rows(texts))), np.resize(index, n), self.family.text())


def distinct(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Each text once, and the place of each of `texts` among those."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    return list(places), np.array([places[text] for text in texts])


@dataclass(frozen=True)
class Text(Kind):
    """One tensor of an encoded prompt."""

    name: str
    source: Encoder

    def null(self) -> Tensor:
        return self.source.null(torch.device("cpu"))[self.name][0]

    def null_like(self, values: Tensor) -> Tensor:
        return values if values.is_meta else self.source.null(values.device)[self.name].expand_as(values)

    def blank(self) -> Tensor:
        return torch.ones(self.source.family.text()[self.name], device="cpu")

    def chosen(self, given: Any, n: int, seed: int) -> Tensor:
        require(given is not None, NEEDS_PROMPT)
        return super().chosen(given, n, seed)
