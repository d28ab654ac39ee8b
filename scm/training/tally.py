"""What the steps since the last log line added up to. It stays on the device until it is read."""

import math
from typing import Any

import torch
from torch import Tensor

from scm.runtime import processes

BANDS = 8  # of equal width in t


def band_name(band: int) -> str:
    return f"{band * math.pi / 2 / BANDS:.2f}-{(band + 1) * math.pi / 2 / BANDS:.2f}"


class Tally:
    def __init__(self, device: torch.device) -> None:
        self.bands = torch.zeros(2, BANDS, device=device)  # the sum of finite ||g||, and their count
        self.faults = torch.zeros(BANDS, device=device)  # non-finite ||g|| since the last good step
        self.totals = torch.zeros(3, device=device)  # the loss, the gradient's norm, and steps taken
        self.loss = torch.zeros((), device=device)  # of the step under way
        self.skips = torch.zeros(2, device=device)  # the next two, as a checkpoint holds them
        self.skipped, self.skipped_in_a_row = self.skips

    def add(self, loss: Tensor, t: Tensor, size: Tensor) -> None:
        band = (t * (BANDS * 2 / math.pi)).long().clamp_(max=BANDS - 1)
        finite = size.isfinite().float()
        self.bands.index_add_(1, band, torch.stack([size.nan_to_num(0, 0, 0), finite]))
        self.faults.index_add_(0, band, 1 - finite)
        self.loss += loss

    def close_step(self, norm: Tensor, skip: Tensor) -> None:
        self.totals += torch.where(skip > 0, 0, torch.stack([self.loss, norm, 1 - skip]))
        self.loss.zero_()
        self.faults *= skip
        self.skips += skip
        self.skipped_in_a_row *= skip

    def read(self) -> dict[str, Any]:
        """The means over all processes, after which the tally starts again. Null where nothing was finite."""
        sizes, counts = torch.stack(processes.gather(self.bands.cpu())).sum(0).tolist()
        loss, norm, taken = self.totals.tolist()
        loss = sum(processes.gather(loss))
        self.bands.zero_()
        self.totals.zero_()

        def mean(total: float, count: float) -> float | None:
            return total / count if count and math.isfinite(total) else None

        return {
            "loss": mean(loss, taken),
            "grad_norm": mean(norm, taken),
            "g_norm": mean(sum(sizes), sum(counts)),
            "g_by_band": {band_name(band): mean(sizes[band], counts[band]) for band in range(BANDS)},
            "skipped": int(self.skipped),
        }

    def at_fault(self) -> str:
        faults = torch.stack(processes.gather(self.faults.cpu())).sum(0)
        if not faults.any():
            return "the loss or the gradient was not finite, though g was finite in every band of t"
        bands = int(faults.count_nonzero())
        worst = f"t in {band_name(int(faults.argmax()))}"
        return f"g was not finite for {worst}" + (f" most of all, and in {bands - 1} more bands" if bands > 1 else "")
