"""The diffusion transformer, and sequences."""

import numpy as np
import pytest
import torch
from helpers import error, flat, make_net, words
from PIL import Image

import scm
from scm.config import recipes
from scm.nets import net_settings
from scm.nets.embedding import Signature
from scm.training.planning.plan import dry_plan

SMALL = {"name": "dit", "width": 16, "blocks": 2, "head_width": 8}
CPU = torch.device("cpu")


@pytest.mark.parametrize("more", [{}, {"dropout": 0.2, "checkpointing": True}, {"skip": 0.1, "second_time": True}])
def test_the_tangent_matches_finite_differences(more):
    net = make_net((3, 8, 12), classes=3, guided=True, **SMALL, **more).double()
    x, dx = torch.randn(2, 3, 3, 8, 12, dtype=torch.float64)
    t, dt = torch.rand(2, 3, *[2] * ("second_time" in more), dtype=torch.float64)
    cond = {"labels": torch.arange(3), "guidance": torch.rand(3, dtype=torch.float64)}

    def at(shift):
        torch.manual_seed(1)
        return net(x + shift * dx, t + shift * dt, cond)

    torch.manual_seed(1)
    F, J = scm.jvp(net, x, t, dx, dt, cond)
    assert error(J, (at(1e-6) - at(-1e-6)) / 2e-6) < 1e-6
    assert error(*(flat(torch.autograd.grad(y.square().sum(), list(net.parameters()))) for y in (F, at(0)))) < 1e-9


def test_large_weights_make_neither_attention_sharper_nor_time_quicker():
    net = make_net(**SMALL)
    at = torch.randn(2, 3, 8, 8), torch.rand(2), torch.randn(2, 3, 8, 8), torch.ones(2)
    before = scm.jvp(net, *at)
    with torch.no_grad():
        for block in net.blocks:
            for weight in *block.modulation.parameters(), block.qkv.weight[:32], block.qkv.bias[:32]:
                weight *= 100
    assert max(map(error, scm.jvp(net, *at), before)) < 1e-3


@pytest.mark.parametrize(("size", "millions"), [("S", 33), ("B", 130), ("L", 458), ("XL", 675)])
def test_each_size_has_the_published_number_of_weights(size, millions):
    keys = {"net.size": size, "data.source": None}
    plan = dry_plan("imagenet256-diffusion", keys | {"net.blocks": 1}, CPU)
    with torch.device("meta"):
        net = net_settings({"name": "dit", "size": size}).build(plan.info.signature)
    assert sum(p.numel() for p in net.parameters()) == pytest.approx(millions * 1e6, rel=0.01)


@pytest.mark.parametrize(
    ("shape", "sequences", "size", "patch"),
    [
        ((3, 16, 16), False, "XS", 2),
        ((4, 32, 32), False, "S", 2),
        ((3, 64, 64), False, "S", 4),
        ((3, 256, 256), False, "S", 8),
        ((1, 7, 5), False, "XS", 1),
        ((1, 16, 7), True, "XS", 4),
        ((1, 10, 7), True, "XS", 2),
        ((1, 16, 20), True, "XS", 1),
        ((1, 1000, 2), True, "S", 4),
    ],
)
def test_the_defaults_fit_the_data(shape, sequences, size, patch):
    settings = net_settings({"name": "dit"}).fitted(Signature(shape, sequences=sequences))
    assert (settings.size, settings.patch) == (size, patch)


def test_a_size_takes_the_place_of_a_recipes_width_and_what_does_not_fit_is_refused(refused):
    net = dry_plan("demo-diffusion", {"net.name": "dit", "net.size": "XS"}, CPU).config.net
    assert (net.width, net.blocks) == (96, 4)
    assert "does not divide" in refused("train", "demo", "net.name=dit", "net.patch=3")
    assert "cannot carry the noise" in refused("train", "demo", "net.name=dit", "net.patch=4")
    assert "for vectors use" in refused("train", "toy", "net.name=dit")


def test_a_size_is_only_an_argument_to_a_users_network():
    own = {"net.name": "mine:Net", "net.width": 8}
    assert recipes.overlay(own, {"net.size": 32}) == own | {"net.size": 32}


def test_sequences_keep_their_shape_and_scales_and_are_shown_beside_real_ones(ok):
    scales = np.array([1e-3, 1, 1e3])
    np.save("data.npy", (5 + np.random.RandomState(0).randn(64, 10, 3)) * scales)
    keys = {"data.source": "data.npy", "steps": 1, "lr": 1e-9, "net.skip": None, "net.blocks": 1, "eval.every": 0}
    assert "samples of 10 x 3" in ok("train", "policy-diffusion", *words(keys), "out=run").err
    made = scm.load("run").sample(64, 8) / scales  # the untrained model's are normal
    assert made.shape == (64, 10, 3) and (made.mean((0, 1)) - 5).abs().max() < 0.3
    assert (made.std((0, 1)) - 1).abs().max() < 0.3
    assert Image.open("run/samples/0000001.png").width == 2 * Image.open("run/model/samples.png").width
