import math

import pytest
import torch
from helpers import SD, GaussianConsistency, GaussianFlow
from hypothesis import given
from hypothesis import strategies as st

from scm import trigflow
from scm.sampling import procedures

ALPHAS = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)


def foreign_point(process):
    """A process, one of its times, and a and s there, from its own definition."""
    if process == "ddpm":
        return trigflow.DDPM(ALPHAS), 400.0, float(ALPHAS[400].sqrt()), float((1 - ALPHAS[400]).sqrt())
    return (trigflow.EDM(), 2.5, 1, 2.5) if process == "edm" else (trigflow.RectifiedFlow(), 0.3, 0.7, 0.3)


@pytest.mark.parametrize("prediction", ["eps", "v", "x0", "flow"])
@pytest.mark.parametrize("process", ["edm", "ddpm", "flow"])
def test_a_perfect_prediction_converts_to_the_true_velocity(process, prediction):
    kind, time, a, s = foreign_point(process)
    x0, eps = torch.randn(2, 5, 3)
    conversion = trigflow.Conversion(kind, prediction)
    x_t, t = conversion.to_trigflow(a * x0 + s * eps, torch.full((5,), time))
    expected, v = trigflow.diffuse(x0, SD * eps, t)
    output = {"eps": eps, "v": a * eps - s * x0, "x0": x0, "flow": eps - x0}[prediction]
    close = {"atol": 1e-4, "rtol": 1e-4}
    torch.testing.assert_close(x_t, expected, **close)
    torch.testing.assert_close(conversion.to_F(output, x_t, t), v / SD, **close)
    torch.testing.assert_close(conversion.from_F(v / SD, x_t, t), output, **close)
    torch.testing.assert_close(conversion.from_trigflow(x_t, t), (a * x0 + s * eps, torch.full((5,), time)), **close)


@given(st.floats(0, math.pi / 2))
def test_the_true_velocity_denoises(time):
    (x0, z), t = torch.randn(2, 4, 3), torch.full((4,), time)
    x_t, v = trigflow.diffuse(x0, z, t)
    torch.testing.assert_close(trigflow.denoise(x_t, v / SD, t), x0)


@pytest.mark.parametrize("order", [1, 2])
def test_solvers_show_their_order(order):
    flow, x, t_max = GaussianFlow(0.3, 0.2), SD * torch.randn(16, 1, dtype=torch.float64), trigflow.max_time()
    exact = flow.consistent(x, torch.tensor([t_max], dtype=torch.float64))
    coarse, fine = (
        (procedures.solve(flow, x, procedures.solver_times(n, t_max, SD), SD, order) - exact).norm() for n in (64, 128)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_the_exact_consistency_function_samples_the_data(steps):
    times = procedures.consistency_times(steps, trigflow.max_time())
    x = procedures.consistency(GaussianConsistency(0.3, 0.2), lambda _: torch.randn(200_000, 1), times, SD)
    assert (float(x.mean()), float(x.std())) == pytest.approx((0.3, 0.2), abs=0.003)


def test_two_steps_match_diffusers():
    from diffusers import SCMScheduler

    scheduler, net, source = SCMScheduler(), GaussianFlow(0.1, 0.3), torch.Generator().manual_seed(1)
    scheduler.set_timesteps(2, max_timesteps=trigflow.max_time(), intermediate_timesteps=1.1)
    noise = [torch.randn(4, 3), torch.randn(4, 3, generator=torch.Generator().manual_seed(1))]
    x = SD * noise[0]
    for t in scheduler.timesteps[:-1]:
        x, denoised = scheduler.step(SD * net(x / SD, t[None]), t, x, generator=source, return_dict=False)
    ours = procedures.consistency(net, noise.__getitem__, procedures.consistency_times(2, trigflow.max_time()), SD)
    torch.testing.assert_close(ours, denoised)
