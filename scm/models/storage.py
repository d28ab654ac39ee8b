"""A model's folder: `config.json`, `model.safetensors` and, for latents whose VAE is no pipeline's, `vae/`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from scm.data.vae import VAE
from scm.errors import explained, require
from scm.models import base_location
from scm.models.info import Info
from scm.nets import OwnSettings, net_settings
from scm.runtime.files import replacing, write_text
from scm.runtime.randomness import forked
from scm.runtime.settings import plain

FORMAT_VERSION = 3  # each version adds keys, whose defaults are what the earlier ones meant


def write(folder: Path, weights: Mapping[str, Tensor], info: Info, vae: VAE | None) -> None:
    require(info.net, "a wrapped model cannot be saved: store its module as you did before, and wrap it again")
    packed = {name: x.to("cpu", memory_format=torch.contiguous_format, copy=True) for name, x in weights.items()}
    with replacing(folder / "model.safetensors") as partial:
        safetensors.torch.save_file(packed, partial)
        if vae and not info.lineage:
            vae.save(folder / "vae")
    write_info(folder, info)


def write_info(folder: Path, info: Info) -> None:
    if info.lineage:
        info = replace(info, lineage=base_location.strip_location(info.lineage))
    values = {"format_version": FORMAT_VERSION, **plain(info)}
    write_text(folder / "config.json", json.dumps(values, indent=2) + "\n")


def read(folder: Path, trust_code: bool | str) -> tuple[nn.Module, Info, VAE | None]:
    """`trust_code` allows a user's network to be imported: any, or the one that it names."""
    info = read_info(folder)
    if info.lineage:
        info.lineage.check_unchanged()
    with explained(f"cannot read the model in {folder}"):
        settings = net_settings(info.net)
        trusted = not isinstance(settings, OwnSettings) or trust_code in (True, settings.name)
        asks = f"{folder} asks to import {settings.name}; if you trust it, give --trust-code (trust_code=True)"
        require(trusted, asks)
        with forked(torch.device("cpu")):
            net = settings.build(info.signature)
        net.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    vae = vae_of(info) if info.lineage else VAE(str(folder / "vae")) if info.form.vae else None
    same = not vae or vae.digest == info.form.vae
    home = Path(info.lineage.source) if info.lineage else folder
    require(same, f"{home / 'vae'} is not the VAE that this model was trained with: put that one there")
    return net.eval(), info, vae


def vae_of(info: Info) -> VAE | None:
    """The one in its pipeline."""
    assert info.lineage
    return None if info.form.vae is None else VAE(str(info.lineage.base.weights_of("vae")))


def read_info(folder: Path) -> Info:
    with explained(f"cannot read the model in {folder}", LookupError, TypeError):
        values = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        require("format_version" in values, f"{folder} holds no model of scm's, nor a whole diffusers pipeline")
        version = values.pop("format_version")
        newer = f"{folder} has format version {version}; this scm reads up to {FORMAT_VERSION}: upgrade it"
        require(version <= FORMAT_VERSION, newer)
        info = Info.read(values)
    return replace(info, lineage=base_location.restore_location(info.lineage, folder)) if info.lineage else info
