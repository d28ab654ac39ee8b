"""The form of a data set: what the network sees, and the way from there to the user's own values."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scm.runtime.randomness import send
from scm.trigflow import SIGMA_DATA

LEAST_SPREAD = 1e-12  # so that a constant channel comes back as that constant


@dataclass(frozen=True)
class Form:
    shape: tuple[int, ...] = ()  # of one sample, as the network sees it
    sigma_data: float = SIGMA_DATA
    classes: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()  # for each channel of float data or latents, or each of a sequence's D; not pixels
    std: tuple[float, ...] = ()
    layout: str = "first"  # where the user's float images have their channels: first, last or none
    vae: str | None = None  # the hash of the VAE whose latents these are
    shares: tuple[float, ...] = ()  # of each class in the data; even if empty
    wide: bool = False  # whether the user's values need fp64, as times since 1970 do
    range: tuple[int, ...] = ()  # of the user's integer pixels, where their type does not tell
    cond: "Form | None" = None  # of the vector or picture that comes with each sample

    @property
    def pictures(self) -> bool:
        """Whether samples are images in [-1, 1], and not float data on its own scale."""
        return not self.mean or self.vae is not None

    @property
    def sequences(self) -> bool:
        """Whether samples are T x D, with a scale for each of D. A network sees them as 1 x T x D."""
        return self.layout == "none" and len(self.mean) == self.shape[-1]

    @property
    def planar(self) -> bool:
        """Whether the last two axes of a sample are a height and a width."""
        return len(self.shape) > 2 and not self.sequences

    @property
    def description(self) -> str:
        shape = self.shape[1:] if self.layout == "none" else self.shape
        return f"{' x '.join(map(str, shape))}, {'pixels' if self.pictures else 'floats'}"

    @property
    def context(self) -> dict[str, Any]:
        """What a distribution over t may take from the data."""
        tokens = max(1, (self.shape[1] // 2) * (self.shape[2] // 2)) if len(self.shape) == 3 else None
        return {"sigma_data": self.sigma_data, "tokens": tokens}

    def statistics(self, device: torch.device, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """`offset` and `spread` such that the network sees (stored - offset) / spread."""
        offset = self.mean or [127.5]
        spread = [std / self.sigma_data for std in self.std] or [127.5]
        after = 0 if self.layout == "none" else len(self.shape) - 1  # the axes after the one that they run along
        both = send(torch.tensor([offset, spread], dtype=dtype), device).reshape(2, -1, *[1] * after)
        return both[0], both[1]

    def floats(self, stored: np.ndarray) -> Tensor:
        """From rows of a data set to pixels in [-1, 1], or to floats on their own scale."""
        x = torch.from_numpy(stored.astype(np.float64 if self.wide else np.float32))
        return x.div_(127.5).sub_(1) if self.pictures else x

    def restore(self, x: Tensor) -> Tensor:
        """From the network's scale to pixels in [-1, 1], to latents, or to the user's floats."""
        if not self.mean:
            return x.clamp(-1, 1)
        if self.wide:
            x = x.cpu().double()  # Apple's GPUs have no fp64
        offset, spread = self.statistics(x.device, torch.float64 if self.wide else torch.float32)
        return self.arranged(x * spread + offset)

    def arranged(self, x: Tensor) -> Tensor:
        if self.layout == "none":
            return x[:, 0]
        return x.movedim(1, -1) if self.layout == "last" else x

    def channels_first(self, x: Tensor) -> Tensor:
        if self.layout == "none":
            return x[:, None]
        return x.movedim(-1, 1) if self.layout == "last" else x

    def scaled_as(self, other: "Form") -> "Form":
        """With the scale on which another model saw its float data, and its cond."""
        cond = self.cond.scaled_as(other.cond) if self.cond and other.cond else self.cond
        return replace(self, mean=other.mean, std=other.std, wide=other.wide, cond=cond)


def to_bytes(images: Tensor) -> Tensor:
    """From [-1, 1] to uint8."""
    return (images.nan_to_num(0) * 127.5 + 127.5).round().clamp(0, 255).to(torch.uint8)
