import json
import pickle
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, TOY, lines
from PIL import Image
from torch_fidelity import metric_fid

import scm
from scm.data.form import to_bytes
from scm.evaluation import features
from scm.evaluation.scores import Scorer

RANDOM = "--features", "random"


def make_images(count, side=8, seed=0, channels=3):
    return np.random.default_rng(seed).integers(256, size=(count, side, side, channels), dtype=np.uint8)


def compute_statistics(images):
    """By torch-fidelity, from the features of N x H x W x C bytes."""
    network = features.load("random", None, torch.device("cpu"))
    (outputs,) = network.extract(torch.as_tensor(images).permute(0, 3, 1, 2) / 127.5 - 1)
    return metric_fid.fid_features_to_statistics(outputs.double())


def compute_distance(images, statistics):
    (distance,) = metric_fid.fid_statistics_to_metric(compute_statistics(images), statistics, verbose=False).values()
    return pytest.approx(distance, rel=1e-4)


def generate_images(run, count):
    return to_bytes(scm.load(run).sample(count, 2)).permute(0, 2, 3, 1).numpy()


@pytest.fixture
def evaluate(ok):
    return lambda *arguments: json.loads(ok("eval", *arguments, "--json").out)[-1]


@pytest.fixture
def statistics():
    """Writes 300 real images, their statistics as other tools store them, and 40 samples."""
    np.savez("real.npz", make_images(300))
    np.savez("samples.npz", make_images(40, seed=1))
    values = compute_statistics(make_images(300))
    np.savez("statistics.npz", **values)
    return values


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_model_is_scored_against_another_tools_statistics(evaluate, tiny_run, statistics, dtype):
    np.savez_compressed("typed.npz", **{name: values.astype(dtype) for name, values in statistics.items()})
    score = evaluate(tiny_run, "--data", "typed.npz", *RANDOM, "--n", 16, "--steps", 2)
    assert score["fd"] == compute_distance(generate_images(tiny_run, 16), statistics)
    assert score["protocol"]["references"] is None and "real" not in score and score["teacher"]["fd"] > 0


def test_written_statistics_equal_torch_fidelitys(ok, statistics):
    ok("eval", "--data", "real.npz", *RANDOM, "--save-statistics", "ours.npz")
    written = dict(np.load("ours.npz"))
    assert all(np.allclose(written[name], statistics[name], atol=1e-5) for name in ("mu", "sigma"))


def test_written_statistics_select_their_network_and_give_the_datas_score(evaluate, tiny_run, statistics):
    options = tiny_run, "--n", 16, "--steps", 2, "--teacher", "none", "--data"
    expected = evaluate(*options, "real.npz", *RANDOM, "--save-statistics", "ours.npz")
    actual = evaluate(*options, "ours.npz")
    assert actual["fd"] == pytest.approx(expected["fd"], rel=1e-6)
    assert actual["protocol"] == expected["protocol"] | {"statistics": "ours.npz"}


def test_written_statistics_keep_the_normalization_of_float_data(evaluate):
    rng = np.random.default_rng(0)
    np.save("real.npy", rng.normal(5, 2, (200, 2, 8, 8)))
    np.save("samples.npy", rng.normal(9, 1, (50, 2, 8, 8)))
    expected = evaluate("samples.npy", "--data", "real.npy", "--save-statistics", "ours.npz")
    assert evaluate("samples.npy", "--data", "ours.npz")["fd"] == pytest.approx(expected["fd"], rel=1e-6)


def test_written_statistics_reject_another_network_or_size(ok, refused, statistics):
    ok("eval", "--data", "real.npz", *RANDOM, "--size", 4, "--save-statistics", "ours.npz")
    assert "(3, 4, 4), and these have shape (3, 8, 8)" in refused("eval", "samples.npz", "--data", "ours.npz")
    assert "'random', not of 'inception'" in refused(
        "eval", "samples.npz", "--data", "ours.npz", "--features", "inception"
    )


def test_saving_replaces_only_statistics_that_scm_wrote(ok, refused, tiny_run, statistics):
    ok("sample", tiny_run, "--n", 8, "--out", "generated.npz")
    command = "eval", "--data", "real.npz", *RANDOM, "--save-statistics"
    for name in "statistics.npz", "real.npz", "generated.npz":
        content = Path(name).read_bytes()
        assert "exists" in refused(*command, name) and Path(name).read_bytes() == content
    ok(*command, "ours.npz")
    assert "statistics of 20 samples" in ok(*command, "ours.npz", "--reference-count", 20).err


def test_an_adm_batch_gives_its_statistics_to_the_distance_and_its_images_to_recall(evaluate, statistics):
    images = make_images(40, seed=1)
    np.savez("adm.npz", images, **statistics, mu_s=np.zeros(5), sigma_s=np.eye(5))
    score = evaluate("samples.npz", "--data", "adm.npz", *RANDOM, "--metrics", "fd,pr")
    assert score["fd"] == compute_distance(images, statistics) and score["recall"] == 1


def test_an_adm_batch_gives_its_images_to_another_network(evaluate, statistics):
    np.savez("adm.npz", make_images(300), mu=np.zeros(5), sigma=np.eye(5))
    score = evaluate("samples.npz", "--data", "adm.npz", *RANDOM)
    assert score["fd"] == compute_distance(make_images(40, seed=1), statistics)


def test_the_suggested_command_converts_edm2s_pickle(refused, evaluate, statistics):
    Path("ref.pkl").write_bytes(pickle.dumps({"num_images": 300, "fid": statistics}))
    _, *arguments, _ = shlex.split(refused("eval", "samples.npz", "--data", "ref.pkl").partition("with: ")[2])
    subprocess.run([sys.executable, *arguments, "ref.pkl"], check=True)
    score = evaluate("samples.npz", "--data", "ref.npz", *RANDOM)
    assert score["fd"] == compute_distance(make_images(40, seed=1), statistics)


@pytest.mark.parametrize(
    "arrays, options, message",
    [
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, [], "of 5 features, and 'inception' has 2048"),
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, RANDOM, "of 5 features, and 'random' has 224"),
        ({"mu": np.zeros(5), "sigma": np.eye(4)}, [], "not (D,) and (D, D)"),
        ({"mu": np.full(5, np.nan), "sigma": np.eye(5)}, [], "not finite"),
        ({"mu": np.zeros(5), "sigma": np.tri(5)}, [], "not a covariance"),
        ({"mu": np.zeros(5)}, [], "both mu and sigma"),
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, ["--metrics", "fd,kid"], "'kid' needs real samples"),
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, ["--metrics", "pr"], "'pr' needs real samples"),
        ({"mu": np.zeros(5), "sigma": np.eye(5)}, ["--reference-count", 9], "has no effect"),
    ],
)
def test_unusable_statistics_are_rejected(refused, tiny_run, arrays, options, message):
    np.savez("bad.npz", **arrays)
    assert message in refused("eval", tiny_run, "--data", "bad.npz", *options)


def test_a_run_scores_against_statistics(ok, statistics):
    ok("eval", "--data", "real.npz", *RANDOM, "--save-statistics", "ours.npz")
    run = scm.train("demo", TINY | {"eval.data": "ours.npz"})
    (score,) = lines(run / "scores.jsonl")[-1]["scores"]
    assert score["fd"] == compute_distance(generate_images(run / "model", 32), statistics)


def test_a_conditional_model_takes_its_conds_from_the_training_data(evaluate):
    rng = np.random.default_rng(0)
    np.savez("pairs.npz", x=rng.normal(size=(200, 2)), cond=rng.normal(size=(200, 3)))
    run = scm.train("toy", TOY | {"data.source": "pairs.npz"})
    options = run, "--n", 32, "--teacher", "none"
    expected = evaluate(*options, "--save-statistics", "ours.npz")
    assert evaluate(*options, "--data", "ours.npz")["fd"] == pytest.approx(expected["fd"], rel=1e-6)


def test_a_report_takes_statistics(ok, guided_run, statistics):
    ok("report", guided_run, "--data", "statistics.npz", "--n", 16)
    page = Path("report.html").read_text()
    assert "16 samples against statistics" in page and "The nearest training pictures" in page
    assert "Recall" not in page and "Follow their condition" in page


def test_a_report_on_statistics_needs_no_training_data(ok, tiny_run, statistics):
    config_path = shutil.copytree(tiny_run / "model", Path("model")) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"source": None}))
    result = ok("report", "model", "--data", "statistics.npz", "--n", 16)
    assert (
        "training data is not available" in result.err and 'alt="2 steps, sample 1"' in Path("report.html").read_text()
    )


def test_tuning_on_statistics_equals_tuning_on_the_images(ok, tiny_run, statistics):
    copies = {data: shutil.copytree(tiny_run / "model", f"model-{data[:4]}") for data in ("statistics.npz", "real.npz")}
    actual, expected = (ok("tune", model, "--data", data, "--n", 8).out for data, model in copies.items())
    assert actual.splitlines()[:2] == expected.splitlines()[:2]


def test_the_reference_count_limits_the_embedded_samples(ok, tiny_run, monkeypatch):
    np.savez("real.npz", make_images(300, seed=7))
    np.savez("samples.npz", make_images(40))
    batch_sizes = []
    extract = Scorer.extract
    monkeypatch.setattr(Scorer, "extract", lambda self, x: batch_sizes.append(len(x)) or extract(self, x))
    for count in 20, 30:
        batch_sizes.clear()
        result = ok("eval", "samples.npz", "--data", "real.npz", *RANDOM, "--reference-count", count)
        assert sum(batch_sizes) == 40 + count and f"40 samples against {count} of" in result.out
        assert f"Embedding 40 generated and {count} real samples" in result.err


def test_the_reference_count_reaches_a_run_and_the_python_api():
    run = scm.train("demo", TINY | {"eval.reference_count": 24})
    (score,) = scm.evaluate(scm.load(run), steps=[2], n=32, features="random", reference_count=24)
    (logged,) = lines(run / "scores.jsonl")[-1]["scores"]
    assert score["protocol"]["references"] == 24 and score["fd"] == pytest.approx(logged["fd"], rel=1e-4)


@pytest.mark.parametrize("output", ["samples.npz", "directory"])
def test_saved_samples_score_as_their_model_does(ok, evaluate, guided_run, output):
    ok("sample", guided_run, "--n", 16, "--steps", 2, "--out", output)
    options = "--data", "shapes", *RANDOM, "--reference-count", 64
    expected = evaluate(guided_run, *options, "--n", 16, "--steps", 2, "--teacher", "none")
    assert evaluate(output, *options)["fd"] == pytest.approx(expected["fd"], rel=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_samples_in_seed_subdirectories_are_all_read(evaluate, channels):
    images, real = make_images(20, channels=channels), make_images(300, seed=1, channels=channels)
    for seed, image in enumerate(images, 990):
        path = Path("out", f"{seed - seed % 1000:06d}", f"{seed:06d}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(path)
    np.savez("real.npz", real)
    assert evaluate("out", "--data", "real.npz", *RANDOM)["fd"] == compute_distance(images, compute_statistics(real))


def test_a_size_mismatch_is_stated_or_rejected(ok, refused, statistics):
    np.savez("large.npz", make_images(40, side=16))
    assert "is 16 x 16. The data is center-cropped" in ok("eval", "samples.npz", "--data", "large.npz", *RANDOM).err
    assert "the samples are 16 x 16" in refused("eval", "large.npz", "--data", "real.npz", *RANDOM)
    assert "40 samples against 300" in ok("eval", "large.npz", "--data", "real.npz", *RANDOM, "--size", 8).out


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("samples.npz", "give --data"),
        ("missing.npz --data real.npz", "no such samples"),
        ("statistics.npz --data real.npz", "has statistics and no samples"),
        ("samples.npz --data real.npz --n 41", "has 40 samples"),
        ("samples.npz --data real.npz --steps 2", "--steps has no effect"),
        ("samples.npz --data real.npz --reference-count 0", "at least 8"),
        ("floats.npy --data real.npz", "save images as uint8"),
        ("--data real.npz", "give a MODEL or SAMPLES"),
    ],
)
def test_invalid_sample_arguments_are_rejected(refused, statistics, arguments, message):
    np.save("floats.npy", make_images(40) / 255)
    assert message in refused("eval", *arguments.split(), *RANDOM)
