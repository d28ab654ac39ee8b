"""A kernel's trial at one shape: does each tiling launch, does it agree with fp32, and is it faster than the twin?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from scm.errors import brief
from scm.runtime.hardware import arithmetic, device_seconds, is_alive
from scm.tangent import probing

TOLERANCE = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 0.03}
CHECKED = 4  # samples, from the first to the last; the reference for a whole batch might not fit


@dataclass
class Verdict:
    kernel: str
    shape: str
    tiling: list[int] | None = None  # of the winner; None is the twin
    seconds: float | None = None  # of the best tiling that passed
    twin_seconds: float | None = None
    faults: list[str] = field(default_factory=list)  # of the tilings that did not


class Fatal(Exception):
    """The trial has stopped the GPU."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def judge(name: str, candidates: Mapping[Any, Callable[..., Any]], twin: Callable[..., Any], args: Any) -> Verdict:
    first = probing.tensors(args)[0]
    verdict = Verdict(name, f"{' x '.join(map(str, first.shape))}, {str(first.dtype).removeprefix('torch.')}")
    if not candidates:
        return verdict
    with probing.apart(first.device), arithmetic("fp32", first.device):
        bench = _Bench(twin, probing.randomised(args))
        seconds = {}
        for tiling, launch in candidates.items():
            try:
                problem = bench.fault(launch)
                if not problem:
                    seconds[tiling] = bench.seconds(launch)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # whatever a compiler or a driver raises
                problem = brief(error)
            if problem:
                verdict.faults.append(problem)
                if not is_alive(first.device):
                    raise Fatal(verdict)
        if seconds:
            best = min(seconds, key=seconds.__getitem__)
            verdict.seconds = seconds[best]
            verdict.twin_seconds = _time_reference(bench, twin)
            if verdict.twin_seconds is None or seconds[best] <= verdict.twin_seconds:
                verdict.tiling = list(best)
    return verdict


def _time_reference(bench: "_Bench", twin: Callable[..., Any]) -> float | None:
    """The twin's seconds, or None if it does not fit the memory."""
    try:
        return bench.seconds(twin)
    except torch.OutOfMemoryError:
        return None


class _Bench:
    """Arguments, and what the twin makes of a few of their samples in fp32."""

    def __init__(self, twin: Callable[..., Any], args: Any) -> None:
        self.args = args
        self.leaves = probing.tensors(args)
        first = self.leaves[0]
        self.n = len(first)
        self.tolerance = TOLERANCE[first.dtype]
        self.rows = torch.linspace(0, self.n - 1, min(CHECKED, self.n)).long().to(first.device)
        wide = probing.mapped(self._widened, args)
        outputs = twin(*wide)
        pulls = [pull.to(first.dtype) for pull in probing.pulls_for(outputs)]
        self.expected = probing.results(outputs, probing.tensors(wide), [pull.float() for pull in pulls])
        self.pulls = [self._padded(pull) for pull in pulls]

    def _few(self, x: Tensor) -> Tensor:
        return x[self.rows] if x.ndim > 1 and len(x) == self.n else x

    def _widened(self, x: Tensor) -> Tensor:
        few = self._few(x.detach())
        return few.float().requires_grad_(x.requires_grad) if x.is_floating_point() else few

    def _padded(self, pull: Tensor) -> Tensor:
        """Zero for the other samples, so that they add nothing to the gradient of a shared weight."""
        order = sorted(range(1, pull.ndim), key=pull.stride, reverse=True)
        whole = torch.empty_permuted((self.n, *pull.shape[1:]), (0, *order), dtype=pull.dtype, device=pull.device)
        return whole.zero_().index_copy_(0, self.rows, pull)

    def _results(self, function: Callable[..., Any]) -> list[Tensor]:
        return probing.results(function(*self.args), self.leaves, self.pulls)

    def fault(self, function: Callable[..., Any]) -> str | None:
        return probing.fault([self._few(x) for x in self._results(function)], self.expected, self.tolerance)

    def seconds(self, function: Callable[..., Any]) -> float:
        return device_seconds(lambda: self._results(function), self.leaves[0].device)
