"""Many encoded images, from folders and archives, to samples of one size."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from posixpath import splitext
from typing import Any

from scm.data import decoding, entries, layout, ranges
from scm.data.caption_files import CaptionFiles, has_sidecars
from scm.data.captions import CaptionCollector
from scm.data.dataset import DataSettings, Rows
from scm.data.parts import Notes, Parts, Samples
from scm.data.repeats import get_repeat_counts
from scm.errors import UserError, require
from scm.runtime.files import GRID_MARK, cache_folder, write_text

MOST_NAMED = 50  # unreadable images in the message; all of them are listed in a file
FILES_A_PART = 4096
Size = tuple[int, int]  # height and width
Encoded = tuple[int, str, bytes]  # a row, a name for messages, and a file's content


def from_files(
    contents: dict[Path, list[str]], settings: DataSettings, passed: Counter[str], outer_names: Sequence[str] = ()
) -> Rows:
    """`contents` has the names in a directory, in an archive, or in each shard. `outer_names` are beside the shards."""
    images = {}
    label_files = {}
    collector = CaptionCollector(settings.caption)
    unmatched_rows_error = None
    revised = has_masks = False
    for source, names in contents.items():
        found = list(filter(decoding.is_image, names))
        split_names = _list_split_images(source, found, passed)
        images[source] = layout.exclude_masks(split_names, passed)
        revised |= len(split_names) < len(found)
        has_masks |= len(images[source]) < len(split_names)
        label_files[source] = layout.label_files(names) if settings.labels else []
        unused_names = set(names).difference(found, label_files[source])
        if settings.captions:
            caption_files = CaptionFiles(source, names, images[source], passed)
            caption_files.collect_captions(collector, outer_names)
            unmatched_rows_error = unmatched_rows_error or caption_files.describe_unmatched_rows()
            unused_names -= caption_files.used_names
        count_by_suffix(unused_names, passed)
    count = sum(map(len, images.values()))
    others = f", only {', '.join(passed)}" if passed else ""
    require(count, f"{settings.source} holds no images ({', '.join(sorted(decoding.EXTENSIONS))}){others}")
    rows = from_names(images, settings, passed)
    rows.revised = revised
    rows.unmatched_rows_error = unmatched_rows_error
    if settings.labels:
        rows.labels, rows.classes = layout.labels(images, label_files, passed)
    else:
        rows.repeats = _get_repeats(contents, images, settings, passed)
    rows.differs_from_format_2 = has_masks or len(set(rows.repeats)) > 1
    collector.update_rows(rows)
    return rows


def _get_repeats(
    contents: dict[Path, list[str]], images: dict[Path, list[str]], settings: DataSettings, skipped: Counter[str]
) -> list[int]:
    """Repeats apply only to captioned data. In other data, names such as 0_real and 1_fake number the classes."""
    repeats = get_repeat_counts([name for names in images.values() for name in names])
    if not repeats or settings.captions or any(has_sidecars(contents[source], images[source]) for source in images):
        return repeats
    if len(set(repeats)) > 1:
        skipped["repeat counts in directory names, since the data has no captions"] = len(set(repeats))
    return []


def listed(source: Path, names: list[str], passed: Counter[str]) -> list[str]:
    """Of the names in a folder or an archive, the pictures to train on."""
    return layout.exclude_masks(_list_split_images(source, list(filter(decoding.is_image, names)), passed), passed)


def _list_split_images(source: Path, image_names: list[str], skipped: Counter[str]) -> list[str]:
    return layout.training_images(exclude_grids(source, image_names, skipped), source, skipped)


def from_names(
    images: dict[Path, list[str]], settings: DataSettings, passed: Counter[str], size: Size | None = None
) -> Rows:
    """In the order of their names. `size` overrides the square of `settings.size`."""
    if any(name.lower().endswith(decoding.HEIF) for names in images.values() for name in names):
        decoding.allow_heif()

    pieces = []  # each a source, the row of its first name, and those names
    for (source, names), first in zip(images.items(), accumulate(map(len, images.values()), initial=0)):
        step = FILES_A_PART if entries.can_skip(source) else max(1, len(names))
        pieces += [(source, first + start, names[start : start + step]) for start in range(0, len(names), step)]
    reader = lru_cache(1)(entries.reader)

    def encoded(number: int) -> Iterator[Encoded]:
        source, first, names = pieces[number]
        row = {name: index for index, name in enumerate(names, first)}
        home = f"{source}/"
        return ((row[name], home + name, content) for name, content in reader(source)(row))

    return decoded([len(names) for *_, names in pieces], encoded, settings, passed, size)


def count_by_suffix(names: Iterable[str], passed: Counter[str]) -> None:
    suffixes = Counter(splitext(name)[1].lower() for name in sorted(names))
    for rank, (suffix, count) in enumerate(suffixes.most_common()):
        passed[f"{suffix} files" if suffix and rank < 8 else "other files"] += count


def exclude_grids(source: Path, names: list[str], passed: Counter[str]) -> list[str]:
    """`scm sample` writes into the current folder, which may be the data's."""
    if not source.is_dir() or not any(name.lower().endswith(".png") for name in names):
        return names
    grids = set()
    mark = GRID_MARK.encode()
    for name, entry in entries.walk(str(source), Counter()):
        if name.lower().endswith(".png"):
            file = os.open(entry, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            if mark in os.read(file, 128):
                grids.add(name)
            os.close(file)
    if grids:
        passed["grids that scm drew"] = len(grids)
    return [name for name in names if name not in grids]


def decoded(
    sizes: list[int],
    files: Callable[[int], Iterable[Encoded]],
    settings: DataSettings,
    passed: Counter[str],
    size: Size | None = None,
) -> Rows:
    """`files` gives each part by its number."""
    require(settings.channels != 4, "data.channels=4 is for arrays: image files give grey or RGB")
    if size is None and settings.size:
        size = settings.size, settings.size

    def conclude(parts: list[Notes]) -> None:
        _check_together(parts, settings)
        rows.revised |= any(notes["revised"] for notes in parts)
        for notes in parts:
            rows.passed.update(notes["passed"])

    parts = Parts(sizes, lambda number, notes: _samples(files(number), settings, size, notes), conclude)
    rows = Rows(sum(sizes), parts, passed=passed)
    return rows


def _samples(files: Iterable[Encoded], settings: DataSettings, size: Size | None, notes: Notes) -> Samples:
    """It notes the peak of the files of 8 bits, and that of the deeper ones."""
    notes.update(first=None, problems=[], passed=Counter(), revised=False, peak=None, deep_peak=None)
    for row, name, image in _each(files, settings, size):
        if isinstance(image, UserError):
            notes["problems"].append(str(image))
            continue
        notes["first"] = notes["first"] or (name, image.pixels.shape)
        _check_size((name, image.pixels.shape), notes["first"])
        if image.deep_peak is not None:
            notes["deep_peak"] = max(notes["deep_peak"] or 0, image.deep_peak)
        elif not ranges.fills(notes["peak"] or 0, ranges.BYTE):
            notes["peak"] = max(notes["peak"] or 0, int(image.pixels.max()))
        notes["revised"] |= image.revised
        if image.passed:
            notes["passed"] += image.passed
        if not notes["problems"]:
            yield row, image.pixels


def _check_size(image: Any, first: Any) -> None:
    """Each is a name and a shape."""
    if image[1] != first[1]:
        sizes = "{} is {}x{}, {} {}x{}".format(image[0], *image[1][:0:-1], first[0], *first[1][:0:-1])
        raise UserError(f"{sizes}: set data.size to bring them to one size")


def _check_together(parts: list[Notes], settings: DataSettings) -> None:
    firsts = [notes["first"] for notes in parts if notes["first"]]
    for image in firsts:
        _check_size(image, firsts[0])
    _refuse([problem for notes in parts for problem in notes["problems"]])
    peaks = {
        full: max(found)
        for full, key in ((ranges.BYTE, "peak"), (ranges.WORD, "deep_peak"))
        if (found := [notes[key] for notes in parts if notes[key] is not None])
    }
    if not settings.range:
        for full, peak in peaks.items():
            ranges.check_peak(peak, full, str(settings.source))
    elif settings.range[1] > ranges.BYTE:
        why = "Pillow keeps only the upper 8 bits of deeper colour images, so give those as an .npy"
        require(ranges.WORD in peaks, f"data.range passes 255, and no image in {settings.source} does. {why}")


def _refuse(problems: list[str]) -> None:
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        message = f"{len(problems):,} images cannot be used: {'; '.join(problems[:MOST_NAMED])}"
        if len(problems) > MOST_NAMED:
            listing = cache_folder("data") / "unusable.txt"
            write_text(listing, "".join(f"{problem}\n" for problem in problems))
            message += f"; {listing} lists them all"
        raise UserError(message)


def _each(
    files: Iterable[Encoded], settings: DataSettings, size: Size | None
) -> Iterator[tuple[int, str, decoding.Decoded | UserError]]:
    def decode(file: Encoded) -> tuple[int, str, decoding.Decoded | UserError]:
        row, name, content = file
        try:
            return row, name, decoding.decode(content, name, settings.channels, size, settings.range)
        except UserError as error:
            return row, name, UserError(str(error))  # without its traceback, which holds the file's content

    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
        for batch in _batches(files):
            # A small image decodes in less time than it takes to hand it to a thread.
            large = len(batch[0][2]) > 8192
            yield from pool.map(decode, batch) if large else map(decode, batch)


def _batches(files: Iterable[Encoded]) -> Iterator[list[Encoded]]:
    batch = []
    held = 0
    for file in files:
        batch.append(file)
        held += len(file[2])
        if len(batch) == 256 or held > 2**27:
            yield batch
            batch = []
            held = 0
    if batch:
        yield batch
