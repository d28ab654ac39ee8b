import math
import shutil
from fnmatch import fnmatch
from pathlib import Path

import diffusers
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, SD, TINY, GaussianFlow, error, randomised, words

import scm
from scm.models.convert import convert
from scm.models.export import export
from scm.models.loading import locate
from scm.models.sampler import noise
from scm.sampling import procedures
from scm.tangent.pair import Pair

UNET = {"sample_size": 8, "block_out_channels": (16, 32), "layers_per_block": 1, "norm_num_groups": 4}
UNET |= {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}


def pipeline(unet=None, safe=True, **schedule):
    scheduler = diffusers.DDPMScheduler(clip_sample=False, **schedule)  # so that every value of x0 is compared
    made = diffusers.DDPMPipeline(randomised(diffusers.UNet2DModel(**UNET | (unet or {}))).eval(), scheduler)
    made.save_pretrained("ddpm", safe_serialization=safe)
    return made


def assert_same_x0(model, unet, scheduler):
    for step in (0, 1, 50, 300, 700, 950):
        signal = float(scheduler.alphas_cumprod[step])
        x, t = torch.randn(2, *model.info.form.shape), math.atan(math.sqrt(1 / signal - 1) / SD)
        expected = scheduler.step(unet(x, step).sample, step, x).pred_original_sample
        assert error(model.denoise(x * math.cos(t) / math.sqrt(signal), t), expected) < 1e-3


def assert_same_ddim(model, unet, scheduler):
    scheduler = diffusers.DDIMScheduler.from_config(scheduler.config, clip_sample=False)
    scheduler.set_timesteps(10)
    signals = scheduler.alphas_cumprod[scheduler.timesteps].double()
    times, x = ((1 / signals - 1).sqrt() / SD).atan().tolist(), torch.randn(2, *model.info.form.shape)
    ours = procedures.solve(model, x * math.cos(times[0]) / math.sqrt(signals[0]), times, SD, order=1)
    for step in scheduler.timesteps:
        x = scheduler.step(unet(x, step).sample, step, x).prev_sample
    assert error(ours, x) < 1e-3


@torch.no_grad()
@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("betas", ["linear", "squaredcos_cap_v2"])
def test_a_pipeline_as_a_teacher(prediction, betas):
    made = pipeline(safe=betas == "linear", prediction_type=prediction, beta_schedule=betas)
    assert_same_x0(scm.load("ddpm", "cpu"), made.unet, made.scheduler)
    assert_same_ddim(scm.load("ddpm", "cpu"), made.unet, made.scheduler)


@pytest.mark.parametrize("process", ["edm", "flow"])
def test_the_users_module_through_wrap(process):
    class Theirs(torch.nn.Module):
        """The exact predictor for N(0.3, 0.2^2), in its own variables."""

        def forward(self, x, time):
            a, s = (1, time[:, None]) if process == "edm" else (1 - time[:, None], time[:, None])
            x0 = 0.3 + a * 0.04 * (x - a * 0.3) / (a**2 * 0.04 + s**2)
            return x0 if process == "edm" else (x - x0) / s

    model, x, t = scm.wrap(Theirs(), process, (2,)), torch.randn(50, 2), torch.linspace(0.02, 1.55, 50)
    assert error(model(x, t), GaussianFlow(0.3, 0.2)(x, t)) < 1e-3
    samples = model.sample(20_000, 64)
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((0.3, 0.2), abs=0.005)


@torch.no_grad()
@pytest.mark.parametrize("unet", [{}, {"downsample_padding": 0, "attention_head_dim": None, "flip_sin_to_cos": False}])
def test_convert_keeps_the_network(ok, unet):
    made = pipeline(unet)
    ok("convert", "ddpm", "--out", "ours")
    net, x, steps = scm.load("ours", "cpu").net, torch.randn(2, 3, 8, 8), torch.tensor([10, 600])
    emb = torch.nn.functional.silu(made.unet.time_embedding(made.unet.time_proj(steps)))
    assert error(net.output(Pair(x), Pair(emb), {}, torch.float32).value, made.unet(x, steps).sample) < 1e-4


@torch.no_grad()
def test_the_refitted_time_embedding_follows_the_ddpms():
    """A trained embedding is smooth, so this one is made to use only the slow features of the step."""
    made = pipeline({"block_out_channels": (32, 32)})
    first = made.unet.time_embedding.linear_1.weight
    first *= 4 * (torch.arange(32) % 16 >= 9)
    made.save_pretrained("ddpm")
    model = scm.load("ddpm", "cpu")
    converted, kept = convert(model)
    steps = torch.arange(20, 700, 40)
    t = ((1 / made.scheduler.alphas_cumprod[steps] - 1).sqrt() / SD).atan()
    expected = torch.nn.functional.silu(made.unet.time_embedding(made.unet.time_proj(steps)))
    found = converted.net.embedding(Pair(t), {}).value
    assert kept > 0.99 and (found - expected).norm() < 0.1 * (expected - expected.mean(0)).norm()
    x = SD * torch.randn(6, 3, 8, 8)
    assert error(converted.denoise(x, t[:6]), model.denoise(x, t[:6])) < 0.02


def test_what_cannot_be_converted_is_named_and_still_teaches(ok, refused):
    pipeline({"act_fn": "mish"})
    assert "act_fn=mish" in refused("convert", "ddpm", "--out", "ours")
    settings = {key: value for key, value in TINY.items() if "pretrain" not in key}
    ok("train", "demo", *words(settings), "objective.name=scd", "init_from=null", "teacher=ddpm")
    assert "32 steps: Frechet distance" in ok("eval", "ddpm", "--data", "shapes", "--features", "random", "--n", 8).out


def test_init_from_converts_on_the_way(ok):
    pipeline()
    settings = {key: value for key, value in TINY.items() if not key.startswith("net.")}
    result = ok("train", "cifar10-fast", *words(settings), "data.source=shapes", "pretrain.init_from=ddpm")
    assert "Converted ddpm" in result.err and scm.load("runs/cifar10-fast").info.net["layout"] == "ddpm"


def test_a_pickle_runs_nothing(refused):
    class Planted:
        def __reduce__(self):
            return Path("ran").touch, ()

    pipeline(safe=False)
    torch.save(Planted(), "ddpm/unet/diffusion_pytorch_model.bin")
    assert "cannot read" in refused("sample", "ddpm") and not Path("ran").exists()


@pytest.mark.slow
@torch.no_grad()
def test_the_published_ddpm(monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    folder = locate("google/ddpm-cifar10-32")
    unet, scheduler = diffusers.UNet2DModel.from_pretrained(folder), diffusers.DDPMScheduler.from_pretrained(folder)
    model = scm.load(folder, "cpu")
    assert_same_x0(model, unet, scheduler)
    assert_same_ddim(model, unet, scheduler)
    converted, kept = convert(model)
    x, t = SD * torch.randn(3, 3, 32, 32), torch.tensor([0.3, 0.8, 1.1])
    assert kept > 0.99 and error(converted.denoise(x, t), model.denoise(x, t)) < 0.1


def vae(folder):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    made = diffusers.AutoencoderKL(block_out_channels=(4, 4), latent_channels=2, norm_num_groups=2, **blocks)
    made.save_pretrained(folder)
    return made


def test_latents(ok, refused, monkeypatch):
    made, images = vae("vae"), torch.randint(256, (24, 3, 8, 8), dtype=torch.uint8)
    np.save("images.npy", images)
    settings = TINY | {"data.source": "images.npy", "data.vae": "vae", "data.flip": True}
    ok("train", "demo", *words(settings))
    model, latents = scm.load("runs/demo"), made.encode(images / 127.5 - 1).latent_dist.mode()
    assert model.info.form.mean == pytest.approx(latents.mean((0, 2, 3)).tolist(), abs=1e-5)
    undecoded = scm.Model(model.net, model.info).sample(3)
    torch.testing.assert_close(model.sample(3), made.decode(undecoded).sample.clamp(-1, 1))
    assert "Frechet distance" in ok("eval", "runs/demo", "--features", "random", "--n", 8).out

    vae("other")
    later = {key: value for key, value in settings.items() if "pretrain" not in key} | {"out": "later"}
    line = refused("train", "demo", *words(later | {"data.vae": "other", "init_from": "runs/demo/teacher"}))
    assert "latents of this data.vae" in line
    monkeypatch.delattr(scm.data.vae.VAE, "encode")  # a further run finds the latents on disk
    ok("train", "demo", *words(later), "init_from=runs/demo/teacher")


def exported(ok, run, *options):
    ok("export", run, "--out", "sampler.onnx", *options)
    assert [path.name for path in Path().glob("*.onnx*")] == ["sampler.onnx"]
    assert b"site-packages" not in Path("sampler.onnx").read_bytes()
    return onnxruntime.InferenceSession("sampler.onnx")


@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.cpu
def test_onnx_matches_pytorch_at_any_batch_size(ok, guided, tiny_run, guided_run):
    run, steps = (guided_run, 3) if guided else (tiny_run, 2)
    session, model = exported(ok, run, *["--steps", 3] * guided), scm.load(run)
    assert [entry.name for entry in session.get_inputs()] == ["noise", "labels", "guidance"][: 1 + 2 * guided]
    for n in (1, 7):
        inputs = {"noise": torch.stack([noise(model, 0, range(n), step) for step in range(steps)]).numpy()}
        inputs |= {"labels": np.full(n, 2), "guidance": np.full(n, 2.5, np.float32)} if guided else {}
        expected = model.sample(n, steps, **{"label": 2, "guidance": 2.5} if guided else {})
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-4)


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("options", [{"max_shard_size": "100KB"}, {"variant": "fp16"}])
def test_weights_in_shards_or_as_a_variant(options, safe, monkeypatch):
    import huggingface_hub

    made = pipeline()
    made.unet.half()
    made.save_pretrained("hub/owner/other", safe_serialization=safe, **options)

    def download(repository, allow_patterns, revision=None):
        home = Path("hub", repository)
        for path in home.rglob("*.*"):
            if any(fnmatch(str(path.relative_to(home)), pattern) for pattern in allow_patterns):
                (copy := "cache" / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
        return "cache" / home

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    for source in "hub/owner/other", "owner/other":
        torch.testing.assert_close(scm.load(source, "cpu").net.module.state_dict(), made.unet.float().state_dict())


def test_a_transformer_is_not_converted(refused):
    net = diffusers.DiTTransformer2DModel(2, 8, 3, num_layers=1, sample_size=8)
    diffusers.DiTPipeline(net, vae("vae"), diffusers.DDIMScheduler()).save_pretrained("dit")
    assert "scm train distill" in refused("convert", "dit", "--out", "ours")
    assert "holds a DiTTransformer2DModel" in refused("convert", "dit/transformer", "--out", "ours")
    with pytest.raises(scm.UserError, match="wrap it again"):
        scm.wrap(net, "flow", (3, 8, 8)).save("ours")


@pytest.mark.cpu
@pytest.mark.slow
def test_an_onnx_model_loads_without_warnings(capfd):
    stored = ROOT / "tests/fixtures/format-1/edm2"
    export(scm.load(stored), Path("sampler.onnx"))
    session, model = onnxruntime.InferenceSession("sampler.onnx"), scm.load(stored)
    assert "CastLike" not in capfd.readouterr().err
    inputs = {"noise": torch.stack([noise(model, 0, range(2), step) for step in range(2)]).numpy()}
    inputs |= {"labels": np.full(2, 1), "guidance": np.full(2, model.info.guidance[0], np.float32)}
    np.testing.assert_allclose(session.run(None, inputs)[0], model.sample(2, label=1), atol=1e-4)
