"""Runs whose state is spread over processes, against the same runs in one."""

import json
import random
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pipelines
import psutil
import pytest
import torch
from helpers import ROOT, TINY, error, finish, flat, free_port, lines, torchrun, words
from safetensors.torch import load_file

import scm
from scm.data import synthetic
from scm.training import checkpoints
from scm.training.planning import resolving
from scm.training.planning.plan import dry_plan

pytestmark = [] if torch.cuda.device_count() > 1 else pytest.mark.cpu
CPU = torch.device("cpu")
SMALL = {key: value for key, value in TINY.items() if "multipliers" not in key}
SMALL |= {"net.width": 16, "batch": 12, "optimizer.eps": 1e-3, "pretrain.optimizer.eps": 1e-3, "eval.n": 21}
SMALL |= {"optimizer.name": "adam", "pretrain.optimizer.name": "adam", "micro_batch": 4}


def run_by(count, *runs):
    script = ROOT / "tests/sharded_runs.py", json.dumps(runs)
    return finish(torchrun(f"--nproc_per_node={count}", f"--master_port={free_port()}", *script))


def weights(folder):
    return flat(x for _, x in sorted(load_file(Path(folder, "model.safetensors")).items()))


def assert_alike(sharded, alone, tolerance=1e-4):
    assert error(weights(f"{sharded}/model"), weights(f"{alone}/model")) < tolerance
    ours, theirs = (lines(f"{run}/metrics.jsonl") for run in (sharded, alone))
    for key in "loss", "grad_norm", *({"fd_2"} & theirs[-1].keys()):
        assert ours[-1][key] == pytest.approx(theirs[-1][key], rel=100 * tolerance), key


def assert_divided(run):
    assert all(0.4 < float(Path(f"{run}-held-{rank}").read_text()) < 0.6 for rank in (0, 1))


def test_a_sharded_run_is_the_run_of_one_process_and_resumes_either_way():
    """With a warm-up, a student's first gradient would be only rounding, which Adam magnifies."""
    keys = SMALL | {"objective.name": "scd", "objective.warmup": 0, "checkpoint_every": 3}
    scm.train("demo", keys, out="alone")
    shutil.copytree("alone", "grown")
    max(Path("grown/checkpoints").iterdir()).unlink()
    said = run_by(2, ("demo", keys | {"shard": True, "out": "two"}), ("./grown", {"shard": True}))
    assert "sharded, steps 1 to 6" in said and "sharded, steps 4 to 6" in said
    assert_divided("two")
    assert_alike("two", "alone")
    assert_alike("grown", "alone")
    assert error(weights("two/best"), weights("alone/best")) < 1e-4

    damaged = max(max(Path("two/checkpoints").iterdir()).glob("*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x7f")
    assert checkpoints.load(Path("two/checkpoints")).step == 3
    scm.train("./two")
    assert_alike("two", "alone")
    assert [path.suffix for path in checkpoints.newest_first(Path("two/checkpoints"))] == [".safetensors", ".shards"]


@pytest.mark.slow
def test_each_network_shards_and_three_processes_resume_what_two_began():
    long = {"steps": 104, "lr": 1e-4, "eval.every": 0, "checkpoint_every": 100}  # so that it keeps snapshots
    cases = {
        "dit": SMALL | {"net.name": "dit", "net.checkpointing": True, "data.labels": True},
        "edm2": SMALL | {"net.name": "edm2", "net.conditioning": "adagn", "optimizer.name": "muon"},
        "compiled": SMALL | {"net.name": "dit", "compile": True},
        "long": SMALL | long,
    }
    run_by(2, *[("demo", keys | {"shard": True, "out": name}) for name, keys in cases.items()])
    shutil.rmtree(max(Path("long/checkpoints").iterdir()))
    assert "3 x" in run_by(3, ("./long", {}))
    for name, keys in cases.items():
        scm.train("demo", keys | {"compile": False}, out=f"{name}-alone")
        assert_alike(name, f"{name}-alone", 1e-3)
    ours, theirs = (load_file(max(Path(run, "snapshots").iterdir())) for run in ("long", "long-alone"))
    assert error(flat(ours.values()), flat(theirs[name] for name in ours)) < 2e-3


@pytest.mark.slow
def test_a_pipeline_shards_whole_or_as_a_lora():
    keys = {"data.source": "shapes", "steps": 4, "batch": 4, "lr": 1e-3, "optimizer.eps": 1e-3, "precision": "fp32"}
    keys |= {"eval.every": 0, "log_every": 1, "net.checkpointing": True}
    cases = {
        "whole": keys | {"init_from": str(pipelines.saved("sd3", Path("sd3"))), "net.tokens": 8},
        "lora": keys | {"init_from": str(pipelines.saved("sd", Path("sd"))), "lora.rank": 2},
    }
    run_by(2, *[("distill", keys | {"shard": True, "out": name}) for name, keys in cases.items()])
    for name, keys in cases.items():
        scm.train("distill", keys, out=f"{name}-alone")
        assert_divided(name)
        assert_alike(name, f"{name}-alone")


@pytest.mark.slow
@pytest.mark.parametrize("family", pipelines.TINY)
def test_every_pipeline_family_matches_a_single_process_when_sharded(family):
    images, labels, captions = synthetic.shapes(12, pipelines.SIDE, 0)
    values = np.random.default_rng(0).normal(size=(12, 4, 2, 4, 4)).astype("f4") if family == "wan" else images
    np.savez("data.npz", x=values, labels=labels, captions=captions)
    settings = {"data.source": "data.npz", "init_from": str(pipelines.saved(family, Path("base"))), "steps": 2}
    settings |= {"batch": 4, "lr": 1e-3, "optimizer.eps": 1e-3, "precision": "fp32", "objective.warmup": 0}
    settings |= {"eval.every": 0, "preview_every": 0, "log_every": 1}
    settings |= {"net.tokens": 8} if family in ("sana", "sd3", "flux", "wan") else {}
    settings |= {"sana": {"data.size": 32}, "flux": {"data.size": 16}}.get(family, {})
    cases = {"full": settings, "lora": settings | {"lora.rank": 2, "net.checkpointing": True}}
    run_by(2, *[("distill", case | {"shard": True, "out": name}) for name, case in cases.items()])
    for name, case in cases.items():
        scm.train("distill", case, out=f"{name}-alone")
        assert_divided(name)
        assert_alike(name, f"{name}-alone")


@pytest.mark.slow
@pytest.mark.cpu
def test_twenty_kills_lose_nothing():
    keys = {key: value for key, value in SMALL.items() if "pretrain" not in key}
    keys |= {"init_from": None, "steps": 150, "shard": True, "eval.every": 0, "preview_every": 0}
    run_by(2, ("demo", keys | {"out": "whole"}))
    keys |= {"checkpoint_every": 1, "out": "killed"}
    chance, torn = random.Random(0), 0
    for _ in range(20):
        launcher = torchrun("--nproc_per_node=2", f"--master_port={free_port()}", ROOT / "train.py", *words(keys))
        assert any("killed" in line for line in launcher.stdout)  # the line with which training starts
        time.sleep(chance.uniform(1, 2.5))
        workers = psutil.Process(launcher.pid).children()
        for worker in chance.sample(workers, chance.choice([1, 2])):
            worker.send_signal(signal.SIGKILL)
        launcher.communicate()
        assert launcher.returncode
        torn += any(Path("killed/checkpoints").glob(".*"))
    assert checkpoints.newest_first(Path("killed/checkpoints")) and torn
    run_by(2, ("demo", keys))
    assert torch.equal(weights("killed/model"), weights("whole/model"))
    assert [line["step"] for line in lines("killed/metrics.jsonl")] == list(range(1, 151))
    assert not list(Path("killed").rglob(".partial*"))


def test_auto_shards_a_state_that_does_not_fit_and_what_cannot_be_sharded_is_refused(monkeypatch, refused):
    assert "shard has no effect with one process" in refused("train", "demo", "shard=true")
    assert "vsd cannot be sharded" in refused("train", "demo", "shard=true", "objective.name=vsd", "--dry-run")
    plan = dry_plan("demo-diffusion", {"net.blocks": 16}, CPU)
    monkeypatch.setattr("scm.runtime.processes.count", lambda: 8)
    monkeypatch.setattr("scm.runtime.processes.gather", lambda value: [value])
    for room, shards in (2, False), (1, True):
        monkeypatch.setattr(resolving, "usable_memory", lambda _, room=room: room * plan.cost.memory(1))
        config, cost = resolving.measured(replace(plan.config, shard="auto"), plan.info, CPU, torch.device("meta"))
        assert config.shard == shards == (cost.fixed_bytes < plan.cost.fixed_bytes / 2)
    with pytest.raises(scm.UserError, match="share evenly"):
        resolving.measured(replace(plan.config, shard=True, batch=12), plan.info, CPU, torch.device("meta"))


@pytest.mark.slow
def test_a_dry_run_tells_the_memory_of_14_billion_weights_on_each_card(ok):
    large = {"net.width": 5120, "net.blocks": 30, "net.head_width": 128, "net.checkpointing": True, "precision": "bf16"}
    cost = dry_plan("imagenet256-meanflow", large, CPU).cost
    assert cost.parameters == pytest.approx(14e9, rel=0.03)
    state = 6 * 4 * cost.parameters  # each weight, its gradient, Adam's two and two averages
    assert state / 8 < cost.sharded(8).memory(1) < 80e9 and state / 64 < cost.sharded(64).memory(1) < 24e9
    assert "GiB on each of 64" in ok("train", "imagenet256-meanflow", *words(large), "--dry-run").out
