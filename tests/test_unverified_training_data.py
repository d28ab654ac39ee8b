"""The check for copies passes only on data that has the digest of the model's training data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TOY
from test_verdicts import NEW, PIXELS, SEEN, SIDE, Drawing

import scm
from scm.data import sources, synthetic
from scm.data.dataset import DataSettings
from scm.data.form import Form
from scm.evaluation import verdicts, words
from scm.evaluation.metrics import share_error
from scm.models.info import Info
from scm.models.model import Model
from scm.training.provenance import UNMATCHED_DIGEST, Provenance

CANNOT_TELL = "cannot tell whether its samples are new"


def evaluate_generator(images, data, trained_on=None, has_digest=True):
    """Score a model that was trained on `PIXELS[:100]` and returns random rows of `images`."""
    np.save("original.npy", PIXELS[:100])
    np.save("other.npy", PIXELS[100:200])
    digest = sources.load(DataSettings("original.npy")).digest if has_digest else None
    info = Info("consistency", Form((3, SIDE, SIDE)), steps=1, sample_digest=digest)
    model = Model(Drawing(lambda index, _: images[index % len(images)], 0.01), info)
    (score,) = scm.evaluate(model, data, trained_on=trained_on, n=128, features="random")
    return score, " ".join(finding.text for finding in verdicts.findings(score))


@pytest.mark.parametrize(
    "trained_on, has_digest, reason",
    [
        ("other.npy", True, "has changed"),
        ("deleted.npy", True, "is not available"),
        (None, True, "is not available"),
        (None, False, "does not record"),
    ],
)
def test_a_memorising_model_does_not_pass_on_other_data(trained_on, has_digest, reason):
    score, verdict = evaluate_generator(SEEN[:100], "other.npy", trained_on, has_digest)
    assert score["copies"] is None
    assert reason in score["copies_unchecked"]
    assert CANNOT_TELL in verdict
    assert "copies not checked" in words.summary(score)
    assert all(finding.tone != "good" for finding in verdicts.findings(score))


@pytest.mark.parametrize(
    "data, trained_on, has_digest",
    [("original.npy", "deleted.npy", True), ("other.npy", "original.npy", True), ("other.npy", "original.npy", False)],
)
def test_the_training_data_is_found_under_either_name(data, trained_on, has_digest):
    assert evaluate_generator(SEEN[:100], data, trained_on, has_digest)[0]["copies"] > 0.9
    assert evaluate_generator(NEW, data, trained_on, has_digest)[0]["copies"] < 0.3


def test_copies_of_unverified_data_are_still_reported():
    assert evaluate_generator(SEEN[100:200], "other.npy")[1].startswith("This model copies")


@pytest.mark.parametrize(
    "share, sample_count, expected",
    [
        (0.375, 8, "inconclusive"),
        (0.0, 8, "inconclusive"),
        (0.17, 512, "inconclusive"),
        (0.05, 64, "It makes new samples"),
        (0.2, 512, "This model copies"),
    ],
)
def test_the_verdict_on_copies_allows_for_sampling_error(share, sample_count, expected):
    score = {"steps": 1, "fd": 1.0, "variety": 1.0, "protocol": {"samples": sample_count}}
    findings = verdicts.findings(score | {"copies": share, "copies_error": share_error(share, sample_count)})
    assert expected in findings[-1].text


def test_eval_report_and_card_notice_changed_data(ok):
    generator = np.random.default_rng(0)
    np.save("points.npy", generator.normal(size=(50, 2)))
    scm.train("toy", TOY | {"data.source": "points.npy"}, out="run")
    options = "--n", 32, "--steps", 1, "--teacher", "none", "--json"
    shutil.move("points.npy", "moved.npy")
    np.save("points.npy", generator.normal(size=(50, 2)))

    assert "has changed" in json.loads(ok("eval", "run", *options).out)[0]["copies_unchecked"]
    assert "copies not checked" in Path("run/model/README.md").read_text()
    ok("report", "run", "--n", 32)
    assert "not checked" in Path("report.html").read_text()
    shutil.copytree("run/model", "shared")
    for source in "run", "shared":
        assert json.loads(ok("eval", source, "--data", "moved.npy", *options).out)[0]["copies"] is not None


@pytest.mark.parametrize("run_name", ["run", "lora"])
def test_a_moved_run_without_a_sample_digest_is_verified_by_its_joint_digest(run_name, tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-2", tmp_path, dirs_exist_ok=True)
    config = Path("lora/model/config.json")
    config.write_text(config.read_text().replace("/home/user/project", tmp_path.as_posix()))
    model = scm.load(run_name)

    def get_sample_digest():
        return Provenance.of(run_name).attach_sample_digest(model, None).info.sample_digest

    assert f"with the hash `{get_sample_digest()}`" in Path(run_name, "model/README.md").read_text()
    Path("data/0.png").unlink()
    Path("data/0.txt").unlink()
    assert get_sample_digest() == UNMATCHED_DIGEST


def test_a_changed_teacher_is_left_out(tiny_run, capsys):
    shutil.copytree(tiny_run, "run")
    model = scm.load("run")
    teacher = Provenance.of("run").teacher(model, False)
    with torch.no_grad():
        next(teacher.net.parameters()).add_(1)
    teacher.save("run/teacher/model")
    assert Provenance.of("run").teacher(model, False) is None
    assert "have changed since training" in capsys.readouterr().err


def test_a_latent_model_is_verified_against_its_images(ok):
    np.savez("data.npz", x=synthetic.shapes(12, 16, 0)[0], captions=["a circle", "a square"] * 6)
    settings = {"init_from": ROOT / "tests/fixtures/format-2/base", "data.source": "data.npz", "lora.rank": 2}
    scm.train("distill", settings | {"eval.every": 0}, steps=1, batch=2, preview_every=0, out="run")
    result = ok("eval", "run", "--n", 8, "--steps", 1, "--features", "random", "--teacher", "none", "--json")
    assert json.loads(result.out)[0]["copies"] is not None
