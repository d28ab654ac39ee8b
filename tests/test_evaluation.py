import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_fidelity
from helpers import GaussianConsistency

import scm
from scm.data.form import Form, to_bytes
from scm.evaluation import features, metrics
from scm.models.info import Info
from scm.models.model import Model


def gaussian(m, s):
    return Model(GaussianConsistency(m, s), Info("consistency", Form((2,), mean=(0.0,), std=(0.5,))))


@pytest.mark.slow
def test_scores_between_two_gaussians():
    np.save("normal.npy", np.random.default_rng(0).normal(size=(20_000, 2)))
    (same,), (narrow,) = (
        scm.evaluate(gaussian(m, s), "normal.npy", steps=[1], n=3000, metrics=["all"]) for m, s in [(0, 1), (0.5, 0.1)]
    )
    assert narrow["fd"] == pytest.approx(2 * (0.5**2 + 0.9**2), rel=0.03) and same["fd"] < 0.01
    assert abs(same["kid"]) < 0.02 < narrow["kid"] and min(same["precision"], same["recall"]) > 0.9
    assert narrow["precision"] > 0.9 and narrow["recall"] < 0.2 and "fid" not in same


@pytest.mark.parametrize("n, count", [(100, 2000), (3000, 400)])
def test_real_data_scores_what_a_perfect_model_does(n, count):
    """Also where it has too few samples, and is stored in the order of its values."""
    values = np.random.default_rng(0).normal(size=(count, 24))
    np.save("sorted.npy", values[values[:, 0].argsort()])
    perfect = Model(GaussianConsistency(0, 1), Info("consistency", Form((24,), mean=(0.0,), std=(0.5,))))
    (score,) = scm.evaluate(perfect, "sorted.npy", steps=[1], n=n, metrics=["fd", "pr"])
    assert score["real"]["fd"] == pytest.approx(score["fd"], rel=0.25)
    assert score["real"]["recall"] == pytest.approx(score["recall"], abs=0.15)


def test_the_teacher_is_scored_as_it_is_alone(ok, guided_run):
    options = "--features", "random", "--n", 16, "--json", "--guidance", 2
    (ours,) = json.loads(ok("eval", guided_run, "--steps", 2, *options).out)
    (alone,) = json.loads(ok("eval", guided_run / "teacher", *options).out)
    assert alone["teacher"] is None and all(ours["teacher"][key] == alone[key] for key in ("fd", "steps", "follows"))


@pytest.mark.parametrize("count", [10, 300])
def test_the_distance_is_torch_fidelitys(count):
    sides = [torch.randn(count, 40) @ torch.randn(40, 40) + shift for shift in (0, 1)]
    ours, theirs = (metrics.statistics(side, torch.device("cpu")) for side in sides)
    expected = [torch_fidelity.metric_fid.fid_features_to_statistics(side.double()) for side in sides]
    (distance,) = torch_fidelity.metric_fid.fid_statistics_to_metric(*expected, verbose=False).values()
    assert metrics.compare(ours, count, theirs, ["fd"])["fd"] == pytest.approx(distance, rel=1e-6)


def test_other_data_under_the_same_name_gets_its_own_statistics():
    for mean in (0, 3):
        np.save("normal.npy", mean + np.random.default_rng(0).normal(size=(2000, 2)))
        (score,) = scm.evaluate(gaussian(0, 1), "normal.npy", steps=[1], n=2000)
        assert score["fd"] == pytest.approx(2 * mean**2, abs=0.5)


def test_a_score_carries_its_protocol(ok, tiny_run):
    state = torch.get_rng_state()
    one, two = json.loads(ok("eval", tiny_run, "--features", "random", "--n", 50, "--metrics", "all", "--json").out)
    expected = {"features": "random", "samples": 50, "references": 20_000, "steps": 2, "precision": "fp32"}
    assert one["steps"] == 1 and two["protocol"].items() >= expected.items() and len(two["protocol"]["data"]) == 16
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_inception_matches_torch_fidelity_end_to_end(ok, tiny_run, monkeypatch):
    with monkeypatch.context() as patch:  # the network alone, with no download
        patch.setattr(torch_fidelity.feature_extractor_inceptionv3, "load_state_dict_from_url", lambda *a, **k: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        net = torch_fidelity.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    for layer in net.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(net.state_dict(), "inception.pth")
    real = torch.randint(256, (10, 3, 8, 8), dtype=torch.uint8)
    np.save("real.npy", real)
    options = "--data", "real.npy", "--weights", "inception.pth", "--n", 10, "--steps", 2, "--metrics", "all", "--json"
    (ours,) = json.loads(ok("eval", tiny_run, *options).out)

    class Images(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index]

    theirs = torch_fidelity.calculate_metrics(
        input1=Images(to_bytes(scm.load(tiny_run).sample(10))),
        input2=Images(real),
        feature_extractor_weights_path="inception.pth",
        **{"fid": True, "isc": True, "cuda": False, "cache": False, "save_cpu_ram": True, "verbose": False},
    )
    assert ours["fd"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-3)
    ok("eval", "--data", "real.npy", "--weights", "inception.pth", "--save-statistics", "statistics.npz")
    (from_statistics,) = json.loads(ok("eval", tiny_run, "--data", "statistics.npz", *options[2:]).out)
    assert from_statistics["fd"] == pytest.approx(theirs["frechet_inception_distance"], rel=1e-3)
    assert from_statistics["is"] == pytest.approx(theirs["inception_score_mean"], rel=1e-3)
    assert ours["is"] == pytest.approx(theirs["inception_score_mean"], rel=1e-3)
    assert "fid" not in ours and ours["protocol"]["features"].startswith("inception, weights")

    torch.save(net.state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    monkeypatch.setattr(features, "STANDARD_INCEPTION", hashlib.sha256(Path("old.pth").read_bytes()).hexdigest())
    assert features.load("inception", Path("old.pth"), torch.device("cpu")).name == "inception"


def test_dinov2_from_a_local_copy(tiny_run):
    from transformers import Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)).save_pretrained("dino")
    model = scm.load(tiny_run)
    np.save("own.npy", to_bytes(model.sample(16, 2)))
    one, two = scm.evaluate(model, "own.npy", n=16, features="dinov2", weights="dino")
    assert abs(two["fd"]) < 1e-4 < one["fd"]
