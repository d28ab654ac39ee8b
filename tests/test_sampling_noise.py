"""The arguments `seed=None`, `generator=` and `noise=` of `Model.sample`."""

import math

import numpy as np
import pytest
import torch
from helpers import TOY, GaussianConsistency, error, randomised

import scm

MEAN, STD = 0.3, 0.2


@pytest.fixture
def model():
    return scm.wrap(GaussianConsistency(MEAN, STD), "consistency", (2,))


def test_seed_none_draws_fresh_noise(model):
    assert not torch.equal(model.sample(4, seed=None), model.sample(4, seed=None))


def test_seed_none_draws_fresh_noise_for_the_same_cond():
    np.savez("policy.npz", x=np.random.default_rng(0).normal(size=(20, 2)), cond=np.eye(20, 3))
    policy = scm.load(scm.train("toy", TOY | {"data.source": "policy.npz"}))
    observation = torch.ones(3)
    assert not torch.equal(policy.sample(cond=observation, seed=None), policy.sample(cond=observation, seed=None))
    assert torch.equal(policy.sample(cond=observation, seed=1), policy.sample(cond=observation, seed=1))


def test_seed_none_follows_the_global_seed(model):
    torch.manual_seed(3)
    expected = model.sample(4, seed=None)
    torch.manual_seed(3)
    assert torch.equal(model.sample(4, seed=None), expected)


def test_equal_generators_give_equal_samples_at_any_batch_size(model):
    first, second = (model.sample(5, generator=torch.Generator().manual_seed(1), batch=size) for size in (2, 5))
    torch.testing.assert_close(first, second)


def test_a_generator_advances(model):
    generator = torch.Generator().manual_seed(1)
    assert not torch.equal(model.sample(4, generator=generator), model.sample(4, generator=generator))


def test_a_generator_leaves_the_global_state_unchanged(model):
    expected = torch.get_rng_state()
    model.sample(4, generator=torch.Generator())
    assert torch.equal(torch.get_rng_state(), expected)


def test_the_noise_of_each_step_gives_the_closed_form(model):
    noise = torch.randn(2, 5, 2)
    first_time, second_time = model.times(2)
    x = model.net.consistent(0.5 * noise[0], torch.tensor([first_time]))
    x = math.cos(second_time) * x + math.sin(second_time) * 0.5 * noise[1]
    expected = model.net.consistent(x, torch.tensor([second_time]))
    torch.testing.assert_close(model.sample(noise=noise.numpy(), batch=2, precision="fp32"), expected)


def test_the_noise_of_the_first_step_decides_a_one_step_sample(model):
    noise = torch.randn(5, 2)
    expected = model.net.consistent(0.5 * noise, torch.tensor([model.t_max]))
    torch.testing.assert_close(model.sample(steps=1, seed=None, noise=noise, precision="fp32"), expected)


def test_later_steps_take_their_noise_from_the_seed(model):
    noise = torch.randn(5, 2)
    assert not torch.equal(model.sample(noise=noise, seed=1), model.sample(noise=noise, seed=2))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"noise": torch.zeros(4, 3)}, r"n x 2 or steps x n x 2, not \(4, 3\)"),
        ({"noise": torch.zeros(2)}, r"not \(2,\)"),
        ({"noise": torch.zeros(3, 2)}, "3 samples, but n=4"),
        ({"noise": torch.zeros(3, 4, 2)}, "3 steps; expected 1 or 2"),
        ({"noise": torch.zeros(4, 2), "interpolate": 1}, "cannot be combined"),
        ({"seed": 1, "generator": torch.Generator()}, "seed=1 or generator="),
    ],
)
def test_invalid_noise_arguments_are_rejected(model, arguments, message):
    with pytest.raises(scm.UserError, match=message):
        model.sample(4, **arguments)


@pytest.mark.cpu
def test_a_half_precision_sample_does_not_depend_on_the_batch_size(tiny_run):
    model = scm.load(tiny_run)
    randomised(model.net)
    assert error(model.sample(1, precision="bf16"), model.sample(32, precision="bf16")[:1]) < 1e-3
