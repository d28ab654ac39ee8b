"""Whole runs, judged by their samples."""

import math
import re
from itertools import combinations
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    FLOW_MAP,
    GENTLE,
    OBJECTIVES,
    ROOT,
    SD,
    VARIANTS,
    GaussianFlow,
    GaussianMap,
    finish,
    objective,
    start,
)

import scm
from scm.data.form import Form
from scm.models.info import Info
from scm.models.model import Model
from scm.nets import net_settings
from scm.runtime.settings import plain
from scm.training.step import Trainer

SHORTCUT = "examples.shortcut:Shortcut"
QUIET = {"eval.every": 0, "preview_every": 0}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Where the tests of one process keep their data and teachers."""
    folder, rng = tmp_path_factory.mktemp("shared"), np.random.default_rng(0)
    left, noise = rng.uniform(size=(20_000, 1)) < 0.3, rng.normal(size=(20_000, 2))
    np.save(folder / "mixture.npy", np.where(left, [-2, 1] + 0.3 * noise, [1.5, -0.5] + 0.5 * noise))
    return folder


# One bar holds for every objective. These are the settings with which the others reach it.
SHALLOW = GENTLE | {"net.blocks": 3}
FINE_CT = {"objective.s0": 300, "objective.s1": 1000, "objective.mu0": 0, "time.mean": -2.5, "time.std": 1.2}
NEEDS = {
    "reflow": SHALLOW,
    "ct": SHALLOW | FINE_CT | {"lr": 3e-3},
    "cd": SHALLOW,
    "ict": SHALLOW | {"objective.s0": 80, "lr": 3e-3},
    "ect": SHALLOW | {"objective.stages": 12, "lr": 3e-3},
    "vsd": SHALLOW | {"objective.tangent": "normalize", "objective.c": 10},
    "rcm": SHALLOW | {"objective.tangent": "normalize"},
    SHORTCUT: SHALLOW | {"lr": 5e-3},
}


def toy(name, source, shared, more=None):
    teacher = f"{Path(source).stem}-{'shallow' if name in NEEDS else 'usual'}"
    own = objective(name) | {"data.source": source, "pretrain.out": shared / teacher}
    return scm.load(scm.train("toy", QUIET | own | NEEDS.get(name, {}) | (more or {}))).sample(8000)


def assert_is_the_mixture(x):
    left = x[:, 0] < -0.6
    assert float(left.float().mean()) == pytest.approx(0.3, abs=0.05)
    for part, centre, spread in (x[left], [-2, 1], 0.3), (x[~left], [1.5, -0.5], 0.5):
        assert part.mean(0).tolist() == pytest.approx(centre, abs=0.15)
        assert part.std(0).tolist() == pytest.approx([spread, spread], abs=0.1)


@pytest.mark.parametrize("name", ["sct", "scd"])
def test_a_short_run_learns_what_its_teacher_cannot_do_in_two_steps(name, shared):
    short = {"steps": 600, "batch": 256, "pretrain.steps": 400, "pretrain.batch": 256}
    run = scm.train("toy", QUIET | short | {"objective.name": name, "data.source": shared / "mixture.npy"})
    assert_is_the_mixture(scm.load(run).sample(8000, steps=2))
    with pytest.raises(AssertionError):
        assert_is_the_mixture(scm.load(run / "teacher").sample(8000, steps=2))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OBJECTIVES, *VARIANTS, SHORTCUT])
def test_toy_learns_two_unequal_gaussians(name, shared):
    assert_is_the_mixture(toy(name, shared / "mixture.npy", shared))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OBJECTIVES, *VARIANTS, SHORTCUT])
def test_toy_learns_the_ring(name, shared):
    x = toy(name, "ring", shared, {"objective.distance": "l1"} if name == "ct" else None)
    angles = torch.arange(8) * math.pi / 4
    distance, mode = torch.cdist(x, 2 * torch.stack([angles.cos(), angles.sin()], 1)).min(1)
    near = distance < 3 * 0.15
    assert near.float().mean() > (0.9 if name in ("sct", "scd") else 0.8)
    assert mode[near].bincount(minlength=8).min() > 0.06 * len(near)


@pytest.mark.slow
def test_sct_learns_the_exact_consistency_function():
    """The data is not standardised here, or the answer would be the prior itself. Every time is trained alike."""
    np.save("normal.npy", 0.3 + 0.2 * np.random.default_rng(0).normal(size=(50_000, 1)))
    settings = {"data.source": "normal.npy", "data.mean": 0, "data.std": SD, "time.name": "uniform_angle"}
    model = scm.load(scm.train("toy", QUIET | settings))
    for time in (0.2, 0.7, 1.1, 1.56):
        t = torch.full((2000,), time)
        x_t, _ = scm.trigflow.diffuse(0.3 + 0.2 * torch.randn(2000, 1), SD * torch.randn(2000, 1), t)
        errors = model.denoise(x_t, t) - GaussianFlow(0.3, 0.2).consistent(x_t, t)
        assert errors.square().mean().sqrt() < 0.01


@pytest.mark.slow
def test_a_flow_map_learns_the_exact_one_for_every_pair_of_times():
    np.save("normal.npy", 0.3 + 0.2 * np.random.default_rng(0).normal(size=(50_000, 1)))
    settings = {"data.source": "normal.npy", "data.mean": 0, "data.std": SD, "time.name": "uniform_angle"}
    model = scm.load(scm.train("toy", QUIET | settings | FLOW_MAP, init_from=None), "cpu")
    for later, earlier in combinations((1.56, 1.3, 1.1, 0.7, 0.4, 0.2, 0.05, 0.0), 2):
        t, s = torch.full((2000,), later), torch.full((2000,), earlier)
        x_t, _ = scm.trigflow.diffuse(0.3 + 0.2 * torch.randn(2000, 1), SD * torch.randn(2000, 1), t)
        x_s = scm.trigflow.step_back(x_t, SD * model(x_t / SD, torch.stack([t, t - s], 1)), t - s)
        assert (x_s - GaussianMap(0.3, 0.2).jumped(x_t, t, s)).square().mean().sqrt() < 0.01, (later, earlier)


@pytest.mark.slow
def test_reflow_straightens_the_teachers_paths(shared):
    late = {"time.name": "logit_normal", "time.mean": 2, "time.std": 2}  # one step asks about the last time alone
    toy("reflow", shared / "mixture.npy", shared, late | {"lr": 1e-2, "steps": 2000})
    assert_is_the_mixture(scm.load("runs/toy").sample(8000, steps=1))
    with pytest.raises(AssertionError):
        assert_is_the_mixture(scm.load(shared / "mixture-shallow").sample(8000, steps=1))


@pytest.mark.slow
def test_the_demo_is_within_twice_its_teachers_distance(ok):
    run = scm.train("demo")
    teacher, student = (
        scm.evaluate(scm.load(model), "shapes-test", steps=[steps], n=4096, features="random")[0]["fd"]
        for model, steps in ((run / "teacher", 16), (run, 2))
    )
    assert student < 2 * teacher
    page = (run / "curves.html").read_text()
    assert "It makes new samples" in page and '<li class="bad">' not in page
    assert "Scoring the teacher" not in ok("report", run).err  # the run's last page has done so


@pytest.mark.slow
@pytest.mark.parametrize("example, spread", [("own_loop", 0.07), ("distil_flow", 0.09)])
def test_the_examples_learn_their_circle(example, spread):
    found = re.findall(r"radius (\S+) \+- ([\d.]+)", finish(start(ROOT / f"examples/{example}.py")))[-1]
    assert float(found[0]) == pytest.approx(0.7, abs=0.03) and float(found[1]) < spread


@pytest.mark.slow
def test_memory_stays_flat_over_20000_steps(monkeypatch):
    held, step = {}, Trainer.step

    def watched(trainer, number):
        step(trainer, number)
        if number in (2500, 19_999):
            held[number] = psutil.Process().memory_info().rss / 2**20

    monkeypatch.setattr(Trainer, "step", watched)
    scm.train("toy", {"net.width": 16, "eval.every": 1000}, init_from=None, steps=20_000, batch=32, preview_every=1000)
    print(held)
    assert held[19_999] - held[2500] < 20


@pytest.mark.slow
def test_sampling_more_needs_no_more_memory():
    net, info = net_settings({"name": "mlp", "width": 8}), Info("consistency", Form((3, 32, 32)))
    Model(net.build(info.signature), Info("consistency", info.form, plain(net))).save("model")
    report = "atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))"
    code = f"import atexit, resource, scm.cli.app; {report}; scm.cli.app.main()"
    few, many = (
        int(finish(start("-c", code, "sample", "model", "--n", n, "--out", "all.npz")).split()[-1])
        for n in (5000, 50_000)
    )
    assert many < 1.03 * few
