"""Every caption is matched, counted, or rejected with its file and line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from test_captions import BESIDE, NAMES, TEXTS, folder, jsonl, picture, read

from scm.data import sources
from scm.data.dataset import DataSettings
from scm.errors import UserError

CAPTIONS = ["one", "two", "three"]
CSV_ROWS = "a.png,one\nb.v2.png,two\nmore/c.png,three\n"
CSV_TEXT = "file_name,text\n" + CSV_ROWS


def load_captioned(source, **settings):
    return sources.load(DataSettings(source, captions=True, **settings))


def format_rows(names, captions=CAPTIONS):
    return jsonl({"file_name": name, "text": caption} for name, caption in zip(names, captions))


def get_error(source, **settings):
    with pytest.raises(UserError) as raised:
        load_captioned(source, **settings)
    return str(raised.value)


@pytest.mark.parametrize(
    "text",
    [
        "\n" + CSV_TEXT,
        'My "best captions, 2026\n\n' + CSV_TEXT,
        "One file_name per row,\n,\n" + CSV_TEXT,
        "\ufeffsep=;\r\n" + CSV_TEXT.replace(",", ";").replace("\n", "\r\n"),
        CSV_TEXT.replace("\n", "\r"),
        CSV_TEXT.replace(",", "\t"),
        CSV_TEXT.replace("\n", ",,\n") + ",,,\n\n",
        ' "File_Name", Text \n' + CSV_ROWS,
        ",text,file_name\n0,one,a.png\n1,two,b.v2.png\n2,three,more/c.png",
        'file_name,text\n.\\A.PNG ,"one" \n./b.v2.png,"\ntwo\n"\nMore\\c.png,three',
        "file_name,caption,txt\na.png,one,one\nb.v2.png,,two\nmore/c.png,three,",
    ],
)
def test_metadata_csv_variants_give_the_same_captions(text):
    assert read(folder({"metadata.csv": text}), caption="default") == CAPTIONS


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": "\ufeff" + format_rows(NAMES).replace("\n", "\r\n")},
        {"metadata.jsonl": format_rows(NAMES[:2]), "more/metadata.jsonl": format_rows(["more/c.png"], ["three"])},
        {"lists/metadata.jsonl": format_rows(f"../{name}" for name in NAMES)},
        {"a.caption": "one", "b.v2.CAPTION": "two", "more/c.caption": "three"},
        {"A.txt": "one", "b.v2.txt": "", "b.v2.caption": "two", "more/c.txt": "three", "more/c.caption": "tags"},
    ],
)
@pytest.mark.parametrize("is_archive", [False, True])
def test_captions_are_matched_before_the_default_applies(files, is_archive):
    source = shutil.make_archive("data", "tar", folder(files)) if is_archive else folder(files)
    assert read(source, caption="default") == CAPTIONS


def test_metadata_parquet_is_read():
    source = folder({})
    pyarrow.parquet.write_table(pyarrow.table({"file_name": NAMES, "text": TEXTS}), "data/metadata.parquet")
    assert read(source, caption="default") == TEXTS


def test_file_names_match_across_unicode_normalization_forms():
    source = folder({"metadata.csv": CSV_TEXT + "caf\u00e9.png,four\nthe\u0301.png,five"})
    Path("data/cafe\u0301.png").write_bytes(picture(0))
    Path("data/th\u00e9.png").write_bytes(picture(0))
    assert load_captioned(source).captions == ["one", "two", "four", "three", "five"]


@pytest.mark.parametrize(
    ("name", "content", "line_number", "cause"),
    [
        ("metadata.csv", CSV_TEXT + "gone.png,four", 5, "'gone.png'"),
        ("metadata.csv", CSV_TEXT.replace("a.png", "C:\\photos\\a.png"), 2, "matches no image"),
        ("metadata.csv", CSV_TEXT.replace("b.v2.png", "b.v2.jpg"), 3, "matches no image"),
        ("more/metadata.csv", "file_name,text\nc.png,three\na.png,one", 3, "matches no image"),
        ("metadata.csv", CSV_TEXT.replace("two", '"two'), 3, "stray quote"),
        ("metadata.csv", CSV_TEXT.replace("one", '"one').replace("three", 'three"'), 2, "encloses the row of b.v2"),
        ("metadata.csv", 'text,file_name\n"one,a.png\ntwo",b.v2.png', 2, "encloses the row of a.png"),
        ("metadata.csv", CSV_TEXT.replace("two", '"two" cats'), 3, "stray quote"),
        ("metadata.csv", 'Title\n\nfile_name,text,\na.png,"x\ny",\nb.v2.png,two, cats', 6, "more cells"),
        ("metadata.csv", CSV_TEXT.replace("two", "#NAME?"), 3, "spreadsheet error #NAME?"),
        ("metadata.csv", "file_name,text,Text\na.png,one,two", 1, "column text twice"),
        ("metadata.csv", "file_name,description\na.png,one", 2, "has only file_name, description"),
        ("metadata.csv", CSV_TEXT.replace("two", "café").encode("cp1252"), 3, "save it as UTF-8"),
        ("metadata.csv", CSV_TEXT.encode("utf-16"), 1, "save it as UTF-8"),
        ("metadata.csv", CSV_TEXT.encode("utf-16-le"), 1, "save it as UTF-8"),
        ("metadata.jsonl", format_rows(NAMES[:2]) + '\n\n{"file_name": "more/c.png",', 4, "not valid JSON"),
        ("metadata.jsonl", "\n" + format_rows(NAMES) + '\n{"text": "four"}', 5, "needs a file_name"),
        ("metadata.jsonl", "\n" + json.dumps({"file_name": "a.png", "text": "a \ud83d"}), 2, "surrogate '\\ud83d'"),
    ],
)
@pytest.mark.parametrize("default_caption", [None, "default"])
def test_invalid_metadata_is_rejected_with_its_line(name, content, line_number, cause, default_caption):
    message = get_error(folder({name: content}), caption=default_caption)
    assert (
        f"line {line_number} of {name}" in message
        or f"{name} in data is not UTF-8 text (line {line_number})" in message
    )
    assert cause in message and "data.caption" not in message


def test_an_unmatched_row_is_counted_when_allowed_and_rejected_from_the_cache_otherwise():
    settings = DataSettings(folder({"metadata.csv": CSV_TEXT + "gone.png,four"}), captions=True)
    data = sources.load(settings, allow_unmatched_rows=True)
    assert data.captions == CAPTIONS and data.passed == {"metadata rows that match no image": 1}
    with pytest.raises(UserError, match="'gone.png' in line 5"):
        sources.load(settings)


def test_rows_of_a_skipped_split_are_not_errors():
    files = {"train/x.png": picture(1), "test/y.png": picture(2), "test/metadata.csv": "file_name\ny.png"}
    data = load_captioned(folder(files | {"metadata.csv": "file_name,text\ntrain/x.png,one\ntest/y.png,two"}))
    assert data.captions == ["one"]


@pytest.mark.parametrize("name", ["a.txt.txt", "a .txt", "captions/a.txt", "captions.csv", "a.json", "metadata.xlsx"])
def test_an_unread_caption_file_is_named_in_place_of_the_default(name):
    message = get_error(folder({name: "one", "README.txt": "notes"}))
    assert f"a.png in data has no caption. {name} is not read" in message and "data.caption" not in message


def test_metadata_beside_an_archive_is_named_in_place_of_the_default():
    shutil.make_archive("shards/images", "zip", folder({}))
    Path("shards/metadata.csv").write_text(CSV_TEXT)
    assert "metadata.csv is not read" in get_error("shards")


def test_the_default_is_suggested_for_data_without_caption_files():
    assert "data.caption=TEXT" in get_error(folder({"README.txt": "notes"}))


def test_unused_caption_files_and_lines_are_counted():
    metadata = f"Title\nfile_name,text\nmore/c.png,{TEXTS[2]}\nmore/c.png,{TEXTS[2]}"
    data = load_captioned(folder(BESIDE | {"gone.txt": "x", "a.caption": "tags", "metadata.csv": metadata}))
    expected = {"lines above the header of metadata.csv": 1, "duplicate metadata rows": 1}
    assert data.captions == TEXTS and data.passed == expected | {".caption files": 1, ".txt files": 1}


def write_source(source_format, captions, column="text"):
    if source_format == "txt":
        return folder({name.replace(".png", ".txt"): caption for name, caption in zip(NAMES, captions)})
    if source_format == "csv":
        return folder({"metadata.csv": "file_name,text\n" + "\n".join(map(",".join, zip(NAMES, captions)))})
    if source_format == "jsonl":
        return folder({"metadata.jsonl": format_rows(NAMES, captions)})
    if source_format == "npz":
        np.savez("data.npz", x=np.arange(225, dtype=np.uint8).reshape(3, 3, 5, 5), **{column: captions})
    else:
        table = pyarrow.table({"image": [picture(index) for index in range(3)], column: captions})
        pyarrow.parquet.write_table(table, "data.parquet")
    return f"data.{source_format}"


@pytest.mark.parametrize("source_format", ["txt", "csv", "jsonl", "npz", "parquet"])
def test_empty_captions_are_counted_and_filled(source_format):
    source = write_source(source_format, ["", "two", " "])
    unfilled, filled = load_captioned(source), load_captioned(source, caption="default")
    assert unfilled.captions == ["", "two", ""] and not unfilled.differs_from_format_2
    assert "such as 'two'; 2 empty (first: " in unfilled.description()[1]
    assert filled.captions == ["default", "two", "default"] and filled.differs_from_format_2
    assert "; 2 filled from data.caption (first: " in filled.description()[1]


@pytest.mark.parametrize("source_format", ["npz", "parquet"])
def test_an_unread_text_column_is_named_in_place_of_the_default(source_format):
    source = write_source(source_format, CAPTIONS, column="description")
    message = get_error(source)
    assert "not read from description" in message and "data.caption" not in message
    assert "description (1)" in load_captioned(source, caption="default").description()[-1]
