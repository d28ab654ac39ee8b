"""The model cards of a diffusers export: its licence, and the code that samples from it."""

import json
from pathlib import Path
from typing import Any

from scm.models.info import Info

INPUTS = {"prompt": '"a red apple"', "class_labels": "[0]", "batch_size": "1"}  # the first that the pipeline takes
IGNORES_GENERATOR = "StableDiffusion3Pipeline", "FluxPipeline", "WanPipeline"  # in the scheduler's steps


def write_pipeline_card(directory: Path, info: Info, pipe: Any, keywords: dict[str, Any]) -> None:
    code = f'''from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("PATH"{_format_absent_components(pipe)})  # this directory, or its Hub id'''
    _write_card(directory, info, f"A `{type(pipe).__name__}` that was trained with scm.", code, pipe, keywords)


def write_lora_card(directory: Path, info: Info, pipe: Any, keywords: dict[str, Any]) -> None:
    assert info.lineage
    scheduler_name = type(pipe.scheduler).__name__
    base = json.dumps(info.lineage.source if info.lineage.revision and not info.lineage.tuned else "BASE")
    code = f"""from diffusers import DiffusionPipeline, {scheduler_name}

pipe = DiffusionPipeline.from_pretrained({base}{_format_absent_components(pipe)})
pipe.load_lora_weights("PATH")  # this directory, or its Hub id
pipe.scheduler = {scheduler_name}.from_pretrained("PATH")"""
    summary = f"A LoRA of rank {info.lineage.rank} that was trained with scm. It needs the scheduler in this directory."
    if info.lineage.tuned:
        summary += " `BASE` is the export of the fine-tuned model on which it was trained."
    _write_card(directory, info, summary, code, pipe, keywords)


def list_usage_notes(info: Info, pipe: Any) -> list[str]:
    """Where the export differs from what users of the base pipeline expect."""
    lineage = info.lineage
    assert lineage
    notes = []
    scheduler = pipe.scheduler
    if lineage.rank and lineage.prediction != lineage.base.schedule.prediction:
        notes.append(
            f"The LoRA has prediction_type={scheduler.config.prediction_type}, and its base pipeline does not. "
            f"Load its scheduler with {type(scheduler).__name__}.from_pretrained on the LoRA's directory, "
            "and not with from_config on the base's scheduler."
        )
    if type(pipe).__name__ in IGNORES_GENERATOR and scheduler.config.get("stochastic_sampling"):
        notes.append(
            f"{type(pipe).__name__} uses generator= for the first step's noise only. "
            "For reproducible samples, call torch.manual_seed(SEED) before the pipeline."
        )
    return notes


def _format_absent_components(pipe: Any) -> str:
    """diffusers requires None for a text encoder that a pipeline was saved without."""
    absent = [name for name, component in pipe.components.items() if component is None]
    return "".join(f", {name}=None" for name in absent if name.startswith(("text_encoder", "tokenizer")))


def _write_card(directory: Path, info: Info, summary: str, code: str, pipe: Any, keywords: dict[str, Any]) -> None:
    assert info.family
    metadata = "".join(f"{key}: {json.dumps(value)}\n" for key, value in info.credit.items())
    input_name = next(name for name in INPUTS if name in info.family.defaults())
    arguments = ", ".join([f"{input_name}={INPUTS[input_name]}", *(f"{k}={v!r}" for k, v in keywords.items())])
    paragraphs = [
        f"---\nlibrary_name: diffusers\n{metadata}---",
        f"{summary} The licence of its base model applies.",
        f"```python\n{code}\noutput = pipe({arguments})\n```",
        *list_usage_notes(info, pipe),
    ]
    (directory / "README.md").write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8")
