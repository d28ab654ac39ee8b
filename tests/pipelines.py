"""A tiny pipeline of each family, with random weights and a vocabulary of the captioned shapes, and data for it."""

import json
from pathlib import Path

import diffusers as D
import numpy as np
import torch
import transformers as T
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from scm.data.synthetic import COLOUR_NAMES, SHAPES, shapes

WORDS = ["<pad>", "<unk>", "<start>", "a", *COLOUR_NAMES, *SHAPES, "<end>"]
SIDE = 16  # of their pictures
SD_NOISE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    ends = [("<start>", 2), ("<end>", len(WORDS) - 1)]
    words.post_processor = processors.TemplateProcessing("<start> $A <end>", special_tokens=ends)
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<start>", "eos_token": "<end>"}
    return T.PreTrainedTokenizerFast(tokenizer_object=words, model_max_length=6, **special)


def clip(cls=T.CLIPTextModel, width=16):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 32, "num_hidden_layers": 2}
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": len(WORDS) - 1}
    return cls(T.CLIPTextConfig(vocab_size=len(WORDS), num_attention_heads=2, **sizes, **ids))


def t5(cls=T.T5EncoderModel, config=T.T5Config):
    return cls(config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def vae(width=8, **more):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    settings = {"block_out_channels": (width, width), "norm_num_groups": 4, "scaling_factor": 1.7} | more
    return D.AutoencoderKL(**blocks, mid_block_add_attention=False, **settings)


def unet(width=8, **more):
    blocks = {
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "block_out_channels": (width, 2 * width),
    }
    settings = {"layers_per_block": 1, "norm_num_groups": 4, "attention_head_dim": 2, "cross_attention_dim": 16} | more
    return D.UNet2DConditionModel(SIDE // 2, **blocks, **settings)


def ddpm():
    blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    net = D.UNet2DModel(SIDE, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)
    return D.DDPMPipeline(net, D.DDPMScheduler())


def sd(**parts):
    usual = {"vae": vae(), "text_encoder": clip(), "tokenizer": tokenizer(), "unet": unet()}
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return D.StableDiffusionPipeline(
        scheduler=D.DDIMScheduler(**SD_NOISE, clip_sample=False), **unchecked, **usual | parts
    )


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    net = unet(cross_attention_dim=32, projection_class_embeddings_input_dim=40, use_linear_projection=True, **added)
    encoders = clip(), clip(T.CLIPTextModelWithProjection), tokenizer(), tokenizer()
    scaled = vae(latents_mean=[0.1, -0.2, 0.3, 0.0], latents_std=[0.5, 1.0, 2.0, 1.5])
    return D.StableDiffusionXLPipeline(scaled, *encoders, net, D.EulerDiscreteScheduler(**SD_NOISE))


def dit():
    net = D.DiTTransformer2DModel(2, 8, 4, 8, num_layers=2, sample_size=SIDE // 2, num_embeds_ada_norm=3)
    return D.DiTPipeline(net, vae(), D.DDIMScheduler(clip_sample=False))


def sana():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    gemma = T.Gemma2Model(T.Gemma2Config(vocab_size=len(WORDS), num_attention_heads=2, num_key_value_heads=1, **sizes))
    levels = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    both = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in levels.items()}
    compressor = D.AutoencoderDC(latent_channels=4, scaling_factor=0.4, decoder_norm_types="rms_norm", **both)
    net = D.SanaTransformer2DModel(4, 4, 2, 8, 2, 2, 8, 16, 16, sample_size=SIDE // 2)
    scheduler = D.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return D.SanaPipeline(tokenizer(), gemma, compressor, net, scheduler)


def sd3_transformer(heads=2, head_width=8, layers=2, patch=2, **more):
    text = {"joint_attention_dim": 32, "caption_projection_dim": heads * head_width, "pooled_projection_dim": 32}
    return D.SD3Transformer2DModel(SIDE // 2, patch, 4, layers, head_width, heads, out_channels=4, **text, **more)


def sd3(**parts):
    usual = {"transformer": sd3_transformer(), "vae": vae(shift_factor=0.2), "text_encoder_3": t5()}
    usual |= {name: clip(T.CLIPTextModelWithProjection) for name in ("text_encoder", "text_encoder_2")}
    usual |= {name: tokenizer() for name in ("tokenizer", "tokenizer_2", "tokenizer_3")}
    return D.StableDiffusion3Pipeline(scheduler=D.FlowMatchEulerDiscreteScheduler(shift=3.0), **usual | parts)


def flux():
    text = {"joint_attention_dim": 32, "pooled_projection_dim": 16, "guidance_embeds": True}
    net = D.FluxTransformer2DModel(1, 16, None, 1, 1, 8, 2, axes_dims_rope=(2, 2, 4), **text)
    scheduler = D.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    return D.FluxPipeline(scheduler, vae(shift_factor=0.1), clip(), tokenizer(), t5(), tokenizer(), net)


def wan():
    video = D.AutoencoderKLWan(
        4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0] * 4, latents_std=[1] * 4
    )
    net = D.WanTransformer3DModel((1, 2, 2), 2, 12, 4, 4, 32, 16, 32, num_layers=2, rope_max_seq_len=32)
    scheduler = D.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0)
    return D.WanPipeline(tokenizer(), t5(T.UMT5EncoderModel, T.UMT5Config), video, scheduler, net)


TINY = {make.__name__: make for make in (ddpm, sd, sdxl, dit, sana, sd3, flux, wan)}


def saved(name, folder):
    torch.manual_seed(0)
    TINY[name]().save_pretrained(folder)
    return folder


SHORT_RUN = {"steps": 4, "batch": 2, "lr": 3e-3, "precision": "fp32", "eval.every": 0, "preview_every": 0}
FAMILY_OVERRIDES = {
    "sana": {"data.size": 32, "net.tokens": 8},
    "sd3": {"net.tokens": 8},
    "flux": {"data.size": 16, "net.tokens": 8},
    "wan": {"net.tokens": 8},
}


def write_data(directory):
    """Write captioned images in 3 classes to `data/`, and captioned video latents to `videos.npz`."""
    images, labels, captions = shapes(12, SIDE, 0)
    for index, (image, label, caption) in enumerate(zip(images, labels, captions)):
        (class_directory := directory / "data" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.transpose(1, 2, 0)).save(class_directory / f"{index}.png")
        (class_directory / f"{index}.txt").write_text(caption)
    latents = np.random.RandomState(0).randn(12, 4, 2, 4, 4).astype("f4")
    np.savez(directory / "videos.npz", x=latents, captions=captions)


def get_overrides(name, base="base", data_directory=Path()):
    """For a short run on the pipeline `base` of the family `name`, with the data of `write_data`."""
    data = data_directory / ("videos.npz" if name == "wan" else "data")
    return SHORT_RUN | FAMILY_OVERRIDES.get(name, {}) | {"init_from": str(base), "data.source": str(data)}


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))
