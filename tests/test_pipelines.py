"""A pipeline's own network as the student, against stock diffusers."""

import json
import runpy
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import diffusers
import huggingface_hub
import matplotlib.cbook
import numpy as np
import pipelines
import pytest
import stock
import torch
from einops import rearrange
from helpers import ROOT, error, finish, flat, free_port, last_checkpoint, same_state, start, torchrun, words
from PIL import Image
from safetensors.torch import load_file

import scm
from benchmarks import published
from benchmarks.timing import peak_memory
from scm.data.feed import Feed
from scm.data.form import to_bytes
from scm.models import loading, sampler
from scm.nets import PipelineSettings
from scm.objectives.native import NativeLoss
from scm.pipelines.families import FAMILIES
from scm.reporting import pictures
from scm.runtime.hardware import autocast
from scm.runtime.randomness import Draws
from scm.training.planning.plan import dry_plan, make_plan
from scm.training.step import Trainer, accelerator_for

CPU = torch.device("cpu")
slow = pytest.mark.slow


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """With pictures in classes, their captions, and a video's latents."""
    home = tmp_path_factory.mktemp("pipelines")
    pipelines.write_data(home)
    return home


@pytest.fixture
def keys(home):
    """Of a short run on a family's tiny pipeline, which tests must not change."""

    def of(name, **more):
        base = home / name if (home / name).exists() else pipelines.saved(name, home / name)
        return pipelines.get_overrides(name, base, home) | more

    return of


@pytest.fixture
def as_stock(monkeypatch):
    """Our samples of what `stock.sampled` asks for, from the noise that it draws."""

    def sample(model, **options):
        shape = model.info.form.shape
        kind = model.net.family.pipeline
        torch.manual_seed(0)
        noise = [torch.randn(2, *shape) for _ in range(4)]
        if kind == "FluxPipeline":  # whose scheduler draws for patches
            unpacked = "n (h w) (c i j) -> n c (h i) (w j)"
            noise[1:] = [rearrange(z.reshape(2, -1, 16), unpacked, h=shape[1] // 2, i=2, j=2) for z in noise[1:]]
        asked = {"DDPMPipeline": {}, "DiTPipeline": {"label": stock.LABELS}}.get(kind, {"prompt": stock.PROMPTS})
        with monkeypatch.context() as patch:
            patch.setattr(sampler, "noise", lambda model, seed, rows, step: noise[step].to(model.device))
            return model.sample(2, precision="fp32", **asked, **options)

    return sample


def as_it_is(base):
    return loading.open_in_place(base, loading.describe_in_place(base, PipelineSettings(), "fp32"))


def opened(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder), json.loads(Path(folder, "call.json").read_text())


@slow
@pytest.mark.parametrize("name", pipelines.TINY)
def test_every_family_trains_resumes_and_samples_alike_in_stock_diffusers(name, keys, ok, as_stock):
    shutil.copytree(keys(name)["init_from"], "base")
    ours = {}
    for kind, rank in ("whole", None), ("lora", 2):
        settings = keys(name, init_from="base", checkpoint_every=2, **{"lora.rank": rank})
        ok("train", "distill", *words(settings), f"out={kind}")
        shutil.copytree(kind, f"{kind}-again")
        max(Path(f"{kind}-again/checkpoints").iterdir()).unlink()
        assert "steps 3 to 4" in ok("train", f"{kind}-again").err
        assert torch.cuda.is_available() or same_state(kind, f"{kind}-again")
        ok("export", kind, "--format", "diffusers", "--out", f"{kind}-stock")
        ours[kind] = as_stock(scm.load(kind))
    assert (ours["whole"] - ours["lora"]).abs().max() > 0.02
    finish(start(ROOT / "tests/stock.py", "whole-stock", "lora-stock"))
    for kind, samples in ours.items():
        theirs = torch.load(f"{kind}-stock.pt")
        assert ("adapter" in theirs) == (kind == "lora" and name not in ("ddpm", "dit"))
        for made in theirs.values():
            assert (made - samples).abs().max() < 1e-3


@pytest.mark.parametrize("name", [name if name == "sd3" else pytest.param(name, marks=slow) for name in pipelines.TINY])
def test_a_pipeline_samples_as_it_does_in_diffusers_at_its_usual_guidance(name, keys, as_stock):
    """By Euler's steps, which are DDIM's, at the same times."""
    base = keys(name)["init_from"]
    model = as_it_is(base)
    if name in ("sana", "flux", "wan"):
        shape = {"sana": (4, 16, 16), "flux": (4, 8, 8), "wan": (4, 2, 4, 4)}[name]
        model = model.but(info=replace(model.info, form=replace(model.info.form, shape=shape)))
    family = model.net.family
    pipe = diffusers.DiffusionPipeline.from_pretrained(base)
    if family.flow:
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift_terminal=0.5)
        times = [np.pi / 2, np.pi / 4]
    else:
        ddim = {"timestep_spacing": "trailing", "clip_sample": name == "ddpm", "set_alpha_to_one": True}
        pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config, **ddim)
        pipe.scheduler.step = partial(pipe.scheduler.step, use_clipped_model_output=True)
        times = pipe.scheduler.alphas_cumprod[[999, 499]].double().sqrt().acos().tolist()
    keywords = family.keywords(model.info.form.shape) | {"num_inference_steps": 2}
    keywords = {key: value for key, value in keywords.items() if key in family.defaults()}
    if name == "dit":  # whose pipeline takes label 1,000 to mean none
        pipe.transformer.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"class_labels": kwargs["class_labels"].clamp(max=3)}),
            with_kwargs=True,
        )
    assert error(as_stock(model, times=times, solver="ddim"), stock.sampled(pipe, keywords)) < 2e-3


def test_a_lora_of_an_eps_model_predicts_v_holds_only_its_adapter_and_exports(keys, ok, refused, as_stock):
    shutil.copytree(keys("sd")["init_from"], "base")
    Path("base/README.md").write_text("---\ntags: [a]\nlicense: openrail++\n---\n")
    shown = {"lora.rank": 2, "net.checkpointing": True, "eval.every": 4, "eval.n": 8, "preview_every": 4}
    assert "Captions:" in ok("train", "distill", *words(keys("sd", init_from="base", **shown)), "out=run").err
    model = scm.load("run")
    assert (model.info.lineage.prediction, model.info.guidance) == ("v", (7.5,))
    stored = load_file("run/model/model.safetensors")
    assert all(".lora_" in name for name in stored) and not Path("run/model/vae").exists()
    assert stored["module.time_embedding.linear_1.lora_B.default.weight"].any()
    assert not any("base_layer" in name for name in last_checkpoint("run"))
    assert Image.open("run/samples/0000004.png").width > 3 * 128  # with room for the prompts

    ok("export", "run", "--format", "diffusers", "--out", "stock")
    assert (stock.sampled(*opened("stock")) - as_stock(model)).abs().max() < 1e-3
    texts = [*Path("stock").rglob("*.json"), Path("run/model/README.md")]
    assert not any(str(Path.cwd()) in path.read_text() for path in texts)
    assert "exists" in refused("export", "run", "--format", "diffusers", "--out", "stock")
    assert "--format diffusers" in refused("export", "run", "--out", "model.onnx")
    assert scm.load("stock").info.kind == "consistency"

    assert "needs a prompt" in refused("sample", "run")
    assert "8 samples, of 4 steps" in ok("sample", "run", "--prompt", "a red circle", "--prompt", "a square").err
    assert json.loads(Image.open("samples.png").text["prompts"]) == ["a red circle", "a square"] * 4
    assert huggingface_hub.ModelCard.load("run/model/README.md").data.license == "openrail++"
    del model
    pipelines.unet().save_pretrained("base/unet")
    assert "restore its unet" in refused("sample", "run", "--prompt", "a square")
    shutil.rmtree("base")
    assert "is gone" in refused("sample", "run", "--prompt", "a square")


@pytest.mark.parametrize("name", ["flux", *(pytest.param(name, marks=slow) for name in ("sdxl", "dit", "sana", "wan"))])
def test_a_lora_shares_one_half_precision_copy_with_its_teacher_and_keeps_time_in_fp32(name, keys):
    plan = make_plan("distill", keys(name, precision="bf16", **{"lora.rank": 2, "net.checkpointing": False}), CPU)
    student = Trainer(plan, accelerator_for(plan.config)).objective.net
    teacher = plan.models["teacher"].net
    assert {p for p in student.parameters() if not p.requires_grad} == set(teacher.parameters())
    assert sum(p.dtype == torch.bfloat16 for p in teacher.parameters()) > len(list(teacher.parameters())) / 2
    clock = next(part for key, part in student.named_modules() if key.endswith(student.family.clock))
    seen = []
    clock.register_forward_hook(lambda _, given, output: seen.append(output if torch.is_tensor(output) else output[0]))
    x, t, cond = plan.info.signature.blank(2, next(student.parameters()).device)
    with torch.no_grad(), autocast("bf16", x.device):
        student(x, t + t.new_tensor([0, 1e-4]), cond)  # which no half type could tell apart
    assert seen[0].dtype == torch.float32 and 0 < error(seen[0][0], seen[0][1]) < 0.2


@pytest.mark.parametrize("name", ["ddpm", "sd3"])
def test_the_native_loss_is_the_one_that_diffusers_trains_with(name, keys):
    base = keys(name)["init_from"]
    model = as_it_is(base)
    pipe = diffusers.DiffusionPipeline.from_pretrained(base)
    x0 = torch.randn(2, *model.info.form.shape)
    draws = Draws(0, 0, 2)
    noise = draws.normal("z", x0)
    if name == "ddpm":
        step = torch.tensor(700)
        signal = pipe.scheduler.alphas_cumprod[step]
        t, cond = float(signal.sqrt().acos()), None
        expected = pipe.unet(pipe.scheduler.add_noise(x0, noise, step), step).sample - noise
    else:
        t, cond = float(np.arctan2(0.7, 0.3)), {"text": torch.randn(2, 5, 32), "pooled": torch.randn(2, 32)}
        expected = pipe.transformer(0.3 * x0 + 0.7 * noise, *cond.values(), torch.full((2,), 700.0)).sample - (
            noise - x0
        )
    only = scm.timesteps.get("uniform", min_t=t - 1e-7, max_t=t + 1e-7)
    loss = NativeLoss(model.net, times=only, sigma_data=1.0, label_dropout=0)(x0, cond, draws=draws).loss
    assert error(loss, expected.square().mean()) < 1e-3


@pytest.mark.parametrize("name", [name if name == "sd3" else pytest.param(name, marks=slow) for name in pipelines.TINY])
def test_the_tangent_is_exact_but_for_a_backward_difference_of_the_features_of_time(name, keys):
    def tangent(stride):
        base = keys(name)["init_from"]
        info = loading.describe_in_place(base, PipelineSettings(tokens=None, time_stride=stride), "fp32")
        net = loading.open_in_place(base, info).net
        _, t, cond = info.signature.blank(2, CPU)
        torch.manual_seed(0)
        x, dx = torch.randn(2, 2, *{"flux": (4, 8, 8), "wan": (4, 2, 4, 4)}.get(name, info.form.shape))
        return scm.jvp(net, x, t, dx, torch.ones_like(t), cond)  # which proves each exact axis by finite differences

    (F, exact), (_, near), (same, usual) = map(tangent, (0, 0.02, 20))
    assert error(near, exact) < 0.02 < error(usual, exact) and torch.equal(F, same)


def test_a_tuned_pipeline_teaches_a_lora_from_prompts_alone(keys, ok, refused, as_stock):
    settings = keys("sd3", **{"net.checkpointing": False})
    ok("train", "finetune", *words(settings), "time.name=flux_shift", "out=tuned")
    Path("prompts.txt").write_text("a red circle\na blue square\n")
    del settings["net.tokens"]
    settings |= {"init_from": "tuned", "data.source": "prompts.txt", "data.count": 3, "lora.rank": 2}
    assert "3 samples" in ok("train", "distill", *words(settings), "objective.guidance=2", "out=run").err
    tuned, student = (load_file(f"{run}/model/model.safetensors") for run in ("tuned", "run"))
    assert torch.equal(student["module.proj_out.base_layer.weight"], tuned["module.proj_out.weight"])
    shutil.rmtree("tuned")
    assert "holds prompts, and no pictures" in refused("eval", "run", "--features", "random")
    ok("export", "run", "--format", "diffusers", "--out", "stock", "--steps", 2)
    assert (stock.sampled(*opened("stock")) - as_stock(scm.load("run"), steps=2)).abs().max() < 1e-3


@slow
def test_a_run_with_one_caption_is_scored_and_tuned_with_it(keys, ok, home):
    shutil.copytree(home / "data", "data", ignore=shutil.ignore_patterns("*.txt"))
    ok("train", "distill", *words(keys("sd3", **{"data.source": "data", "data.caption": "a shape"})), "out=run")
    assert "2 steps: Frechet" in ok("eval", "run", "--features", "random", "--n", 8, "--steps", 2).out
    assert "Times" in ok("tune", "run", "--n", 8, "--steps", 2).out


@slow
@pytest.mark.parametrize("name", ["sd", "dit", "ddpm"])
def test_a_report_has_the_pipeline_as_its_teacher(name, keys, ok):
    ok("train", "distill", *words(keys(name, **{"lora.rank": 2})), "out=run")
    ok("report", "run", "--n", 8)
    page = Path("report.html").read_text()
    assert ("<th>Follow their condition</th>" in page) == (name != "ddpm")
    assert "teacher, 32 steps" in page and ('<div title="a ' in page) == (name == "sd")


@pytest.mark.parametrize("bad", [{"data.count": 5}, {"time.max_t": 1.0}, {"eval.weights": "mine.pth"}])
def test_a_bad_key_is_refused_before_the_data_is_read(bad, keys, refused):
    Path("empty").mkdir()
    message = refused("train", "distill", *words(keys("sd3", **bad, **{"data.source": "empty"})))
    assert "has no effect" in message or "times end at" in message


def test_a_dry_run_sees_half_precision_in_recomputed_blocks(keys):
    settings = keys("sd", **{"lora.rank": 2, "net.checkpointing": True, "data.size": 256})
    full, half = (dry_plan("distill", settings | {"precision": name}, CPU).cost for name in ("fp32", "bf16"))
    assert half.sample_bytes < full.sample_bytes


def test_what_does_not_fit_a_pipeline_is_refused(keys, refused, tiny_run):
    def train(name, *more, recipe="distill"):
        given = {word.partition("=")[0] for word in more}
        return refused("train", recipe, *words({k: x for k, x in keys(name).items() if k not in given}), *more)

    assert "init_from=PIPELINE" in refused("train", "distill", "data.source=shapes")
    assert "scm's own" in train("sd", f"init_from={tiny_run}")
    assert "one scale" in train("sd", "objective.guidance=[1,3]")
    assert "one time" in train("sd", "objective.anchor=0.5")
    assert "data.labels=True does not fit" in train("sd", "data.labels=true")
    assert "net.tokens has no effect" in train("sd", "net.tokens=8")
    assert "multiple of 4" in train("sd3", "data.size=18")
    assert "only its own size" in train("ddpm", "data.size=32")
    assert "has no caption" in train("sd", "data.source=ring")
    assert "array of latents" in train("wan", "data.source=shapes")
    assert "recipe distill or finetune" in refused("train", "demo", f"init_from={keys('sd')['init_from']}")
    assert "lora.rank has no effect" in refused("train", "toy", "lora.rank=4")
    assert "ONNX" in refused("export", tiny_run, "--format", "diffusers", "--out", "stock")
    shutil.copytree(keys("sd")["init_from"], "other")
    index = json.loads(Path("other/model_index.json").read_text())
    for change, message in (
        ({"_class_name": "KandinskyPipeline"}, "is a KandinskyPipeline"),
        ({"unet": ["mine", "Net"]}, "code from mine"),
    ):
        Path("other/model_index.json").write_text(json.dumps(index | change))
        assert message in train("sd", "init_from=other")
    assert not Path("runs").exists()


@slow
@pytest.mark.cpu
@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("name", ["sd", "sd3"])
def test_a_dry_run_tells_a_loras_memory(name, checkpointing, keys):
    wider = {"sd": {"unet": pipelines.unet(64)}, "sd3": {"transformer": pipelines.sd3_transformer(4, 64, 6)}}
    pipelines.TINY[name](**wider[name]).save_pretrained("base")
    sizes = {"batch": 4, "data.size": 32, "lora.rank": 16, "net.checkpointing": checkpointing, "objective.retune": 0}
    settings = keys(name, init_from="base", **sizes)
    plan = make_plan("distill", settings, CPU)
    trainer = Trainer(plan, accelerator_for(plan.config))
    trainer.step(0)
    held = [*trainer.live(), *trainer.optimizer.gradients, *trainer.objective.parameters()]
    held += plan.models["teacher"].net.parameters()
    measured = sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in held}.values())
    measured += peak_memory(lambda: trainer.step(1))
    assert dry_plan("distill", settings, CPU).cost.memory(4) == pytest.approx(measured, rel=0.15)


@slow
@pytest.mark.parametrize(
    ("name", "parameters", "card"), [("sdxl", 2_567_463_684, 24e9), ("flux", 11_901_408_320, 48e9)]
)
def test_a_lora_of_a_published_pipeline_fits_its_card_at_1024_pixels(name, parameters, card):
    settings = {"init_from": str(published.write(name, Path(name))), "lora.rank": 16, "precision": "bf16"}
    plan = dry_plan("distill", settings | {"net.checkpointing": True}, CPU)
    assert sum(p.numel() for p in plan.info.lineage.base.skeleton().parameters()) == parameters
    assert plan.config.data.size == 1024 and 2 * parameters < plan.cost.memory(1) < 0.8 * card


@slow
def test_the_example_adds_a_family(keys, ok, as_stock, monkeypatch):
    monkeypatch.setitem(FAMILIES, "PixArtSigmaPipeline", None)  # so that it is taken out again
    runpy.run_path(ROOT / "examples/pixart.py")
    sizes = {"cross_attention_dim": 16, "caption_channels": 32, "sample_size": 8, "use_additional_conditions": False}
    net = diffusers.PixArtTransformer2DModel(2, 8, num_layers=2, **sizes)
    parts = pipelines.tokenizer(), pipelines.t5(), pipelines.vae(), net, diffusers.DPMSolverMultistepScheduler()
    diffusers.PixArtSigmaPipeline(*parts).save_pretrained("base")
    ok("train", "distill", *words(keys("sd3", init_from="base", **{"lora.rank": 2})), "out=run")
    ok("export", "run", "--format", "diffusers", "--out", "stock")
    assert (stock.sampled(*opened("stock")) - as_stock(scm.load("run"))).abs().max() < 1e-3


@slow
@pytest.mark.parametrize("name", ["sct", "cd", "ect", "vsd", "reflow"])
def test_other_objectives_train_a_lora_that_exports(name, keys, ok, as_stock):
    settings = keys("sd", **{"lora.rank": 2, "objective.name": name, "optimizer.name": "muon"})
    ok("train", "distill", *words(settings), "out=run")
    ok("export", "run", "--format", "diffusers", "--out", "stock")
    model = scm.load("run")
    if not model.info.sampler.is_velocity:
        assert (stock.sampled(*opened("stock")) - as_stock(model)).abs().max() < 1e-3


@slow
def test_a_student_that_is_tuned_further_exports_what_it_predicts(keys, ok):
    ok("train", "distill", *words(keys("ddpm")), "out=student")
    ok("train", "finetune", *words(keys("ddpm", init_from="student")), "out=tuned")
    ok("export", "tuned", "--format", "diffusers", "--out", "stock")
    scheduler = opened("stock")[0].scheduler
    assert isinstance(scheduler, diffusers.DDPMScheduler) and scheduler.config.prediction_type == "v_prediction"


@slow
def test_compiled_blocks_train_a_pipeline_alike(keys, ok, as_stock):
    for compiled in ("true", "false"):
        result = ok(
            "train", "distill", *words(keys("sd3", **{"lora.rank": 2})), f"compile={compiled}", f"out={compiled}"
        )
        assert "failed its check" not in result.err
    assert error(as_stock(scm.load("true")), as_stock(scm.load("false"))) < 1e-3


@slow
def test_a_study_ablates_the_times_of_a_lora(keys, ok):
    settings = keys("sd3", **{"lora.rank": 2, "eval.n": 8, "eval.steps": [2]})
    variants = {name: {"time.name": name} for name in ("logit_normal", "flux_shift")}
    Path("study.yaml").write_text(
        json.dumps({"recipe": "finetune", "seeds": [0], "overrides": settings, "variants": variants})
    )
    ok("ablate", "study.yaml", "out=study")
    a, b = (load_file(next(Path("study", name).rglob("model/model.safetensors"))) for name in variants)
    assert not all(torch.equal(a[name], b[name]) for name in a)


@slow
def test_the_published_vae_takes_a_photo_through_the_cache_and_back(keys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    pipelines.sd(vae=vae).save_pretrained("base")
    Path("photos").mkdir()
    shutil.copy(matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False), "photos")
    photos = {"data.source": "photos", "data.size": 256, "data.caption": "a portrait"}
    plan = make_plan("finetune", keys("sd", init_from="base", **photos), CPU)
    photo = torch.tensor(plan.data.images.values) / 127.5 - 1
    x0, _ = Feed(plan.data, 0, False, CPU)(Draws(0, 0, 1))
    with torch.no_grad():
        assert error(x0, 0.18215 * vae.encode(photo).latent_dist.mode()) < 1e-4
        back = plan.models["init_from"].restore(x0)
        assert error(back, vae(photo).sample.clamp(-1, 1)) < 1e-4
    pictures.save(pictures.grid(to_bytes(torch.cat([photo, back]))), Path("round-trip.png"))
    assert 10 * torch.log10(4 / (back - photo).square().mean()) > 24  # decibels


@slow
@pytest.mark.cpu
def test_two_processes_train_the_lora_that_one_does(keys, ok):
    settings = words(keys("sd3", **{"lora.rank": 2, "net.checkpointing": True}))
    ok("train", "distill", *settings, "out=one")
    finish(
        torchrun(
            "--nproc_per_node=2", f"--master_port={free_port()}", ROOT / "train.py", "distill", *settings, "out=two"
        )
    )
    one, two = (flat(load_file(f"{run}/model/model.safetensors").values()) for run in ("one", "two"))
    assert error(two, one) < 1e-4
