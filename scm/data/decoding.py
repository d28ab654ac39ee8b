"""One image file, as people have it, to upright 8-bit grey or sRGB."""

import io
import os
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

from scm.data import ranges
from scm.errors import explained, optional, require

HEIF = (".heic", ".heif")
EXTENSIONS = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".bmp",
    ".tif",
    ".tiff",
    ".gif",
    ".avif",
    ".ppm",
    ".pgm",
    *HEIF,
}
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF"]
MOST_PIXELS = 150_000_000
PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS is the limit


@dataclass
class Decoded:
    pixels: np.ndarray  # C x H x W bytes
    deep_peak: float | None  # the largest value, if the file has over 8 bits
    revised: bool  # whether its colours were converted, or it is of a format that runs of format 1 passed over
    passed: Counter[str] | None
    size: tuple[int, int]  # the file's own height and width, upright


def is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in EXTENSIONS


@cache
def allow_heif() -> None:
    optional("pillow_heif", "heic").register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    FORMATS.append("HEIF")


def decode(
    content: bytes,
    name: str,
    channels: int | None = None,
    size: tuple[int, int] | None = None,
    limits: tuple[int, int] | None = None,
    ground: str = "white",
) -> Decoded:
    """Anything transparent is laid over `ground`. `limits` are the values of black and white."""
    if name.lower().endswith(HEIF):
        allow_heif()
    with explained(f"cannot read the image {name}"):
        image: Image.Image = Image.open(io.BytesIO(content), formats=FORMATS)
        sides = f"{image.width}x{image.height}"
        require(image.width * image.height <= MOST_PIXELS, f"{name} is {sides}, over {MOST_PIXELS:,} pixels")
        kind = image.format
        profile = image.info.get("icc_profile")
        passed = None
        if isinstance(image, TiffImagePlugin.TiffImageFile):
            _check_tiff(image, name, channels)
        elif kind not in ("JPEG", "MPO") and (frames := getattr(image, "n_frames", 1)) > 1:  # an MPO's are previews
            passed = Counter({"further frames of animations": frames - 1})
        ImageOps.exif_transpose(image, in_place=True)
        own = image.height, image.width
        image, peak = _in_bytes(image, name, limits)
        try:
            transform = _to_srgb(profile, image.mode == "CMYK") if profile else None
        except (OSError, ImageCms.PyCMSError):
            transform = None
            passed = Counter({"colour profiles that are damaged": 1})
        if transform and transform.input_mode == "L" and image.mode not in ("L", "LA"):
            transform = None  # a grey profile says nothing of colours
        if transform:  # after shrinking, when few pixels are left
            image = image if image.mode == "CMYK" else flattened(image, len(transform.input_mode), ground)
            image = transform.apply(_resized(image, size))
        pixels = fitted(flattened(image, channels or 3, ground), size)
    return Decoded(pixels, peak, bool(transform) or kind == "HEIF", passed, own)


def _check_tiff(image: TiffImagePlugin.TiffImageFile, name: str, channels: int | None) -> None:
    advice = "which may be samples, bands or previews: save each sample as a file, or all of them as an .npy"
    require(image.n_frames == 1, f"{name} has {image.n_frames} pages, {advice}")
    bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    alpha = tuple(image.tag_v2.get(TiffImagePlugin.EXTRASAMPLES, ())) in ((1,), (2,))
    plain = bands <= 3 or image.mode == "CMYK" or alpha or channels
    require(plain, f"{name} has {bands} bands: give data.channels=3 for its colours, or an .npy to keep them all")


def _in_bytes(image: Image.Image, name: str, limits: tuple[int, int] | None) -> tuple[Image.Image, float | None]:
    """And the largest value of an image that has over 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        require(limits or image.mode != "F", f"{name} holds floats, whose range is unknown: give data.range")
        values = np.asarray(image)
        return Image.fromarray(ranges.to_bytes(values, limits or (0, ranges.WORD), name)), values.max().item()
    if limits and limits[1] <= ranges.BYTE and image.mode != "1":  # a wider range is that of the deeper files
        return Image.fromarray(ranges.to_bytes(np.asarray(image.convert("RGB")), limits, name)), None
    return image, None


@lru_cache(64)
def _to_srgb(content: bytes, cmyk: bool) -> Any:
    """None for a profile that changes nothing, as sRGB's own many copies do, or that is not for such an image."""
    profile = ImageCms.ImageCmsProfile(io.BytesIO(content))
    mode = PROFILE_MODES.get(profile.profile.xcolor_space.strip())
    if not mode or (mode == "CMYK") != cmyk:
        return None
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    chart = Image.frombytes(mode, (256, 1), np.random.RandomState(0).bytes(256 * len(mode)))
    change = np.asarray(transform.apply(chart)).astype(int) - np.asarray(chart.convert("RGB"))
    return transform if abs(change).max() > 1 else None


def flattened(image: Image.Image, channels: int, ground: str = "white") -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, ground), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _resized(image: Image.Image, size: tuple[int, int] | None) -> Image.Image:
    if size and size != (image.height, image.width):
        return ImageOps.fit(image, (size[1], size[0]), Image.Resampling.LANCZOS)
    return image


def fitted(image: Image.Image, size: tuple[int, int] | None) -> np.ndarray:
    """C x H x W bytes, cropped at the centre and resized if a height and width are given."""
    image = _resized(image, size)
    return np.array(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
