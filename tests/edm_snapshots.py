"""Tiny pickles in the format of EDM and EDM2 snapshots, and their denoisers written from the papers' formulas.

The networks have two levels (8 and 4 pixels), one block a level, and attention at 4 pixels.
"""

import math
import pickle
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional

# Each block's name, with its input and output channels in units of the base width.
ENCODER = {"8x8_block0": (1, 1), "4x4_down": (1, 1), "4x4_block0": (1, 2)}
DECODER = {"4x4_in0": (2, 2), "4x4_in1": (2, 2), "4x4_block0": (4, 2), "4x4_block1": (3, 2), "8x8_up": (2, 2)}
DECODER |= {"8x8_block0": (3, 1), "8x8_block1": (2, 1)}
WIDTH = 8
LATENT_MEAN, LATENT_STD = (5.0, -2.0, 0.5), (4.0, 3.0, 2.0)


def _reconstruct_persistent_obj(metadata):
    raise AssertionError("the function that a snapshot names was called")


class EasyDict(dict):
    pass


_reconstruct_persistent_obj.__module__ = "torch_utils.persistence"
EasyDict.__module__ = "dnnlib.util"


class Layer(nn.Module):
    """Pickled with its class name and a source that would create the file `executed`."""

    def __init__(self, class_name, **attributes):
        super().__init__()
        self.class_name = class_name
        for name, value in attributes.items():
            if isinstance(value, torch.Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def __reduce__(self):
        source = "open('executed', 'w').close()"
        metadata = {"type": "class", "version": 6, "module_src": source, "class_name": self.class_name}
        return _reconstruct_persistent_obj, (metadata | {"state": vars(self)},)


def write_snapshot(path, network, encoder=None, protocol=4):
    modules = {name: ModuleType(name) for name in ("torch_utils", "torch_utils.persistence", "dnnlib", "dnnlib.util")}
    modules["torch_utils.persistence"]._reconstruct_persistent_obj = _reconstruct_persistent_obj
    modules["dnnlib.util"].EasyDict = EasyDict
    content = {"ema": network, "loss_fn": Layer("EDMLoss", P_mean=-1.2), "dataset_kwargs": {"path": "data.zip"}}
    with mock.patch.dict(sys.modules, modules):
        Path(path).write_bytes(pickle.dumps(EasyDict(content, encoder=encoder) if encoder else content, protocol))
    return network


def make_parameter(*shape, mean=0.0, std=1.0):
    return nn.Parameter(mean + std * torch.randn(shape), requires_grad=False)


def make_affine(inputs, outputs, *kernel):
    weight = make_parameter(outputs, inputs, *kernel, std=(inputs * math.prod(kernel)) ** -0.5)
    bias = make_parameter(outputs, std=0.1)
    return Layer("Conv2d" if kernel else "Linear", weight=weight, bias=bias, resample_filter=None)


def make_group_norm(channels):
    weight, bias = make_parameter(channels, mean=1, std=0.1), make_parameter(channels, std=0.1)
    return Layer("GroupNorm", weight=weight, bias=bias, eps=1e-6)


def make_ddpmpp_block(name, inputs, outputs, has_attention):
    block = Layer("UNetBlock", out_channels=outputs, num_heads=int(has_attention), adaptive_scale=False)
    block.skip_scale = np.sqrt(0.5)
    block.norm0, block.conv0 = make_group_norm(inputs), make_affine(inputs, outputs, 3, 3)
    block.affine = make_affine(4 * WIDTH, outputs)
    block.norm1, block.conv1 = make_group_norm(outputs), make_affine(outputs, outputs, 3, 3)
    resamples = name.endswith(("up", "down"))
    block.skip = make_affine(inputs, outputs, 1, 1) if inputs != outputs or resamples else None
    if resamples:
        block.conv0.resample_filter = torch.full((1, 1, 2, 2), 0.25)
    if has_attention:
        block.norm2 = make_group_norm(outputs)
        block.qkv, block.proj = make_affine(outputs, 3 * outputs, 1, 1), make_affine(outputs, outputs, 1, 1)
    return block


def make_blocks(make_block, channels, attention):
    return {name: make_block(name, WIDTH * i, WIDTH * o, name in attention) for name, (i, o) in channels.items()}


def make_preconditioner(class_name, class_count, **network):
    return Layer(class_name, img_resolution=8, img_channels=3, label_dim=class_count, sigma_data=0.5, **network)


def make_ddpmpp(class_count=0, label_dropout=0):
    encoder = {"8x8_conv": make_affine(3, WIDTH, 3, 3)} | make_blocks(make_ddpmpp_block, ENCODER, ["4x4_block0"])
    decoder = make_blocks(make_ddpmpp_block, DECODER, ["4x4_in0", "4x4_block1"])
    decoder |= {"8x8_aux_norm": make_group_norm(WIDTH), "8x8_aux_conv": make_affine(WIDTH, 3, 3, 3)}
    unet = Layer(
        "SongUNet",
        label_dropout=label_dropout,
        map_noise=Layer("PositionalEmbedding", max_positions=10_000, endpoint=True),
        map_label=make_affine(class_count, WIDTH) if class_count else None,
        map_augment=Layer("Linear", weight=make_parameter(WIDTH, 9), bias=None),
        map_layer0=make_affine(WIDTH, 4 * WIDTH),
        map_layer1=make_affine(4 * WIDTH, 4 * WIDTH),
        enc=nn.ModuleDict(encoder),
        dec=nn.ModuleDict(decoder),
    )
    return make_preconditioner("EDMPrecond", class_count, model=unet)


def make_unit_layer(inputs, outputs, *kernel):
    return Layer("MPConv", weight=make_parameter(outputs, inputs, *kernel))


def make_edm2_block(name, inputs, outputs, has_attention):
    block = Layer("Block", out_channels=outputs, num_heads=2 * has_attention, resample_filter=[1, 1], clip_act=256)
    block.res_balance = block.attn_balance = 0.3
    block.emb_gain, block.emb_linear = make_parameter(mean=0.7, std=0.1), make_unit_layer(2 * WIDTH, outputs)
    block.conv_res0 = make_unit_layer(max(inputs, outputs), outputs, 3, 3)  # the encoder widens before this layer
    block.conv_res1 = make_unit_layer(outputs, outputs, 3, 3)
    block.conv_skip = make_unit_layer(inputs, outputs, 1, 1) if inputs != outputs else None
    if has_attention:
        block.attn_qkv = make_unit_layer(outputs, 3 * outputs, 1, 1)
        block.attn_proj = make_unit_layer(outputs, outputs, 1, 1)
    return block


def make_edm2(class_count=0):
    encoder = {"8x8_conv": make_unit_layer(4, WIDTH, 3, 3)} | make_blocks(make_edm2_block, ENCODER, ["4x4_block0"])
    unet = Layer(
        "UNet",
        label_balance=0.5,
        concat_balance=0.5,
        out_gain=make_parameter(mean=0.7, std=0.1),
        emb_fourier=Layer("MPFourier", freqs=math.tau * torch.randn(WIDTH), phases=math.tau * torch.rand(WIDTH)),
        emb_noise=make_unit_layer(WIDTH, 2 * WIDTH),
        emb_label=make_unit_layer(class_count, 2 * WIDTH) if class_count else None,
        enc=nn.ModuleDict(encoder),
        dec=nn.ModuleDict(make_blocks(make_edm2_block, DECODER, ["4x4_in0", "4x4_block0", "4x4_block1"])),
        out_conv=make_unit_layer(WIDTH, 3, 3, 3),
    )
    return make_preconditioner("Precond", class_count, unet=unet).half()


def make_latent_encoder(vae_name):
    scale = 0.5 / np.float32(LATENT_STD)
    return Layer("StabilityVAEEncoder", vae_name=vae_name, scale=scale, bias=-np.float32(LATENT_MEAN) * scale)


def apply_weight(x, weight, bias=None):
    if weight.ndim == 2:
        return functional.linear(x, weight, bias)
    return functional.conv2d(x, weight, bias, padding="same")


def resample(name, x):
    if name.endswith("up"):
        return functional.interpolate(x, scale_factor=2)
    return functional.avg_pool2d(x, 2) if name.endswith("down") else x


def attend(qkv, head_count, normalize=lambda x, dim: x):
    """The channels of `qkv` are ordered (head, channel, qkv)."""
    query, key, value = normalize(qkv.flatten(2).unflatten(1, (head_count, -1, 3)), 2).unbind(3)
    probabilities = (query.mT @ key / math.sqrt(query.shape[2])).softmax(-1)
    return (value @ probabilities.mT).reshape(len(qkv), -1, *qkv.shape[2:])


def run_levels(unet, x, run_block, concatenate):
    skips = [x]
    for name in ENCODER:
        skips.append(run_block(name, unet.enc[name], skips[-1], is_encoder=True))
    x = skips[-1]
    for name in DECODER:
        x = run_block(name, unet.dec[name], concatenate(x, skips.pop()) if "block" in name else x, is_encoder=False)
    return x


def run_ddpmpp(unet, x, c_noise, one_hot):
    def apply(layer, x):
        if layer.class_name == "GroupNorm":
            return functional.group_norm(x, x.shape[1] // 4, layer.weight, layer.bias, layer.eps)
        return apply_weight(x, layer.weight, layer.bias)

    angles = c_noise[:, None] * 10_000 ** -torch.linspace(0, 1, WIDTH // 2)
    embedding = torch.cat([angles.sin(), angles.cos()], 1)
    if unet.map_label:
        embedding = embedding + apply(unet.map_label, one_hot * math.sqrt(one_hot.shape[1]))
    embedding = functional.silu(apply(unet.map_layer1, functional.silu(apply(unet.map_layer0, embedding))))

    def run_block(name, block, x, is_encoder):
        h = apply(block.conv0, resample(name, functional.silu(apply(block.norm0, x))))
        h = apply(block.conv1, functional.silu(apply(block.norm1, h + apply(block.affine, embedding)[..., None, None])))
        x = (h + (apply(block.skip, resample(name, x)) if block.skip else x)) / math.sqrt(2)
        if block.num_heads:
            x = (x + apply(block.proj, attend(apply(block.qkv, apply(block.norm2, x)), 1))) / math.sqrt(2)
        return x

    x = run_levels(unet, apply(unet.enc["8x8_conv"], x), run_block, lambda *parts: torch.cat(parts, 1))
    return apply(unet.dec["8x8_aux_conv"], functional.silu(apply(unet.dec["8x8_aux_norm"], x)))


def run_edm2(unet, x, c_noise, one_hot):
    def normalize(x, dim):
        return x / (x.square().mean(dim, keepdim=True).sqrt() + 1e-4)

    def apply(layer, x, gain=1.0):
        """An fp16 `gain` is divided in fp16."""
        weight = normalize(layer.weight.float(), tuple(range(1, layer.weight.ndim)))
        return apply_weight(x, weight * (gain / math.sqrt(weight[0].numel())))

    def activate(x):
        return functional.silu(x) / 0.596

    def mix(a, b, share):
        return ((1 - share) * a + share * b) / math.hypot(1 - share, share)

    def concatenate(*parts):
        channel_count = sum(part.shape[1] for part in parts)
        return torch.cat([part * math.sqrt(channel_count / 2 / part.shape[1]) for part in parts], 1)

    features = (c_noise[:, None] * unet.emb_fourier.freqs + unet.emb_fourier.phases).cos() * math.sqrt(2)
    embedding = apply(unet.emb_noise, features)
    if unet.emb_label:
        embedding = mix(embedding, apply(unet.emb_label, one_hot * math.sqrt(one_hot.shape[1])), 0.5)

    def run_block(name, block, x, is_encoder):
        x = resample(name, x)
        shortcut = apply(block.conv_skip, x) if block.conv_skip else x
        if is_encoder:
            x = shortcut = normalize(shortcut, 1)
        scale = 1 + apply(block.emb_linear, activate(embedding), block.emb_gain)[..., None, None]
        x = mix(shortcut, apply(block.conv_res1, activate(apply(block.conv_res0, activate(x)) * scale)), 0.3)
        if block.num_heads:
            x = mix(x, apply(block.attn_proj, attend(apply(block.attn_qkv, x), block.num_heads, normalize)), 0.3)
        return x

    x = apply(unet.enc["8x8_conv"], functional.pad(x, (0, 0, 0, 0, 0, 1), value=1))
    return apply(unet.out_conv, run_levels(unet, x, run_block, concatenate), unet.out_gain)


def denoise(network, x, sigmas, labels):
    """D(x; sigma) of Karras et al. (2022), table 1. The label `label_dim` is the null label."""
    one_hot = None if labels is None else functional.one_hot(labels, network.label_dim + 1)[:, :-1].float()
    run, unet = (run_edm2, network.unet) if network.class_name == "Precond" else (run_ddpmpp, network.model)
    sigma = sigmas[:, None, None, None]
    variance = sigma**2 + network.sigma_data**2
    output = run(unet, x / variance.sqrt(), sigmas.log() / 4, one_hot)
    return network.sigma_data**2 / variance * x + sigma * network.sigma_data / variance.sqrt() * output
