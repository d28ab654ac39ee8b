"""The caption rules that all source formats share: column names, normalization and defaults."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from scm.data.dataset import Rows
from scm.data.text_files import decode_text
from scm.errors import UserError, require

CAPTION_COLUMNS = "text", "caption", "prompt", "captions", "prompts", "txt"
COLUMN_CHOICES = f"{', '.join(CAPTION_COLUMNS[:-1])} or {CAPTION_COLUMNS[-1]}"


def find_caption_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in CAPTION_COLUMNS]


def normalize_caption(value: Any, location: str) -> str | None:
    """Return the caption in NFC on one line, or None if `value` is None."""
    if value is None:
        return None
    if not isinstance(value, str):
        raise UserError(f"the caption of {location} must be one text, and is {str(value)[:60]}")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        surrogate = f"the lone surrogate {value[error.start]!a}, which is an incomplete character"
        raise UserError(f"the caption of {location} contains {surrogate}: delete it") from None
    return " ".join(unicodedata.normalize("NFC", value).split())


def merge_caption_columns(values: Mapping[str, Any], location: str) -> str | None:
    """Return the caption of one row, given its value in each caption column. Non-empty values must be equal."""
    result = result_column = None
    for column, value in values.items():
        caption = normalize_caption(value, location)
        if result and caption and caption != result:
            raise UserError(f"{location} has different captions in both {result_column} and {column}: keep one column")
        if not result and caption is not None:
            result, result_column = caption, column
    return result


def describe_unread_columns(names: list[str]) -> str | None:
    """Return the likely cause of missing captions in a table whose text columns are `names`."""
    if not names:
        return None
    return f"Captions are not read from {', '.join(names)}: rename the one that holds them to {COLUMN_CHOICES}"


class CaptionCollector:
    """Collects one caption per sample, and counts those that are empty or filled with a default."""

    def __init__(self, default_caption: str | None) -> None:
        self.default_caption = normalize_caption(default_caption, "data.caption")
        self.captions: list[str] = []
        self.differs_from_format_2 = False
        self._counts: Counter[str] = Counter()
        self._first_locations: dict[str, str] = {}

    def add_caption(
        self, caption: str | None, location: str, cause: str | None = None, directory_caption: str | None = None
    ) -> None:
        """Append the normalized `caption` of the sample at `location`, or a default if it is None or empty.

        If a caption is missing, the error states its likely `cause`. It suggests data.caption only without one.
        """
        if caption:
            self.captions.append(caption)
            return
        default, category = self.default_caption, "filled from data.caption"
        if default is None:
            default, category = directory_caption, "filled from the directory name"
        if caption is None and default is None:
            advice = cause or "data.caption=TEXT gives one to every sample that has none"
            raise UserError(f"{location} has no caption. {advice}")
        category = category if default else "empty"
        self.captions.append(default or "")
        self.differs_from_format_2 |= caption == "" and bool(default)
        self._counts[category] += 1
        self._first_locations.setdefault(category, location)

    def get_notes(self) -> list[str]:
        return [f"{count:,} {name} (first: {self._first_locations[name]})" for name, count in self._counts.items()]

    def update_rows(self, rows: Rows) -> None:
        rows.captions = self.captions
        rows.caption_notes = self.get_notes()
        rows.differs_from_format_2 |= self.differs_from_format_2


def is_prompt_file(source: str | None) -> bool:
    return str(source).lower().endswith(".txt")


def prompts(path: Path) -> list[str]:
    """Read one prompt from each non-blank line."""
    lines = decode_text(path.read_bytes(), str(path)).splitlines()
    found = [prompt for line in lines if (prompt := normalize_caption(line, str(path)))]
    require(found, f"{path} holds no prompts")
    return found
