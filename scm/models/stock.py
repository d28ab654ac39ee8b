"""A model as a diffusers pipeline, which loads with no code of ours."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch

from scm.errors import explained, require
from scm.models import export_card
from scm.models.model import Model
from scm.nets.pipeline import PipelineNet
from scm.pipelines import weights
from scm.pipelines.schedules import THEIR_NAMES
from scm.runtime import pretrained
from scm.runtime.console import say
from scm.runtime.files import check_unused

CALL = "call.json"
LORA = "lora"  # a subdirectory, so that nothing adds it to the pipeline's weights a second time
LORA_WEIGHTS = "pytorch_lora_weights.safetensors"


def export(model: Model, output_directory: Path, steps: int | None = None) -> dict[str, Any]:
    """Write the pipeline, with any LoRA merged into it, and return the keywords of its call."""
    net = model.net
    advice = "export it as ONNX, with --out FILE.onnx. `scm train distill` keeps a pipeline's own network"
    require(isinstance(net, PipelineNet), f"diffusers has no class for this model's network: {advice}")
    assert isinstance(net, PipelineNet)
    check_unused(output_directory)
    scheduler, keywords = _resolve_sampling(model, net, steps)
    base = net.lineage.base
    if missing := base.list_missing_components():
        say(f"The export has no {' or '.join(missing)}, since {base.source} lacks its files.")
    if "feature_extractor" in missing:
        missing.append("safety_checker")  # which cannot run without it
    network = net.load_merged()
    pipe = base.load_pipeline(base.parts.keys() - missing, **{net.family.part: network, "scheduler": scheduler})

    parent = output_directory.absolute().parent
    with explained(f"cannot write {output_directory}"), pretrained.quiet():
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent, prefix=".partial-") as temporary_directory:
            partial = Path(temporary_directory, "pipeline")
            pipe.save_pretrained(partial)
            _write_json(partial / CALL, keywords)
            export_card.write_pipeline_card(partial, model.info, pipe, keywords)
            if net.lineage.rank:
                _save_lora(net, scheduler, partial / LORA)
                export_card.write_lora_card(partial / LORA, model.info, pipe, keywords)
            _prepare_for_sharing(partial, base.folder)
            _move_contents(partial, output_directory)
    for line in export_card.list_usage_notes(model.info, pipe):
        say(line)
    return keywords


def _resolve_sampling(model: Model, net: PipelineNet, steps: int | None) -> tuple[Any, dict[str, Any]]:
    """The scheduler to export, and the keywords of the call."""
    lineage = net.lineage
    schedule = lineage.base.schedule
    family = net.family
    known = family.defaults()
    times = model.times(steps)
    keywords = family.keywords(model.info.form.shape)
    if model.info.sampler.is_velocity:
        keywords["num_inference_steps"] = steps or model.info.steps
        changes = {"timestep_spacing": lineage.timestep_spacing} if lineage.timestep_spacing and not family.flow else {}
        if lineage.prediction != schedule.prediction:  # as after fine-tuning a student
            changes["prediction_type"] = THEIR_NAMES[lineage.prediction]
        scheduler = type(schedule.scheduler).from_config(schedule.scheduler.config, **changes)
    else:
        scheduler, own_times = schedule.stock(lineage.prediction, times, known)
        if not own_times and times != schedule.consistency_times(len(times)):
            say(f"{family.pipeline} takes no times, so it samples at its scheduler's, and not at the tuned ones.")
        keywords |= {"num_inference_steps": len(times)} | own_times
    keywords["guidance_scale"] = family.guidance if family.embeds_guidance else model.usual_guidance or 1.0
    return scheduler, {key: value for key, value in keywords.items() if key in known}


def _save_lora(net: PipelineNet, scheduler: Any, directory: Path) -> None:
    """With the scheduler that it needs, since its prediction type may differ from the base pipeline's."""
    scheduler.save_pretrained(directory)
    tensors = {f"{net.family.part}.{name}": x.cpu().contiguous() for name, x in weights.adapter(net.module).items()}
    prediction_type = THEIR_NAMES.get(net.lineage.prediction, "flow_prediction")
    metadata = {"format": "pt", "prediction_type": prediction_type, "scheduler": type(scheduler).__name__}
    safetensors.torch.save_file(tensors, directory / LORA_WEIGHTS, metadata)


def _prepare_for_sharing(directory: Path, base_directory: Path) -> None:
    """Copy the base's licence files, remove local paths from the configs, and apply the umask."""
    for path in base_directory.glob("licen[cs]e*", case_sensitive=False):
        for target in (directory, directory / LORA):
            if path.is_file() and target.exists():
                shutil.copyfile(path, target / path.name)
    for path in (directory / "model_index.json", *directory.glob("*/*config.json")):
        _write_json(path, json.loads(path.read_text(encoding="utf-8"), object_hook=_clean_config))
    for path in directory.rglob("*.safetensors"):  # which that library makes readable by their owner alone
        shutil.copymode(directory / CALL, path)


def _clean_config(config: dict[str, Any]) -> dict[str, Any]:
    """Without a `dtype=` argument, diffusers loads in fp32 and transformers in the config's dtype. They must agree."""
    if config.get("dtype") in ("float16", "bfloat16"):
        config["dtype"] = "float32"
    return {key: value for key, value in config.items() if key not in pretrained.PATH_KEYS}


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def _move_contents(source: Path, target: Path) -> None:
    if not target.exists():
        source.rename(target)
        return
    for path in list(source.iterdir()):  # `target` may be the working directory
        path.rename(target / path.name)
