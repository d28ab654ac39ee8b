"""Timing contenders in turns, and what the hardware itself can do."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from scm.runtime.hardware import DTYPES, best_device, choose_precision, timed

DEVICE = best_device()
HALF = choose_precision("auto", DEVICE)


@dataclass
class Contender:
    name: str
    run: Callable[[], Any]
    items: int = 1  # images a call
    flops: float = 0  # a call
    seconds: list[float] = field(default_factory=list)
    reported: list[float] | None = None  # the contender's own times, which then replace ours


def clock(run: Callable[[], Any], calls: int = 1) -> float:
    return timed(run, DEVICE, calls).seconds


def peak_memory(run: Callable[[], Any]) -> int:
    """The most bytes of tensors that one call holds, beyond those that were there before it."""
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor([0, *changes]).cumsum(0).max())


def product() -> Contender:
    side = 8192 if DEVICE.type == "cuda" else 2048
    a = torch.randn(side, side, device=DEVICE).to(DTYPES[HALF])
    return Contender("product", lambda: a @ a, flops=2 * side**3)


def race(title: str, contenders: list[Contender], rounds: int, memory: bool = True) -> list[dict[str, Any]]:
    """Warm each contender, then time them in turns. `ratio` is a row's time over the first row's."""
    runners = [*contenders, product()] if any(contender.flops for contender in contenders) else contenders
    calls = []
    for contender in runners:
        warm = clock(contender.run)
        calls.append(max(1, round(0.3 / clock(contender.run))) if warm < 2 or DEVICE.type == "cuda" else 1)
    for _ in range(rounds):
        for contender, count in zip(runners, calls):
            seconds = clock(contender.run, count)
            contender.seconds.append(contender.reported[-1] if contender.reported else seconds)
    rate, rows = runners[-1].flops / statistics.median(runners[-1].seconds), []
    for contender in contenders:
        seconds, first = statistics.median(contender.seconds), contenders[0]
        ratios = [a / contender.items / (b / first.items) for a, b in zip(contender.seconds, first.seconds)]
        rows.append(
            {
                "group": title,
                "name": contender.name,
                "seconds": seconds,
                "spread": (max(contender.seconds) - min(contender.seconds)) / seconds,
                "per_second": contender.items / seconds,
                "ratio": statistics.median(ratios),
                "share_of_product": contender.flops / seconds / rate if contender.flops else None,
                "product_tflops": rate / 1e12 if contender.flops else None,
                "peak_mib": peak_memory(contender.run) / 2**20 if memory else None,
            }
        )
    return rows
