"""`python -m benchmarks quality`, at a small part of its size."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from benchmarks.quality import command, data, judges, runs
from scm.training import loop

pytestmark = pytest.mark.cpu


@pytest.fixture
def letters(monkeypatch):
    monkeypatch.setattr(judges, "CLASSIFIER_STEPS", 10)
    monkeypatch.setattr(judges, "WIDTHS", (8, 8, 8, 8))
    for module in (judges, runs):
        monkeypatch.setattr(module, "SAMPLES", 64)
    np.savez("letters.npz", **data.letters(256))
    return "letters.npz"


def test_a_judge_gives_the_frechet_distance_to_the_images_that_were_not_set_aside(letters):
    judge = judges.Judges(letters, Path("classifier.safetensors"))
    images = torch.from_numpy(np.load(letters)["images"]).permute(0, 3, 1, 2) / 127.5 - 1
    others = images[~(images[:, None] == judge.real).flatten(2).all(2).any(1)]
    grainy = (judge.real + 0.3 * torch.randn_like(judge.real)).clamp(-1, 1)
    a, b = (judge.scorers["classifier"].extract(x)[0].double().numpy() for x in (grainy, others))
    A, B = np.cov(a.T), np.cov(b.T)
    expected = (
        np.square(a.mean(0) - b.mean(0)).sum() + np.trace(A + B) - 2 * np.sqrt(abs(np.linalg.eigvals(A @ B))).sum()
    )
    assert len(others) == 192 and judge.distances(grainy)["classifier"] == pytest.approx(expected, rel=1e-3)
    assert judge.distances(grainy)["random"] > 2 * judge.distances(judge.real)["random"]


def test_a_slower_row_gets_fewer_steps_and_nothing_runs_twice(letters, monkeypatch, capsys):
    net = {"width": 16, "multipliers": [1]}
    base = {"init_from": None, "steps": 4, "batch": 2, "net": net, "objective": {"name": "sct"}}
    Path("rows.yaml").write_text(yaml.safe_dump({"base": base, "slow": base | {"batch": 4}}))
    monkeypatch.setattr(runs, "ROWS", Path("rows.yaml"))
    monkeypatch.setattr(runs, "race", lambda *_, **__: [{"ratio": 1}, {"ratio": 2}])

    def printed(*options):
        command.main(["--held-out", "--seeds", "0", "--home", ".", *options])
        return capsys.readouterr().out

    def steps(text):
        folders = {row["row"]: row.get("run") for row in map(json.loads, text.split("\n|")[0].splitlines())}
        return [yaml.safe_load(Path(folders[row], "config.yaml").read_text())["steps"] for row in ("base", "slow")]

    first = printed()
    assert steps(first) == [4, 2] and "| slow | 2 |" in first
    assert steps(printed("--same-steps")) == [4, 4]
    monkeypatch.delattr(loop, "train")
    assert printed() == first


def test_the_table_has_geometric_means_and_the_worst_seed():
    scores = {"a": [1, 2, 4], "b": [8, 8, 8]}
    found = [
        {"row": "r", "steps": 2, "data": name, "classifier": value, "random": value**2}
        for name, values in scores.items()
        for value in values
    ]
    assert runs.table(found).splitlines()[-1] == "| r | 2 | 2 / 4 | 8 / 64 | 4 / 16 | 2.00 / 4.00 |"
