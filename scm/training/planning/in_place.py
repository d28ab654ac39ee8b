"""A run whose student is a pipeline's own network. The pipeline settles its data's form, and some of its keys."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from scm.config import recipes
from scm.config.schema import Config, flatten
from scm.data import captions, sources
from scm.data.dataset import Dataset, DataSettings
from scm.errors import require
from scm.models import base_location, loading, making, storage
from scm.models.info import Info
from scm.models.model import Model
from scm.nets.pipeline import PipelineSettings
from scm.pipelines.base import Lineage
from scm.pipelines.family import Family
from scm.runtime.settings import plain
from scm.training.planning import origins, resolving, supplies
from scm.training.planning.stages import Stage
from scm.training.planning.supplies import Supplied

WHOLE_RATE = 1e-5
LORA_RATE = 1e-4
RETUNING = 0.1  # of a run, in which a network that predicted eps learns to predict v
LEAD = 0.5  # in t, for a flow. From a prediction of eps, so long a step magnifies its error.
FEWEST_MADE = 1024  # samples, from a file of prompts
VIDEO_DATA = "an array of latents, N x {} x frames x height x width"


def supplied(stage: Stage, device: torch.device, dry: bool) -> Supplied:
    """A dry run reads the pipeline's settings alone."""
    config = stage.config
    require(not any(map(recipes.is_recipe, origins.sources(config).values())), "a pipeline has no first stage")
    precision = resolving.precision(config, stage.stored, device)
    described = _describe_sources(stage, precision if config.lora.rank else "fp32")
    start = _read_recorded_start(stage, described) if stage.stored else described["init_from"]
    infos = described | {"init_from": start}
    kinds = {(info.lineage.source, info.net.get("tokens")) for info in infos.values() if info.lineage}
    require(len(kinds) == 1, "init_from and teacher must come from the same pipeline, with the same net.tokens")
    config = _adapted(origins.adopt(config, start.form, infos, stage.request.insisted), start, stage.request.own)
    assert start.lineage and isinstance(config.net, PipelineSettings)
    shape = config.net.family(start.lineage).shape(config.data.size)
    if len(shape) == 4 and config.data.source:
        _check_video_source(config.data.source, shape[0])
    lineage = _lineage(config, start, precision)
    if dry:
        data, vae, models = Dataset(torch.empty(0).numpy(), None, replace(start.form, shape=shape), ""), None, {}
    else:
        if not captions.is_prompt_file(config.data.source) and config.data.source not in sources.NAMES:
            sources.locate(config.data.source)
        if stage.stored:
            lineage.check_unchanged()
        lineage = lineage.record_digests()
        models = _load_models(stage, described)
        vae = next(iter(models.values())).vae if models else storage.vae_of(start)
        data = _data(config, start, models, vae, shape, device, precision, bool(stage.stored))
    form = replace(start.form, shape=data.form.shape, vae=data.form.vae)
    infos = {role: replace(info, form=form) for role, info in infos.items()}
    recorded = replace(start.lineage, digest=lineage.digest, component_digests=lineage.component_digests)
    infos["init_from"] = replace(infos["init_from"], lineage=recorded)
    return Supplied(replace(stage, config=config), models, (data, vae), infos, lineage)


def _describe_sources(stage: Stage, precision: Any) -> dict[str, Info]:
    """By role, for the models that will be loaded. A resumed run keeps its Hub revision and its `net.tokens`."""
    config = stage.config
    assert isinstance(config.net, PipelineSettings)
    infos = {}
    for role, source in origins.select_sources_to_load(config, stage.stored).items():
        origins.check_apart(source, config)
        is_gone = stage.stored and not loading.is_local(source) and source not in stage.earlier["public"]
        key = role if getattr(config, role) else "init_from"
        require(not is_gone, f"{key}={source} does not exist: if it has moved, resume with {key}=PATH")
        info = loading.describe_in_place(source, config.net, precision)
        if stage.stored and role in stage.earlier["origins"]:
            recorded = Info.read(stage.earlier["origins"][role])
            assert info.lineage and recorded.lineage
            lineage = info.lineage
            if lineage.source == recorded.lineage.source:
                lineage = replace(lineage, revision=recorded.lineage.revision)
            info = replace(info, net=info.net | {"tokens": recorded.net["tokens"]}, lineage=lineage)
        infos[role] = info
    return infos


def _read_recorded_start(stage: Stage, described: dict[str, Info]) -> Info:
    """The model that a resumed run began with, on its pipeline's current path."""
    start = Info.read(stage.earlier["origins"]["init_from"])
    assert start.lineage
    if given := next((info.lineage for info in described.values()), None):
        return replace(start, lineage=replace(start.lineage, source=given.source, revision=given.revision))
    return replace(start, lineage=base_location.find_base(start.lineage, [], stage.folder.path))


def _load_models(stage: Stage, infos: dict[str, Info]) -> dict[str, Model]:
    sources_by_role = origins.select_sources_to_load(stage.config, stage.stored)
    by_source = {source: infos[role] for role, source in sources_by_role.items()}
    opened = {source: loading.open_in_place(source, info) for source, info in by_source.items()}
    return {role: opened[source] for role, source in sources_by_role.items()}


def _adapted(config: Config, start: Info, own: dict[str, Any]) -> Config:
    """`own` are the user's keys, of which none is overruled in silence."""
    assert start.lineage and isinstance(config.net, PipelineSettings)
    family = config.net.family(start.lineage)
    name = family.pipeline
    require(not config.fit, "fit=true sizes our own U-Net, and a pipeline's network has its size")
    require(not config.net.guidance or family.embeds_guidance, f"net.guidance has no effect on this {name}")
    require(
        not config.net.tokens or "max_sequence_length" in family.defaults(), f"net.tokens has no effect on a {name}"
    )
    has_guidance = family.uses_cfg or family.embeds_guidance or "objective.guidance" not in own
    problem = f"objective.guidance has no effect on this {name}, which has no guidance input"
    require(has_guidance or max(config.objective.scales, default=1) <= 1, problem)
    rate = LORA_RATE if config.lora.rank else WHOLE_RATE
    objective = config.objective
    if getattr(objective, "guidance", None) == "auto":
        guides = family.guidance > 1 and family.uses_cfg
        objective = replace(objective, guidance=(family.guidance,) if guides else None)  # type: ignore[call-arg]
    if getattr(objective, "lead", None) == "auto":
        guided = max(objective.scales, default=1) > 1 or (objective.distils and family.embeds_guidance)
        objective = replace(objective, lead=LEAD if guided and family.flow else 0.0)  # type: ignore[call-arg]
    if getattr(objective, "retune", None) == "auto":
        retunes = start.lineage.prediction in ("eps", "x0")
        objective = replace(objective, retune=RETUNING if retunes else 0)  # type: ignore[call-arg]
    require(len(objective.scales) < 2, f"a {name} has no input for a range of guidance: give one scale")
    require(not objective.second_time, f"a {name} takes one time, and so no objective.anchor or objective.between")
    data = _data_settings(config.data, family, start)
    adapted = replace(config, lr=rate if config.lr == "auto" else config.lr, objective=objective, data=data)
    for key, value in flatten(plain(data), "data.").items():
        kept = key == "data.size" or key not in own or own[key] == value or plain(config.data)[key[5:]] == value
        require(kept, f"{key}={own.get(key)} does not fit a {name}, which needs {value}: leave it out")
    return adapted


def _data_settings(asked: DataSettings, family: Family, start: Info) -> DataSettings:
    form = start.form
    size = asked.size
    if len(form.shape) == 3 and not size and form.shape[1] == form.shape[2]:
        size = form.shape[1] * family.factor
    unit = family.factor * family.patch
    require(not size or size % unit == 0, f"data.size must be a multiple of {unit} for this {family.pipeline}")
    sized = "height" in family.defaults() or family.shape(size) == family.shape(None)
    require(sized, f"a {family.pipeline} makes only its own size, {family.shape(None)[1] * family.factor}")
    channels: Any = None if len(form.shape) != 3 else 3 if form.mean else form.shape[0]
    conditions: dict[str, Any] = {"labels": bool(family.classes), "captions": bool(family.text()), "cond": None}
    scale: dict[str, Any] = {"sigma_data": form.sigma_data, "vae": None, "mean": (), "std": ()}
    return replace(asked, size=size, channels=channels, **conditions, **scale)


def _check_video_source(source: str, channel_count: int) -> None:
    is_valid = captions.is_prompt_file(source) or Path(source).suffix.lower() in (".npy", ".npz")
    problem = f"this pipeline trains on {VIDEO_DATA.format(channel_count)}, and data.source={source} is none"
    require(is_valid, f"{problem}: give those as an .npz with their captions, or a .txt of prompts to distill")


def _lineage(config: Config, start: Info, precision: Any) -> Lineage:
    theirs = start.lineage
    assert theirs
    rank = config.lora.rank
    advice = f"give lora.rank={theirs.rank}, or export it and start from that pipeline"
    require(not (rank and theirs.rank) or rank == theirs.rank, f"init_from is a LoRA of another rank: {advice}")
    retunes = getattr(config.objective, "retune", 0) and theirs.prediction != "flow"
    return replace(
        theirs,
        prediction="v" if retunes else theirs.prediction,
        rank=rank,
        precision=precision if rank else "fp32",
        tuned=bool(rank) and (theirs.rank is None or theirs.tuned),
        timestep_spacing="trailing" if config.objective.distils else theirs.timestep_spacing,  # to start at pure noise
    )


def _data(
    config: Config,
    start: Info,
    models: dict[str, Model],
    vae: Any,
    shape: tuple[int, ...],
    device: torch.device,
    precision: str,
    is_resume: bool,
) -> Dataset:
    settings = config.data
    encoder = start.encoder
    if captions.is_prompt_file(settings.source):
        require(encoder, f"{settings.source} holds prompts, and this pipeline takes none")
        problem = "a file of prompts is for an objective that distils, whose teacher makes the data: give pictures"
        require("teacher" in models, problem)
        texts = captions.prompts(sources.locate(settings.source))
        count = settings.count or max(len(texts), FEWEST_MADE)
        (scale,) = config.objective.scales or (1.0 if encoder and encoder.family.uses_cfg else None,)
        found = making.samples(models["teacher"].to(device), texts, count, shape, scale, precision)
        models["teacher"].to("cpu")  # a plan goes by the device's free memory
    else:
        found = sources.load(settings, allow_unmatched_rows=is_resume)
    fits = found.form.pictures if len(shape) == 3 else len(found.form.shape) == 4 and found.form.shape[0] == shape[0]
    needs = "pictures" if len(shape) == 3 else VIDEO_DATA.format(shape[0])
    require(fits, f"this pipeline needs {needs}, and {settings.source} has samples of shape {found.form.shape}")
    return supplies.encoded(found, settings, vae, encoder, device, precision)
