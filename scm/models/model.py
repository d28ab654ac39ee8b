"""A network with all that is needed to use it."""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from scm import trigflow
from scm.conditions.bundle import LABELS, Bundle, Cond, bundled, part_of
from scm.conditions.given import COND, Given
from scm.conditions.guidance import SCALE, Clipped, EmbeddedGuidance, Field, Guided
from scm.conditions.kind import Conditioning
from scm.data import pairing
from scm.data.conds import Conds
from scm.data.vae import VAE
from scm.errors import require
from scm.models import storage
from scm.models.compiled_sampler import CompiledSampler
from scm.models.info import Info
from scm.models.sampler import Job, parse_noise
from scm.pipelines.schedules import make_x0_clipper
from scm.pipelines.text import Prompts, Text
from scm.runtime import processes
from scm.runtime.files import digest, weights_digest
from scm.runtime.hardware import choose_precision, true_fp32
from scm.tangent import kernels
from scm.tangent.jvp import call
from scm.tangent.modules import PairNet

GUIDABLE = (
    "a diffusion model that was trained with data.labels=true and objective.label_dropout above 0"
    " (null_label=True in scm.wrap), or a student of one with objective.name=scd objective.guidance=[LOW,HIGH]"
)


class Model:
    def __init__(self, net: nn.Module, info: Info, vae: VAE | None = None, own: Conditioning | None = None) -> None:
        """`own` are the conditions of a wrapped network, beside those that `info` tells of."""
        self.net = net
        self.info = info
        self.vae = vae
        self.own = own or Conditioning()
        self.examples: Prompts | Conds | None = None  # of the data, which stand in where no prompt or cond is given
        self.compiled_samplers: dict[Hashable, CompiledSampler] | None = None  # by their settings; None is eager
        self.source_config_digest: str | None = None  # of the U-Net's and the scheduler's configs of a wrapped DDPM

    def but(self, **parts: Any) -> Self:
        """A copy with these attributes in place of its own."""
        changed = copy.copy(self)
        vars(changed).update(parts)
        return changed

    @property
    def sd(self) -> float:
        return self.info.form.sigma_data

    @property
    def device(self) -> torch.device:
        return next(self.net.parameters(), torch.empty(0)).device

    @property
    def t_max(self) -> float:
        return self.info.t_max

    @property
    def t_min(self) -> float:
        return self.info.t_min

    @property
    def conditioning(self) -> Conditioning:
        return Conditioning((*self.info.conditioning, *self.own))

    def to(self, device: torch.device | str) -> Self:
        self.net.to(device)
        return self

    def __call__(self, x: Tensor, t: Tensor, cond: Cond = None) -> Tensor:
        """F(x_t / sd, t). `t` has a row for each sample, or one for all."""
        if self.info.second_time and t.ndim < 2:
            t = torch.stack([t, self.info.sampler.gap(t)], dim=-1).reshape(-1, 2)
        if not isinstance(self.net, PairNet):  # ours embed a time that all samples share only once
            t = t.expand(x.shape[0], *t.shape[1:])  # `len` would fix the batch of an export
        return call(self.net, x, t, cond)

    def for_solver(self, solver: str | None) -> "Model":
        """The same network, as the kind of model that has this solver."""
        return self.but(info=self.info.for_solver(solver))

    @property
    def usual_guidance(self) -> float | None:
        """The scale at which a pipeline's diffusion model is sampled, unless another is asked for."""
        guidable = self.info.null_label and self.info.sampler.is_velocity and not self.info.guidance
        family = self.info.family
        return family.guidance if guidable and family and family.uses_cfg else None

    @property
    def usual_solver(self) -> str | None:
        """Euler's steps for a network that was distilled for them, and otherwise the sampler's default."""
        family = self.info.family
        return "ddim" if family and family.is_timestep_distilled and self.info.sampler.is_velocity else None

    def guided(self, scale: float | None) -> Field:
        """F at a guidance scale, with the scheduler's clipping. CFG costs a second call, unless it was distilled."""
        return self.apply_clipping(self._apply_guidance(scale))

    def apply_clipping(self, F: Field) -> Field:
        info = self.info
        options = info.clipping
        if info.lineage and (info.sampler.is_velocity or info.lineage.rank == 0):  # it keeps its pipeline's scheduler
            options = info.lineage.base.schedule.clipping
        return Clipped(F, make_x0_clipper(options), self.sd) if options else F

    def _apply_guidance(self, scale: float | None) -> Field:
        if scale is None:
            return self
        require(math.isfinite(scale), f"guidance must be finite, not {scale}")
        family = self.info.family
        distilled = list(self.info.guidance)
        if family and not family.embeds_guidance:  # diffusers applies no guidance at a scale up to 1
            scale, *distilled = (max(value, 1.0) if family.uses_cfg else 1.0 for value in (scale, *distilled))
        if distilled:
            span = " to ".join(map(str, distilled))
            outside = f"guidance {scale} is outside this model's {span}, which objective.guidance set in its training"
            require(distilled[0] <= scale <= distilled[-1], outside)
            return self
        if family and family.embeds_guidance:
            return EmbeddedGuidance(self, scale)
        if scale == 1:
            return self
        require(self.info.null_label, f"guidance needs {GUIDABLE}")
        return Guided(self, self.conditioning, scale)

    def condition(
        self,
        n: int,
        seed: int,
        label: Any = None,
        cond: Any = None,
        guidance: float | None = None,
        looked_up: bool = False,
    ) -> Bundle:
        """Of `n` samples, on the CPU. `label` is a number, a class's name or `n` of them, and is drawn if None.

        Their text or their data's cond is left out if it is `looked_up` in a `table`.
        """
        given = self._named(cond)
        if self.info.form.cond:
            given.pop(COND, None)
            given |= {} if looked_up else {COND: self._conds(cond, n, seed).rows(slice(None))}
        if label is not None:
            require(LABELS not in given, "give the labels as label= or in cond=, and not both")
            given[LABELS] = label
        if guidance is not None and len(self.info.guidance) == 2:
            given[SCALE] = guidance
        kinds = tuple(kind for kind in self.conditioning if not (looked_up and isinstance(kind, Text | Given)))
        return Conditioning(kinds).chosen(given, n, seed)

    def _named(self, cond: Any) -> dict[str, Any]:
        """What has no name is the data's cond, if the model takes one, and else labels."""
        bare = cond is not None and not isinstance(cond, Mapping)
        return {COND: cond} if bare and self.info.form.cond else bundled(cond)

    def table(
        self, n: int, seed: int, label: Any = None, prompt: Any = None, cond: Any = None, precision: str = "auto"
    ) -> Prompts | Conds | None:
        """The prompts or the conds of `n` samples, which take several in turn. Each is held once."""
        encoder = self.info.encoder
        require(encoder or prompt is None, "this model takes no prompt")
        if self.info.form.cond:
            conds = self._conds(cond, n, seed)
            return conds if label is None and LABELS not in self._named(cond) else replace(conds, labels=None)
        if not encoder or isinstance(prompt, Prompts):
            return prompt
        if prompt is None:
            return self.examples and self.examples.drawn(n, seed)
        return encoder.prompts(prompt, n, self.device, self.precision(precision))

    def _conds(self, cond: Any, n: int, seed: int) -> Conds:
        form = self.info.form
        assert form.cond
        given = self._named(cond).get(COND)
        if given is None:
            require(self.examples, "this model needs a cond: give --cond (cond=)")
            assert isinstance(self.examples, Conds)
            return self.examples.drawn(n, seed)
        rows = pairing.given(given, form.cond)
        require(n % len(rows) == 0, f"{n} samples cannot take {len(rows)} conds in turn: ask for a multiple of that")
        return Conds(rows, np.arange(n) % len(rows), form)

    def times(self, steps: int | None = None) -> list[float]:
        """The time of each network call."""
        steps = self.info.steps if steps is None else steps
        require(1 <= steps <= 10_000, f"steps must be from 1 to 10,000, not {steps}")
        sampler = self.info.sampler
        tuned = self.info.times.get(str(steps))
        if not self.info.lineage:
            return tuned or sampler.times(steps, self.t_max, self.sd, self.t_min, self.info.t_refine)
        schedule = self.info.lineage.base.schedule  # so that stock diffusers can do the same
        if sampler.is_velocity:
            assert self.info.family
            arguments = self.info.family.get_scheduler_arguments(schedule.scheduler.config, self.info.form.shape, steps)
            return schedule.get_solver_times(steps, arguments, self.info.lineage.timestep_spacing)
        return (
            schedule.snapped(tuned) if tuned else schedule.consistency_times(steps if sampler.knows_every_time else 1)
        )

    def precision(self, asked: str = "auto") -> str:
        return choose_precision(self.info.precision if asked == "auto" else asked, self.device)

    def restore(self, x: Tensor) -> Tensor:
        """From the network's scale to the user's data."""
        x = self.info.form.restore(x)
        return self.vae.decode(x) if self.vae else x

    def denoise(
        self, x_t: Tensor, t: Tensor | float, labels: Any = None, guidance: float | None = None, cond: Cond = None
    ) -> Tensor:
        """f(x_t, t), on the network's scale. It has a graph only if `x_t` or `t` asks for a gradient."""
        x = x_t.to(self.device)
        t = torch.as_tensor(t, dtype=x_t.dtype, device=self.device).reshape(-1)
        labelled = labels is not None or LABELS in self._named(cond)
        require(labelled or not self.info.form.classes, "this model needs labels")
        F = self.guided(guidance)
        cond = part_of(self.condition(len(x), 0, labels, cond, guidance), range(len(x)), self.device)
        graph = torch.is_grad_enabled() and (x.requires_grad or t.requires_grad)
        with torch.set_grad_enabled(graph), true_fp32(), kernels.allowed(False):
            return trigflow.denoise(x, F(x / self.sd, t, cond), t, self.sd).to(x_t.device)

    def batches(self, n: int, *args: Any, batch: int | None = None, **options: Any) -> Iterator[Tensor]:
        """`sample`, a batch at a time."""
        return Job(self, n, *args, **options).batches(batch)

    def usual_count(self, cond: Any) -> int:
        """One sample for each cond of the data's kind, or else 64."""
        given = self._named(cond).get(COND)
        return len(pairing.given(given, self.info.form.cond)) if given is not None and self.info.form.cond else 64

    def sample(self, n: int | None = None, steps: int | None = None, seed: int | None = 0, **options: Any) -> Tensor:
        """N x C x H x W in [-1, 1], or float data in its own shape and scale. `Job` has the options."""
        if n is None and options.get("noise") is not None:
            n = parse_noise(options["noise"], self.info.form.shape).shape[1]
        n = self.usual_count(options.get("cond")) if n is None else n
        return torch.cat(list(self.batches(n, steps, seed, **options)))

    def put(self, weights: Mapping[str, Tensor]) -> None:
        """Replace some of its weights."""
        for name, weight in weights.items():
            processes.put(weight, self.net.get_parameter(name).detach())

    def digest(self) -> str:
        """Of its weights."""
        own = weights_digest(self.net.state_dict())
        return digest(own, self.info.lineage.base.digest) if self.info.lineage else own

    def compute_config_digest(self) -> str | None:
        """Of the files beside the weights that a model from diffusers depends on. None for any other model."""
        lineage = self.info.lineage
        return digest(sorted(lineage.base.component_digests.items())) if lineage else self.source_config_digest

    def save(self, folder: Path | str) -> None:
        storage.write(Path(folder), self.net.state_dict(), self.info, self.vae)

    @classmethod
    def open(cls, folder: Path, trust_code: bool | str = False) -> Self:
        return cls(*storage.read(folder, trust_code))
