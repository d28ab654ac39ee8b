"""The settings of published pipelines, as folders with no weights: enough for `scm train --dry-run`."""

import json
from pathlib import Path
from typing import Any

VAE = {"block_out_channels": [128, 256, 512, 512]}
SDXL_UNET = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SDXL_NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
PIPELINES: dict[str, tuple[str, dict[str, Any]]] = {
    "sdxl": ("StableDiffusionXLPipeline", {"unet": SDXL_UNET, "vae": VAE, "scheduler": SDXL_NOISE}),
    # diffusers' defaults for this transformer are FLUX.1's
    "flux": ("FluxPipeline", {"transformer": {"guidance_embeds": True}, "vae": VAE, "scheduler": {"shift": 3.0}}),
}
CLASS_NAMES = {
    "sdxl": {"unet": "UNet2DConditionModel", "scheduler": "EulerDiscreteScheduler"},
    "flux": {"transformer": "FluxTransformer2DModel", "scheduler": "FlowMatchEulerDiscreteScheduler"},
}


def write(name: str, folder: Path) -> Path:
    kind, parts = PIPELINES[name]
    for part, settings in parts.items():
        (folder / part).mkdir(parents=True)
        file = "scheduler_config.json" if part == "scheduler" else "config.json"
        (folder / part / file).write_text(json.dumps(settings))
    index = {"_class_name": kind} | {
        part: ["diffusers", CLASS_NAMES[name].get(part, "AutoencoderKL")] for part in parts
    }
    index |= {name: [None, None] for name in ("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder
