"""A setting that is accepted is obeyed, and a stored result serves only the settings that made it."""

import contextlib
import copy
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import (
    ROOT,
    SD,
    TINY,
    TOY,
    GaussianFlow,
    Own,
    finish,
    last_checkpoint,
    lines,
    make_net,
    same_state,
    start,
    words,
)
from PIL import Image
from test_config import dry
from test_interop import pipeline
from test_studies import SMALL, rows, write
from torch import nn

import scm
from scm.config import recipes
from scm.optimizing import roles
from scm.runtime import notation
from scm.runtime.randomness import indexed_noise, seed_of
from scm.training.folder import RunFolder
from scm.training.step import Trainer

LATER = {key: value for key, value in TINY.items() if "pretrain" not in key}


def test_a_new_objective_starts_from_its_own_defaults():
    def objective(recipe, name=None):
        values = recipes.overlay(recipes.read(recipe), {"objective.name": name} if name else {})
        return scm.config.schema.to_config(values).objective

    assert objective("cifar10-cd", "scd").levels is None
    assert (objective("cifar10-ct", "ict").s0, objective("cifar10-ct", "ict").s1) == (10, 1280)
    assert all(objective(path.stem).weighting for path in recipes.BUILT_IN.glob("*-diffusion.yaml"))
    assert objective("cifar10-finetune").weighting and objective("cifar10-cd").distance == "lpips"
    assert {objective(f"{name}-scd").warmup for name in ("cifar10", "imagenet64", "imagenet512")} == {10_000}


@pytest.mark.parametrize(
    "arguments",
    [
        "demo ema.half_life=1000",
        "demo ema.sigma_rel=0.1 ema.name=none",
        "demo objective.c=1 objective.tangent=clip",
        "demo objective.references=8 objective.name=scd",
        "demo net.fourier_scale=2",
        "demo net.attention=[16]",
        "demo net.damping=0.5",
        "demo data.classes=3",
        "demo pretrain.objective.label_dropout=0.2",
        "toy optimizer.momentum=0.5 optimizer.name=adam",
        "toy optimizer.decay_from=5 optimizer.decay=none",
        "toy data.size=8",
        "toy objective.detail=0.2",
        "toy data.channels=1",
    ],
)
def test_a_key_without_effect_is_refused(refused, arguments):
    recipe, *given = arguments.split()
    message = f"{given[0].partition('=')[0].removeprefix('pretrain.')} has no effect"
    assert message in refused("train", recipe, *given)
    Path("mine.yaml").write_text(f"base: {recipe}\n" + "\n".join(given).replace("=", ": "))
    assert message in refused("train", "mine.yaml") and not Path("runs").exists()


def test_a_key_that_an_override_puts_out_of_use_is_no_error(ok):
    Path("mine.yaml").write_text("base: toy\nobjective.c: 3\nema.half_life: 500000")
    assert dry(ok, "mine.yaml", "objective.tangent=clip")["objective"]["tangent"] == "clip"


def test_keywords_without_effect_are_refused(tiny_run):
    with pytest.raises(scm.UserError, match="c has no effect with tangent=clip"):
        scm.ConsistencyLoss(Own(), tangent="clip", c=1)
    with pytest.raises(scm.UserError, match="label_dropout needs classes="):
        scm.DiffusionLoss(make_net((2,), 3, name="mlp"), label_dropout=0.5)(torch.randn(4, 2), torch.zeros(4).long())
    with pytest.raises(scm.UserError, match="strength is for stroke"):
        scm.edit(scm.load(tiny_run), torch.zeros(1, 3, 8, 8), "colorize", strength=0.2)
    with pytest.raises(scm.UserError, match="does not fit the times"):
        scm.load(tiny_run).sample(1, 3, times=[1.5, 1])


@pytest.mark.parametrize("text, value", [("032", 32), ("089", 89), ("1e-4", 1e-4), ("1_000", 1000), ("1:30", "1:30")])
def test_numbers_are_read_as_people_mean_them(text, value):
    Path("a.yaml").write_text(f"batch: {text}\nout: {text}")
    assert recipes.read_yaml(Path("a.yaml")) == {"batch": value, "out": text}
    assert notation.typed("batch", text) == value and notation.typed("a", notation.to_yaml({"a": text})) == {"a": text}


def test_a_dry_run_in_an_ascii_locale():
    Path("mine.yaml").write_text("base: toy\nout: runs/café", encoding="utf-8")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "out: runs/café" in finish(start(ROOT / "train.py", "mine.yaml", "--dry-run", env=env))


def test_the_users_loop_need_not_count_its_steps():
    net, x0 = make_net((2,), name="mlp"), torch.randn(8, 2)

    def size(objective, **step):
        torch.manual_seed(0)
        return objective(x0, **step).size

    counting, told = (scm.ConsistencyLoss(net, warmup=4) for _ in range(2))
    assert all(torch.equal(size(counting), size(told, step=step)) for step in range(3))
    with torch.no_grad():
        counting(x0)  # a validation pass is no step
    (resumed := scm.ConsistencyLoss(net, warmup=4)).load_state_dict(counting.state_dict())
    assert torch.equal(size(resumed), size(told, step=3)) and not torch.equal(size(told, step=3), size(told, step=0))


@pytest.mark.parametrize("classes", [0, 3])
def test_guidance_needs_a_null_condition(classes):
    net = make_net((2,), 3, name="mlp")
    with pytest.raises(scm.UserError, match="null_label"):
        scm.ConsistencyLoss(net, teacher=scm.wrap(copy.deepcopy(net), "trigflow", (2,), classes=classes), guidance=2)


@pytest.mark.parametrize("name", ["scd", "cd", "vsd"])
def test_a_student_stays_within_its_teachers_times(name, monkeypatch):
    signal = float(pipeline(num_train_timesteps=50, beta_end=0.01).scheduler.alphas_cumprod[-1])
    top, asked, call = math.atan(math.sqrt(1 / signal - 1) / SD), [], scm.Model.__call__
    monkeypatch.setattr(scm.Model, "__call__", lambda m, x, t, c=None: asked.append(float(t.max())) or call(m, x, t, c))
    model = scm.load(
        scm.train("demo", LATER | {"objective.name": name, "eval.every": 0}, init_from=None, teacher="ddpm")
    )
    assert top < 1.1 and model.times(2)[0] == pytest.approx(top) and model.sample(2, 3).isfinite().all()
    assert top - 0.2 < max(asked) <= top + 1e-5


def test_a_model_samples_no_later_than_it_was_trained():
    run = scm.train("toy", TOY | {"pretrain.time.max_t": 1.3, "objective.name": "scd"})
    assert scm.load(run / "teacher").info.t_max == scm.load(run).info.t_max == 1.3


def test_the_time_1_5708_is_pi_over_2():
    net = make_net((2,), name="mlp", c_noise="edm")
    assert scm.wrap(net, "consistency", (2,)).sample(4, times=[1.5708, 1.3]).isfinite().all()


def named(path, names):
    np.savez(path, x=np.random.default_rng(0).normal(size=(60, 2)), y=np.resize(names, 60))
    return {"data.source": path, "data.labels": True, "objective.name": "scd"}


def test_classes_are_matched_by_name():
    teacher = scm.train("toy", TOY | named("all.npz", ["cat", "dog", "ship"])) / "teacher"
    later = {key: value for key, value in TOY.items() if "pretrain" not in key} | {"init_from": teacher}
    with pytest.raises(scm.UserError, match=r"lacks the data's classes \['zebra'\]"):
        scm.train("toy", later | named("other.npz", ["dog", "ship", "zebra"]), out="other")
    plan = scm.training.planning.plan.make_plan(
        "toy",
        later | named("two.npz", ["ship", "dog"]) | {"init_from": str(teacher), "out": "two"},
        torch.device("cpu"),
    )
    assert plan.data.labels[:2].tolist() == [2, 1] and plan.info.form.shares == (0, 0.5, 0.5)


def test_a_first_stage_takes_its_own_data(refused):
    np.save("far.npy", 100 + np.random.default_rng(0).normal(size=(50, 2)))
    assert "no such data: nowhere" in refused("train", "toy", "pretrain.data.source=nowhere")
    run = scm.train("toy", TOY | {"pretrain.data.source": "far.npy"})
    assert scm.load(run / "teacher").sample(200).mean() > 99


def test_no_previews_means_none_of_the_teachers_either():
    run = scm.train("demo", TINY, preview_every=0)
    assert not list(run.rglob("samples/*"))
    assert [path.name for path in scm.train("demo", TINY, out="short").glob("teacher/samples/*")] == ["0000006.png"]


@pytest.mark.parametrize("change", ["replaced", "trained on", "removed"])
def test_a_resume_refuses_another_teacher(ok, refused, change):
    settings = TOY | {"objective.name": "scd"}
    run = scm.train("toy", settings)
    if change == "replaced":
        shutil.copy(
            scm.train("toy", settings, seed=1, out="b") / "teacher/model/model.safetensors", run / "teacher/model"
        )
    elif change == "trained on":
        ok("train", run / "teacher", "steps=6")
    else:
        shutil.rmtree(run / "teacher")
    assert "no longer holds the teacher" in refused("train", run, "steps=12")
    assert "no longer holds the teacher" in refused("train", "toy", *words(settings | {"steps": 12}))
    assert RunFolder(run).settings()["steps"] == 8


@pytest.mark.cpu
def test_a_run_resumes_from_its_folder_whatever_became_of_its_recipe(ok, refused):
    np.save("points.npy", np.random.default_rng(0).normal(size=(50, 2)))
    Path("mine.yaml").write_text(
        yaml.safe_dump(TOY | {"base": "toy", "data.source": "points.npy", "objective.name": "scd"})
    )
    ok("train", "mine.yaml")
    shutil.copytree("runs/mine", "twin")
    ok("train", "mine.yaml", "steps=12", "out=twin")
    Path("mine.yaml").write_text(Path("mine.yaml").read_text() + "lr: 0.5\n")
    assert "`scm train runs/mine` resumes it" in refused("train", "mine.yaml")
    assert "lr: 0.01 -> 0.5" in refused("train", "runs/mine", "lr=0.5")
    Path("mine.yaml").unlink()
    with contextlib.chdir("runs"):
        ok("train", "mine", "steps=12")
    assert same_state("runs/mine", "twin")


def test_a_run_on_a_directory_named_like_a_recipe_resumes_from_another_directory(ok):
    Path("images").mkdir()
    for index in range(4):
        Image.effect_noise((8, 8), 30).convert("RGB").save(f"images/{index}.png")
    ok("train", "demo", "init_from=null", "data.source=images", "data.size=8", "steps=1", "batch=2", "eval.every=0")
    with contextlib.chdir("runs"):
        assert "steps 2 to 2" in ok("train", "./demo", "steps=2").err


@pytest.mark.cpu
def test_a_run_that_was_stopped_in_its_first_stage_resumes_from_its_folder(cli, ok, monkeypatch):
    step = Trainer.step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda *given: [step(*given), __import__("signal").raise_signal(15)])
        assert cli("train", "toy", *words(TOY)).code == 143
    assert "Resuming runs/toy/teacher" in ok("train", "runs/toy").err
    assert same_state("runs/toy", scm.train("toy", TOY, out="whole"))


@pytest.mark.cpu
def test_a_run_of_format_1_resumes_from_its_folder(ok, refused):
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run")
    assert "`scm train run`" in refused("train", "toy", "init_from=null", "out=run")
    ok("train", "run", "steps=12")
    np.testing.assert_allclose(scm.load("run").sample(4), np.load("run/samples.npy"), atol=1e-4)


def test_an_edit_of_config_yaml_does_not_change_a_run_in_silence(refused):
    config = scm.train("toy", TOY) / "config.yaml"
    config.write_text(config.read_text().replace("lr: 0.01", "lr: 0.1"))
    assert "lr: 0.01 -> 0.1" in refused("train", "runs/toy", "steps=12")


def test_a_finished_run_is_scored_under_new_settings(ok):
    run = scm.train("toy", TOY)
    ok("train", run, "eval.every=4", "eval.n=50")
    assert lines(run / "scores.jsonl")[-1]["scores"][-1]["protocol"]["samples"] == 50
    assert "50 samples" in (run / "model/README.md").read_text()


def test_a_study_trains_what_has_changed_and_keeps_the_rest(ok, refused):
    variants = {"base": {}, "blown": {"lr": 1e30, "steps": 60}}
    ok("ablate", write(variants=variants, seeds=0))
    base = Path("out/base/0/metrics.jsonl").read_text()
    ok("ablate", write(variants=variants | {"blown": {"lr": 0.002, "steps": 60}}, seeds=0))
    assert [row["status"] for row in rows()] == ["finished"] * 2 and Path("out/blown/0/earlier/1/config.yaml").exists()
    assert Path("out/base/0/metrics.jsonl").read_text() == base
    assert "lr: 0.01 -> 0.5" in refused("ablate", write(variants={"base": {"lr": 0.5}}, seeds=0))
    ok("ablate", write(variants={"base": {"steps": 12}}, seeds=0))
    assert same_state("out/base/0", scm.train("toy", SMALL | {"steps": 12}))


def test_a_study_times_its_variants_again_when_the_base_changes(ok):
    write(variants={"base": {}}, seeds=0, equal_time=True)
    ok("ablate", "study.yaml")
    ok("ablate", "study.yaml", "steps=11")
    assert json.loads(Path("out/steps.json").read_text()) == {"base": 11} and rows()[0]["steps"] == "11"


def test_a_studys_shared_key_needs_an_effect_in_one_variant(ok, refused):
    variants = {"clip": {"objective.tangent": "clip"}}
    assert "objective.c has no effect" in refused("ablate", write(variants=variants, seeds=0), "objective.c=2")
    ok("ablate", write(variants=variants | {"scd": {"objective.name": "scd"}}, seeds=0), "objective.c=2")
    assert RunFolder("out/scd/0").settings()["objective.c"] == 2


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.timeless = nn.Linear(16, 16), nn.Linear(16, 16)
        self.multihead_attn, self.z = nn.MultiheadAttention(16, 2), nn.Linear(16, 16)
        self.places = nn.Parameter(torch.zeros(8, 16))

    def forward(self, x, t):
        h = self.timeless(self.a(x * t[:, None]) + self.places[:, None])
        return self.z(h + self.multihead_attn(h, h, h)[0]).mean(0)


def test_muon_takes_weights_by_their_role():
    np.save("points.npy", np.random.default_rng(0).normal(size=(50, 16)))
    own = {"net.name": "test_obeying:Attending", "optimizer.name": "muon", "data.source": "points.npy"}
    state = last_checkpoint(scm.train("toy", own, init_from=None, steps=2, batch=4))
    means, squares = (
        {key.removeprefix(slot) for key in state if key.startswith(slot)} for slot in ("mean/", "square/")
    )
    names = "timeless.weight", "multihead_attn.in_proj_weight", "multihead_attn.out_proj.weight"
    assert means - squares == {f"net.{name}" for name in names}


@pytest.mark.parametrize("name", ["unet", "edm2", "mlp"])
def test_our_networks_leave_what_touches_pixels_and_conditions_to_adam(name):
    net = make_net(classes=3, guided=True, name=name, width=8, blocks=1)
    outer, words = roles.outer_weights(net), ("stem", "head", "embed", "label", "guidance", "time", "condition")
    assert all((p in outer) == any(word in key for word in words) for key, p in net.named_parameters() if p.ndim > 1)


def test_no_two_samples_of_a_seed_share_their_noise():
    key, shape, seen = ("sample", 0, 0), (4096,), {}
    for later in range(10**6):
        if (earlier := seen.setdefault(seed_of(key, later) % 2**32, later)) != later:
            break
    a, b = (indexed_noise(key, range(row, row + 1), shape) for row in (earlier, later))
    assert abs(float((a * b).mean())) < 0.1 and float(b.std()) == pytest.approx(1, abs=0.05)
    assert torch.equal(indexed_noise(key, range(later - 2, later + 2), shape)[2], b[0])


@pytest.mark.parametrize(
    "shape, pixels, clamped", [((4, 8, 8), None, False), ((3, 8, 8), False, False), ((3, 8, 8), None, True)]
)
def test_only_pixels_are_clamped(shape, pixels, clamped):
    samples = scm.wrap(GaussianFlow(0.5, 2.0), "trigflow", shape, pixels=pixels).sample(64)
    assert samples.abs().max() == 1 if clamped else float(samples.std()) == pytest.approx(2, rel=0.05)


def test_a_slip_of_ours_keeps_its_traceback(cli, refused, monkeypatch):
    Path("broken.npz").write_text("no archive")
    assert "SCM_TRACEBACK=1" in refused("train", "toy", "data.source=broken.npz")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(scm.data.arrays, "from_numpy", None)
        cli("train", "toy", "data.source=broken.npz")
    monkeypatch.setenv("SCM_TRACEBACK", "1")
    with pytest.raises(scm.UserError) as raised:
        cli("train", "toy", "data.source=broken.npz")
    assert raised.value.__cause__
