"""The adapter of each family of pipelines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from scm.conditions.bundle import LABELS, Bundle
from scm.conditions.guidance import SCALE
from scm.pipelines.family import Family, Shape
from scm.pipelines.linear_attention import LinearAttentionProcessor


class DDPM(Family):
    pipeline = "DDPMPipeline"
    network = "UNet2DModel"
    clock = "time_embedding"
    part = "unet"
    flow = False
    steps = 2

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        return net(x, time).sample

    def unsupported(self, index: dict[str, Any]) -> list[str]:
        keys = [key for key in ("num_class_embeds", "class_embed_type") if self.config[key]]
        return keys + ["time_embedding_type"] * (self.config.time_embedding_type != "positional")


class StableDiffusion(Family):
    pipeline = "StableDiffusionPipeline"
    network = "UNet2DConditionModel"
    clock = "time_embedding"
    part = "unet"
    flow = False

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        return net(x, time, cond["text"]).sample

    def text(self) -> dict[str, Shape]:
        return {"text": (self.clip_tokens, self.config.cross_attention_dim)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        return pipe.encode_prompt(prompts, device, 1, null)[null::2]

    def unsupported(self, index: dict[str, Any]) -> list[str]:
        return ["time_cond_proj_dim"] if self.config.time_cond_proj_dim else []


class SDXL(StableDiffusion):
    pipeline = "StableDiffusionXLPipeline"

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        height, width = (side * self.factor for side in x.shape[2:])
        uncropped = [cond["pooled"].new_full((len(x),), value) for value in (height, width, 0, 0, height, width)]
        added = {"text_embeds": cond["pooled"], "time_ids": torch.stack(uncropped, dim=1)}
        return net(x, time, cond["text"], added_cond_kwargs=added).sample

    def text(self) -> dict[str, Shape]:
        pooled = self.config.projection_class_embeddings_input_dim - 6 * self.config.addition_time_embed_dim
        return super().text() | {"pooled": (pooled,)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        return pipe.encode_prompt(prompts, device=device, do_classifier_free_guidance=null)[null::2]


class DiT(Family):
    pipeline = "DiTPipeline"
    network = "DiTTransformer2DModel"
    clock = "norm1.emb"
    flow = False

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        return net(x, time, cond[LABELS]).sample

    @property
    def classes(self) -> int:
        return self.config.num_embeds_ada_norm


class Sana(Family):
    pipeline = "SanaPipeline"
    network = "SanaTransformer2DModel"
    clock = "time_embed"

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        return net(x, cond["text"], time * self.config.timestep_scale, encoder_attention_mask=cond["mask"]).sample

    def text(self) -> dict[str, Shape]:
        return {"text": (self.tokens, self.config.caption_channels), "mask": (self.tokens,)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        options = {"complex_human_instruction": self.defaults()["complex_human_instruction"], "device": device}
        found = pipe.encode_prompt(prompts, null, max_sequence_length=self.tokens, **options)
        return found[2:] if null else found[:2]

    def prepare_network(self, network: Any) -> None:
        for block in network.transformer_blocks:
            block.attn1.set_processor(LinearAttentionProcessor())

    def keywords(self, shape: Shape) -> dict[str, Any]:
        return super().keywords(shape) | {"use_resolution_binning": False}


class SD3(Family):
    pipeline = "StableDiffusion3Pipeline"
    network = "SD3Transformer2DModel"
    clock = "time_text_embed"

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        return net(x, cond["text"], cond["pooled"], time).sample

    def text(self) -> dict[str, Shape]:
        text = self.clip_tokens + self.tokens, self.config.joint_attention_dim
        return {"text": text, "pooled": (self.config.pooled_projection_dim,)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        return pipe.encode_prompt(prompts, None, None, device, 1, null, max_sequence_length=self.tokens)[null::2]


class Flux(Family):
    pipeline = "FluxPipeline"
    network = "FluxTransformer2DModel"
    clock = "time_text_embed"
    patch = 2

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        rows, columns = (torch.arange(side // 2, dtype=torch.float32, device=x.device) for side in x.shape[2:])
        places = torch.cartesian_prod(rows[:1], rows, columns)
        text = cond["text"]
        patches = rearrange(x, "n c (h i) (w j) -> n (h w) (c i j)", i=2, j=2)
        scale = cond.get(SCALE, text.new_full((len(x),), self.guidance)) if self.embeds_guidance else None
        # The network rounds the time to its activations' type, so its embedder is handed the exact one.
        with net.time_text_embed.register_forward_pre_hook(lambda _, given: (time, *given[1:])):
            y = net(patches, text, cond["pooled"], time / 1000, places, places.new_zeros(text.shape[1], 3), scale)
        return rearrange(y.sample, "n (h w) (c i j) -> n c (h i) (w j)", h=len(rows), i=2, j=2)

    def text(self) -> dict[str, Shape]:
        return {"text": (self.tokens, self.config.joint_attention_dim), "pooled": (self.config.pooled_projection_dim,)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        return pipe.encode_prompt(prompts, device=device, max_sequence_length=self.tokens)[:2]

    def shape(self, size: int | None) -> Shape:
        side = size // self.factor if size else 128
        return self.config.in_channels // 4, side, side

    @property
    def embeds_guidance(self) -> bool:
        return self.config.guidance_embeds

    @property
    def guidance(self) -> float:
        return super().guidance if self.embeds_guidance else 1.0

    @property
    def uses_cfg(self) -> bool:
        return False

    @property
    def is_timestep_distilled(self) -> bool:
        """FLUX.1-schnell."""
        return not self.embeds_guidance

    @property
    def recommended_tokens(self) -> int | None:
        return 256 if self.is_timestep_distilled else None

    def get_scheduler_arguments(self, scheduler_config: Any, shape: Shape, steps: int) -> dict[str, Any]:
        sigmas = {} if scheduler_config.get("use_flow_sigmas") else {"sigmas": np.linspace(1, 1 / steps, steps)}
        return super().get_scheduler_arguments(scheduler_config, shape, steps) | sigmas


class Wan(Family):
    pipeline = "WanPipeline"
    network = "WanTransformer3DModel"
    clock = "time_embedder"
    frames_a_latent = 4

    def call(self, net: Any, x: Tensor, time: Tensor, cond: Bundle) -> Tensor:
        return net(x, time, cond["text"]).sample

    def text(self) -> dict[str, Shape]:
        return {"text": (self.tokens, self.config.text_dim)}

    def encode(self, pipe: Any, prompts: list[str], null: bool, device: Any) -> Sequence[Tensor]:
        return pipe.encode_prompt(prompts, None, null, max_sequence_length=self.tokens, device=device)[null::2]

    def shape(self, size: int | None) -> Shape:
        usual = self.defaults()
        sides = ((size or usual[side]) // self.factor for side in ("height", "width"))
        return self.config.in_channels, usual["num_frames"] // self.frames_a_latent + 1, *sides

    @property
    def patch(self) -> int:
        return self.config.patch_size[-1]

    def unsupported(self, index: dict[str, Any]) -> list[str]:
        """`expand_timesteps` gives every token the same timestep, as `call` does."""
        return ["boundary_ratio"] if index.get("boundary_ratio") else []

    def keywords(self, shape: Shape) -> dict[str, Any]:
        return super().keywords(shape) | {"num_frames": (shape[1] - 1) * self.frames_a_latent + 1}


_ALL = DDPM, StableDiffusion, SDXL, DiT, Sana, SD3, Flux, Wan
FAMILIES: dict[str, type[Family]] = {family.pipeline: family for family in _ALL}
FAMILIES |= dict.fromkeys(("DDIMPipeline", "PNDMPipeline"), DDPM)  # the same parts, with another solver
