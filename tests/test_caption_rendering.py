"""User text in previews and plots is drawn with a font that has its glyphs, or is given as text beside the image."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT

import scm
from scm.data.form import Form
from scm.reporting import fonts, pages, pictures

JAPANESE = "赤い円"


@pytest.fixture(autouse=True)
def default_font_only(monkeypatch):
    default_font = fonts.find_font("a")
    monkeypatch.setattr(fonts, "_list_fonts", lambda: [default_font])
    fonts.find_font.cache_clear()
    yield
    fonts.find_font.cache_clear()


def draw_caption(caption):
    return np.asarray(pictures.overview(torch.zeros(1, 3, 16, 16), Form((3, 16, 16)), captions=[caption]))


@pytest.mark.parametrize("first, second", [("красный", "зеленая"), ("κύκλος", "τρίγων"), ("żółć", "ąęśń")])
def test_captions_of_equal_length_are_drawn_differently(first, second):
    """Missing glyphs would all be the same box."""
    assert not np.array_equal(draw_caption(first), draw_caption(second))


@pytest.mark.parametrize("caption", [JAPANESE, "دائرة حمراء", "लाल वृत्त"])
def test_a_caption_that_cannot_be_drawn_is_replaced_by_its_number(caption):
    assert np.array_equal(draw_caption(caption), draw_caption("[1] in the .captions.txt file"))


def test_a_preview_has_its_captions_beside_it():
    shutil.copytree(ROOT / "tests/fixtures/format-2/data", "data", ignore=shutil.ignore_patterns("*.txt"))
    settings = {"init_from": ROOT / "tests/fixtures/format-2/base", "data.source": "data", "data.caption": JAPANESE}
    run = scm.train("distill", settings | {"eval.every": 0}, steps=1, batch=2, preview_every=1)
    lines = (run / "samples/0000001.captions.txt").read_text(encoding="utf-8").splitlines()
    assert lines == [f"[{number}] {JAPANESE}" for number in range(1, 17)]


@pytest.mark.filterwarnings("error:Glyph")
def test_a_legend_numbers_the_names_that_it_cannot_draw():
    plot = pages.Plot("title", pages.axes_with({"base": [(0, 1)], JAPANESE: [(0, 2)]}, "x", "y"))
    plot.save(Path("plot.pdf"))
    assert [text.get_text() for text in plot.axes.get_legend().get_texts()] == ["base", "[2]"]
    assert plot.list_legend_keys() == [f"[2] {JAPANESE}"]
