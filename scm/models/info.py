"""All that is known of a model beside its weights. A model's `config.json` holds it."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from scm import trigflow
from scm.conditions.guidance import Scale
from scm.conditions.kind import Conditioning, Kind
from scm.conditions.labels import Labels
from scm.data import conds
from scm.data.form import Form
from scm.errors import require, unknown
from scm.nets.embedding import Signature
from scm.pipelines.base import Lineage
from scm.pipelines.family import Family
from scm.pipelines.text import Encoder
from scm.runtime.settings import parse
from scm.sampling.procedures import T_REFINE
from scm.sampling.samplers import SAMPLERS, Sampler


@dataclass(frozen=True)
class Info:
    kind: str  # a key of `SAMPLERS`
    form: Form
    net: dict[str, Any] = field(default_factory=dict)  # empty for a wrapped foreign model
    steps: int = 2  # of sampling, by default
    t_max: float = trigflow.max_time()
    t_min: float = 0.0  # below which it has hardly trained, so that a solver makes no call there
    t_refine: float = T_REFINE  # of a consistency model's second call
    times: dict[str, Any] = field(default_factory=dict)  # tuned ones, by their number
    guidance: tuple[float, ...] = ()  # the scale, or the range of scales, that was distilled
    null_label: bool = False  # whether it learned to do without its condition, as guidance needs
    second_time: bool = False
    other_kinds: tuple[str, ...] = ()  # that it can also be sampled as
    precision: str = "auto"  # `fp32` if it was trained so, and is then sampled so
    source: str | None = None  # the training data, if that has a built-in name
    held_out: int = 0  # how many different samples of the data it has not seen
    sample_digest: str | None = None  # of the training samples, before any VAE
    credit: dict[str, str] = field(
        default_factory=dict
    )  # the `base_model` that it comes from, and that one's `license`
    caption: str | None = None  # of each sample of the data that has none of its own
    clipping: dict[str, float] = field(
        default_factory=dict
    )  # of x0, in the scheduler of the DDPM that it was read from
    lineage: Lineage | None = None  # if the network is a pipeline's own

    @property
    def sampler(self) -> Sampler:
        return SAMPLERS[self.kind]

    def for_solver(self, solver: str | None) -> Self:
        """As the kind of model that has this solver."""
        if solver is None or solver in self.sampler.solvers:
            return self
        owners = {name: kind for kind, sampler in SAMPLERS.items() for name in sampler.solvers}
        if solver not in owners:
            raise unknown("solver", str(solver), owners)
        kind = owners[solver]
        key = "between" if SAMPLERS[kind].needs_second_time else "anchor"
        needs = f"a {kind} model, or one that was trained with objective.{key}"
        require(kind in self.other_kinds, f"the solver {solver} is for {needs}")
        return replace(self, kind=kind, steps=SAMPLERS[kind].steps, times={})

    @cached_property
    def family(self) -> Family | None:
        """The adapter of its pipeline, if it has one."""
        return self.lineage.base.family(self.net.get("tokens"), self.net.get("guidance")) if self.lineage else None

    @cached_property
    def encoder(self) -> Encoder | None:
        """Of its prompts, if it takes any."""
        family = self.family
        return Encoder(self.lineage.base, family) if self.lineage and family and family.text() else None

    @property
    def conditioning(self) -> Conditioning:
        kinds: list[Kind] = [*self.encoder.kinds()] if self.encoder else []
        if self.form.classes:
            aliases = self.lineage.base.label_indices if self.lineage else {}
            kinds.append(Labels(self.form.classes, self.form.shares, aliases))
        if self.form.cond:
            kinds.append(conds.kind_of(self.form))
        if len(self.guidance) == 2:
            kinds.append(Scale(*self.guidance))
        return Conditioning(tuple(kinds))

    @property
    def signature(self) -> Signature:
        form = self.form
        return Signature(form.shape, self.conditioning, form.sigma_data, self.second_time, self.lineage, form.sequences)

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        cond = values["form"].get("cond")
        form = values["form"] | {"cond": cond and parse(Form, cond, "form.cond.")}
        values = values | {"form": parse(Form, form, "form.")}
        if values.get("lineage"):
            values["lineage"] = parse(Lineage, values["lineage"], "lineage.")
        if (values["kind"], values.get("steps")) == ("consistency", 1):  # as format 1 wrote this kind
            values["kind"] = "one-step"
        if values["kind"] not in SAMPLERS:
            raise unknown("kind of model", str(values["kind"]), SAMPLERS)
        return parse(cls, values)
