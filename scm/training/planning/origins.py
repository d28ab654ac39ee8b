"""The models that a run starts from and distils: loading them, and checking that they fit it."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scm.config import recipes
from scm.config.schema import Config, facts, section
from scm.data.dataset import Dataset
from scm.data.form import Form
from scm.errors import require
from scm.models import loading
from scm.models.convert import convert_with_summary
from scm.models.edm_pickle import is_edm_snapshot
from scm.models.info import Info
from scm.models.model import Model
from scm.nets import net_settings
from scm.runtime.console import say
from scm.runtime.files import digest
from scm.runtime.settings import plain
from scm.training.folder import RunFolder


def sources(config: Config) -> dict[str, str]:
    objective = config.objective
    teacher = config.teacher or config.init_from
    require(config.init_from or not config.in_place, "this recipe needs a model to start from: give init_from=PIPELINE")
    require(teacher or not objective.distils, f"objective.name={objective.name} needs a teacher or an init_from")
    require(objective.distils or not config.teacher, f"objective.name={objective.name} has no use for a teacher")
    roles = {"init_from": config.init_from, "teacher": teacher if objective.distils else None}
    return {role: source for role, source in roles.items() if source}


def recipe_among(config: Config) -> str | None:
    found = {source for source in sources(config).values() if recipes.is_recipe(source)}
    require(len(found) < 2, "init_from and teacher are two recipes, and a run trains only one first")
    require(found or not config.pretrain, "pretrain.* needs a recipe as init_from or teacher")
    return next(iter(found), None)


def home(config: Config) -> Path:
    """Of the run that is trained first."""
    return Path(config.pretrain.get("out") or Path(config.out) / "teacher").expanduser()


def select_sources_to_load(config: Config, stored: Mapping[str, Any]) -> dict[str, str]:
    """Those that are models already. `stored` are the settings of a resumed run.

    Such a run has its own weights. It needs its teacher, and `init_from` only to verify the content at a new path.
    """
    before, now = stored.get("init_from"), config.init_from
    needs_start = not stored or (before and now and not RunFolder(config.out).is_same_path(before, now))
    needed = {role: source for role, source in sources(config).items() if role == "teacher" or needs_start}
    return {role: source for role, source in needed.items() if not recipes.is_recipe(source)}


def check_apart(source: str, config: Config) -> None:
    results = [(Path(config.out).expanduser() / name).resolve() for name in ("", "model", "best")]
    own = loading.split(source)[0].resolve() in results
    require(not own, f"{source} is the run's own folder: choose another out=")


def load_models(config: Config, roles: Mapping[str, str]) -> dict[str, Model]:
    """`roles` has the source of each model to load."""
    for path in roles.values():
        check_apart(path, config)
    opened = {path: loading.load(path, "cpu", config.trust_code or config.net.name) for path in set(roles.values())}
    models = {role: opened[source] for role, source in roles.items()}
    for role, model in models.items():
        usable = not model.info.encoder and not (model.info.lineage and role == "init_from")
        require(usable, f"{roles[role]} is a pipeline's own network: train it with the recipe distill or finetune")
    if "init_from" in models and (is_edm_snapshot(roles["init_from"]) or not models["init_from"].info.net):
        models["init_from"], summary = convert_with_summary(models["init_from"])
        say(f"Converted {config.init_from}; {summary}.")
    return models


def adopt_data_settings(
    config: Config, models: dict[str, Model], given: Mapping[str, Any], stored: Mapping[str, Any]
) -> Config:
    """Take `data.vae_range` from the models' VAE, and `data.labels` from a snapshot that requires a value.

    A key that is `given` is kept. A resumed run may have loaded no model, and takes both from its `stored` settings.
    """
    data = config.data
    if data.vae and data.vae_range == "auto":
        ranges = (model.vae.pixel_range for model in models.values() if model.vae)
        data = replace(data, vae_range=next(ranges, stored.get("data.vae_range", "auto")))
    for role, source in sources(config).items():
        if not is_edm_snapshot(source) or "data.labels" in given:
            continue
        if stored:
            data = replace(data, labels=stored["data.labels"])
        elif (classes := models[role].info.form.classes) or role == "teacher":  # an init_from can gain labels
            data = replace(data, labels=bool(classes))
    return replace(config, data=data)


def infos(config: Config, models: dict[str, Model], first: Info | None, record: dict[str, Any]) -> dict[str, Info]:
    found = {role: Info.read(values) for role, values in record.get("origins", {}).items()}
    found |= {role: first for role, source in sources(config).items() if first and recipes.is_recipe(source)}
    found |= {role: model.info for role, model in models.items()}
    return {role: info for role, info in found.items() if role in sources(config)}


def matched(config: Config, data: Dataset, infos: dict[str, Info], begun: Form | None, top: Path) -> Dataset:
    """With the earlier models' classes, and the scale on which they saw float data.

    `begun` is the form of the run that is resumed, which keeps what it began with. `top` is its last stage's folder.
    """
    for role, info in infos.items():
        if config.data.vae and not len(data):  # a dry run has not loaded the VAE
            data = replace(data, form=replace(data.form, vae=info.form.vae))
        form = data.form
        theirs = info.form
        who = f"{role}={sources(config)[role]}"
        hint = " and data.vae_range" if theirs.vae and form.vae else ""
        require(theirs.vae == form.vae or not form.mean, f"{who} was not trained on the latents of this data.vae{hint}")
        require(theirs.shape == form.shape, f"{who} makes samples of shape {theirs.shape}; the data's is {form.shape}")
        require(theirs.pictures == form.pictures, f"{who} and the data are not both images, or both float data")
        require(theirs.sigma_data == form.sigma_data, f"{who} needs data.sigma_data={theirs.sigma_data}")
        ours, wanted = (cond.description if cond else "none" for cond in (form.cond, theirs.cond))
        gains_cond = role == "init_from" and not theirs.cond
        require(gains_cond or ours == wanted, f"the cond of {who} is {wanted}, and the data's {ours} (see data.cond)")
        gains_labels = role == "init_from" and not theirs.classes
        if not gains_labels and not (begun and begun.classes == form.classes):
            data = _apply_class_names(data, info).in_classes(theirs.classes, who)
        data = replace(data, form=data.form.scaled_as(theirs))
    if not begun:
        return data
    then, now = (f"samples of {form.shape} in {len(form.classes)} classes" for form in (begun, data.form))
    advice = f"`scm train {shlex.quote(str(top))}` resumes it with its own settings; or choose another out="
    problem = f"{config.out} holds a run with other settings or data ({then} -> {now})"
    require(then == now and begun.pictures == data.form.pictures, f"{problem}: {advice}")
    return replace(data, form=data.form.scaled_as(begun))


def _apply_class_names(data: Dataset, info: Info) -> Dataset:
    """Give classes that are named as in a pipeline's `id2label` their indices."""
    indices = info.lineage.base.label_indices if info.lineage else {}
    if data.labels is None or not indices.keys() & set(data.form.classes):
        return data
    unknown_names = [name for name in data.form.classes if name not in indices]
    require(not unknown_names, f"the data's classes {unknown_names[:8]} are not in the pipeline's id2label")
    return data.labelled(np.array([indices[name] for name in data.form.classes])[data.labels], info.form.classes)


def adopt(config: Config, form: Form, infos: dict[str, Info], given: Mapping[str, Any]) -> Config:
    """Take the architecture of `init_from`."""
    if teacher := infos.get("teacher"):
        require(teacher.sampler.is_velocity, f"the teacher must be a diffusion model, and is a {teacher.kind} model")
        guided = teacher.null_label or not (config.objective.scales and (form.classes or form.cond))
        if not guided and is_edm_snapshot(sources(config)["teacher"]) and "objective.guidance" not in given:
            say("The teacher was trained without label dropout, so the recipe's objective.guidance is ignored.")
            objective: Any = config.objective
            config = replace(config, objective=replace(objective, guidance=None))
            guided = True
        require(guided, "objective.guidance needs a teacher that was trained with objective.label_dropout")
    if start := infos.get("init_from"):
        ours = plain(config.net)
        free = {key: ours[key] for key in ours.keys() & start.net.keys() if not facts(f"net.{key}").in_weights}
        if "net.checkpointing" in given:  # which a user's network has only where it is given
            free["checkpointing"] = ours["checkpointing"]
        if ours.get("layout") != "ddpm" and "net.damping" not in given:
            free.pop("damping", None)
        for key, value in section(given, "net").items():
            same = key in free or value == "auto" or ours.get(key) == start.net.get(key)
            require(same, f"net.{key}={value} does not fit init_from, which has {start.net.get(key)}")
        config = replace(config, net=net_settings(start.net | free))
    return config


def data_digest(data: Dataset) -> str:
    labels = None if data.labels is None else data.labels.tobytes()
    source = data.images or data
    cond = [data.cond.digest] if data.cond else []
    return digest(
        source.recipe or source.digest, labels, data.form.vae, *data.captions, *cond, *data.get_sample_weights()
    )


def digests(models: dict[str, Model]) -> dict[str, str]:
    hashed = {model: model.digest() for model in set(models.values())}
    result = {role: hashed[model] for role, model in models.items()}
    if "teacher" in models and (config_digest := models["teacher"].compute_config_digest()):
        result["teacher's configuration"] = config_digest
    return result
