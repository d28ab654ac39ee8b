"""Reading the conds to sample with from a file or a directory."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from scm.conditions.given import COND
from scm.data import decoding, entries, images, ranges, sources, tables
from scm.data.cache import cached
from scm.data.dataset import DataSettings, Rows
from scm.data.form import Form
from scm.errors import UserError, explained, require

AMBIGUOUS_HEADERS = ["0"], ["0", "1"], ["0", "1", "2"]  # a longer sequence is an unlikely cond


@dataclass(frozen=True)
class CondFile:
    path: Path
    values: np.ndarray  # one cond or several, in the layout of the file
    image_names: list[str] = field(default_factory=list)  # relative to `path`, if it is a directory
    line_numbers: list[int] = field(default_factory=list)  # of a CSV's rows
    skipped: Counter[str] = field(default_factory=Counter)

    def get_names(self, cond_count: int) -> list[str]:
        """Return a name for each cond, without the directory of `path`. One cond may span all rows of the file."""
        if self.image_names:
            return self.image_names
        file_name = self.path.name
        if len(self.line_numbers) == cond_count:
            return [f"{file_name}:{line_number}" for line_number in self.line_numbers]
        return [file_name] if cond_count == 1 else [f"{file_name}[{index}]" for index in range(cond_count)]


def read_cond_file(path: Path, form: Form) -> CondFile:
    """`form` is the form of the model's cond."""
    path = path.expanduser()
    require(path.exists(), f"no such cond: {path}")
    suffix = path.suffix.lower()
    with explained(f"cannot read {path}"):
        if path.is_dir() or decoding.is_image(path.name):
            require(form.pictures, "this model's cond is floats, and not pictures: give an .npy, an .npz or a CSV")
            try:
                return _read_directory(path, form) if path.is_dir() else _read_image(path, form)
            except ranges.DarkPixelsError as error:
                raise UserError(error.describe_for_cond()) from None
        if suffix in tables.SUFFIXES:
            return _read_table(path)
        if suffix == ".npy":
            return CondFile(path, np.load(path, mmap_mode="r"))
        require(suffix == ".npz", f"{path} is not an .npy, an .npz, a CSV, an image or a directory of images")
        return _read_npz(path)


def _read_table(path: Path) -> CondFile:
    table = tables.read_table(path)
    if table.empty_line_numbers:
        raise UserError(f"line {table.empty_line_numbers[0]} of {path} has no values: fill in its cond, or delete it")
    if table.header in AMBIGUOUS_HEADERS:
        problem = f"the first row of {path}, {','.join(table.header)}, may be a cond or pandas' column names"
        raise UserError(f"{problem}: write a cond with decimal points, or give the columns names with letters")
    return CondFile(path, table.values, line_numbers=table.line_numbers, skipped=table.skipped)


def _read_npz(path: Path) -> CondFile:
    with np.load(path) as file:
        key = file.files[0] if len(file) == 1 else next((key for key in (COND, "arr_0") if key in file), None)
        is_ambiguous = key is None or (key == "arr_0" and "arr_1" in file)
        require(not is_ambiguous, f"{path} holds {list(file)}: name one of them '{COND}'")
        unused = [name for name in file if name != key]
        skipped = Counter({f"the arrays {', '.join(unused)}": len(unused)} if unused else {})
        return CondFile(path, file[key], skipped=skipped)


def _read_image(path: Path, form: Form) -> CondFile:
    channels, height, width = form.shape
    image = decoding.decode(path.read_bytes(), str(path), channels, (height, width))
    if image.deep_peak is not None:
        ranges.check_peak(image.deep_peak, ranges.WORD, str(path))
    return CondFile(path, image.pixels, [path.name], skipped=image.passed or Counter())


def _read_directory(directory: Path, form: Form) -> CondFile:
    """Read every image below `directory` in the order of their names. Splits, masks and repeats do not apply."""
    skipped: Counter[str] = Counter()
    stamp = sources.fingerprint(directory, skipped)
    names = entries.names(directory, skipped)
    image_names = images.exclude_grids(directory, list(filter(decoding.is_image, names)), skipped)
    require(image_names, f"{directory} holds no images")
    images.count_by_suffix([name for name in names if not decoding.is_image(name)], skipped)
    channels: Any = form.shape[0]
    _, height, width = form.shape

    def read_rows() -> Rows:
        settings = DataSettings(str(directory), channels=channels)
        return images.from_names({directory: image_names}, settings, Counter(), (height, width))

    data = cached((os.fsencode(directory.resolve()), COND, form.shape), str(directory), read_rows, stamp)
    return CondFile(directory, data.values, image_names, skipped=skipped + Counter(data.passed))
