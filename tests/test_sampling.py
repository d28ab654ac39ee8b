import json
import re
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, GaussianConsistency, finish, lines, scorer_for, start
from PIL import Image

import scm
from scm.data.form import Form, to_bytes
from scm.evaluation import tuning
from scm.models.info import Info
from scm.models.model import Model


def test_a_sample_depends_on_its_seed_and_number_alone(guided_run):
    model = scm.load(guided_run)
    torch.testing.assert_close(model.sample(50, seed=3, batch=7)[:9], model.sample(9, seed=3))
    assert not torch.equal(model.sample(2, seed=3), model.sample(2, seed=4))


def test_the_three_kinds_of_output_hold_the_same_pictures(ok, tiny_run):
    expected = to_bytes(scm.load(tiny_run).sample(5, seed=2)).permute(0, 2, 3, 1).numpy()
    for out in ("grid.png", "all.npz", "each"):
        ok("sample", tiny_run, "--n", 5, "--seed", 2, "--out", out)
    np.testing.assert_array_equal(np.load("all.npz")["arr_0"], expected, strict=True)
    np.testing.assert_array_equal([np.array(Image.open(path)) for path in sorted(Path("each").iterdir())], expected)
    np.testing.assert_array_equal(np.array(Image.open("grid.png"))[1:65, 67:131], expected[1].repeat(8, 0).repeat(8, 1))


def test_saved_samples_have_their_labels(ok, refused, guided_run):
    for out in ("grid.png", "all.npz", "each"):
        ok("sample", guided_run, "--n", 7, "--out", out)
    saved = np.load("all.npz")
    names = saved["classes"][saved["labels"]].tolist()
    again = to_bytes(scm.load(guided_run).sample(7, label=names)).permute(0, 2, 3, 1)
    assert len(set(names)) > 1 and (again.numpy() == saved["arr_0"]).all()
    assert json.loads(Image.open("grid.png").text["labels"]) == names
    assert lines("each/metadata.jsonl") == [{"file_name": f"{i:06d}.png", "label": x} for i, x in enumerate(names)]
    Path("mine").mkdir()
    Path("mine/metadata.jsonl").write_text("mine")
    assert "would be replaced" in refused("sample", guided_run, "--out", "mine")


def test_an_error_about_guidance_names_its_setting(refused, tiny_run, guided_run):
    assert "objective.label_dropout" in refused("sample", tiny_run / "teacher", "--guidance", 2)
    assert all("objective.guidance" in refused("sample", run, "--guidance", 9) for run in (tiny_run, guided_run))


def test_the_version(ok):
    assert ok("--version").out == f"scm {tomllib.loads((ROOT / 'pyproject.toml').read_text())['project']['version']}\n"


def test_interpolation_walks_between_two_seeds(ok, tiny_run):
    model = scm.load(tiny_run)
    walk = model.sample(5, seed=1, interpolate=2)
    torch.testing.assert_close(walk[::4], torch.cat([model.sample(1, seed=seed) for seed in (1, 2)]), atol=1e-4, rtol=0)
    ok("sample", tiny_run, "--interpolate", 2, "--n", 5)
    assert Image.open("samples.png").size == (5 * 66, 66)


@pytest.mark.parametrize(
    "options, message",
    [
        ("--label 3", "out of range"),
        ("--label sqare", "did you mean 'square'"),
        ("--guidance 9", "outside this model's 1.0 to 3.0"),
        ("--steps 0", "steps must be"),
        ("--n 0", "at least 1"),
        ("--n 50000", "a grid holds"),
        ("--out a.jpg", "must be a .png"),
        ("--solver dimm", "did you mean 'ddim'"),
    ],
)
def test_bad_options(refused, guided_run, options, message):
    assert message in refused("sample", guided_run, *options.split())
    assert not list(Path().iterdir())


def test_pictures_are_not_overwritten(ok, refused, tiny_run):
    ok("sample", tiny_run, "--n", 2, "--out", "each")
    assert "holds pictures" in refused("sample", tiny_run, "--out", "each")
    assert "part of the model" in refused("sample", tiny_run, "--out", tiny_run / "model/samples.png")


def test_sampling_imports_little(tiny_run):
    heavy = "{'torchvision', 'accelerate', 'matplotlib', 'scipy', 'diffusers', 'torch._dynamo'}"
    report = f"atexit.register(lambda: print({heavy} & set(sys.modules)))"
    code = f"import atexit, sys, scm.cli.app; {report}; scm.cli.app.main()"
    assert finish(start("-c", code, "sample", tiny_run)).endswith("set()\n")


def test_the_card_holds_no_local_path_and_the_folder_loads_by_id(tiny_run, tmp_path, monkeypatch):
    import huggingface_hub

    np.save(source := tmp_path / "secret.npy", np.zeros((20, 3, 8, 8), np.uint8))
    settings = {key: value for key, value in TINY.items() if "pretrain" not in key}
    run = scm.train("demo", settings | {"data.source": source, "init_from": tiny_run / "teacher"}, out=tmp_path / "run")
    for name in ("README.md", "config.json", "model.safetensors", "samples.png"):
        assert not re.search(rb"secret|pytest-|/tmp", (run / "model" / name).read_bytes())
    card = huggingface_hub.ModelCard.load(run / "model/README.md")
    assert card.data.library_name == "scm" and "32 samples against 20" in card.text and "scm.load(" in card.text

    def download(repository, allow_patterns, revision=None):
        for path in (path for pattern in allow_patterns for path in (run / "model").glob(pattern)):
            (tmp_path / repository).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / repository)
        return tmp_path / repository

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert torch.equal(scm.load("someone/shapes").sample(2), scm.load(run).sample(2))

    readme = run / "model/README.md"
    readme.write_text(readme.read_text().replace("library_name", "license: cc-by-nc-4.0\nlibrary_name"))
    shutil.rmtree("someone")
    for origin, name in ("someone/shapes", "child"), ("child", "grandchild"):
        monkeypatch.chdir(tmp_path / "run")  # where no folder has the id's name
        scm.train("demo", settings | {"init_from": origin, "steps": 1, "eval.every": 0}, out=name)
        card = huggingface_hub.ModelCard.load(f"{name}/model/README.md")
        assert (card.data.base_model, card.data.license) == ("someone/shapes", "cc-by-nc-4.0")
        assert "from `someone/shapes`, whose licence is `cc-by-nc-4.0`" in card.text


def test_a_command_asks_the_hub_for_a_model_once(ok, tiny_run, monkeypatch):
    asked = []

    def download(repository, allow_patterns, revision=None):
        asked.extend(allow_patterns)
        return tiny_run / "model"

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for words in ["sample"], ["eval", "--n", 16, "--features", "random"]:
        asked.clear()
        ok(*words, "someone/shapes")
        assert asked.count("*.json") == 1


def test_the_card_follows_eval_and_tune_and_keeps_a_users_words(ok, tiny_run, monkeypatch):
    shutil.copytree(tiny_run / "model", "model")
    card = Path("model/README.md")
    card.write_text(card.read_text().replace("Scores compare", "My own words.\n\n- 2 steps: mine\n\nScores compare"))

    def listed():
        return re.findall(r"^- (\d) steps?: (\w+)(?:.*; (\d+) samples)?", card.read_text(), re.MULTILINE)

    for _ in range(2):
        ok("eval", "model", "--features", "random", "--n", 9)
    assert [line for line in listed() if line[2] == "9"] == [("1", "Frechet", "9"), ("2", "Frechet", "9")]
    monkeypatch.setattr(tuning.Tuned, "confirmed", True)
    ok("tune", "model", "--n", 10)
    assert [line[1:] for line in listed() if line[0] == "2"] == [("tuned", ""), ("Frechet", "10"), ("mine", "")]
    assert ("1", "Frechet", "9") in listed() and "My own words." in card.read_text()


class Flawed(GaussianConsistency):
    """Off by a constant that vanishes at t = 0.4 alone."""

    def forward(self, x, t, cond=None):
        return super().forward(x, t) + ((t - 0.4).abs() * (t < 1.56) / t.sin())[:, None]


def test_tuning_finds_the_best_time_and_confirms_it():
    np.save("normal.npy", 0.3 + 0.2 * np.random.default_rng(0).normal(size=(20_000, 1)))
    model = Model(Flawed(0.3, 0.2), Info("consistency", Form((1,), mean=(0.0,), std=(0.5,))))
    scorer = scorer_for(model, "normal.npy", "raw")
    found = tuning.tune(model, scorer, 2, 5000)
    assert found.best[1] == pytest.approx(0.4, abs=0.03) and found.confirmed
    model.info = replace(model.info, times={"2": found.best})
    assert not tuning.tune(model, scorer, 2, 5000).confirmed


@pytest.mark.parametrize("after", [0.5, 2.0])
def test_only_confirmed_times_are_stored(ok, tiny_run, monkeypatch, after):
    shutil.copytree(tiny_run, "run")
    score = lines("run/scores.jsonl")[-1]["scores"][-1]
    scores = [score | {"fd": distance} for distance in (0.5, 0.5, after)]
    monkeypatch.setattr(tuning, "tune", lambda *_: tuning.Tuned([1.5, 0.7, 0.2], [1, 1, 1], scores))
    ok("tune", "run", "--steps", 3, "--features", "random")
    assert json.loads(Path("run/model/config.json").read_text())["times"] == (
        {"3": [1.5, 0.7, 0.2]} if after < 1 else {}
    )
    tuned = scm.load(tiny_run).sample(2, times=[1.5, 0.7, 0.2])
    assert torch.equal(scm.load("run").sample(2, 3), tuned) == (after < 1)


@pytest.mark.parametrize("command", ["tune", "export --out a.onnx", "edit a.png --task stroke --out b.png"])
def test_a_diffusion_model_is_refused_where_it_makes_no_sense(refused, tiny_run, command):
    name, *options = command.split()
    assert "this is a diffusion model" in refused(name, tiny_run / "teacher", *options)
