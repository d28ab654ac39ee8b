import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from scm.data import captions, sources
from scm.data.dataset import DataSettings
from scm.errors import UserError

TEXTS = ["a café, at night", 'the "second" one', "a red triangle"]
NAMES = ["a.png", "b.v2.png", "more/c.png"]


def picture(number):
    Image.new("RGB", (4, 4), (80 * number, 255, 0)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def folder(files):
    pictures = {name: picture(number) for number, name in enumerate(NAMES)}
    for name, content in (pictures | files).items():
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return "data"


def read(source, **more):
    """The captions, in the order of the pictures' numbers."""
    data = sources.load(DataSettings(source, captions=True, **more))
    return [data.captions[row] for row in data.values[:, 0, 0, 0].argsort()]


def jsonl(rows):
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


BESIDE = {"a.txt": TEXTS[0], "b.v2.txt": TEXTS[1], "more/c.txt": TEXTS[2]}
FORMS = {
    "beside": BESIDE | {"notes.txt": b"\xff not a caption"},
    "as Notepad saves": {
        "a.TXT": "\ufeffa cafe\u0301,\r\nat night\r\n",
        "b.v2.png.txt": TEXTS[1],
        "more/c.txt": TEXTS[2],
    },
    "jsonl": {"metadata.jsonl": jsonl({"file_name": n, "text": t} for n, t in [*zip(NAMES, TEXTS)][::-1]) + "\n\n"},
    "jsonl in each folder": {
        "metadata.jsonl": jsonl({"file_name": f"./{n}", "caption": t} for n, t in zip(NAMES[:2], TEXTS)),
        "more/metadata.jsonl": jsonl([{"file_name": "c.png", "prompt": TEXTS[2], "score": 3}]),
    },
    "csv": {
        "metadata.csv": f'file_name, text\na.png, "{TEXTS[0]}"\nb.v2.png,"the ""second"" one"\nmore/c.png,{TEXTS[2]}'
    },
    "as Excel saves": {
        "metadata.csv": f'\ufeffFile_Name;Caption\r\na.png;{TEXTS[0]}\r\nb.v2.png;"the ""second"" one"\r\n'
        f"more\\c.png;{TEXTS[2]}\r\n;\r\n"
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_picture_of_a_folder_gets_its_own_caption(form):
    assert read(folder(FORMS[form])) == TEXTS


def test_shards_parquet_and_arrays_hold_captions():
    Path("shards").mkdir()
    for shard, numbers in enumerate([(2, 0), (1,)]):
        with tarfile.open(f"shards/{shard}.tar", "w") as tar:
            for n in numbers:
                for name, content in (f"{n}.txt", TEXTS[n].encode()), (f"{n}.rgb.png", picture(n)):
                    member = tarfile.TarInfo(name)
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
    table = pyarrow.table({"image": [{"bytes": picture(n)} for n in range(3)], "text": TEXTS})
    pyarrow.parquet.write_table(table, "data.parquet")
    np.savez("data.npz", pictures=np.arange(3 * 75, dtype=np.uint8).reshape(3, 3, 5, 5), captions=TEXTS)
    assert read("shards") == read("data.parquet") == read("data.npz") == TEXTS


def test_an_edited_caption_is_read_anew_and_one_text_can_fill_the_gaps():
    assert read(folder(BESIDE)) == TEXTS
    Path("data/a.txt").write_text("another")
    assert read("data") == ["another", *TEXTS[1:]]
    Path("data/a.txt").unlink()
    assert read("data", caption="a dog") == ["a dog", *TEXTS[1:]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "one", "b.v2.txt": "two"}, "more/c.png in data has no caption"),
        (BESIDE | {"a.v2.png": picture(0)}, "a.v2.png in data has no caption"),
        (BESIDE | {"a.txt": "café".encode("cp1252")}, "a.txt in data is not UTF-8"),
        (BESIDE | {"a.txt": "cafe".encode("utf-16")}, "a.txt in data is not UTF-8"),
        (BESIDE | {"metadata.csv": "file_name,text\na.png,other"}, "a.png in data has the captions"),
        ({"metadata.csv": "file_name,text\na.png,one, two"}, "put its caption in quotes"),
        ({"metadata.csv": "image,text\na.png,one"}, "needs a file_name"),
        ({"metadata.csv": "file_name,text,caption\na.png,one,two"}, "captions in both text and caption"),
        ({"metadata.jsonl": '{"file_name": "a.png", "text": ["one", "two"]}'}, "must be one text"),
        ({"metadata.jsonl": '["a.png"]'}, "line 1 of metadata.jsonl in data must be a JSON object"),
    ],
)
def test_a_missing_or_doubtful_caption_is_named(files, message):
    with pytest.raises(UserError, match=message):
        read(folder(files))


def test_a_file_of_prompts_has_one_a_line():
    Path("prompts.txt").write_bytes("\ufeffa cat \r\n\r\n  two dogs".encode())
    assert captions.prompts(Path("prompts.txt")) == ["a cat", "two dogs"]
