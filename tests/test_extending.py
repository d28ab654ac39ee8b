"""An objective of the user's own, from `examples/`."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, SD, TINY, TOY, error, last_checkpoint, same_state
from test_resume import stop_at

import scm
from scm.errors import Interrupted
from scm.models.sampler import noise
from scm.sampling import procedures

SHORTCUT = {"objective.name": "examples.shortcut:Shortcut"}


def test_it_is_short():
    assert len((ROOT / "examples/shortcut.py").read_text().splitlines()) <= 40


@pytest.mark.cpu
def test_it_trains_resumes_and_is_used(ok, monkeypatch):
    settings = TINY | SHORTCUT | {"objective.jumps": 0.3, "data.labels": True}
    whole = scm.train("demo", settings, out="whole")
    stop_at(monkeypatch, 3)
    with pytest.raises(Interrupted):
        scm.train("demo", settings, out="broken")
    ok("train", "broken")
    assert same_state(whole, "broken") and last_checkpoint(whole)["weights/net.embedding.gap.weight"].any()

    assert "2 steps: Frechet" in ok("eval", whole, "--n", 16, "--features", "random").out
    ok("export", whole, "--out", "sampler.onnx")
    model = scm.load(whole)
    inputs = {"noise": torch.stack([noise(model, 0, range(3), 0)] * 2).numpy(), "labels": np.ones(3, np.int64)}
    (found,) = onnxruntime.InferenceSession("sampler.onnx").run(None, inputs)
    assert error(torch.from_numpy(found), model.sample(3, label=1)) < 1e-4


def test_it_enters_a_study(ok):
    common = {key: value for key, value in TOY.items() if key != "eval.every"} | {"eval.n": 32, "objective.jumps": 0.3}
    variants = {"sct": {"objective.name": "sct"}, "shortcut": SHORTCUT}
    Path("study.yaml").write_text(json.dumps({"recipe": "toy", "seeds": 0, "overrides": common, "variants": variants}))
    ok("ablate", "study.yaml")
    rows = csv.DictReader(Path("runs/study/results.csv").read_text().split())
    assert [row["status"] for row in rows] == ["finished"] * 2
    assert "jumps: 0.3" in Path("runs/study/shortcut/0/config.yaml").read_text()


class Unfit(scm.DiffusionLoss):
    @dataclass(frozen=True)
    class Settings(scm.DiffusionLoss.Settings):
        sampler = "flow-map"


class Unfinished(scm.Objective):
    def loss(self, x0, cond, draws):
        return self.missing


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("objective.name=examples.shortcut:Shortcut objective.jump=0.3", "did you mean 'objective.jumps'"),
        ("objective.name=examples.shortcut:Shortcut objective.jumps=1", "objective.jumps must be below 1"),
        ("objective.name=examples.shortcut:Longcut", "cannot build examples.shortcut:Longcut"),
        ("objective.name=torch.nn:Linear", "no subclass of scm.Objective"),
        ("objective.name=test_extending:Unfit", "needs second_time"),
        ("objective.name=test_extending:Unfinished", "test_extending:Unfinished on mlp fails"),
    ],
)
def test_a_bad_one_is_refused_before_training(refused, arguments, message):
    assert message in refused("train", "toy", *arguments.split()) and not Path("runs").exists()


class Same(scm.ConsistencyLoss):
    pass


@pytest.mark.cpu
def test_a_subclass_keeps_its_parents_settings():
    settings = TOY | {"objective.c": 3, "objective.weighting": False}
    assert same_state(
        scm.train("toy", settings), scm.train("toy", settings | {"objective.name": "test_extending:Same"}, out="b")
    )


class Slow(scm.DiffusionLoss):
    def rates(self, step):
        return {"net": 0.25}


def test_a_part_learns_at_its_own_rate():
    """Adam's first step moves each weight that has a gradient by the learning rate."""
    settings = {"objective.name": "test_extending:Slow", "steps": 1, "optimizer.warmup": 0, "eval.every": 0}
    state = last_checkpoint(scm.train("toy", settings, init_from=None, lr=0.01))
    assert state["weights/weighting.weight"].abs().max() == pytest.approx(0.01, rel=1e-3)
    assert state["weights/net.head.weight"].abs().max() == pytest.approx(0.0025, rel=1e-3)


@pytest.mark.parametrize("times", [[1.5], [1.5, 0.9, 0.2]])
def test_jumps_of_the_exact_flow_map_end_on_the_data(times):
    """For data N(0, 0.2^2), a trajectory only scales x."""

    def spread(t):
        return ((0.2 * t.cos()) ** 2 + (SD * t.sin()) ** 2).sqrt()

    def F(x, time_and_gap):
        t, h = time_and_gap[0]
        return (h.cos() - spread(t - h) / spread(t)) * x / h.sin()

    x = torch.randn(5, 2)
    assert error(procedures.jump(F, x, times, SD), x * 0.2 / spread(torch.tensor(1.5))) < 1e-5
