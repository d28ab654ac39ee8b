import csv
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import TOY, lines, same_state
from scipy import stats

import scm
from scm.config import recipes
from scm.config import schema as config
from scm.evaluation.words import with_margin
from scm.studies import report
from scm.studies import study as studies
from scm.studies.results import Estimate
from scm.training.step import Trainer

SMALL = {key: value for key, value in TOY.items() if key != "net.width"} | {"eval.n": 64}


def write(**study):
    Path("study.yaml").write_text(
        yaml.safe_dump({"recipe": "toy", "overrides": SMALL, "out": "out"} | study, sort_keys=False)
    )
    return "study.yaml"


def rows():
    return list(csv.DictReader(Path("out/results.csv").open()))


def test_a_study(ok, monkeypatch):
    legends, draw = {}, report.axes_with

    def noted(curves, x, y, **options):
        legends[y] = list(curves)
        return draw(curves, x, y, **options)

    monkeypatch.setattr(report, "axes_with", noted)
    odd = "=1+<b>$x^$/é"
    variants = {"base": None, "twin": {"log_every": 2}, odd: {"time.name": "uniform"}, "narrow": {"net": {"width": 8}}}
    variants["blown"] = {"lr": 1e30, "steps": 60}
    ok("ablate", write(variants=variants, seeds=[0, 1], plots=["tangent", "arithmetic"]))
    assert sorted(path.name for path in Path("out/teacher").iterdir()) == ["base", "narrow"]
    assert legends["||sin t sd dF/dt||"] == ["base", "narrow"]  # a line for each teacher
    assert same_state("out/base/1", "out/twin/1") and not same_state("out/base/0", "out/base/1")
    assert [(row["variant"], row["status"]) for row in rows()[::2]] == [
        *((name, "finished") for name in ("base", "twin", f"'{odd}", "narrow")),
        ("blown", "diverged"),
    ]
    (score,) = scm.evaluate(scm.load("out/narrow/1"), steps=[1], n=64, seed=1)
    assert float(rows()[7]["fd_1"]) == pytest.approx(score["fd"])
    page = Path("out/report.html").read_text()
    assert "=1+&lt;b&gt;" in page and "<b>$" not in page and not re.search(r'(src|href)="(?!data:)', page)
    assert "cannot tell them apart" in page and "diverged on 2 of 2" in page and "part from x" in page
    assert {path.stem for path in Path("out").glob("*.pdf")} == set(studies.FIGURES)
    assert b"/Type3" not in Path("out/distance.pdf").read_bytes()
    teacher = [scm.evaluate(scm.load("out/teacher/narrow"), n=64, seed=seed)[0]["fd"] for seed in (0, 1)]
    shown = with_margin(*vars(Estimate.of(teacher)).values())
    assert f"| teacher of narrow, 32 steps | {shown} |" in Path("out/results.md").read_text()
    assert r"=1+\textless{}b\textgreater{}\$x\textasciicircum{}\$/é & $" in Path("out/results.tex").read_text()

    before = Path("out/base/0/metrics.jsonl").read_text(), Path("out/blown/0/metrics.jsonl").read_text()
    ok("ablate", "study.yaml", "seeds=[0,1,2]")
    assert len(rows()) == 15
    assert before == (Path("out/base/0/metrics.jsonl").read_text(), Path("out/blown/0/metrics.jsonl").read_text())


@pytest.mark.cpu
@pytest.mark.slow
def test_a_grid_on_two_workers_gives_what_runs_alone_do(ok):
    ok("ablate", write(grid={"lr": [0.01, 0.02]}, seeds=[3], workers=2), "batch=5")
    assert same_state("out/lr=0.02/3", scm.train("toy", SMALL, lr=0.02, batch=5, seed=3))
    assert "one seed cannot tell" in Path("out/report.html").read_text()


def test_equal_time_gives_a_slower_arm_fewer_steps(ok, monkeypatch):
    """By a clock on which a step takes a millisecond for each sample, and twice that in a busy spell at the start."""
    clock, step = SimpleNamespace(now=0.0), Trainer.step

    def timed(trainer, number):
        if trainer.config.objective.name == "sct":  # and not a teacher
            clock.now += trainer.config.batch / (500 if clock.now < 3.5 else 1000)
        step(trainer, number)

    monkeypatch.setattr(Trainer, "step", timed)
    monkeypatch.setattr("scm.runtime.hardware.time", SimpleNamespace(perf_counter=lambda: clock.now))
    common = {key: value for key, value in SMALL.items() if key != "batch"}
    variants = {"base": {"batch": 100}, "slow": {"batch": 400}, "quick": {"batch": 50}}
    ok("ablate", write(variants=variants, seeds=0, equal_time=True, overrides=common))
    expected = {"base": 8, "slow": 2, "quick": 16}
    assert json.loads(Path("out/steps.json").read_text()) == expected
    assert {name: lines(f"out/{name}/0/metrics.jsonl")[-1]["step"] for name in variants} == expected


@pytest.mark.parametrize(
    "study, message",
    [
        ({"variants": {"a": {}, "b": {"lrr": 1}}}, "variant 'b': unknown key 'lrr'"),
        ({"variant": {"a": {}}}, "did you mean 'variants'"),
        ({"variants": {"teacher": {}}}, "cannot be named"),
        ({"variants": {"a": {}, "A": {}}}, "case alone"),
        ({"variants": {"a": {"seed": 1}}}, "cannot set seed"),
        ({"variants": {"a": {}}, "seeds": [1, 1]}, "each once"),
        ({"grid": {"lr": 1}}, "list of values"),
    ],
)
def test_a_bad_study_trains_nothing(refused, study, message):
    assert message in refused("ablate", write(**study)) and not Path("out").exists()


@pytest.mark.parametrize(
    "value, margin, shown",
    [
        (103.456, 37.2, "103 ± 37"),
        (2315, 2449, "2300 ± 2400"),
        (0.98765, 0.00996, "0.988 ± 0.010"),
        (-0.001, 3, "0.0 ± 3.0"),
    ],
)
def test_a_value_has_the_digits_of_its_interval(value, margin, shown):
    assert with_margin(value, margin) == shown


def test_intervals_are_students():
    values = [0.3, 0.9, 0.4, 1.2]
    found, interval = Estimate.of(values), stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx(tuple(interval))
    assert (found.sign, Estimate.of([-1, 3]).sign, Estimate.of([-1, -1.01]).sign, Estimate.of([5]).sign) == (
        1,
        0,
        -1,
        0,
    )


@pytest.mark.parametrize("name", ["timesteps", "stability", "discretization", "methods", "guidance", "scaling"])
def test_the_built_in_studies_are_valid(name):
    study = studies.read(name, {})
    recipe = recipes.overlay(recipes.read(study.settings.recipe), study.common)
    configs = [repr(config.to_config(recipes.overlay(recipe, changes))) for changes in study.variants.values()]
    assert len(set(configs)) == len(configs) > 2
