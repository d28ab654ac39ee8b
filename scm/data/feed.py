"""The samples and conditions of each step, as a function of the seed and the step."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from scm.conditions.bundle import LABELS, Bundle
from scm.conditions.given import COND
from scm.data.dataset import Dataset
from scm.pipelines.text import split
from scm.runtime.hardware import usable_memory
from scm.runtime.randomness import Draws, generator, send


class Feed:
    def __init__(self, data: Dataset, seed: int, flip: bool, device: torch.device) -> None:
        self.data = data
        self.conds = data.conds
        self.flip = flip
        self.device = device
        self.offset, self.spread = data.form.statistics(device)
        if data.form.wide:  # scaled before it is rounded to fp32
            self.offset = torch.zeros_like(self.offset)
            self.spread = torch.ones_like(self.spread)
        rows = self.trained = torch.from_numpy(data.get_epoch_rows())
        self.order = lru_cache(2)(
            lambda epoch: rows[torch.randperm(len(rows), generator=generator(seed, "order", epoch))]
        )
        arrays = [data.values, data.mirrored.values] if data.mirrored else [data.values]
        fits = device.type == "cuda" and sum(array.nbytes for array in arrays) < usable_memory(device) // 16
        self.stores = [self._tensor(array).to(device) if fits else array for array in arrays]

    def _tensor(self, array: np.ndarray) -> Tensor:
        if self.data.form.wide:
            offset, spread = self.data.form.statistics(torch.device("cpu"), torch.float64)
            array = (array - offset.numpy()) / spread.numpy()
        return torch.from_numpy(np.array(array, np.uint8 if array.dtype == np.uint8 else np.float32, order="C"))

    def _rows(self, store: Tensor | np.ndarray, index: Tensor) -> Tensor:
        if isinstance(store, Tensor):
            return store[send(index, self.device)]
        return send(self._tensor(store[index.numpy()]), self.device)

    def indices(self, step: int, batch: int) -> Tensor:
        """The step's place in an endless series of shuffles, each of which has every row of an epoch once."""
        first = step * batch
        n = len(self.trained)
        epochs = range(first // n, (first + batch - 1) // n + 1)
        return torch.cat([self.order(e)[max(0, first - e * n) : first + batch - e * n] for e in epochs])

    def samples(self, draws: Draws) -> Tensor:
        index = self.indices(draws.step, draws.batch)[draws.rows]
        return self._scaled(index, self._flipped(draws))

    def _flipped(self, draws: Draws) -> Tensor | None:
        return draws.uniform("flip") < 0.5 if self.flip else None

    def _scaled(self, index: Tensor, flipped: Tensor | None) -> Tensor:
        x = self._rows(self.stores[0], index)
        if flipped is not None:
            mirror = self._rows(self.stores[1], index) if self.data.mirrored else x.flip(-1)
            x = torch.where(send(flipped, self.device)[:, None, None, None], mirror, x)
        return (x - self.offset) / self.spread

    def labels(self, draws: Draws) -> Tensor:
        assert self.data.labels is not None
        return torch.from_numpy(self.data.labels[self._own(draws)])

    def _own(self, draws: Draws) -> np.ndarray:
        return self.indices(draws.step, draws.batch)[draws.rows].numpy()

    def __call__(self, draws: Draws) -> tuple[Tensor, Bundle]:
        x = draws.given(self.samples, self.offset)
        if prompts := self.data.prompts:
            return x, split(draws.given(lambda now: prompts.rows(self._own(now)), x), prompts.shapes)
        cond = {} if self.data.labels is None else {LABELS: draws.given(self.labels, x)}
        if conds := self.conds:
            cond[COND] = draws.given(lambda now: conds.rows(self._own(now), self._flipped(now)), x)
        return x, cond

    def references(self, count: int, draws: Draws) -> tuple[Tensor, Bundle]:
        """Samples that are drawn apart from the batch and from each other, alike for all parts of a step."""

        def drawn(now: Draws, purpose: str, choices: int) -> Tensor:
            return torch.randint(choices, (count,), generator=generator(*now.key, purpose), device="cpu")

        def index(now: Draws) -> Tensor:
            return self.trained[drawn(now, "references", len(self.trained))]

        def samples(now: Draws) -> Tensor:
            return self._scaled(index(now), drawn(now, "mirrored", 2).bool() if self.flip else None)

        x = draws.given(samples, self.offset)
        if (labels := self.data.labels) is None:
            return x, {}
        return x, {LABELS: draws.given(lambda now: torch.from_numpy(labels[index(now).numpy()]), x)}
