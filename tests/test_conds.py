"""A vector or a picture that comes with each sample, from the data to the ONNX file."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pipelines
import pytest
import torch
from helpers import TINY, error, same_state, words
from PIL import Image

import scm
from scm.data import conds, synthetic
from scm.data.dataset import DataSettings
from scm.data.feed import Feed
from scm.data.form import Form
from scm.errors import UserError
from scm.evaluation import references
from scm.runtime.randomness import Draws
from scm.training.planning import supplies

CPU = torch.device("cpu")
RNG = np.random.RandomState(0)
ACTIONS = RNG.randn(24, 6, 3) * [1, 10, 100]
SEEN = RNG.randn(24, 4) * [1, 1e-3, 50, 0] + [0, 5, -200, 7]
PICTURES, LABELS, _ = synthetic.shapes(12, 8, 0)
GREY = PICTURES.max(1)
SHORT = {"steps": 4, "batch": 4, "lr": 0.05, "pretrain.steps": 4, "pretrain.lr": 0.05, "eval.n": 8, "precision": "fp32"}


def npz(**arrays):
    np.savez("data.npz", **arrays)
    return "data.npz"


def pairs():
    """The names sort otherwise with one suffix than with the other."""
    names = ["a", "a.k", "more/é", *map(str, range(9))]
    for name, colour, grey in zip(names, PICTURES, GREY):
        for path, pixels in (f"colour/{name}.bmp", colour.transpose(1, 2, 0)), (f"grey/{name}.png", grey):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(path)
    return {"source": "colour", "cond": "grey"}


def batch(n, **settings):
    data, _ = supplies.data(DataSettings(**settings), CPU)
    return Feed(data, 0, settings.get("flip", False), CPU)(Draws(0, 0, n))


def in_onnx(model_folder, ok, **inputs):
    """From the noise of seed 0."""
    ok("export", model_folder, "--out", "model.onnx")
    model = scm.load(model_folder, "cpu")
    noise = [scm.models.sampler.noise(model, 0, range(len(inputs["cond"])), step) for step in range(2)]
    inputs["noise"] = torch.stack(noise).numpy()
    return torch.from_numpy(onnxruntime.InferenceSession("model.onnx").run(None, inputs)[0])


def test_each_sample_gets_its_own_vector_at_unit_spread():
    x, cond = batch(24, source=npz(x=SEEN[:, :2], cond=SEEN + np.array([1e12, 0, 0, 0])))
    given = cond["cond"]
    assert error(given[:, :2], 2 * x) < 1e-3 and error(given[:, :3].std(0, correction=0), torch.ones(3)) < 1e-5
    assert not given[:, 3].any() and given[:, 4].eq(1).all()


@pytest.mark.parametrize("source", [pairs, lambda: {"source": npz(x=PICTURES, cond=GREY)}])
@pytest.mark.parametrize("more", [{}, {"flip": True}, {"size": 4}])
def test_each_sample_gets_its_own_picture_mirrored_and_resized_alike(source, more):
    x, cond = batch(12, **source(), **more)
    assert (cond["cond"][:, 0] - x.amax(1)).abs().max() < (0.3 if "size" in more else 1e-6)


def test_a_picture_is_folded_onto_the_latents_that_it_lies_over():
    form = Form((4, 2, 2), mean=(0.0,), vae="any", cond=Form((1, 8, 8)))
    picture = torch.zeros(1, 1, 8, 8)
    picture[..., :4, 4:] = 1
    given = conds.prepared(picture, form)
    assert given.shape[1:] == conds.kind_of(form).shape and given[0, :-1].mean(0).tolist() == [[0, 1], [0, 0]]


def test_a_policy_is_sampled_scored_resumed_and_exported(ok, refused):
    keys = SHORT | {"data.source": npz(actions=ACTIONS, cond=SEEN), "net.width": 16, "net.blocks": 1}
    assert "Cond: 4, floats" in ok("train", "policy", *words(keys), "checkpoint_every=2", "out=run").err
    model = scm.load("run")
    actions = model.sample(cond=SEEN[:3])
    assert model.times(3)[1:] == [0.4, 0.2]
    assert "t_refine has no effect on a diffusion model" in refused("train", "demo-diffusion", "t_refine=0.5")
    assert actions.shape == (3, 6, 3) and error(model.sample(cond=SEEN[3:6]), actions) > 1e-3
    assert error(model.sample(6, cond=torch.tensor(SEEN[:3]))[:3], actions) < 1e-5
    assert error(model.sample(cond={"cond": [*SEEN[0, :3], 99]}), actions[:1]) < 1e-5  # which was constant
    assert error(in_onnx("run", ok, cond=SEEN[:3].astype("f4")), actions) < 1e-3

    np.savetxt("seen.csv", SEEN[:3], delimiter=",")
    ok("sample", "run", "--cond", "seen.csv", "--out", "made.npz")
    assert error(torch.from_numpy(np.load("made.npz")["arr_0"]), actions) < 1e-5
    assert "2 steps: Frechet" in ok("eval", "run", "--n", 8).out
    assert "needs a cond" in refused("sample", "run")
    assert "cannot take 24 conds" in refused("sample", "run", "--cond", "data.npz", "--n", 5)
    assert "would replace or join the cond" in refused("sample", "run", "--cond", "made.npz", "--out", "made.npz")
    for bad, message in (SEEN[:, :3], "cond is 4, or N x 4"), (SEEN * np.nan, "NaN"), ("nowhere.npy", "no such cond"):
        with pytest.raises(UserError, match=message):
            model.sample(cond=bad)

    shutil.copytree("run", "again")
    max(Path("again/checkpoints").iterdir()).unlink()
    assert "steps 3 to 4" in ok("train", "again").err
    assert torch.cuda.is_available() or same_state("run", "again")
    npz(actions=ACTIONS, cond=SEEN[::-1])
    assert "the content of the data" in refused("train", "again", "steps=6")
    npz(actions=ACTIONS, cond=SEEN[:, :3])
    assert "is 4, floats, and the data's 3" in refused("train", "policy", "data.source=data.npz", "init_from=run")


def test_an_image_to_image_model_is_guided_sampled_scored_and_exported(ok, refused):
    keys = TINY | SHORT | {f"data.{key}": value for key, value in pairs().items()} | {"data.size": 8}
    keys |= {"init_from": "demo-diffusion", "objective.name": "scd", "objective.guidance": [1, 3], "preview_every": 4}
    ok("train", "demo", *words(keys), "out=run")
    model, teacher = scm.load("run"), scm.load("run/teacher")
    grey = GREY[:2, ..., None].repeat(3, -1)
    floats = torch.tensor(grey).permute(0, 3, 1, 2) / 127.5 - 1
    made = model.sample(cond=grey, guidance=2)
    assert torch.equal(model.sample(cond=floats, guidance=2), made)
    assert error(model.sample(cond="grey/a.png", guidance=2), made[:1]) < 1e-4
    assert error(model.sample(cond=grey[::-1], guidance=2), made) > 1e-3
    assert error(in_onnx("run", ok, cond=floats.numpy(), guidance=np.full(2, 2, "f4")), made) < 1e-3
    free = [teacher.sample(steps=2, cond=x, guidance=0) for x in (grey, grey[::-1])]
    assert error(*free) < 1e-6 < error(free[0], teacher.sample(steps=2, cond=grey))

    assert "12 samples" in ok("sample", "run", "--cond", "grey", "--out", "made").err
    assert "2 steps: Frechet" in ok("eval", "run", "--n", 8, "--features", "random").out
    assert "as --cond" in refused("eval", "run", "--n", 8, "--features", "random", "--data", "colour")
    assert "is the data of this run" in refused("sample", "run", "--cond", "grey/a.png", "--out", "grey")
    with pytest.raises(UserError, match="bytes, or floats in"):
        model.sample(cond=grey.astype(float))


@pytest.mark.slow
def test_a_model_of_latents_takes_its_cond_in_pixels_and_exports(ok):
    pipelines.vae().save_pretrained("vae")
    keys = TINY | SHORT | {"data.source": npz(x=PICTURES, cond=GREY), "data.vae": "vae", "net.patch": 1}
    ok("train", "demo", *words(keys), "out=run")
    model, floats = scm.load("run"), GREY[:3, None].astype("f4") / 127.5 - 1
    made = model.sample(cond=floats)
    assert error(in_onnx("run", ok, cond=floats), made) < 1e-3 < error(model.sample(cond=GREY[3:6]), made)


def test_scores_keep_each_cond_with_its_label(ok):
    source = npz(x=ACTIONS[:12], cond=LABELS[:, None] * 1.0, labels=LABELS)
    keys = {"data.source": source, "data.labels": True, "steps": 1, "eval.every": 0, "net.name": "mlp"}
    ok("train", "policy-diffusion", *words(keys), "out=run")
    model = scm.load("run", "cpu")
    model = references.conditioned(model, references.conditioned_data(model, source))
    given = model.table(30, 0).bundle(range(30), CPU)
    scaled = (given["labels"] - LABELS.mean()) / LABELS.std()
    assert error(given["cond"][:, 0], scaled) < 1e-5


@pytest.mark.parametrize("net", ["unet", "edm2", "dit", "mlp"])
@pytest.mark.parametrize("cond", [GREY, SEEN[:12]], ids=["picture", "vector"])
def test_a_model_gains_a_cond_and_starts_as_it_was(net, cond):
    keys = {"data.source": npz(x=PICTURES, cond=cond), "data.size": None, "net.name": net, "net.width": 16}
    keys |= {"steps": 2, "batch": 4, "lr": 0.05, "eval.every": 0, "preview_every": 0, "precision": "fp32"}
    plain = scm.load(scm.train("demo-diffusion", keys | {"data.cond": None}, out="plain"))
    still = scm.load(scm.train("demo-diffusion", keys | {"lr": 1e-12}, init_from="plain", out="still"))
    moved = scm.load(scm.train("demo-diffusion", keys, init_from="plain", out="moved"))
    assert error(still.sample(2, 2, cond=cond[:2]), plain.sample(2, 2)) < 1e-4
    assert error(moved.sample(2, 2, cond=cond[:2]), moved.sample(2, 2, cond=cond[2:4])) > 1e-5


def test_a_run_that_began_without_its_cond_resumes_so(ok):
    ok("train", "toy-diffusion", f"data.source={npz(x=SEEN, cond=SEEN)}", "data.cond=null", "steps=2", "out=run")
    settings = Path("run/config.yaml")
    assert "  cond: null\n" in settings.read_text()
    settings.write_text(settings.read_text().replace("  cond: null\n", ""))  # as format 1 has it
    assert "steps 3 to 4" in ok("train", "run", "steps=4").err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": ACTIONS, "cond": SEEN[:5]}, r"has 24 samples, and a cond of \(5, 4\)"),
        ({"x": ACTIONS, "cond": np.arange(24)}, "looks like classes"),
        ({"x": ACTIONS, "cond": SEEN * np.inf}, "sample 0 of the cond in data.npz holds a NaN"),
        ({"x": PICTURES, "cond": GREY[:, :4]}, "the cond is 4 x 8, and the samples 8 x 8"),
        ({"x": PICTURES, "cond": (GREY > 99).astype("u1")}, "the cond in data.npz is neither floats nor pixels"),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_cond_that_does_not_fit_is_named(arrays, message):
    with pytest.raises(UserError, match=message):
        batch(2, source=npz(**arrays))


def test_a_pair_with_a_file_missing_or_doubled_is_named():
    settings = pairs()
    batch(2, **settings)
    for change, message in (
        (lambda: shutil.copy("grey/0.png", "grey/z.png"), "z.png in grey has no picture of that name in colour"),
        (lambda: Path("grey/a.png").rename("grey/0.gif"), "0.bmp in colour fits both 0.gif and 0.png"),
        (Path("grey/0.gif").unlink, "a.bmp in colour has no picture of that name in grey"),
    ):
        change()
        with pytest.raises(UserError, match=message):
            batch(2, **settings)
    with pytest.raises(UserError, match="shapes is no folder or archive"):
        batch(2, source="shapes", cond="grey")
