"""`minutes` and `fit`, on a clock that only steps move."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TOY, same_state, words
from test_resume import stop_at

import scm
from scm.config import recipes
from scm.errors import Interrupted
from scm.runtime.hardware import Timing
from scm.training import pacing, sizing
from scm.training.folder import RunFolder
from scm.training.step import Trainer

PACED = {key: value for key, value in TOY.items() if "steps" not in key} | {"minutes": 2, "objective.name": "scd"}


@pytest.fixture
def clock(monkeypatch):
    """A step of the first stage takes 1 s, and one of the second 3 s."""
    clock, step = SimpleNamespace(now=0.0), Trainer.step

    def ticking(trainer, number):
        step(trainer, number)
        clock.now += 1 if trainer.config.objective.name == "diffusion" else 3

    def timed(work, device):
        began = clock.now
        work()
        return Timing(0, clock.now - began)

    monkeypatch.setattr(Trainer, "step", ticking)
    monkeypatch.setattr(pacing, "timed", timed)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def lengths(run):
    return [RunFolder(folder).settings()["steps"] for folder in (Path(run, "teacher"), run)]


def test_the_stages_fill_the_time_in_the_recipes_proportion(clock):
    first, second = lengths(scm.train("toy", PACED))
    assert 110 < clock.now <= 120 and first / second == pytest.approx(4000 / 6000, abs=0.05)


def test_a_first_stage_of_given_length_keeps_it(clock):
    assert lengths(scm.train("toy", PACED | {"pretrain.steps": 50}))[0] == 50 and 110 < clock.now <= 120


@pytest.mark.cpu
def test_the_same_command_resumes_with_the_stored_steps(clock, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        stop_at(patch, 3)
        scm.train("toy", PACED, out="broken")
    monkeypatch.setattr(pacing, "timed", None)
    first, second = lengths(scm.train("toy", PACED, out="broken"))
    assert same_state("broken", scm.train("toy", PACED | {"minutes": None, "steps": second, "pretrain.steps": first}))


@pytest.mark.parametrize(
    "more, message",
    [({"steps": 5}, "not both"), ({"pretrain.minutes": 1}, "every stage"), ({"minutes": 0.1}, "leaves no time")],
)
def test_what_cannot_be_paced_is_refused(clock, refused, more, message):
    assert message in refused("train", "toy", *words(PACED | more)) and not Path("runs").exists()


def pictures(count, shape=(32, 32, 3)):
    np.save("pictures.npy", np.random.default_rng(0).integers(256, size=(count, *shape), dtype=np.uint8))
    return {"data.source": "pictures.npy", "data.size": shape[0]}


@pytest.fixture
def chosen(monkeypatch):
    """The settings that `images` comes to, on a device of a given speed in FLOP/s."""

    def choose(speed, settings):
        monkeypatch.setattr(sizing, "_speed", lambda *_: speed)
        return pacing.sized_dry_plan("images", settings | {"init_from": None}, torch.device("cpu"))

    return choose


def test_more_speed_time_and_data_each_give_a_larger_network(chosen):
    photos = {"data.source": "cifar10", "data.size": 16}
    slow, longer, fast = (chosen(x, photos | {"minutes": m}).cost for x, m in ((1e11, 5), (1e11, 90), (1e13, 90)))
    assert slow.parameters < longer.parameters < fast.parameters
    assert chosen(1e14, pictures(20, (16, 16, 3)) | {"minutes": 300}).cost.parameters == slow.parameters


def test_the_users_own_keys_stand():
    Path("mine.yaml").write_text("{base: images, lr: 0.5, net: {width: 10}}")
    plan = pacing.sized_dry_plan("mine.yaml", pictures(20) | {"batch": 3, "steps": 100}, torch.device("cpu"))
    config, first = plan.config, plan.first.config
    assert (config.lr, config.net.width, config.net.patch, config.batch, config.steps) == (0.5, 10, 1, 3, 100)
    usual = recipes.read("images-diffusion")["steps"] / recipes.read("images")["steps"]
    assert first.steps == round(100 * usual) and (first.net.width, first.net.dropout) == (10, 0)


@pytest.mark.parametrize("speed, side", [(1e9, 28), (1e12, 32)])
def test_the_arithmetic_that_it_goes_by_is_near_pytorchs_count(chosen, speed, side):
    plan = chosen(speed, {"data.source": "cifar10", "data.size": side})
    assert sizing.step_flops(plan.config.net, plan.info.signature) == pytest.approx(plan.cost.flops, rel=0.3)


@pytest.mark.cpu
@pytest.mark.parametrize("longest, seconds", [(1, 60), (60, 120)])
def test_images_says_how_long_it_takes_and_resumes_as_it_began(clock, ok, monkeypatch, longest, seconds):
    """The data asks for 2 minutes, which a limit of 1 cuts."""
    monkeypatch.setattr(sizing, "LONGEST", longest)
    monkeypatch.setattr(sizing, "SIZES", [sizing.Size(1, width=4, blocks=1, batch=2, rate=1, small=True)])
    monkeypatch.setattr(sizing, "MOST_EPOCHS", 5)
    command = "train", "images", *words(pictures(18, (4, 4, 3)) | {"eval.every": 0, "preview_every": 0})
    assert f"about {seconds // 60} min" in ok(*command).err and clock.now == pytest.approx(seconds, rel=0.15)
    monkeypatch.setattr(sizing, "SIZES", None)
    assert "is finished" in ok(*command).err
