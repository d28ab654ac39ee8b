"""Post-hoc averages, against averages that were kept all along."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import TOY, error, flat, same_state
from test_resume import stop_at

import scm
from scm.errors import Interrupted
from scm.evaluation.tuning import averaged
from scm.models.snapshots import Snapshots
from scm.optimizing.profiles import Profile

ALONE = {key: value for key, value in TOY.items() if "pretrain" not in key} | {"net.blocks": 1, "log_every": 0}


def weights(model):
    return flat(scm.load(model, "cpu").net.parameters())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its average is so wide that a narrower one is better."""
    settings = ALONE | {"steps": 250, "batch": 64, "ema.sigma_rel": 0.25, "optimizer.decay_from": 0.5}
    return scm.train("toy-diffusion", settings, out=tmp_path_factory.mktemp("snapshots") / "run")


@pytest.mark.cpu
def test_snapshots_give_an_average_that_was_never_kept(run):
    kept = scm.train(run / "config.yaml", {"ema.sigma_rel": 0.17, "ema.snapshots": 0}, out="kept")
    found = flat(averaged(scm.load(run), Snapshots(run), 0.17).net.parameters())
    assert error(found - weights(run), weights(kept) - weights(run)) < 0.05
    assert len(Snapshots(run).files()) == 16 and not (kept / "snapshots").exists()


def test_tune_stores_a_better_average_beside_the_model(run, ok):
    shutil.copytree(run, "run")
    assert "Stored as run/tuned" in ok("tune", "run", "--steps", 4, "--n", 256).out
    assert torch.equal(weights("run"), weights(run)) and not torch.equal(weights("run/tuned"), weights(run))
    assert "averaged to a width of" in Path("run/tuned/README.md").read_text()
    assert "Stored as run/tuned-128" in ok("tune", "run@128", "--steps", 4, "--n", 256).out
    assert error(weights("run/tuned-128"), weights("run@128")) < error(weights("run/tuned"), weights("run@128"))
    assert torch.equal(weights("run"), weights(run))


def test_a_snapshot_is_the_model_of_a_run_that_stopped_there(run, ok, refused, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        stop_at(patch, 32)
        scm.train(run / "config.yaml", out="stopped")
    assert scm.load("stopped@32") and error(weights(f"{run}@32"), weights("stopped")) < 1e-3
    assert error(weights(f"{run}@48"), weights("stopped")) > 1e-2
    assert torch.equal(weights(f"{run}@250"), weights(run))
    ok("sample", f"{run}@32", "--n", 3, "--out", "three.npz")
    student = scm.train("toy", ALONE | {"init_from": f"{run}@32", "steps": 1, "lr": 1e-9})
    (score,) = json.loads(ok("eval", student, "--n", 16, "--steps", 1, "--json").out)
    assert score["teacher"]["fd"] == scm.evaluate(scm.load(f"{run}@32"), n=16)[0]["fd"]
    assert "of step 33, but these: 16, 32, 48" in refused("sample", f"{run}@33")
    assert "no run's folder" in refused("sample", f"{run}/model@32")


@pytest.mark.cpu
def test_a_resume_keeps_the_same_snapshots(monkeypatch):
    settings = ALONE | {"steps": 100, "ema.snapshots": 4}
    scm.train("toy-diffusion", settings, out="whole")
    stop_at(monkeypatch, 45)
    with pytest.raises(Interrupted):
        scm.train("toy-diffusion", settings, out="broken")
    scm.train("broken")
    whole, broken = (Snapshots(Path(name)) for name in ("whole", "broken"))
    assert same_state("whole", "broken") and list(broken.files()) == [32, 64, 96, 100]
    assert torch.equal(flat(whole.average(0.1).values()), flat(broken.average(0.1).values()))


def test_a_run_that_kept_none_can_go_on_with_them():
    run = scm.train("toy-diffusion", ALONE | {"steps": 96})
    assert list(Snapshots(scm.train(run, steps=104)).files()) == [104]


@pytest.mark.parametrize("free, kept", [(300_000, 3), (90_000, 0)])
def test_they_keep_within_their_share_of_the_disk(free, kept, monkeypatch):
    snapshots = Snapshots(Path())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    for step in range(1, 9):
        snapshots.add(step, {Profile(step, 1.0): {"weight": torch.ones(1000)}}, most=16)
    assert len(snapshots.files()) == kept and (not kept or 8 in snapshots.files())
