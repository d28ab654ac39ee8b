import math
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from edm_snapshots import (
    LATENT_MEAN,
    LATENT_STD,
    Layer,
    denoise,
    make_affine,
    make_ddpmpp,
    make_edm2,
    make_latent_encoder,
    write_snapshot,
)
from helpers import SD, error, words
from PIL import Image

import scm
from scm.data.vae import VAE
from scm.models.edm_refit import MAX_SLOPE, refit_time_embedding
from scm.nets.unit_layers import offset_pnorm
from scm.tangent.pair import Pair
from scm.training.provenance import Provenance

SNAPSHOT = "snapshot.pkl"
SHORT_RUN = {"steps": 2, "batch": 4, "precision": "fp32", "eval.every": 0, "preview_every": 0, "out": "run"}
SHORT_RUN |= {"init_from": SNAPSHOT, "data.source": "photos", "data.size": 8}
EVAL_OPTIONS = "--data", "shapes", "--features", "random", "--n", 8
each_architecture = pytest.mark.parametrize("make_network", [make_ddpmpp, make_edm2])


def write_images(side=8):
    for index in range(12):
        path = Path("photos", f"n0{index % 3}", f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(torch.randint(256, (side, side, 3), dtype=torch.uint8).numpy()).save(path)


def write_latent_snapshot():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    autoencoder = diffusers.AutoencoderKL(block_out_channels=(4, 4), latent_channels=3, norm_num_groups=2, **blocks)
    autoencoder.save_pretrained("vae")
    write_snapshot(SNAPSHOT, make_edm2(3), make_latent_encoder("vae"))
    return autoencoder.eval()


def measure_errors(model, network, sigmas):
    """Of F against the snapshot's denoiser, for each sigma. The labels include the null label."""
    sigmas = torch.tensor(sigmas)
    t = (sigmas / SD).atan()
    cos, sin = t.cos()[:, None, None, None], t.sin()[:, None, None, None]
    x_t = SD * torch.randn(len(t), 3, 8, 8)
    labels = torch.arange(len(t)) % (network.label_dim + 1) if network.label_dim else None
    expected = (cos * x_t - denoise(network, x_t / cos, sigmas, labels)) / (SD * sin)
    return [error(*outputs) for outputs in zip(model(x_t / SD, t, labels), expected)]


def embed_time(model, t):
    """The output of the layer that is refitted, and its derivative."""
    layers = getattr(model.net, "embedding", model.net)
    layer = getattr(layers, "hidden", None) or layers.time
    return torch.func.jvp(lambda t: layer(layers.features(t)), (t,), (torch.ones_like(t),))


@each_architecture
@pytest.mark.parametrize("class_count", [0, 3])
def test_loaded_snapshot_matches_its_denoiser(make_network, class_count):
    network = write_snapshot(SNAPSHOT, make_network(class_count))
    assert max(measure_errors(scm.load(SNAPSHOT, "cpu"), network, [0.01, 0.1, 0.5, 2, 20, 80])) < 5e-5
    assert not Path("executed").exists()


@each_architecture
def test_converted_snapshot_matches_its_denoiser_at_training_times(ok, make_network):
    network = write_snapshot(SNAPSHOT, make_network(3))
    assert "changes the output by up to" in ok("convert", SNAPSHOT, "--out", "converted").out
    model = scm.load("converted", "cpu")
    assert model.info.net["c_noise"] == "t"
    assert max(measure_errors(model, network, [0.02, 0.1, 0.5, 2, 10])) < 2e-3


@each_architecture
def test_refitted_tangent_is_bounded_and_matches_at_training_times(make_network):
    write_snapshot(SNAPSHOT, make_network())
    exact = scm.load(SNAPSHOT, "cpu")
    t = torch.linspace(1e-3, math.pi / 2 - 1e-3, 500)
    expected, actual = (embed_time(model, t)[1] for model in (exact, refit_time_embedding(exact)))
    assert error(actual[20:-20], expected[20:-20]) < 0.01
    bound = 1.1 * MAX_SLOPE * (expected.norm(dim=1) * t.sin() * t.cos()).max()
    assert actual.norm(dim=1).max() < bound < expected.norm(dim=1).max() / 10


def test_refitted_edm2_is_unchanged_by_weight_normalization():
    write_snapshot(SNAPSHOT, make_edm2())
    model = refit_time_embedding(scm.load(SNAPSHOT, "cpu"))
    expected = model.net.time.weight.clone()
    model.net.time.constrain()
    assert error(model.net.time.weight, expected) < 2e-4


def test_offset_pnorm_tangent_matches_finite_differences():
    x, direction = 1e-3 * torch.randn(2, 4, 6, dtype=torch.float64)
    after, before = (offset_pnorm(Pair(x + step * direction), 1).value for step in (1e-6, -1e-6))
    assert error(offset_pnorm(Pair(x, direction), 1).tangent, (after - before) / 2e-6) < 1e-7


@each_architecture
def test_snapshot_samples_in_bf16(make_network):
    write_snapshot(SNAPSHOT, make_network(3))
    exact = scm.load(SNAPSHOT, "cpu")
    for model in exact, refit_time_embedding(exact):
        assert 0 < error(model.sample(2, 2, precision="bf16"), model.sample(2, 2, precision="fp32")) < 0.1


@pytest.mark.parametrize("label_dropout", [0, 0.1])
def test_null_label_requires_label_dropout(label_dropout):
    write_snapshot(SNAPSHOT, make_ddpmpp(3, label_dropout))
    assert scm.load(SNAPSHOT, "cpu").info.null_label == bool(label_dropout)


@pytest.mark.parametrize(("protocol", "numpy_package"), [(3, b"numpy.core"), (4, b"numpy._core"), (5, b"numpy._core")])
def test_numpy_values_load_from_each_pickle_protocol(protocol, numpy_package):
    network = make_ddpmpp()
    network.sigma_data, network.statistics = np.float32(0.25), np.arange(3.0)
    write_snapshot(SNAPSHOT, network, protocol=protocol)
    Path(SNAPSHOT).write_bytes(Path(SNAPSHOT).read_bytes().replace(b"numpy._core", numpy_package))
    assert scm.load(SNAPSHOT, "cpu").sd == 0.25


@torch.no_grad()
def test_latent_snapshot_decodes_with_its_statistics_and_unit_pixel_range(ok):
    autoencoder = write_latent_snapshot()
    ok("convert", SNAPSHOT, "--out", "converted")
    x = SD * torch.randn(2, 3, 8, 8)
    latents = x / SD * torch.tensor(LATENT_STD)[:, None, None] + torch.tensor(LATENT_MEAN)[:, None, None]
    expected = 2 * autoencoder.decode(latents).sample.clamp(0, 1) - 1
    for source in SNAPSHOT, "converted":
        assert error(scm.load(source, "cpu").restore(x), expected) < 1e-5


@torch.no_grad()
def test_unit_range_vae_encodes_pixels_from_zero_to_one():
    autoencoder = write_latent_snapshot()
    pixels = torch.rand(2, 3, 16, 16)
    vae = VAE("vae", "unit")
    assert error(vae.encode(2 * pixels - 1), autoencoder.encode(pixels).latent_dist.mean) < 1e-5
    assert vae.digest != VAE("vae").digest


@pytest.mark.parametrize(
    ("recipe", "make_network"),
    [("cifar10-scd", make_ddpmpp), ("cifar10-sct", make_ddpmpp), ("imagenet64-scd", make_edm2)],
)
def test_recipe_trains_from_conditional_snapshot_with_class_names(ok, recipe, make_network):
    write_snapshot(SNAPSHOT, make_network(3))
    write_images()
    class_count = ["data.classes=3"] if recipe.startswith("imagenet") else []
    assert f"Converted {SNAPSHOT}" in ok("train", recipe, *words(SHORT_RUN), *class_count).err
    assert scm.load("run", "cpu").info.net["c_noise"] == "t"
    ok("sample", "run", "--steps", 2, "--label", "n01", "--n", 2)


def test_run_resumes_and_is_scored_with_its_exact_teacher(ok, monkeypatch):
    write_snapshot(SNAPSHOT, make_ddpmpp())
    write_images()
    ok("train", "cifar10-scd", *words(SHORT_RUN))
    monkeypatch.chdir("photos")
    ok("train", "../run", "steps=3")
    assert Provenance.of("../run").record["origins"]["teacher"]["net"]["c_noise"] == "edm"
    assert "teacher" in ok("eval", "../run", "--steps", 2, *EVAL_OPTIONS).out


@pytest.mark.parametrize("recipe", ["imagenet512-scd", "imagenet512-sct"])
def test_latent_run_takes_the_snapshots_statistics_and_pixel_range_and_resumes(ok, recipe):
    write_latent_snapshot()
    write_images(16)
    latent_data = {"data.size": 16, "data.classes": 3, "data.vae": "vae"}
    latent_data |= {"data.mean": [], "data.std": []}  # the recipe's are for 4 channels
    for steps in 2, 3:
        ok("train", recipe, *words(SHORT_RUN | latent_data | {"steps": steps}))
    model = scm.load("run", "cpu")
    assert model.vae.pixel_range == "unit" and model.info.form.mean == pytest.approx(LATENT_MEAN)


def test_guidance_of_a_recipe_is_ignored_and_given_guidance_is_refused(ok, refused):
    write_snapshot(SNAPSHOT, make_edm2(3))
    write_images()
    pixel_data = {"data.classes": 3, "data.vae": None, "data.mean": [], "data.std": []}
    arguments = "train", "imagenet512-scd", *words(SHORT_RUN | pixel_data), "--dry-run"
    assert "objective.guidance is ignored" in ok(*arguments).err
    assert "label_dropout" in refused(*arguments, "objective.guidance=2")


def test_dry_run_accepts_latent_snapshot_as_init_from_and_teacher(ok):
    write_latent_snapshot()
    latent_data = {"data.size": 64, "data.classes": 3, "data.mean": list(LATENT_MEAN), "data.std": list(LATENT_STD)}
    assert "layout: scm" in ok("train", "imagenet512-scd", *words(SHORT_RUN | latent_data), "--dry-run").out


def test_commands_write_nothing_to_or_beside_the_snapshot(ok, refused):
    path = Path("downloads", SNAPSHOT)
    path.parent.mkdir()
    write_snapshot(path, make_ddpmpp())
    content = path.read_bytes()
    ok("sample", path, "--n", 2, "--steps", 2)
    ok("eval", path, "--steps", 2, *EVAL_OPTIONS)
    ok("report", path, *EVAL_OPTIONS)
    assert "run scm convert" in refused("tune", path, *EVAL_OPTIONS)
    assert "would overwrite" in refused("sample", path, "--out", path)
    assert "for a diffusers pipeline" in refused("train", "distill", f"init_from={path}", "data.source=shapes")
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == content


def test_snapshot_inside_a_run_has_no_provenance(tiny_run):
    shutil.copytree(tiny_run, "run")
    write_snapshot(f"run/{SNAPSHOT}", make_ddpmpp())
    assert Provenance.of("run").record and not Provenance.of(f"run/{SNAPSHOT}").record


@pytest.mark.parametrize(
    ("module", "attribute", "value", "message"),
    [
        ("", "class_name", "VPPrecond", "VP preconditioning"),
        ("", "class_name", "VEPrecond", "VE preconditioning"),
        ("", "class_name", "iDDPMPrecond", "iDDPM preconditioning"),
        ("", "class_name", "OtherPrecond", "the class 'OtherPrecond'"),
        ("model", "class_name", "DhariwalUNet", "ADM"),
        ("model.map_noise", "class_name", "FourierEmbedding", "NCSN++"),
        ("model.enc.4x4_down.conv0", "resample_filter", torch.ones(1, 1, 4, 4), "resample_filter="),
        ("model.enc.4x4_block0", "num_heads", 2, "num_heads=2"),
        ("model.enc", "4x4_aux_residual", Layer("Linear"), "4x4_aux_residual"),
        ("model", "map_layer1", make_affine(32, 16), "embedding.out.bias has the shape (16,), expected (32,)"),
    ],
)
def test_other_architecture_is_refused(refused, module, attribute, value, message):
    network = make_ddpmpp()
    setattr(network.get_submodule(module), attribute, value)
    write_snapshot(SNAPSHOT, network)
    assert message in refused("convert", SNAPSHOT, "--out", "converted")
    assert not Path("converted").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"Not Found", "not a pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (pickle.dumps([1, 2]), "no network under the key 'ema'"),
        (pickle.dumps({"ema": np.array([None])}), "NumPy value of the type 'O8'"),
    ],
)
def test_other_file_is_refused(refused, content, message):
    Path(SNAPSHOT).write_bytes(content)
    assert message in refused("sample", SNAPSHOT)


@pytest.mark.parametrize("length", [2, 100, 50_000, -1])
def test_truncated_file_is_refused(refused, length):
    write_snapshot(SNAPSHOT, make_ddpmpp())
    Path(SNAPSHOT).write_bytes(Path(SNAPSHOT).read_bytes()[:length])
    assert "truncated" in refused("sample", SNAPSHOT)


def test_training_state_is_refused(refused):
    torch.save({"optimizer_state": {}}, "training-state-000100.pt")
    assert "give a network-snapshot" in refused("sample", "training-state-000100.pt")


def test_missing_snapshot_is_not_looked_up_on_the_hub(refused):
    assert refused("sample", "downloads/missing.pkl") == "error: no such model: downloads/missing.pkl"


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("is_nested", [False, True])
def test_other_global_is_refused_and_not_called(refused, is_nested):
    content = pickle.dumps(Call(open, "executed", "w"))
    Path(SNAPSHOT).write_bytes(pickle.dumps(Call(torch.storage._load_from_bytes, content)) if is_nested else content)
    assert "open', which is not allowed" in refused("sample", SNAPSHOT)
    assert not Path("executed").exists()
