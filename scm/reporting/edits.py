"""Editing image files: reading them as the model's data was read, and writing the results."""

import math
import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from scm.data import decoding, entries, ranges
from scm.data.decoding import Decoded
from scm.data.form import to_bytes
from scm.errors import require
from scm.models.editing import check, edit
from scm.models.model import Model
from scm.reporting import pictures
from scm.runtime.console import counted, progress, say
from scm.runtime.files import MARK, check_replaceable, names_a_file

Size = tuple[int, int]  # height and width


def edit_files(model: Model, source: Path, task: str, out: Path, mask: Path | None = None, **options: Any) -> int:
    """Edit an image or a folder of them into `out`, and return their number."""
    shape = check(model, task, mask is not None)
    require(source.exists(), f"no such image: {source}")
    targets = _targets(source, out)
    inputs = {path.resolve() for path in (*targets, *([mask] if mask else []))}
    require(not inputs & {path.resolve() for path in targets.values()}, f"--out {out} would overwrite an input")
    if source.is_dir():
        taken = [path for path in targets.values() if os.path.lexists(path)]
        require(
            not taken,
            f"{len(taken)} files in {out} would be replaced, such as {min(taken, default='')}: choose another --out",
        )
    else:
        check_replaceable(out)
    size = _input_size(next(iter(targets)), task, shape, model.info.form.range)
    images = {path: _read(path, shape[0], size, model.info.form.range) for path in targets}
    for path, image in images.items():
        small = task == "upscale" and (image.size[0] < size[0] or image.size[1] < size[1])
        require(not small, f"{path} is smaller than the images before it: upscale it apart")
    if resized := sum(image.size != size for image in images.values()):
        say(f"Cropped {counted(resized, 'image')} at the centre and resized to {size[1]}x{size[0]}, as in training.")
    fill = _fill(mask, size, {path: image.size for path, image in images.items()}) if mask else None
    given = torch.from_numpy(np.stack([image.pixels for image in images.values()]))
    edited = edit(model, given / 127.5 - 1, task, fill, **options)
    with progress("Writing", len(targets)) as advance:
        for path, pixels in zip(targets.values(), to_bytes(edited)):
            pictures.save(pictures.to_image(pixels), path, MARK)
            advance()
    return len(targets)


def _targets(source: Path, out: Path) -> dict[Path, Path]:
    if not source.is_dir():
        require(out.suffix.lower() == ".png", f"--out must be a .png, which keeps every pixel, and is {out}")
        return {source: out}
    require(not names_a_file(out) and not out.is_file(), f"{source} is a folder, so --out must be one too")
    require(not out.resolve().is_relative_to(source.resolve()), f"--out {out} must lie outside {source}")
    found = [(name, Path(entry)) for name, entry in entries.walk(str(source), Counter())]
    targets = {path: (out / name).with_suffix(".png") for name, path in found if decoding.is_image(name)}
    require(targets, f"{source} holds no images")
    if len(set(targets.values())) < len(targets):  # a.jpg and a.png
        targets = {path: target.with_name(f"{os.path.basename(path)}.png") for path, target in targets.items()}
    return targets


def _input_size(first: Path, task: str, shape: tuple[int, ...], limits: Any) -> Size:
    """The model's own. To upscale, the largest whole fraction of that which the first image can fill."""
    _, height, width = shape
    if task != "upscale":
        return height, width
    has = _read(first, shape[0], None, limits).size
    sizes = [(height // k, width // k) for k in range(2, height + 1) if height % k == width % k == 0]
    filled = [size for size in sizes if size[0] <= has[0] and size[1] <= has[1]]
    require(filled, f"{first} is {has[1]}x{has[0]}, and fills no whole fraction of the model's {width}x{height}")
    return filled[0]


def _fill(mask: Path, size: Size, images: dict[Path, Size]) -> Tensor:
    """A mask of the images' shape is cropped as they are. A pixel is filled if any of it is marked."""
    levels = _read(mask, 1, ground="black").pixels[0]
    height, width = levels.shape
    for path, (its_height, its_width) in images.items():
        alike = levels.shape == size or math.isclose(height / width, its_height / its_width, rel_tol=0.01)
        neither = f"neither the shape of {path}, {its_width}x{its_height}, nor the model's size"
        require(alike, f"the mask {mask} is {width}x{height}: {neither}")
    marked = levels > (127 if levels.max() > 1 else 0)  # a mask of 0 and 1 marks with its ones
    fill = np.asarray(ImageOps.fit(Image.fromarray(marked).convert("F"), size[::-1], Image.Resampling.BOX)) > 0
    where = " in the part that the crop keeps" if marked.any() else ""
    require(fill.any(), f"the mask {mask} has no white{where}, which marks what to fill")
    return torch.from_numpy(fill)


def _read(path: Path, channels: int, size: Size | None = None, limits: Any = None, ground: str = "white") -> Decoded:
    """`limits`, the range of the model's data, hold for a file that would otherwise look black."""
    decode = partial(decoding.decode, path.read_bytes(), str(path), channels, ground=ground)
    image = decode(size)
    peak, full = (image.pixels.max(), ranges.BYTE) if image.deep_peak is None else (image.deep_peak, ranges.WORD)
    if limits and not ranges.fills(peak, full):
        return decode(size, limits)
    dark = full == ranges.WORD and peak and not ranges.fills(peak, full)
    require(not dark, f"the 16-bit pixels of {path} reach only {peak}, which would look black: save it in 8 bits")
    return image
