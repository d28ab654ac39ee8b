"""Reading a `cond`: that of a data set, from its `.npz` or a second folder, and one that a user samples with."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from posixpath import splitext
from typing import Any

import numpy as np
import torch

from scm.conditions.given import COND
from scm.data import arrays, decoding, entries, images, sources
from scm.data.cache import cached
from scm.data.cond_files import read_cond_file
from scm.data.dataset import Dataset, DataSettings, Rows, format_counts
from scm.data.form import Form, to_bytes
from scm.data.ranges import DarkPixelsError
from scm.errors import UserError, explained, require
from scm.runtime.console import say

FLATTEN_ADVICE = "save it in the .npz as N x D floats, with cond.reshape(len(cond), -1).astype('float32')"


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def attached(data: Dataset, settings: DataSettings) -> Dataset:
    """`data` is what `settings` name, before any VAE."""
    source = Path(str(settings.source)).expanduser()
    if settings.cond == "auto":
        cond = _from_npz(source, data, settings) if source.suffix.lower() == ".npz" and source.is_file() else None
    else:
        cond = _from_folder(source, Path(settings.cond).expanduser(), settings) if settings.cond else None
    if cond is None:
        return data
    shape = cond.form.shape
    is_vector = len(shape) == 1 or (cond.form.layout == "none" and not cond.form.pictures)
    if not is_vector and shape[1:] != data.form.shape[1:]:
        problem = f"the cond is {_format_shape(shape[-2:])}, and the samples {_format_shape(data.form.shape[-2:])}"
        advice = f"an image cond needs the samples' height and width. For a camera or any other cond, {FLATTEN_ADVICE}"
        if cond.form.pictures and data.form.pictures:
            advice = "set data.size to resize both to one size"
        raise UserError(f"{problem}: {advice}")
    return replace(data, cond=cond, form=replace(data.form, cond=replace(cond.form, sigma_data=1.0)))


def _from_npz(path: Path, data: Dataset, settings: DataSettings) -> Dataset | None:
    where = f"the cond in {path}"

    def read() -> Rows:
        values = file[COND]
        require(values.shape[:1] == (len(data),), f"{path} has {len(data):,} samples, and a cond of {values.shape}")
        classes = values.dtype.kind != "f" and values.size == len(values)
        require(not classes, f"{where} looks like classes: name it 'labels' and give data.labels=true, or save floats")
        require(values.dtype.kind in "fiub", f"{where} holds {values.dtype}, not real numbers")
        require(values.ndim <= 4, f"{where} is {_format_shape(values.shape)}, with over 4 axes: {FLATTEN_ADVICE}")
        is_integer_image = values.dtype.kind != "f" and values.ndim > 2
        try:
            return arrays.from_array(values, None, DataSettings(size=settings.size if is_integer_image else None))
        except UserError as error:  # whose advice names settings that do not apply to a cond
            problem = f"{where} is neither floats nor pixels that fill their range ({str(error).partition(': ')[0]})"
            advice = "save floats, or uint8 from 0 to 255 with 1 or 3 channels" if data.form.planar else FLATTEN_ADVICE
            raise UserError(f"{problem}: {advice}") from None

    with explained(f"cannot read {where}"), np.load(path) as file:
        key = os.fsencode(path.resolve()), COND, settings.size
        return cached(key, where, read, sources.fingerprint(path, Counter())) if COND in file else None


def _from_folder(source: Path, folder: Path, settings: DataSettings) -> Dataset:
    require(folder.is_dir(), f"data.cond must be a folder of pictures, auto or null, and {folder} is no folder")
    loose = settings.source not in sources.NAMES and (source.is_dir() or source.name.lower().endswith(sources.ARCHIVES))
    problem = f"data.cond pairs files by name, and {settings.source} is no folder or archive of pictures"
    require(loose, f"{problem}: leave data.cond out, and save the samples as 'x' and the cond as '{COND}' in one .npz")
    require(source.resolve() != folder.resolve(), "data.cond and data.source are the same folder")
    key = os.fsencode(source.resolve()), os.fsencode(folder.resolve()), settings.size
    stamp = sources.fingerprint(source, Counter()) + sources.fingerprint(folder, Counter())

    def read_rows() -> Rows:
        skipped: Counter[str] = Counter()
        names = partners(source, folder, skipped)
        return images.from_names({folder: names}, DataSettings(str(folder), settings.size), skipped)

    with explained(f"cannot read {folder}"):
        try:
            return cached(key, str(folder), read_rows, stamp)
        except DarkPixelsError as error:
            raise UserError(error.describe_for_cond()) from None


def partners(source: Path, folder: Path, skipped: Counter[str]) -> list[str]:
    """For each picture of `source`, the one in `folder` with its name, whatever the suffix."""
    ours = images.listed(source, entries.names(source, Counter()), Counter())
    cond_names = entries.names(folder, skipped)
    theirs = images.listed(folder, cond_names, skipped)
    images.count_by_suffix([name for name in cond_names if not decoding.is_image(name)], skipped)
    require(ours, f"data.cond pairs files by name, and {source} holds no loose pictures")
    by_stem = defaultdict(list)
    for name in theirs:
        by_stem[splitext(name)[0]].append(name)
    found = []
    for name in ours:
        alike = by_stem[splitext(name)[0]]
        require(alike, f"{name} in {source} has no picture of that name in {folder}")
        require(name in alike or len(alike) == 1, f"{name} in {source} fits both {' and '.join(alike)} in {folder}")
        found.append(name if name in alike else alike[0])
    if spare := set(theirs).difference(found):
        raise UserError(f"{min(spare)} in {folder} has no picture of that name in {source}")
    twice = [name for name, count in Counter(found).items() if count > 1]
    require(not twice, f"{twice[:1]} in {folder} fits several pictures in {source}")
    return found


@lru_cache(1)  # one call of `Model.sample` reads its file twice
def _print_skipped(path: Path, counts: str) -> None:
    say(f"{path}: Passed over: {counts}")


def given(cond: Any, form: Form) -> np.ndarray:
    """One or several, as `Conds` holds them, from an array, a file or a folder. `form` is the cond's own."""
    if isinstance(cond, str | os.PathLike):
        file = read_cond_file(Path(cond), form)
        if file.skipped:
            _print_skipped(file.path, format_counts(file.skipped))
        cond = file.values
    with explained("cond must be an array of numbers", TypeError):
        values = np.asarray(cond.detach().cpu() if isinstance(cond, torch.Tensor) else cond)
    require(
        values.dtype.kind in "fiub" and values.size, f"cond must be numbers, and is {values.size} of {values.dtype}"
    )
    values = _channels_first(values, form)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        index = np.isfinite(values).reshape(len(values), -1).all(1).argmin()
        raise UserError(f"the cond at index {index} holds a NaN or an infinity")
    if not form.pictures or values.dtype == np.uint8:
        return values
    fits = values.dtype.kind == "b" or (values.dtype.kind == "f" and abs(values).max() < 1.01)
    require(fits, "this model's cond is pixels: give bytes, or floats in [-1, 1]")
    return values * np.uint8(255) if values.dtype.kind == "b" else to_bytes(torch.tensor(values)).numpy()


def _channels_first(values: np.ndarray, form: Form) -> np.ndarray:
    """Floats are laid out as they were in training. Pixels may be in any way."""
    first, *rest = form.shape
    shapes = {"first": form.shape, "last": (*rest, first)} | ({"none": tuple(rest)} if first == 1 else {})
    for layout in shapes if form.pictures or form.shape == (1,) else [form.layout]:
        if shapes[layout] in (values.shape, values.shape[1:]):
            values = values.reshape(-1, *shapes[layout])
            return np.moveaxis(values, -1, 1) if layout == "last" else values.reshape(-1, *form.shape)
    one = _format_shape(shapes[form.layout])
    raise UserError(f"this model's cond is {one}, or N x {one} for several, and was given the shape {values.shape}")
