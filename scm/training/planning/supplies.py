"""What a stage needs from outside, which is its data and its judge."""

from dataclasses import replace
from typing import NamedTuple

import torch

from scm.config.schema import EvalSettings
from scm.data import latents, pairing, prompts, sources
from scm.data.dataset import Dataset, DataSettings
from scm.data.form import Form
from scm.data.vae import VAE
from scm.errors import require
from scm.evaluation import features
from scm.evaluation.reference_statistics import read_statistics
from scm.models.info import Info
from scm.models.model import Model
from scm.pipelines.base import Lineage
from scm.pipelines.text import Encoder
from scm.training.planning.stages import Stage

Loaded = tuple[Dataset, VAE | None]


class Supplied(NamedTuple):
    stage: Stage
    models: dict[str, Model]  # the `init_from` and the `teacher` that exist already
    loaded: Loaded
    infos: dict[str, Info] | None = None  # of those, where they are not as the models tell
    lineage: Lineage | None = None  # of a student that is a pipeline's own network


def feature_network(settings: EvalSettings, device: torch.device) -> features.Features | None:
    """Weights that cannot be had, and statistics that cannot be used, stop the run before the data is decoded."""
    if settings.every == 0:
        return None
    statistics = read_statistics(settings.data)
    if statistics:
        statistics.check_options(settings.metrics, settings.reference_count)
    name = features.resolve_name(settings.features, settings.weights, statistics)
    if not name:
        return None
    features.check_statistics(name, settings.weights, statistics)
    return features.load(name, settings.weights, device)


def data(settings: DataSettings, device: torch.device) -> Loaded:
    vae = VAE(settings.vae, settings.vae_range) if settings.vae else None
    found = encoded(pairing.attached(sources.load(settings), settings), settings, vae, None, device)
    form = found.form
    if settings.mean or settings.std:
        lengths = (1, form.shape[-1]) if form.layout == "none" else (len(form.mean),)
        fits = form.mean and len(settings.mean) == len(settings.std) and len(settings.mean) in lengths
        require(fits, f"data.mean and data.std are for float data or latents, and need {len(form.mean)} values here")
        form = replace(form, mean=settings.mean, std=settings.std)
    return replace(found, form=form), vae


def encoded(
    found: Dataset,
    settings: DataSettings,
    vae: VAE | None,
    encoder: Encoder | None,
    device: torch.device,
    precision: str = "fp32",
) -> Dataset:
    """With latents for its pictures, and its captions as a pipeline's network takes them."""
    found = replace(found, form=replace(found.form, sigma_data=settings.sigma_data))
    if vae:
        found = latents.encoded(found, vae, settings.flip, device)
    if encoder:
        found = replace(found, prompts=prompts.encoded(found.captions, encoder, device, precision))
        encoder.null(device, precision)  # now, while there is room for the text encoders
    return found


def data_at_hand(settings: DataSettings, device: torch.device) -> Loaded:
    """Of data that would have to be downloaded or encoded, only the likely form. A VAE shrinks by 8."""
    if settings.source and settings.source not in sources.PUBLIC and not settings.vae:
        return data(settings, device)
    channels, side = (1, 28) if settings.source == "fashion-mnist" else (3, 32)
    channels = settings.channels or channels
    side = settings.size or side
    shape = (len(settings.mean) or 4, side // 8, side // 8) if settings.vae else (channels, side, side)
    classes = tuple(map(str, range(settings.classes or 10))) if settings.labels else ()
    return Dataset(torch.empty(0).numpy(), None, Form(shape, settings.sigma_data, classes), ""), None
