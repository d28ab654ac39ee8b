"""The samples that a run leaves out."""

import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT, TOY, words

import scm
from scm.config import recipes
from scm.data import holdout, sources
from scm.data.dataset import DataSettings
from scm.data.feed import Feed
from scm.runtime.randomness import Draws
from scm.training.planning.plan import make_plan

CPU = torch.device("cpu")
PICTURES = np.random.default_rng(0).integers(256, size=(1500, 3, 8, 8), dtype=np.uint8)


def loaded(values, **arrays):
    np.savez("data.npz", x=values, **arrays)
    return sources.load(DataSettings("data.npz", labels=bool(arrays)))


def held(values, **arrays):
    data = loaded(values, **arrays)
    return {values[row].tobytes() for row in holdout.pick(data)[1]}


def test_the_content_decides_and_takes_repeats_and_mirror_images_along():
    alone = held(PICTURES)
    assert len(alone) == 30 and held(PICTURES[::-1]) == alone
    mirrored = {np.frombuffer(x, np.uint8).reshape(3, 8, 8)[..., ::-1].tobytes() for x in alone}
    assert held(np.concatenate([PICTURES, PICTURES[..., ::-1], PICTURES])) == alone | mirrored


def test_little_data_small_classes_and_common_samples_are_kept():
    assert not held(PICTURES[:999]) and not held(PICTURES[:20].repeat(100, 0))
    first = held(PICTURES)
    special = np.array([x.tobytes() in first for x in PICTURES])
    assert not first & held(PICTURES, labels=np.where(special, special.cumsum(), 0))
    assert not first & held(np.concatenate([PICTURES, PICTURES[special].repeat(4, 0)]))


def test_neither_stage_trains_on_them():
    np.save("numbers.npy", np.arange(1000.0)[:, None])
    plan = make_plan("toy", TOY | {"data.source": "numbers.npy"}, CPU)
    for stage in plan.stages().values():
        feed = Feed(stage.data, 0, False, CPU)
        draws = Draws(0, 0, 980)
        for x in feed.samples(draws), feed.references(20_000, draws)[0]:
            seen = set(stage.data.form.restore(x).round().flatten().tolist())
            assert set(range(1000)) - seen == set(plan.data.held) and len(seen) == 980


def test_a_run_says_so_and_keeps_its_choice(ok, refused):
    assert "Held out: 512 of them" in ok("train", "toy", *words(TOY)).err
    assert scm.load("runs/toy").info.held_out == 512
    assert "data.holdout: 512 -> 0" in refused("train", "toy", *words(TOY), "data.holdout=0")
    assert "can spare, 25000" in refused("train", "toy", "data.holdout=30000", "out=other")


def test_a_run_of_format_1_goes_on_with_all_its_samples():
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run")
    assert not len(make_plan("./run", {}, CPU).data.held)


@pytest.mark.parametrize("family", ["cifar10", "imagenet", "demo-paper"])
def test_the_papers_recipes_keep_all(family):
    names = {path.stem for path in recipes.BUILT_IN.glob(f"{family}*")} - {"cifar10-fast", "cifar10-finetune"}
    assert names and all(recipes.read(name)["data.holdout"] == 0 for name in names)
