"""Images encoded once by a VAE, into the cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from scm.data.cache import cached
from scm.data.dataset import Dataset, Rows
from scm.data.parts import Parts
from scm.data.vae import VAE
from scm.errors import require

BATCHES_A_PART = 64


def encoded(images: Dataset, vae: VAE, flip: bool, device: torch.device) -> Dataset:
    shape = images.form.shape
    channels = vae.module.config.in_channels
    fits = images.form.pictures and shape[0] == channels and not any(side % vae.factor for side in shape[1:])
    require(fits, f"data.vae needs {channels}-channel images with sides that {vae.factor} divides, not {shape}")

    batch = max(1, 2**19 // (shape[1] * shape[2]))

    def latents(mirror: bool, rows: range) -> Iterator[np.ndarray]:
        for first in rows[::batch]:
            x = torch.tensor(images.values[first : first + batch], device=device) / 127.5 - 1
            yield from vae.encode(x.flip(-1) if mirror else x).cpu().numpy()

    def stored(mirror: bool) -> Dataset:
        parts = Parts.even(len(images), BATCHES_A_PART * batch, partial(latents, mirror))
        return cached((images.digest, vae.digest, mirror), "the latents", lambda: Rows(len(images), parts))

    data = stored(False)
    form = replace(images.form.scaled_as(data.form), shape=data.form.shape, vae=vae.digest)
    mirrored = stored(True) if flip else None
    beside: dict[str, Any] = {"labels": images.labels, "captions": images.captions, "cond": images.cond}
    return replace(data, form=form, mirrored=mirrored, images=images, repeats=images.repeats, **beside)
