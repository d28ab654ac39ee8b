"""Flow maps, band scaling, the smaller skip, and the rectified flow."""

import math

import pytest
import torch
from helpers import FLOW_MAP, SD, TOY, GaussianFlow, GaussianMap, error, flat, make_net

import scm
from scm import trigflow
from scm.data.form import Form
from scm.models.info import Info
from scm.models.model import Model
from scm.nets import net_settings
from scm.nets.embedding import Signature
from scm.objectives import FlowLoss, ReflowLoss, jumps
from scm.objectives.bands import Bands
from scm.runtime.randomness import Draws

DRAWS = Draws(0, 0, 64)
MIXED = {"anchor": 0.25, "between": 0.5, "warmup": 0}


def data():
    return 0.3 + 0.2 * torch.randn(64, 2, dtype=torch.float64)


def two_times(**settings):
    return make_net((2,), second_time=True, name="mlp", width=16, **settings).double()


def test_g_vanishes_at_the_exact_map():
    teacher = GaussianFlow(0.3, 0.2).forward
    exact, wrong = (scm.ConsistencyLoss(GaussianMap(0.3, s), teacher=teacher, **MIXED) for s in (0.2, 0.25))
    assert exact(data()).size.max() < 1e-8 and wrong(data()).size.median() > 1e-3


def test_g_is_cos_h_times_the_derivative_of_the_jumps_end():
    net, x0, step = two_times(skip=0.15), data(), 1e-6
    objective = scm.ConsistencyLoss(net, **MIXED)
    t, _, g = objective.continuous(x0, None, 1, DRAWS)
    h = objective.jumps.gap(t, DRAWS)
    assert (h == 0).sum() == 16 and 18 < (h == t).sum() < 30 and (h <= t).all()

    def end(shift):
        x_t, _ = trigflow.diffuse(x0, SD * DRAWS.normal("z", x0), t + shift)
        return trigflow.step_back(x_t, SD * net(x_t / SD, torch.stack([t, h], 1) + shift), h + shift)

    assert error(g, h.cos()[:, None] * (end(step) - end(-step)) / (2 * step)) < 1e-6


@pytest.mark.parametrize("rows", [slice(None), slice(5, 16)])
def test_anchors_can_do_without_a_tangent(rows, monkeypatch):
    net, x0, labels = two_times(classes=3), data()[rows], (torch.arange(64) % 3)[rows]
    objective, moving, jvp = scm.ConsistencyLoss(net, **MIXED), [], jumps.jvp
    monkeypatch.setattr(jumps, "jvp", lambda net, x, *others: moving.append(len(x)) or jvp(net, x, *others))

    def results():
        loss, _, size = objective(x0, labels, draws=Draws(0, 0, 64, rows))
        return size, flat(torch.autograd.grad(loss, list(net.parameters())))

    expected = results()
    monkeypatch.setitem(jumps.REPAYS_A_PASS, "cpu", 1)
    assert max(map(error, results(), expected)) < 1e-10
    assert moving == [len(x0), len(x0) - len(x0) // 4]


def test_every_row_is_an_anchor_as_often():
    kinds = torch.stack([jumps.Jumps(two_times(), 0.3, 0).kinds(Draws(0, step, 5)) for step in range(1000)])
    assert (kinds == jumps.ANCHORED).double().mean(0).tolist() == pytest.approx([0.3] * 5, abs=0.05)


@pytest.mark.parametrize("solver, steps, tolerance", [("jumps", 1, 1e-5), ("jumps", 3, 1e-5), ("dpm", 64, 3e-3)])
def test_the_exact_map_gives_the_same_samples_every_way(solver, steps, tolerance):
    form = Form((2,), mean=(0.0,), std=(SD,))
    model = Model(
        GaussianMap(0.3, 0.2), Info("consistency", form, second_time=True, other_kinds=("flow-map", "diffusion"))
    )
    expected = model.sample(4000, 1, precision="fp32")
    assert (float(expected.mean()), float(expected.std())) == pytest.approx((0.3, 0.2), abs=0.01)
    assert error(model.sample(4000, steps, solver=solver, precision="fp32"), expected) < tolerance


def test_a_model_has_the_solvers_that_it_was_trained_for(ok, refused):
    scm.train("toy", TOY | FLOW_MAP, out="map")
    scm.train("toy", TOY | FLOW_MAP | {"objective.between": 0}, out="anchored")
    assert "of 2 steps" in ok("sample", "map", "--solver", "jumps").err
    assert "of 32 steps" in ok("sample", "anchored", "--solver", "ddim").err
    assert "objective.between" in refused("sample", "anchored", "--solver", "jumps")
    scm.train("toy", TOY | {"objective.anchor": 0}, out="plain")
    assert "for a diffusion model" in refused("sample", "plain", "--solver", "ddim")
    (score,) = scm.evaluate(scm.load("map"), n=16, solver="dpm")
    assert (score["steps"], score["protocol"]["sampler"], score["protocol"]["times"]) == (32, "dpm", None)
    assert "objective.levels" in refused("train", "toy", "objective.anchor=0.5", "objective.levels=8")


def test_bands_learn_the_usual_length_at_each_time_and_for_each_kind():
    bands, t = Bands(), torch.tensor([-3.0, 3.0, 3.0]).exp().atan().repeat(50)
    kinds, usual = torch.tensor([0, 0, 2]).repeat(50), torch.tensor([0.1, 5.0, 1.0]).repeat(50)
    assert error(bands(usual, t, kinds), usual) < 1e-6  # as yet, each sample has only its own
    for length in [10] * 5 + [1] * 200:
        bands(length * usual * 2 * torch.rand(150), t, kinds)
        bands.close_step()
    for taken, length in (0.0, 100), (1.0, math.nan):
        bands(length * usual, t, kinds)
        bands.close_step(taken)
    assert (bands(usual / 9, t, kinds) / usual).tolist() == pytest.approx([1] * 150, abs=0.05)
    assert error(bands(30 * usual, t, kinds), 10 * usual) < 1e-6


@pytest.mark.parametrize("tangent, balanced", [("band", True), ("normalize", False)])
def test_band_scaling_keeps_the_fixed_point_where_the_mean_of_g_is_zero(tangent, balanced):
    F, g = torch.zeros(4, 1, requires_grad=True), torch.tensor([[3.0], [-1], [-1], [-1]])
    objective = scm.ConsistencyLoss(torch.nn.Identity(), tangent=tangent, weighting=False)
    objective.continuous = lambda *_: (torch.ones(4), F, g)
    objective(g)
    objective(g).loss.backward()
    assert (abs(F.grad.sum()) < 1e-6) == balanced and F.grad.norm() > 0.1


@pytest.mark.parametrize("name", ["unet", "edm2", "mlp"])
def test_a_new_network_is_the_velocity_for_the_spread_of_its_skip(name):
    levels = {} if name == "mlp" else {"multipliers": [1], "blocks": 1}
    net = net_settings({"name": name, "width": 8, "skip": 0.15} | levels).build(Signature((3, 4, 4)))
    x, t = torch.randn(5, 3, 4, 4), torch.linspace(0.01, 1.56, 5)
    assert error(net(x, t), GaussianFlow(0, 0.15)(x, t)) < 1e-5


def test_flow_is_the_rectified_flows_loss():
    flow, x0 = make_net((2,), name="mlp").double(), data()  # as V(z, u), on data of unit spread

    class AsTrigFlow(torch.nn.Module):
        def forward(self, x, t):
            cos, sin = trigflow.cos_sin(t, x)
            return ((cos - sin) * x + flow(x / (cos + sin), (sin / (cos + sin))[:, 0])) / (cos + sin)

    loss, t, _ = FlowLoss(AsTrigFlow())(x0, draws=DRAWS)
    u, noise = (t.tan() / (1 + t.tan()))[:, None], DRAWS.normal("z", x0)
    expected = torch.nn.functional.mse_loss(flow((1 - u) * x0 / SD + u * noise, u[:, 0]), noise - x0 / SD)
    assert error(loss, expected) < 1e-10


def test_reflow_is_solved_by_the_straight_paths_to_the_teachers_samples():
    class Straight(torch.nn.Module):
        def forward(self, x, t):
            cos, sin = trigflow.cos_sin(t, x)
            noise = (SD * x - cos * 0.3) / (cos * 0.2 + sin * SD)
            return cos * noise - sin * (0.3 + 0.2 * noise) / SD

    teacher = GaussianFlow(0.3, 0.2)
    straight, curved = (ReflowLoss(net, teacher=teacher.forward, teacher_steps=64) for net in (Straight(), teacher))
    assert straight(data()).loss < 1e-4 and curved(data()).loss > 1e-2
