"""A resume, `scm eval` and `scm tune` update a model card and keep what the user added."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TOY
from PIL import Image

import scm
from scm.reporting import model_card
from scm.training import card

SCORED = TOY | {"init_from": None, "eval.every": 4, "eval.n": 32}
SCORED = {key: value for key, value in SCORED.items() if not key.startswith("pretrain.")}
USER_EDITS = {
    "library_name: scm\n": "library_name: scm\nlicense: mit\n",
    "# toy\n": "# My model\n\nAn introduction.\n",
    " samples.\n": " samples. It took an afternoon.\n",
    "## Scores\n\n": "## Scores\n\nAbove the list.\n\n- 2 steps: my own measurement\n",
    "seed: 0\n": "seed: 0  # my comment\n",
}
APPENDIX = b"\n## Notes\n\nLatin-1: caf\xe9\n"


def add_user_text(text):
    for original, edited in USER_EDITS.items():
        assert original in text
        text = text.replace(original, edited, 1)
    return text.encode() + APPENDIX


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_a_resume_gives_the_regenerated_card_with_the_users_edits(newline):
    scm.train("toy", SCORED, out="edited")
    shutil.copytree("edited", "regenerated")
    for directory in "model", "best":
        path = Path("edited", directory, "README.md")
        path.write_bytes(add_user_text(path.read_text()).replace(b"\n", newline))
        Path("regenerated", directory, "README.md").unlink()
    for run in "edited", "regenerated":
        scm.train(run, steps=60)
    assert "for 60 steps" in Path("regenerated/model/README.md").read_text()
    for directory in "model", "best":
        expected = add_user_text(Path("regenerated", directory, "README.md").read_text())
        assert Path("edited", directory, "README.md").read_bytes() == expected.replace(b"\n", newline)


def test_a_rewritten_card_and_a_replaced_image_are_unchanged_by_a_resume():
    run = scm.train("toy", SCORED, out="run")
    (run / "model/README.md").write_text("Only my text.")
    Image.new("RGB", (3, 3), "red").save(run / "model/samples.png")
    expected_image = (run / "model/samples.png").read_bytes()
    scm.train(run, steps=12)
    assert (run / "model/README.md").read_text() == "Only my text."
    assert (run / "model/samples.png").read_bytes() == expected_image
    assert model_card.find_generated_image(run / "model").name == "samples-scm.png"


def test_tuning_again_keeps_the_text_in_the_tuned_card():
    source = ROOT / "tests/fixtures/format-2/run/model"
    (tuned := Path("tuned")).mkdir()
    card.copy(source, tuned, "The weights are the run's last, averaged to a width of 0.05", [])
    path = tuned / "README.md"
    path.write_text(path.read_text().replace("## Scores\n\n", "## Scores\n\n- My remark\n"))
    card.copy(source, tuned, "The weights are the run's last, averaged to a width of 0.1", [])
    assert re.findall(r"^- [MT].*", path.read_text(), re.MULTILINE) == [
        "- My remark",
        "- The weights are the run's last, averaged to a width of 0.1",
    ]


def test_scores_of_previous_weights_are_dropped_when_there_are_no_new_ones():
    text = "## Scores\n\n- 1 step: FID 3 (features inception; 8 samples)\n\nMine.\n"
    assert model_card.replace_scores(text, []) == "## Scores\n\nNot scored.\n\nMine.\n"
