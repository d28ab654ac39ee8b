"""Small pipelines learn captioned shapes, and their LoRA students draw them in stock diffusers."""

import json
from pathlib import Path

import diffusers
import pipelines
import pytest
import torch
from torch_fidelity import metric_fid

import scm
from benchmarks.quality.judges import classifier
from scm.data import synthetic
from scm.data.form import to_bytes
from scm.reporting import pictures

PROMPTS = [f"a {colour} {shape}" for colour in synthetic.COLOUR_NAMES for shape in synthetic.SHAPES]
EACH = 16  # pictures of a prompt
QUIET = {"data.source": "shapes", "precision": "fp32", "compile": False, "eval.every": 0}
TUNING = {"steps": 2000, "batch": 32, "lr": 3e-3, "optimizer.name": "muon", "time.std": 1.4}
DISTILLING = {"steps": 1000, "batch": 16, "lr": 1e-3, "lora.rank": 16}
pytestmark = pytest.mark.slow


def shapes():
    images, _, texts = synthetic.shapes(20_000, pipelines.SIDE, 2)
    return torch.from_numpy(images) / 127.5 - 1, torch.tensor([PROMPTS.index(text) for text in texts])


def trained_vae(images):
    """With latents of unit spread."""
    vae = pipelines.vae(width=16, shift_factor=0.0)
    optimizer = torch.optim.Adam(vae.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, 800)
    for rows in torch.randint(len(images), (800, 16)):
        posterior = vae.encode(images[rows]).latent_dist
        loss = (vae.decode(posterior.sample()).sample - images[rows]).square().mean() + 1e-5 * posterior.kl().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        vae.register_to_config(scaling_factor=float(1 / vae.encode(images[:512]).latent_dist.mode().std()))
    return vae


def untrained(name, vae):
    if name == "sd":
        return pipelines.sd(vae=vae, unet=pipelines.unet(24))
    return pipelines.sd3(vae=vae, transformer=pipelines.sd3_transformer(4, 16, 4, pos_embed_max_size=4))


def judged(folder, judge, **more):
    """The share of its pictures that have the prompted colour and shape, and their Frechet distance to the data."""
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    torch.manual_seed(0)
    keywords = json.loads(Path(folder, "call.json").read_text()) | more
    made = 2 * pipe(PROMPTS * EACH, output_type="pt", **keywords).images - 1
    name = f"{folder}-in-{keywords['num_inference_steps']}.png"
    pictures.save(pictures.grid(to_bytes(made[: 6 * len(PROMPTS)]), len(PROMPTS)), Path(name))
    with torch.no_grad():
        share = float((judge(made).argmax(1) == torch.arange(len(PROMPTS)).repeat(EACH)).float().mean())
        ours, real = (metric_fid.fid_features_to_statistics(judge[:-1](x)) for x in (made, shapes()[0][:4096]))
    return share, *metric_fid.fid_statistics_to_metric(ours, real, False).values()


@pytest.fixture(scope="module")
def judge_and_vae(tmp_path_factory):
    torch.manual_seed(0)
    images, labels = shapes()
    return classifier(images, labels, tmp_path_factory.mktemp("judge") / "weights"), trained_vae(images)


@pytest.mark.parametrize("name", ["sd", "sd3"])
def test_a_lora_student_obeys_in_four_calls_as_its_teacher_does_in_sixty_four(name, judge_and_vae, ok):
    judge, vae = judge_and_vae
    untrained(name, vae).save_pretrained("base")
    tokens = {"net.tokens": 6} if name == "sd3" else {}
    scm.train("finetune", QUIET | TUNING | tokens, init_from="base", out="tuned")
    ok("export", "tuned", "--format", "diffusers", "--out", "teacher")
    scm.train("distill", QUIET | DISTILLING | tokens, init_from="teacher", out="run")
    ok("export", "run", "--format", "diffusers", "--out", "student")
    calls = [json.loads(Path(folder, "call.json").read_text()) for folder in ("teacher", "student")]
    assert [(call["num_inference_steps"], call["guidance_scale"] > 1) for call in calls] == [(32, True), (4, False)]
    teachers, students = judged("teacher", judge), judged("student", judge)
    assert teachers[0] > 0.8 and students[0] >= 0.95 * teachers[0]
    # An unguided teacher of such simple data may obey in 4 calls too. In 2, its pictures are poor.
    ok("export", "run", "--format", "diffusers", "--out", "short", "--steps", 2)
    evenly = {"sigmas": [1, 0.5]} if name == "sd3" else {}
    undistilled = judged("teacher", judge, num_inference_steps=2, guidance_scale=1.0, **evenly)
    assert judged("short", judge)[1] < 0.7 * undistilled[1]
