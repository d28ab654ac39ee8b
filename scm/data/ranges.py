"""The range of integer pixels. Their type gives it, unless they use so little of that as to look black."""

import numpy as np

from scm.errors import UserError, require

BYTE = 2**8 - 1
WORD = 2**16 - 1
DIM = {BYTE: 2**5, WORD: 2**14}  # below these lie masks and maps of classes; and the 10, 12 and 14 bits of sensors


class DarkPixelsError(UserError):
    """Integer pixels use too little of the range of their type."""

    def describe_for_cond(self) -> str:
        """Replace the advice, since data.range does not apply to a cond."""
        return f"{str(self).rpartition(': ')[0]}: rescale a cond's pixels to the range 0 to {BYTE}"


def fills(peak: float, full: int) -> bool:
    return peak >= DIM[full]


def check_peak(peak: float, full: int, name: str) -> None:
    likely = 2 ** int(peak).bit_length() - 1
    advice = f"give their range, as data.range=[0,{likely}], or data.range=[0,{full}] if they are meant to be dark"
    problem = f"the {full.bit_length()}-bit pixels of {name} reach only {peak}, which would look black"
    if peak != 0 and not fills(peak, full):
        raise DarkPixelsError(f"{problem}: {advice}")


def to_bytes(values: np.ndarray, limits: tuple[int, int], name: str) -> np.ndarray:
    low, high = limits
    least = values.min()
    most = values.max()
    outside = f"{name} has values from {least} to {most}, outside {low} to {high}: give a data.range that holds them"
    require(low <= least and most <= high, outside)
    pixels = np.empty(values.shape, np.uint8)
    rows = max(1, 2**22 // values[0].size)
    for first in range(0, len(values), rows):
        part = values[first : first + rows].astype(np.float64)
        pixels[first : first + rows] = ((part - low) * (BYTE / (high - low))).round()
    return pixels
