"""Parsers of the metadata file in a Hugging Face image directory: CSV, JSON Lines or Parquet."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from posixpath import basename
from typing import Any, NamedTuple

from scm.data.captions import COLUMN_CHOICES, find_caption_columns, merge_caption_columns
from scm.data.text_files import decode_text
from scm.errors import UserError, explained, optional, require

METADATA_NAMES = "metadata.jsonl", "metadata.csv", "metadata.parquet"
FILE_COLUMN = "file_name"
DELIMITERS = ",;\t|"
SPREADSHEET_ERROR = re.compile(r"#(NAME\?|N/A|(REF|VALUE|DIV/0|NUM|NULL|SPILL|ERROR)!)|Err:5\d\d")
QUOTING_ADVICE = 'put its caption in quotes, and write each quote inside it as ""'
Record = tuple[str, dict[str, Any]]  # the location of a row, and its values by column


class MetadataRow(NamedTuple):
    location: str
    file_name: str
    caption: str | None


def is_metadata_file(name: str) -> bool:
    return basename(name).lower() in METADATA_NAMES


def parse_metadata(
    name: str, content: bytes, location: str, is_image_name: Callable[[str], bool], skipped: Counter[str]
) -> Iterator[MetadataRow]:
    """Yield the non-blank rows. `is_image_name` tells whether a CSV cell names an image of the source."""
    if name.lower().endswith(".parquet"):
        records = _parse_parquet(content, location)
    elif name.lower().endswith(".jsonl"):
        records = _parse_json_lines(decode_text(content, location), location)
    else:
        records = _parse_csv(decode_text(content, location), location, is_image_name, skipped)
    for row_location, record in records:
        values = {column.strip().lower(): value for column, value in record.items()}
        if not any(values.values()):
            continue
        file_name = values.get(FILE_COLUMN)
        if not (isinstance(file_name, str) and file_name.strip()):
            raise UserError(f"{row_location} needs a {FILE_COLUMN}, with the path of an image")
        captions = {column: record[column] for column in find_caption_columns(record)}
        if not captions:
            raise UserError(f"{row_location} has only {', '.join(record)}: name its caption {COLUMN_CHOICES}")
        yield MetadataRow(row_location, file_name.strip(), merge_caption_columns(captions, row_location))


def _parse_parquet(content: bytes, location: str) -> Iterator[Record]:
    """Yield nothing for a table without captions, which describes other properties of the images."""
    with explained(f"cannot read {location}"):
        file = optional("pyarrow.parquet", "parquet").ParquetFile(io.BytesIO(content))
        names = file.schema_arrow.names
        caption_columns = find_caption_columns(names)
        file_columns = [name for name in names if name.strip().lower() == FILE_COLUMN]
        records = file.read(file_columns + caption_columns).to_pylist() if caption_columns else []
    return ((f"row {index} of {location}", record) for index, record in enumerate(records))


def _parse_json_lines(text: str, location: str) -> Iterator[Record]:
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        line_location = f"line {line_number} of {location}"
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{line_location} is not valid JSON: {error.msg} (column {error.colno})") from None
        if not isinstance(record, dict):
            raise UserError(f"{line_location} must be a JSON object, with a {FILE_COLUMN} and a caption")
        yield line_location, record


def _find_header(lines: list[str], location: str) -> tuple[int, str]:
    """Return the index of the first line that has the column file_name, and its delimiter."""
    for index, line in enumerate(lines):
        if FILE_COLUMN not in line.lower():
            continue
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            if FILE_COLUMN in (cell.strip().strip('"').strip().lower() for cell in line.split(delimiter)):
                return index, delimiter
    first_line = f"line 1 is '{lines[0].strip()[:60]}'"
    raise UserError(f"{location} needs a {FILE_COLUMN} column in its header, as in '{FILE_COLUMN},text'; {first_line}")


def _split_csv_rows(lines: list[str], start: int, delimiter: str, location: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the cells of each row from the line index `start`, with the location of the row's first line."""
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start + 1
    try:
        for cells in reader:
            yield f"line {line_number} of {location}", cells
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {line_number} of {location} has a stray quote ({error}): {QUOTING_ADVICE}") from None


def _parse_csv(
    text: str, location: str, is_image_name: Callable[[str], bool], skipped: Counter[str]
) -> Iterator[Record]:
    if not text.strip():
        return
    lines = [line.rstrip(" ") + "\n" for line in text.split("\n")]  # strict parsing rejects a space after a quote
    header_index, delimiter = _find_header(lines, location)
    if title_count := sum(bool(line.strip(f" \n{DELIMITERS}")) for line in lines[:header_index]):
        skipped["lines above the header of metadata.csv"] += title_count
    rows = _split_csv_rows(lines, header_index, delimiter, location)
    header_location, header = next(rows)
    header = [name.strip().lower() for name in header]
    while not header[-1]:  # a spreadsheet pads every row to the widest one
        header.pop()
    caption_columns = find_caption_columns(header)
    for name in FILE_COLUMN, *caption_columns:
        require(header.count(name) < 2, f"{header_location} has the column {name} twice: keep one of them")
    for row_location, cells in rows:
        cells = [cell.strip() for cell in cells]
        for cell in cells:
            if "\n" in cell:
                _check_multiline_cell(cell, delimiter, row_location, is_image_name)
        if any(cells[len(header) :]):
            raise UserError(f"{row_location} has more cells than the header's {len(header)}: {QUOTING_ADVICE}")
        record: dict[str, Any] = dict.fromkeys(header) | dict(zip(header, cells))
        for column in caption_columns:
            if SPREADSHEET_ERROR.fullmatch(record[column] or ""):
                raise UserError(f"{row_location} has the spreadsheet error {record[column]} in place of a caption")
        yield row_location, record


def _check_multiline_cell(cell: str, delimiter: str, location: str, is_image_name: Callable[[str], bool]) -> None:
    """Two stray quotes form valid CSV, in which one cell contains all the rows between them."""
    if name := next(filter(is_image_name, cell.replace("\n", delimiter).split(delimiter)), None):
        raise UserError(f"{location} has a stray quote, which encloses the row of {name}: {QUOTING_ADVICE}")
