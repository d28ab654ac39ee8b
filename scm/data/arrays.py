"""Readers of arrays: `.npy`, `.npz`, and whatever else is already numbers."""

from pathlib import Path

import numpy as np
from PIL import Image

from scm.conditions.given import COND
from scm.data import captions, decoding, ranges
from scm.data.dataset import DataSettings, Rows
from scm.errors import require

VALUE_KEYS = ("arr_0", "images", "x", "X", "data", "x_train")
LABEL_KEYS = ("arr_1", "labels", "y", "y_train")
MOST_CLASSES = 100_000


def from_numpy(path: Path, settings: DataSettings) -> Rows:
    if path.suffix.lower() == ".npy":
        return from_array(np.load(path, mmap_mode="r"), None, settings)
    with np.load(path) as arrays:
        written = captions.find_caption_columns(arrays) if settings.captions else []
        others = (*LABEL_KEYS, *written, COND)
        keys = [key for key in VALUE_KEYS if key in arrays] or [key for key in arrays if key not in others]
        advice = f"name only the samples 'images' or 'x', and name an observation '{COND}'"
        require(len(keys) == 1, f"{path} holds {list(arrays)}: {advice}")
        label_keys = [key for key in LABEL_KEYS if key in arrays]
        require(len(label_keys) < 2 or not settings.labels, f"{path} holds two arrays of labels: {label_keys}")
        rows = from_array(arrays[keys[0]], arrays[label_keys[0]] if label_keys else None, settings)
        used = [*keys, *written, COND, *(label_keys if settings.labels else [])]
        if unused := [key for key in arrays if key not in used]:
            rows.passed[f"the arrays {', '.join(unused)}"] = len(unused)
        if settings.captions:
            unread = [] if written else [key for key in unused if key not in LABEL_KEYS]
            cause = captions.describe_unread_columns(unread)
            _add_captions(rows, {name: arrays[name] for name in written}, path, settings.caption, cause)
        return rows


def _add_captions(
    rows: Rows, arrays: dict[str, np.ndarray], path: Path, default_caption: str | None, cause: str | None
) -> None:
    for name, array in arrays.items():
        require(array.shape == (rows.count,), f"{path} has {rows.count} samples, and {name} of shape {array.shape}")
    columns = {name: array.tolist() for name, array in arrays.items()}
    collector = captions.CaptionCollector(default_caption)
    for index in range(rows.count):
        location = f"sample {index} of {path}"
        caption = captions.merge_caption_columns({name: cells[index] for name, cells in columns.items()}, location)
        collector.add_caption(caption, location, cause)
    collector.update_rows(rows)


def from_array(
    values: np.ndarray, labels: np.ndarray | None, settings: DataSettings, names: list[str] | None = None
) -> Rows:
    require(values.dtype.kind in "fiub", f"the array holds {values.dtype}, not real numbers")
    most = 5 if settings.captions else 4  # a pipeline's video
    require(1 <= values.ndim <= most and values.size, f"cannot take an array of shape {values.shape} as samples")
    values, layout = _channels_first(values)
    rows = Rows(len(values), values)
    if settings.labels:
        require(labels is not None, "data.labels=true, but the source has no labels; an .npz holds them as 'labels'")
        rows.labels, rows.classes = numbered(np.asarray(labels), len(values), names)
    four_bands = values.ndim == 4 and values.shape[1] == 4
    require(settings.channels != 4 or four_bands, f"data.channels=4 needs an array of four bands, not {values.shape}")
    if values.ndim == 4 and settings.channels != 4 and (pixels := _as_bytes(values, settings.range)) is not None:
        ambiguous = four_bands and not settings.channels and pixels[:, 3].min() < 255
        advice = "give data.channels=4 to keep it, or data.channels=3 if it is alpha"
        require(not ambiguous, f"the array has a fourth band, which may be data or transparency: {advice}")
        channels = settings.channels or (1 if values.shape[1] == 1 else 3)
        size = (settings.size, settings.size) if settings.size else (values.shape[2], values.shape[3])
        rows.samples = pixels
        rows.revised = settings.range is not None
        if (channels, *size) != values.shape[1:]:
            images = (Image.fromarray(x[0] if len(x) == 1 else x.transpose(1, 2, 0)) for x in pixels)
            rows.samples = enumerate(decoding.fitted(decoding.flattened(x, channels), size) for x in images)
        return rows
    require(not settings.range, "data.range is for integer pixels, and this data keeps its own scale")
    kept = values.ndim != 4 or settings.size is None or values.shape[2:] == (settings.size,) * 2
    require(kept, f"float data of shape {values.shape[1:]} is never resized: set data.size=null")
    rows.layout = layout
    if values.dtype == np.uint8:  # bytes that are no pixels
        rows.samples = values.astype(np.float32)
    return rows


def _channels_first(values: np.ndarray) -> tuple[np.ndarray, str]:
    if values.ndim <= 2:
        return values.reshape(len(values), -1), "first"
    if values.ndim == 3:
        return values[:, None], "none"
    if values.ndim == 5:
        return values, "first"
    _, a, b, c = values.shape
    first, last = (a <= 4, c <= 4) if (a <= 4) != (c <= 4) else (b == c, a == b)
    require(first != last, f"cannot tell which axis of the array {values.shape} has the channels")
    return (values, "first") if first else (values.transpose(0, 3, 1, 2), "last")


def _as_bytes(values: np.ndarray, limits: tuple[int, int] | None) -> np.ndarray | None:
    """Integer images as bytes; None for what are no pixels."""
    if values.dtype.kind == "f" or values.shape[1] not in (1, 3, 4):
        return None
    if limits:
        return ranges.to_bytes(values, limits, "the array")
    if values.dtype.kind == "b":
        return values.astype(np.uint8) * 255
    if values.dtype == np.uint8:  # the first samples usually settle it, and a large array is then not read
        if not ranges.fills(values[:64].max(), ranges.BYTE):
            ranges.check_peak(values.max(), ranges.BYTE, "the array")
        return values
    peak = values.max()
    if values.min() < 0 or (peak > ranges.BYTE and values.dtype != np.uint16):
        return None
    full = ranges.BYTE if peak <= ranges.BYTE else ranges.WORD
    ranges.check_peak(peak, full, "the array")
    return values.astype(np.uint8) if full == ranges.BYTE else ranges.to_bytes(values, (0, full), "the array")


def numbered(labels: np.ndarray, count: int, names: list[str] | None = None) -> tuple[list[int], list[str]]:
    """Labels as indices, and the name of each class."""
    require(labels.size == count, f"there are {count} samples, but labels of shape {labels.shape}")
    labels = labels.ravel()
    if labels.dtype.kind in "OUS":
        classes, indices = np.unique(labels.astype(str), return_inverse=True)
        return indices.tolist(), classes.tolist()
    valid = (labels >= 0) & (labels < (len(names) if names else MOST_CLASSES)) & (labels == np.floor(labels))
    require(valid.all(), f"the label {labels[valid.argmin()]} of sample {valid.argmin()} is out of range")
    return labels.astype(int).tolist(), names or [str(label) for label in range(int(labels.max()) + 1)]
