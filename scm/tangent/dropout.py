"""Dropout whose mask is never stored: it follows from one seed for each sample.

The seed is hashed into an odd number for each pixel and one for each channel. A value is kept if the product of its
two, as an int32 that wraps round, reaches a threshold. So a value costs one multiplication, and the products of one
pixel, or of one channel, are as independent as the hashes are.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

MULTIPLIERS = 0x2C1B3C6D, 0x297A2D39, 0x5BD1E995  # odd, with bits of no pattern


@dataclass
class Dropout:
    seeds: Tensor  # N x 1, int32
    rate: float

    def factors(self, like: Tensor) -> Tensor:
        """0 or 1 / (1 - rate) for each value of the N x C x H x W `like`, in channels-last memory."""
        n, channels, height, width = like.shape
        count = height * width + channels
        hashes = self.seeds ^ torch.arange(count, dtype=torch.int32, device=like.device)
        for multiplier in MULTIPLIERS:
            hashes = hashes * multiplier
            hashes = hashes ^ hashes >> 15
        hashes = (hashes | 1).as_strided((n, count), (count, 1))  # which makes the compiler store them
        products = hashes[:, :-channels, None] * hashes[:, None, -channels:]
        kept = products.ge_(threshold(self.rate)).to(like.dtype).mul_(1 / (1 - self.rate))
        return kept.view(n, height, width, channels).permute(0, 3, 1, 2)


def threshold(rate: float) -> int:
    return int(rate * 2**32) - 2**31


def draw(n: int, rate: float, device: torch.device) -> Dropout:
    """For `n` samples, from the global generator."""
    return Dropout(torch.randint(-(2**31), 2**31, (n, 1), dtype=torch.int32, device=device), rate)
