"""`scm sample --cond` writes one named output per input, or fails with the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import lines
from PIL import Image
from test_data import put

from scm.cli import models as commands
from scm.data import pairing, sources
from scm.data.cond_files import read_cond_file
from scm.data.dataset import DataSettings
from scm.data.form import Form
from scm.errors import UserError
from scm.models.info import Info
from scm.models.model import Model

VECTOR = Form((2,), mean=(0.0, 0.0), std=(1.0, 1.0), sigma_data=1.0)
IMAGE = Form((3, 4, 6))
RNG = np.random.default_rng(0)


class CondEcho(torch.nn.Module):
    """Its one-step sample increases with the mean of the cond."""

    def forward(self, x, t, cond):
        values = cond["cond"] if isinstance(cond, dict) else cond
        return -values[:, :-1].flatten(1).mean(1).reshape(-1, *[1] * (x.ndim - 1)).expand_as(x)


@pytest.fixture
def install_model(monkeypatch):
    def install_model(cond_form):
        form = Form(IMAGE.shape, cond=cond_form)
        if not cond_form.pictures:
            form = Form((3,), mean=(0.0,), std=(1.0,), cond=cond_form)
        model = Model(CondEcho(), Info("consistency", form, steps=1))
        monkeypatch.setattr(commands, "opened", lambda source, trust_code: model)
        monkeypatch.setattr(commands, "apart", lambda out, source, adds_images: out)
        return model

    return install_model


def write_images(names):
    for index, name in enumerate(names):
        put(f"inputs/{name}", np.full((9, 7, 3), 40 * (index + 1), np.uint8))


@pytest.mark.parametrize(
    ("input_names", "output_names"),
    [
        (
            ["a-masklabel.png", "b.bmp", "test/x.png", "train/x.png"],
            ["a-masklabel.png", "b.png", "test/x.png", "train/x.png"],
        ),
        (["a.bmp", "a.png"], ["a.bmp.png", "a.png.png"]),
        (["a.png", "b.png"] * 2, ["a-000000.png", "b-000001.png", "a-000002.png", "b-000003.png"]),
    ],
)
def test_each_image_gets_an_output_of_its_name(ok, install_model, input_names, output_names):
    model = install_model(IMAGE)
    write_images(dict.fromkeys(input_names))
    Path("inputs/notes.txt").touch()
    result = ok("sample", "model", "--cond", "inputs", "--n", len(input_names), "--out", "outputs")
    assert "Passed over: .txt files (1)" in result.err
    expected = [{"file_name": output, "cond": name} for output, name in zip(output_names, input_names)]
    assert lines("outputs/metadata.jsonl") == expected
    for name, output in zip(input_names, output_names):
        expected_level = model.sample(cond=f"inputs/{name}").mean().item() * 127.5 + 127.5
        assert np.mean(Image.open(f"outputs/{output}")) == pytest.approx(expected_level, abs=1)


def test_a_grid_records_the_input_names_and_nested_outputs_are_not_replaced(ok, refused, install_model):
    install_model(IMAGE)
    write_images(["more/a.png", "more/b.png"])
    ok("sample", "model", "--cond", "inputs", "--out", "grid.png")
    assert json.loads(Image.open("grid.png").text["conds"]) == ["more/a.png", "more/b.png"]
    put("outputs/more/b.png", np.zeros((2, 2), np.uint8))
    assert "holds pictures already" in refused("sample", "model", "--cond", "inputs", "--out", "outputs")


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        (Form((1, 2, 5), mean=(0.0,) * 5, std=(1.0,) * 5, layout="none"), (3, 2, 5)),
        (Form((2, 6, 6), mean=(0.0,) * 2, std=(1.0,) * 2, layout="last"), (3, 6, 6, 2)),
    ],
)
def test_float_conds_in_their_training_layout_give_the_python_samples(ok, install_model, form, shape):
    model = install_model(form)
    np.save("seen.npy", values := RNG.normal(size=shape))
    ok("sample", "model", "--cond", Path("seen.npy").resolve(), "--out", "made.npz")
    with np.load("made.npz") as file:
        np.testing.assert_array_equal(file["arr_0"], model.sample(cond=values))
        assert file["cond_names"].tolist() == ["seen.npy[0]", "seen.npy[1]", "seen.npy[2]"]
    assert read_cond_file(Path("made.npz"), form).values.shape == (3, 3)


def test_csv_rows_are_named_by_line():
    Path("seen.csv").write_bytes("\ufeffTitle\r\nx;y;\r\n1,5;2;\r\n\r\n3;4,25;\r\n;;\r\n".encode())
    file = read_cond_file(Path("seen.csv"), VECTOR)
    assert file.values.tolist() == [[1.5, 2], [3, 4.25]] and file.get_names(2) == ["seen.csv:3", "seen.csv:5"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"nan,nan\n1,2\n", "line 1 of seen.csv has 'nan'"),
        (b"x,y\nNA,#N/A\n1,2\n", "line 2 of seen.csv has 'NA'"),
        (b"-inf,inf\n1,2\n", "line 1 of seen.csv has '-inf'"),
        (b'"1,000.5",5%\n1,2\n', "line 1 of seen.csv has '1,000.5'"),
        (b",\n1,2\n", "line 1 of seen.csv has no values"),
        (b"x,y\n1,2\n,\n3,4\n", "line 3 of seen.csv has no values"),
        (b"x\n1\n\n3\n", "line 3 of seen.csv has no values"),
        (b"0,1\n0.5,0.5\n", "0,1, may be a cond or pandas' column names"),
        (b'x,y,note\n1,2,"fine\n3,4,fine\n', "line 2 of seen.csv has a stray quote"),
        ("x,y\n1,2\n".encode("utf-16"), "seen.csv is not UTF-8"),
        ("x,y,note\n1,2,café\n".encode("cp1252"), r"seen.csv is not UTF-8 text \(line 2\)"),
    ],
)
def test_no_csv_row_is_dropped(content, message):
    Path("seen.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        pairing.given("seen.csv", VECTOR)


def test_training_data_counts_its_empty_csv_rows():
    Path("data.csv").write_text("x,y\n1,2\n,\n3,4\n,\n")
    assert sources.load(DataSettings("data.csv")).passed == {"rows without values": 1}


def load_paired(source, **settings):
    settings = DataSettings(source, **settings)
    return pairing.attached(sources.load(settings), settings)


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8), (8, 8, 4), (2, 8, 8, 3)])
def test_the_advice_for_a_policy_with_a_camera_works(shape):
    actions, cond = RNG.normal(size=(6, 4, 2)), RNG.integers(0, 256, (6, *shape), np.uint8)
    np.savez("data.npz", x=actions, cond=cond)
    with pytest.raises(UserError) as raised:
        load_paired("data.npz")
    message = str(raised.value)
    assert "cond.reshape(len(cond), -1).astype('float32')" in message
    assert "data.size" not in message and "data.channels" not in message
    np.savez("data.npz", x=actions, cond=cond.reshape(len(cond), -1).astype("float32"))
    assert load_paired("data.npz").form.cond.shape == (np.prod(shape),)


def test_a_dark_cond_does_not_suggest_a_setting_that_ignores_it():
    write_images(["a.png"])
    put("maps/a.png", np.full((9, 7), 5, np.uint8))
    for read_maps in lambda: load_paired("inputs", cond="maps"), lambda: pairing.given("maps", IMAGE):
        with pytest.raises(UserError, match="reach only 5, which would look black: rescale a cond's pixels"):
            read_maps()


def test_huge_sample_counts_are_rejected_before_a_model_is_loaded(refused):
    assert "--n must be at most 10,000,000" in refused("sample", "missing", "--n", 10**10)
    assert "data.count must be at most" in refused("train", "distill", "init_from=missing", f"data.count={10**10}")
