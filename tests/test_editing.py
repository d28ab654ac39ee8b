from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import GaussianConsistency
from PIL import Image

import scm
from scm.data import sources
from scm.data.dataset import DataSettings
from scm.data.form import Form
from scm.models.info import Info
from scm.models.model import Model

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)
MASK = np.arange(64).reshape(8, 8) % 8 > 4


def read(path, mode="RGB"):
    return np.array(Image.open(path).convert(mode)).astype(int)


@pytest.fixture
def edit(ok, tiny_run):
    Image.fromarray(PIXELS).save("in.png")
    return lambda image, task, *more: ok("edit", tiny_run, image, "--task", task, "--out", "out.png", *more)


@pytest.mark.parametrize(
    "mask", [MASK, MASK * np.uint8(255), np.dstack([np.full((8, 8, 3), 255), MASK * 255]).astype(np.uint8)]
)
def test_inpainting_keeps_what_is_known(edit, mask):
    Image.fromarray(mask).save("mask.png")
    edit("in.png", "inpaint", "--mask", "mask.png")
    assert (read("out.png") == PIXELS)[~MASK].all() and (read("out.png") != PIXELS)[MASK].mean() > 0.9


def test_inpainting_ignores_what_lies_under_the_mask_and_fills_from_the_model():
    model = Model(GaussianConsistency(0.3, 0.1), Info("consistency", Form((3, 8, 8))))
    images, mask = torch.zeros(200, 3, 8, 8), torch.from_numpy(MASK)
    filled = scm.edit(model, images, "inpaint", mask)
    assert torch.equal(filled, scm.edit(model, images - 1.0 * mask, "inpaint", mask))
    assert (float(filled[..., mask].mean()), float(filled[..., mask].std())) == pytest.approx((0.3, 0.1), abs=0.005)


def test_colourising_keeps_the_grey(edit):
    Image.fromarray(PIXELS[..., 0]).save("grey.png")
    edit("grey.png", "colorize")
    assert abs(read("out.png", "L") - PIXELS[..., 0]).max() <= 1 and read("out.png").std(2).mean() > 3


def test_upscaling_keeps_each_squares_mean(edit):
    Image.fromarray(PIXELS[:4, :4]).save("small.png")
    edit("small.png", "upscale")
    squares = read("out.png").reshape(4, 2, 4, 2, 3)
    assert abs(squares.mean((1, 3)) - PIXELS[:4, :4]).max() <= 0.51 and squares.std((1, 3)).mean() > 3


def test_a_photo_and_its_mask_are_fitted_as_in_training(edit):
    Path("photos").mkdir()
    Image.fromarray(PIXELS).resize((120, 80)).save("photos/wide.jpg")
    mask = np.zeros((80, 120), np.uint8)
    mask[:20, 55] = 1  # a thin line in the fourth column of the crop
    Image.fromarray(mask).save("line.png")
    edit("photos/wide.jpg", "inpaint", "--mask", "line.png")
    trained, small = (sources.load(DataSettings("photos", side)).values[0].transpose(1, 2, 0) for side in (8, 4))
    assert np.argwhere((read("out.png") != trained).any(2)).tolist() == [[0, 3], [1, 3]]
    edit("photos/wide.jpg", "upscale")
    assert abs(read("out.png").reshape(4, 2, 4, 2, 3).mean((1, 3)) - small).max() <= 0.51


def test_a_weaker_stroke_stays_nearer_its_sketch(edit):
    distances = [
        edit("in.png", "stroke", "--strength", s) and abs(read("out.png") - PIXELS).mean() for s in (0.05, 0.9)
    ]
    assert distances[0] < distances[1] / 4


def test_a_folder(ok, tiny_run):
    Path("photos/old").mkdir(parents=True)
    for name in ("a.PNG", "a.jpg", "old/b.bmp"):
        Image.fromarray(PIXELS).save(f"photos/{name}")
    Path("photos/._a.jpg").write_text("clutter")
    ok("edit", tiny_run, "photos", "--task", "colorize", "--out", "done")
    assert len(list(Path("done").rglob("*.png"))) == 3


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("in.png --task stroke --out in.png", "overwrite an input"),
        ("in.png --task inpaint --mask mask.png --out mask.png", "overwrite an input"),
        ("in.png --task inpaint --mask odd.png --out o.png", "the mask odd.png is 8x5"),
        ("in.png --task inpaint --out o.png", "needs a mask"),
        ("odd.png --task inpaint --mask edge.png --out o.png", "no white in the part that the crop keeps"),
        ("in.png --task colourize --out o.png", "did you mean 'colorize'"),
    ],
)
def test_bad_input(refused, tiny_run, arguments, message):
    edge = np.pad(np.full((5, 1), 255, np.uint8), ((0, 0), (0, 7)))
    for name, pixels in {"in": PIXELS, "odd": PIXELS[:5], "mask": MASK, "edge": edge}.items():
        Image.fromarray(pixels).save(f"{name}.png")
    assert message in refused("edit", tiny_run, *arguments.split())
    assert (read("in.png") == PIXELS).all() and not Path("o.png").exists()
