"""`scm eval` on integer images with a small range, and the cost of embedding its reference."""

import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from scm.evaluation import scores

OPTIONS = "--features", "random", "--json"


@pytest.fixture(autouse=True)
def binary_images():
    """Two sets of masks, each stored as 0 and 1 (an array and a directory) and as 0 and 255."""
    for seed, name in enumerate(["samples", "data"]):
        masks = np.random.default_rng(seed).integers(2, size=(12, 8, 8, 3), dtype=np.uint8)
        np.save(f"{name}.npy", masks)
        np.save(f"{name}-255.npy", 255 * masks)
        Path(name).mkdir()
        for index, mask in enumerate(masks):
            Image.fromarray(mask).save(f"{name}/{index:02d}.png")


@pytest.mark.parametrize("suffix", [".npy", ""])
def test_the_advised_range_options_give_the_score_of_rescaled_images(suffix, ok, refused):
    arguments = ["eval", f"samples{suffix}", "--data", f"data{suffix}", *OPTIONS]
    for option in "--sample-range", "--data-range":
        message = refused(*arguments)
        assert "data.range" not in message
        arguments += re.search(rf"({option}) (\d+,\d+)", message).groups()
    expected = ok("eval", "samples-255.npy", "--data", "data-255.npy", *OPTIONS).out
    assert json.loads(ok(*arguments).out)[0]["fd"] == pytest.approx(json.loads(expected)[0]["fd"])


def test_statistics_take_the_data_range(ok):
    ok("eval", "--data", "data.npy", "--data-range", "0,1", "--save-statistics", "actual.npz", *OPTIONS)
    ok("eval", "--data", "data-255.npy", "--save-statistics", "expected.npz", *OPTIONS)
    np.testing.assert_allclose(np.load("actual.npz")["mu"], np.load("expected.npz")["mu"])


@pytest.mark.parametrize("value", ["1", "1,0", "a,b", "0,1,2"])
def test_an_invalid_range_is_rejected(value, refused):
    assert "two integers" in refused("eval", "samples.npy", "--data", "data.npy", "--sample-range", value)


def test_other_errors_advise_no_training_setting(refused, tiny_run):
    np.save("rgba.npy", np.full((12, 8, 8, 4), 100, np.uint8))
    assert refused("eval", "rgba.npy", "--data", "data-255.npy", *OPTIONS).endswith("as RGB or greyscale")
    assert refused("eval", tiny_run, "--data", "data.npy", *OPTIONS).endswith("uint8 from 0 to 255")


def test_a_slow_embedding_states_its_time_and_the_option_that_shortens_it(ok, monkeypatch):
    monkeypatch.setattr(scores, "time", SimpleNamespace(perf_counter=itertools.count(step=45).__next__))
    np.save("large.npy", np.random.default_rng(2).integers(256, size=(20 * 256, 8, 8, 3), dtype=np.uint8))
    arguments = "eval", "samples-255.npy", "--data", "large.npy", *OPTIONS
    assert "about 0:15:00; --reference-count" in ok(*arguments).err
    result = ok(*arguments, "--reference-count", 100)
    assert "12 generated and 100 real samples" in result.err
    assert json.loads(result.out)[0]["protocol"]["references"] == 100


@pytest.mark.parametrize("command", ["eval", "report", "tune"])
def test_a_sample_count_above_the_limit_is_refused_before_the_model_is_read(command, refused):
    assert "--n must be at most 10,000,000" in refused(command, "missing-model", "--n", 10**10)
