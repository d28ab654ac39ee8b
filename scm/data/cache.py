"""The cache on disk that spares the next run from decoding a data set, and from measuring its scale."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from scm.data.dataset import Dataset, Rows
from scm.data.form import LEAST_SPREAD, Form
from scm.data.parts import Parts, Samples, Workshop, write
from scm.errors import UserError, require
from scm.runtime.console import progress
from scm.runtime.files import cache_folder, digest, replacing, write_text

CACHE_VERSION = 2
OPTIONAL_FIELDS = "captions", "caption_notes", "repeats", "unmatched_rows_error", "differs_from_format_2"
NOTED = "labels", "classes", "layout", "passed", "revised", *OPTIONAL_FIELDS
MOST_OFFSET = 1e4  # in spreads; past it, fp32 keeps fewer than 1,000 levels a spread


def cached(
    key: object, title: str, read: Callable[[], Rows], stamp: str = "", in_place: np.ndarray | None = None
) -> Dataset:
    """The data set that `key` identifies. It takes the place of one with another `stamp`, whose source has changed.

    `in_place` is an array that needs no decoding, and so no copy.
    """
    entry = _Entry(cache_folder("data") / digest(CACHE_VERSION, key), title, stamp, in_place)
    entry.fill(read)
    known = entry.known()
    values = np.load(entry.array, mmap_mode="r") if in_place is None else in_place
    scale = {"mean": tuple(known["mean"]), "std": tuple(known["std"]), "wide": known["wide"]}
    form = Form(values.shape[1:], layout=known["layout"], **scale)
    revised = known["revised"] or form.wide
    data = Dataset(values, None, form, known["digest"], passed=dict(known["passed"]), revised=revised)
    data = replace(data, **{name: known[name] for name in OPTIONAL_FIELDS if name in known})
    return data.labelled(np.array(known["labels"]), tuple(known["classes"])) if known["classes"] else data


class _Entry:
    """A data set's files. Its notes come last, so it is whole once they are there."""

    def __init__(self, stem: Path, title: str, stamp: str, in_place: np.ndarray | None) -> None:
        self.stem = stem
        self.title = title
        self.stamp = stamp
        self.in_place = in_place
        self.array = stem.with_suffix(".npy")
        self.notes = stem.with_suffix(".json")
        self.workshop = stem.with_suffix(f".parts-{digest(stamp)}")
        self.lock = FileLock(stem.with_suffix(".lock"))
        self._known: dict[str, Any] = {}

    def known(self) -> dict[str, Any]:
        """Nothing, unless it is whole and has this stamp."""
        if not self._known and self.notes.exists() and (self.in_place is not None or self.array.exists()):
            notes = json.loads(self.notes.read_text(encoding="utf-8"))
            self._known = notes if notes["stamp"] == self.stamp else {}
        return self._known

    def fill(self, read: Callable[[], Rows]) -> None:
        """One process at a time, but for samples that come in parts."""
        rows = None
        with self.lock:
            if self.known():
                return
            self.notes.unlink(missing_ok=True)
            if not self.workshop.exists():  # else many may list the source at once
                rows = read()
                require(rows.count, f"{self.title} holds no samples")
                if not isinstance(rows.samples, Parts):
                    return self._store(rows, rows.samples)
                self._clear()
                self.workshop.mkdir()
        rows = rows or read()
        assert isinstance(rows.samples, Parts)
        workshop = Workshop(self.workshop, rows.samples, self.title)
        with self.lock:
            workshop.open()
        try:
            workshop.work(is_over=lambda: bool(self.known()))
        except FileNotFoundError:
            if not self.known():  # else another process has finished, and cleared the workshop
                raise
        with self.lock:
            if not self.known():
                workshop.conclude()
                self._finish(rows, workshop.array)
            self._clear()

    def _store(self, rows: Rows, samples: Samples | np.ndarray) -> None:
        if self.in_place is None:
            numbered = enumerate(samples) if isinstance(samples, np.ndarray) else samples
            with replacing(self.array) as partial, progress(f"Reading {self.title}", rows.count) as advance:
                write(partial, numbered, rows.count, self.title, advance)
        self._finish(rows, self.array)

    def _finish(self, rows: Rows, array: Path) -> None:
        values = np.load(array, mmap_mode="r") if self.in_place is None else self.in_place
        known = _survey(values, rows.layout, self.title) | {name: getattr(rows, name) for name in NOTED}
        del values  # Windows cannot move a file that is mapped
        if array != self.array:
            array.replace(self.array)
        write_text(self.notes, json.dumps(known | {"stamp": self.stamp}))

    def _clear(self) -> None:
        for folder in self.stem.parent.glob(f"{self.stem.name}.parts-*"):
            shutil.rmtree(folder, ignore_errors=True)


def _survey(values: np.ndarray, layout: str, title: str) -> dict[str, Any]:
    """The hash of the values and, for floats, their scale."""
    content = hashlib.sha256(repr(values.shape).encode())
    rows = max(1, 2**22 // math.prod(values.shape[1:]))
    parts = [values[first : first + rows] for first in range(0, len(values), rows)]
    floats = values.dtype != np.uint8
    with np.errstate(over="ignore"):
        for part in parts:
            content.update(np.ascontiguousarray(part, np.float32 if floats else np.uint8).data)
        if not floats:
            return {"digest": content.hexdigest()[:16], "mean": [], "std": [], "wide": False}
        mean, std = _moments(parts, layout, title)
        fine = np.where(std > 0, abs(mean) > MOST_OFFSET * std, abs(mean) > 2**24)
        extreme = (std > 1e30) | ((std > 0) & (std < 1e-30))
        wide = bool(not np.can_cast(values.dtype, np.float32) and (fine | extreme).any())
    mean = mean.tolist()
    std = np.where(std > 0, std, LEAST_SPREAD).tolist()
    hashed = content.hexdigest()[:16]
    return {"digest": digest(hashed, mean, std) if wide else hashed, "mean": mean, "std": std, "wide": wide}


def _moments(parts: list[np.ndarray], layout: str, title: str) -> tuple[np.ndarray, np.ndarray]:
    """The mean and spread of each channel or, where samples are T x D, of each of D."""
    first = parts[0]
    along = first.ndim - 1 if layout == "none" else 1
    others = tuple(axis for axis in range(first.ndim) if axis != along)
    origin = first[tuple(slice(None) if axis == along else slice(1) for axis in range(first.ndim))].astype(np.float64)
    square_samples = layout == "none" and first.shape[2] == first.shape[3]
    sums = np.zeros((2, origin.size))
    count = 0
    extremes = []
    for part in parts:
        if not np.isfinite(part).all():
            row = count + np.isfinite(part).reshape(len(part), -1).all(1).argmin()
            raise UserError(f"sample {row} of {title} holds a NaN or an infinity")
        count += len(part)
        centred = part - origin
        # Over the samples first, which NumPy does in long runs.
        sums += [x.sum(0, keepdims=True).sum(others) for x in (centred, np.square(centred))]
        if square_samples:
            extremes += [part.min(0).min((0, 1)).astype(np.float64), part.max(0).max((0, 1)).astype(np.float64)]
    shift, square = sums / (count * first[0].size / origin.size)
    mean = origin.ravel() + shift
    variance = np.maximum(square - shift**2, 0)
    if square_samples:
        spans = np.ptp(extremes, axis=0)
        if (spans[spans > 0] > np.ptp(extremes) / 10).all():  # a square whose columns share their range is a picture
            return mean.mean(keepdims=True), np.sqrt(variance.mean(keepdims=True) + mean.var())
    return mean, np.sqrt(variance)
