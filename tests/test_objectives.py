import math

import pytest
import torch
from helpers import SD, TOY, GaussianConsistency, GaussianFlow, error, last_checkpoint, make_net

import scm
from benchmarks.baseline import Baseline, sct_loss
from scm import trigflow
from scm.models.model import Model
from scm.nets import net_settings
from scm.objectives import CDLoss, CTLoss, ECTLoss, ICTLoss, VSDLoss
from scm.objectives.objective import Weighting
from scm.runtime.randomness import Draws

DRAWS = Draws(0, 0, 64)


def data():
    return 0.3 + 0.2 * torch.randn(64, 2, dtype=torch.float64)


def teacher():
    return GaussianFlow(0.3, 0.2).forward


def test_g_vanishes_at_the_exact_solution():
    exact = scm.ConsistencyLoss(GaussianConsistency(0.3, 0.2), teacher=teacher(), warmup=0)
    wrong = scm.ConsistencyLoss(GaussianConsistency(0.3, 0.25), teacher=teacher(), warmup=0)
    assert exact(data()).size.max() < 1e-9 and wrong(data()).size.mean() > 1e-3


def test_g_is_cos_t_times_the_derivative_of_f_along_the_path():
    net, x0, h = make_net((2,), name="mlp").double(), data(), 1e-6
    t, _, g = scm.ConsistencyLoss(net).continuous(x0, None, 1, DRAWS)

    def f(t):
        x_t, _ = trigflow.diffuse(x0, SD * DRAWS.normal("z", x0), t)
        return trigflow.denoise(x_t, net(x_t / SD, t), t)

    assert error(g, t.cos()[:, None] * (f(t + h) - f(t - h)) / (2 * h)) < 1e-6


def test_the_gradient_matches_the_plain_two_pass_step():
    settings = {"width": 8, "multipliers": [1, 2], "blocks": 1}
    net, plain, x0 = make_net(**settings), Baseline(net_settings(settings), (3, 8, 8)), torch.randn(64, 3, 8, 8) / 2
    plain.load_state_dict(net.state_dict(), strict=False)
    loss, t, _ = scm.ConsistencyLoss(net, tangent="normalize", weighting=True, detail=0, warmup=10)(
        x0, draws=Draws(0, 4, 64)
    )
    loss.backward()
    sct_loss(plain, x0, SD * Draws(0, 4, 64).normal("z", x0), t, r=0.4).backward()
    ours, theirs = (torch.cat([p.grad.flatten() for _, p in sorted(m.named_parameters())]) for m in (net, plain))
    assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    "tangent, pulls",
    [
        ("none", [[3, -4], [0.06, 0.08]]),
        ("clip", [[1, -1], [0.06, 0.08]]),
        ("normalize", [[3 / 5.1, -4 / 5.1], [0.3, 0.4]]),
    ],
)
def test_the_loss_pulls_F_along_the_treated_g(tangent, pulls):
    F, g = torch.randn(2, 2, requires_grad=True), torch.tensor([[3, -4], [0.06, 0.08]])
    objective = scm.ConsistencyLoss(torch.nn.Identity(), tangent=tangent, weighting=False)
    objective.continuous = lambda *_: (torch.ones(2), F, g)
    loss, _, size = objective(torch.zeros(2, 2))
    loss.backward()
    torch.testing.assert_close(-F.grad, torch.tensor(pulls))
    torch.testing.assert_close(size, torch.tensor([5, 0.1]))


def test_the_learned_weighting_makes_every_time_count_alike():
    weighting, t = Weighting(learned=True, unit_error=False), torch.linspace(0.2, 1.4, 64)
    difference = t.tan()[:, None].sqrt().expand(-1, 4).clone().requires_grad_()
    optimizer = torch.optim.LBFGS(weighting.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        (value := weighting(difference.detach(), t)).backward()
        return value

    optimizer.step(loss)
    weighting(difference, t).backward()
    shares = (difference.grad * difference).sum(1)
    assert shares.max() < 1.1 * shares.min()  # where the errors themselves differ 28-fold


@pytest.mark.parametrize("distil", [False, True])
@pytest.mark.parametrize("r", [0.5, 1])
def test_the_discrete_g_tends_to_the_continuous_one_at_first_order(r, distil):
    net, x0, errors = make_net((2,), name="mlp").double(), data(), []
    for levels in (512, 1024):
        objective = scm.ConsistencyLoss(net, levels=levels, teacher=teacher() if distil else None)
        t, _, g = objective.discrete(x0, None, r, DRAWS)
        objective.draw_t = lambda *_, t=t: t
        errors.append(error(g, objective.continuous(x0, None, r, DRAWS)[2]))
    assert errors[0] / errors[1] == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("solver, order", [("euler", 2), ("heun", 3)])
def test_the_teachers_step_has_its_local_order(solver, order):
    flow, x_t, t = GaussianFlow(0.3, 0.2), data(), torch.full((64,), 0.7, dtype=torch.float64)
    objective, errors = CDLoss(make_net((2,), name="mlp"), teacher=teacher(), solver=solver), []
    for h in (t / 50, t / 100):
        x_s = objective.step_back(x_t, objective.velocity(x_t, t, None), t, h, None)
        errors.append(error(flow.consistent(x_s, t - h), flow.consistent(x_t, t)))
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.1)


def test_published_schedules():
    ct, ict = CTLoss.Settings(curriculum=800_000), ICTLoss.Settings(curriculum=400_000)
    assert ct.schedule(0) == (2, 0.9) and ct.schedule(800_000) == (151, pytest.approx(0.9 ** (2 / 151)))
    assert [ict.levels(step) for step in (0, 49_999, 50_000, 399_999)] == [11, 11, 21, 1281]
    t, s = ECTLoss(make_net((2,), name="mlp"), steps=800).pair(Draws(0, 450, 4096))
    gaps = (1 - s.tan() / t.tan())[t.argsort()]  # in the fifth stage: from 5/32 at no noise down to 1/32
    assert (float(gaps[0]), float(gaps[-1])) == pytest.approx((5 / 32, 1 / 32), rel=1e-3) and gaps.diff().max() < 1e-12


def test_vsd_pushes_the_generator_towards_the_teacher():
    class Generator(GaussianConsistency):
        def __init__(self):
            super().__init__(0, 0.2)
            self.m = torch.nn.Parameter(torch.tensor(0.5))

    objective = VSDLoss(Generator(), teacher=teacher(), warmup=0)
    objective.fake = GaussianFlow(0.5, 0.2)
    objective(data().float()).loss.backward()
    assert objective.net.m.grad > 0.1  # so its mean falls from 0.5 towards 0.3


def test_a_rollout_trains_its_last_step_alone():
    net, calls = make_net((2,), name="mlp").double(), []
    net.register_forward_hook(lambda _, args, F: calls.append((args[1], F.requires_grad)))
    objective = VSDLoss(net, teacher=teacher(), rollout=4)
    objective.generated(data(), None, DRAWS)
    times = torch.stack([t for t, _ in calls])
    assert [trained for _, trained in calls] == [False, False, False, True] and (times.diff(dim=0) <= 0).all()
    assert 16 <= (times[-1] == objective.t_max).sum() <= 18
    sample = VSDLoss(GaussianConsistency(0.3, 0.2), teacher=teacher(), rollout=4).generated(
        torch.zeros(20_000, 1), None, Draws(0, 0, 20_000)
    )
    assert (float(sample.mean()), float(sample.std())) == pytest.approx((0.3, 0.2), abs=0.005)


def test_the_divisor_makes_a_far_samples_push_one_unit():
    """At high noise each model's estimate is its mean, so the two differ by as much as the sample is off."""
    for mean in (3, 30):
        objective = VSDLoss(GaussianConsistency(mean, 0.2), teacher=teacher(), divisor=True)
        objective.fake = GaussianFlow(mean, 0.2)
        push = objective.push(mean + 0 * data(), torch.full((64,), 1.5, dtype=torch.float64), None, DRAWS)
        assert error(push, torch.full_like(push, 1 / SD)) < 0.01


def test_the_two_networks_take_turns():
    settings = {"objective.name": "vsd", "objective.generator_every": 3, "objective.warmup": 2, "steps": 9}
    settings |= {"optimizer.name": "adam"}
    state = last_checkpoint(scm.train("toy", TOY | settings))
    assert set(state["counts"].tolist()) == {2 + 3, 2 + 4}


def test_guidance_extrapolates_from_the_unconditional_model(guided_run):
    model = scm.load(guided_run / "teacher", "cpu")
    x, t, labels = torch.randn(3, 3, 8, 8), torch.rand(3), torch.arange(3)
    free, told = model.net(x, t, torch.full((3,), 3)), model.net(x, t, labels)
    assert error(free, told) > 1e-4
    torch.testing.assert_close(model.guided(2.5)(x, t, labels), free + 2.5 * (told - free))


def test_a_students_guidance_costs_no_extra_call(guided_run):
    model, calls = scm.load(guided_run), []
    model.net.register_forward_hook(lambda *_: calls.append(1))
    low, high = (model.sample(4, 2, guidance=scale, label=1) for scale in (1, 3))
    assert len(calls) == 4 and not torch.equal(low, high) and isinstance(model, Model)


def test_lpips_is_the_librarys_distance(monkeypatch):
    import lpips

    real = lpips.LPIPS
    monkeypatch.setattr(lpips, "LPIPS", lambda **options: real(**options, pnet_rand=True))
    objective = CTLoss(make_net(width=8, multipliers=[1], blocks=1), distance="lpips")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    theirs = lpips.LPIPS(net="vgg", verbose=False)
    theirs.net = objective.lpips.net.net
    a = torch.rand(2, 3, 224, 224)
    with torch.no_grad():
        torch.testing.assert_close(objective.distance(a, -a, None), theirs(a, -a).flatten())
    objective(torch.randn(2, 3, 8, 8)).loss.backward()
    assert objective.net.stem.weight.grad.norm() > 0
