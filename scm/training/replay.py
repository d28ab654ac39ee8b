"""The step as CUDA graphs, for when launching its kernels takes longer than running them.

A graph freezes every Python number without a word. So all that varies by step comes through `Draws.given`, as a tensor
that is filled anew before each replay, and graphs are kept only once they have matched ordinary steps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scm.runtime.cuda_graphs import capture_graph
from scm.runtime.randomness import Draws, Make

Work = Callable[[Draws], None]


class _Noting(Draws):
    """Notes each input of the step: how it is made, and the tensor that holds it."""

    def __init__(self, draws: Draws) -> None:
        super().__init__(*draws.key, draws.batch, draws.rows)
        self.plain = draws
        self.inputs: list[tuple[Make, Tensor]] = []

    def given(self, make: Make, like: Tensor) -> Tensor:
        self.inputs.append((make, self.plain.given(make, like).clone()))
        return self.inputs[-1][1]


class _Fixed(Draws):
    """Hands out the same tensors again, in the same order."""

    def __init__(self, noted: _Noting) -> None:
        super().__init__(*noted.key, noted.batch, noted.rows)
        self.tensors = iter([tensor for _, tensor in noted.inputs])

    def given(self, make: Make, like: Tensor) -> Tensor:
        return next(self.tensors)


class Graph:
    """Calling it does what `work` does. Recording runs `work` once."""

    def __init__(self, work: Work, draws: Draws, device: torch.device, pool: Any) -> None:
        noting = _Noting(draws)
        self.graph, _ = capture_graph(lambda: work(noting), lambda: work(_Fixed(noting)), device, pool)
        self.inputs = noting.inputs

    def __call__(self, draws: Draws) -> None:
        for make, tensor in self.inputs:
            tensor.copy_(draws.given(make, tensor))
        self.graph.replay()


class Replay:
    """A graph for a micro-batch of each size, and one for the update. They run in turn, so they share their memory."""

    def __init__(self, accumulate: Work, update: Work, parts: Sequence[Draws], device: torch.device) -> None:
        pool = torch.cuda.graph_pool_handle()
        sizes = {draws.count: draws for draws in parts}
        self.by_size = {size: Graph(accumulate, draws, device, pool) for size, draws in sizes.items()}
        self.update = Graph(update, parts[0], device, pool)

    def accumulate(self, draws: Draws) -> None:
        self.by_size[draws.count](draws)
