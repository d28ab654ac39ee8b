"""A decoded data set, its settings, and what a reader hands over to make one."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from scm.data.conds import Conds
from scm.data.form import Form
from scm.data.limits import MAX_SAMPLE_COUNT
from scm.data.parts import Parts, Samples
from scm.data.vae import PixelRange
from scm.errors import require
from scm.pipelines.text import Prompts
from scm.runtime.settings import Auto, setting
from scm.trigflow import SIGMA_DATA

MOST_LISTED = 20  # classes in a run's first lines


def format_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{name} ({count:,})" for name, count in counts.items())


@dataclass(frozen=True)
class DataSettings:
    """A resume may change the keys that say where and how the data is read, since its content is compared."""

    source: str | None = setting(
        "shapes",
        "`shapes`, `ring`, `cifar10`, `fashion-mnist`, or a folder, archive, `.npy`, `.npz`, CSV or Parquet",
        free=True,
        path=True,
    )
    size: int | None = setting(None, "crop at the centre and resize to this side; null keeps it", least=1, most=4096)
    channels: Literal[1, 3, 4] | None = setting(
        None, "grey, RGB, or all four bands of an array; null is RGB for files, and an array's own", free=True
    )
    range: tuple[int, int] | None = setting(
        None, "`[low, high]` of integer pixels, where their type does not tell", free=True
    )
    labels: bool = setting(False, "condition on classes: subfolders, or the source's own labels")
    classes: int | None = setting(None, "how many classes to expect; null takes what is there", least=1)
    cond: str | None = setting(
        "auto",
        "a folder of pictures to condition on, with the samples' file names; `auto` takes an `.npz`'s array `cond`",
        free=True,
        path=True,
    )
    captions: bool = setting(False, "read each sample's caption; a pipeline that takes prompts sets it")
    caption: str | None = setting(None, "of every sample whose own is missing or empty")
    count: int | None = setting(
        None,
        "samples that a teacher makes from a `.txt` of prompts; null is one each, and 1,024 at least",
        least=1,
        most=MAX_SAMPLE_COUNT,
    )
    holdout: Auto | int = setting(
        "auto", "samples not to train on; `auto` is one in 50, up to 512, if there are 1,000 or more", least=0
    )
    flip: bool = setting(False, "mirror at random")
    sigma_data: float = setting(SIGMA_DATA, "sd; float data is scaled to it", above=0)
    vae: str | None = setting(None, "a diffusers `AutoencoderKL`, on whose latents to train", free=True, path=True)
    vae_range: PixelRange = setting(
        "auto",
        "of the VAE's pixels: `signed` is [-1, 1], `unit` is EDM2's [0, 1]; `auto` follows `init_from` or `teacher`",
        free=True,
    )
    mean: tuple[float, ...] = setting((), "of each channel of float data or latents; measured if empty")
    std: tuple[float, ...] = setting((), "likewise", above=0)


@dataclass
class Rows:
    """What a reader finds: `count` samples, as (index, sample) in any order, in parts, or as one array."""

    count: int
    samples: Samples | Parts | np.ndarray
    labels: list[int] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    captions: list[str] = field(default_factory=list)
    layout: str = "first"
    passed: Counter[str] = field(default_factory=Counter)  # what was left out; whole once `samples` has been read
    revised: bool = False  # whether a run of format 1 read other values from this source
    differs_from_format_2: bool = False  # whether a run of format 2 read other samples, captions or repeats from it
    caption_notes: list[str] = field(default_factory=list)  # the counts of empty and filled captions
    repeats: list[int] = field(default_factory=list)  # occurrences of each sample per epoch; empty means once
    unmatched_rows_error: str | None = None  # describes the metadata rows that match no image


@dataclass(frozen=True)
class Dataset:
    values: np.ndarray  # N x C x H x W bytes, or N x ... floats; usually a memory map
    labels: np.ndarray | None
    form: Form
    digest: str  # of the values
    mirrored: "Dataset | None" = None  # for latents, which cannot be mirrored themselves
    images: "Dataset | None" = None  # that these latents encode
    passed: dict[str, int] = field(default_factory=dict)
    revised: bool = False
    differs_from_format_2: bool = False
    captions: Sequence[str] = ()
    caption_notes: Sequence[str] = ()
    repeats: Sequence[int] = ()
    unmatched_rows_error: str | None = None
    recipe: str = ""  # the hash of how a teacher made it, since another device would make other digits
    prompts: Prompts | None = None  # the captions, encoded
    cond: "Dataset | None" = None
    held: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # the rows that are not trained on

    def __len__(self) -> int:
        return len(self.values)

    def trained(self) -> np.ndarray:
        return np.delete(np.arange(len(self)), self.held)

    def get_sample_weights(self) -> list[int]:
        """Return `repeats` divided by their greatest common divisor, or [] if they are all equal."""
        if len(set(self.repeats)) < 2:
            return []
        divisor = math.gcd(*set(self.repeats))
        return [count // divisor for count in self.repeats]

    def get_epoch_rows(self) -> np.ndarray:
        """Return the index of each training sample, repeated by its weight."""
        rows = self.trained()
        weights = self.get_sample_weights()
        return rows.repeat(np.array(weights)[rows]) if weights else rows

    def samples(self, rows: Any) -> Tensor:
        """As a model gives them: pictures in [-1, 1], or floats in the user's own layout."""
        return self.form.arranged(self.form.floats(self.values[rows]))

    @property
    def conds(self) -> Conds | None:
        return Conds(self.cond.values, np.arange(len(self)), self.form, self.labels) if self.cond else None

    def labelled(self, labels: np.ndarray, classes: tuple[str, ...]) -> "Dataset":
        counts = np.bincount(labels, minlength=len(classes))
        shares = () if counts.min() == counts.max() else tuple((counts / len(labels)).tolist())
        return replace(self, labels=labels, form=replace(self.form, classes=classes, shares=shares))

    def in_classes(self, theirs: tuple[str, ...], who: str) -> "Dataset":
        """Classes are matched by name. Where one side has only numbered them from 0, they go by position."""
        ours = self.form.classes
        numbered = any(names == tuple(map(str, range(len(names)))) for names in (ours, theirs))
        some_of_theirs = set(ours) < set(theirs) and ours != tuple(map(str, range(len(ours))))
        if (numbered and not some_of_theirs) or self.labels is None:
            require(
                len(theirs) == len(ours), f"{who} has {len(theirs)} classes, and this run {len(ours)} (see data.labels)"
            )
            return self
        index = {name: number for number, name in enumerate(theirs)}
        strangers = [name for name in ours if name not in index]
        require(not strangers, f"{who} lacks the data's classes {strangers[:8]}: its own are {list(theirs[:20])}")
        return self.labelled(np.array([index[name] for name in ours])[self.labels], theirs)

    def description(self) -> list[str]:
        """What was found, and what was passed over."""
        found = self.images or self
        lines = [f"Data: {len(self):,} samples of {found.form.description}"]
        if len(self.held):
            lines.append(f"Held out: {len(self.held):,} of them, to tell copies by (data.holdout=0 trains on all)")
        if self.labels is not None:
            counts = zip(self.form.classes, np.bincount(self.labels, minlength=len(self.form.classes)))
            classes = [(name, count) for name, count in counts if count]
            listed = ", ".join(f"{name} ({count:,})" for name, count in classes[:MOST_LISTED])
            if rest := [count for _, count in classes[MOST_LISTED:]]:
                listed += f", and {len(rest):,} more of {min(rest):,} to {max(rest):,} samples each"
            lines.append(f"Classes: {listed}")
        if cond := self.form.cond:
            skipped = self.cond and self.cond.passed
            lines.append(f"Cond: {cond.description}" + (f". Passed over: {format_counts(skipped)}" if skipped else ""))
        if self.repeats:
            groups = sorted(Counter(self.repeats).items(), reverse=True)
            listed = ", ".join(f"{sample_count:,} x {repeat_count}" for repeat_count, sample_count in groups)
            total = f"{sum(self.repeats):,} samples per epoch"
            lines.append(f"Repeats: {total}, from the directory names (images x repeats: {listed})")
        if self.captions:
            example = next(filter(None, self.captions), "")[:80]
            summary = f"Captions: {len(set(self.captions)):,} different ones, such as '{example}'"
            lines.append("; ".join([summary, *found.caption_notes]))
        if found.passed:
            lines.append(f"Passed over: {format_counts(found.passed)}")
        return ["".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines]
