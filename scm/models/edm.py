"""An EDM (DDPM++) or EDM2 snapshot as our `UNet` or `EDM2`, computing the same function.

EDM's preconditioning is TrigFlow's at sigma = sd tan t, with the sign of F reversed. Its time input is ln(sigma) / 4,
so the networks have `c_noise="edm"` and the factor 1/4 is in their frequencies.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scm import trigflow
from scm.conditions.labels import Labels
from scm.data.form import Form
from scm.data.vae import VAE
from scm.errors import explained
from scm.models.edm_pickle import Record, read_snapshot
from scm.models.info import Info
from scm.models.model import Model
from scm.nets import net_settings
from scm.nets.edm2 import CLIP, RESIDUAL_SHARE, EDM2Settings
from scm.nets.unet import UNetSettings
from scm.runtime.settings import plain
from scm.sampling.samplers import SAMPLERS

Weights = dict[str, Tensor]

C_NOISE_SCALE = 0.25
UNSUPPORTED_CLASSES = {
    "VPPrecond": "VP preconditioning",
    "VEPrecond": "VE preconditioning",
    "iDDPMPrecond": "iDDPM preconditioning",
    "DhariwalUNet": "the ADM architecture",
    "FourierEmbedding": "the NCSN++ architecture",
}
# By class name, the attributes that are constants in our networks.
REQUIRED_ATTRIBUTES: dict[str, dict[str, Any]] = {
    "PositionalEmbedding": {"endpoint": True, "max_positions": 10_000},
    "UNetBlock": {"adaptive_scale": False, "skip_scale": math.sqrt(0.5)},
    "GroupNorm": {"eps": UNetSettings.norm_eps},
    "Conv2d": {"resample_filter": [0.25] * 4},
    "UNet": {"label_balance": 0.5, "concat_balance": 0.5},
    "Block": {
        "res_balance": RESIDUAL_SHARE,
        "attn_balance": RESIDUAL_SHARE,
        "clip_act": CLIP,
        "resample_filter": [1, 1],
    },
}
# From a snapshot's name for a layer of a block to ours.
DDPMPP_LAYERS = {name: name for name in ("norm0", "conv0", "norm1", "conv1", "skip")} | {
    "affine": "condition",
    "norm2": "attention.norm",
    "qkv": "attention.qkv",
    "proj": "attention.out",
}
EDM2_LAYERS = {
    "conv_res0": "conv0",
    "conv_res1": "conv1",
    "conv_skip": "skip",
    "emb_linear": "condition",
    "attn_qkv": "qkv",
    "attn_proj": "out",
}


def load_snapshot(path: Path) -> Model:
    """The snapshot's diffusion model, on the CPU. Its classes are numbered from 0."""
    content = read_snapshot(path)
    preconditioner = content["ema"]
    context = f"cannot convert {path} (scm converts DDPM++ with EDM preconditioning, and EDM2)"
    with explained(context, Exception):
        _check_class(preconditioner, "EDMPrecond", "Precond")
        is_edm2 = preconditioner.class_name == "Precond"
        unet = preconditioner["unet" if is_edm2 else "model"]
        _check_class(unet, "UNet" if is_edm2 else "SongUNet")
        if not is_edm2:
            _check_class(unet["map_noise"], "PositionalEmbedding")
        _check_attributes(unet)
        settings, weights = _convert_edm2(unet) if is_edm2 else _convert_ddpmpp(unet)
        form, vae = _read_form(preconditioner, content.get("encoder"))
        info = Info(
            "diffusion",
            form,
            plain(settings),
            steps=SAMPLERS["diffusion"].steps,
            t_max=trigflow.max_time(form.sigma_data),
            null_label=bool(form.classes and unet.get("label_dropout")),
        )
        return Model(build_network(info, weights), info, vae)


def build_network(info: Info, weights: Mapping[str, Tensor]) -> nn.Module:
    """The network of `info`, without a random initialization. It shares memory with `weights` where it can."""
    with torch.device("meta"):
        net = net_settings(info.net).build(info.signature)
    expected = net.state_dict()
    for name in sorted(expected.keys() | weights.keys()):
        shapes = [tuple(tensors[name].shape) if name in tensors else None for tensors in (weights, expected)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"its tensor for {name} has the shape {shapes[0]}, expected {shapes[1]}")
    converted = {}
    for name, weight in weights.items():
        memory_format = torch.channels_last if weight.ndim == 4 else torch.contiguous_format
        converted[name] = weight.to(torch.float32, memory_format=memory_format)
    net.load_state_dict(converted, assign=True)
    return net.eval()


def _check_class(record: Record, *expected: str) -> None:
    if record.class_name not in expected:
        raise ValueError(f"it has {UNSUPPORTED_CLASSES.get(record.class_name, f'the class {record.class_name!r}')}")


def _check_attributes(record: Record) -> None:
    """Of `record` and of all its descendants."""
    for name, expected in REQUIRED_ATTRIBUTES.get(record.class_name, {}).items():
        actual = record[name]
        if actual is None and record.class_name == "Conv2d":  # it does not resample
            continue
        if isinstance(actual, Tensor | tuple):
            actual = torch.as_tensor(actual).flatten().tolist()
        if actual != expected:
            raise ValueError(f"its {record.class_name} has {name}={actual}, expected {expected}")
    for child in record.children.values():
        _check_attributes(child)


def _read_form(preconditioner: Record, encoder: Record | None) -> tuple[Form, VAE | None]:
    """Only EDM2 stores an encoder."""
    side = int(preconditioner["img_resolution"])
    sigma_data = float(preconditioner["sigma_data"])
    classes = Labels.numbered(preconditioner["label_dim"]).classes
    form = Form((int(preconditioner["img_channels"]), side, side), sigma_data, classes)
    if encoder is None or encoder.class_name == "StandardRGBEncoder":
        return form, None
    _check_class(encoder, "StabilityVAEEncoder")
    vae = VAE(encoder["vae_name"], pixel_range="unit")
    # The network sees latent * scale + bias, which is (latent - mean) * sigma_data / std.
    # Rounding removes the fp32 error, so that the values equal a data.mean and data.std that state them.
    mean = tuple(round(-bias / scale, 5) for bias, scale in zip(encoder["bias"], encoder["scale"], strict=True))
    std = tuple(round(sigma_data / scale, 5) for scale in encoder["scale"])
    return replace(form, mean=mean, std=std, vae=vae.digest), vae


def _iterate_layers(unet: Record) -> Iterator[tuple[str, Record]]:
    """The layers of the encoder and the decoder in the order of execution, each under our name for it."""
    counts = {"encoder": 0, "middle": 0, "decoder": 0}
    for group, layers in ("encoder", unet["enc"]), ("decoder", unet["dec"]):
        for name, layer in layers.children.items():
            role = name.partition("_")[2]  # as in 32x32_block0
            if role in ("conv", "aux_norm", "aux_conv"):
                yield {"conv": "stem", "aux_norm": "norm", "aux_conv": "head"}[role], layer
            elif re.fullmatch(r"block\d+|in[01]|down|up", role):
                target = "middle" if role.startswith("in") else group
                yield f"{target}.{counts[target]}", layer
                counts[target] += 1
            else:
                raise ValueError(f"it has the layer {name!r}")


def _read_level_settings(unet: Record) -> dict[str, Any]:
    """The settings that both architectures have."""
    encoder = unet["enc"].children
    width = len(next(iter(encoder.values()))["weight"])
    levels = {int(name.partition("x")[0]): block for name, block in encoder.items() if name.endswith("_block0")}
    return {
        "c_noise": "edm",
        "width": width,
        "multipliers": tuple(block["out_channels"] / width for block in levels.values()),
        "blocks": sum("_block" in name for name in encoder) // len(levels),
        "attention": tuple(side for side, block in levels.items() if block["num_heads"]),
    }


def _get_parameters(name: str, layer: Record) -> Weights:
    return {f"{name}.{key}": layer[key] for key in ("weight", "bias") if layer.get(key) is not None}


def _round_gain(gain: Tensor, layer: Record) -> Tensor:
    """EDM2 computes gain / sqrt(fan_in) in the dtype of `gain`, which is fp16 in a snapshot."""
    root_fan_in = math.sqrt(layer["weight"][0].numel())
    return (gain / root_fan_in).float() * root_fan_in


def _convert_layers(unet: Record, layer_names: dict[str, str], settings: UNetSettings | EDM2Settings) -> Weights:
    weights: Weights = {}
    for name, block in _iterate_layers(unet):
        weights |= _get_parameters(name, block)
        if block.get("emb_gain") is not None:
            weights[f"{name}.gain"] = _round_gain(block["emb_gain"], block["emb_linear"])
        for source_name, layer in block.children.items():
            parameters = _get_parameters(f"{name}.{layer_names[source_name]}", layer)
            if source_name.endswith("qkv"):  # its rows are ordered (head, channel, qkv), and ours (qkv, head, channel)
                head_count = settings.heads(block["out_channels"])
                if block["num_heads"] != head_count:
                    raise ValueError(f"its block {name} has num_heads={block['num_heads']}, expected {head_count}")
                parameters = {
                    key: x.unflatten(0, (-1, 3)).transpose(0, 1).flatten(0, 1) for key, x in parameters.items()
                }
            weights |= parameters
    return weights


def _convert_ddpmpp(unet: Record) -> tuple[UNetSettings, Weights]:
    """`map_augment` is dropped: it has no bias, and its input is zero for an image without augmentation."""
    labels = unet.get("map_label")
    label_layer: Any = "output" if labels is None else "hidden"
    settings = UNetSettings(conditioning="add", label_layer=label_layer, **_read_level_settings(unet))
    weights = _convert_layers(unet, DDPMPP_LAYERS, settings)
    weights |= {name: -weights[name] for name in ("head.weight", "head.bias")}
    weights |= _get_parameters("embedding.hidden", unet["map_layer0"])
    weights |= _get_parameters("embedding.out", unet["map_layer1"])
    hidden = weights["embedding.hidden.weight"].float()
    frequency_count = hidden.shape[1] // 2
    weights["embedding.features.frequencies"] = C_NOISE_SCALE * torch.logspace(0, -4, frequency_count)
    weights["embedding.hidden.weight"] = hidden.roll(frequency_count, dims=1)  # its sines precede its cosines
    if labels is not None:  # it adds them to the time features, so they pass through the hidden layer's matrix
        class_count = labels["weight"].shape[1]
        one_hot = torch.eye(class_count + 1, class_count)  # the last row is the null label
        features = math.sqrt(class_count) * one_hot @ labels["weight"].float().T + labels["bias"]
        weights["embedding.labels.weight"] = features @ hidden.T
    return settings, weights


def _convert_edm2(unet: Record) -> tuple[EDM2Settings, Weights]:
    """The preconditioner's `logvar` layers are dropped: they only weight the training loss."""
    middle = dict(_iterate_layers(unet))["middle.0"]
    settings = EDM2Settings(
        embedding="fourier",
        fourier_scale=C_NOISE_SCALE,
        conditioning="adagn",
        layout="snapshot",
        head_width=middle["out_channels"] // max(1, middle["num_heads"]),
        **_read_level_settings(unet),
    )
    weights = _convert_layers(unet, EDM2_LAYERS, settings) | _get_parameters("head", unet["out_conv"])
    weights["gain"] = -_round_gain(unet["out_gain"], unet["out_conv"])
    weights["features.frequencies"] = C_NOISE_SCALE * unet["emb_fourier"]["freqs"].float()
    # cos(a + phase) = cos(phase) cos(a) - sin(phase) sin(a). With twice the columns, sqrt(2) keeps each row's RMS.
    phases = unet["emb_fourier"]["phases"].float()
    time = math.sqrt(2) * unet["emb_noise"]["weight"].float()
    weights["time.weight"] = torch.cat([time * phases.cos(), -time * phases.sin()], dim=1)
    if unet.get("emb_label") is not None:
        weights |= _get_parameters("labels", unet["emb_label"])
    return settings, weights
