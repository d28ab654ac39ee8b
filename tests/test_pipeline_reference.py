"""A pipeline as the teacher, against the stock pipeline: its timesteps, guidance, size and first denoising step."""

import inspect
import math
from dataclasses import replace
from pathlib import Path

import diffusers as D
import pipelines
import pytest
import torch
from einops import rearrange
from helpers import error, words
from pipelines import SD_NOISE, update_json

import scm
from scm.models import loading
from scm.nets import PipelineSettings
from scm.objectives.continuous import ConsistencyLoss
from scm.runtime.hardware import DTYPES
from scm.training.planning.plan import make_plan

CPU = torch.device("cpu")
PROMPT = "a red circle"
FLOW_SIGMAS = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
FLUX_SHIFT = {"shift": 3.0, "use_dynamic_shifting": True}
SCHEDULERS = {  # as the published repositories configure them
    "sd-1.5": ("sd", D.PNDMScheduler, SD_NOISE | {"skip_prk_steps": True}),
    "sd-outdated": ("sd", D.DDIMScheduler, SD_NOISE | {"steps_offset": 0, "clip_sample": True}),
    "sd-2.1-v": ("sd", D.DDIMScheduler, SD_NOISE | {"prediction_type": "v_prediction", "clip_sample": False}),
    "sd-karras": ("sd", D.DPMSolverMultistepScheduler, SD_NOISE | {"use_karras_sigmas": True}),
    "sd-heun": ("sd", D.HeunDiscreteScheduler, SD_NOISE),
    "sdxl": ("sdxl", D.EulerDiscreteScheduler, SD_NOISE | {"timestep_spacing": "leading"}),
    "sdxl-trailing": ("sdxl", D.EulerDiscreteScheduler, SD_NOISE | {"timestep_spacing": "trailing"}),
    "dit": ("dit", D.DDIMScheduler, {"clip_sample": False}),
    "sana": ("sana", D.DPMSolverMultistepScheduler, FLOW_SIGMAS | {"flow_shift": 3.0}),
    "sd3": ("sd3", D.FlowMatchEulerDiscreteScheduler, {"shift": 3.0}),
    "sd3-dynamic": ("sd3", D.FlowMatchEulerDiscreteScheduler, {"use_dynamic_shifting": True}),
    "flux-dev": ("flux", D.FlowMatchEulerDiscreteScheduler, FLUX_SHIFT),
    "flux-schnell": ("flux", D.FlowMatchEulerDiscreteScheduler, {"shift": 1.0}),
    "wan-2.1": ("wan", D.UniPCMultistepScheduler, FLOW_SIGMAS | {"flow_shift": 3.0}),
    "wan-2.2-ti2v": ("wan", D.UniPCMultistepScheduler, FLOW_SIGMAS | {"flow_shift": 5.0}),
}


def save_published(name):
    """Save a tiny pipeline with a published configuration as `base`, and return it as diffusers loads it."""
    family, scheduler_class, config = SCHEDULERS[name]
    pipelines.saved(family, Path("base"))
    scheduler_class(**config).save_pretrained("base/scheduler")
    update_json("base/model_index.json", scheduler=["diffusers", scheduler_class.__name__])
    if name == "flux-schnell":
        config = D.FluxTransformer2DModel.load_config("base/transformer")
        D.FluxTransformer2DModel.from_config(config, guidance_embeds=False).save_pretrained("base/transformer")
    if name == "wan-2.2-ti2v":
        update_json("base/model_index.json", expand_timesteps=True)
    if family == "dit":  # whose pipeline takes label 1,000 to mean none
        D.DiTTransformer2DModel(2, 8, 4, 8, num_layers=1, sample_size=8).save_pretrained("base/transformer")
    pipe = D.DiffusionPipeline.from_pretrained("base")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def load_teacher(shape=None, precision="fp32"):
    model = loading.open_in_place("base", loading.describe_in_place("base", PipelineSettings(), precision))
    return model.but(info=replace(model.info, form=replace(model.info.form, shape=shape))) if shape else model


def record_network_inputs(network, run):
    """The first sample's input at each distinct timestep, by timestep."""
    inputs = {}

    def record_input(module, args, kwargs):
        arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        timestep = float(arguments["timestep"].flatten()[0]) * (1000 if "img_ids" in arguments else 1)
        inputs.setdefault(timestep, next(iter(arguments.values()))[:1].clone())

    with network.register_forward_pre_hook(record_input, with_kwargs=True):
        run()
    return inputs


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_timesteps_and_first_step_match_the_stock_pipeline(name):
    pipe = save_published(name)
    family_name = SCHEDULERS[name][0]
    sides = {"dit": (8, 8), "sd3": (8, 12), "flux": (8, 64)}.get(family_name, (16, 32))
    for side, guidance in zip((*sides, sides[0], sides[0]), (None, 0.0, 1.0, 2.5)):
        if name == "flux-schnell" and guidance == 2.5:
            continue
        model = load_teacher((4, 2, side // 4, side // 4) if family_name == "wan" else (4, side, side))
        family = model.info.family
        keywords = family.keywords(model.info.form.shape) | {"num_inference_steps": 4, "output_type": "latent"}
        keywords |= {"prompt": PROMPT, "class_labels": [2]} | ({} if guidance is None else {"guidance_scale": guidance})
        keywords = {key: value for key, value in keywords.items() if key in family.defaults()}
        expected = record_network_inputs(getattr(pipe, family.part), lambda: pipe(**keywords))  # noqa: B023
        noise, expected_step, *_ = expected.values()
        if family_name == "flux":
            noise = rearrange(noise, "n (h w) (c i j) -> n c (h i) (w j)", h=side // 2, i=2, j=2)
        options = {"label": 2} if family_name == "dit" else {"prompt": PROMPT}
        options |= {"noise": noise, "guidance": guidance, "precision": "fp32"}
        if family_name == "wan":  # whose scheduler truncates its timesteps, and not its sigmas
            model.net.module.register_forward_pre_hook(lambda _, args: (args[0], (args[1] + 1e-4).floor(), *args[2:]))
        actual = record_network_inputs(model.net.module, lambda: model.sample(1, steps=4, **options))  # noqa: B023
        assert list(actual) == pytest.approx(list(expected), abs=1 if name == "sana" else 0.01)  # it truncates too
        if name != "sd-karras":  # whose sigmas lie between those of its rounded timesteps
            assert error(list(actual.values())[1], expected_step) < 2e-3


def test_flux_shifts_its_timesteps_by_the_token_count():
    save_published("flux-dev")
    times = load_teacher((4, 64, 64)).times(4)
    assert [round(1000 / (1 + 1 / math.tan(t))) for t in times] == [1000, 849, 652, 385]


def test_flux_schnell_takes_four_euler_steps_and_no_guidance():
    pipe = save_published("flux-schnell")
    model = load_teacher((4, 8, 8))
    assert (model.info.steps, model.info.family.tokens) == (4, 256)
    noise = torch.randn(1, 4, 8, 8)
    latents = rearrange(noise, "n c (h i) (w j) -> n (h w) (c i j)", i=2, j=2)
    keywords = {"height": 16, "width": 16, "num_inference_steps": 4, "max_sequence_length": 256, "output_type": "pt"}
    expected = 2 * pipe(PROMPT, latents=latents, **keywords).images - 1
    assert (model.sample(prompt=PROMPT, noise=noise, precision="fp32") - expected).abs().max() < 1e-3
    with pytest.raises(scm.UserError, match="guidance=3.5 has no effect"):
        model.sample(1, prompt=PROMPT, guidance=3.5)


@pytest.mark.parametrize("name, scale, reference_scale", [("sdxl", 0, 1), ("sdxl", 0.5, 1), ("flux-dev", 2, 2)])
def test_distillation_guides_the_teacher_as_sampling_does(name, scale, reference_scale):
    save_published(name)
    teacher = load_teacher((4, 8, 8))
    x, t, cond = teacher.info.signature.blank(2, CPU)
    x, cond = torch.randn_like(x), {key: torch.randn_like(values) for key, values in cond.items()}
    actual = ConsistencyLoss(teacher.net, teacher=teacher, sigma_data=1.0, guidance=[scale]).teacher(x, t, cond)
    settings = PipelineSettings(guidance=reference_scale if name == "flux-dev" else None)
    reference = loading.open_in_place("base", loading.describe_in_place("base", settings, "fp32"))
    assert torch.equal(actual, reference(x, t, cond))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    "config", [{}, {"clip_sample_range": 0.5}, {"thresholding": True, "sample_max_value": 2}, {"clip_sample": False}]
)
def test_the_teacher_clips_x0_as_its_scheduler_does(config, in_place):
    pipe = pipelines.ddpm()
    pipe.register_modules(scheduler=D.DDPMScheduler(**config))
    pipe.save_pretrained("base")
    teacher = load_teacher() if in_place else scm.load("base", "cpu")
    x, timestep = torch.randn(2, 3, 16, 16), 600
    with torch.no_grad():
        expected = pipe.scheduler.step(pipe.unet(x, timestep).sample, timestep, x).pred_original_sample
        x_t, t = teacher.net.conversion.to_trigflow(x, torch.full((2,), float(timestep)))
        velocity = ConsistencyLoss(pipelines.ddpm().unet, teacher=teacher, sigma_data=teacher.sd).velocity(x_t, t, None)
    assert error(teacher.denoise(x_t, t), expected) < 1e-3
    assert error(t[0].cos() * x_t - t[0].sin() * velocity, expected) < 1e-3


def test_a_teacher_with_dynamic_thresholding_is_distilled():
    pipe = pipelines.ddpm()
    pipe.register_modules(scheduler=D.DDPMScheduler(thresholding=True, sample_max_value=2))
    pipe.save_pretrained("base")
    pipelines.write_data(Path())
    student = scm.load(scm.train("distill", pipelines.get_overrides("ddpm")))
    assert student.sample(2).isfinite().all()
    assert student.guided(None) is student  # as its exported scheduler does not clip


def test_a_converted_ddpm_keeps_its_clipping(ok):
    pipelines.saved("ddpm", Path("base"))
    ok("convert", "base", "--out", "converted")
    x0 = scm.load("converted", "cpu").denoise(torch.randn(2, 3, 16, 16), 1.2)
    assert float(x0.abs().max()) == pytest.approx(1, abs=1e-5)


def test_a_scheduler_class_without_clipping_ignores_clip_sample():
    save_published("sdxl")
    update_json("base/scheduler/scheduler_config.json", clip_sample=True)
    assert load_teacher().info.lineage.base.schedule.clipping == {}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("version", ["0.6.0", "0.30.0"])
def test_the_default_size_is_the_stock_pipelines(version):
    pipelines.saved("sd", Path("base"))
    update_json("base/unet/config.json", _diffusers_version=version, sample_size=32)
    expected = D.DiffusionPipeline.from_pretrained("base").unet.config.sample_size
    assert load_teacher().info.form.shape[1] == expected == {"0.6.0": 64, "0.30.0": 32}[version]


def test_dit_takes_the_class_names_of_id2label():
    pipelines.saved("dit", Path("base"))
    update_json("base/model_index.json", id2label={"0": "tench, Tinca tinca", "1": "goldfish", "2": "shark"})
    model = scm.load("base", "cpu")
    assert torch.equal(model.sample(1, 2, label="goldfish"), model.sample(1, 2, label=1))
    pipelines.write_data(Path())
    counts = [len(list(Path("data", str(index)).glob("*.png"))) for index in range(3)]
    for index, name in enumerate(["tench", "goldfish", "shark"]):  # not in alphabetical order
        Path("data", str(index)).rename(Path("data", name))
    labels = make_plan("finetune", pipelines.get_overrides("dit"), CPU).data.labels
    assert labels.tolist() == [1] * counts[1] + [2] * counts[2] + [0] * counts[0]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("qk_norm", [None, "rms_norm_across_heads"])
def test_sana_sums_its_linear_attention_in_fp32(precision, qk_norm):
    pipelines.saved("sana", Path("base"))
    reference = D.SanaTransformer2DModel(4, 4, 2, 8, 2, 2, 8, 16, 16, sample_size=8, qk_norm=qk_norm).eval()
    for name, weight in reference.named_parameters():
        weight.data *= 8 if ".attn1.to_" in name and "to_out" not in name else 1  # so that fp16 sums overflow
    reference.save_pretrained("base/transformer")
    x, text, mask, time = torch.randn(1, 4, 32, 32), torch.randn(1, 8, 16), torch.ones(1, 8), torch.tensor([500.0])
    with torch.no_grad():
        expected = reference(x, text, time, encoder_attention_mask=mask).sample
        actual = load_teacher(precision=precision).net.predicted(x, time, {"text": text, "mask": mask})
    assert error(actual, expected) < 4 * torch.finfo(DTYPES[precision]).eps


@pytest.mark.parametrize("name", ["sd", "sana", "flux"])
def test_a_half_precision_network_can_compute_in_fp32_for_the_jvp_check(name):
    pipelines.TINY[name]().to(torch.bfloat16).save_pretrained("base")
    half, full = (load_teacher((4, 8, 8), precision) for precision in ("bf16", "fp32"))
    x, t, cond = full.info.signature.blank(2, CPU)
    x = torch.randn_like(x)
    with torch.no_grad():
        expected = full.net(x, t, cond)
        with half.net.compute_in_fp32(CPU):
            assert error(half.net(x, t, cond), expected) < 1e-5
        assert error(half.net(x, t, cond), expected) > 1e-4


def test_wan_refuses_images_of_any_size_with_one_remedy(refused):
    pipelines.saved("wan", Path("base"))
    pipelines.write_data(Path())
    for size in ({}, {"data.size": 32}):
        message = refused("train", "distill", *words(pipelines.get_overrides("wan") | {"data.source": "data"} | size))
        assert "give those as an .npz" in message
