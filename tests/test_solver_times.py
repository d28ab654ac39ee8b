"""A solver calls a network of images only at the times where it has trained."""

import math
from statistics import NormalDist

import pytest
import torch
from helpers import SD, TINY, GaussianFlow

import scm
from scm import trigflow
from scm.objectives.flow import ReflowLoss
from scm.sampling.procedures import solver_times
from scm.training.planning.plan import dry_plan


def lowest_sigma(recipe, **overrides):
    return SD * math.tan(dry_plan(recipe, overrides, torch.device("cpu")).info.t_min)


@pytest.mark.parametrize("steps", [1, 2, 8, 32])
@pytest.mark.parametrize("low", [0, 0.1])
def test_the_levels_are_even_in_the_seventh_root_and_end_no_lower_than_asked(steps, low):
    times = solver_times(steps, trigflow.max_time(), SD, math.atan(low / SD))
    top = 80 ** (1 / 7)
    last = max(top + (0.002 ** (1 / 7) - top) * (steps - 1) / steps, low ** (1 / 7))
    roots = [(SD * math.tan(t)) ** (1 / 7) for t in times]
    assert roots == pytest.approx(torch.linspace(top, last, steps).tolist())


@pytest.mark.parametrize(("steps", "share"), [(10, 0.1), (2_500, 0.05), (2_500_000, 5e-5)])
def test_a_longer_run_is_trusted_at_lower_noise(steps, share):
    expected = math.exp(NormalDist(-0.4, 1.2).inv_cdf(share))
    assert lowest_sigma("demo-diffusion", steps=steps) == pytest.approx(expected, rel=1e-3)


def test_a_model_keeps_the_times_that_its_start_knew():
    assert lowest_sigma("demo", **{"steps": 10, "pretrain.steps": 10**6}) == lowest_sigma("demo-diffusion", steps=10**6)


def test_vectors_are_solved_to_the_end():
    assert lowest_sigma("toy-diffusion") == 0


def test_a_stored_model_and_its_reflow_stop_at_its_lowest_time(monkeypatch):
    run = scm.train("demo", TINY | {"eval.every": 0, "pretrain.eval.every": 0})
    teacher, student = scm.load(run / "teacher"), scm.load(run)
    asked, call = [], scm.Model.__call__
    monkeypatch.setattr(scm.Model, "__call__", lambda m, x, t, c=None: asked.append(float(t.min())) or call(m, x, t, c))
    reflow = ReflowLoss(GaussianFlow(0, 1), teacher=teacher)
    for use, trained_on in (
        (lambda: teacher.sample(2), NormalDist(-0.4, 1.2)),
        (lambda: student.sample(2, solver="dpm"), NormalDist(-0.3, 1.3)),
        (lambda: reflow.teachers_sample(torch.randn(2, 3, 8, 8), None), NormalDist(-0.4, 1.2)),
    ):
        asked.clear()
        use()
        assert SD * math.tan(min(asked)) == pytest.approx(math.exp(trained_on.inv_cdf(0.1)), rel=1e-3)
