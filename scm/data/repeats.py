"""kohya's directory names. `20_red cat` repeats its images 20 times per epoch, with the default caption "red cat"."""

import re
from functools import lru_cache

# A year, a date or a zero-padded index, as in 2024_trip or 001_scene, is not a repeat count.
REPEAT_DIRECTORY = re.compile(r"(\d\d?|[1-9]\d\d|1000)_(.*)", re.ASCII)


@lru_cache(1024)
def _match_directory(directory: str) -> re.Match[str] | None:
    """Match the innermost component that has a repeat count."""
    return next(filter(None, map(REPEAT_DIRECTORY.fullmatch, reversed(directory.split("/")))), None)


def get_directory_caption(image_name: str) -> str | None:
    match = _match_directory(image_name.rpartition("/")[0])
    return (" ".join(match[2].split()) or None) if match else None


def get_repeat_counts(image_names: list[str]) -> list[int]:
    """Return each image's repeat count, which is 1 outside such a directory, or [] if none has a positive count."""
    matches = [_match_directory(name.rpartition("/")[0]) for name in image_names]
    counts = [int(match[1]) if match else 1 for match in matches]
    return counts if any(matches) and any(counts) else []
