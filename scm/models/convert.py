"""A diffusers DDPM U-Net as our own, with a time embedding that is smooth enough to differentiate."""

import math
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from scm.errors import require
from scm.models import edm_refit
from scm.models.model import Model
from scm.nets.foreign import Foreign
from scm.nets.unet import ConvResample, ResBlock, UNet, UNetSettings
from scm.runtime.randomness import seeded
from scm.runtime.settings import plain

SUPPORTED: dict[str, tuple[Any, ...]] = {
    "act_fn": ("silu", "swish"),
    "center_input_sample": (False,),
    "time_embedding_type": ("positional",),
    "mid_block_type": ("UNetMidBlock2D",),
    "mid_block_scale_factor": (1,),
    "add_attention": (True,),
    "downsample_type": ("conv",),
    "upsample_type": ("conv",),
    "downsample_padding": (0, 1),
    "resnet_time_scale_shift": ("default",),
    "class_embed_type": (None,),
    "time_embedding_dim": (None,),
}
DAMPING = 0.1  # F is then the DDPM's own wherever sigma is below 2 or so, and stays bounded above that
STEEPEST = 16.0  # of the refitted embedding's hidden units, in t


def convert_with_summary(model: Model) -> tuple[Model, str]:
    """Convert a DDPM, or refit a loaded EDM or EDM2 snapshot. The summary states the error of the refit."""
    if edm_refit.can_refit(model):
        converted = edm_refit.refit_time_embedding(model)
        return converted, f"its refitted time embedding {edm_refit.describe_output_change(model, converted)}"
    converted, kept = convert(model)
    return converted, f"its refitted time embedding keeps {kept:.2%} of the variance"


def convert(model: Model) -> tuple[Model, float]:
    """The converted model, and the share of the time embedding's variance that it keeps."""
    foreign = model.net
    require(not model.info.lineage, "only a DDPM's U-Net converts to ours: `scm train distill` takes this one as it is")
    require(isinstance(foreign, Foreign), "this is a TrigFlow model already: there is nothing to convert")
    assert isinstance(foreign, Foreign)
    unet: Any = foreign.module
    prediction = foreign.conversion.prediction
    require(prediction == "eps", f"cannot convert prediction_type={prediction}; it can still be the teacher")
    settings = _settings(unet.config, model.info.form.shape[1]).fitted(model.info.signature)
    with seeded(torch.device("cpu"), "convert"), torch.no_grad():
        net = UNet(settings, model.info.signature)
        _copy_weights(unet.cpu(), net)
        kept = _refit_time(foreign, net, model.info.t_max)
    return Model(net.eval(), replace(model.info, net=plain(settings))), kept


def _settings(config: Any, side: int) -> UNetSettings:
    def check(supported: object, key: str) -> None:
        require(supported, f"cannot convert a U-Net with {key}={config[key]}; it can still be the teacher")

    for key, values in SUPPORTED.items():
        check(config.get(key, values[0]) in values, key)
    check(config.out_channels == config.in_channels, "out_channels")
    check(config.norm_num_groups, "norm_num_groups")
    check(config.get("attn_norm_num_groups") in (None, config.norm_num_groups), "attn_norm_num_groups")
    check(set(config.down_block_types) <= {"DownBlock2D", "AttnDownBlock2D"}, "down_block_types")
    mirrored = [name.replace("Down", "Up") for name in reversed(config.down_block_types)]
    check(list(config.up_block_types) == mirrored, "up_block_types")
    check(not any(n % (config.attention_head_dim or n) for n in config.block_out_channels), "attention_head_dim")
    width = config.block_out_channels[0]
    return UNetSettings(
        layout="ddpm",
        width=width,
        multipliers=tuple(channels / width for channels in config.block_out_channels),
        blocks=config.layers_per_block,
        attention=tuple(side >> level for level, name in enumerate(config.down_block_types) if "Attn" in name),
        head_width=config.attention_head_dim,
        conditioning="add",
        groups=config.norm_num_groups,
        norm_eps=config.norm_eps,
        centred_down=config.downsample_padding == 1,
        damping=DAMPING,
    )


def _copy(theirs: Any, ours: Any) -> None:
    ours.weight.copy_(theirs.weight.reshape(ours.weight.shape))
    ours.bias.copy_(theirs.bias)


def _copy_weights(unet: Any, net: UNet) -> None:
    sources: list[Any] = []
    for stage in (*unet.down_blocks, unet.mid_block, *unet.up_blocks):
        sources += zip_longest(stage.resnets, getattr(stage, "attentions", []))
        sources += getattr(stage, "downsamplers", None) or getattr(stage, "upsamplers", None) or []
    for source, block in zip(sources, (*net.encoder, *net.middle, *net.decoder), strict=True):
        if isinstance(block, ConvResample):
            _copy(source.conv, block.conv)
        else:
            assert isinstance(block, ResBlock)
            _copy_block(*source, block)  # type: ignore[call-arg]
    for theirs, ours in (unet.conv_in, net.stem), (unet.conv_norm_out, net.norm), (unet.conv_out, net.head):
        _copy(theirs, ours)
    if unet.class_embedding:
        net.get_parameter("embedding.labels.weight")[:-1] = unet.class_embedding.weight


def _copy_block(resnet: Any, attention: Any, block: ResBlock) -> None:
    names = {"norm1": "norm0", "conv1": "conv0", "time_emb_proj": "condition", "norm2": "norm1", "conv2": "conv1"}
    for theirs, ours in names.items():
        _copy(getattr(resnet, theirs), getattr(block, ours))
    if block.skip:
        _copy(resnet.conv_shortcut, block.skip)
    if block.attention:
        parts = (attention.to_q, attention.to_k, attention.to_v)
        qkv = nn.Module()
        qkv.weight = torch.cat([p.weight for p in parts])
        qkv.bias = torch.cat([p.bias for p in parts])
        _copy(qkv, block.attention.qkv)
        _copy(attention.group_norm, block.attention.norm)
        _copy(attention.to_out[0], block.attention.out)


def _refit_time(foreign: Foreign, net: UNet, t_max: float) -> float:
    """Regress the DDPM's embedding of its step onto our features of t itself.

    Theirs embeds 1000 times a time, so its tangent is hundreds of times a smooth one's. Here each hidden
    unit is a soft hinge in t, and ridge regression gives the output layer.
    """
    unet: Any = foreign.module
    embedding = net.embedding
    t = torch.linspace(0.01, t_max, 2048)
    steps = foreign.conversion.process.time(foreign.conversion.sd * t.tan())
    target = unet.time_embedding(unet.time_proj(steps))
    features = embedding.features(t)
    readout, offset = _ridge(features, t[:, None], 1e-6)  # t, as a linear function of its features
    units = embedding.hidden.out_features
    slopes = STEEPEST * (0.25 + 0.75 * torch.rand(units)) * torch.randn(units).sign()
    embedding.hidden.weight.copy_(slopes[:, None] * readout)
    embedding.hidden.bias.copy_(slopes * (offset - torch.linspace(-0.1, math.pi / 2 + 0.1, units)))
    hidden = functional.silu(embedding.hidden(features))
    weight, bias = _ridge(hidden, target, 1e-4)
    embedding.out.weight.copy_(weight)
    embedding.out.bias.copy_(bias)
    return float(1 - (embedding.out(hidden) - target).square().sum() / (target - target.mean(0)).square().sum())


def _ridge(x: Tensor, y: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    centred = (x - x.mean(0)).double()
    gram = centred.T @ centred / len(x) + penalty * torch.eye(x.shape[1])
    weight = torch.linalg.solve(gram, centred.T @ y.double() / len(x)).T.float()
    return weight, y.mean(0) - weight @ x.mean(0)
