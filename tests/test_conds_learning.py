"""A policy with two right answers, and a model that colours grey shapes."""

import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT

import scm
from scm.data import synthetic

pytestmark = pytest.mark.slow


def test_a_policy_gives_both_answers_in_their_shares_and_few_between():
    task = runpy.run_path(ROOT / "examples/policy.py")
    np.savez("data.npz", **task["demonstrations"](20_000))
    model = scm.load(scm.train("policy", {"data.source": "data.npz"}, out="run"))
    for seen in task["observations"](2000, 3), *task["observations"](3, 4)[:, None].repeat(2000, 1):
        actions = model.sample(cond=seen).numpy()
        sides = task["sides_of"](actions, seen)
        assert (sides > 0.5).mean() == pytest.approx(task["LEFT"], abs=0.05) and (abs(sides) < 0.5).mean() < 0.05
        assert np.abs((actions - task["path"](seen, sides)) / task["JOINTS"].std(0)).mean() < 0.1


def outlines(images):
    """Of N x 3 x H x W bytes. Every colour's brightest channel is at least 200, and the ground's is 24."""
    return images.max(1) > 120


def test_a_model_colours_grey_shapes_and_keeps_their_outlines():
    def grey(images):
        cover = (images.max(1) - synthetic.BACKGROUND) / (images.max((1, 2, 3)) - synthetic.BACKGROUND)[:, None, None]
        return (synthetic.BACKGROUND + 200 * cover).astype(np.uint8)

    images, fresh = synthetic.shapes(20_000, 16, 0)[0], synthetic.shapes(1000, 16, 1)[0]
    np.savez("data.npz", x=images, cond=grey(images))
    model = scm.load(scm.train("demo", {"data.source": "data.npz", "steps": 1000, "pretrain.steps": 600}, out="run"))
    made = (model.sample(cond=grey(fresh)) * 127.5 + 127.5).numpy()
    ours, theirs = outlines(made), outlines(fresh)
    assert ((ours & theirs).sum((1, 2)) / (ours | theirs).sum((1, 2))).mean() > 0.9
    inside = grey(fresh)[:, None] > 220
    colours = torch.tensor((made * inside).sum((2, 3)) / inside.sum((2, 3)))
    distance, nearest = torch.cdist(colours, torch.tensor(synthetic.COLOURS).double()).min(1)
    assert (distance < 40).float().mean() > 0.9 and nearest.bincount(minlength=6).min() > 80
