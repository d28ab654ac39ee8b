"""The optimiser and the averages against PyTorch's own, and runs with frozen weights."""

import copy
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import GENTLE, PAPER, ROOT, TOY, error, flat, last_checkpoint, lines, make_net, same_state
from safetensors.torch import load_file
from test_resume import stop_at
from torch import nn

import scm
from scm.errors import Interrupted
from scm.optimizing.averages import Average, EMASettings, twin
from scm.optimizing.optimizer import Optimizer
from scm.optimizing.schedule import OptimizerSettings
from scm.runtime import processes
from scm.training.planning.plan import make_plan
from scm.training.step import Trainer


@pytest.mark.parametrize("name, weight_decay", [("adam", 0), ("adam", 2), ("radam", 0), ("muon", 0), ("muon", 2)])
@pytest.mark.parametrize("clip", [None, 20])
@pytest.mark.cpu
def test_optimisers_match_pytorchs(name, weight_decay, clip):
    ours = nn.Sequential(nn.Linear(16, 24, bias=False), nn.Linear(24, 16, bias=False))
    theirs, start = copy.deepcopy(ours), flat(ours.parameters())
    settings = OptimizerSettings(name=name, warmup=0, decay="none", weight_decay=weight_decay, clip=clip)
    optimizer = Optimizer(ours, settings)
    options = {"adjust_lr_fn": "match_rms_adamw"} if name == "muon" else {"betas": (0.9, 0.99)}
    reference = {"adam": torch.optim.AdamW, "radam": torch.optim.RAdam, "muon": torch.optim.Muon}[name]
    reference = reference(theirs.parameters(), lr=0.01, weight_decay=weight_decay, **options)
    for step in range(20):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = torch.randn_like(a) * (0.3 + step % 3)
            b.grad = a.grad.clone()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), clip or math.inf)
        reference.param_groups[0]["lr"] = 0.0 if name == "radam" and step < 5 else 0.01
        reference.step()
        assert float(optimizer.measure_and_clip()) == pytest.approx(float(norm), rel=1e-5)
        optimizer.step({"": torch.tensor(0.01 * settings.rate(step, 20))}, torch.zeros(()))
    assert error(flat(ours.parameters()) - start, flat(theirs.parameters()) - start) < (
        0.03 if name == "muon" else 1e-4
    )


def test_biases_and_gains_do_not_decay():
    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    before = copy.deepcopy(net.state_dict())
    Optimizer(net, OptimizerSettings(weight_decay=0.5)).step({"": torch.tensor(1.0)}, torch.zeros(()))
    torch.testing.assert_close(net.state_dict(), before | {"0.weight": before["0.weight"] / 2})


def test_a_run_follows_pytorchs_cosine():
    run = scm.train("toy", TOY | {"optimizer.decay": "cosine", "optimizer.decay_from": 0, "optimizer.warmup": 0})
    reference = torch.optim.SGD([torch.zeros(1)], lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, TOY["steps"])
    for line in lines(run / "metrics.jsonl"):
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0])
        reference.step(), schedule.step()


def test_a_run_clips_its_gradient():
    """After one step, Adam's mean is a tenth of the gradient."""
    run = scm.train("toy", TOY | GENTLE | {"steps": 1, "optimizer.clip": 1e-3})
    mean = flat(x for name, x in last_checkpoint(run).items() if name.startswith("mean/"))
    assert mean.norm() == pytest.approx(1e-4, rel=1e-3) and lines(run / "metrics.jsonl")[0]["grad_norm"] > 2e-3


def test_a_run_of_the_release_cannot_take_up_a_new_key(refused):
    shutil.copytree(ROOT / "tests/fixtures/format-1/run", "run")
    assert "optimizer.weight_decay: 0.0 -> 0.1" in refused("train", "run", "steps=12", "optimizer.weight_decay=0.1")


def test_an_average_matches_pytorchs():
    net = nn.Linear(3, 3)
    kept = twin(net)
    average = Average(kept, net)
    reference = torch.optim.swa_utils.AveragedModel(net, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
    reference.update_parameters(net)
    for _ in range(10):
        nn.init.normal_(net.weight)
        average.update(torch.tensor(0.1))
        reference.update_parameters(net)
    assert error(flat(kept.parameters()), flat(reference.parameters())) < 1e-6


def test_the_ema_has_its_stated_width():
    decays = torch.tensor([EMASettings(sigma_rel=0.05).decay(done, 1) for done in range(1, 5001)], dtype=torch.float64)
    weights = (1 - decays) * torch.cat([decays[1:].flip(0).cumprod(0).flip(0), torch.ones(1)])
    place = torch.arange(5000).double() / 5000
    assert float((weights @ (place - weights @ place) ** 2).sqrt()) == pytest.approx(0.05, rel=0.01)
    assert EMASettings("half_life", half_life=6400).decay(10**6, 64) ** 100 == pytest.approx(0.5)


@pytest.mark.cpu
def test_a_bad_step_is_skipped_where_adam_ignores_its_flag(monkeypatch):
    """As on Apple's GPUs."""
    adam = scm.optimizing.optimizer.adam
    monkeypatch.setattr(scm.optimizing.optimizer, "adam", lambda *args, found_inf=None, **more: adam(*args, **more))
    optimizer = Optimizer(nn.Linear(2, 2), OptimizerSettings())
    before = flat(optimizer.weights)
    for gradient in optimizer.gradients:
        gradient.fill_(math.nan)
    optimizer.step({"": torch.tensor(0.1)}, torch.ones(()))
    assert torch.equal(flat(optimizer.weights), before) and not flat(optimizer.state().values()).any()


@pytest.mark.parametrize("name", ["diffusion", "sct", "scd", "ct", "cd", "ict", "ect", "vsd"])
@pytest.mark.cpu
def test_twenty_steps_give_the_stored_weights(name):
    settings = {"steps": 20, "batch": 8, "pretrain.steps": 20, "pretrain.batch": 8, "net.width": 8, "net.blocks": 1}
    settings |= {"objective.name": name, "data.labels": True, "data.holdout": 0, "eval.every": 0, "preview_every": 0}
    losses = {"sct": PAPER | {"objective.c": 10, "objective.weighting": False, "objective.references": 0}}
    losses |= dict.fromkeys(("scd", "vsd"), PAPER) | {"ct": {"objective.references": 0}}
    found = last_checkpoint(scm.train("toy", settings | GENTLE | losses.get(name, {})))
    expected = load_file(ROOT / f"tests/fixtures/twenty-steps/{name}.safetensors")
    torch.testing.assert_close({key: found[key] for key in expected}, expected, atol=1e-5, rtol=0)


class Adapted(nn.Module):
    """A LoRA on a frozen network. With `drifts`, it moves one frozen weight by itself."""

    def __init__(self, drifts=False):
        super().__init__()
        config = peft.LoraConfig(r=2, target_modules=["hidden", "stem", "head"])
        self.inner = peft.inject_adapter_in_model(config, make_net((2,), name="mlp", width=16))
        self.drifts = drifts

    def forward(self, x, t):
        if self.drifts and self.training:
            self.inner.head.base_layer.bias.data += 0.01
        return self.inner(x, t)


ADAPTED = {key: value for key, value in TOY.items() if key != "net.width"} | {"net.name": "test_optimizing:Adapted"}


@pytest.mark.parametrize("name", ["sct", "ct", "vsd"])
@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.cpu
def test_frozen_weights_are_neither_copied_nor_checkpointed(name, optimizer, monkeypatch):
    settings = ADAPTED | {"objective.name": name, "optimizer.name": optimizer, "pretrain.seed": 7}
    whole = scm.train("toy", settings, out="whole")
    stop_at(monkeypatch, 3)
    with pytest.raises(Interrupted):
        scm.train("toy", settings, out="broken")
    assert same_state(whole, scm.train("broken"))
    assert all("lora_" in key for key in last_checkpoint(whole) if key.endswith(".weight") and ".inner." in key)
    student, teacher = (scm.load(run, trust_code=True).net.state_dict() for run in (whole, whole / "teacher"))
    assert all(torch.equal(x, teacher[key]) != ("lora_" in key) for key, x in student.items())

    plan = make_plan("toy", settings | {"out": "unused"}, torch.device("cpu"))
    plan.models["teacher"] = scm.load(whole / "teacher", trust_code=True)
    trainer = Trainer(plan, processes.accelerator())
    copies = [p for net in (trainer.objective, trainer.averaged.net) for p in net.named_parameters()]
    assert len({p.data_ptr() for key, p in copies if key.endswith("stem.base_layer.weight")}) == 1


@pytest.mark.cpu
def test_frozen_weights_come_back_from_the_first_stage_or_are_named_as_lost(ok, refused):
    run = scm.train("toy", ADAPTED | {"pretrain.seed": 7})
    saved = (run / "model/model.safetensors").read_bytes()
    shutil.rmtree(run / "model")
    ok("train", run)
    assert (run / "model/model.safetensors").read_bytes() == saved
    shutil.rmtree(run / "model"), shutil.rmtree(run / "teacher")
    assert "frozen weights" in refused("train", run, "steps=9") and not Path(run, "model").exists()


def test_a_frozen_weight_that_moves_is_checkpointed():
    state = last_checkpoint(scm.train("toy", ADAPTED | {"net.drifts": True}))
    assert [key for key in state if "base_layer" in key] == ["weights/net.inner.head.base_layer.bias"]
