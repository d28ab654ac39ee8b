"""`scm report`, and its page in a browser."""

import base64
import io
import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from helpers import TINY, TOY
from PIL import Image

import scm
from scm.data import synthetic
from scm.data.form import to_bytes

ODD = "<img src=x onerror=alert(1)>{{7*7}}$a^b$" + "w" * 60
PROBE = """<!doctype html><iframe src="{page}" width="{width}" height="800" onload="
const page = this.contentDocument, root = page.documentElement;
document.body.textContent = JSON.stringify({{
  overflow: root.scrollWidth - root.clientWidth,
  pictures: [...page.images].map(picture => picture.naturalWidth && picture.width),
  requests: this.contentWindow.performance.getEntriesByType('resource').length,
  text: btoa(encodeURIComponent(page.body.innerText)),
}})"></iframe>"""


def strip(page, name):
    """The pictures of the first row that has this name."""
    row = re.search(rf'<th scope="row">{name}</th>(.*)', page)[1]
    return np.stack([Image.open(io.BytesIO(base64.b64decode(x))) for x in re.findall(r'base64,([^"]*)', row)])


def test_a_report_shows_what_the_model_and_its_teacher_draw(ok, guided_run):
    said = ok("report", guided_run, "--n", 16, "--seed", 3, "--out", "page.html").out
    page = Path("page.html").read_text()
    labels = re.findall(r'<div title="(\w+)"', page)
    for name, model, steps in (
        ("1 step", guided_run, 1),
        ("4 steps", guided_run, 4),
        ("teacher", guided_run / "teacher", 32),
    ):
        expected = to_bytes(scm.load(model).sample(12, steps, 3, label=labels)).permute(0, 2, 3, 1)
        assert abs(strip(page, name) - expected.numpy().astype(int)).max() <= 1
    pictures, classes, _ = synthetic.shapes(20_000, 8, 0)
    known = {x.transpose(1, 2, 0).tobytes(): synthetic.SHAPES[label] for x, label in zip(pictures, classes)}
    assert [known[x.tobytes()] for x in strip(page, "real")] == labels
    assert all(x.tobytes() in known for x in strip(page, "nearest"))
    assert "This model is bad" in said and page.index("This model is bad") < page.index("<img")
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_runs_are_compared_on_the_same_noise(ok, refused, tiny_run):
    shutil.copytree(tiny_run, ODD)
    assert f"cannot tell it from {ODD}" in ok("report", tiny_run, ODD, "--n", 16).out
    page = Path("report.html").read_text()
    first, second = re.findall(r' 2 steps</th>(<td class="number">.*)', page)
    assert first == second and "<img src=x" not in page and "{{7*7}}" in page

    Path("mine.html").write_text("mine")
    assert "not marked" in refused("report", tiny_run, "--out", "mine.html")
    assert "must end in .html" in refused("report", tiny_run, "--out", "page.pdf")
    assert "no such model" in refused("report", tiny_run, "nothing")
    assert "another kind or shape" in refused("report", tiny_run, scm.train("toy", TOY))


def test_a_run_that_has_moved_keeps_its_teacher_and_one_without_says_so(ok, tiny_run):
    shutil.copytree(tiny_run, "run")
    options = "--features", "random", "--n", 8, "--steps", 1, "--json"
    assert json.loads(ok("eval", "run", *options).out)[0]["teacher"]["steps"] == 32
    assert json.loads(ok("eval", "run", "--teacher", "none", *options).out)[0]["teacher"] is None
    shutil.rmtree("run/teacher")
    assert "The teacher is left out" in ok("eval", "run", *options).err


def test_a_longer_run_ends_with_the_whole_report():
    settings = {"steps": 30, "batch": 512, "eval.every": 10, "eval.n": 32}
    page = (scm.train("toy", TOY | settings) / "curves.html").read_text()
    assert "teacher, 32 steps" in page and "real data" in page and "middle third" in page


@pytest.mark.slow
@pytest.mark.cpu
def test_a_model_of_twenty_pictures_is_called_a_copier(ok):
    np.save("twenty.npy", synthetic.shapes(20, 16, 0)[0])
    run = scm.train("demo", {"data.source": "twenty.npy", "steps": 500, "pretrain.steps": 500})
    assert "This model copies" in ok("eval", run, "--features", "random", "--n", 256).out
    assert "This model copies" in ok("report", run).out and "This model copies" in (run / "curves.html").read_text()


def in_browser(page, width):
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("it needs Chromium")
    Path("probe.html").write_text(PROBE.format(page=page, width=width))
    quiet = "--no-first-run", "--disable-background-networking", "--disable-component-update", "--disable-sync"
    options = "--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files", "--user-data-dir=profile"
    command = [browser, *quiet, *options, "--dump-dom", Path("probe.html").resolve().as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    found = json.loads(re.search(r"<body>(.*)</body>", shown, re.DOTALL)[1])
    return found | {"text": unquote(base64.b64decode(found["text"]))}


@pytest.mark.slow
def test_the_pages_in_a_browser(ok):
    for index, picture in enumerate(synthetic.shapes(40, 8, 0)[0]):
        (folder := Path("photos", [ODD, "plain"][index % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture.transpose(1, 2, 0)).save(folder / f"{index}.png")
    ok("report", scm.train("demo", TINY | {"data.source": "photos", "data.labels": True}, out=ODD), "--n", 16)
    study = {"recipe": "toy", "overrides": TOY, "seeds": [0, 1], "variants": {"base": {}, ODD: {"lr": 0.01}}}
    Path("study.yaml").write_text(json.dumps(study))
    ok("ablate", "study.yaml", "out=study")
    for page in "report.html", "study/report.html":
        for width in 1280, 360:
            found = in_browser(page, width)
            assert found["overflow"] == found["requests"] == 0 and min(found["pictures"]) > 40
            assert ODD in found["text"]
