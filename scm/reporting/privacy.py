"""Removing local directories from text that is made to be shared."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Any

# The start of a POSIX, Windows, UNC or home path, or of a relative path that leaves the working directory.
PATH_PREFIX = r"(?:[A-Za-z]:|~[\w.-]*|\.\.)?[/\\]"
EMBEDDED_DIRECTORY = re.compile(rf"(?<![^\s=,'\"(\[]){PATH_PREFIX}(?:[^/\\=,\"\n]*[/\\])*(?=[^\s/\\])")
MODEL_DIRECTORY = re.compile(r"model|best|teacher|tuned(-\d+)?|config\.json|model\.safetensors")


def shorten_path(path: str) -> str:
    """Reduce an absolute path to its last component; `RUN/best` keeps both. Hub ids and relative paths stay."""
    if not re.match(PATH_PREFIX, path):
        return path
    parts = PureWindowsPath(path).parts  # which splits at both separators
    start = len(parts) - 1
    while start > 1 and MODEL_DIRECTORY.fullmatch(parts[start]):
        start -= 1
    return "/".join(parts[start:])


def shorten_nested_paths(value: Any) -> Any:
    """Apply `shorten_path` to each string in a setting's value."""
    if isinstance(value, dict):
        return {key: shorten_nested_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(shorten_nested_paths, value))
    return shorten_path(value) if isinstance(value, str) else value


def remove_directories(text: str) -> str:
    """Reduce each absolute path within `text` to its last component."""
    return EMBEDDED_DIRECTORY.sub("", text)


def number_duplicates(names: Iterable[str]) -> list[str]:
    """Append its 1-based position to each name that occurs more than once."""
    names = list(names)
    counts = Counter(names)
    return [f"{name} ({position})" if counts[name] > 1 else name for position, name in enumerate(names, 1)]
