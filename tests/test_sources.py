"""Data as people have it is read whole and right, or refused with the cause."""

import io
import json
import os
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, TOY, GaussianConsistency, words
from PIL import Image, ImageCms
from test_data import CHW, PIXELS, load, put

import scm
from scm import UserError
from scm.data.feed import Feed
from scm.data.form import Form
from scm.models.info import Info
from scm.models.model import Model
from scm.runtime.files import cache_folder
from scm.runtime.randomness import Draws

RNG = np.random.default_rng(0)


def png(pixels):
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def tar(path, files):
    Path(path).parent.mkdir(exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))


def test_a_runs_first_lines_say_what_it_found(ok):
    for index, pixels in enumerate(PIXELS):
        put(f"pets/{'cat' if index < 2 else 'dog'}/{index}.png", pixels)
    for name in "a.CR2", "b.cr2", ".DS_Store":
        Path("pets", name).touch()
    Path("pets/dog/gone.jpg").symlink_to("nowhere")
    assert ok("train", "demo", *words(TINY), "data.source=pets", "data.labels=true").err.splitlines()[1:4] == [
        "Data: 6 samples of 3 x 8 x 8, pixels",
        "Classes: cat (2), dog (4)",
        "Passed over: .cr2 files (2); hidden files and folders (1); links that lead nowhere (1)",
    ]


@pytest.mark.parametrize("unpacked", [False, True])
def test_an_edm_zip_has_its_own_labels(unpacked):
    names, labels = [f"{index // 3:05d}/img{index:08d}.png" for index in range(6)], [2, 0, 1, 1, 0, 2]
    for source, listed in ("with.zip", list(zip(names, labels))[::-1]), ("without.zip", None):
        with zipfile.ZipFile(source, "w") as archive:
            for name, pixels in zip(names, PIXELS):
                archive.writestr(name, png(pixels))
            archive.writestr("dataset.json", json.dumps({"labels": listed}))
    if unpacked:
        shutil.unpack_archive("with.zip", "folder/inner")
    assert load("folder" if unpacked else "with.zip", labels=True).labels.tolist() == labels
    with pytest.raises(UserError, match="no label in a dataset.json"):
        load("without.zip", labels=True)


@pytest.mark.parametrize("bits, kind", [(10, "tif"), (12, "png"), (14, "npy"), (1, "png"), (1, "npy"), (4, "npy")])
def test_pixels_that_would_look_black_need_their_range(bits, kind):
    top = 2**bits - 1
    values = RNG.integers(0, top + 1, (8, 8, 8)).astype(np.uint16 if bits > 8 else np.uint8)
    values[0, 0, :2], source = (0, top), "deep.npy" if kind == "npy" else "deep"
    np.save("deep.npy", values)
    for index, image in enumerate(values if kind != "npy" else []):
        put(f"deep/{index}.{kind}", image)
    with pytest.raises(UserError, match=rf"data.range=\[0,{top}\]"):
        load(source)
    np.testing.assert_array_equal(load(source, range=(0, top), channels=1).values[:, 0], (values / top * 255).round())
    with pytest.raises(UserError, match="outside"):
        load(source, range=(1, top + 1))


def test_a_model_is_scored_on_its_data_in_the_same_range(ok):
    np.save("masks.npy", RNG.integers(0, 2, (16, 8, 8), np.uint8))
    ok("train", "demo", *words(TINY), "data.source=masks.npy", "data.range=[0,1]")
    for more in [], ["--data", "shapes"]:
        assert "Frechet" in ok("eval", "runs/demo", "--features", "random", "--n", 8, *more).out


def test_a_fourth_band_is_not_taken_for_alpha():
    np.save("bands.npy", bands := RNG.integers(0, 256, (6, 8, 8, 4), np.uint8))
    put("tiffs/a.tif", Image.fromarray(bands[0]).convert("RGBX"))
    for source in "bands.npy", "tiffs":
        with pytest.raises(UserError, match="band.*data.channels"):
            load(source)
    np.testing.assert_array_equal(load("bands.npy", channels=4).values, bands.transpose(0, 3, 1, 2))
    assert load("bands.npy", channels=3).form.shape == (3, 8, 8)


def through_the_network(values):
    np.save("a.npy", values)
    found = load("a.npy")
    feed = Feed(found, 0, False, torch.device("cpu"))
    x, _ = feed(Draws(0, 0, len(values)))
    return x, found.form.restore(x).numpy(), values[feed.indices(0, len(values))]


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_large_offset_keeps_its_digits(dtype):
    values = np.stack([1.7e9 + RNG.uniform(0, 60, 256), 5 * RNG.normal(size=256)], 1).astype(dtype)
    x, back, expected = through_the_network(values)
    assert x.std(0).tolist() == pytest.approx([0.5, 0.5], abs=0.01) and abs(back - expected).max() < 1e-4
    model = scm.load(scm.train("toy", TOY | {"data.source": "a.npy", "eval.every": 8}) / "teacher")
    assert 10 < model.sample(256)[:, 0].std() < 25 and scm.evaluate(model, "a.npy", n=256)[0]["fd"] < 30


@pytest.mark.parametrize("shape", [(256, 16, 3), (256, 3, 3)])
def test_each_of_a_sequences_values_has_its_own_scale(shape):
    x, back, expected = through_the_network((RNG.normal(size=shape) * [1000, 1, 0.001]).astype(np.float32))
    assert x.std((0, 1, 2)).tolist() == pytest.approx([0.5] * 3, abs=0.01)
    np.testing.assert_allclose(back / [1000, 1, 0.001], expected / [1000, 1, 0.001], atol=1e-5)


def test_grey_float_pictures_keep_one_scale():
    np.save("a.npy", RNG.uniform(size=(50, 8, 8)) * (RNG.uniform(size=(50, 8, 8)) < np.linspace(0.02, 1, 8)))
    assert len(load("a.npy").form.std) == 1


@pytest.mark.parametrize("pattern", ["{split}/{name}", "all/{split}/{name}", "{name}/{split}"])
def test_only_the_training_split_is_taken(pattern):
    for index, pixels in enumerate(PIXELS):
        place = pattern.format(split=("Train", "val", "test")[index // 2], name=("cat", "dog")[index % 2])
        put(f"data/{place}/0.png", pixels)
    found = load("data", labels=True)
    np.testing.assert_array_equal(found.values, CHW[:2])
    assert found.form.classes == ("cat", "dog") and "outside Train/, as in test/, val/ (4)" in found.description()[-1]


@pytest.mark.parametrize("splits", ["training_set test_set", "train2017 val2017", "trainA testA", "val test"])
def test_splits_do_not_become_classes(splits):
    for split in splits.split():
        put(f"data/{split}/cat/0.png", PIXELS[0])
    with pytest.raises(UserError, match="look like splits: give one, as data.source=data/"):
        load("data", labels=True)


def test_a_class_may_be_named_train():
    for name in "bus", "car", "train":
        put(f"data/{name}/0.png", PIXELS[0])
    assert load("data", labels=True).form.classes == ("bus", "car", "train")


@pytest.mark.parametrize("preview", [False, True])
def test_webdataset_shards(preview):
    for shard, rows in {"train-0": range(3), "train-1": range(3, 6), "val-0": range(2)}.items():
        files = {f"{i % 3}.png": png(PIXELS[i]) for i in rows} | {f"{i % 3}.cls": b"%d\n" % (i % 2) for i in rows}
        tar(f"shards/{shard}.tar", files)
    if preview:
        put("shards/preview.png", RNG.integers(0, 256, (200, 200, 3), np.uint8))
    found = load("shards", labels=True)
    np.testing.assert_array_equal(found.values, CHW)
    assert found.labels.tolist() == [0, 1] * 3 and "val-0.tar" in found.description()[-1]


def test_what_lies_among_images_does_not_hide_them():
    import pyarrow.parquet

    for index, pixels in enumerate(PIXELS):
        put(f"photos/{index}.png", pixels)
    for name in "metadata", "notes":
        pyarrow.parquet.write_table(pyarrow.table({"file_name": ["0.png"]}), f"photos/{name}.parquet")
    tar("photos/backup.tar", {f"{index}.png": png(pixels[::-1]) for index, pixels in enumerate(PIXELS)})
    np.testing.assert_array_equal(load("photos").values, CHW)
    column = pyarrow.array(map(png, PIXELS), pyarrow.large_binary())
    pyarrow.parquet.write_table(pyarrow.table({"image": column}), "large.parquet")
    np.testing.assert_array_equal(load("large.parquet").values, CHW)


def test_heic_among_jpegs():
    import pillow_heif

    flat = np.full((64, 64, 3), [200, 90, 40], np.uint8)
    put("phone/a.jpg", flat)
    pillow_heif.from_pillow(Image.fromarray(flat)).save("phone/b.HEIC", quality=95)
    found = load("phone", size=8).values
    assert len(found) == 2 and abs(found.astype(int) - flat[0, 0, :, None, None]).max() <= 3


def test_pages_and_frames_are_never_dropped_in_silence():
    first, *others = map(Image.fromarray, PIXELS)
    put("stack/cells.tif", first, save_all=True, append_images=others)
    put("moving/a.png", first, save_all=True, append_images=others)
    with pytest.raises(UserError, match="cells.tif has 6 pages"):
        load("stack")
    assert load("moving").passed == {"further frames of animations": 5}


def prophoto():
    """Its primaries and its gamma of 1.8, written into the tags of the sRGB profile."""
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    table = [struct.unpack_from(">4sII", profile, 132 + 12 * i) for i in range(profile[131])]
    primaries = {b"rXYZ": (0.7977, 0.2880, 0), b"gXYZ": (0.1352, 0.7119, 0), b"bXYZ": (0.0313, 0.0001, 0.8249)}
    for tag, place, _ in table:
        if tag in primaries:
            struct.pack_into(">3i", profile, place + 8, *(round(x * 65536) for x in primaries[tag]))
        elif tag.endswith(b"TRC"):
            struct.pack_into(">4sIHHi", profile, place, b"para", 0, 0, 0, round(1.8 * 65536))
    return bytes(profile)


@pytest.mark.parametrize("kind", ["png", "tif", "jpg"])
def test_a_colour_profile_is_converted_to_srgb(kind):
    put(f"wide/a.{kind}", np.full((16, 16, 3), [150, 64, 33], np.uint8), icc_profile=prophoto())
    assert load("wide", size=8).values[0, :, 4, 4].tolist() == pytest.approx([220, 30, 30], abs=4)
    put("plain/a.png", PIXELS[0], icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    put("plain/b.png", PIXELS[1], icc_profile=b"damaged")
    np.testing.assert_array_equal(load("plain").values, CHW[:2])


def test_a_run_of_format_1_goes_on_where_its_data_is_now_read_otherwise(ok, refused):
    for index, pixels in enumerate(PIXELS):
        put(f"plain/{index}.png", pixels)
        put(f"wide/{index}.png", pixels, icc_profile=prophoto())
    run = scm.train("demo", TINY | {"data.source": "plain"})
    assert "content of the data" in refused("train", run, "steps=7", "data.source=wide")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(
        json.dumps({key: record[key] for key in ("recipe", "horizon", "digests", "origins", "data")})
    )
    assert "read its data otherwise" in ok("train", run, "steps=7", "data.source=wide").err


def test_a_runs_own_pictures_never_join_its_data(ok):
    for index, pixels in enumerate(PIXELS):
        put(f"{index}.png", pixels)
    ok("train", "demo", *words(TINY), "data.source=.")
    ok("sample", "runs/demo")
    assert "Data: 6 samples" in ok("train", "runs/demo", "steps=7").err


def test_a_built_in_name_beside_the_users_own_folder(ok, refused):
    put("shapes/a.png", PIXELS[0])
    assert "write ./shapes" in refused("train", "demo", "data.source=shapes")
    assert "Data: 1 samples" in ok("train", "demo", *words(TINY), "data.source=./shapes", "out=mine").err
    assert "Data: 20,000 samples" in ok("train", "demo", *words(TINY)).err


@pytest.mark.parametrize("broken", [2, 60])
def test_every_unreadable_image_is_named(broken):
    put("photos/good.png", PIXELS[0])
    for index in range(broken):
        Path(f"photos/{index}.png").write_bytes(png(PIXELS[1])[:90])
    with pytest.raises(UserError) as raised:
        load("photos")
    text = str(raised.value) if broken == 2 else (cache_folder("data") / "unusable.txt").read_text()
    assert all(f"photos/{index}.png" in text for index in range(broken))


def test_a_touched_source_takes_the_place_of_its_cache():
    put("photos/a.png", PIXELS[0])
    load("photos")
    before = sorted(cache_folder("data").iterdir())
    os.chmod("photos/a.png", 0o600)
    load("photos")
    assert sorted(cache_folder("data").iterdir()) == before


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n0.25,3e2\n",
        "\ufeffx,y\r\n1.5,-2\r\n\r\n0.25,300\r\n",
        "Points of May\n\nx;y;\n1,5;-2;\n0,25;300;\n;;\n",
        '"x","y"\n"1,5"," −2"\n"0,25","300"',
        ",0,1\n0,1.5,-2\n1,0.25,300\n",
        "0,1\n1.5,-2\n0.25,300\n",
        "x,y,note,more\nm,kg,,\n1.5,-2,checked,\n0.25,300,fine,\n",
        "# saved by numpy\n1.5 -2\n0.25 300\n",
        "id\tx\ty\tlabel\n7\t1.5\t-2\tcat\n8\t.25\t+300\tdog\n",
    ],
)
def test_a_csv_of_numbers(text):
    Path("a.csv").write_bytes(text.encode())
    assert load("a.csv").values.tolist() == [[1.5, -2], [0.25, 300]]
    assert "label" not in text or load("a.csv", labels=True).form.classes == ("cat", "dog")


@pytest.mark.parametrize(
    "text, message",
    [
        ("x,y\n1,NA\n2,3\n", "line 2 .* 'NA' in column 2"),
        ("x,y\n1,2\n3\n4,5\n", "line 3 .* has 1 values"),
        ("x;y\n1,234;2\n5;6\n", "'1,234' in line 2 .* fraction or thousands"),
        ("x;y\n1,5;2.5\n", "has both"),
        ("x\n1,5\n2,25\n", "names one column"),
        ("x,y\n#DIV/0!,2\n3,4\n", "line 2 .* '#DIV/0!'"),
        ("x,y\n", "no numbers"),
    ],
)
def test_a_doubtful_csv_is_named(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        load("a.csv")


def test_a_class_that_is_spelt_two_ways_is_named():
    Path("a.csv").write_text("x,label\n1,cat\n2,Cat\n")
    with pytest.raises(UserError, match="line 3 .* 'Cat', and an earlier one 'cat'"):
        load("a.csv", labels=True)


class Modes(GaussianConsistency):
    def forward(self, x, t, cond):
        self.m = 8.0 * cond[:, None]
        return super().forward(x, t)


@pytest.mark.parametrize("stored", [True, False])
def test_labels_are_drawn_in_the_datas_shares(stored):
    rare = np.arange(4000) < 200
    np.savez("uneven.npz", x=0.1 * RNG.normal(size=(4000, 2)) + 8 * rare[:, None], y=rare.astype(int))
    shares = scm.load(scm.train("toy", TOY | {"data.source": "uneven.npz", "data.labels": True})).info.form.shares
    form = Form((2,), classes=("0", "1"), mean=(0.0,), std=(0.5,), shares=shares if stored else ())
    model = Model(Modes(0, 0.1), Info("consistency", form))
    assert shares == (0.95, 0.05) and scm.evaluate(model, "uneven.npz", steps=[1], n=2000)[0]["fd"] < 0.01
    assert torch.equal(model.condition(2000, 3)["labels"][:50], model.condition(50, 3)["labels"])


def test_a_class_without_samples_is_never_drawn():
    np.savez("from-one.npz", x=RNG.normal(size=(64, 2)), y=[1, 2] * 32)
    model = scm.load(scm.train("toy", TOY | {"data.source": "from-one.npz", "data.labels": True}))
    assert model.condition(1000, 0)["labels"].bincount().tolist() == pytest.approx([0, 500, 500], abs=3)
    assert model.condition(1000, 0)["labels"].min() == 1 and "label=1" in Path("runs/toy/model/README.md").read_text()
    with pytest.raises(UserError, match="had no samples"):
        model.sample(1, label=0)


def test_a_number_means_one_class_in_python_and_on_the_command_line():
    model = Model(torch.nn.Identity(), Info("consistency", Form((2,), classes=("1", "2", "10"))))
    for label in 10, "10", [10, 10], torch.tensor(10), np.int64(10):
        assert model.condition(2, 0, label)["labels"].tolist() == [2, 2]
    assert model.condition(1, 0, 1)["labels"] == model.condition(1, 0, "1")["labels"] == 0
    with pytest.raises(UserError, match="classes are 1, 2, 10"):
        model.condition(1, 0, 0)["labels"]
