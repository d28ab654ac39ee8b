"""A diffusers pipeline as a model. Only its settings and tensors are read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from scm.data.form import Form
from scm.errors import explained, optional, require
from scm.models import storage
from scm.models.foreign import wrap
from scm.models.info import Info
from scm.models.model import Model
from scm.nets import PipelineSettings, net_settings
from scm.pipelines.base import INDEX, Base, Lineage
from scm.pipelines.digests import compute_config_digest
from scm.pipelines.schedules import FEW_STEPS, SD, Steps
from scm.runtime import pretrained
from scm.runtime.randomness import forked
from scm.runtime.settings import plain
from scm.sampling.samplers import SAMPLERS

OTHERS = "In Python, scm.wrap makes a teacher of any diffusion network that you have loaded"


def is_pipeline(folder: Path) -> bool:
    """Or a part of one."""
    signs = "model_index.json", "scheduler_config.json", "scheduler", f"{pretrained.STEM}*"
    return any(any(folder.glob(sign)) for sign in signs)


def is_plain_ddpm(folder: Path) -> bool:
    """Such a one, or a part of one, can teach our own networks, or be converted to one."""
    if not (folder / INDEX).exists():
        return True
    if not any((folder / part / "config.json").exists() for part in ("unet", "")):
        return False
    with explained(f"cannot read the diffusers pipeline in {folder}"):
        config = pretrained.settings(folder, "unet")
        schedule = pretrained.settings(folder, "scheduler", "scheduler_config.json")
    return config.get("_class_name") == "UNet2DModel" and schedule.get("_class_name") != FEW_STEPS


def described(source: str, revision: str | None, settings: PipelineSettings, precision: Any) -> Info:
    """A pipeline, as a model of its own network, from its settings alone. The VAE's hash is not yet known."""
    base = Base.of(source, revision)
    schedule = base.schedule
    lineage = Lineage(source, revision, prediction=schedule.prediction, precision=precision)
    family = settings.family(lineage)
    form = Form(family.shape(None), SD, tuple(map(str, range(family.classes))))
    if len(form.shape) == 4:  # a video's latents, as the network sees them
        form = replace(form, mean=(0.0,), std=(SD,))
    elif "vae" in base.parts:
        mean, std = base.latent_scale
        form = replace(form, mean=mean, std=std, vae="")
    kind = "consistency" if schedule.few_steps else "diffusion"
    steps = get_default_steps(kind, base)
    settings = replace(settings, tokens=settings.tokens or family.recommended_tokens)
    guidable = bool(family.classes or family.text()) and not schedule.few_steps
    return Info(kind, form, plain(settings), steps, schedule.t_max, null_label=guidable, lineage=lineage)


def get_default_steps(kind: str, base: Base) -> int:
    is_distilled = kind == "consistency" or (SAMPLERS[kind].is_velocity and base.family().is_timestep_distilled)
    return base.kind.steps if is_distilled else SAMPLERS[kind].steps


def open_described(info: Info) -> Model:
    vae = storage.vae_of(info)
    info = replace(info, form=replace(info.form, vae=vae.digest if vae else None))
    return Model(net_settings(info.net).build(info.signature).eval(), info, vae)


def open_ddpm(folder: Path) -> Model:
    diffusers = optional("diffusers", "diffusers")
    with explained(f"cannot read the diffusers pipeline in {folder}", AttributeError), forked(torch.device("cpu")):
        config = pretrained.settings(folder, "transformer" if (folder / "transformer").is_dir() else "unet")
        kind = config.get("_class_name")
        require(kind == "UNet2DModel", f"{folder} holds a {kind}, and no {INDEX}: give a whole pipeline. {OTHERS}")
        schedule = pretrained.settings(folder, "scheduler", "scheduler_config.json")
        require(not (folder / "vqvae").exists(), f"{folder} makes latents for a vqvae, which scm cannot decode")
        steps = Steps(getattr(diffusers, schedule.get("_class_name", "DDPMScheduler")).from_config(schedule))
        whole_steps = config.get("time_embedding_type") == "learned"
        require(not whole_steps, "time_embedding_type=learned has no values between its steps")
        unet = pretrained.load(diffusers.UNet2DModel, folder / pretrained.place(folder, "unet"))
        size = unet.config.sample_size
        require(size, f"the U-Net in {folder} does not state its sample_size")
        model = wrap(
            unet.to(memory_format=torch.channels_last),
            "ddpm",
            (unet.config.in_channels, *([size, size] if isinstance(size, int) else size)),
            prediction=steps.prediction,
            alphas_cumprod=steps.alphas_cumprod,
            classes=unet.config.num_class_embeds or 0,
        )
    config_digest = compute_config_digest({"unet": compute_config_digest(config)} | schedule)
    return model.but(info=replace(model.info, clipping=steps.clipping), source_config_digest=config_digest)
