import json
from dataclasses import replace
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from helpers import TINY, lines, words
from torch_fidelity import feature_extractor_inceptionv3

import scm
from scm.config import published, recipes
from scm.config.schema import to_config
from scm.evaluation import features
from scm.training import published_fid
from scm.training.folder import RunFolder
from scm.training.planning import stages
from scm.training.planning.plan import dry_plan

PAPER_RECIPES = sorted(
    {path.stem for pattern in ("cifar10-*", "imagenet64-*", "imagenet512-*") for path in recipes.BUILT_IN.glob(pattern)}
    - {"cifar10-fast", "cifar10-finetune"}
)
SMALL = TINY | {"data.source": "shapes", "net.blocks": 1, "net.attention": [], "steps": 2, "pretrain.steps": 2}
PROTOCOL = {"features": "inception", "samples": 50_000, "references": 50_000, "data": "training"}
PROTOCOL |= {"steps": 2, "sampler": "consistency", "guidance": None}
EDM_FILE = {"references": None, "data": "other", "statistics": "cifar10-32x32.npz"}


@pytest.fixture(autouse=True)
def fail_download(monkeypatch):
    def raise_error(*_, **__):
        raise URLError("offline")

    monkeypatch.setattr(feature_extractor_inceptionv3, "load_state_dict_from_url", raise_error)


def get_published(recipe, overrides=None, protocol=None, record=None):
    """The key `published` of a score, in a run that is planned and not trained."""
    plan = dry_plan(recipe, {"init_from": None} | (overrides or {}), torch.device("cpu"))
    run = RunFolder("run")
    run.write(plan.config, plan.record | {"sample_digest": "training"} | (record or {}))
    protocol = PROTOCOL | (protocol or {})
    (score,) = published_fid.add_published_fid([{"steps": protocol["steps"], "protocol": protocol}], run, plan.info)
    return score.get("published")


@pytest.mark.parametrize("recipe", PAPER_RECIPES)
def test_a_paper_recipe_states_its_fid_and_scores_by_inception(recipe):
    config = to_config(recipes.read(recipe))
    results = published.read_published_results(recipe)
    assert config.eval.features == "inception" and results.benchmark == recipe.partition("-")[0]
    assert str(config.net.width) in results.fid
    assert all(len(values) == len(results.steps) for values in [*results.fid.values(), *results.guidance.values()])


@pytest.mark.parametrize("protocol, expected", [({}, 2.06), ({"steps": 1}, 2.85), (EDM_FILE, 2.06)])
def test_the_papers_protocol_gets_the_papers_fid(protocol, expected):
    assert get_published("cifar10-sct", protocol=protocol)["fid"] == expected


@pytest.mark.parametrize(
    "changes, reason",
    [
        ({"protocol": {"features": "inception, weights 0123"}}, "standard Inception"),
        ({"protocol": {"samples": 10_000}}, "10,000 samples"),
        ({"protocol": {"references": 10_000}}, "the reference"),
        ({"protocol": {"data": "other"}}, "the reference"),
        ({"protocol": EDM_FILE | {"statistics": "cifar10_clean_train_32.npz"}}, "the reference"),
        ({"protocol": {"steps": 4}}, "steps is 4"),
        ({"protocol": {"guidance": 2}}, "guidance is 2"),
        ({"overrides": {"net.width": 64}}, "net.width is 64"),
        ({"overrides": {"data.labels": True}}, "the run's data"),
        ({"overrides": {"objective.name": "ict"}}, "objective.name is ict"),
        ({"record": {"data": "/data/cifar10-jpeg"}}, "the run's data"),
    ],
)
def test_another_protocol_gets_a_reason_and_no_fid(changes, reason):
    result = get_published("cifar10-sct", **changes)
    (mismatch,) = result["mismatches"]
    assert result["fid"] is None and reason in mismatch


def test_the_conditioning_of_an_edm_snapshot_gets_the_fid_with_a_note():
    result = get_published(
        "cifar10-scd", {"net.conditioning": "add", "net.embedding": "harmonic", "teacher": "cifar10-diffusion"}
    )
    assert result["fid"] == 2.52
    assert "net.conditioning is add, not double" in result["note"]


def test_an_imagenet_fid_depends_on_network_size_and_image_count():
    overrides = {"net.width": 384, "data.source": "cifar10"}
    full, subset = (
        get_published("imagenet64-sct", overrides, {"references": count}, {"sample_count": count})["fid"]
        for count in (1_281_167, 130_000)
    )
    assert (full, subset) == (1.48, None)


def test_a_derived_recipe_inherits_no_fid():
    Path("mine.yaml").write_text("base: cifar10-sct\n")
    assert get_published("mine.yaml") is None


def test_each_stage_shows_its_own_fid_in_logs_eval_and_reports(ok, monkeypatch):
    """The recipes and the benchmark are scaled down, and random features stand in for Inception's."""
    read, load = recipes.read, features.load
    monkeypatch.setattr(
        recipes, "read", lambda name: read(name) | {k: v for k, v in SMALL.items() if k[:4] in ("net.", "data")}
    )
    monkeypatch.setattr(features, "load", lambda *_: replace(load("random", None, None), name="inception"))
    monkeypatch.setattr(published_fid, "SAMPLE_COUNT", 32)
    monkeypatch.setitem(published.BENCHMARKS, "cifar10", published.Benchmark("shapes", 20_000, ("a.npz",), ("shapes",)))
    results = published.read_published_results

    def read_scaled_results(name):
        return replace(results(name), fid={"12": results(name).fid["128"]})

    monkeypatch.setattr(published_fid, "read_published_results", read_scaled_results)
    assert "published 2.52" in ok("train", "cifar10-scd", *words(SMALL), "out=run").err
    assert "published 3.66" in ok("eval", "run", "--n", 32, "--teacher", "none").out
    (teacher,) = json.loads(ok("eval", "run/teacher", "--n", 32, "--steps", 35, "--json").out)
    assert teacher["published"]["fid"] == 2.15
    output = ok("eval", "run", "--n", 16, "--teacher", "none").out
    assert "published 3.66" not in output and "it has 16 samples, not 32" in output
    ok("report", "run", "--n", 8)
    for page in Path("report.html").read_text(), Path("run/curves.html").read_text():
        assert "2 steps, logged at training step 2" in page and ">2.52<" in page


def test_a_failed_download_stops_the_run_with_a_working_remedy(ok, refused):
    assert "eval.features=random" in refused("train", "cifar10-sct", *words(SMALL)) and not Path("runs").exists()
    ok("train", "cifar10-sct", *words(SMALL), "eval.features=random")
    assert lines("runs/cifar10-sct/teacher/scores.jsonl")[-1]["scores"][-1]["protocol"]["features"] == "random"


def test_local_weights_reach_the_first_stage():
    _, first = stages.read("cifar10-sct", {"eval.weights": "inception.pth", "eval.n": 100}, ())
    assert (first.config.eval.weights, first.config.eval.n) == ("inception.pth", 100)


def test_a_run_without_scores_needs_no_download(ok):
    ok("train", "cifar10-sct", *words(SMALL), "eval.every=0")
    assert Path("runs/cifar10-sct/model/config.json").exists()


@pytest.mark.parametrize("command", [["runs/cifar10-sct"], ["cifar10-sct", *words(SMALL)[1:]]], ids=["run", "recipe"])
def test_a_run_that_began_with_random_features_resumes_with_them(ok, monkeypatch, command):
    keys_in = recipes.keys_in
    with monkeypatch.context() as patch:  # the recipes as they were, with no `eval` section
        patch.setattr(recipes, "keys_in", lambda path: {k: v for k, v in keys_in(path).items() if k[:5] != "eval."})
        scm.train("cifar10-sct", SMALL)
    ok("train", *command, "steps=3")
    first, *_, last = lines("runs/cifar10-sct/scores.jsonl")
    assert last["step"] == 3 and last["scores"][0]["protocol"] == first["scores"][0]["protocol"]


def test_inception_statistics_select_inception_for_a_run():
    np.savez("statistics.npz", mu=np.zeros(2048, np.float32), sigma=np.eye(2048, dtype=np.float32))
    assert dry_plan("demo", {"eval.data": "statistics.npz"}, torch.device("cpu")).config.eval.features == "inception"
