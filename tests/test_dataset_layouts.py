"""The data sets of kohya, OneTrainer and img2dataset."""

import json
import resource
import shutil
from collections import Counter
from pathlib import Path

import pipelines
import psutil
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import words
from test_captions import picture

from scm.data import sources
from scm.data.dataset import DataSettings
from scm.data.feed import Feed
from scm.errors import UserError
from scm.training.planning.origins import data_digest


def write_files(*names, caption=None):
    for index, name in enumerate(names):
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(index % 4))
        if caption is not None:
            path.with_suffix(".txt").write_text(caption)


def load_data(source="data", **settings):
    return sources.load(DataSettings(source, **settings))


def count_draws(data, draw_count):
    return Counter(Feed(data, 0, False, torch.device("cpu")).indices(0, draw_count).tolist())


@pytest.mark.parametrize("captions", [True, False])
def test_kohya_repeats_weight_each_epoch(captions):
    write_files("img/0_off/a.png", "img/1_cat/a.png", "img/20_zwx cat/a.png", "img/20_zwx cat/b.png", caption="a cat")
    write_files("other/a.png", caption="a dog")
    data = load_data(captions=captions)
    assert count_draws(data, 42) == {1: 1, 2: 20, 3: 20, 4: 1} and data.differs_from_format_2
    assert data.description()[1].startswith("Repeats: 42 samples per epoch") and "2 x 20" in data.description()[1]


def test_the_digest_depends_on_the_ratio_of_repeats():
    write_files("10_a/a.png", "10_b/a.png", caption="a cat")
    uniform = load_data(captions=True)
    Path("data/10_b").rename("data/20_b")
    weighted = load_data(captions=True)
    Path("data/10_a").rename("data/a")
    Path("data/20_b").rename("data/b")
    assert data_digest(uniform) == data_digest(load_data(captions=True)) != data_digest(weighted)
    assert not uniform.differs_from_format_2


def test_a_kohya_directory_name_is_the_default_caption():
    write_files("5_zwx cat/a.png")
    write_files("5_zwx cat/b.png", caption="its own")
    data = load_data(captions=True)
    assert data.captions == ["zwx cat", "its own"] and "1 filled from the directory name" in data.description()[-1]
    assert load_data(captions=True, caption="default").captions == ["default", "its own"]


@pytest.mark.parametrize(
    ("directories", "caption", "settings"),
    [
        (["0_real", "1_fake"], None, {}),
        (["0_cat", "2_dog"], "a pet", {"labels": True}),
        (["2023_trip", "20240101_trip"], "a view", {"captions": True}),
        (["001_scene", "002_scene"], "a view", {"captions": True}),
    ],
)
def test_class_numbers_dates_and_indices_are_not_repeats(directories, caption, settings):
    write_files(*(f"{directory}/a.png" for directory in directories), caption=caption)
    data = load_data(**settings)
    assert count_draws(data, 4) == {0: 2, 1: 2} and not data.differs_from_format_2


def test_masks_are_skipped_and_counted():
    write_files("a.jpg", "face_mask.png", "a-masklabel.png", "a-condlabel.png", "gone-masklabel.png", "a_mask.png")
    data = load_data()
    assert data.values[:, 0, 0, 0].tolist() == [0, 80] and data.differs_from_format_2
    assert data.description()[-1].startswith("Passed over: masks") and list(data.passed.values()) == [4]


def test_a_directory_of_only_masks_is_data():
    write_files("a-masklabel.png", "b-masklabel.png")
    assert len(load_data()) == 2


@pytest.mark.parametrize("write_statistics", [True, False])
@pytest.mark.parametrize("is_struct", [True, False])
def test_img2dataset_parquet_skips_failed_downloads(write_statistics, is_struct):
    Path("data").mkdir()
    image_type = pyarrow.struct({"bytes": pyarrow.binary()}) if is_struct else pyarrow.binary()
    for shard_index, indices in enumerate([[None, 0, None, 1], [None], [2]]):
        contents = [None if index is None else picture(index) for index in indices]
        columns = {
            "caption": [f"caption {index}" for index in indices],
            "jpg": pyarrow.array([{"bytes": x} if x and is_struct else x for x in contents], image_type),
            "txt": pyarrow.array([None if index is None else f"caption {index}" for index in indices], "string"),
            "label": pyarrow.array(indices, "int64"),
        }
        path = f"data/{shard_index:05d}.parquet"
        pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=2, write_statistics=write_statistics)
    data = load_data(captions=True, labels=True)
    assert data.values[:, 0, 0, 0].tolist() == [0, 80, 160] and data.labels.tolist() == [0, 1, 2]
    assert data.captions == ["caption 0", "caption 1", "caption 2"] and data.passed == {"rows with a null image": 3}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": ["cat", None]}, "row 1 of data.parquet has no label"),
        ({"caption": ["one", "two"], "txt": ["one", "other"]}, "row 1 of data.parquet has different captions"),
        ({"image": [{"bytes": picture(0), "path": None}, {"bytes": None, "path": "b.png"}]}, "row 1 .* path b.png"),
    ],
)
def test_an_invalid_parquet_row_is_named(columns, message):
    table = pyarrow.table({"image": [picture(0)] * 2, "label": ["cat", "dog"], "caption": ["one", "two"]} | columns)
    pyarrow.parquet.write_table(table, "data.parquet")
    with pytest.raises(UserError, match=message):
        load_data("data.parquet", captions=True, labels=True)


def test_more_parquet_shards_than_the_open_file_limit():
    Path("data").mkdir()
    for index in range(100):
        table = pyarrow.table({"image": [picture(0)], "text": [str(index)], "label": [index]})
        pyarrow.parquet.write_table(table, f"data/{index:03d}.parquet")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        data = load_data(captions=True, labels=True)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert data.captions == list(map(str, range(100))) and data.labels.tolist() == list(range(100))


def test_a_format_2_run_resumes_on_data_that_is_now_read_differently(ok, refused):
    write_files("1_cat/a.png", "1_cat/b.png", "1_dog/a.png", caption="a red circle")
    settings = {"init_from": pipelines.saved("sd", "base"), "data.source": "data", "lora.rank": 2, "out": "run"}
    settings |= {"steps": 1, "batch": 2, "precision": "fp32", "eval.every": 0, "preview_every": 0}
    ok("train", "finetune", *words(settings))
    shutil.move("data/1_dog", "data/3_dog")
    assert "content of the data" in refused("train", "run", "steps=2")

    record = json.loads(Path("run/run.json").read_text())
    del record["differs_from_format_2"]  # as format 2 stored it, with a digest that ignores repeats
    Path("run/run.json").write_text(json.dumps(record))
    Path("data/metadata.csv").write_text("file_name,text\ngone.png,a cat")
    output = ok("train", "run", "steps=2").err
    assert "Repeats: 5 samples" in output and "metadata rows that match no image (1)" in output
    assert "'gone.png' in line 2" in refused("train", "finetune", *words(settings | {"out": "new"}))
