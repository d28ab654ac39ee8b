"""Calls exported pipelines as a user of diffusers would: `python stock.py FOLDER...` saves `FOLDER.pt`."""

import json
import sys
from pathlib import Path

import diffusers
import torch

PROMPTS = ["a red circle", "a blue triangle"]
LABELS = [2, 0]


def sampled(pipe, keywords):
    asked = {"DDPMPipeline": {"batch_size": 2}, "DiTPipeline": {"class_labels": LABELS}}
    kind = type(pipe).__name__
    output = "latent" if kind == "WanPipeline" else "pt"
    pipe.set_progress_bar_config(disable=True)
    torch.manual_seed(0)
    (made, *_) = pipe(**asked.get(kind, {"prompt": PROMPTS}), **keywords, output_type=output, return_dict=False)
    return made if output == "latent" else 2 * made - 1


if __name__ == "__main__":
    for folder in map(Path, sys.argv[1:]):
        keywords = json.loads((folder / "call.json").read_text())
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder)
        found = {"merged": sampled(pipe, keywords)}
        if (folder / "lora").exists() and hasattr(pipe, "load_lora_weights"):
            base = diffusers.DiffusionPipeline.from_pretrained(folder.with_name("base"), scheduler=pipe.scheduler)
            base.load_lora_weights(folder / "lora")
            found["adapter"] = sampled(base, keywords)
        torch.save(found, folder.with_suffix(".pt"))
    assert not any(name.partition(".")[0] == "scm" for name in sys.modules)
