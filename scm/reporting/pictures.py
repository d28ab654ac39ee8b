"""Samples as pictures: bytes, grids and scatter plots."""

import math
import textwrap
import unicodedata
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin
from torch import Tensor

from scm.data.form import Form, to_bytes
from scm.reporting import plots
from scm.reporting.fonts import find_font
from scm.runtime.files import replacing, write_text

CAPTION_WIDTH = 128  # pixels at least
LEAST_SIDE = 64  # of a sample in a grid
MOST_WIDTH = 2048  # to which a grid is enlarged


def to_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def grid(pixels: Tensor, columns: int | None = None) -> Image.Image:
    """N x C x H x W bytes side by side, with a line between them. Small ones are enlarged by a whole factor."""
    columns = columns or math.ceil(math.sqrt(len(pixels)))
    height, width = pixels.shape[2:]
    times = max(1, min(math.ceil(LEAST_SIDE / min(height, width)), MOST_WIDTH // (columns * width)))
    pixels = pixels.repeat_interleave(times, 2).repeat_interleave(times, 3)
    framed = torch.nn.functional.pad(pixels, (1, 1, 1, 1, 0, 0, 0, -len(pixels) % columns), value=255)
    return to_image(rearrange(framed, "(row column) c h w -> c (row h) (column w)", column=columns))


def overview(
    samples: Tensor,
    form: Form,
    columns: int | None = None,
    captions: Sequence[str] = (),
    real: Tensor | None = None,
    conds: Tensor | None = None,
) -> Image.Image:
    """One picture of many samples: a grid of images, a row of frames for each video, or a plot.

    A plot has the `real` samples beside it. In a grid, each sample has its picture of `conds` to its left.
    """
    if plots.suits(form):
        return plots.of(samples, form, real)
    pixels = tiles(samples, form)
    if samples.ndim == 5:
        return grid(pixels, 1)
    if conds is not None and form.cond:
        pixels = torch.cat([x.expand(-1, 3, -1, -1) for x in (_pixels(conds, form.cond), pixels)], dim=3)
    return grid(torch.stack(list(map(_captioned, pixels, captions, count(1)))) if captions else pixels, columns)


def tiles(samples: Tensor, form: Form) -> Tensor:
    """N x C x H x W bytes. A video has its frames side by side."""
    pixels = _pixels(form.channels_first(samples) if not form.pictures else samples, form)
    return rearrange(pixels, "n c frame h w -> n c h (frame w)") if pixels.ndim == 5 else pixels


def _pixels(x: Tensor, form: Form) -> Tensor:
    """Bytes, from samples with their channels first. Floats fill the range."""
    if not form.pictures:
        x = x[:, : 3 if x.shape[1] >= 3 else 1]
        x = (x - x.min()) / (x.max() - x.min()) * 2 - 1
    return x if x.dtype == torch.uint8 else to_bytes(x)


def _captioned(pixels: Tensor, caption: str, number: int) -> Tensor:
    """With the text below it, or its `number` if no font can draw the text. A small picture is enlarged to fit."""
    text = caption if find_font(caption) else f"[{number}] in the .captions.txt file"
    image = to_image(pixels).convert("RGB")
    times = math.ceil(CAPTION_WIDTH / image.width)
    width, height = times * image.width, times * image.height
    size = max(11, width // 40)
    tile = Image.new("RGB", (width, height + 4 * size), "white")
    tile.paste(image.resize((width, height), Image.Resampling.NEAREST))
    font = ImageFont.truetype(str(find_font(text)), size)
    has_wide_characters = any(unicodedata.east_asian_width(character) in "WF" for character in text)
    column_count = int((width - 2) / size * (1 if has_wide_characters else 1.7))
    lines = textwrap.wrap(text, column_count)
    if len(lines) > 3:  # `max_lines` would drop all of a last line that has no spaces
        lines[2:] = [f"{lines[2][: column_count - 3]}..."]
    ImageDraw.Draw(tile).multiline_text((2, height + 1), "\n".join(lines), "black", font, spacing=2)
    return torch.from_numpy(np.array(tile)).permute(2, 0, 1)


def save_captions(captions: Sequence[str], image_path: Path) -> None:
    """Write the full captions of a grid beside it, numbered in reading order."""
    lines = (f"[{number}] {' '.join(caption.split())}\n" for number, caption in enumerate(captions, 1))
    write_text(image_path.with_suffix(".captions.txt"), "".join(lines))


def save(image: Image.Image, path: Path, mark: str | None = None, **texts: str) -> None:
    notes = PngImagePlugin.PngInfo()
    if mark:
        notes.add_text("Software", mark)
    for key, text in texts.items():
        notes.add_text(key, text)
    with replacing(path) as partial:
        image.save(partial, format="PNG", compress_level=3, pnginfo=notes)
