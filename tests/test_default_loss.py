"""What the default loss adds to the paper's, and where it must stay out."""

import numpy as np
import pytest
import torch
from helpers import SD, TOY, GaussianFlow, GaussianMap, error, make_net
from scipy import ndimage, stats

import scm
from scm import trigflow
from scm.conditions.bundle import alike
from scm.config import recipes
from scm.config.schema import to_config
from scm.data.dataset import Dataset
from scm.data.feed import Feed
from scm.data.form import Form
from scm.objectives.jumps import ANCHORED
from scm.objectives.objective import sharpened
from scm.objectives.stable import stable_velocity
from scm.runtime.randomness import Draws
from scm.training.planning.plan import dry_plan, make_plan
from scm.training.step import Trainer, accelerator_for

CPU = torch.device("cpu")


def test_a_stable_target_is_the_mean_velocity_over_the_samples_of_its_class():
    x0, z, others = SD * torch.randn(3, 6, 2, dtype=torch.float64)
    t, ours, theirs = torch.linspace(0.3, 1.55, 6).double(), torch.arange(6) % 3, torch.arange(6) % 2
    x_t, v = trigflow.diffuse(x0, z, t)
    found = stable_velocity(x0, x_t, v, t, SD, others, alike(ours, {"labels": theirs}, x0))
    for row in range(6):
        cos, sin = float(t[row].cos()), float(t[row].sin())
        candidates = torch.cat([x0[row : row + 1], others[theirs == ours[row]]])
        densities = torch.tensor(stats.norm.pdf(x_t[row], cos * candidates, sin * SD).prod(1))
        velocities = cos * (x_t[row] - cos * candidates) / sin - sin * candidates
        assert error(found[row], densities @ velocities / densities.sum()) < 1e-9


def test_stable_targets_keep_the_true_velocity_and_lose_most_of_the_noise():
    """On Gaussian data the velocity is a known multiple of x_t."""
    t, errors, slopes = torch.full((64,), 1.2), [], []
    cos, sin = t[0].cos(), t[0].sin()
    exact = cos * sin * (SD**2 - 0.3**2) / (cos**2 * 0.3**2 + sin**2 * SD**2)
    for _ in range(300):
        x0 = 0.3 * torch.randn(64, 2)
        x_t, v = trigflow.diffuse(x0, SD * torch.randn(64, 2), t)
        stable = stable_velocity(x0, x_t, v, t, SD, 0.3 * torch.randn(16, 2), alike(None, {}, t))
        errors.append([(estimate - exact * x_t).square().mean() for estimate in (v, stable)])
        slopes.append([(stable * x_t).sum(), x_t.square().sum()])
    usual, stable = torch.tensor(errors).mean(0)
    products, squares = torch.tensor(slopes).sum(0)
    assert stable < usual / 10 and products / squares == pytest.approx(float(exact), abs=0.005)


def test_the_references_cover_the_data_with_its_labels_and_mirror_images():
    values = np.zeros((5, 1, 1, 2), np.uint8)
    values[:, 0, 0, 0] = 50 * np.arange(1, 6)
    feed = Feed(Dataset(values, np.arange(5), Form((1, 1, 2)), ""), 0, True, CPU)
    x, cond = feed.references(2000, Draws(0, 0, 8))
    pixels = (127.5 * (x.flatten(1) + 1)).round()
    assert torch.equal(pixels.sum(1), 50.0 * (cond["labels"] + 1))
    assert (2 * cond["labels"] + pixels.argmax(1)).bincount().tolist() == pytest.approx([200] * 10, abs=50)
    assert torch.equal(feed.references(2000, Draws(0, 0, 8, slice(4, 8)))[0], x)
    assert not torch.equal(feed.references(2000, Draws(0, 1, 8))[0], x)


@pytest.mark.parametrize("name", ["sct", "ct"])
def test_a_run_without_a_teacher_takes_stable_targets(name):
    def tangents(**settings):
        plan = make_plan("toy", {"init_from": None, "eval.every": 0, "objective.name": name} | settings, CPU)
        trainer, draws = Trainer(plan, accelerator_for(plan.config)), Draws(0, 0, 512)
        return trainer.objective(*trainer.feed(draws), draws=draws).size.mean()

    assert tangents() < 0.9 * tangents(**{"objective.references": 0})


def test_ct_has_no_references_in_its_papers_recipe_or_a_run_of_format_1():
    assert to_config(recipes.read("cifar10-ct")).objective.references == 0
    stored = scm.train("toy", TOY | {"objective.name": "ct"}) / "config.yaml"
    assert recipes.keys_in(stored)["objective.references"] == 128
    stored.write_text(stored.read_text().replace("  references: 128\n", ""))
    assert recipes.keys_in(stored)["objective.references"] == 0


def test_detail_weighs_every_pattern_and_fine_ones_most():
    basis = torch.eye(30, dtype=torch.float64).view(30, 1, 5, 6)
    blurred = ndimage.convolve(basis.numpy(), np.outer([1, 2, 1], [1, 2, 1])[None, None] / 16, mode="constant")
    found = sharpened(basis, 0.45)
    assert error(found, basis - 0.45 * torch.from_numpy(blurred)) < 1e-12
    gains = torch.linalg.svdvals(found.flatten(1))
    assert 0.55 < gains.min() < 0.65 and 0.99 < gains.max() <= 1


def test_an_anchor_has_the_same_divisor_with_a_teacher_as_without():
    x0 = 0.3 + 0.2 * torch.randn(256, 16)
    divisors = []
    for teacher in (None, scm.wrap(GaussianFlow(0.3, 0.2), "trigflow", (16,))):
        objective = scm.ConsistencyLoss(GaussianMap(0.3, 0.2), teacher=teacher, anchor=0.5)
        size = objective(x0, draws=Draws(0, 0, 256)).size
        divisors.append(objective.bands.fresh[:, ANCHORED])
    assert size[objective.jumps.kinds(Draws(0, 0, 256)) == ANCHORED].max() < 1e-4  # the student is its teacher
    assert error(*divisors) < 1e-5


@pytest.mark.parametrize(
    "settings, anchor",
    [
        ({}, 0.5),
        ({"objective.name": "scd"}, 0.5),
        ({"objective.anchor": 0}, 0),
        ({"objective.levels": 8}, 0),
        ({"objective.name": "vsd"}, 0),
        ({"net.name": "helpers:Own"}, 0),
    ],
)
def test_a_run_is_a_flow_map_where_it_can_be(settings, anchor):
    plan = make_plan("toy", settings | {"eval.every": 0}, CPU)
    assert (plan.config.objective.anchor, plan.info.second_time) == (anchor, anchor > 0)


@pytest.mark.parametrize("name", ["mlp", "edm2"])
def test_given_one_time_a_flow_map_jumps_all_the_way(name):
    levels = {} if name == "mlp" else {"multipliers": [1], "blocks": 1}
    net, x, t = make_net(second_time=True, name=name, width=8, **levels), torch.randn(3, 3, 8, 8), torch.rand(3)
    assert error(net(x, t), net(x, torch.stack([t, t], 1))) < 1e-6
    assert error(net(x, t), net(x, torch.stack([t, 0 * t], 1))) > 1e-4


@pytest.mark.parametrize("name, solver", [("ect", None), ("diffusion", "dpm")])
def test_an_objective_with_one_time_starts_as_the_flow_map_that_it_is_given(name, solver):
    start = scm.train("toy", TOY | {"lr": 0.1}, out="map")
    settings = {"objective.name": name, "eval.every": 0, "preview_every": 0, "net.width": 16}
    run = scm.train("toy", settings, init_from=start, steps=1, lr=1e-12)
    assert error(scm.load(run).sample(16), scm.load(start).sample(16, solver=solver)) < 1e-4


def test_the_papers_recipes_have_the_papers_loss():
    names = ["demo-paper", *(path.stem for path in recipes.BUILT_IN.glob("*-sc[td].yaml"))]
    assert len(names) == 7
    for name in names:
        config = to_config(recipes.read(name))
        loss = config.objective.fitted(takes_second_time=True)
        assert (loss.tangent, loss.c, loss.weighting) == ("normalize", 0.1, True), name
        assert not (loss.second_time or loss.detail or config.net.skip), name
        assert loss.distils or not loss.references, name


@pytest.mark.parametrize(
    "overrides, mean, std",
    [
        ({}, -0.3, 1.3),
        ({"time.std": 2}, -0.3, 2),
        ({"objective.anchor": 0}, -1, 1.4),
        ({"objective.levels": 8}, -1, 1.4),
        ({"net.name": "helpers:Own", "data.source": "ring", "data.size": None}, -1, 1.4),
        ({"objective.name": "ect"}, -1.1, 2),
    ],
)
@pytest.mark.parametrize("recipe", ["demo", "images"])
def test_only_an_anchored_loss_draws_few_times_near_zero(recipe, overrides, mean, std):
    time = dry_plan(recipe, {"data.source": "shapes", "data.size": 8} | overrides, CPU).config.time
    assert (time["name"], time["mean"], time["std"]) == ("lognormal", mean, std)


def test_a_lead_moves_the_noised_data_along_the_teachers_paths():
    """The data is 0, and all paths of the teacher end at 2. From a time a, they reach t at a mean that is known."""
    teacher = scm.wrap(GaussianFlow(2.0, 0.0), "trigflow", shape=(1,))
    loss = scm.ConsistencyLoss(GaussianFlow(0.0, 1.0), teacher=teacher, lead=0.5)
    t = torch.full((40_000,), 0.6)
    x_t, dx = loss.noised(torch.zeros(len(t), 1), t, None, Draws(0, 0, len(t)))
    mean_cotangent = np.log(np.sin(1.1) / np.sin(0.6)) / 0.5
    assert float(x_t.mean()) == pytest.approx(2 * (np.cos(0.6) - np.sin(0.6) * mean_cotangent), abs=0.01)
    assert error(np.cos(0.6) * x_t - np.sin(0.6) * dx, torch.full_like(x_t, 2)) < 1e-4
