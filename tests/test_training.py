import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, TOY, error, last_checkpoint, lines, words
from PIL import Image
from torch import nn

import scm
from scm.runtime.randomness import Draws
from scm.training.monitor import Monitor
from scm.training.step import Trainer

OWN = {key: value for key, value in TOY.items() if key.split(".")[0] not in ("net", "pretrain")}
OWN |= {"net.name": "helpers:Own", "init_from": None, "batch": 64, "checkpoint_every": 5}


def test_what_a_run_leaves(tiny_run):
    metrics = lines(tiny_run / "metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert all(math.isfinite(line["loss"]) and line["images_per_s"] > 0 for line in metrics)
    assert len(metrics[0]["g_by_band"]) == 8 and any(metrics[0]["g_by_band"].values())
    assert (tiny_run / "curves.html").read_text().count("data:image/png") == 3
    assert (tiny_run / "samples/0000006.png").exists() and scm.load(tiny_run / "best").info.kind == "consistency"
    assert torch.equal(scm.load(tiny_run, "cpu").net.stem.weight, last_checkpoint(tiny_run)["ema/net.stem.weight"])


@pytest.mark.cpu
def test_watching_a_run_does_not_change_it(tiny_run):
    run = scm.train("demo", TINY | {"eval.every": 2, "preview_every": 1, "log_every": 0}, out="watched")
    assert (run / "model/model.safetensors").read_bytes() == (tiny_run / "model/model.safetensors").read_bytes()


def test_tensorboard_gets_the_metrics_and_the_grids_of_both_stages():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = scm.train("toy", TOY | {"preview_every": 8, "pretrain.preview_every": 8}, trackers=["tensorboard"])
    for name, stage in ("toy", run), ("toy-diffusion", run / "teacher"):
        logged = EventAccumulator(str(run / "trackers" / name)).Reload()
        losses = [line["loss"] for line in lines(stage / "metrics.jsonl")]
        assert [event.value for event in logged.Scalars("loss")] == pytest.approx(losses)
        (event,) = logged.Images("samples")
        saved = Image.open(stage / f"samples/{event.step:07d}.png").convert("RGB")
        assert Image.open(io.BytesIO(event.encoded_image_string)).tobytes() == saved.tobytes()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_bad_step_reaches_neither_the_optimiser_nor_the_ema(optimizer, monkeypatch):
    states, step = [], Trainer.step

    def watched(trainer, number):
        if number == 3:
            trainer.feed.spread, good = math.nan, trainer.feed.spread
        step(trainer, number)
        if number == 3:
            trainer.feed.spread = good
        states.append({name: x.clone() for name, x in trainer.state().items() if name != "skips"})

    monkeypatch.setattr(Trainer, "step", watched)
    run = scm.train(
        "toy", {k: v for k, v in TOY.items() if "pretrain" not in k}, init_from=None, optimizer={"name": optimizer}
    )
    torch.testing.assert_close(states[3], states[2], rtol=0, atol=0)
    assert not torch.equal(states[4]["ema/net.head.weight"], states[3]["ema/net.head.weight"])
    assert [line["skipped"] for line in lines(run / "metrics.jsonl")] == [0, 0, 0, 1, 1, 1, 1, 1]


@pytest.mark.cpu
def test_divergence_stops_with_the_band_and_the_last_good_checkpoint(refused):
    line = refused("train", "toy", *words(OWN | {"steps": 200, "net.bad": [13, 1000]}))
    assert "diverged: steps 13 to 32" in line and "t in 1." in line and "step-000000010" in line and "lower lr" in line
    assert all(x.isfinite().all() for x in last_checkpoint("runs/toy").values())


def test_a_collapse_with_finite_numbers_is_reported(ok, monkeypatch):
    score = Monitor.score

    def collapsing(monitor, step):
        if step == 8:
            monitor.trainer.averaged.net.head.bias += 5
        return score(monitor, step)

    monkeypatch.setattr(Monitor, "score", collapsing)
    assert "ends far worse" in ok("train", "toy", *words(TOY | {"eval.every": 4})).err
    assert scm.load("runs/toy/best").net.head.bias.max() < 1


class Faint(nn.Module):
    """The gradient between its layers is below fp16's range, unless the loss is scaled."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2))

    def forward(self, x, t):
        return 1e-7 * self.layers(torch.cat([x, t[:, None]], 1)).float()


def test_fp16_keeps_a_gradient_that_would_round_to_zero(monkeypatch):
    def gradient(precision, out):
        settings = OWN | {"net.name": "test_training:Faint", "objective.name": "diffusion", "steps": 1}
        return last_checkpoint(scm.train("toy", settings, precision=precision, out=out))["mean/net.layers.0.weight"]

    expected = gradient("fp32", "full")
    assert error(gradient("fp16", "scaled"), expected) < 0.05
    monkeypatch.setattr(scm.training.step, "FIRST_LOSS_SCALE", 1.0)
    assert error(gradient("fp16", "unscaled"), expected) > 0.9


def test_fp16_recovers_from_a_scale_that_overflows(monkeypatch):
    monkeypatch.setattr(scm.training.step, "FIRST_LOSS_SCALE", 2.0**24)
    settings = {key: value for key, value in TOY.items() if "pretrain" not in key} | {"objective.name": "diffusion"}
    run = scm.train("toy", settings, init_from=None, precision="fp16", steps=60, batch=64, lr=0.01)
    logged = lines(run / "metrics.jsonl")
    skipped = logged[-1]["skipped"]
    assert 3 <= skipped < 20 and logged[2]["skipped"] == 3 and logged[2]["loss_scale"] == 2.0**21
    assert logged[-1]["loss_scale"] == pytest.approx(2.0 ** (24 - skipped), rel=0.05)
    assert last_checkpoint(run)["counts"][0] == 60 - skipped and logged[-1]["grad_norm"] > 0
    assert all(x.isfinite().all() for x in last_checkpoint(run).values())


@pytest.mark.parametrize("cause, change", [("tangent", 1.0), ("overflow", 0.5)])
def test_only_an_overflow_of_the_gradient_lowers_the_loss_scale(cause, change, monkeypatch):
    step = Trainer.step

    def spoiled(trainer, number):
        with monkeypatch.context() as patch:
            if number == 3 and cause == "tangent":
                patch.setattr(scm.objectives.continuous, "norms", lambda g: g.flatten(1).norm(dim=1) * math.inf)
            hook = trainer.objective.net.head.weight.register_hook(
                lambda g: g * math.inf if number == 3 and cause == "overflow" else g
            )
            step(trainer, number)
            hook.remove()

    monkeypatch.setattr(Trainer, "step", spoiled)
    run = scm.train("toy", {k: v for k, v in TOY.items() if "pretrain" not in k}, init_from=None, precision="fp16")
    logged = lines(run / "metrics.jsonl")
    assert logged[3]["loss_scale"] == change * logged[2]["loss_scale"] < logged[4]["loss_scale"]
    assert logged[-1]["skipped"] == 1 and logged[-1]["grad_norm"] > 0


def test_a_micro_batch_draws_little_beyond_its_own_noise(monkeypatch):
    like, drawn, randn = torch.empty(1, 3, 64, 64), [], torch.randn
    whole = Draws(0, 5, 500).normal("z", like)
    assert len(whole[:, 0, 0, :8].unique(dim=0)) == 500 and float(whole.std()) == pytest.approx(1, abs=0.002)
    monkeypatch.setattr(torch, "randn", lambda n, *shape, **more: drawn.append(n) or randn(n, *shape, **more))
    for rows in slice(0, 10), slice(37, 90), slice(490, 500):
        drawn.clear()
        assert torch.equal(Draws(0, 5, 500, rows).normal("z", like), whole[rows]) and sum(drawn) < 130


def test_running_out_of_memory_names_a_micro_batch(refused, monkeypatch):
    monkeypatch.setattr(Trainer, "_accumulate", lambda *_: torch.empty(2**50))
    assert "micro_batch=6" in refused("train", "toy", *words(TOY | {"pretrain.batch": 12}))


def test_edm2_keeps_its_weights_at_unit_length():
    run = scm.train("demo", TINY | {"net.name": "edm2", "net.checkpointing": True})
    weight = last_checkpoint(run)["weights/net.middle.0.conv0.weight"]
    torch.testing.assert_close(weight.square().mean((1, 2, 3)), torch.ones(12), atol=1e-3, rtol=0)


def test_a_diffusers_class_trains_as_the_users_own_network(ok):
    blocks = {"net.down_block_types": ["DownBlock2D"], "net.up_block_types": ["UpBlock2D"], "net.layers_per_block": 1}
    own = {"net.name": "diffusers:UNet2DModel", "net.block_out_channels": [8], "net.norm_num_groups": 2} | blocks
    ok("train", "demo", *words({key: value for key, value in TINY.items() if not key.startswith("net.")} | own))
    assert scm.load("runs/demo", trust_code=True).sample(2).shape == (2, 3, 8, 8) and Path("runs/demo/best").exists()


def test_a_handful_of_images_trains_with_no_scores():
    np.save("few.npy", np.zeros((3, 8, 8, 3), np.uint8))
    run = scm.train("demo", TINY | {"data.source": "few.npy"})
    assert scm.load(run).sample(2).isfinite().all() and not lines(run / "scores.jsonl")


def test_a_loaded_network_trains_in_the_users_loop(tiny_run):
    model = scm.load(tiny_run, "cpu")
    scm.ConsistencyLoss(model.net)(torch.randn(4, 3, 8, 8)).loss.backward()
    assert model.net.stem.weight.grad.any() and not model.denoise(torch.randn(1, 3, 8, 8), 1.0).requires_grad
