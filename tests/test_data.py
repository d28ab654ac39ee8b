import gzip
import io
import json
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from scm import UserError
from scm.data import entries, public, sources
from scm.data.dataset import DataSettings
from scm.data.feed import Feed
from scm.runtime.randomness import Draws

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
CHW = PIXELS.transpose(0, 3, 1, 2)


def load(source, **settings):
    return sources.load(DataSettings(str(source), **settings))


def put(path, image, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


@pytest.fixture
def folder():
    for index, pixels in enumerate(PIXELS):
        put(f"pets/{'cat' if index < 2 else 'dog'}/{index}.png", pixels)
    return Path("pets")


def test_a_messy_folder_gives_what_a_clean_one_does():
    grey, turned = PIXELS[0, ..., 0], Image.Exif()
    turned[0x0112] = 6
    palette, jpeg = Image.fromarray(PIXELS[1]).quantize(16), io.BytesIO()
    Image.fromarray(PIXELS[2]).save(jpeg, "JPEG")
    half = np.dstack([PIXELS[3], np.repeat([[255] * 4 + [0] * 4], 8, 0).astype(np.uint8)])
    as_grey = np.dstack([grey] * 3)
    cases = {
        "a/b/c/FOTO.PNG": (PIXELS[0], {}, PIXELS[0]),
        "b 猫 ü.webp": (PIXELS[1], {"lossless": True}, PIXELS[1]),
        "c.BMP": (PIXELS[2], {}, PIXELS[2]),
        "d.tiff": (Image.fromarray(PIXELS[4]).convert("CMYK"), {}, PIXELS[4]),
        "e.png": (grey, {}, as_grey),
        "f.png": (grey.astype(np.uint16) * 257, {}, as_grey),
        "g.png": (palette, {}, np.array(palette.convert("RGB"))),
        "h.png": (half, {}, np.where(half[..., 3:] > 0, PIXELS[3], 255)),
        "i.png": (np.rot90(PIXELS[5]), {"exif": turned}, PIXELS[5]),
        "j.png": (np.pad(PIXELS[5], ((0, 0), (3, 3), (0, 0))), {}, PIXELS[5]),
        "k.JPG": (PIXELS[2], {}, np.array(Image.open(jpeg))),
    }
    for name, (image, options, _) in cases.items():
        put(f"messy/{name}", image, **options)
    for clutter in ("e.txt", ".DS_Store", "._e.png", "Thumbs.db", "__MACOSX/e.png", "metadata.jsonl"):
        Path("messy", clutter).parent.mkdir(exist_ok=True)
        Path("messy", clutter).write_text("not an image")
    expected = np.stack([clean for *_, clean in cases.values()]).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(load("messy", size=8).values, expected)
    with pytest.raises(UserError, match="j.png is 14x8.*set data.size"):
        load("messy")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_its_folder(folder, kind):
    packed = load(shutil.make_archive("packed", kind, ".", folder), labels=True)
    np.testing.assert_array_equal(packed.values, CHW)
    assert packed.form.classes == ("cat", "dog") and packed.labels.tolist() == [0, 0, 1, 1, 1, 1]
    assert packed.digest == load(folder).digest


@pytest.mark.parametrize("content", [b"", b"hello", None])
def test_a_broken_image_is_named_before_training(folder, refused, content):
    (folder / "dog/3.png").write_bytes((folder / "dog/3.png").read_bytes()[:90] if content is None else content)
    assert "dog/3.png" in refused("train", "images", "data.source=pets", "data.size=8")
    assert not Path("runs").exists()


def test_a_changed_source_is_read_again(folder):
    put(folder / "cat/0.bmp", PIXELS[0])
    before, stat = np.array(load(folder).values), (folder / "cat/0.bmp").stat()
    put(folder / "cat/0.bmp", PIXELS[5])
    os.utime(folder / "cat/0.bmp", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (before[0] == CHW[0]).all() and (load(folder).values[0] == CHW[5]).all()


def test_images_are_decoded_once(folder, monkeypatch):
    load(folder)
    monkeypatch.delattr(Image, "open")
    np.testing.assert_array_equal(load(folder).values, CHW)


def test_limits(folder, monkeypatch):
    with zipfile.ZipFile("up.zip", "w") as archive:
        archive.writestr("../up.png", (folder / "cat/0.png").read_bytes())
    with pytest.raises(UserError, match="points outside"):
        load("up.zip")
    assert not Path("../up.png").exists()

    png = (folder / "cat/0.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 13_000, 13_000) + png[24:29]
    (folder / "cat/0.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(UserError, match="13000x13000, over"):
        load(folder)

    monkeypatch.setattr(entries, "LARGEST_FILE", 2**20)
    with zipfile.ZipFile("zeros.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "abc":
            archive.writestr(f"{name}.png", bytes(2**20))
    with pytest.raises(UserError, match="unpacks to over"):
        load("zeros.zip")


def test_parquet_as_the_hub_stores_it(folder):
    import pyarrow.parquet

    cells = [{"bytes": path.read_bytes(), "path": None} for path in sorted(folder.rglob("*.png"))]
    names = json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})
    table = pyarrow.table({"img": cells, "label": [0, 1] * 3}, metadata={"huggingface": names})
    Path("hub/data").mkdir(parents=True)
    for name, rows in {"train-0": table[:4], "train-1": table[4:], "test-0": table[:1]}.items():
        pyarrow.parquet.write_table(rows, f"hub/data/{name}.parquet")
    found = load("hub", labels=True)
    np.testing.assert_array_equal(found.values, CHW)
    assert found.form.classes == ("no", "yes") and found.labels.tolist() == [0, 1] * 3


def cifar_archive(batch):
    with tarfile.open("cifar-10-python.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("cifar-10-batches-py/data_batch_1")
        member.size = len(content := pickle.dumps(batch, protocol=4))
        archive.addfile(member, io.BytesIO(content))


def test_cifar_10s_archive_on_disk():
    rows = np.random.default_rng(0).integers(0, 256, (4, 3072), dtype=np.uint8)
    cifar_archive({b"data": rows, b"labels": [3, 1, 4, 9]})
    found = load("cifar10", labels=True)
    np.testing.assert_array_equal(found.values.reshape(4, -1), rows)
    assert found.form.classes[found.labels[0]] == "cat"
    cifar_archive({b"data": Path("anything")})
    with pytest.raises(UserError, match="no part of CIFAR-10"):
        load("cifar10")


def test_fashion_mnists_files(monkeypatch):
    monkeypatch.setattr(public, "DEBIAN_FASHION", Path.cwd())
    Path(public.IDX_IMAGES).write_bytes(gzip.compress(struct.pack(">4I", 2051, 6, 8, 8) + PIXELS[..., 0].tobytes()))
    Path(public.IDX_LABELS).write_bytes(gzip.compress(struct.pack(">2I6B", 2049, 6, *range(6))))
    found = load("fashion-mnist", labels=True)
    np.testing.assert_array_equal(found.values, CHW[:, :1])
    assert found.form.classes[found.labels[1]] == "trouser"


@pytest.mark.parametrize("array", [PIXELS, CHW, PIXELS.astype(np.int64), np.asfortranarray(PIXELS)])
def test_arrays_in_either_channel_order(array):
    np.save("a.npy", array)
    np.savez("a.npz", array)
    np.testing.assert_array_equal(load("a.npy").values, CHW)
    assert load("a.npz").digest == load("a.npy").digest


def test_a_large_array_stays_on_disk():
    np.save("a.npy", CHW)
    assert Path(load("a.npy").values.filename).name == "a.npy"


@pytest.mark.parametrize("shape", [(500, 3), (500, 6, 6, 2), (500, 2, 6, 6), (500, 6, 6)])
def test_float_data_is_scaled_to_sigma_data_and_back(shape):
    values = 1000 + 30 * np.random.default_rng(0).normal(size=shape)
    np.save("a.npy", values)
    found = load("a.npy")
    feed = Feed(found, 0, False, torch.device("cpu"))
    x, _ = feed(Draws(0, 0, 500))
    assert (float(x.mean()), float(x.std())) == pytest.approx((0, 0.5), abs=1e-3)
    np.testing.assert_allclose(found.form.restore(x), values[feed.indices(0, 500)], rtol=1e-6)


@pytest.mark.parametrize(
    "arrays, message",
    [
        ({"x": np.array([[1.0, 2], [3, np.nan]])}, "sample 1 .* NaN"),
        ({"x": np.zeros((2, 3)), "y": [0, -1]}, "label -1 of sample 1"),
        ({"x": np.zeros((2, 3)), "y": [0]}, "2 samples, but labels"),
        ({"x": np.array([{}, {}])}, "cannot read"),
        ({"x": np.zeros((2, 3, 3, 3), np.uint8)}, "which axis"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    np.savez("a.npz", **arrays)
    with pytest.raises(UserError, match=message):
        load("a.npz", labels="y" in arrays)


@given(st.integers(1, 20))
def test_each_epoch_has_every_sample_once_and_half_are_mirrored(batch):
    np.save("feed.npy", CHW)
    feed = Feed(load("feed.npy"), 0, True, torch.device("cpu"))
    order = torch.cat([feed.indices(step, batch) for step in range(6)])
    assert (order.view(-1, 6).sort().values == torch.arange(6)).all()
    x, plain = feed(Draws(0, 1, batch))[0], torch.from_numpy(CHW[feed.indices(1, batch).numpy()]) / 127.5 - 1
    kept, mirrored = ((x - y).abs().flatten(1).amax(1) < 1e-6 for y in (plain, plain.flip(-1)))
    assert (kept != mirrored).all() and abs(mirrored.sum() - batch / 2) <= 0.5
