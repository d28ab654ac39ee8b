"""Copies, conditions and verdicts, on models whose faults are known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import SD, GaussianConsistency
from scipy.spatial import KDTree
from torch import nn
from torch.nn import functional

import scm
from scm import trigflow
from scm.data import holdout, sources, synthetic
from scm.data.dataset import Dataset, DataSettings
from scm.data.form import Form
from scm.evaluation import neighbours, verdicts
from scm.models.info import Info
from scm.models.model import Model

CPU = torch.device("cpu")
SIDE = 12
PIXELS, LABELS, _ = synthetic.shapes(1500, SIDE, 0)
SEEN = torch.from_numpy(PIXELS) / 127.5 - 1
NEW, NEW_LABELS, _ = synthetic.shapes(1000, SIDE, 1)
NEW = torch.from_numpy(NEW) / 127.5 - 1


class Drawing(nn.Module):
    """Its sample is `draw(a number that the noise gives, cond)`, with some grain."""

    def __init__(self, draw, grain):
        super().__init__()
        self.draw, self.grain = draw, grain

    def forward(self, x, t, cond=None):
        cos, sin = trigflow.cos_sin(t, x)
        f = self.draw((x.flatten(1)[:, 0].abs() * 1e5).long(), cond) + self.grain * x
        return (cos * SD * x - f) / (SD * sin)


def scored(draw, count=1500, grain=0.0, labels=False, cond=None, **options):
    if isinstance(pictures := draw, torch.Tensor):

        def draw(number, _):
            return pictures[number % len(pictures)]

    np.savez("data.npz", x=PIXELS[:count], labels=LABELS[:count], **{} if cond is None else {"cond": cond})
    data = sources.load(DataSettings("data.npz", labels=labels))
    form = replace(data.form, cond=None if cond is None else Form(cond.shape[1:], 1.0))
    info = Info("consistency", form, steps=1, held_out=holdout.pick(data)[0], sample_digest=data.digest)
    (score,) = scm.evaluate(Model(Drawing(draw, grain), info), "data.npz", n=200, features="random", **options)
    return score, " ".join(finding.text for finding in verdicts.findings(score))


@pytest.mark.parametrize("count", [20, 1500])
def test_copies_are_found_and_new_pictures_are_not(count):
    for pictures in SEEN[:count], SEEN[:count].flip(-1):
        score, words = scored(pictures, count, grain=0.01)
        assert score["copies"] > 0.9 and words.startswith("This model copies")
    score, words = scored(NEW, count)
    assert score["copies"] < 0.2 and "copies" not in words and "bad" not in words


def test_the_share_of_copies_is_measured():
    score, _ = scored(torch.cat([SEEN[:400], NEW[:600]]))
    assert score["copies"] == pytest.approx(0.4 + 0.6 * neighbours.BY_CHANCE, abs=0.1)


def test_repeats_in_the_data_hide_no_copy():
    np.save("repeated.npy", np.concatenate([PIXELS[:20], PIXELS[:20, ..., ::-1]]).repeat(30, 0))
    model = Model(Drawing(lambda number, _: SEEN[number % 20], 0.01), Info("consistency", Form((3, SIDE, SIDE))))
    assert scm.evaluate(model, "repeated.npy", steps=[1], n=64, features="random")[0]["copies"] > 0.9


@pytest.mark.parametrize(
    "pictures, grain, fault",
    [
        (NEW[:1], 0.0, "collapsed"),
        (torch.zeros_like(NEW), 0.0, "collapsed"),
        (NEW, 0.3, "far from the data"),
        (functional.avg_pool2d(NEW, 5, 1, 2, count_include_pad=False), 0.0, "bad"),
        (NEW * np.nan, 0.0, "not finite"),
    ],
)
def test_a_bad_model_is_called_bad_and_no_copier(pictures, grain, fault):
    _, words = scored(pictures, grain=grain)
    assert words.startswith("This model is bad") and fault in words and "copies" not in words


def test_new_pictures_are_not_called_far_from_tiny_data():
    model = Model(Drawing(lambda number, _: NEW[number % len(NEW)], 0), Info("consistency", Form((3, SIDE, SIDE))))
    for number, pictures in enumerate(PIXELS[:120].reshape(10, 12, 3, SIDE, SIDE)):
        np.save(source := f"{number}.npy", pictures)
        (score,) = scm.evaluate(model, source, steps=[1], n=200, features="random")
        assert "far from" not in verdicts.findings(score)[0].text


def test_a_blob_with_the_datas_moments_is_bad():
    spread = float(sources.load(DataSettings("ring")).values.std())
    blob = Model(GaussianConsistency(0, spread), Info("consistency", Form((2,), mean=(0.0,), std=(SD,))))
    (score,) = scm.evaluate(blob, "ring", steps=[1], n=512, metrics=["fd", "pr"])
    assert "unlike the data" in verdicts.findings(score)[0].text


def test_a_haze_between_the_modes_is_not_praised():
    real = torch.from_numpy(sources.load(DataSettings("ring-test")).values[:2000].astype(np.float32))
    turn = torch.tensor([[np.cos(np.pi / 8), np.sin(np.pi / 8)], [-np.sin(np.pi / 8), np.cos(np.pi / 8)]]).float()
    form = Form((2,), mean=(0.0,), std=(SD,))
    for points, tone in (real, "good"), (torch.cat([real[:1200], real[1200:] @ turn]), "fair"):
        info = Info("consistency", form, source="ring")
        model = Model(Drawing(lambda number, _, points=points: points[number % 2000], 0), info)
        (score,) = scm.evaluate(model, "ring", steps=[1], n=512, metrics=["fd", "pr"])
        quality = verdicts.findings(score)[0]
        assert quality.tone == tone and ("But some of its samples" in quality.text) == (tone == "fair")


@pytest.mark.parametrize("shift, least, most", [(0, 0.85, 1), (1, 0, 0.1)])
def test_following_a_label(shift, least, most):
    by_label = torch.stack([NEW[label == NEW_LABELS][:300] for label in range(3)])
    score, words = scored(lambda number, labels: by_label[(labels + shift) % 3, number % 300], labels=True)
    assert least <= score["follows"] <= most and score["real"]["follows"] > 0.85
    assert score["follows_by_chance"] == pytest.approx(1 / 3, abs=0.01) and ("Only" in words) == bool(shift)


def test_following_a_cond_is_no_copying():
    score, words = scored(lambda _, cond: cond["cond"][:, :3], cond=PIXELS)
    assert score["follows"] == 1 and "copies" not in words
    assert scored(NEW, cond=PIXELS)[0]["follows"] == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("shape", [(2,), (3, 8, 8)])
def test_neighbours_match_a_tree(shape, monkeypatch):
    monkeypatch.setattr(neighbours, "AT_ONCE", 37)
    values = np.random.default_rng(0).normal(size=(520, *shape)).astype(np.float32)
    form = Form(shape, 1.0, mean=(0.0,), std=(1.0,))
    data, queries = Dataset(values[:500], None, form, ""), values[500:]
    rows = np.arange(1, 500, 2)
    found = neighbours.nearest(neighbours.thumbnails(torch.tensor(queries), form), data, rows, form, 2, CPU)
    searched = np.concatenate([values[rows], values[rows, ..., ::-1]]) if form.planar else values[rows]
    distances, places = KDTree(searched.reshape(len(searched), -1)).query(queries.reshape(20, -1))
    assert found.rows[:, 0].tolist() == rows[places % len(rows)].tolist()
    np.testing.assert_allclose(found.distances[:, 0], distances, rtol=1e-4)


@pytest.mark.parametrize(
    "distances, said", [([9, 8, 6, 5, 4, 3], "still improving"), ([9, 5, 4, 4, 4, 4], "stopped"), ([5, 4, 6], "worse")]
)
def test_the_trend(distances, said):
    history = [{"step": step, "scores": [{"fd": fd, "protocol": {}}]} for step, fd in enumerate([999, *distances])]
    assert said in verdicts.trend(history).text and verdicts.trend(history[:3]) is None
