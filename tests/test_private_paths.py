"""Files that are made to be shared contain no local directory."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, TOY

from scm.reporting import privacy
from scm.studies.results import DIVERGED
from scm.training import card

PRIVATE_NAME = "alice smith"


@pytest.fixture
def private_directory(tmp_path):
    (directory := tmp_path / PRIVATE_NAME).mkdir()
    return directory


def assert_no_private_path(path, tmp_path):
    content = Path(path).read_bytes()
    for private in PRIVATE_NAME, tmp_path.parent, ROOT, sys.prefix:
        assert str(private).encode() not in content, path


@pytest.mark.parametrize(
    "path, expected",
    [
        ("/home/alice/runs/photos", "photos"),
        ("/home/alice/runs/photos/best/", "photos/best"),
        ("~/clients/photos@200", "photos@200"),
        ("../../alice/photos", "photos"),
        (r"C:\Users\alice\photos", "photos"),
        (r"\\server\alice\photos", "photos"),
        ("runs/photos", "runs/photos"),
        ("someone/shapes", "someone/shapes"),
    ],
)
def test_shorten_path(path, expected):
    assert privacy.shorten_path(path) == expected


@pytest.mark.parametrize(
    "text, expected",
    [
        ("data.source=/home/a b/x.npy,teacher=~/o'c/run", "data.source=x.npy,teacher=run"),
        ("The checkpoint, /home/alice/step-1, is kept", "The checkpoint, step-1, is kept"),
        ("init_from=someone/shapes, 1 / 2", "init_from=someone/shapes, 1 / 2"),
    ],
)
def test_remove_directories(text, expected):
    assert privacy.remove_directories(text) == expected


def test_a_card_hides_paths_in_nested_settings():
    assert card._public("net.files", [{"a": "/home/alice/x"}, 3], []) == [{"a": "(local)"}, 3]


def test_a_report_and_an_onnx_file(ok, tiny_run, private_directory, tmp_path):
    runs = [shutil.copytree(tiny_run, private_directory / parent / "run") for parent in ("first", "second")]
    ok("report", *runs, "--n", 8)
    ok("export", runs[0], "--out", "sampler.onnx")
    assert "<title>run (1), run (2)</title>" in Path("report.html").read_text()
    for path in "report.html", "sampler.onnx", runs[0] / "curves.html", *(runs[0] / "best").iterdir():
        assert_no_private_path(path, tmp_path)


def test_a_study(ok, private_directory, tmp_path):
    sources = [str(private_directory / name) for name in ("a.npy", "b.npy")]
    for seed, source in enumerate(sources):
        np.save(source, np.random.default_rng(seed).normal(size=(40, 2)))
    overrides = TOY | {"eval.every": 8, "eval.n": 16, "eval.data": sources[0]}
    study = {"recipe": "toy", "seeds": [0], "overrides": overrides, "grid": {"data.source": sources}}
    Path("study.yaml").write_text(json.dumps(study | {"plots": ["tangent"]}))
    output_directory = private_directory / "study"
    ok("ablate", "study.yaml", f"out={output_directory}")
    arm = max(output_directory.glob("data.source*/0"))
    (arm / DIVERGED).write_text(f"training diverged. The last good checkpoint, {arm}/checkpoints/step-1, is kept\n")
    ok("ablate", "study.yaml", f"out={output_directory}")

    page = (output_directory / "report.html").read_text()
    assert "data.source=a.npy" in page
    assert "step-1, is kept" in page
    for path in output_directory.glob("[!.]*.*"):
        if path.is_file():
            assert_no_private_path(path, tmp_path)
