"""A CSV of numbers, with a sample a row, as spreadsheets and data frames save one."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scm.data.arrays import from_array
from scm.data.dataset import DataSettings, Rows
from scm.data.text_files import decode_text
from scm.errors import UserError, require

SUFFIXES = (".csv", ".tsv")
LABEL_COLUMNS = ("label", "labels", "class")
INDEX_COLUMNS = ("id", "index", "unnamed: 0")
NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be about 1, or over 1,000
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#{3})")  # and not a spreadsheet's error, such as #DIV/0!
MISSING_VALUE = r"[-+]?(nan|inf|infinity|∞)|n/?a|<na>|null|none|\?|#[a-z/0]+[!?]?|#+"
FORMATTED_NUMBER = r"[-+(]?[$€£]? ?\d[\d.,'\s]*[%$€£)]?"
INVALID_NUMBER = re.compile(f"{MISSING_VALUE}|{FORMATTED_NUMBER}", re.IGNORECASE)
Line = tuple[int, list[str]]


@dataclass(frozen=True)
class Table:
    values: np.ndarray
    labels: np.ndarray | None
    line_numbers: list[int]  # of each row of `values`
    empty_line_numbers: list[int]  # of the rows without values, as pandas writes a row of NaN
    header: list[str]  # empty strings if there is none
    skipped: Counter[str]


def from_table(path: Path, settings: DataSettings) -> Rows:
    table = read_table(path, settings.labels)
    rows = from_array(table.values, table.labels, settings)
    rows.passed = table.skipped + Counter({"rows without values": len(table.empty_line_numbers)})
    return rows


def read_table(path: Path, with_labels: bool = False) -> Table:
    text = decode_text(path.read_bytes(), str(path)).replace("\N{MINUS SIGN}", "-")
    all_lines, separator = _split_lines(text, path)
    passed: Counter[str] = Counter()
    header, lines = _split_header([line for line in all_lines if any(line[1])], path, passed)
    names = [name.lower() for name in header]
    labelled = [column for column, name in enumerate(names) if name in LABEL_COLUMNS]
    needs = f"data.labels=true needs one column named label in {path}"
    require(len(labelled) == 1 or not with_labels, needs)
    numbers = []
    for column, name in enumerate(names):
        cells = [row[column] for _, row in lines]
        if name in INDEX_COLUMNS or (name == "" and column == 0 and any(names)):
            passed["columns that number the rows"] += 1
        elif column in labelled and not with_labels:
            passed["columns of labels, since data.labels=false"] += 1
        elif column in labelled or not (name or any(cells)):
            continue
        elif not any(cells):
            passed[f"the empty column '{header[column]}'"] += 1
        elif name and not any(re.search(r"\d", cell) for cell in cells):
            passed[f"the column of text '{header[column]}'"] += 1
        else:
            numbers.append(column)
    require(numbers, f"{path} holds no column of numbers")
    labels = _labels(lines, labelled[0], path) if with_labels else None
    values = _numbers(lines, numbers, separator, path)
    line_numbers = [number for number, _ in lines]
    return Table(values, labels, line_numbers, _find_empty_rows(all_lines, line_numbers, len(header)), header, passed)


def _split_lines(text: str, path: Path) -> tuple[list[Line], str]:
    """Return all rows except comments, with their line numbers, and the separator of their cells."""
    kept = [line for line in text.splitlines() if line.strip(" \t,;|") and not COMMENT.match(line)]
    middle = re.sub(r'"[^"]*"', "", kept[len(kept) // 2].strip() if kept else "")
    separator = next((mark for mark in ";|\t, " if mark in middle), ",")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    lines = []
    line_number = 1
    try:
        for row in reader:
            if reader.line_num > line_number and _contains_row(row, separator):
                raise csv.Error("the quoted cell contains further rows")
            if not (row and COMMENT.match(row[0])):
                lines.append((line_number, [cell.strip() for cell in row]))
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"line {line_number} of {path} has a stray quote ({error}): delete or close it") from None
    return lines, separator


def _contains_row(cells: list[str], separator: str) -> bool:
    """Whether a multi-line cell has a later line with a number and at least as many cells as its own row."""
    later_lines = (line.split(separator) for cell in cells for line in cell.split("\n")[1:])
    return any(len(line) >= len(cells) and any(NUMBER.fullmatch(cell.strip()) for cell in line) for line in later_lines)


def _find_empty_rows(all_lines: list[Line], data_line_numbers: list[int], width: int) -> list[int]:
    """Return the line numbers of the rows without values between the header and the last data row.

    In a table of several columns such a row has separators. A line without any is only spacing.
    """
    first, last = data_line_numbers[0], data_line_numbers[-1]
    header_line_number = max((number for number, row in all_lines if number < first and any(row)), default=0)
    empty_lines = ((number, row) for number, row in all_lines if not any(row) and header_line_number < number < last)
    return [number for number, row in empty_lines if width == 1 or len(row) > 1]


def _is_data_row(row: list[str]) -> bool:
    """A row of missing values or formatted numbers is data too, so that it is rejected and not taken for a header."""
    return any(map(NUMBER.fullmatch, row)) or all(INVALID_NUMBER.fullmatch(cell) for cell in row if cell)


def _split_header(lines: list[Line], path: Path, passed: Counter[str]) -> tuple[list[str], list[Line]]:
    """A name for each column, empty if there are none, and the rows of data, all of that width."""
    start = next((i for i, (_, row) in enumerate(lines) if _is_data_row(row)), None)
    if start is None:
        raise UserError(f"{path} holds no numbers")
    if start == 0 and len(lines) > 1 and _counts_columns(lines[0][1], lines[1][1]):
        start = 1
        passed["a first row of 0, 1, ..., read as pandas' column names"] += 1
    titles = lines[:start]
    lines = lines[start:]
    widths = Counter(_width(row) for _, row in lines)
    width = max(widths, key=lambda width: (widths[width], width))
    header = [""] * width
    if titles and _width(titles[-1][1]) > 1:
        number, header = titles.pop()
        while titles and _width(titles[-1][1]) >= width > 1:  # the names stand above a row of units
            passed["lines above the table"] += 1
            number, header = titles.pop()
        fits = _width(header) >= width and all(len(row) >= _width(header) for _, row in lines[:1])
        require(fits, f"line {number} of {path} names {_width(header)} columns, and its rows have {width}")
    elif titles and width == 1:
        header = titles.pop()[1]
    elif titles and width == 2 and all(row[-1].isdecimal() for _, row in lines):
        raise UserError(f"{path} names one column, and its rows have two: write a decimal point, and not a comma")
    if titles:
        passed["lines above the table"] += len(titles)
    for number, row in lines:
        require(_width(row) == width, f"line {number} of {path} has {_width(row)} values, and most have {width}")
    return header[:width], lines


def _width(row: list[str]) -> int:
    return max(column for column, cell in enumerate(row) if cell) + 1


def _counts_columns(row: list[str], below: list[str]) -> bool:
    """pandas names an array's columns 0, 1, 2 and so on."""
    named = [cell for cell in row if cell and cell.lower() not in LABEL_COLUMNS]
    counts = named == [str(column) for column in range(len(named))]
    return counts and (named != row or not all(cell.lstrip("-").isdecimal() for cell in below))


def _numbers(lines: list[Line], columns: list[int], separator: str, path: Path) -> np.ndarray:
    marks: dict[str, str] = {}  # a cell that has each of the two decimal marks
    doubt = ""
    settled = False
    for number, row in lines:
        for column in columns:
            cell = row[column]
            if not NUMBER.fullmatch(cell):
                raise UserError(
                    f"line {number} of {path} has '{cell[:40]}' in column {column + 1}, which is no plain number"
                )
            mark = next((mark for mark in ",." if mark in cell), None)
            if mark and (mark not in marks or not settled):
                marks.setdefault(mark, f"'{cell}' in line {number}")
                if (mark == "," or separator == ";") and GROUPED.fullmatch(cell):
                    doubt = doubt or f"'{cell}' in line {number}"
                else:
                    settled = True
    advice = "write each number with a decimal point, and no separator of thousands"
    require(len(marks) < 2, f"{path} has both {' and '.join(marks.values())}: {advice}")
    require(settled or not doubt, f"{doubt} of {path} may be a fraction or thousands: {advice}, in a file with commas")
    return np.array([[float(row[column].replace(",", ".")) for column in columns] for _, row in lines])


def _labels(lines: list[Line], column: int, path: Path) -> np.ndarray:
    for number, row in lines:
        require(row[column], f"line {number} of {path} has no label")
    cells = [unicodedata.normalize("NFC", row[column]) for _, row in lines]
    spellings: dict[str, str] = {}
    for (number, _), cell in zip(lines, cells):
        other = spellings.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        alike = f"line {number} of {path} has the label '{cell}', and an earlier one '{other}': spell a class one way"
        require(other == cell or len(cell) == 1, alike)
    numeric = all(map(NUMBER.fullmatch, cells))
    return np.array([float(cell.replace(",", ".")) for cell in cells] if numeric else cells)
