"""No command replaces what the user has, and a bad model does not pass for a good one."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, TOY, GaussianConsistency, lines, same_state, scorer_for, words
from PIL import Image
from test_interop import vae

import scm
from scm.data.form import Form
from scm.data.vae import VAE
from scm.errors import Interrupted
from scm.models.info import Info
from scm.models.loading import locate
from scm.models.model import Model
from scm.training import checkpoints
from scm.training.monitor import Monitor

SCORED = TOY | {"eval.every": 4}
ALONE = {key: value for key, value in SCORED.items() if "pretrain" not in key} | {"init_from": None}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def collapse(monkeypatch):
    """From the given step on, the student's samples are far off."""
    score = Monitor.score

    def begin(first):
        def spoiled(monitor, step):
            if step >= first and "teacher" not in monitor.config.out:
                monitor.trainer.averaged.net.head.bias.fill_(5)
            return score(monitor, step)

        monkeypatch.setattr(Monitor, "score", spoiled)

    return begin


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("more", [[], ["lr=0.5"], ["log_every=2"]])
def test_a_run_whose_checkpoints_are_cleared_is_not_started_anew(ok, refused, whole, more):
    settings = {key: value for key, value in SCORED.items() if key != "log_every"}
    ok("train", "toy", *words(settings))
    shutil.rmtree("runs/toy/checkpoints")
    if not whole:
        Path("runs/toy/checkpoints").mkdir()
    before = contents("runs")
    refused("train", "toy", *words(settings), *more)
    assert "no checkpoints" in refused("train", "runs/toy", "steps=20") and contents("runs") == before


def test_a_finished_teacher_needs_no_checkpoints():
    teacher = scm.train("toy", TOY) / "teacher"
    shutil.rmtree(teacher / "checkpoints")
    before = contents(teacher)
    assert same_state(scm.train("toy", TOY | {"pretrain.out": teacher}, out="second"), "runs/toy")
    assert contents(teacher) == before


def test_a_run_that_never_saved_restarts_and_another_one_sets_it_aside(ok, monkeypatch):
    def killed(*_):
        raise Interrupted("killed", 9)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(checkpoints, "save", killed)
        scm.train("toy", ALONE)
    shutil.copytree("runs/toy", "copy")
    ok("train", "toy", *words(ALONE))
    assert not Path("runs/toy/earlier").exists()
    best = Path("copy/best/model.safetensors").read_bytes()
    assert "copy/earlier/1" in ok("train", "toy", *words(ALONE), "lr=0.002", "out=copy").err
    assert Path("copy/earlier/1/best/model.safetensors").read_bytes() == best
    assert len(lines("copy/earlier/1/metrics.jsonl")) == len(lines("copy/metrics.jsonl")) == 8


@pytest.mark.parametrize("change", [{"eval.n": 100}, {"precision": "bf16"}, {"eval.steps": 1}])
@pytest.mark.parametrize("recorded", [True, False])
def test_the_old_best_is_scored_under_a_new_protocol(collapse, change, recorded):
    run = scm.train("toy", SCORED | {"precision": "bf16" if "precision" not in change else "fp32"})
    best = (run / "best/model.safetensors").read_bytes()
    if not recorded:
        (run / "best/score.json").unlink()
    collapse(9)
    scm.train(run, {"steps": 12} | change)
    assert (run / "best/model.safetensors").read_bytes() == best
    kept, last = json.loads((run / "best/score.json").read_text()), lines(run / "scores.jsonl")[-1]
    assert kept["score"]["protocol"] == last["scores"][-1]["protocol"] and kept["step"] <= 8
    assert scm.load(run).net.head.bias.max() < 1


def test_run_means_the_best_model_once_the_last_has_collapsed(ok, collapse):
    collapse(8)
    assert "means its best model" in ok("train", "toy", *words(SCORED)).err
    assert "runs/toy/best" in ok("sample", "runs/toy", "--out", "a.npz").err
    np.testing.assert_array_equal(np.load("a.npz")["arr_0"], scm.load("runs/toy/best").sample(64))
    assert scm.load("runs/toy/model").net.head.bias.min() == 5
    for name in "best/score.json", "run.json":  # as format 1 left a run
        Path("runs/toy", name).unlink()
    assert scm.load("runs/toy").net.head.bias.max() < 1


def test_run_means_the_last_model_within_the_noise(ok):
    run = scm.train("toy", SCORED)
    best = json.loads((run / "best/score.json").read_text())
    best["score"]["fd"] = lines(run / "scores.jsonl")[-1]["scores"][-1]["fd"] - best["score"]["fd_error"]
    (run / "best/score.json").write_text(json.dumps(best))
    assert locate(run) == run / "model" and "best" not in ok("sample", run).err


@pytest.mark.parametrize("settings", [SCORED, ALONE, ALONE | {"objective.name": "diffusion"}])
def test_a_run_with_nothing_better_than_its_start_fails(refused, collapse, settings):
    collapse(1)
    for command in ["toy", *words(settings)], ["runs/toy"], ["runs/toy", "eval.n=64"]:
        assert "no model better than its start" in refused("train", *command)
    assert Path("runs/toy/model/model.safetensors").exists()


def test_only_a_trial_may_stand_still(ok, refused):
    ok("train", "toy", *words(SCORED), "lr=1e-30")
    assert "no model better" in refused("train", "runs/toy", "steps=100", "eval.every=50")


def test_a_run_that_scores_as_real_data_does_need_not_beat_its_start(ok):
    """With its label, the ring's mean is known at once, so a distance has nothing left to gain."""
    small = {"net.width": 16, "net.blocks": 1, "pretrain.steps": 200, "pretrain.batch": 128, "batch": 8}
    ok("train", "toy", *words(small), "data.labels=true", "steps=100", "lr=1e-30", "eval.n=64", "eval.every=100")
    best = json.loads(Path("runs/toy/best/score.json").read_text())
    assert best["start"]["fd"] <= best["score"]["fd"] < best["score"]["real"]["fd"]


@pytest.mark.parametrize("m, s, n", [(0.3, 1.0, 200), (0.0, 1.6, 200), (1.0, 0.5, 1000)])
def test_a_scores_error_is_its_spread_over_seeds(m, s, n):
    np.save("real.npy", np.random.default_rng(0).normal(size=(20_000, 4)) * [1, 2, 0.5, 1])
    model = Model(GaussianConsistency(m, s), Info("consistency", Form((4,), mean=(0.0,), std=(0.5,))))
    scorer = scorer_for(model, "real.npy", "raw")
    found = [scorer.score(model, n, 1, seed) for seed in range(100)]
    spread = np.std([score["fd"] for score in found])
    assert np.mean([score["fd_error"] for score in found]) == pytest.approx(spread, rel=0.2)


def test_editing_replaces_no_file_in_a_folder(refused, tiny_run):
    for folder in "greys", "originals":
        Path(folder).mkdir()
        Image.effect_noise((8, 8), 40).save(f"{folder}/a.png")
    before = contents(".")
    assert "originals/a.png" in refused("edit", tiny_run, "greys", "--task", "colorize", "--out", "originals")
    assert contents(".") == before


@pytest.mark.parametrize(
    "command, name",
    [
        ("sample RUN --out", "a.png"),
        ("sample RUN --out", "a.npz"),
        ("edit RUN in.png --task stroke --out", "a.png"),
        ("timesteps uniform --plot", "a.svg"),
        ("timesteps uniform --plot", "a.pdf"),
        ("timesteps uniform --plot", "a.png"),
        pytest.param("export RUN --steps 1 --out", "a.onnx", marks=pytest.mark.cpu),
    ],
)
def test_a_command_replaces_its_own_output_alone(ok, refused, tiny_run, command, name):
    command = *command.replace("RUN", str(tiny_run)).split(), name
    Image.effect_noise((8, 8), 40).save("in.png")
    Path(name).write_text("mine")
    assert "not marked as scm's" in refused(*command) and Path(name).read_text() == "mine"
    Path(name).unlink()
    ok(*command)
    scm.runtime.files.check_replaceable(Path(name))


def test_an_input_is_never_an_output(ok, refused, tiny_run):
    ok("sample", tiny_run, "--out", "data.npz")
    ok("sample", tiny_run, "--out", "held.npz", "--seed", 1)
    ok("sample", tiny_run, "--out", "photos", "--n", 8)
    before, settings = contents("."), TINY | {"eval.every": 6}
    ok("train", "demo", *words(settings), "data.source=data.npz", "eval.data=held.npz")
    Path("link.npz").symlink_to("data.npz")
    for out in "data.npz", "held.npz", "link.npz":
        assert "is the data of this run" in refused("sample", "runs/demo", "--out", out)
    ok("train", "demo", *words(settings), "data.source=photos", "out=second")
    assert "would join" in refused("sample", "second", "--out", "photos/more")
    assert before.items() <= contents(".").items()


@pytest.mark.parametrize("name", ["x.mp4", "x.gif", "x.safetensors"])
def test_a_files_name_makes_no_folder(refused, tiny_run, name):
    assert "must be a .png" in refused("sample", tiny_run, "--out", name) and not Path(name).exists()


def test_a_model_saved_over_another_brings_its_vae(tiny_run):
    model = scm.load(tiny_run)
    for name in "first", "second":
        vae(name)
        coder = VAE(name)
        Model(model.net, replace(model.info, form=replace(model.info.form, vae=coder.digest)), coder).save("model")
    assert scm.load("model").vae.digest == coder.digest
    shutil.copytree("first", "model/vae", dirs_exist_ok=True)
    with pytest.raises(scm.UserError, match="not the VAE that this model was trained with"):
        scm.load("model")


def test_training_on_says_that_tuned_times_are_dropped(ok):
    run = scm.train("toy", TOY)
    model = scm.load(run)
    model.info = replace(model.info, times={"2": [1.5, 0.7]})
    model.save(run / "model")
    assert "tuned times of runs/toy/model (1.5, 0.7)" in ok("train", run, "steps=9").err


def test_weights_are_as_readable_as_other_files():
    before = os.umask(0o022)
    try:
        run = scm.train("toy", TOY)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in run.rglob("*.safetensors")} == {0o644}


def test_the_card_names_no_folder_that_is_gone(tiny_run):
    shutil.copytree(tiny_run / "teacher/model", "secret/start")
    settings = {key: value for key, value in TINY.items() if "pretrain" not in key} | {"init_from": "secret/start"}
    run = scm.train("demo", settings)
    shutil.rmtree("secret")
    scm.train("demo", settings | {"steps": 7})
    assert "secret" not in (run / "model/README.md").read_text() and torch.isfinite(scm.load(run).sample(1)).all()


def test_a_trial_of_the_demo_succeeds(ok):
    ok("train", "demo", "steps=4", "pretrain.steps=4")


def test_a_removed_model_comes_back_from_the_checkpoint(ok):
    run = scm.train("toy", SCORED)
    weights = (run / "model/model.safetensors").read_bytes()
    shutil.rmtree(run / "model")
    ok("train", run)
    assert (run / "model/model.safetensors").read_bytes() == weights
