"""Drawing samples from a model: their noise, their batches, and the fast paths that a job repays."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from scm import trigflow
from scm.conditions.bundle import LABELS, Bundle, part_of
from scm.conditions.guidance import Field
from scm.data.conds import Conds
from scm.data.limits import MAX_SAMPLE_COUNT
from scm.errors import require
from scm.models.compiled_sampler import CompiledSampler
from scm.nets.dit import DiT
from scm.nets.levels import LevelNet
from scm.pipelines.text import Prompts
from scm.runtime import processes
from scm.runtime.hardware import arithmetic
from scm.runtime.randomness import indexed_noise, send
from scm.sampling.procedures import slerp
from scm.tangent import blocks, kernels

if TYPE_CHECKING:
    from scm.models.model import Model

# The work from which sampling repays a fast path's start, as weights times pixels times network calls.
REPAYS_KERNELS = 1e15
REPAYS_COMPILING = {"cuda": 3e16, "cpu": 1e15}


def noise(model: "Model", seed: int, rows: range, step: int) -> Tensor:
    return send(indexed_noise(("sample", seed, step), rows, model.info.form.shape), model.device)


def chunks(model: "Model", n: int, batch: int | None = None) -> list[range]:
    require(batch is None or batch >= 1, "the batch must be at least 1")
    if batch is None:
        pixels = 2**15 if model.device.type == "cpu" else 2**19  # at once: a CPU is fastest within its cache
        if isinstance(model.net, LevelNet):  # to which a patch is one pixel
            pixels *= model.net.patch**2
        if model.vae:
            pixels //= 8
        shape = model.info.form.shape
        batch = max(1, pixels // math.prod(shape[1:] if len(shape) == 4 else shape[-2:]))
    return [range(first, min(n, first + batch)) for first in range(0, n, batch)]


class Job:
    """`n` samples, of which a call makes some rows. Sample i depends on `seed` and i alone.

    `interpolate` is a second seed: the samples then walk from the first sample of `seed` to its first.
    With a `generator`, the seed is drawn from it, and with `seed=None` from PyTorch's global generator.
    `noise` replaces the seed's unit normal noise: n x shape for the first step, or steps x n x shape for all.
    """

    def __init__(
        self,
        model: "Model",
        n: int,
        steps: int | None = None,
        seed: int | None = 0,
        *,
        generator: torch.Generator | None = None,
        noise: Any = None,
        label: Any = None,
        prompt: Any = None,
        cond: Any = None,
        guidance: float | None = None,
        solver: str | None = None,
        times: Sequence[float] | None = None,
        precision: str = "auto",
        interpolate: int | None = None,
    ) -> None:
        require(n >= 1, "the number of samples must be at least 1")
        require(n <= MAX_SAMPLE_COUNT, f"n must be at most {MAX_SAMPLE_COUNT:,}, not {n}")
        model = model.for_solver(solver)
        self.model = model
        self.n = n
        self.seed = seed = _resolve_seed(seed, generator)
        self.solver = solver or model.usual_solver
        self.interpolate = interpolate
        self.times = _checked_times(model, steps, times)
        self.noise = [] if noise is None else list(parse_noise(noise, model.info.form.shape))
        if self.noise:
            require(interpolate is None, "noise= and interpolate= cannot be combined")
            step_count, sample_count = len(self.noise), len(self.noise[0])
            require(sample_count == n, f"noise= has {sample_count} samples, but n={n}")
            expected = f"expected 1 or {len(self.times)}, the number of sampling steps"
            require(step_count in (1, len(self.times)), f"noise= has {step_count} steps; {expected}")
        self.precision = model.precision(precision)
        family = model.info.family
        is_ignored = family and not (family.uses_cfg or family.embeds_guidance) and (guidance or 0) > 1
        require(not is_ignored, f"guidance={guidance} has no effect: this network has no guidance input")
        self.guidance = model.usual_guidance if guidance is None else guidance
        self.F = model.guided(self.guidance)
        self.table = model.table(n, seed, label, prompt, cond, precision)
        self.cond = model.condition(n, seed, label, cond, guidance, looked_up=bool(self.table))
        if interpolate is not None:
            self.table = self.table and replace(self.table, index=self.table.index[:1].repeat(n))
            self.cond = {name: values[:1].expand_as(values) for name, values in self.cond.items()}

    @cached_property
    def work(self) -> int:
        """Parameters x pixels x network calls."""
        parameter_count = sum(parameter.numel() for parameter in self.model.net.parameters())
        return parameter_count * math.prod(self.model.info.form.shape[1:]) * self.n * len(self.times)

    @torch.no_grad()
    def __call__(self, rows: range) -> Tensor:
        model = self.model
        device = model.device
        cond = part_of(self.cond, rows, device)
        if self.table:
            cond |= self.table.bundle(rows, device)
        run = self._run_default if model.compiled_samplers is None else self._run_compiled
        with arithmetic(self.precision, device):
            return model.restore(run(rows, cond, device))

    def _run_default(self, rows: range, cond: Bundle, device: torch.device) -> Tensor:
        """With Triton kernels and compiled blocks only if the job is long enough to amortize their start."""
        model = self.model
        work = self.work if rows.stop < self.n else 0  # the last batch may be smaller, and is not worth new trials
        compiles = (
            work and work >= REPAYS_COMPILING.get(device.type, math.inf) and isinstance(model.net, LevelNet | DiT)
        )
        with kernels.allowed(work >= REPAYS_KERNELS), blocks.compiled(model.net) if compiles else nullcontext():
            return model.info.sampler.run(
                lambda x, t: self.F(x, t, cond), partial(self._noise, rows, device), self.times, model.sd, self.solver
            )

    def _run_compiled(self, rows: range, cond: Bundle, device: torch.device) -> Tensor:
        model = self.model
        sampler, times, sd, solver = model.info.sampler, self.times, model.sd, self.solver
        noise = torch.stack([self._noise(rows, device, step) for step in range(sampler.count_noise_draws(len(times)))])

        def run_loop(F: Field, noise: Tensor, cond: Bundle) -> Tensor:
            return sampler.run(lambda x, t: F(x, t, cond), noise.__getitem__, times, sd, solver)

        cache = model.compiled_samplers
        assert cache is not None
        guidance = None if self.F is model else self.guidance
        shapes = noise.shape, *((name, values.shape) for name, values in cond.items())
        key = model.net, model.net.training, sampler, tuple(times), solver, guidance, self.precision, shapes
        with kernels.allowed(False):  # the compiler fuses the norm itself
            if key not in cache or cache[key].is_stale():
                cache[key] = CompiledSampler(run_loop, len(times), self.F, model.net, noise, cond)
            return cache[key].run(noise, cond)

    def batches(self, batch: int | None = None) -> Iterator[Tensor]:
        """All its samples, on the CPU. Several processes share the work, and each gets every batch."""
        return processes.share_out(lambda rows: self(rows).cpu(), chunks(self.model, self.n, batch))

    def labels(self) -> np.ndarray | None:
        """Each sample's place among the model's classes."""
        if isinstance(self.table, Conds) and self.table.labels is not None:
            return self.table.labels[self.table.index]
        return self.cond[LABELS].numpy() if LABELS in self.cond else None

    def prompts(self) -> list[str]:
        return self.table.written() if isinstance(self.table, Prompts) else []

    def _noise(self, rows: range, device: torch.device, step: int) -> Tensor:
        if step < len(self.noise):
            return send(self.noise[step][rows.start : rows.stop], device)
        if self.interpolate is None:
            return noise(self.model, self.seed, rows, step)
        a, b = (noise(self.model, end, range(1), step) for end in (self.seed, self.interpolate))
        return slerp(a, b, torch.arange(rows.start, rows.stop, device=a.device) / max(1, self.n - 1))


def parse_noise(noise: Any, shape: tuple[int, ...]) -> Tensor:
    """The argument `noise=` as steps x n x `shape`, in fp32."""
    noise = torch.as_tensor(noise).detach().float()
    sample = " x ".join(map(str, shape))
    is_valid = noise.shape[-len(shape) :] == shape and noise.ndim - len(shape) in (1, 2) and noise.numel()
    require(is_valid, f"noise= must be n x {sample} or steps x n x {sample}, not {tuple(noise.shape)}")
    return noise.reshape(-1, noise.shape[-len(shape) - 1], *shape).contiguous()


def _resolve_seed(seed: int | None, generator: torch.Generator | None) -> int:
    if generator is None and seed is not None:
        return seed
    require(not seed, f"give seed={seed} or generator=, not both")
    drawn = torch.randint(2**62, (), generator=generator, device=generator.device if generator else "cpu")
    return processes.gather(int(drawn))[0]


def _checked_times(model: "Model", steps: int | None, given: Sequence[float] | None) -> list[float]:
    require(given is None or steps in (None, len(given)), f"steps={steps} does not fit the times {given}")
    times = model.times(steps) if given is None else list(map(float, given))
    falling = all(a > b for a, b in pairwise([trigflow.LATEST + 1e-6, *times, 0]))
    require(times and falling, "times must fall, from at most pi/2 to above 0")
    return [min(time, math.pi / 2 - 1e-6) for time in times]  # past pi/2, a tangent is negative
