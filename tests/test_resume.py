import errno
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import OBJECTIVES, ROOT, TINY, TOY, VARIANTS, finish, lines, objective, same_state, start, words

import scm
from scm.errors import Interrupted
from scm.training.folder import RunFolder
from scm.training.step import Trainer

DROPOUT = TINY | {"net.dropout": 0.2, "data.flip": True, "data.labels": True, "eval.every": 0, "preview_every": 0}
FIXTURES = ROOT / "tests/fixtures"


def stop_at(monkeypatch, number, which=signal.SIGTERM):
    step = Trainer.step

    def signalled(trainer, now):
        if now == number - 1 and "teacher" not in trainer.config.out:
            os.kill(os.getpid(), which)
        step(trainer, now)

    monkeypatch.setattr(Trainer, "step", signalled)


def steps_logged(run):
    return [line["step"] for line in lines(Path(run) / "metrics.jsonl")]


@pytest.mark.parametrize("name", [*OBJECTIVES, *VARIANTS])
@pytest.mark.cpu
def test_a_signal_saves_and_the_resume_is_exact(name, monkeypatch, tiny_run):
    settings = {key: value for key, value in DROPOUT.items() if "pretrain" not in key and key != "data.labels"}
    settings |= objective(name) | {"init_from": tiny_run / "teacher"}
    scm.train("demo", settings, out="whole")
    stop_at(monkeypatch, 3)
    with pytest.raises(Interrupted, match="Saved step 3"):
        scm.train("demo", settings, out="broken")
    scm.train("demo", settings, out="broken")
    assert same_state("whole", "broken") and steps_logged("broken") == [1, 2, 3, 4, 5, 6]


def test_ctrl_c_saves_and_exits_with_130(cli, monkeypatch):
    stop_at(monkeypatch, 3, signal.SIGINT)
    result = cli("train", "toy", *words(TOY))
    assert result.code == 130 and "Saved step 3" in result.err


def half_saved():
    return any(Path("killed/checkpoints").glob(".*"))


def halt_while_saving(process):
    while process.poll() is None:
        if half_saved():
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            if half_saved():
                return
            process.send_signal(signal.SIGCONT)


def kill_and_resume(kills, steps):
    settings = DROPOUT | {"steps": steps, "checkpoint_every": 1}
    scm.train("demo", settings | {"checkpoint_every": 0}, out="whole")
    command, chance, torn = (ROOT / "train.py", *words(settings), "out=killed"), random.Random(0), 0
    for kill in range(kills):
        process = start(*command)
        assert "killed" in process.stdout.readline()  # the line with which training starts
        time.sleep(chance.uniform(0, 0.25))
        if kill % 2:
            halt_while_saving(process)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        torn += half_saved()
    finish(start(*command))
    assert same_state("whole", "killed") and steps_logged("killed") == list(range(1, steps + 1))
    assert not list(Path("killed").rglob(".partial*"))
    assert torn >= kills // 2


@pytest.mark.cpu
def test_kills_lose_nothing():
    kill_and_resume(2, 60)


@pytest.mark.slow
@pytest.mark.cpu
def test_fifty_kills_lose_nothing():
    kill_and_resume(50, 900)


@pytest.mark.parametrize("damage", [lambda data: data[:-100], lambda data: data[:-9] + b"\xff" + data[-8:]])
def test_a_damaged_checkpoint_leaves_the_one_before(ok, damage):
    command = "train", "toy", *words(TOY), "checkpoint_every=3"
    ok(*command)
    shutil.copytree("runs/toy", "whole")
    newest = Path("runs/toy/checkpoints/step-000000008.safetensors")
    newest.write_bytes(damage(newest.read_bytes()))
    assert "is damaged" in ok(*command).err
    assert same_state("whole", "runs/toy") and steps_logged("runs/toy") == list(range(1, 9))


def test_a_full_disk_leaves_the_checkpoint_before(ok, refused, monkeypatch):
    command, save = ("train", "toy", *words(TOY), "checkpoint_every=3"), safetensors.torch.save_file

    def full(tensors, path, *more):
        if "step-000000006" in str(path):
            Path(path).write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(tensors, path, *more)

    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", full)
        line = refused(*command)
    assert "No space left" in line and "step-000000003.safetensors, is kept" in line
    ok(*command)
    ok(*command, "out=whole")
    assert same_state("whole", "runs/toy")


@pytest.mark.parametrize("source", ["toy", "runs/toy"])
def test_more_steps_take_the_schedule_of_the_longer_run(source):
    settings = {key: value for key, value in TOY.items() if key != "preview_every"}
    trial = scm.train("toy", settings | {"steps": 4})
    scm.train(source, settings | {"steps": 100} if source == "toy" else {"steps": 100})
    whole = scm.train("toy", settings | {"steps": 100}, out="whole")
    assert RunFolder(trial).settings() == RunFolder(whole).settings() | {"out": "runs/toy"}
    ours, theirs = ([line["lr"] for line in lines(run / "metrics.jsonl")] for run in (trial, whole))
    assert ours[4:] == theirs[4:] and RunFolder(trial).settings()["objective.warmup"] == 10
    assert sorted(path.name for path in (trial / "samples").iterdir()) == ["0000004.png", "0000100.png"]


def test_other_data_under_the_same_name_is_refused(ok, refused):
    np.save("points.npy", np.random.default_rng(0).normal(size=(50, 2)))
    ok("train", "toy", *words(TOY), "data.source=points.npy")
    np.save("points.npy", np.random.default_rng(1).normal(size=(50, 2)))
    assert "content of the data" in refused("train", "toy", *words(TOY | {"steps": 9}), "data.source=points.npy")


def test_two_runs_cannot_share_a_folder(refused):
    with RunFolder("runs/toy").locked():
        assert "another process is training" in refused("train", "toy", *words(TOY))


@pytest.mark.parametrize("name", ["unet", "edm2", "mlp"])
def test_stored_models_give_the_same_samples(name):
    stored = FIXTURES / "format-1" / name
    samples = scm.load(stored).sample(4, seed=0)
    torch.testing.assert_close(samples, torch.from_numpy(np.load(stored / "samples.npy")), atol=1e-4, rtol=0)


@pytest.mark.cpu
def test_a_stored_checkpoint_resumes():
    shutil.copytree(FIXTURES / "format-1/run", "run")
    samples = scm.load(scm.train("run/config.yaml", out="run", steps=12)).sample(4, seed=0)
    torch.testing.assert_close(samples, torch.from_numpy(np.load("run/samples.npy")), atol=1e-4, rtol=0)
