"""From a training run to a diffusers pipeline, in each precision, by the commands and code that the docs show."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import diffusers as D
import huggingface_hub
import numpy as np
import pipelines
import pytest
import safetensors
import torch
import transformers
from helpers import ROOT, error, words
from pipelines import get_overrides, update_json
from safetensors.torch import load_file

import scm
from scm.training.planning.plan import make_plan
from scm.training.step import Trainer, accelerator_for

WEIGHTS = "diffusion_pytorch_model.safetensors"
TEXT_TO_IMAGE = "sd", "sdxl", "sana", "sd3", "flux"


@pytest.fixture(autouse=True)
def write_training_data(here):
    pipelines.write_data(Path())


def read_code_blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", Path(path).read_text(), re.DOTALL)


def run_code(code):
    torch.manual_seed(0)
    exec(code, namespace := {})
    return namespace


def train_short_run(recipe, name, overrides, out="run"):
    return scm.train(recipe, get_overrides(name) | {"steps": 2, "lora.rank": 2} | overrides, out=out)


def export_pipeline(ok, run="run", out="export"):
    return ok("export", run, "--format", "diffusers", "--out", out)


def read_dtypes(path):
    return {tensor.dtype for tensor in load_file(path).values() if tensor.is_floating_point()}


def compute_lora_updates(directory, component):
    """B A in fp64, by the name of the weight that it is added to."""
    adapter = load_file(Path(directory, "lora/pytorch_lora_weights.safetensors"))
    return {
        key.removeprefix(f"{component}.").replace(".lora_A", ""): (
            adapter[key.replace("lora_A", "lora_B")].double().flatten(1) @ a.double().flatten(1)
        )
        for key, a in adapter.items()
        if ".lora_A." in key
    }


def compute_merge_error(weights, updates):
    base = load_file(f"base/unet/{WEIGHTS}")
    actual = torch.cat([(weights[name].double() - base[name].double()).flatten() for name in updates])
    return error(actual, torch.cat([update.flatten() for update in updates.values()]))


DOCUMENTED_CASES = [
    pytest.param(name, precision, stored, marks=[] if (name, precision) in [("sd", "bf16")] else [pytest.mark.slow])
    for name in TEXT_TO_IMAGE
    for precision, stored in (("bf16", torch.bfloat16), ("fp16", torch.float32))
]


@pytest.mark.parametrize("name, precision, stored_dtype", DOCUMENTED_CASES)
def test_the_documented_commands_and_code_make_an_image(name, precision, stored_dtype, ok):
    pipelines.TINY[name]().to(stored_dtype).save_pretrained("base")
    overrides = get_overrides(name) | {"precision": precision}
    page = ROOT / "docs/pipelines.md"
    for line in read_code_blocks(page, "sh")[0].splitlines():
        _, command, *arguments = shlex.split(line)
        if command == "train":
            arguments = [word for word in arguments if word.partition("=")[0] not in overrides] + words(overrides)
        ok(command, *arguments)
    image = run_code(read_code_blocks(page, "python")[0])["image"]
    assert np.asarray(image).std() > 1

    (merged_code,) = read_code_blocks("fast-pipeline/README.md", "python")
    (lora_code,) = read_code_blocks("fast-pipeline/lora/README.md", "python")
    lora_code = lora_code.replace("PATH", "fast-pipeline/lora").replace('"BASE"', '"base", dtype=torch.float32')
    outputs = [
        run_code("import torch\n" + code.replace("output = ", "torch.manual_seed(0)\noutput = "))["output"]
        for code in (merged_code.replace("PATH", "fast-pipeline"), lora_code)
    ]
    merged, unmerged = (np.asarray(output.images[0], int) for output in outputs)
    assert np.abs(merged - unmerged).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("recipe, rank", [("distill", 2), ("distill", None), ("finetune", 2), ("finetune", None)])
@pytest.mark.parametrize("name", ["ddpm", "sd", "dit", "wan"])
def test_a_half_precision_run_exports_what_it_samples(name, recipe, rank, precision, ok):
    """The export's network, in fp32, against ours in the run's precision."""
    pipelines.saved(name, Path("base"))
    model = scm.load(train_short_run(recipe, name, {"precision": precision, "lora.rank": rank}), "cpu")
    export_pipeline(ok)
    pipe = D.DiffusionPipeline.from_pretrained("export")
    family = model.info.family
    x, _, cond = model.info.signature.blank(2, torch.device("cpu"))
    x, time = torch.randn_like(x), torch.full((2,), 500.0)
    cond = scm.conditions.bundle.bundled(cond)
    with torch.no_grad():
        expected = model.net.predicted(x, time, cond)
        actual = family.call(getattr(pipe, family.part), x, time, cond)
    assert error(actual, expected) < (1e-5 if rank is None else 0.05 if precision == "bf16" else 0.005)


@pytest.mark.parametrize("stored_dtype", [torch.float32, torch.bfloat16])
def test_the_merge_adds_the_update_to_the_stored_weights(stored_dtype, ok):
    pipelines.sd().to(stored_dtype).save_pretrained("base")
    train_short_run("finetune", "sd", {"precision": "bf16", "lr": 1e-3, "optimizer.warmup": 0})
    export_pipeline(ok)
    updates = compute_lora_updates("export", "unet")
    assert compute_merge_error(load_file(f"export/unet/{WEIGHTS}"), updates) < 1e-3
    assert read_dtypes(f"export/unet/{WEIGHTS}") == {torch.float32}
    for path in (f"vae/{WEIGHTS}", "text_encoder/model.safetensors"):
        torch.testing.assert_close(load_file(f"export/{path}"), load_file(f"base/{path}"), rtol=0, atol=0)

    plan = make_plan("finetune", get_overrides("sd", "run"), torch.device("cpu"))  # all weights, from that LoRA
    network = Trainer(plan, accelerator_for(plan.config)).objective.net.module
    assert compute_merge_error({name: x.cpu() for name, x in network.state_dict().items()}, updates) < 1e-3


def test_the_network_keeps_half_precision_if_that_preserves_the_update(ok):
    pipelines.sd().to(torch.float16).save_pretrained("base")
    model = scm.load(train_short_run("finetune", "sd", {}))
    for name, weight in model.net.named_parameters():
        if ".lora_B." in name:
            weight.data.normal_()
    model.save("model")
    export_pipeline(ok, "model")
    assert read_dtypes(f"export/unet/{WEIGHTS}") == {torch.float16}
    assert compute_merge_error(load_file(f"export/unet/{WEIGHTS}"), compute_lora_updates("export", "unet")) < 0.01


def test_a_fine_tuned_export_matches_with_the_same_solver(ok):
    pipelines.saved("sd3", Path("base"))
    model = scm.load(train_short_run("finetune", "sd3", {}), "cpu")
    export_pipeline(ok)
    noise, keywords = torch.randn(1, 4, 8, 8), json.loads(Path("export/call.json").read_text())
    expected = D.DiffusionPipeline.from_pretrained("export")("a square", latents=noise, output_type="pt", **keywords)
    actual = model.sample(prompt="a square", noise=noise, solver="ddim")
    assert (actual - (2 * expected.images - 1)).abs().max() < 1e-3


def test_an_export_is_ready_to_share(ok):
    pipelines.saved("sd", Path("base"))
    Path("base/README.md").write_text("---\nlicense: openrail++\n---\n")
    Path("base/LICENSE.md").write_text("The terms.")
    update_json("base/tokenizer/tokenizer_config.json", name_or_path=str(Path.cwd()))
    train_short_run("distill", "sd", {})
    previous_umask = os.umask(0o022)
    try:
        message = " ".join(export_pipeline(ok).err.split())
    finally:
        os.umask(previous_umask)
    files = [path for path in Path("export").rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o644}
    private_path = os.fsencode(Path.cwd())
    assert [path for path in (*files, *Path("run/model").iterdir()) if private_path in path.read_bytes()] == []
    for directory in ("export", "export/lora"):
        assert huggingface_hub.ModelCard.load(f"{directory}/README.md").data.license == "openrail++"
        assert Path(directory, "LICENSE.md").read_text() == "The terms."
    assert "prediction_type=v_prediction" in message
    assert D.LCMScheduler.from_pretrained("export/lora").config.prediction_type == "v_prediction"
    with safetensors.safe_open("export/lora/pytorch_lora_weights.safetensors", "pt") as file:
        assert file.metadata()["prediction_type"] == "v_prediction"


def test_a_write_error_is_one_line_and_leaves_nothing(refused, monkeypatch):
    def fail_to_write(*args, **kwargs):
        raise safetensors.SafetensorError("Error while serializing: I/O error: No space left on device")

    pipelines.saved("ddpm", Path("base"))
    train_short_run("finetune", "ddpm", {})
    before = set(Path().iterdir())
    monkeypatch.setattr("safetensors.torch.save_file", fail_to_write)
    assert "No space left" in refused("export", "run", "--format", "diffusers", "--out", "export")
    assert set(Path().iterdir()) == before


def test_sd3_without_t5_trains_and_exports(ok):
    pipelines.sd3(text_encoder_3=None, tokenizer_3=None).save_pretrained("base")
    train_short_run("distill", "sd3", {})
    assert "call torch.manual_seed(SEED)" in " ".join(export_pipeline(ok).err.split())
    (code,) = read_code_blocks("export/README.md", "python")
    first, second = (np.asarray(run_code(code.replace("PATH", "export"))["output"].images[0]) for _ in range(2))
    assert first.std() > 1
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("full_precision_component", ["unet", "text_encoder"])
def test_components_may_have_different_variants(full_precision_component, ok):
    pipe = pipelines.sd().to(torch.float16)
    pipe.save_pretrained("base", variant="fp16")
    shutil.rmtree(f"base/{full_precision_component}")
    getattr(pipe, full_precision_component).float().save_pretrained(f"base/{full_precision_component}")
    export_pipeline(ok, "base")
    exported = D.DiffusionPipeline.from_pretrained("export")
    for name in ("unet", "vae", "text_encoder"):
        torch.testing.assert_close(getattr(exported, name).state_dict(), getattr(pipe, name).float().state_dict())


@pytest.mark.parametrize("present_files", ["none", "config", "all"])
def test_the_safety_checker_is_exported_if_its_weights_are_present(present_files, ok):
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(text_config=sizes, vision_config=sizes))
    pipe = pipelines.sd()
    pipe.register_modules(safety_checker=checker, feature_extractor=transformers.CLIPImageProcessor())
    pipe.save_pretrained("base")
    if present_files == "none":
        shutil.rmtree("base/safety_checker")
    elif present_files == "config":
        Path("base/safety_checker/model.safetensors").unlink()
    assert ("has no safety_checker" in export_pipeline(ok, "base").err) == (present_files != "all")
    assert (D.DiffusionPipeline.from_pretrained("export").safety_checker is None) == (present_files != "all")


def test_tune_refuses_a_pipeline_directory(refused):
    pipelines.saved("sd", Path("base"))
    assert "is a diffusers pipeline" in refused("tune", "base", "--data", "data")


def test_eval_on_images_without_captions_advises_an_option_that_it_has(refused):
    pipelines.saved("sd", Path("base"))
    shutil.copytree("data", "uncaptioned", ignore=shutil.ignore_patterns("*.txt"))
    message = refused("eval", "base", "--data", "uncaptioned", "--features", "random", "--n", 8)
    assert "give --data that has a caption for each image" in message


def test_the_documented_code_loads_the_lora_of_an_eps_model_with_its_scheduler(ok):
    pipelines.saved("sd", Path("base"))
    train_short_run("distill", "sd", {"precision": "bf16"})
    export_pipeline(ok, out="fast-pipeline")
    merged_code, lora_code = read_code_blocks(ROOT / "docs/pipelines.md", "python")
    keywords = json.loads(Path("fast-pipeline/call.json").read_text()) | {"output_type": "pt"}
    merged, unmerged = (
        run_code(code)["pipe"]("a square", generator=torch.manual_seed(0), **keywords).images
        for code in (merged_code, merged_code + lora_code.replace("PIPELINE", "base"))
    )
    assert (merged - unmerged).abs().max() < 1e-3
