"""The samples that a run does not train on. A hash of the content picks them, so names and order play no part."""

import hashlib

import numpy as np

from scm.data.cache import cached
from scm.data.dataset import Dataset, Rows

ENOUGH = 1000  # different samples, from which some are held out by default
ONE_IN = 50
MOST = 512
MOST_REPEATS = 4  # a sample that comes more often is a mode of the data, which a model must learn
SMALL_CLASS = 20  # samples, of which none can be spared


def hashes(data: Dataset) -> np.ndarray:
    """One for each sample. A picture shares it with its mirror image."""
    found = data.images or data
    form = found.form
    dtype = np.uint8 if form.pictures else np.float64 if form.wide else np.float32

    def hashed(sample: np.ndarray) -> np.ndarray:
        sample = sample.astype(dtype, copy=False)
        content = min(sample.tobytes(), sample[..., ::-1].tobytes()) if form.planar else sample.tobytes()
        return np.frombuffer(hashlib.sha256(content).digest(), np.uint8, 8)

    def read() -> Rows:
        return Rows(len(found), enumerate(map(hashed, np.asarray(found.values))))

    return cached((found.digest, form.planar, "hashes"), "the samples' hashes", read).values.view(">u8")[:, 0]


def pick(data: Dataset, count: int | None = None) -> tuple[int, np.ndarray]:
    """A number of different samples, and their rows with every repeat. It is `count`, if the data can spare so many.

    By default none are taken of what a teacher has made, which is nobody's to copy and differs between devices.
    """
    if count == 0 or (count is None and (len(data) < ENOUGH or (data.images or data).recipe)):
        return 0, np.empty(0, int)
    spare = _spare(data)
    if count is None:
        count = min(MOST, len(spare) // ONE_IN) if len(spare) >= ENOUGH else 0
    count = min(count, len(spare) // 2)
    return count, np.flatnonzero(np.isin(hashes(data), spare[:count]))


def different(data: Dataset) -> np.ndarray:
    """The first row of each different sample that is trained on."""
    _, first = np.unique(hashes(data), return_index=True)
    return np.setdiff1d(first, data.held)


def _spare(data: Dataset) -> np.ndarray:
    """The hashes that may be held out, the lowest first."""
    every = hashes(data)
    different, repeats = np.unique(every, return_counts=True)
    found = different[repeats <= MOST_REPEATS]
    if data.labels is None:
        return found
    rare = np.bincount(data.labels)[data.labels] < SMALL_CLASS
    return np.setdiff1d(found, every[rare])
