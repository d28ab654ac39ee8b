"""From noise to data with a network F(x_t / sd, t): consistency sampling, jumps, DDIM and DPM-Solver++."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from scm import trigflow

Field = Callable[[Tensor, Tensor], Tensor]
T_REFINE = 1.1  # the time of the second call, as the paper has it


def consistency_times(steps: int, t_max: float, t_refine: float = T_REFINE) -> list[float]:
    """`t_max`, then from `t_refine` evenly towards 0."""
    second = min(t_refine, 0.8 * t_max)
    return [t_max] + [second * (1 - i / (steps - 1)) for i in range(steps - 1)]


def solver_times(steps: int, t_max: float, sd: float, t_min: float = 0.0) -> list[float]:
    """The Karras grid of `steps` + 1 levels, without the lowest: a solver's last step goes to 0.

    If that would call the network below `t_min`, the levels move closer, so that the last call is at `t_min`.
    """
    top = sd * math.tan(t_max)
    lowest = trigflow.karras_position(torch.tensor(sd * math.tan(t_min), dtype=torch.float64), top)
    positions = torch.linspace(1, max(1 / steps, float(lowest)), steps, dtype=torch.float64)
    return (trigflow.karras_sigma(positions, top) / sd).atan().tolist()


def consistency(
    F: Field,
    noise: Callable[[int], Tensor],
    times: Sequence[float],
    sd: float,
    start: Tensor | None = None,
    correct: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """Noise and denoise at each time. `noise(i)` is unit normal; `correct` follows each step, for editing."""
    x = start
    for i, time in enumerate(times):
        z = sd * noise(i)
        x_t = z if x is None else math.cos(time) * x + math.sin(time) * z
        t = z.new_full((1,), time)
        x = correct(trigflow.denoise(x_t, F(x_t / sd, t), t, sd))
    assert x is not None
    return x


def jump(F: Field, x: Tensor, times: Sequence[float], sd: float) -> Tensor:
    """From each time straight to the next, and from the last to 0, for an F that takes the gap as its second time."""
    for t, s in pairwise([*times, 0.0]):
        time_and_gap = torch.stack([x.new_full((1,), t), x.new_full((1,), t - s)], dim=1)
        x = math.cos(t - s) * x - math.sin(t - s) * sd * F(x / sd, time_and_gap)
    return x


def solve(F: Field, x: Tensor, times: Sequence[float], sd: float, order: int = 2) -> Tensor:
    """Integrate dx/dt = sd F from `times[0]` to 0: DDIM at order 1, DPM-Solver++ 2M at order 2."""
    previous = None
    for s, t in pairwise([*times, 0.0]):
        dx = sd * F(x / sd, x.new_full((1,), s))
        f = math.cos(s) * x - math.sin(s) * dx
        x = math.cos(s - t) * x - math.sin(s - t) * dx
        if order == 2 and previous and t > 0:
            s_before, f_before = previous
            r = math.log(math.tan(s) / math.tan(s_before)) / math.log(math.tan(s) / math.tan(t))
            x = x + math.sin(s - t) / (2 * r * math.sin(s)) * (f_before - f)
        previous = s, f
    return x


def slerp(a: Tensor, b: Tensor, shares: Tensor) -> Tensor:
    """Points along the arc from one sample of noise to another."""
    arc = torch.cosine_similarity(a.flatten(), b.flatten(), dim=0).clamp(-1, 1).acos().clamp(1e-4, math.pi - 1e-4)
    shares = trigflow.per_sample(shares, a)
    return (((1 - shares) * arc).sin() * a + (shares * arc).sin() * b) / arc.sin()
