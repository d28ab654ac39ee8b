"""The code in docs/python.md and docs/extending.md runs as written, on shortened training runs."""

import re
import shlex
from functools import partial

import pytest
import torch
from helpers import ROOT, TINY, TOY, words

import scm


def read_snippets(page, language):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    return scm.train("demo", TINY | {"data.size": 16}, out=tmp_path_factory.mktemp("demo") / "run")


def test_every_snippet_has_a_test():
    assert len(read_snippets("python.md", r"\w+")) == 3
    assert len(read_snippets("extending.md", r"\w+")) == 1


def test_python_overview(demo_run, monkeypatch):
    monkeypatch.setattr(scm, "train", partial(scm.train, overrides=TINY | {"data.size": 16}, out=demo_run))
    namespace = {}
    exec(read_snippets("python.md", "python")[0], namespace)
    assert namespace["images"].shape == namespace["coloured"].shape == (64, 3, 16, 16)
    assert [score["protocol"]["samples"] for score in namespace["scores"]] == [1000, 1000]
    assert namespace["F"].requires_grad
    assert not namespace["J"].requires_grad


@pytest.mark.slow
def test_python_low_latency(demo_run):
    namespace = {"scm": scm, "run": demo_run}
    exec(read_snippets("python.md", "python")[1], namespace)
    assert namespace["image"].shape == (1, 3, 16, 16)
    assert not torch.equal(namespace["image"], namespace["model"].sample(1, seed=None))


def test_python_other_conditions():
    namespace = {"scm": scm, "torch": torch}
    exec(read_snippets("python.md", "python")[2], namespace)
    assert namespace["loss"].requires_grad
    assert namespace["samples"].shape == (16, 3, 32, 32)
    assert namespace["samples"].isfinite().all()


def test_extending_objective(ok):
    (command,) = read_snippets("extending.md", "sh")
    ok(*shlex.split(command)[1:], *words(TOY))
    assert scm.load("runs/toy").info.kind == "flow-map"
