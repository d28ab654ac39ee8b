"""A diffusers autoencoder, between images in [-1, 1] and its latents."""

import tempfile
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from scm.errors import explained, optional, require
from scm.runtime import hub, pretrained
from scm.runtime.files import digest, replacing, weights_digest
from scm.runtime.hardware import autocast

KINDS = "AutoencoderKL", "AutoencoderDC"
PIXELS_AT_ONCE = 2**20
PIXEL_RANGE_KEY = "_pixel_range"  # in the VAE's config.json; diffusers ignores a key with a leading underscore

PixelRange = Literal["auto", "signed", "unit"]


class VAE:
    def __init__(self, source: str, pixel_range: PixelRange = "auto") -> None:
        """`source` is a folder or a Hub id, of the VAE itself or of a pipeline that has one.

        The module's own pixels are in [-1, 1] if `pixel_range` is "signed", and in [0, 1], as EDM2 uses it, if "unit".
        "auto" is the range that it was saved with, or else "signed".
        """
        diffusers = optional("diffusers", "diffusers")
        with explained(f"cannot load the VAE {source}"):
            local = Path(source).expanduser()
            home = local if local.exists() else hub.download_configs(source)
            part = pretrained.place(home, "vae")
            config = pretrained.settings(home, part)
            kind = config.get("_class_name", KINDS[0])
            require(kind in KINDS, f"{source} holds a {kind}, and no {' or '.join(KINDS)}")
            folder = home / part if local.exists() else pretrained.download(source, part)
            self.module = pretrained.load(getattr(diffusers, kind), folder)
        self.saved_in: set[Path] = set()
        self.pixel_range = config.get(PIXEL_RANGE_KEY, "signed") if pixel_range == "auto" else pixel_range
        self.module.register_to_config(**{PIXEL_RANGE_KEY: self.pixel_range})
        self.digest = weights_digest(self.module.state_dict())
        if self.pixel_range == "unit":  # the same weights give other latents
            self.digest = digest(self.digest, self.pixel_range)
        self.factor = pretrained.vae_factor(self.module.config)

    def save(self, folder: Path) -> None:
        """In place of any VAE that is there. A run saves its model often, and its VAE once."""
        if folder.resolve() in self.saved_in and folder.exists():
            return
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as partial:
            self.module.save_pretrained(partial)
            for file in Path(partial).iterdir():
                with replacing(folder / file.name) as target:
                    file.replace(target)
        self.saved_in.add(folder.resolve())

    def encode(self, images: Tensor) -> Tensor:
        """The mean of the posterior."""
        if self.pixel_range == "unit":
            images = (images + 1) / 2
        with autocast("fp32", images.device):
            (found,) = self.module.to(images.device).encode(images, return_dict=False)
        return found if isinstance(found, Tensor) else found.mode()

    def decode(self, latents: Tensor) -> Tensor:
        with autocast("fp32", latents.device):
            module = self.module if torch.compiler.is_exporting() else self.module.to(latents.device)
            most = min(8, max(1, PIXELS_AT_ONCE // (latents.shape[2] * latents.shape[3] * self.factor**2)))
            parts = [latents] if torch.compiler.is_exporting() else latents.split(most)
            images = torch.cat([module.decode(part).sample for part in parts])
            return (2 * images - 1 if self.pixel_range == "unit" else images).clamp(-1, 1)
