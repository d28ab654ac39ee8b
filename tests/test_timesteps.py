import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import special, stats

from scm import UserError, timesteps
from scm.timesteps import compare
from scm.timesteps.families import FAMILIES

RNG = np.random.default_rng(0)
n, U, pick = RNG.normal(size=50_000), RNG.uniform(size=50_000), RNG.uniform(size=50_000)
sigmoid = special.expit


def shifted(u, shift):
    return shift * u / (1 + (shift - 1) * u)


def of_tan(tan):
    return tan / (1 + tan)


def qinglong(first, a, b):
    return np.select([pick < a, pick < a + b], [first, sigmoid((6 - 2 * n) / 2)], sigmoid(-(5.36 + n) / 2))


FLUX, QWEN = shifted(sigmoid(n), math.exp(1.15)), shifted(sigmoid(n), math.exp(0.9))
DEFINITIONS = {  # each as flow times u
    "lognormal:mean=-1,std=1.4": of_tan(np.exp(-1 + 1.4 * n) / 0.5),
    "uniform": U,
    "uniform_angle": of_tan(np.tan(U * math.pi / 2)),
    "karras": of_tan((0.002 ** (1 / 7) + U * (80 ** (1 / 7) - 0.002 ** (1 / 7))) ** 7 / 0.5),
    "sigmoid:scale=1.3": sigmoid(1.3 * n),
    "shift:shift=3,scale=1.5": shifted(sigmoid(1.5 * n), 3),
    "logit_normal:mean=0.5,std=2": sigmoid(0.5 + 2 * n),
    "logsnr:mean=-2,std=3": sigmoid(-(-2 + 3 * n) / 2),
    "logsnr_erf:mean=-2,std=2": (1 + special.erf(-(-2 + 2 * n) / 2 * math.sqrt(1.5) / math.pi)) / 2,
    "mode:scale=1.29,shift=2": shifted(1 - U - 1.29 * (np.cos(math.pi * U / 2) ** 2 - 1 + U), 2),
    "flux_shift:tokens=4096": FLUX,
    "qwen_shift:tokens=8192": QWEN,
    "qinglong:tokens=4096": qinglong(FLUX, 0.8, 0.075),
    "qinglong_flux:tokens=4096": qinglong(FLUX, 0.79, 0.11),
    "qinglong_qwen:tokens=8192": qinglong(QWEN, 0.95, 0),
    "sigmoid:min_u=0.6,max_u=0.9": sigmoid(n)[(sigmoid(n) > 0.6) & (sigmoid(n) < 0.9)],
    "0.7*uniform + 0.3*shift:shift=5": np.where(pick < 0.7, U, shifted(sigmoid(n), 5)),
    "helpers:Late:power=3": of_tan(np.tan(U ** (1 / 3) * math.pi / 2)),
}


def test_every_family_has_a_definition_here():
    assert set(FAMILIES) <= {spec.partition(":")[0] for spec in DEFINITIONS}


@pytest.mark.parametrize("spec", DEFINITIONS)
def test_a_distribution_agrees_with_its_definition_and_itself(spec):
    times, u = timesteps.from_spec(spec), DEFINITIONS[spec]
    draws = times.sample(20_000)
    assert stats.ks_2samp(draws.numpy(), np.arctan2(u, 1 - u)).pvalue > 0.01
    assert stats.ks_1samp(draws.double().numpy(), lambda t: times.cdf(t).numpy()).statistic < 2 / 20_000  # stratified
    p = torch.linspace(0.02, 0.98, 49, dtype=torch.float64)
    t = times.icdf(p)
    assert (times.cdf(t) - p).abs().max() < 1e-6
    torch.testing.assert_close(times.pdf(t), (times.cdf(t + 1e-6) - times.cdf(t - 1e-6)) / 2e-6, rtol=1e-4, atol=0)
    low, high = times.icdf(torch.tensor([0.0, 1.0]))
    assert 0 < low < high and high.cos() > 0


@pytest.mark.parametrize(
    "scale, published",
    [
        (1, [2.6, 10.5, 19.8, 28.8, 36.8, 50, 59.9, 70.5, 85.3]),
        (1.5, [9.8, 20.3, 28.6, 35.5, 41.1, 50.1, 56.5, 64, 75.8]),
    ],
)
def test_published_shares(scale, published):
    for shift, percent in zip([1, 2, 3, 4, 5, 7, 9, 12, 20], published):
        times = timesteps.get("shift", shift=shift, scale=scale)
        assert 100 * compare.share_above(times, 0.875) == pytest.approx(
            percent, abs=0.2
        )  # each is from a million draws, rounded
        assert compare.same(times, timesteps.get("logsnr", mean=-2 * math.log(shift), std=2 * scale))


def test_published_grids():
    euler = [1000, 982.59, 961.12, 933.98, 898.58, 850.48, 781.35, 673.53, 481.91, 46.76]
    assert (1000 * compare.euler_grid(10, 7)).tolist() == pytest.approx(euler, abs=0.01)
    assert (1000 * compare.dpm_grid(10, 7)).long().tolist() == [999, 984, 965, 942, 913, 874, 823, 749, 636, 437]


@given(st.floats(0.01, 0.99), st.floats(0.05, 0.95))
def test_the_solved_shift_gives_the_share(share, boundary):
    shift = compare.shift_for_share(timesteps.get("sigmoid"), boundary, share)
    assert compare.share_above(timesteps.get("shift", shift=shift), boundary) == pytest.approx(share)


@pytest.mark.parametrize(
    "spec, message",
    [
        ("shfit", "did you mean 'shift'"),
        ("shift:shift=0", "must be above 0"),
        ("flux_shift", "tokens="),
        ("mode:scale=2", "at most"),
        ("uniform:min_u=0.9,max_u=0.1", "leaves nothing"),
        ("shift:3", "key=value"),
    ],
)
def test_a_bad_spec_is_named(spec, message):
    with pytest.raises(UserError, match=message):
        timesteps.from_spec(spec)


def test_the_command(ok):
    specs = "uniform", "shift:shift=7", "logit_normal:mean=1.9459101"
    rows = json.loads(ok("timesteps", *specs, "--json", "--plot", "p.png", "--axis", "u").out)
    assert [row["share_above"] for row in rows] == pytest.approx([0.125, 0.5, 0.5])
    assert rows[0]["quantiles"]["0.25"] == pytest.approx(0.25) and Image.open("p.png").width > 500
    text = ok("timesteps", *specs, "sigmoid", "--share", 0.5).out
    assert f"{specs[2]} is the same distribution as shift:shift=7" in text and "further shift of 7." in text
