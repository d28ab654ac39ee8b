"""From a recipe to a run that is sure to start: all is loaded, checked and resolved before any training.

read      the stages of the run, and their settings as they were asked for       stages.py
supply    each stage's data, and the models that it starts from and distils      supplies.py, in_place.py
match     the data and the network to those models                               origins.py
resolve   shares and `auto` values, by what a step costs                         resolving.py, cost.py
check     that each key has an effect, a step fits, and a resume is the same     effects.py
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from scm.config.schema import Config, facts, flatten
from scm.data import sources
from scm.data.dataset import Dataset, DataSettings
from scm.data.form import Form
from scm.data.vae import VAE
from scm.evaluation import features
from scm.evaluation.reference_statistics import has_real_samples, read_statistics
from scm.evaluation.references import reference_data
from scm.evaluation.scores import Scorer
from scm.models import loading, storage
from scm.models.info import Info
from scm.models.model import Model
from scm.runtime.settings import plain
from scm.training.planning import cost as costs
from scm.training.planning import effects, in_place, origins, resolving, stages, supplies
from scm.training.planning.stages import Stage
from scm.training.planning.supplies import Loaded, Supplied


@dataclass
class Plan:
    name: str
    config: Config
    info: Info
    cost: costs.Cost
    record: dict[str, Any]  # what `run.json` holds
    data: Dataset
    vae: VAE | None
    first: "Plan | None"  # the run to train before this one
    models: dict[str, Model]  # the `init_from` and the `teacher` that exist already
    idle: effects.Idle
    scorer: Scorer | None = None

    def stages(self, key: str = "steps") -> "dict[str, Plan]":
        """By the key of each one's length, the last stage first."""
        return {key: self} | (self.first.stages(f"pretrain.{key}") if self.first else {})

    def shed(self) -> None:
        """Let go of all that may lie on a GPU, once the plan is kept for its settings alone."""
        self.models.clear()
        self.scorer = self.vae = None
        if self.first:
            self.first.shed()


def make_plan(
    recipe: str,
    overrides: Mapping[str, Any],
    device: torch.device,
    *,
    loaded: Loaded | None = None,
    excused: Collection[str] = (),
) -> Plan:
    """`recipe` may be a run's folder. `loaded` stands in for the data, and `excused` keys need have no effect."""
    chain = stages.read(recipe, overrides, excused)
    judges = []
    for stage in chain:
        with stage.blamed():
            if stage.config.in_place:  # whose data may take hours to encode
                _check_keys(in_place.supplied(stage, device, dry=True), device)
            judges.append(supplies.feature_network(stage.config.eval, device))
    plans = _plans(chain, lambda settings: loaded or supplies.data(settings, device), device, measured_on=device)
    for stage, plan, judge in reversed(list(zip(chain, plans, judges))):
        with stage.blamed():
            resolving.check_memory(plan.config, plan.cost, device)
            plan.scorer = scorer_of(plan, device, judge) if plan.config.eval.every else None
            stage.folder.check_same(plan.config, plan.record, plan.idle, stage.top)
    return plans[0]


def dry_plan(recipe: str, overrides: Mapping[str, Any], device: torch.device) -> Plan:
    """To look at, and not to run: it downloads no data, allocates no network, and need not fit this machine."""
    chain = stages.read(recipe, overrides, excused=(), anew=True)
    return _plans(chain, lambda settings: supplies.data_at_hand(settings, device), device, torch.device("meta"))[0]


def _plans(
    chain: list[Stage], load: Callable[[DataSettings], Loaded], device: torch.device, measured_on: torch.device
) -> list[Plan]:
    """One for each stage. A stage depends on the one that is trained before it, so they are settled in that order."""
    load = cache(load)
    supplied = []
    for stage in chain:
        with stage.blamed():
            if stage.config.in_place:
                supplied.append(in_place.supplied(stage, device, dry=measured_on.type == "meta"))
            else:
                models = origins.load_models(stage.config, origins.select_sources_to_load(stage.config, stage.stored))
                config = origins.adopt_data_settings(stage.config, models, stage.request.own, stage.stored)
                supplied.append(Supplied(replace(stage, config=config), models, load(config.data)))
    plans: list[Plan] = []
    for given in reversed(supplied):
        with given.stage.blamed():
            plans.insert(0, _settled(given, plans[0] if plans else None, device, measured_on))
    return plans


def _check_keys(dry: Supplied, device: torch.device) -> None:
    """As far as a pipeline's settings alone can tell."""
    stage, _, (data, _), infos, lineage = dry
    assert infos
    config, _ = resolving.resolved(stage.config, data, infos, stage.stored, device, lineage)
    effects.check(stage, config, effects.idle(config, data.form, device))


def _settled(given: Supplied, first: Plan | None, device: torch.device, measured_on: torch.device) -> Plan:
    stage, models, (found, vae), infos, lineage = given
    infos = infos or origins.infos(stage.config, models, first.info if first else None, stage.earlier)
    data = origins.matched(stage.config, found, infos, _begun_form(stage), stage.top)
    adopted = origins.adopt(stage.config, data.form, infos, stage.request.insisted)
    adopted, data = resolving.held_out(adopted, data, stage.stored)

    config, info = resolving.resolved(adopted, data, infos, stage.stored, device, lineage)
    idle = effects.idle(config, data.form, measured_on)
    effects.check(stage, config, idle)
    config, cost = resolving.measured(config, info, device, measured_on)
    config = resolving.fitted_to_device(config, cost, stage.stored, device)

    record = _record(stage, config, found, models, infos)
    return Plan(stage.request.name, config, info, cost, record, data, vae, first, models, idle)


def _begun_form(stage: Stage) -> Form | None:
    model = stage.folder.model
    return storage.read_info(model).form if stage.stored and (model / "config.json").exists() else None


def scorer_of(plan: Plan, device: torch.device, network: features.Features | None = None) -> Scorer:
    """What the run scores itself with."""
    settings = plan.config.eval
    features.check(settings.features, plan.info.form)
    model = Model(torch.nn.Identity(), plan.info, plan.vae)
    model.guided(settings.guidance)  # which refuses a scale that it will not have
    statistics = read_statistics(settings.data)
    has_samples = settings.data and has_real_samples(statistics)
    reference = reference_data(model, settings.data) if has_samples else plan.data
    network = network or features.load(settings.features, settings.weights, device)
    return Scorer(reference, network, settings.metrics, device, settings.reference_count, statistics)


def _record(
    stage: Stage, config: Config, data: Dataset, models: dict[str, Model], infos: dict[str, Info]
) -> dict[str, Any]:
    """What `run.json` holds beside the settings. Whether a name was a Hub id is known only while the run begins."""

    def place(source: str | None) -> str | None:
        return source if not source or source in sources.NAMES else str(Path(source).expanduser().resolve())

    earlier = stage.earlier
    named = [value for key, value in stage.request.values.items() if facts(key).path and isinstance(value, str)]
    public = [name for name in named if loading.is_hub_id(name) and not Path(name).exists()]
    return {
        "recipe": stage.request.name,
        "horizon": config.steps,  # of which the shares were taken
        "saved": earlier.get("saved") if earlier else 0,  # the step of `model/`
        "digests": earlier.get("digests", {}) | {"data": origins.data_digest(data)} | origins.digests(models),
        "revised": (data.images or data).revised,
        "differs_from_format_2": (data.images or data).differs_from_format_2,
        "data": place(config.data.source),
        "sample_count": len(data),
        "sample_digest": (data.images or data).digest,  # as a score's protocol states it
        "cond": None if config.data.cond == "auto" else place(config.data.cond),
        "reference": place(config.eval.data),
        "cwd": os.getcwd(),
        "public": earlier.get("public", []) if earlier else public,
        "origins": {role: plain(info) for role, info in infos.items()},
        "relative": _relative(stage.config, config),
        "scored": bool(config.eval.every),
    }


def _relative(asked: Config, resolved: Config) -> dict[str, Any]:
    """The shares, and the `auto` values that a resume may choose anew, as they were given."""
    before = flatten(plain(asked))
    after = flatten(plain(resolved))
    keys = [key for key in before if not key.startswith(("net.", "time.", "pretrain."))]
    shares = {key: before[key] for key in keys if isinstance(before[key], float) and isinstance(after[key], int)}
    return shares | {key: "auto" for key in keys if before[key] == "auto" and facts(key).free}
